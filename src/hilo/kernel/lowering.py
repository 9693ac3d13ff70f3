"""From a fusion to the loop nests that fill its results.

Buffers are numbered: the fusion's operands first, then its results.
"""

from collections.abc import Sequence

from hilo.hlo import ops
from hilo.hlo.analysis.index_maps import covers, name_loops, reads, starts
from hilo.hlo.dims import Dim, Variable, concrete, minimum, product, total, tuning_size, variables_of
from hilo.hlo.dtypes import DType
from hilo.hlo.indexing import Index, delinearize, element_offset
from hilo.hlo.module import Computation, Instruction
from hilo.hlo.shape import Dims, Shape
from hilo.kernel import terms
from hilo.kernel.attention import Attention
from hilo.kernel.elements import Elements, from_memory, inline
from hilo.kernel.nest import Nest
from hilo.kernel.terms import TRUE

_MOST_EDGES = 8


def lower_fusion(body: Computation) -> list[Nest]:
    """Nests that may run side by side. The last result leads; the others are values met on the way to it."""
    results = body.root.operands if isinstance(body.root.op, ops.Tuple) else (body.root,)
    first, lead = len(body.parameters), results[-1]
    if isinstance(lead.op, ops.Scatter | ops.DynamicUpdateSlice):
        nests = [_update(lead, first)]
    elif isinstance(lead.op, ops.Concatenate) and len(results) == 1 and not lead.shape.dtype.is_packed:
        nests = _concatenate(lead, first)
    else:
        whole = [(buffer, x) for buffer, x in enumerate(results, first) if not x.shape.dtype.is_packed]
        nests = _fill(whole) if whole else []
        nests += [_pack(x, buffer) for buffer, x in enumerate(results, first) if x.shape.dtype.is_packed]
    return [nest.refined().coalesced() for nest in nests if all(v.extent != 0 for v in nest.loops)]


def _loops_over(shape: Shape) -> tuple[Index, tuple[Variable, ...], Elements]:
    index = name_loops(shape.dims)
    loops = tuple(v for d in shape.effective_layout.major_to_minor if isinstance(v := index[d], Variable))
    return index, loops, Elements(from_memory, loops[::-1])


def _fill(results: Sequence[tuple[int, Instruction]]) -> list[Nest]:
    """`results` come with their buffers. One that was met only piecemeal, in a short fold, gets a nest of its own."""
    lead = results[-1][1]
    index, loops, elements = _loops_over(next(lead.shape.leaves()))
    elements.at(lead, index)
    stores, others = [], []
    for buffer, node in results:
        visits = [at for seen, at, guard in elements.known if seen is node and guard is TRUE]
        within = (at for at in visits if all(variables_of(i) <= set(loops) for i in at))
        at = index if node is lead else next((at for at in within if covers(at, node.shape.dims)), None)
        if at is None:
            others += _fill([(buffer, node)])
            continue
        values = elements.at(node, at)
        for k, (shape, value) in enumerate(zip(node.shape.leaves(), values if node.shape.is_tuple else [values])):
            stores.append(terms.store(buffer + k, element_offset(shape, at), value))
    attention = Attention(tuple(elements.labelled)) if elements.labelled else None
    return [Nest(tuple(stores), loops, attention=attention), *others]


def _pack(node: Instruction, result: int) -> Nest:
    """Goes over the result's bytes. Places that hold no element repeat the nearest."""
    shape, bits = node.shape, node.shape.dtype.bits
    [byte], loops, elements = _loops_over(shape.addressable)
    count, value = product(shape.physical_dims), terms.constant(0, DType.U8)
    for part in range(8 // bits if count != 0 else 0):
        position = minimum(byte * (8 // bits) + part, count - 1)
        index = shape.effective_layout.logical_index(delinearize(position, shape.physical_dims))
        if shape.effective_layout.tiles:
            index = tuple(minimum(i, size - 1) for i, size in zip(index, shape.dims))
        code = terms.convert(elements.at(node, index), DType.U8)
        field = terms.apply(ops.And(), code, terms.constant((1 << bits) - 1, DType.U8))
        value = terms.apply(ops.Or(), value, terms.apply(ops.ShiftLeft(), field, terms.constant(part * bits, DType.U8)))
    return Nest((terms.store(result, byte, value),), loops)


def _concatenate(node: Instruction, result: int) -> list[Nest]:
    """Parts of one shape share a nest, and so share whatever they are computed from. Edges join the first."""
    assert isinstance(node.op, ops.Concatenate)
    d = node.op.dimension
    parts: dict[Dims, list[tuple[Instruction, Dim]]] = {}
    start: Dim = 0
    for x in node.operands:
        parts.setdefault(x.shape.dims, []).append((x, start))
        start += x.shape.dims[d]
    edges = [(x, start, k) for dims in _edges(node) for x, start in parts.pop(dims) for k in range(concrete(dims[d]))]
    nests: list[Nest] = []
    for dims, alike in parts.items():
        index, loops, elements = _loops_over(Shape(node.shape.dtype, dims, node.shape.layout))
        stores = []
        for x, start, i in [*edges * (not nests), *((x, start, index[d]) for x, start in alike)]:
            offset = element_offset(node.shape, (*index[:d], i + start, *index[d + 1 :]))
            stores.append(terms.store(result, offset, elements.at(x, (*index[:d], i, *index[d + 1 :]))))
        nests.append(Nest(tuple(stores), loops))
    return nests


def _edges(node: Instruction) -> list[Dims]:
    """The sizes of the parts that add a few elements to long rows. By themselves they would visit every row again."""
    assert isinstance(node.op, ops.Concatenate)
    d = node.op.dimension
    narrow = [x.shape.dims for x in node.operands if x.shape.dims[d] in range(1, _MOST_EDGES + 1)]
    are_long = all(x.shape.dims in narrow or tuning_size(x.shape.dims[d]) >= 4 * _MOST_EDGES for x in node.operands)
    are_few = len(narrow) < len(node.operands) and sum(concrete(dims[d]) for dims in narrow) <= _MOST_EDGES
    return list(dict.fromkeys(narrow)) if d == node.shape.minor_dimension and are_long and are_few else []


def _update(node: Instruction, first: int) -> Nest:
    """Writes only the updates: the result already holds the rest, as it shares its operand's buffer."""
    op, shapes = node.op, list(node.shape.leaves())
    index, loops, elements = _loops_over(node.operands[-1 if isinstance(op, ops.Scatter) else 1].shape)
    wanted = [(start, elements.at(*start.read[:2])) for start in starts(node, index)]
    if isinstance(op, ops.Scatter):
        checked = {start.dimension: terms.checked_index(value, start.limit) for start, value in wanted}
        moved = {dimension: at for dimension, (at, _) in checked.items()}
    else:
        moved = {start.dimension: terms.clamped_index(value, start.limit) for start, value in wanted}
    accesses = reads(node, index, moved=moved)
    offsets = [element_offset(shape, accesses[0].at) for shape in shapes]
    values = [elements.at(read.operand, read.at) for read in accesses[len(shapes) :]]
    if not isinstance(op, ops.Scatter):
        return Nest((terms.store(first, offsets[0], values[0]),), loops)

    # A dimension that has no window may turn out to be empty, whether or not an index moves it.
    has_room = terms.all_of(terms.inside(shapes[0].dims[d] - 1) for d in op.inserted_window_dims)
    guard = terms.all_of([has_room, *(is_inside for _, is_inside in checked.values())])
    # Two updates may hit one element, unless they differ in a dimension that no index moves.
    apart = {i for d, i in enumerate(accesses[0].at) if d not in op.scatter_dims_to_operand_dims}
    every_round = [terms.position(total(loops))]
    old = [terms.load(first + k, offsets[k], x.dtype, has_room, every_round) for k, x in enumerate(values)]
    new = inline(op.to_apply, old + values)
    stores = tuple(terms.store(first + k, offsets[k], value, guard) for k, value in enumerate(new))
    windows = [index[d] for d in op.update_window_dims]
    # Which of two updates to one element comes last must not depend on how the updates lie in memory.
    loops = tuple(sorted(loops, key=lambda v: len(index) if v in windows else index.index(v)))
    return Nest(stores, loops, frozenset() if op.unique_indices else frozenset(loops) - apart)

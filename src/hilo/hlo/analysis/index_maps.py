"""Which elements of its operands an instruction reads to make one element of its result.

They add positions to the ops' dimension maps. Fusion uses them to count work, and kernels to compute addresses.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from hilo.hlo import ops
from hilo.hlo.dimension_maps import Links, Role
from hilo.hlo.dims import Dim, Variable, bound, ceil_div, product, variable, variables_of
from hilo.hlo.indexing import Index, linearize, operations_in
from hilo.hlo.module import Instruction
from hilo.hlo.op import other_dimensions
from hilo.hlo.shape import Dims


class Read(NamedTuple):
    """One element of an operand. It exists, and is read, only where no margin is negative."""

    operand: Instruction
    at: Index
    margins: Dims = ()


class Start(NamedTuple):
    """A position that comes from data: where it is read, the dimension that it moves along, and its highest value."""

    read: Read
    dimension: int
    limit: Dim


def name_loops(dims: Sequence[Dim], taken: Collection[Variable] = (), preferred: Sequence[Variable] = ()) -> Index:
    """A variable for each dimension, none of them `taken`.

    Reusing a `preferred` variable of the same extent lets separate passes over a row recognise their common terms.
    """
    index: list[Dim] = []
    for size in dims:
        candidates = (v for v in _candidates(size, preferred) if v not in taken and v not in index)
        index.append(0 if size == 1 else next(candidates))
    return tuple(index)


def _candidates(size: Dim, preferred: Sequence[Variable]) -> Iterator[Variable]:
    yield from (v for v in preferred if v.extent == size)
    yield from (variable(f"i{number}_{size}", size) for number in count())


@lru_cache(1 << 10)
def covers(index: Index, dims: Dims) -> bool:
    """Whether, as its variables run, `index` meets every element of an array exactly once."""
    position, count = linearize(index, dims), product(dims)
    loops = frozenset().union(*map(variables_of, index))
    if any(v.source for v in loops) or product(v.extent for v in loops) != count:
        return False
    # A reshape's quotients and remainders count as the digits that they are.
    digits = set(operations_in(position))
    if any(not (isinstance(x.left, Variable) and {x.left // x.right, x.left % x.right} <= digits) for x in digits):
        return False
    return (bound(position, upper=False), bound(position, upper=True)) == (0, count - 1)


def folded_dims(node: Instruction) -> Dims:
    """The sizes of the loops that each element of the result sums or reduces over."""
    if isinstance(node.op, ops.ReduceWindow):
        return tuple(w.size for w in node.op.window)
    if not isinstance(node.op, ops.Reduce | ops.Contraction):
        return ()
    pairs = (pair for x, links in zip(node.operands, node.dimension_map()) for pair in zip(links, x.shape.dims))
    sizes = {link.number: size for link, size in pairs if link and link.role is Role.FOLDED}
    return tuple(sizes[loop] for loop in range(len(sizes)))


def starts(node: Instruction, index: Index) -> list[Start]:
    """The run-time positions that the element at `index` depends on. For a scatter, `index` is into the updates."""
    op, operands = node.op, node.operands
    match op:
        case ops.DynamicSlice() | ops.DynamicUpdateSlice():
            limits = list(op.margins(*(x.shape for x in operands)))
            return [Start(Read(x, ()), d, limits[d]) for d, x in enumerate(operands[len(operands) - len(limits) :])]
        case ops.Gather():
            limits = list(op.margins(operands[0].shape))
            listed = _without(index, op.offset_dims)
            return _listed_starts(operands[1], listed, op.index_vector_dim, op.start_index_map, limits)
        case ops.Scatter():
            x = operands[0].shape
            slack = dict(zip(op.window_dims(x.rank), op.margins(x, operands[-1].shape)))
            limits = [slack.get(d, size - 1) for d, size in enumerate(x.dims)]
            indices, listed = operands[len(operands) // 2], _without(index, op.update_window_dims)
            return _listed_starts(indices, listed, op.index_vector_dim, op.scatter_dims_to_operand_dims, limits)
    return []


def _listed_starts(
    indices: Instruction, listed: Index, vector_dim: int, dimensions: Sequence[int], limits: Sequence[Dim]
) -> list[Start]:
    return [
        Start(Read(indices, (*listed[:vector_dim], part, *listed[vector_dim:])[: indices.shape.rank]), d, limits[d])
        for part, d in enumerate(dimensions)
    ]


def reads(node: Instruction, index: Index, folded: Index = (), moved: dict[int, Dim] | None = None) -> list[Read]:
    """The elements that make the result at `index`, in the operands' order; `starts` are not among them.

    `folded` indexes `folded_dims(node)`, and `moved` gives the value of each of the `starts` by its dimension.
    """
    op, operands, moved = node.op, node.operands, moved or {}
    match op:
        case ops.Elementwise():  # What its dimension map says, but quicker: most instructions are these.
            return [Read(x, index if x.shape.rank else ()) for x in operands]
        case ops.Reduce() | ops.Dot():
            return [Read(x, _linked_index(links, index, folded)) for x, links in zip(operands, node.dimension_map())]
        case ops.View():
            return [Read(operands[0], op.operand_index(index, operands[0].shape))]
        case ops.BitcastConvert(dtype):
            x = operands[0]
            if dtype.bits > x.shape.dtype.bits:
                return [Read(x, (*index, part)) for part in range(dtype.bits // x.shape.dtype.bits)]
            return [Read(x, index[: x.shape.rank])]
        case ops.GetTupleElement():
            return [Read(operands[0], index)]
        case ops.RowTransform():  # A kernel transforms each row once, and so reads each element once.
            return [Read(x, index[: x.shape.rank]) for x in operands]
        case ops.Concatenate(d):
            parts, position = [], index[d]
            for x in operands:
                size = x.shape.dims[d]
                parts.append(Read(x, (*index[:d], position, *index[d + 1 :]), (position, size - 1 - position)))
                position -= size
            return parts
        case ops.Pad(padding):
            return [_padded_read(operands[0], index, padding), Read(operands[1], ())]
        case ops.DynamicSlice() | ops.Gather():
            at = _linked_index(node.dimension_map()[0], index, ())
            return [Read(operands[0], tuple(i + moved.get(d, 0) for d, i in enumerate(at)))]
        case ops.DynamicUpdateSlice():
            return [Read(operands[0], tuple(i + moved[d] for d, i in enumerate(index))), Read(operands[1], index)]
        case ops.Scatter():
            half, links = len(operands) // 2, node.dimension_map()[-1]
            within = {link.number: i for link, i in zip(links, index) if link and link.role is not Role.FOLDED}
            at = tuple(within.get(d, 0) + moved.get(d, 0) for d in range(operands[0].shape.rank))
            return [*(Read(x, at) for x in operands[:half]), *(Read(x, index) for x in operands[half + 1 :])]
        case ops.ReduceWindow(window=window):
            half, taken = len(operands) // 2, _window_index(window, index, folded)
            arrays = [_padded_read(x, taken, [w.padding for w in window]) for x in operands[:half]]
            return [*arrays, *(Read(x, ()) for x in operands[half:])]
        case ops.Convolution():
            return _convolution_reads(op, operands[0], operands[1], index, folded)
    return []


def _linked_index(links: Links, index: Index, folded: Index) -> Index:
    return tuple([(folded if link.role is Role.FOLDED else index)[link.number] if link else 0 for link in links])


def _without(index: Index, dimensions: Collection[int]) -> Index:
    return tuple(index[d] for d in other_dimensions(len(index), dimensions))


def _placed(dimensions: Sequence[int], positions: Sequence[Dim]) -> Index:
    by_dimension = dict(zip(dimensions, positions))
    return tuple(by_dimension[d] for d in range(len(dimensions)))


def _padded_read(x: Instruction, index: Sequence[Dim], padding: Sequence[ops.Padding]) -> Read:
    at: list[Dim] = []
    margins: list[Dim] = []
    for i, size, (low, high, interior) in zip(index, x.shape.dims, padding):
        at.append((i - low) // (interior + 1))
        margins += [i - low] * (low != 0) + [size - 1 - at[-1]] * (high != 0) + [-((i - low) % (interior + 1))]
    return Read(x, tuple(at), tuple(margins))


def _window_index(window: ops.Window, positions: Sequence[Dim], taps: Sequence[Dim]) -> list[Dim]:
    return [position * w.stride + tap * w.window_dilation for w, position, tap in zip(window, positions, taps)]


def _convolution_reads(
    op: ops.Convolution, x: Instruction, kernel: Instruction, index: Index, folded: Index
) -> list[Read]:
    labels = op.dim_labels
    batch, output, *positions = (index[d] for d in labels.output)
    feature, *taps = folded
    outputs, features = (kernel.shape.dims[d] for d in labels.kernel[:2])
    group = output // ceil_div(outputs, op.feature_group_count * op.batch_group_count) if outputs != 0 else 0
    if op.batch_group_count > 1:
        batch += group * (x.shape.dims[labels.input_batch] // op.batch_group_count)
    at = [batch, feature + group * features * (op.feature_group_count > 1), *_window_index(op.window, positions, taps)]
    padding = dict(zip(labels.input_spatial, (w.padding for w in op.window)))
    weights = [w.size - 1 - tap if w.reversed else tap for w, tap in zip(op.window, taps)]
    return [
        _padded_read(x, _placed(labels.input, at), [padding.get(d, ops.Padding()) for d in range(x.shape.rank)]),
        Read(kernel, _placed(labels.kernel, [output, feature, *weights])),
    ]

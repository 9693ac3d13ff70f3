"""The term for one element of an instruction. That of a narrow type is its carrier."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Sequence
from functools import reduce
from typing import Any, TypeAlias

from hilo.errors import UnsupportedError
from hilo.hlo import ops
from hilo.hlo.analysis.index_maps import Read, folded_dims, name_loops, reads, starts
from hilo.hlo.dims import Dim, Variable, product
from hilo.hlo.dtypes import DType, Kind
from hilo.hlo.indexing import Index, element_offset
from hilo.hlo.module import Computation, Instruction
from hilo.kernel import terms
from hilo.kernel.rewriting import swap
from hilo.kernel.terms import FALSE, TRUE, Fold, Part, Slot, Term, all_of, apply, constant, convert, inside, select

UNROLLED_FOLD, UNROLLED_WINDOW = 4, 9
"""Folds and windows of at most this many elements are written out, not looped over."""

Request: TypeAlias = tuple[Instruction, Index, Term]
Steps: TypeAlias = Generator[Request, Any, Any]


class Elements:
    """Lowers the instructions of one computation. `parameter(node, index, guard)` gives a parameter's element.

    A guard is the condition under which an index is valid; every load beneath it is masked by it. Rules are
    generators that yield what they need, which keeps Python's stack flat however deep the graph is.
    """

    def __init__(self, parameter: Callable[[Instruction, Index, Term], Term], loops: Sequence[Variable] = ()) -> None:
        self._parameter = parameter
        self._loops = list(loops)
        self.known: dict[Request, Any] = {}
        self.labelled: list[tuple[ops.AttentionPart, Term]] = []

    def at(self, node: Instruction, index: Index) -> Any:
        """The element's term; a list of them if `node` gives a tuple."""
        stack = [((node, index, TRUE), self._lower(node, index, TRUE))]
        answer = None
        while stack:
            try:
                request = stack[-1][1].send(answer)
            except StopIteration as done:
                answer = self.known[stack.pop()[0]] = done.value
            else:
                answer = self.known.get(request)
                if answer is None:
                    stack.append((request, self._lower(*request)))
        return answer

    def _lower(self, node: Instruction, index: Index, guard: Term) -> Steps:
        op, dtype = node.op, node.shape.dtype.carrier
        match op:
            case ops.Parameter():
                return self._parameter(node, index, guard)
            case ops.Constant(literal) if literal.array.size == 1:
                element: Any = literal.array.reshape(())
                return constant(element.view(dtype.numpy) if node.shape.dtype.is_float else element, dtype)
            case ops.Iota(iota_dimension=d):
                return convert(terms.position(index[d]), dtype)
            case ops.GetDimensionSize(d):
                return terms.position(node.operands[0].shape.dims[d], dtype)
            case ops.Tuple():
                return (yield from _read_all([Read(x, index) for x in node.operands], guard))
            case ops.GetTupleElement(number):
                return (yield node.operands[0], index, guard)[number]
            case ops.Label(part):
                self.labelled.append((part, (yield node.operands[0], index, guard)))
                return self.labelled[-1][1]
            case ops.Convert():
                return convert((yield node.operands[0], index, guard), dtype)
            case ops.Elementwise():
                return apply(op, *(yield from _read_all(reads(node, index), guard)))
            case ops.BitcastConvert():
                return _reinterpreted((yield from _read_all(reads(node, index), guard)), dtype, index)
            case ops.Broadcast():
                [read] = reads(node, index)
                return (yield read.operand, read.at, _bearing_on(read.at, guard))
            case ops.View() | ops.Concatenate() | ops.Pad() | ops.DynamicSlice() | ops.Gather():
                moved = {}
                for start in starts(node, index):
                    place = yield start.read.operand, start.read.at, _bearing_on(start.read.at, guard)
                    moved[start.dimension] = terms.clamped_index(place, start.limit)
                return (yield from _first_inside(reads(node, index, moved=moved), guard, dtype))
            case ops.RowTransform():
                return (yield from self._transformed(node, index, guard))
            case ops.Reduction() | ops.Contraction():
                return (yield from self._fold(node, index, guard))
        raise UnsupportedError(f"A kernel cannot hold {node.shape} {op.name}.", at=node.source)

    def _transformed(self, node: Instruction, index: Index, guard: Term) -> Steps:
        (x, *others), row, place, outer = node.operands, index[:-1], index[-1], self._loops
        of_row = _bearing_on(row, guard)
        preferred = [place, *outer] if isinstance(place, Variable) and not place.source else outer
        (v,) = name_loops(x.shape.dims[-1:], of_row.variables.union(*map(terms.loop_variables, row)), preferred)
        assert isinstance(v, Variable)
        self._loops = [v, *outer]
        value = yield x, (*row, v), of_row
        self._loops = outer
        initial = yield from _read_all([Read(y, ()) for y in others], TRUE)
        if isinstance(node.op, ops.Hadamard):
            op = terms.Transform((v,), _sum(value.dtype), block=node.op.block)
        else:
            op = terms.Transform((v,), _update(node.op.computations[0]))
        whole = terms.make(op, (value, terms.position(v), *initial), value.dtype)
        return terms.load(terms.TRANSFORMED, place, value.dtype, guard, after=[whole])

    def _fold(self, node: Instruction, index: Index, guard: Term) -> Steps:
        op, dims = node.op, folded_dims(node)
        types = [leaf.dtype for leaf in node.shape.leaves()]
        if isinstance(op, ops.Reduction):
            initial = yield from _read_all([Read(x, ()) for x in node.operands[len(types) :]], guard)
            update = _update(op.to_apply)
        else:
            initial, update = [constant(0, types[0])], _sum(types[0])
        if update == _sum(types[0]) and not (isinstance(op, ops.ReduceWindow) and op.is_short):
            initial, update = [convert(initial[0], types[0].accumulator)], _sum(types[0].accumulator)

        count = product(dims)
        if isinstance(count, int) and count <= (UNROLLED_WINDOW if "window" in op.attributes else UNROLLED_FOLD):
            results = initial
            for taps in itertools.product(*map(range, dims)) if count else ():  # type: ignore[arg-type]
                values = yield from _folded_values(node, index, taps, guard, initial)
                is_product = isinstance(op, ops.Contraction)
                results = [terms.add_product(*results, *values)] if is_product else combine(update, results, values)
        else:
            folded = name_loops(dims, guard.variables.union(*map(terms.loop_variables, index)), self._loops)
            loops, outer = [v for v in folded if isinstance(v, Variable)], self._loops
            self._loops = loops + outer
            values = yield from _folded_values(node, index, folded, guard, initial)
            self._loops = outer
            fold = terms.make(
                Fold(tuple(loops), update, isinstance(op, ops.Contraction)), values + initial, values[0].dtype
            )
            results = [terms.make(Part(k), [fold], x.dtype) for k, x in enumerate(values)] if values[1:] else [fold]
        results = list(map(convert, results, types))
        return results if node.shape.is_tuple else results[0]


def from_memory(node: Instruction, index: Index, guard: Term) -> Term:
    """Reads a parameter from the buffer of its number."""
    assert isinstance(node.op, ops.Parameter)
    offset, dtype = element_offset(node.shape, index), node.shape.dtype
    if dtype.is_packed:
        return terms.load_packed(node.op.number, offset, dtype, guard)
    return terms.load(node.op.number, offset, dtype.carrier, guard)


def inline(computation: Computation, arguments: Sequence[Term]) -> list[Term]:
    """The results of a computation on scalars."""
    by_parameter = dict(zip(computation.parameters, arguments))
    result = Elements(lambda node, *_: by_parameter[node]).at(computation.root, ())
    return result if isinstance(result, list) else [result]


def combine(update: Sequence[Term], running: Sequence[Term], new: Sequence[Term]) -> list[Term]:
    """One step of a fold."""
    return swap(update, {terms.make(Slot(k), (), x.dtype): x for k, x in enumerate([*running, *new])})


def _update(combiner: Computation) -> tuple[Term, ...]:
    slots = [terms.make(Slot(k), (), x.shape.dtype) for k, x in enumerate(combiner.parameters)]
    return tuple(inline(combiner, slots))


def _sum(dtype: DType) -> tuple[Term]:
    return terms.update_by(ops.Add(), dtype)


def _condition(margins: Sequence[Dim]) -> Term:
    return all_of(map(inside, margins))


def _bearing_on(index: Index, guard: Term) -> Term:
    """Without its conditions on other loops, which would have a row's sum under a pad computed for each column."""
    loops = frozenset[Variable]().union(*map(terms.loop_variables, index))
    parts = terms.walk([guard], arguments=lambda x: x.args if isinstance(x.op, ops.And) else ())
    conditions = [x for x in parts if not isinstance(x.op, ops.And)]
    kept = [x for x in conditions if not x.variables or not x.variables.isdisjoint(loops)]
    return guard if len(kept) == len(conditions) else all_of(kept)


def _read_all(wanted: Sequence[Read], guard: Term) -> Steps:
    values = []
    for read in wanted:
        values.append((yield read.operand, read.at, guard))
    return values


def _read_or(read: Read, otherwise: Term, guard: Term) -> Steps:
    condition = _condition(read.margins)
    if condition is FALSE:
        return otherwise
    return select(condition, (yield read.operand, read.at, all_of([guard, condition])), otherwise)


def _first_inside(choices: Sequence[Read], guard: Term, dtype: DType) -> Steps:
    result = constant(0, dtype)
    for read in reversed(choices):
        result = yield from _read_or(read, result, guard)
    return result


def _folded_values(node: Instruction, index: Index, folded: Index, guard: Term, initial: Sequence[Term]) -> Steps:
    """What one step of a fold takes in: the arrays' elements, or their product. Padding holds the initial value."""
    is_product = isinstance(node.op, ops.Contraction)
    values, packed = [], node.op.attributes.get("packed")
    for k, read in enumerate(reads(node, index, folded)[: 2 if is_product else len(initial)]):
        dtype = read.operand.shape.dtype
        value = yield from _read_or(read, constant(0, dtype) if is_product else convert(initial[k], dtype), guard)
        values.append(value if packed else convert(value, initial[0 if is_product else k].dtype))
    if not is_product:
        return values
    return [apply(terms.DotWords(packed) if packed else ops.Multiply(), *values)]


def _reinterpreted(parts: Sequence[Term], dtype: DType, index: Index) -> Term:
    """The bits of `parts`, lowest first, as `dtype`. If that is narrower, the last of `index` picks among them."""
    source = parts[0].dtype
    if source.bits == dtype.bits:
        return _same_bits(parts[0], dtype)
    wide, narrow = (DType.sized(Kind.UNSIGNED, pick(source.bits, dtype.bits)) for pick in (max, min))
    if dtype.bits < source.bits:
        shift = convert(terms.position(index[-1] * dtype.bits), wide)
        return _same_bits(convert(apply(ops.ShiftRightLogical(), _same_bits(parts[0], wide), shift), narrow), dtype)
    shifted = (
        apply(ops.ShiftLeft(), convert(_same_bits(part, narrow), wide), constant(k * source.bits, wide))
        for k, part in enumerate(parts)
    )
    return _same_bits(reduce(lambda x, y: apply(ops.Or(), x, y), shifted), dtype)


def _same_bits(x: Term, dtype: DType) -> Term:
    return convert(x, dtype) if DType.PRED in (x.dtype, dtype) else apply(ops.BitcastConvert(dtype), x)

"""Scalar terms: what a kernel computes for one value of its loop variables.

Terms are interned, so equal work is one object however often a fusion asks for it, and each knows which variables
it depends on, which tells an emitter the outermost loop where it can be computed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from hilo.hlo import ops
from hilo.hlo.dims import (
    Dim,
    Variable,
    provably_negative,
    provably_nonnegative,
    variable,
    variables_in_order,
    variables_of,
)
from hilo.hlo.dtypes import DType
from hilo.hlo.interning import intern
from hilo.hlo.literal import Literal
from hilo.hlo.op import Op


@dataclass(frozen=True, slots=True)
class Position:
    """The value of an index expression."""

    dim: Dim


@dataclass(frozen=True, slots=True)
class Inside:
    """Whether an index expression is at least zero."""

    dim: Dim


@dataclass(frozen=True, slots=True)
class Load:
    """The element at offset `dim` of `memory`; zero where the guard, the first argument, is false.

    If several `parts` share a byte, it is that byte, shifted down to put the element in its lowest bits.
    """

    dim: Dim
    memory: Hashable
    parts: int = 1


@dataclass(frozen=True, slots=True)
class Store:
    """Where the guard, the first argument, holds, writes the second at offset `dim` of `memory`."""

    dim: Dim
    memory: Hashable


@dataclass(frozen=True, slots=True)
class Slot:
    """A parameter of a fold's `update`: first the running values, then the new ones."""

    number: int


@dataclass(frozen=True, slots=True)
class Fold:
    """Reduces N values over `loops`. Arguments: those values, then N initial ones. Read it through `Part` if N > 1."""

    loops: tuple[Variable, ...]
    update: tuple[Term, ...]
    is_contraction: bool = False

    @property
    def combiner(self) -> ops.Binary | None:
        """The update's op, if it is one whose steps can be taken in any order."""
        step, *others = self.update
        is_plain = not others and isinstance(step.op, ops.Binary) and {x.op for x in step.args} == {Slot(0), Slot(1)}
        return step.op if is_plain and step.op.identity(step.dtype) is not None else None


@dataclass(frozen=True, slots=True)
class Transform(Fold):
    """A row, after Hadamard's transform of each `block`. Arguments: an element, and its place in the row.

    Without a `block` it is the row's running fold instead, and a third argument is the initial value.

    Its value is memory, which a load from `TRANSFORMED` reads.
    """

    block: int = 0


TRANSFORMED = "transformed"


@dataclass(frozen=True, slots=True)
class Part:
    number: int


class MultiplyAdd(ops.Fma):
    """Fused only where that is fast."""


class DotWords(ops.Multiply):
    """The sum of the products of the terms in two words."""

    packed: ops.Packing

    def result_type(self, dtype: DType) -> DType:
        return DType.F32 if self.packed.lhs.is_float else DType.S32


INDEXED = (Position, Inside, Load, Store)
"""Ops with an index expression. The terms behind its data-dependent variables are their last arguments."""


class Term:
    """`op` is one of the classes above, a constant, or an elementwise HLO op."""

    __slots__ = ("__weakref__", "args", "dtype", "op", "variables")

    def __init__(self, op: Any, args: tuple[Term, ...], dtype: DType) -> None:
        self.op, self.args, self.dtype = op, args, dtype
        free: frozenset[Variable] = frozenset().union(*(x.variables for x in args))
        if isinstance(op, INDEXED):
            free |= loop_variables(op.dim)
        self.variables: frozenset[Variable] = free.difference(op.loops) if isinstance(op, Fold) else free

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.op}>"


def make(op: Any, args: Iterable[Term], dtype: DType) -> Term:
    args = tuple(args)
    if isinstance(op, INDEXED):
        sources = [v.source for v in variables_of(op.dim) if v.source]
        if sources[1:]:
            sources = [v.source for v in variables_in_order(op.dim) if v.source]
        args += tuple(source for source in sources if source not in args)
    return intern((op, args, dtype), lambda: Term(op, args, dtype))


def loop_variables(dim: Dim) -> frozenset[Variable]:
    """The loop variables that an index expression depends on, directly or through data."""
    return frozenset().union(*(v.source.variables if v.source else [v] for v in variables_of(dim)))


def constant(value: float, dtype: DType) -> Term:
    return make(ops.Constant(Literal.of(value, dtype)), (), dtype)


TRUE, FALSE = constant(True, DType.PRED), constant(False, DType.PRED)


def position(dim: Dim, dtype: DType = DType.S64) -> Term:
    return constant(dim, dtype) if isinstance(dim, int) else make(Position(dim), (), dtype)


def inside(margin: Dim) -> Term:
    if provably_nonnegative(margin):
        return TRUE
    return FALSE if provably_negative(margin) else make(Inside(margin), (), DType.PRED)


def all_of(conditions: Iterable[Term]) -> Term:
    return reduce(lambda x, y: apply(ops.And(), x, y), conditions, TRUE)


def load(memory: Hashable, offset: Dim, dtype: DType, guard: Term = TRUE, after: Sequence[Term] = ()) -> Term:
    """`after` are terms that the load is never computed ahead of, nor less often than."""
    return constant(0, dtype) if guard is FALSE else make(Load(offset, memory), (guard, *after), dtype)


def load_packed(memory: Hashable, offset: Dim, dtype: DType, guard: Term) -> Term:
    """An element narrower than a byte, in its carrier."""
    if guard is FALSE:
        return constant(0, dtype.carrier)
    byte = make(Load(offset, memory, 8 // dtype.bits), [guard], dtype.carrier)
    field = apply(ops.And(), byte, constant((1 << dtype.bits) - 1, byte.dtype))
    if not dtype.is_signed:
        return field
    sign = constant(1 << dtype.bits - 1, byte.dtype)
    return apply(ops.Subtract(), apply(ops.Xor(), field, sign), sign)


def is_plain_load(term: Term) -> bool:
    """Whether it is a load of whole elements with no guard, and no index from data that differs in any loop."""
    is_unguarded = isinstance(term.op, Load) and term.op.parts == 1 and term.args[0] is TRUE
    return is_unguarded and set(term.args[1:]) <= fixed_indices(term)


def fixed_indices(term: Term) -> set[Term]:
    """The indices from data in a load's offset that are the same for a whole kernel, as a moving window's start is."""
    return {v.source for v in variables_of(term.op.dim) if v.source and not v.source.variables}


def store(memory: Hashable, offset: Dim, value: Term, guard: Term = TRUE) -> Term:
    return make(Store(offset, memory), (guard, value), value.dtype)


def update_by(op: ops.Binary, dtype: DType) -> tuple[Term]:
    """The `update` of a fold that combines with one op."""
    return (apply(op, *(make(Slot(k), (), dtype) for k in range(2))),)


def fold(op: ops.Binary, x: Term, loops: Iterable[Variable]) -> Term:
    """`x` combined over those of `loops` that it depends on, by an op for which once is as good as many times."""
    used, identity = tuple(v for v in loops if v in x.variables), op.identity(x.dtype)
    assert identity is not None
    return make(Fold(used, update_by(op, x.dtype)), (x, constant(identity, x.dtype)), x.dtype) if used else x


def convert(x: Term, dtype: DType) -> Term:
    if x.dtype is dtype:
        return x
    if isinstance(x.op, Position) and dtype in (DType.S32, DType.S64):
        return position(x.op.dim, dtype)
    return make(ops.Convert(dtype), [x], dtype)


def select(condition: Term, on_true: Term, on_false: Term) -> Term:
    if condition is TRUE or on_true is on_false:
        return on_true
    if condition is FALSE:
        return on_false
    if isinstance(on_true.op, Load) and on_true.args[0] is condition and on_false is constant(0, on_false.dtype):
        return on_true
    return make(ops.Select(), (condition, on_true, on_false), on_true.dtype)


def apply(op: Op, *args: Term) -> Term:
    """An elementwise op. Arithmetic on positions stays an index expression, so that bounds can be proved."""
    x = args[0]
    match op:
        case ops.Select():
            return select(*args)
        case ops.Convert(dtype):
            return convert(x, dtype)
        case ops.BitcastConvert(dtype):
            return x if dtype is x.dtype else make(op, args, dtype)
        case ops.And() if TRUE in args or FALSE in args or x is args[1]:
            return FALSE if FALSE in args else args[x is TRUE]
        case ops.Add() | ops.Subtract() | ops.Compare() if any(isinstance(y.op, Position) for y in args):
            left, right = map(as_dim, args)
            if left is not None and right is not None:
                if isinstance(op, ops.Compare):
                    return _compare_positions(op.direction, left - right)
                return position(left + right if isinstance(op, ops.Add) else left - right, x.dtype)
    assert isinstance(op, ops.Elementwise)
    return make(op, args, op.result_type(x.dtype))


def add_product(total: Term, product: Term) -> Term:
    """A step of a dot or a convolution, whose products nothing else can see."""
    if type(product.op) is ops.Multiply and total.dtype is DType.F32:
        return make(MultiplyAdd(), (*product.args, total), total.dtype)
    return apply(ops.Add(), total, product)


_SMALL = 1 << 24


def as_dim(x: Term) -> Dim | None:
    """The term as an index expression, if it is one. Constants must be too small to make a sum wrap."""
    if isinstance(x.op, Position):
        return x.op.dim
    if isinstance(x.op, ops.Constant) and x.dtype.is_integer and abs(value := int(x.op.literal.array)) < _SMALL:
        return value
    return None


def _compare_positions(direction: ops.Direction, difference: Dim) -> Term:
    margins = {"GE": difference, "GT": difference - 1, "LE": -difference, "LT": -difference - 1}
    if direction.name in margins:
        return inside(margins[direction.name])
    equal = all_of([inside(difference), inside(-difference)])
    return equal if direction is ops.Direction.EQ else apply(ops.Not(), equal)


def clamped_index(x: Term, limit: Dim) -> Dim:
    """An integer from data, clamped to `0..limit`, as an index expression."""
    known = as_dim(x)
    if known is not None and inside(known) is inside(limit - known) is TRUE:
        return known
    if limit == 0:
        return 0
    low = apply(ops.Maximum(), as_signed(x), constant(0, DType.S64))
    return variable("data", limit + 1, apply(ops.Minimum(), low, position(limit)))


def checked_index(x: Term, limit: Dim) -> tuple[Dim, Term]:
    """An index in `0..limit` that is `x` if `x` is in that range; and whether it is, unless the range is empty."""
    if (known := as_dim(x)) is not None:
        return clamped_index(x, limit), all_of([inside(known), inside(limit - known)])
    wide, last = convert(x, DType.U64), convert(position(limit), DType.U64)  # Negative numbers become huge.
    index = variable("data", limit + 1, convert(apply(ops.Minimum(), wide, last), DType.S64)) if limit != 0 else 0
    return index, apply(ops.Compare(ops.Direction.LE), wide, last)


def as_signed(x: Term) -> Term:
    """Any integer as an s64, saturating."""
    if x.dtype is DType.U64:
        x = apply(ops.Minimum(), x, constant(DType.S64.highest, DType.U64))
    return convert(x, DType.S64)


def walk(
    roots: Iterable[Term],
    enter: Callable[[Term], bool] = lambda _: True,
    arguments: Callable[[Term], Sequence[Term]] = lambda term: term.args,
) -> list[Term]:
    """The terms under `roots` that `enter` accepts, arguments first, not looking inside the others."""
    seen: set[Term] = set()
    order: list[Term] = []
    stack = [(term, False) for term in reversed(list(roots))]
    while stack:
        term, finished = stack.pop()
        if finished:
            order.append(term)
        elif term not in seen and enter(term):
            seen.add(term)
            stack.append((term, True))
            stack.extend((x, False) for x in reversed(arguments(term)))
    return order

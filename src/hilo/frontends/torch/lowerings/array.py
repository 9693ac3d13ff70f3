"""An instruction with NumPy's operators and broadcasting, so that a lowering reads like its formula."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import torch

from hilo.frontends.torch import private
from hilo.hlo import ops, special
from hilo.hlo.builder import Builder
from hilo.hlo.dims import Dim, Expr, concrete, maximum, product, provably_nonnegative
from hilo.hlo.dtypes import DType
from hilo.hlo.formula import Operators
from hilo.hlo.module import Computation, Instruction
from hilo.hlo.op import Op, other_dimensions
from hilo.hlo.shape import Dims, Shape


@dataclass(frozen=True, slots=True)
class RuntimeScalar:
    """A Python number that is passed when the program runs, as a rank-0 pred, s64, f64 or c128."""

    value: Instruction


Size: TypeAlias = int | Expr
"""A `Dim` that can be inspected in annotations."""
Scalar: TypeAlias = complex | Expr | RuntimeScalar


def _unary(op: Op) -> Callable[[Array], Array]:
    return lambda x: x.apply(op)


def _binary(op: Op) -> Callable[[Array, Operand], Array]:
    return lambda x, y: x.apply(op, y)


class Array(Operators):
    """The other operand of an operator is converted to this array's element type. `/` on integers truncates."""

    __slots__ = ("builder", "dims", "dtype", "node", "rank")
    dtype: DType

    def __init__(self, builder: Builder, node: Instruction) -> None:
        self.builder, self.node = builder, node
        self.dtype, self.dims, self.rank = node.shape.dtype, node.shape.dims, node.shape.rank

    @staticmethod
    def of(b: Builder, value: Operand, dtype: DType) -> Array:
        if isinstance(value, Array):
            return value.to(dtype)
        if isinstance(value, RuntimeScalar):
            return Array(b, value.value).to(dtype)
        if dtype.is_narrow:
            return Array.of(b, value, DType.F32).to(dtype)
        if not isinstance(value, Expr):
            return Array(b, b.constant(value, dtype))
        if provably_nonnegative(value):
            return Array(b, b.size(value, dtype))
        above, below = (b.size(maximum(part, 0), DType.S64) for part in (value, -value))
        return Array(b, b.subtract(above, below)).to(dtype)

    def like(self, value: Operand) -> Array:
        return Array.of(self.builder, value, self.dtype)

    def emit(self, op: Op, *others: Array) -> Array:
        return self._new(self.builder.emit(op, self.node, *(x.node for x in others)))

    def unpack(self) -> list[Array]:
        return [self._new(node) for node in self.builder.unpack(self.node)]

    def _new(self, node: Instruction) -> Array:
        return self if node is self.node else Array(self.builder, node)

    # Element types

    def to(self, dtype: DType) -> Array:
        """Converted as eager does, which reaches the narrow types by way of a 32-bit one."""
        node = self.node
        if dtype is not self.dtype and dtype.is_narrow:
            return self._new(self.builder.convert(_within_float8(self.to(DType.F32), dtype).node, dtype))
        if dtype is not self.dtype and dtype.bits < 32 and (dtype.is_float or self.dtype.is_float):
            node = self.builder.convert(node, DType.S32 if dtype.is_integer else dtype.accumulator)
        return self._new(self.builder.convert(node, dtype))

    def widened(self) -> Array:
        """In the type that eager computes in."""
        return self.to(self.dtype.accumulator)

    def bitcast(self, dtype: DType) -> Array:
        return self._new(self.builder.bitcast_convert(self.node, dtype))

    # Elementwise

    def combine(self, op: Op, *terms: Operand) -> Array:
        first, *rest = broadcast(*map(self.like, terms))
        return first.emit(op, *rest)

    def apply(self, op: Op, *others: Operand) -> Array:
        return self.combine(op, self, *others)

    def call(self, function: Callable[..., Instruction], *others: Operand) -> Array:
        """Like `apply`, for a function of a builder and instructions."""
        return self._new(function(self.builder, *(x.node for x in broadcast(self, *map(self.like, others)))))

    maximum, minimum, fmod = _binary(ops.Maximum()), _binary(ops.Minimum()), _binary(ops.Remainder())
    exp, expm1, log, log1p = _unary(ops.Exp()), _unary(ops.Expm1()), _unary(ops.Log()), _unary(ops.Log1p())
    sqrt, rsqrt, erf = _unary(ops.Sqrt()), _unary(ops.Rsqrt()), _unary(ops.Erf())
    sin, cos, tanh, sigmoid = _unary(ops.Sin()), _unary(ops.Cos()), _unary(ops.Tanh()), _unary(ops.Logistic())
    floor, ceil, round = _unary(ops.Floor()), _unary(ops.Ceil()), _unary(ops.RoundNearestEven())
    real, imag = _unary(ops.Real()), _unary(ops.Imag())

    def at_least(self, low: Operand) -> Array:
        """Unlike `maximum`, this keeps a zero's own sign, as eager's clamps do."""
        return where((self < low) | self.like(low).is_nan(), low, self) if self.dtype.is_float else self.maximum(low)

    def at_most(self, high: Operand) -> Array:
        return (
            where((self > high) | self.like(high).is_nan(), high, self) if self.dtype.is_float else self.minimum(high)
        )

    def clamp(self, low: Operand, high: Operand) -> Array:
        return self.at_least(low).at_most(high)

    def is_nan(self) -> Array:
        return self.ne(self)

    def conj(self) -> Array:
        return self.call(special.conj) if self.dtype.is_complex else self

    # Rearranging

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def axes(self, dims: int | Sequence[int] | None) -> tuple[int, ...]:
        """The axes that a reduction's `dim` names: none means all, and a scalar has none."""
        listed = [dims] if isinstance(dims, int) else dims
        return tuple(sorted(map(self.axis, listed)) if listed and self.rank else range(self.rank))

    def count(self, axes: Iterable[int] | None = None) -> Dim:
        return product(self.dims if axes is None else (self.dims[d] for d in axes))

    def spread(self, dims: Sequence[Dim], axes: Iterable[int]) -> Array:
        """Broadcast to `dims`, with this array's axes placed at `axes`."""
        node, axes = self.node, tuple(axes)
        if isinstance(inner := node.op, ops.Broadcast) and tuple(dims) != self.dims:
            node, axes = node.operands[0], tuple(axes[d] for d in inner.dimensions)
        return self._new(self.builder.broadcast(node, dims, axes))

    def broadcast_to(self, dims: Sequence[Dim]) -> Array:
        return self.spread(dims, range(len(dims) - self.rank, len(dims)))

    def unsqueeze(self, *axes: int) -> Array:
        """With new axes of size 1, which are at `axes` in the result."""
        rank = self.rank + len(axes)
        kept = other_dimensions(rank, (d % rank for d in axes))
        sizes = dict(zip(kept, self.dims))
        return self.spread([sizes.get(d, 1) for d in range(rank)], kept)

    def squeeze(self, *axes: int) -> Array:
        return self.reshape(self.dims[d] for d in other_dimensions(self.rank, map(self.axis, axes)))

    def reshape(self, dims: Iterable[Dim]) -> Array:
        return self._new(self.builder.reshape(self.node, dims))

    def flatten(self, start: int = 0) -> Array:
        return self.reshape([*self.dims[:start], product(self.dims[start:])])

    def resize_axis(self, axis: int, *sizes: Dim) -> Array:
        """With one axis split into several."""
        return self.reshape([*self.dims[:axis], *sizes, *self.dims[axis + 1 :]])

    def at_least_1d(self) -> Array:
        return self if self.rank else self.unsqueeze(0)

    def transpose(self, order: Iterable[int]) -> Array:
        return self._new(self.builder.transpose(self.node, order))

    def move_axis(self, source: int, destination: int) -> Array:
        order = list(other_dimensions(self.rank, [self.axis(source)]))
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(order)

    def reverse(self, *axes: int) -> Array:
        return self._new(self.builder.reverse(self.node, axes))

    def slice(self, axis: int, start: Dim, limit: Dim, stride: int = 1) -> Array:
        return self._new(self.builder.slice_along(self.node, self.axis(axis), start, limit, stride))

    def at(self, axis: int, position: Dim) -> Array:
        return self.slice(axis, position, position + 1).squeeze(axis)

    def pad(self, padding: dict[int, ops.Padding], value: Operand = 0) -> Array:
        edges = [padding.get(d, ops.Padding()) for d in range(self.rank)]
        return self._new(self.builder.pad(self.node, self.like(value).node, edges))

    def stored(self) -> Array:
        """The same, but in memory, with its axes in this order. Nothing is fused across it."""
        return self.flatten().emit(ops.OptimizationBarrier()).reshape(self.dims)

    def positions(self, axis: int, dtype: DType = DType.S32) -> Array:
        """The index along `axis` of each element."""
        return self._new(self.builder.iota(self.dims, self.axis(axis), dtype))

    # Reducing

    def reduce(self, op: Op, initial: complex, axes: Sequence[int]) -> Array:
        return self._new(self.builder.reduce(self.node, op, initial, map(self.axis, axes))) if axes else self

    def sum(self, axes: Sequence[int]) -> Array:
        return self.reduce(ops.Add(), 0, axes)

    def mean(self, axes: Sequence[int]) -> Array:
        return self.sum(axes) / self.count(axes)

    def max(self, axes: Sequence[int]) -> Array:
        return self.reduce(ops.Maximum(), self.dtype.lowest, axes)

    def min(self, axes: Sequence[int]) -> Array:
        return self.reduce(ops.Minimum(), self.dtype.highest, axes)

    def any(self, axes: Sequence[int]) -> Array:
        return self.to(DType.PRED).reduce(ops.Or(), False, axes)

    def all(self, axes: Sequence[int]) -> Array:
        return self.to(DType.PRED).reduce(ops.And(), True, axes)


Operand: TypeAlias = Array | Scalar


def _within_float8(x: Array, dtype: DType) -> Array:
    """Where HLO's conversion gives NaN, eager's may give the nearest size."""
    if dtype is DType.F8E8M0FNU:
        return where(abs(x) <= dtype.lowest, x.like(dtype.lowest), abs(x).at_least(2 * dtype.lowest))
    return x.clamp(dtype.lowest, dtype.highest) if dtype is DType.F8E4M3FN and _saturates_e4m3fn() else x


@cache
def _saturates_e4m3fn() -> bool:
    """Releases of torch differ."""
    with private.without_modes():
        return not torch.full([], 1000.0, device=private.CPU).to(torch.float8_e4m3fn).float().isnan()


def broadcast_dims(*shapes: Dims) -> Dims:
    rank = max(map(len, shapes))
    sizes = ({dims[d] for dims in shapes if len(dims) >= -d} - {1} or {1} for d in range(-rank, 0))
    return tuple(size.pop() if len(size) == 1 else max(map(concrete, size)) for size in sizes)


def broadcast(*arrays: Array) -> Sequence[Array]:
    if all(x.dims == arrays[0].dims for x in arrays):
        return arrays
    dims = broadcast_dims(*(x.dims for x in arrays))
    return [x.broadcast_to(dims) for x in arrays]


def where(condition: Array, on_true: Operand, on_false: Operand) -> Array:
    """At least one choice is an array; the first such gives the element type."""
    model = on_true if isinstance(on_true, Array) else on_false
    assert isinstance(model, Array)
    predicate, *choices = broadcast(condition, model.like(on_true), model.like(on_false))
    return predicate.emit(ops.Select(), *choices)


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    return parts[0].emit(ops.Concatenate(parts[0].axis(axis)), *parts[1:]) if len(parts) > 1 else parts[0]


def stack(parts: Sequence[Array], axis: int) -> Array:
    return concatenate([x.unsqueeze(axis) for x in parts], axis)


def scalar_function(b: Builder, body: Callable[..., Any], dtypes: Iterable[DType]) -> Computation:
    """`body`, which takes scalars of `dtypes` and gives one or a tuple, as a computation."""

    def root(inner: Builder, *parameters: Instruction) -> Instruction:
        result = body(*(Array(inner, parameter) for parameter in parameters))
        return result.node if isinstance(result, Array) else inner.pack(x.node for x in result)

    return b.computation(body.__name__.strip("_<>"), map(Shape, dtypes), root)


def branch(
    condition: Array, on_true: Callable[..., Any], on_false: Callable[..., Any], *operands: Array
) -> list[Array]:
    """Both functions take the operands, may use no other array, and give a list."""
    b = condition.builder
    packed = Array(b, b.pack(x.node for x in operands))

    def computation(body: Callable[..., Any]) -> Computation:
        return b.computation(
            "branch", [packed.node.shape], lambda inner, x: inner.pack(y.node for y in body(*Array(inner, x).unpack()))
        )

    return condition.emit(ops.Conditional((computation(on_true), computation(on_false))), packed, packed).unpack()


def while_loop(
    condition: Callable[..., Array], body: Callable[..., Iterable[Array]], state: Sequence[Array]
) -> list[Array]:
    """Both functions take the parts of the state, and may use no other array."""
    b = state[0].builder
    packed = Array(b, b.pack(x.node for x in state))
    shapes = [packed.node.shape]
    test = b.computation("condition", shapes, lambda inner, x: condition(*Array(inner, x).unpack()).node)
    step = b.computation("body", shapes, lambda inner, x: inner.pack(y.node for y in body(*Array(inner, x).unpack())))
    return packed.emit(ops.While(test, step)).unpack()

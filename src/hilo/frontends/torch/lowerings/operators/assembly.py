"""Operators that join, pad, repeat and reorder elements."""

from functools import partial

import numpy as np

from hilo.frontends.torch.lowerings.array import Array, Scalar, Size, concatenate, stack, where
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.table import aten, lowering
from hilo.hlo import ops
from hilo.hlo.dims import Dim, concrete, maximum, minimum, provably_negative, provably_nonnegative
from hilo.hlo.dtypes import DType


@lowering(aten.cat)
def cat(c: Context, parts: list[Array], dim: int) -> Array:
    return concatenate([x.to(c.result.dtype) for x in parts if 0 not in x.dims], dim)


@lowering(aten.stack)
def stacked(c: Context, parts: list[Array], dim: int) -> Array:
    return stack([x.to(c.result.dtype) for x in parts], dim)


def edges(x: Array, padding: list[Size]) -> dict[int, ops.Padding]:
    """PyTorch lists the two edges of each axis, starting from the last."""
    return {x.rank - 1 - i: ops.Padding(*pair) for i, pair in enumerate(zip(padding[::2], padding[1::2]))}


@lowering(aten.constant_pad_nd)
def constant_pad(c: Context, x: Array, padding: list[Size], value: Scalar) -> Array:
    return x.pad(edges(x, padding), value)


@lowering(aten.flip)
def flip(c: Context, x: Array, dims: list[int]) -> Array:
    return x.reverse(*x.axes(dims)) if dims else x


@lowering(aten.roll)
def roll(c: Context, x: Array, shifts: list[Size], dims: list[int]) -> Array:
    x = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0]):
        size = x.dims[dim]
        cut = -shift % size
        x = concatenate([x.slice(dim, cut, size), x.slice(dim, 0, cut)], dim) if cut != 0 else x
    return x


@lowering(aten.repeat)
def repeat(c: Context, x: Array, repeats: list[Size]) -> Array:
    x = x.unsqueeze(*range(len(repeats) - x.rank))
    return x.spread([size for pair in zip(repeats, x.dims) for size in pair], range(1, 2 * x.rank, 2))


def _diagonal_number(x: Array) -> Array:
    return x.positions(-1) - x.positions(-2)


def _in_s32(diagonal: Size) -> Size:
    """One further out gives the same triangle."""
    return max(-(2**31), min(diagonal, 2**31 - 1)) if isinstance(diagonal, int) else diagonal


@lowering(aten.tril)
def lower_triangle(c: Context, x: Array, diagonal: Size) -> Array:
    return where(_diagonal_number(x) <= _in_s32(diagonal), x, 0)


@lowering(aten.triu)
def upper_triangle(c: Context, x: Array, diagonal: Size) -> Array:
    return where(_diagonal_number(x) >= _in_s32(diagonal), x, 0)


@lowering(aten.diag_embed)
def diag_embed(c: Context, x: Array, offset: int, dim1: int, dim2: int) -> Array:
    zeros = c.filled(0)
    row, column = zeros.axis(dim1), zeros.axis(dim2)
    return _on_diagonal(zeros, x, offset, row, column)


@lowering(aten.diagonal_backward)
def diagonal_backward(c: Context, grad: Array, sizes: list[Size], offset: int, dim1: int, dim2: int) -> Array:
    return diag_embed(c, grad, offset, dim1, dim2)


@lowering(aten.diagonal_scatter)
def diagonal_scatter(c: Context, x: Array, values: Array, offset: int, dim1: int, dim2: int) -> Array:
    return _on_diagonal(x, values, offset, x.axis(dim1), x.axis(dim2))


def _on_diagonal(x: Array, values: Array, offset: int, row: int, column: int) -> Array:
    if values.dims[-1] == 0:
        return x
    start = max(offset, 0)
    by_column = x.like(values).pad({values.rank - 1: ops.Padding(start, x.dims[column] - start - values.dims[-1])})
    others = [d for d in range(x.rank) if d not in (row, column)]
    by_column = by_column.move_axis(-1, sum(d < column for d in others)).unsqueeze(row)
    return where((x.positions(column) - x.positions(row)).eq(offset), by_column, x)


def _from_start(position: Dim, size: Dim) -> Dim:
    """A position that counts from the end where it is negative."""
    if provably_nonnegative(position):
        return position
    return position + size if provably_negative(position) or concrete(position) < 0 else position


def _with_slice(c: Context, x: Array, values: Array, axis: int, start: Dim, step: int) -> Array:
    if values.dims[axis] == 0:
        return x
    if step == 1:
        starts = [c.array(start if d == axis else 0, DType.S32) for d in range(x.rank)]
        return x.emit(ops.DynamicUpdateSlice(), x.like(values), *starts)
    padding = {axis: ops.Padding(start, x.dims[axis] - start - (values.dims[axis] - 1) * step - 1, step - 1)}
    written = c.array(True, DType.PRED).broadcast_to(values.dims).pad(padding, False)
    return where(written, x.like(values).pad(padding), x)


def _slice_start(start: Size | None, size: Dim) -> Dim:
    return minimum(maximum(_from_start(start or 0, size), 0), size)


@lowering(aten.slice_scatter)
def slice_scatter(
    c: Context, x: Array, values: Array, dim: int, start: Size | None, end: Size | None, step: int
) -> Array:
    return _with_slice(c, x, values, x.axis(dim), _slice_start(start, x.dims[dim]), step)


@lowering(aten.select_scatter)
def select_scatter(c: Context, x: Array, values: Array, dim: int, index: Size) -> Array:
    return _with_slice(c, x, values.unsqueeze(dim), x.axis(dim), _from_start(index, x.dims[dim]), 1)


def _padded_to_result(c: Context, x: Array, dim: int, start: Dim, step: int) -> Array:
    if x.dims[dim] == 0:
        return c.filled(0)
    high = c.result.dims[dim] - start - (x.dims[dim] - 1) * step - 1
    return x.pad({x.axis(dim): ops.Padding(start, high, step - 1)})


@lowering(aten.slice_backward)
def slice_backward(c: Context, grad: Array, sizes: list[Size], dim: int, start: Size, end: Size, step: int) -> Array:
    return _padded_to_result(c, grad, dim, _slice_start(start, sizes[dim]), step)


@lowering(aten.select_backward)
def select_backward(c: Context, grad: Array, sizes: list[Size], dim: int, index: Size) -> Array:
    return _padded_to_result(c, grad.unsqueeze(dim), dim, _from_start(index, sizes[dim]), 1)


def _permuted_tail(x: Array, sizes: list[Dim], order: list[int]) -> Array:
    """The last three axes, split into `sizes` and then reordered."""
    batch = x.rank - 3
    return x.reshape([*x.dims[:batch], *sizes]).transpose([*range(batch), *(batch + d for d in order)])


@lowering(aten.pixel_shuffle)
def pixel_shuffle(c: Context, x: Array, factor: int) -> Array:
    return _permuted_tail(x, [c.result.dims[-3], factor, factor, *x.dims[-2:]], [0, 3, 1, 4, 2])


@lowering(aten.pixel_unshuffle)
def pixel_unshuffle(c: Context, x: Array, factor: int) -> Array:
    height, width = c.result.dims[-2:]
    return _permuted_tail(x, [x.dims[-3], height, factor, width, factor], [0, 2, 4, 1, 3])


@lowering(aten.channel_shuffle)
def channel_shuffle(c: Context, x: Array, groups: int) -> Array:
    return x.resize_axis(1, groups, x.dims[1] // groups).move_axis(1, 2)


def triangle_positions(c: Context, rows: int, columns: int, offset: int, *, upper: bool) -> Array:
    return Array(c, c.constant((np.triu_indices if upper else np.tril_indices)(rows, offset, columns), DType.S64))


lowering(aten.tril_indices)(partial(triangle_positions, upper=False))
lowering(aten.triu_indices)(partial(triangle_positions, upper=True))

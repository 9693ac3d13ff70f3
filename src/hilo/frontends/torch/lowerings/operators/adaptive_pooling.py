"""Pooling to a given size, over windows that vary."""

from dataclasses import replace
from functools import partial

from hilo.frontends.torch.lowerings.array import Array, where
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.operators.addressing import checked, put_along, take, take_along
from hilo.frontends.torch.lowerings.operators.pooling import flat_positions, unpool_maxima
from hilo.frontends.torch.lowerings.operators.reductions import extreme_and_position
from hilo.frontends.torch.lowerings.operators.taps import Repeats, Taps
from hilo.frontends.torch.lowerings.table import aten, lowering
from hilo.hlo.dims import Dim, ceil_div, exact_quotient, minimum
from hilo.hlo.dtypes import DType


def _windows(c: Context, size: Dim, pooled: Dim) -> Taps:
    """A short window repeats its last element, which is then not valid."""
    outputs = c.arange(pooled, DType.S64)
    start, limit = outputs * size / pooled, ((outputs + 1) * size + (pooled - 1)) / pooled
    index = c.arange(minimum(ceil_div(size, pooled) + 1, size), DType.S64).unsqueeze(1) + start
    return Taps(index.minimum(limit - 1), 1 / (limit - start).to(c.result.dtype.accumulator), index < limit)


def _average(c: Context, x: Array, *, rank: int) -> Array:
    x, pooled = x.widened(), c.result.dims
    widths = [exact_quotient(size, count) for size, count in zip(x.dims[-rank:], pooled[-rank:])]
    if all(count == 1 for count in pooled[-rank:]):
        return x.mean(range(x.rank - rank, x.rank))
    if all(widths):
        blocks = x.reshape([*x.dims[:-rank], *(size for pair in zip(pooled[-rank:], widths) for size in pair if size)])
        return blocks.mean(range(x.rank - rank + 1, blocks.rank, 2))
    for axis in range(x.rank - rank, x.rank):
        x = _windows(c, x.dims[axis], pooled[axis]).forward(x, axis)
    return x


def _average_backward(c: Context, grad: Array, *, rank: int) -> Array:
    grad = grad.widened()
    for axis in reversed(range(grad.rank - rank, grad.rank)):
        size, pooled = c.result.dims[axis], grad.dims[axis]
        if width := exact_quotient(size, pooled):
            grad = Repeats(width).forward(grad / width, axis)
        else:  # The windows over an element are those that it would have if the sizes were swapped.
            over = _windows(c, pooled, size)
            grad = replace(over, weight=take(_windows(c, size, pooled).weight, 0, over.index)).forward(grad, axis)
    return grad


def _maximum(c: Context, x: Array, *, rank: int) -> tuple[Array, Array]:
    start = x.rank - rank
    positions = flat_positions(c, x.dims[start:])
    if all(count == 1 for count in c.result.dims[start:]):
        return _maxima(c, x.flatten(start), positions.flatten())
    for axis in reversed(range(rank)):
        positions = take(positions, axis, _windows(c, x.dims[start + axis], c.result.dims[start + axis]).index)
    positions = positions.transpose([*range(1, 2 * rank, 2), *range(0, 2 * rank, 2)]).flatten(rank)
    return _maxima(c, take(x.flatten(start), start, positions), positions)


def _maxima(c: Context, windows: Array, positions: Array) -> tuple[Array, Array]:
    """Along the last axis. Eager keeps the first of equal maxima, but the last of NaNs."""
    values, first = extreme_and_position(c, windows, -1, by=Array.max)
    choice = where(values.is_nan(), where(windows.is_nan(), windows.positions(-1), 0).max([-1]), first)
    return values, take_along(positions.broadcast_to(windows.dims), -1, choice.unsqueeze(-1))


def _fractional(c: Context, x: Array, kernel: list[int], size: list[int], samples: Array) -> tuple[Array, Array]:
    """Each plane has a random phase for each axis, listed from the last axis in two dimensions but not in three."""
    rank = len(kernel)
    start = x.rank - rank
    samples = samples.slice(0, 0, x.count(range(start - 1))).reshape([*x.dims[:start], rank])
    positions = c.array(0, DType.S32)
    for axis, (extent, taps, count) in enumerate(zip(x.dims[start:], kernel, size)):
        phase = samples.at(-1, axis if rank == 3 else 1 - axis).unsqueeze(-1)
        step, outputs = phase.like(extent - taps) / max(count - 1, 1), c.arange(count)
        begins = ((phase + outputs) * step).to(DType.S32) - (phase * step).to(DType.S32)
        index = where(outputs < count - 1, begins, extent - taps).unsqueeze(-1) + c.arange(taps)
        placed = [*range(start), start + axis, start + rank + axis]
        positions = positions * extent + index.spread([*c.result.dims, *kernel], placed)
    windows = take_along(x.flatten(start), -1, positions.flatten(start))
    return _maxima(c, windows.reshape(positions.dims).flatten(x.rank), positions.flatten(x.rank))


def _fractional_backward(c: Context, grad: Array, x: Array, kernel: list[int], size: list[int], at: Array) -> Array:
    return unpool_maxima(c, grad, x, at, rank=len(kernel))


def _unpool(c: Context, x: Array, positions: Array, *, rank: int) -> Array:
    planes = c.filled(0).flatten(x.rank - rank)
    positions = checked(c, positions, planes.dims[-1], RuntimeError, "Found an invalid max index")
    return put_along(planes, -1, positions.flatten(x.rank - rank), x.flatten(x.rank - rank))


for rank in (1, 2, 3):
    lowering(getattr(aten, f"adaptive_avg_pool{rank}d"))(partial(_average, rank=rank))

for rank in (2, 3):
    lowering(getattr(aten, f"_adaptive_avg_pool{rank}d"))(partial(_average, rank=rank))
    lowering(getattr(aten, f"_adaptive_avg_pool{rank}d_backward"))(partial(_average_backward, rank=rank))
    lowering(getattr(aten, f"adaptive_max_pool{rank}d"))(partial(_maximum, rank=rank))
    lowering(getattr(aten, f"adaptive_max_pool{rank}d_backward"))(partial(unpool_maxima, rank=rank))
    lowering(getattr(aten, f"max_unpool{rank}d"))(partial(_unpool, rank=rank))
    lowering(getattr(aten, f"fractional_max_pool{rank}d"))(_fractional)
    lowering(getattr(aten, f"fractional_max_pool{rank}d_backward"))(_fractional_backward)

"""Pooling over fixed windows, and its gradients."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce

from hilo.frontends.torch.lowerings.array import Array, where
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.operators.addressing import add, put_along
from hilo.frontends.torch.lowerings.operators.convolution import per_axis
from hilo.frontends.torch.lowerings.operators.scans import reduce_windows
from hilo.frontends.torch.lowerings.table import aten, lowering
from hilo.hlo import ops
from hilo.hlo.dims import Dim, concrete, exact_quotient, maximum, product, provably_nonnegative
from hilo.hlo.dtypes import DType

Window = dict[int, ops.WindowDimension]
_MOST_OVERLAPS = 9


def _window(x: Array, pooled: Sequence[Dim], rank: int, *settings: Sequence[int]) -> Window:
    """From the kernel, stride, padding and dilation, with as much padding at the end as gives the pooled size."""
    kernel, stride, padding, dilation = settings
    window = {}
    values = (per_axis(setting, rank) for setting in (kernel, stride or kernel, padding, dilation))
    for axis, size, step, low, spacing in zip(range(x.rank - rank, x.rank), *values):
        high = maximum((pooled[axis] - 1) * step + (size - 1) * spacing + 1 - x.dims[axis] - low, 0)
        window[axis] = ops.WindowDimension(size, step, low, high, window_dilation=spacing)
    return window


def _better(best: Array, best_at: Array, value: Array, at: Array) -> tuple[Array, Array]:
    """Eager keeps the first of equal maxima, but the last of NaNs."""
    wins = (value > best) | (value.eq(best) & (at < best_at)) | (value.is_nan() & (~best.is_nan() | (at > best_at)))
    return where(wins, value, best), where(wins, at, best_at)


def flat_positions(c: Context, dims: Sequence[Dim]) -> Array:
    return c.arange(product(dims)).reshape(dims)


def _max_pool(
    c: Context, x: Array, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int], *, rank: int
) -> tuple[Array, Array]:
    """The values do not depend on the positions, which cost nothing where nobody reads them."""
    x, window = x.widened(), _window(x, c.result.dims, rank, kernel, stride, padding, dilation)
    [values] = reduce_windows([x], [x.dtype.lowest], Array.maximum, window)
    positions = flat_positions(c, x.dims[-rank:]).broadcast_to(x.dims)
    return values, reduce_windows([x, positions], [x.dtype.lowest, DType.S32.highest], _better, window)[1]


def unpool_maxima(c: Context, grad: Array, x: Array, positions: Array, *, rank: int) -> Array:
    start = x.rank - rank
    planes = c.filled(0).widened().flatten(start)
    return put_along(planes, -1, positions.flatten(start), grad.flatten(start), add)


def _neighbours(w: ops.WindowDimension) -> range:
    """The windows that reach into the first stride of the input, by number."""
    low, span = concrete(w.low), (concrete(w.size) - 1) * w.window_dilation
    return range(-((span - low) // w.stride), (w.stride - 1 + low) // w.stride + 1)


def _unpool_by_phases(c: Context, grad: Array, positions: Array, window: Window) -> Array:
    """Each element asks the few windows over it whether it was their maximum. Unlike a scatter, this fuses."""
    start, dims = min(window), c.result.dims
    strides = [*dims[:start], *(n for axis, w in window.items() for n in (dims[axis] // w.stride, w.stride))]
    own = flat_positions(c, dims[start:]).reshape(strides[start:])
    shares = []
    for shifts in itertools.product(*map(_neighbours, window.values())):
        edges = {d: ops.Padding(-n, dims[d] // window[d].stride + n - grad.dims[d]) for d, n in zip(window, shifts)}
        at, share = (y.pad(edges).unsqueeze(*range(start + 1, len(strides), 2)) for y in (positions, grad))
        shares.append(where(at.eq(own), share, 0))
    return reduce(add, shares).reshape(dims)


def _max_pool_backward(
    c: Context,
    grad: Array,
    x: Array,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    positions: Array,
    *,
    rank: int,
) -> Array:
    window = _window(x, grad.dims, rank, kernel, stride, padding, dilation)
    has_whole_strides = all(exact_quotient(x.dims[axis], w.stride) for axis, w in window.items())
    if has_whole_strides and math.prod(len(_neighbours(w)) for w in window.values()) <= _MOST_OVERLAPS:
        return _unpool_by_phases(c, grad.widened(), positions.to(DType.S32), window)
    return unpool_maxima(c, grad, x, positions, rank=rank)


def _averaged(c: Context, sums: Array, x: Array, window: Window, count_padding: bool, divisor: int | None) -> Array:
    """Divides by how many elements each window covers. What hangs over the padding's end never counts."""
    counts = []
    for axis, w in window.items():
        margin = w.low if count_padding else 0
        if w.low == margin and provably_nonnegative(margin - w.high):
            counts.append(c.array(w.size, DType.S32))
            continue
        start = c.arange(sums.dims[axis]) * w.stride - w.low
        count = (start + w.size).minimum(x.dims[axis] + margin) - start.maximum(-margin)
        counts.append(count.unsqueeze(*range(1, x.rank - axis)))
    return sums / (divisor or reduce(Array.__mul__, counts))


def _average_pool(
    c: Context,
    x: Array,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
    *,
    rank: int,
) -> Array:
    window = _window(x, c.result.dims, rank, kernel, stride, padding, [1])
    [sums] = reduce_windows([x.widened()], [0], add, window)
    return _averaged(c, sums, x, window, count_padding, divisor)


def _average_pool_backward(
    c: Context,
    grad: Array,
    x: Array,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
    *,
    rank: int,
) -> Array:
    window = _window(x, grad.dims, rank, kernel, stride, padding, [1])
    shares = _averaged(c, grad.widened(), x, window, count_padding, divisor)
    transposed = {
        axis: ops.WindowDimension(
            w.size, 1, w.size - 1 - w.low, x.dims[axis] + w.low - 1 - (grad.dims[axis] - 1) * w.stride, w.stride
        )
        for axis, w in window.items()
    }
    return reduce_windows([shares], [0], add, transposed)[0]


for rank in (1, 2, 3):
    names = f"max_pool{rank}d", f"max_pool{rank}d_with_indices"
    lowering(*(getattr(aten, name) for name in names))(partial(_max_pool, rank=rank))
    lowering(getattr(aten, f"avg_pool{rank}d"))(partial(_average_pool, rank=rank))

for rank in (2, 3):
    lowering(getattr(aten, f"max_pool{rank}d_with_indices_backward"))(partial(_max_pool_backward, rank=rank))
    lowering(getattr(aten, f"avg_pool{rank}d_backward"))(partial(_average_pool_backward, rank=rank))

"""Resizing images, and its gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hilo.frontends.torch.lowerings.array import Array, Size, stack, where
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.operators.taps import Picks, Repeats, Resampler, Taps, resample, resample_backward
from hilo.frontends.torch.lowerings.table import aten, decline_if, lowering
from hilo.hlo.dims import Dim, concrete, exact_quotient, total
from hilo.hlo.dtypes import DType
from hilo.hlo.shape import Dims

CUBIC_SHARPNESS = -0.75
_SMALL_IMAGE = 128
"""Up to this sum of the result's height and width, eager has another kernel for the nearest pixels."""


@dataclass(frozen=True)
class _Axis:
    """One axis to resize. `scale` is the factor that the user gave, which the sizes only approximate."""

    c: Context
    size: Dim
    resized: Dim
    scale: float | None
    align_corners: bool
    is_backward: bool
    resized_image: Dims
    exact_ratios: tuple[int, ...] = ()
    """Eager's kernel ignores `scale` where the sizes have one of these ratios, if `resized_image` is `small` enough."""
    small: int | None = None

    @property
    def dtype(self) -> DType:
        return DType.F64 if self.c.result.dtype is DType.F64 else DType.F32

    @property
    def step(self) -> Array:
        """The distance between outputs, in inputs."""
        if self.align_corners:
            return self.c.array(self.size - 1, self.dtype) / self.c.array(self.resized - 1, self.dtype).maximum(1)
        if not self.scale:
            return self.c.array(self.size, self.dtype) / self.resized
        step, count = self.c.array(1 / self.scale, self.dtype), partial(self.c.array, dtype=DType.S64)
        for ratio in self.exact_ratios:
            is_exact = count(self.resized).eq(self.size * ratio)
            if self.small:
                is_exact &= count(total(self.resized_image)) <= self.small
            step = where(is_exact, 1 / ratio, step)
        return step

    def positions(self, offset: float) -> Array:
        outputs = self.c.arange(self.resized, self.dtype)
        return (outputs + offset if offset else outputs) * self.step

    @property
    def centres(self) -> Array:
        return self.positions(0) if self.align_corners else self.positions(0.5) - 0.5

    def clamped(self, index: Array) -> Array:
        return index.to(DType.S32).clamp(0, self.size - 1)


def _nearest(axis: _Axis, offset: float = 0) -> Resampler:
    times = exact_quotient(axis.resized, axis.size)
    if times and axis.scale in (None, times):
        return Repeats(times)
    if not offset and (axis.is_backward or len(axis.resized_image) == 2):
        axis = replace(axis, exact_ratios=(1, 2), small=None if axis.is_backward else _SMALL_IMAGE)
    return Picks(axis.clamped(axis.positions(offset)))


def _linear(axis: _Axis) -> Resampler:
    if axis.size == axis.resized:
        return Repeats(1)
    centres = replace(axis, exact_ratios=(1,)).centres.maximum(0)
    left = axis.clamped(centres)
    fraction = (centres - left).clamp(0, 1)
    return Taps(stack([left, axis.clamped(left + 1)], 0), stack([1 - fraction, fraction], 0))


def _tent(distance: Array) -> Array:
    return (1 - distance).maximum(0)


def cubic_kernel(distance: Array, sharpness: float = CUBIC_SHARPNESS) -> Array:
    near = (distance * (sharpness + 2) - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return where(distance < 1, near, where(distance < 2, far, 0))


def _cubic(axis: _Axis) -> Resampler:
    centres = axis.centres
    left = centres.floor().minimum(axis.size - 1)
    offsets = axis.c.arange(4, axis.dtype).unsqueeze(1) - 1
    return Taps(axis.clamped(offsets + left), cubic_kernel(abs(offsets - (centres - left).clamp(0, 1))))


def _antialiased(axis: _Axis, kernel: Callable[[Array], Array], radius: int) -> Resampler:
    """When shrinking, the kernel stretches to cover every input."""
    size, resized = concrete(axis.size), concrete(axis.resized)
    if size == resized and not axis.is_backward:
        return Repeats(1)
    longest_step = max(1, size / max(resized - 1, 1), 1 / (axis.scale or 1))
    stretch, centres = axis.step.maximum(1), axis.positions(0.5)
    first, limit = (centres - stretch * radius + 0.5).floor().maximum(0), (centres + stretch * radius + 0.5).floor()
    index = axis.c.arange(min(size, 2 * math.ceil(radius * longest_step) + 1), axis.dtype).unsqueeze(1) + first
    valid = index < limit.minimum(size)
    weight = where(valid, kernel(abs(index - centres + 0.5) / stretch), 0)
    sums = weight.sum([0])
    return Taps(axis.clamped(index), weight / where(sums.eq(0), 1, sums), valid)


Method = Callable[[_Axis], Resampler]


def _resamplers(
    c: Context, method: Method, dims: Dims, resized: Dims, options: Sequence[Any], is_backward: bool = False
) -> dict[int, Resampler]:
    """The options are `align_corners`, where the method has it, and then a scale for each spatial axis."""
    rank = len(dims) - 2
    align_corners = any(options[:-rank])
    axes = zip(range(2, len(dims)), dims[2:], resized[2:], options[-rank:])
    return {
        d: method(_Axis(c, size, new, scale, align_corners, is_backward, resized[2:])) for d, size, new, scale in axes
    }


def _resize(c: Context, x: Array, size: list[Size], *options: float | None, method: Method) -> Array:
    resamplers = _resamplers(c, method, x.dims, c.result.dims, options)
    decline_if(not x.dtype.is_float and any(isinstance(resampler, Taps) for resampler in resamplers.values()))
    return resample(x, resamplers)


def _resize_by_factors(c: Context, x: Array, size: list[Size] | None, *options: Any, method: Method) -> Array:
    """The scales come as one optional list."""
    *align_corners, scales = options
    return _resize(c, x, [], *align_corners, *(scales or [None] * (x.rank - 2)), method=method)


def _resize_backward(
    c: Context, grad: Array, size: list[Size], input_size: list[Size], *options: float | None, method: Method
) -> Array:
    return resample_backward(
        grad, _resamplers(c, method, c.result.dims, grad.dims, options, is_backward=True), c.result.dims
    )


_METHODS: dict[str, Method] = {
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, offset=0.5) for rank in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": partial(_antialiased, kernel=_tent, radius=1),
    "_upsample_bicubic2d_aa": partial(_antialiased, kernel=partial(cubic_kernel, sharpness=-0.5), radius=2),
}

for name, method in _METHODS.items():
    lowering(getattr(aten, name))(partial(_resize, method=method))
    lowering(getattr(aten, name).vec)(partial(_resize_by_factors, method=method))
    lowering(getattr(aten, f"{name}_backward"))(partial(_resize_backward, method=method))

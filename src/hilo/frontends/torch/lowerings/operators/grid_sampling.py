"""Sampling an image at positions that a grid gives, and its gradients."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import NamedTuple

from hilo.frontends.torch.lowerings.array import Array, stack, where
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.operators.addressing import Selection, add
from hilo.frontends.torch.lowerings.operators.interpolation import CUBIC_SHARPNESS, cubic_kernel
from hilo.frontends.torch.lowerings.table import aten, lowering
from hilo.hlo.dims import Dim, hint
from hilo.hlo.dtypes import DType

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_MANY_CHANNELS = 8


class _Tap(NamedTuple):
    """One neighbour along one axis. `slope` is the derivative of its weight by the grid's value."""

    place: Array
    weight: Array
    slope: Array


@dataclass(frozen=True)
class _Sampler:
    mode: int
    padding: int
    align_corners: bool

    def _folded(self, position: Array, size: Dim) -> tuple[Array, Array]:
        """The position brought inside the image, and the derivative of that."""
        slope = position.like(1)
        if self.padding == REFLECTION:
            edge, span = (0.0, size - 1) if self.align_corners else (-0.5, size)
            distance = abs(position - edge)
            is_mirrored = (distance / span).floor().fmod(2).eq(1)
            slope = where((position < edge) ^ is_mirrored, -slope, slope)
            position = where(is_mirrored, span - distance.fmod(span), distance.fmod(span)) + edge
        if self.padding != ZEROS:
            slope = where((position > 0) & (position < size - 1), slope, 0)
            position = where(position > 0, position, 0).minimum(size - 1)
        return position, slope

    def _taps(self, coordinate: Array, size: Dim) -> list[_Tap]:
        scale = coordinate.like(size - 1 if self.align_corners else size) / 2
        position = (coordinate + 1) * scale - (0 if self.align_corners else 0.5)
        if self.mode == CUBIC:
            left, taps = position.floor(), []
            for offset in range(-1, 3):
                distance = abs(position - left - offset)
                slope = _cubic_slope(distance, near=offset in (0, 1)) * (scale if offset < 1 else -scale)
                taps.append(_Tap(self._folded(left + offset, size)[0], cubic_kernel(distance), slope))
            return taps
        position, slope = self._folded(position, size)
        if self.mode == NEAREST:
            return [_Tap(position.round(), position.like(1), position.like(0))]
        left = position.floor()
        return [_Tap(left, left + 1 - position, -slope * scale), _Tap(left + 1, position - left, slope * scale)]

    def corners(self, x: Array, grid: Array) -> Iterator[tuple[Array, Array, tuple[_Tap, ...]]]:
        """For each neighbouring pixel: its number, whether it is inside the image, and its taps."""
        axes = range(x.rank - 1, 1, -1)
        coordinates = [grid.widened().at(-1, i) for i in range(len(axes))]
        for taps in product(*map(self._taps, coordinates, (x.dims[d] for d in axes))):
            inside = reduce(Array.__and__, ((t.place >= 0) & (t.place < x.dims[d]) for d, t in zip(axes, taps)))
            number = reduce(add, (t.place.to(DType.S32) * x.count(range(d + 1, x.rank)) for d, t in zip(axes, taps)))
            yield where(inside, number, -1), inside.unsqueeze(-1), taps


def _pixels(c: Context, x: Array) -> Array:
    """With the channels last. If they lie so too, a CPU reads all of a pixel's at once."""
    x = x.move_axis(1, -1)
    return x.stored() if not c.for_gpu and hint(x.dims[-1]) >= _MANY_CHANNELS else x


def _image(c: Context, pixels: Array) -> Array:
    return _pixels(c, pixels.move_axis(-1, 1)).move_axis(-1, 1)


def _at(pixels: Array, numbers: Array) -> Selection:
    return Selection(pixels, {1: numbers}, position=0, is_batched=True)


def _cubic_slope(distance: Array, near: bool) -> Array:
    if near:
        return (distance * (3 * (CUBIC_SHARPNESS + 2)) - 2 * (CUBIC_SHARPNESS + 3)) * distance
    return ((distance * 3 - 10) * distance + 8) * CUBIC_SHARPNESS


def _weight(taps: tuple[_Tap, ...], differentiated: int | None = None) -> Array:
    return reduce(Array.__mul__, (t.slope if i == differentiated else t.weight for i, t in enumerate(taps)))


@lowering(aten.grid_sampler_2d, aten.grid_sampler_3d)
def sample(c: Context, x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    pixels = _pixels(c, x.flatten(2))
    terms = (
        where(inside, _at(pixels, numbers).read().widened(), 0) * _weight(taps).unsqueeze(-1)
        for numbers, inside, taps in _Sampler(mode, padding, align_corners).corners(x, grid)
    )
    return _image(c, reduce(add, terms))


@lowering(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def sample_backward(
    c: Context, grad: Array, x: Array, grid: Array, mode: int, padding: int, align_corners: bool
) -> tuple[Array, Array]:
    grad, pixels = _pixels(c, grad).widened(), _pixels(c, x.flatten(2))
    grad_x, grad_grid = grad.like(0).broadcast_to(pixels.dims), [grad.like(0)] * (x.rank - 2)
    for numbers, inside, taps in _Sampler(mode, padding, align_corners).corners(x, grid):
        grad_x = _at(grad_x, numbers).write(grad * _weight(taps).unsqueeze(-1), add)
        pull = where(inside, grad * _at(pixels, numbers).read(), 0).sum([-1])
        grad_grid = [total + pull * _weight(taps, i) for i, total in enumerate(grad_grid)]
    return _image(c, grad_x), stack(grad_grid, -1)

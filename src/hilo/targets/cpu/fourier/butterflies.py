"""Fourier transforms of a few points, in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from hilo.passes.expand.dft import roots
from hilo.targets.cpu.elements.vectors import Vector


@dataclass(frozen=True, slots=True)
class Point:
    """A complex number in each lane."""

    re: Vector
    im: Vector

    def __add__(self, other: Point) -> Point:
        return Point(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Point) -> Point:
        return Point(self.re - other.re, self.im - other.im)

    def times(self, re: Vector | float, im: Vector | float) -> Point:
        return Point(self.re.fma(re, -(self.im * im)), self.im.fma(re, self.re * im))

    def times_root(self, root: complex) -> Point:
        if root in (1j, -1j):
            return Point(-self.im, self.re) if root == 1j else Point(self.im, -self.re)
        return self if root == 1 else self.times(root.real, root.imag)


def butterfly(points: Sequence[Point], sign: int) -> list[Point]:
    """The transform of a number of points that is odd, or a power of two."""
    count = len(points)
    powers = roots(np.arange(count), count, sign).tolist()
    if count % 2:
        return _by_symmetry(points, powers)
    even, odd = butterfly(points[::2], sign), butterfly(points[1::2], sign)
    odd = list(map(Point.times_root, odd, powers))
    return [*map(Point.__add__, even, odd), *map(Point.__sub__, even, odd)]


def _by_symmetry(points: Sequence[Point], powers: Sequence[complex]) -> list[Point]:
    """Points `k` and `-k` share cosines and have opposite sines, and so do frequencies `j` and `-j`."""
    first, half = points[0], range(1, len(points) // 2 + 1)
    sums, differences = [points[k] + points[-k] for k in half], [points[k] - points[-k] for k in half]
    results = [reduce(Point.__add__, sums, first)] * len(points)
    for j in half:
        turns = [powers[j * k % len(points)] for k in half]
        cosines = _weighted_sum(sums, [w.real for w in turns], first)
        sines = _weighted_sum(differences, [w.imag for w in turns]).times_root(1j)
        results[j], results[-j] = cosines + sines, cosines - sines
    return results


def _weighted_sum(points: Sequence[Point], weights: Sequence[float], total: Point | None = None) -> Point:
    for x, w in zip(points, weights):
        total = Point(x.re.fma(w, total.re), x.im.fma(w, total.im)) if total else Point(x.re * w, x.im * w)
    assert total
    return total

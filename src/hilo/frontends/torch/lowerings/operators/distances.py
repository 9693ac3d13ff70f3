"""Distances between rows, and their gradients."""

import math

from hilo.frontends.torch.lowerings.array import Array, where
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.operators.addressing import take
from hilo.frontends.torch.lowerings.operators.arithmetic import constant_power, sign
from hilo.frontends.torch.lowerings.operators.assembly import triangle_positions
from hilo.frontends.torch.lowerings.operators.reductions import norm
from hilo.frontends.torch.lowerings.table import aten, lowering
from hilo.hlo.dims import concrete
from hilo.hlo.dtypes import DType


def _length(difference: Array, p: float) -> Array:
    result = norm(difference, p, [-1])
    return result.maximum(0) if p == math.inf else result


def _slopes(grad: Array, difference: Array, p: float, distance: Array) -> Array:
    """The gradient of `difference`; zero where the distance has none."""
    distance, size = distance.widened().unsqueeze(-1), abs(difference)
    if p == 2:
        return where(distance.eq(0), 0, difference * (distance.like(grad).unsqueeze(-1) / distance))
    if p in (0, 1):
        steepness = size.like(p)
    elif p == math.inf:
        steepness = size.like(size.eq(distance))
    else:
        steepness = where(size.eq(0) | distance.eq(0), 0, constant_power(size / distance, p - 1))
    return sign(difference) * steepness * grad.unsqueeze(-1)


def _all_pairs(x: Array, y: Array) -> Array:
    return x.widened().unsqueeze(-2) - y.unsqueeze(-3)


@lowering(aten._cdist_forward)
def cross_distances(c: Context, x: Array, y: Array, p: float) -> Array:
    return _length(_all_pairs(x, y), p)


@lowering(aten._cdist_backward)
def cross_distances_backward(c: Context, grad: Array, x: Array, y: Array, p: float, distance: Array) -> Array:
    return c.filled(0) if 0 in grad.dims else _slopes(grad, _all_pairs(x, y), p, distance).sum([-2])


@lowering(aten._pdist_forward)
def pair_distances(c: Context, x: Array, p: float) -> Array:
    pairs = triangle_positions(c, concrete(x.dims[0]), concrete(x.dims[0]), 1, upper=True)
    return _length(take(x, 0, pairs.at(0, 0)).widened() - take(x, 0, pairs.at(0, 1)), p)


@lowering(aten._pdist_backward)
def pair_distances_backward(c: Context, grad: Array, x: Array, p: float, distance: Array) -> Array:
    """Each pair is taken in both orders, which needs no scatter."""
    if 0 in grad.dims:
        return c.filled(0)
    rows, columns = c.arange(x.dims[0], DType.S64).unsqueeze(1), c.arange(x.dims[0], DType.S64)
    first, second = rows.minimum(columns), rows.maximum(columns)
    places = (first * (2 * x.dims[0] - 3 - first) >> 1) + second - 1
    grad, distance = (where(first < second, take(y, 0, places), 0).stored() for y in (grad, distance))
    return cross_distances_backward(c, grad, x, x, p, distance)

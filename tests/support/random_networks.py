"""Random pieces of neural networks, at sizes that reach the blocked, packed and fused kernels.

Their values are real numbers of about unit size, so results agree only to a tolerance.
"""

import math

import numpy as np

from hilo.errors import ShapeError
from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import evaluate
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Module
from hilo.hlo.op import inverse, other_dimensions
from hilo.hlo.shape import Shape
from tests.support.random_modules import LARGEST_N, Generator, N
from tests.support.random_ops import Unsuitable, need

BATCHES = [1, 1, 1, 2, 3]
TOKENS = [32, 1, 2, 4, 5, 7, 16, 17, 33, 48, 64, 77, 128, 130, 200, N, N, 4 * N + 1]
WIDTHS = [64, 1, 3, 10, 16, 24, 32, 48, 65, 96, 100, 128, 192, 256, 384, 520, 768, 1100]
HEAD_WIDTHS = [32, 5, 8, 16, 20, 40, 64, 80]
CHANNELS = [64, 1, 3, 8, 16, 24, 32, 48, 64, 64, 70, 96, 128, 256]
PIXELS = [8, 1, 4, 7, 9, 14, 15, 16, 23, 28, N + 2]
_MOST_MULTIPLICATIONS = 60_000_000


def random_network(choose):
    """`choose(n)` gives a number below `n`; the smaller its answers, the simpler the module."""
    g = Network(choose)
    if g.rarely(3):
        dims, layers = [g.pick(BATCHES), g.pick(CHANNELS), g.pick(PIXELS), g.pick(PIXELS)], IMAGE_LAYERS
        dims = dims[:3] if g.rarely(8) else dims
    else:
        dims, layers = [g.pick(BATCHES), g.pick(TOKENS), g.pick(WIDTHS)], TOKEN_LAYERS
    if Shape(g.dtype, tuple(dims)).symbols:
        g.b.parameter(Shape(DType.F32, (N,)))  # The symbol is read off a size that is the symbol alone.
    values = [g.parameter(dims, g.dtype)]
    for _ in range(1 + choose(5)):
        try:
            made = g.pick(layers)(g, values[-1] if not g.rarely(5) else g.pick(values))
        except (ShapeError, Unsuitable):
            continue
        alike = [x for x in values if x.shape.dims == made.shape.dims]
        values.append(g.b.add(made, g.pick(alike)) if alike and g.choose(2) else made)
    results = [values[-1], *(g.pick(values) for _ in range(g.pick([0, 0, 1, 2])))]
    results = [g.b.transpose(x, g.shuffled(range(x.shape.rank))) if g.rarely(6) else x for x in results]
    return Module("network", g.b.build("main", g.b.pack(results)))


class Network(Generator):
    def __init__(self, choose):
        super().__init__(choose, Builder(), [], math.inf, [])
        self.dtype = self.pick([DType.F32] * 12 + [DType.BF16, DType.BF16, DType.F16, DType.F64])
        self._frozen_odds = self.pick([1, 1, 1000, 1000, 2])

    def layout(self, rank):
        return super().layout(rank) if self.rarely(3) else None

    def weight(self, dims):
        if not self.rarely(self._frozen_odds):
            return self.parameter(dims, self.dtype)
        return self.b.constant(np.random.default_rng(self.choose(99)).standard_normal(dims, np.float32), self.dtype)

    def spread(self, x, like, dimensions):
        return self.b.broadcast(x, like.shape.dims, dimensions)

    def product(self, op, x, y, depth):
        """Scaled, so that its values stay of unit size."""
        result = self.b.emit(op, x, y)
        need(_largest(result.shape.count * depth) <= _MOST_MULTIPLICATIONS and _largest(result.shape.count))
        return self.b.multiply(result, _largest(depth) ** -0.5)


def _largest(size):
    return evaluate(size, {N.text: LARGEST_N})


def activation(g, x):
    b = g.b
    match g.choose(5):
        case 0:
            return b.maximum(x, 0)
        case 1:
            return b.multiply(x, b.logistic(x))
        case 2:
            return b.multiply(b.multiply(x, 0.5), b.add(b.erf(b.multiply(x, 0.5**0.5)), 1))
        case 3:
            return b.tanh(x)
    return x


def biased(g, x, d):
    return g.b.add(x, g.spread(g.weight([x.shape.dims[d]]), x, [d])) if g.choose(3) else x


def project(g, x, width):
    b, (*rows, depth) = g.b, x.shape.dims
    flat = b.reshape(x, [math.prod(rows), depth]) if g.choose(2) else x
    if g.choose(2):
        weight, summed = g.weight([depth, width]), 0
    else:
        weight, summed = g.weight([width, depth]), 1
    if g.rarely(3):
        weight, summed = b.transpose(weight, (1, 0)), 1 - summed
    y = g.product(ops.Dot(g.dtype, (flat.shape.rank - 1,), (summed,)), flat, weight, depth)
    return biased(g, b.reshape(y, [*rows, width]), len(rows))


def linear(g, x):
    return activation(g, project(g, x, g.pick([x.shape.dims[-1], g.pick(WIDTHS)])))


def gated(g, x):
    width = g.pick(WIDTHS)
    if g.choose(2):
        return g.b.multiply(activation(g, project(g, x, width)), project(g, x, width))
    both = project(g, x, 2 * width)
    return g.b.multiply(activation(g, g.b.slice_along(both, 2, 0, width)), g.b.slice_along(both, 2, width, 2 * width))


def weight_gradient(g, x):
    """A product that sums over the tokens, as a backward pass has."""
    depth = x.shape.dims[0] * x.shape.dims[1]
    y = g.product(ops.Dot(g.dtype, (0, 1), (0, 1)), x, linear(g, x), depth)
    return g.b.reshape(y, [1, *y.shape.dims])


def normalise(g, x):
    b, d = g.b, 1 if x.shape.rank == 4 else x.shape.rank - 1
    need(isinstance(size := x.shape.dims[d], int) and size > 3)
    wide, kept = b.convert(x, g.dtype.accumulator), other_dimensions(x.shape.rank, [d])
    if g.choose(2):
        wide = b.subtract(wide, g.spread(b.divide(b.sum(wide, [d]), size), x, kept))
    scale = b.rsqrt(b.add(b.divide(b.sum(b.multiply(wide, wide), [d]), size), 0.1))
    y = b.convert(b.multiply(wide, g.spread(scale, x, kept)), g.dtype)
    return biased(g, b.multiply(y, g.spread(g.weight([size]), x, [d])), d)


def softmax(g, x):
    b, last = g.b, x.shape.rank - 1
    wide = b.convert(x, g.dtype.accumulator)
    powers = b.exp(b.subtract(wide, g.spread(b.max(wide, [last]), x, range(last))))
    return b.convert(b.divide(powers, g.spread(b.sum(powers, [last]), x, range(last))), g.dtype)


def masked(g, scores):
    b, dims = g.b, scores.shape.dims
    match g.choose(4):
        case 0:
            return b.add(scores, g.spread(g.parameter(dims[2:], g.dtype), scores, (2, 3)))
        case 1:
            rows, columns = (b.iota(dims, d, DType.S32) for d in (2, 3))
            return b.select(b.le(columns, b.add(rows, g.pick([0, 0, 3, 40]))), scores, g.pick([-np.inf, -1e4]))
        case 2:
            padding = g.spread(g.parameter([dims[0], dims[3]], DType.PRED), scores, (0, 3))
            return b.select(b.or_(padding, b.eq(b.iota(dims, 3, DType.S32), 0)), scores, -np.inf)
    return scores


def attention(g, x):
    b, (batch, queries, _) = g.b, x.shape.dims
    groups, sharing, width = g.pick([2, 1, 3, 4]), g.pick([1, 1, 2, 3]), g.pick(HEAD_WIDTHS)
    heads, past = groups * sharing, g.pick([0, 0, 0, 1, 31, 100, 300])

    def split(count, width):
        return b.transpose(b.reshape(project(g, x, count * width), [batch, queries, count, width]), (0, 2, 1, 3))

    def remembered(width):
        y = split(groups, width)
        y = b.concatenate([g.parameter([batch, groups, past, width], g.dtype), y], 2) if past else y
        y = b.broadcast(y, [batch, groups, sharing, past + queries, width], (0, 1, 3, 4))
        return b.reshape(y, [batch, heads, past + queries, width])

    q, k, v = split(heads, width), remembered(width), remembered(g.pick([width, width, g.pick(HEAD_WIDTHS)]))
    weights = softmax(g, masked(g, g.product(ops.Dot(g.dtype, (3,), (3,), (0, 1), (0, 1)), q, k, width)))
    mixed = b.transpose(b.emit(ops.Dot(g.dtype, (3,), (2,), (0, 1), (0, 1)), weights, v), (0, 2, 1, 3))
    return b.reshape(mixed, [batch, queries, heads * v.shape.dims[3]])


def convolution(g, x):
    b, rank, channels = g.b, x.shape.rank, x.shape.dims[1]
    groups = g.pick([1, 1, 1, 1, channels, math.gcd(channels, 4)])
    outputs = channels if groups > 1 or g.choose(2) else g.pick(CHANNELS)
    size, stride, spacing, dilation = g.pick([3, 3, 3, 1, 1, 2, 5, 7]), g.pick([1, 1, 1, 2]), 1, 1
    if g.rarely(6):
        stride, spacing, dilation = 1, *g.shuffled([2, 1])
    edge = g.pick([size // 2, size // 2, 0]) * dilation
    window = (ops.WindowDimension(size, stride, edge, edge, spacing, dilation),) * (rank - 2)
    kernel, depth = [outputs, channels // groups, *[size] * (rank - 2)], channels // groups * size ** (rank - 2)
    need(outputs * depth <= 700_000)
    order, kernel_order = list(range(rank)), list(range(rank))
    if g.rarely(3):  # Channels last, as JAX has them.
        order, kernel_order = [0, *range(2, rank), 1], [*range(2, rank), 1, 0]
    places = map(inverse, (order, kernel_order, order))
    parts = (part for first, second, *rest in places for part in (first, second, tuple(rest)))
    op = ops.Convolution(g.dtype, ops.ConvolutionDimensions(*parts), window, groups)
    y = g.product(op, b.transpose(x, order), g.weight([kernel[d] for d in kernel_order]), depth)
    need(evaluate(y.shape.count, {N.text: 1}))
    return activation(g, biased(g, b.transpose(y, inverse(order)), 1))


def pool(g, x):
    op, initial = g.pick([(ops.Maximum(), -np.inf), (ops.Add(), 0)])
    window = (ops.WindowDimension(1),) * 2 + (ops.WindowDimension(3, 2, 1, 1),) * (x.shape.rank - 2)
    return g.b.emit(ops.ReduceWindow(g.b.combiner(op, g.dtype), window), x, g.b.constant(initial, g.dtype))


TOKEN_LAYERS = [linear] * 4 + [attention] * 3 + [normalise] * 2 + [gated, weight_gradient, softmax]
IMAGE_LAYERS = [convolution] * 6 + [pool, normalise]

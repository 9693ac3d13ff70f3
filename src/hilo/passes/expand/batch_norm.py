"""Batch normalisation, as reductions and elementwise ops in at least f32."""

import math

from hilo.hlo import ops
from hilo.hlo.formula import Formula, rsqrt
from hilo.hlo.op import other_dimensions
from hilo.passes.expand.driver import expands
from hilo.passes.expand.graphs import emit


class _Features:
    """Moves between an array and vectors that have one element for each of its features."""

    def __init__(self, op: ops.BatchNorm, x: Formula) -> None:
        self.dims, self.index, self.dtype = x.dims, op.feature_index, x.dtype.accumulator
        self.others = other_dimensions(len(x.dims), [op.feature_index])
        sizes = (emit(ops.GetDimensionSize(d), x)[0].to(self.dtype) for d in self.others)  # They may be bounded.
        self.count = math.prod(sizes, start=x.wrap(x.b.constant(1, self.dtype)))

    def widen(self, *values: Formula) -> list[Formula]:
        return [x.to(self.dtype) for x in values]

    def spread(self, vector: Formula) -> Formula:
        return vector.broadcast(self.dims, [self.index])

    def mean(self, x: Formula) -> Formula:
        return x.sum(self.others) / self.count


@expands(ops.BatchNormInference)
def inference(op: ops.BatchNorm, array: Formula, *vectors: Formula) -> Formula:
    f = _Features(op, array)
    x, scale, offset, mean, variance = f.widen(array, *vectors)
    return ((x - f.spread(mean)) * f.spread(scale * rsqrt(variance + op.epsilon)) + f.spread(offset)).to(array.dtype)


@expands(ops.BatchNormTraining)
def training(op: ops.BatchNorm, array: Formula, scale: Formula, offset: Formula) -> list[Formula]:
    f = _Features(op, array)
    [x] = f.widen(array)
    mean = f.mean(x)
    centred = x - f.spread(mean)
    variance = f.mean(centred * centred)
    return [result.to(array.dtype) for result in (inference(op, x, scale, offset, mean, variance), mean, variance)]


@expands(ops.BatchNormGrad)
def gradients(op: ops.BatchNorm, array: Formula, *operands: Formula) -> list[Formula]:
    f = _Features(op, array)
    x, scale, mean, variance, gradient = f.widen(array, *operands)
    precision = rsqrt(variance + op.epsilon)
    normalised = (x - f.spread(mean)) * f.spread(precision)
    of_scale, of_offset = (gradient * normalised).sum(f.others), gradient.sum(f.others)
    unexplained = gradient - f.spread(of_offset / f.count) - normalised * f.spread(of_scale / f.count)
    return [result.to(array.dtype) for result in (unexplained * f.spread(scale * precision), of_scale, of_offset)]

"""Top-k, as a stable sort of as few candidates as possible."""

import math

from hilo.hlo import ops
from hilo.hlo.dims import Dim, ceil_div, hint, maximum
from hilo.hlo.dtypes import DType
from hilo.hlo.formula import Formula, where
from hilo.passes.expand.driver import expands
from hilo.passes.expand.graphs import Formulas, computation, emit, iota_like, pad_along

_WORTH_NARROWING = 32
"""How many times k a row must be."""


@expands(ops.TopK)
def top_k(op: ops.TopK, x: Formula) -> Formulas:
    if x.dtype.is_narrow:
        values, positions = top_k(op, x.to(x.dtype.working))
        return values.to(x.dtype), positions
    ranks = _flip_negative(x.bits()) if x.dtype.is_float else x
    ranks, positions = ranks if op.largest else ~ranks, iota_like(x, -1)
    if hint(x.dims[-1]) > _WORTH_NARROWING * hint(op.k) > 0:
        ranks, positions = _candidates(ranks, x.dims[-1], op.k)
    ranks, positions = _highest(ranks, positions, op.k)
    ranks = ranks if op.largest else ~ranks
    return _flip_negative(ranks).view(x.dtype) if x.dtype.is_float else ranks, positions


def _flip_negative(bits: Formula) -> Formula:
    """Turns a float's bits into an integer that compares as the float does in the total order, and back."""
    return where(bits < 0, bits ^ bits.dtype.highest, bits)


def _highest(ranks: Formula, positions: Formula, k: Dim) -> Formulas:
    order = computation(ranks.b, "higher", [ranks.dtype] * 2 + [DType.S32] * 2, lambda p, q, i, j: [p > q])
    return [x[..., :k] for x in emit(ops.Sort(order, len(ranks.dims) - 1, is_stable=True), ranks, positions)]


def _candidates(ranks: Formula, length: Dim, k: Dim) -> Formulas:
    """The k highest elements lie in the k chunks with the highest maxima: those chunks, in order, with positions."""
    b, batch, axis = ranks.b, ranks.dims[:-1], len(ranks.dims) - 1
    size = 1 << math.isqrt(hint(length) // hint(k)).bit_length()
    count, rows = maximum(ceil_div(length, size), k), tuple(range(axis))
    chunks = pad_along(ranks, axis, ranks.dtype.lowest, high=count * size - length).reshape([*batch, count, size])
    maxima = ranks.wrap(b.max(chunks.node, [axis + 1]))
    ascending = computation(b, "lower", [DType.S32] * 2, lambda i, j: [i < j])
    [chosen] = emit(ops.Sort(ascending, axis), _highest(maxima, iota_like(maxima, -1), k)[1])
    take = ops.Gather((axis + 1,), (axis,), (axis,), axis + 1, (1,) * (axis + 1) + (size,), rows, rows)
    [taken] = emit(take, chunks, chosen)
    positions = chosen.broadcast(taken.dims, range(axis + 1)) * size + iota_like(taken, -1)
    return [x.reshape([*batch, k * size]) for x in (taken, positions)]

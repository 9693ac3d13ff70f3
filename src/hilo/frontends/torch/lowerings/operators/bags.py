"""Embedding bags: sums, means or maxima of runs of embeddings."""

from typing import NamedTuple

from hilo.frontends.torch.lowerings.array import Array, Size, branch, where
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.operators.addressing import Selection, add, put_along, take
from hilo.frontends.torch.lowerings.operators.indexing import embedding, embedding_backward
from hilo.frontends.torch.lowerings.operators.scans import running_sum
from hilo.frontends.torch.lowerings.table import aten, decline_if, lowering
from hilo.hlo import ops
from hilo.hlo.dims import Dim, exact_quotient, tuning_size
from hilo.hlo.dtypes import DType

SUM, MEAN, MAX = range(3)
_CHUNK = 8


def _scattered(fill: Array, dims: list[Dim], positions: Array) -> Selection:
    return Selection(fill.broadcast_to(dims), {0: positions})


def _runs(starts: Array, length: Dim) -> Array:
    """For each position, the last of the runs that have started by then."""
    return running_sum(_scattered(starts.like(0), [length], starts).write(starts.like(1), add), 0) - 1


def _bags(indices: Array, offsets: Array, padding: int) -> Array:
    """The bag of each index; -1, which scatters skip, for padding."""
    return where(indices.eq(padding), -1, indices.like(_runs(offsets.to(DType.S32), indices.count())))


def _sizes(bags: Array, count: Dim) -> Array:
    return _scattered(bags.like(0), [count], bags).write(bags.like(1), add)


class _Total(NamedTuple):
    """The sum or the mean of each bag. Those of one length need no scatter, and are summed in registers."""

    dims: list[Dim]
    mode: int
    padding: int

    def of_any_bags(self, weight: Array, indices: Array, offsets: Array, factors: Array | None = None) -> list[Array]:
        rows, bags = _rows(weight, indices, factors), _bags(indices, offsets, self.padding)
        sums = _scattered(rows.like(0), self.dims, bags).write(rows, add)
        return [sums / _sizes(bags, self.dims[0]).maximum(1).unsqueeze(1) if self.mode == MEAN else sums]

    def of_long_bags(self, weight: Array, indices: Array, offsets: Array, factors: Array | None = None) -> list[Array]:
        """Bags are cut into chunks of one length, which leaves only the chunks' sums to scatter."""
        count, length = self.dims[0], indices.count()
        edges = offsets.pad({0: ops.Padding(0, 1)}, length).clamp(0, length).to(DType.S32)
        starts, limits = edges.slice(0, 0, count), edges.slice(0, 1, count + 1)
        sizes = (limits - starts).maximum(0)
        chunks = (sizes + (_CHUNK - 1)) / _CHUNK
        firsts = (running_sum(chunks, 0) - chunks).stored()
        bags = _runs(firsts, length // _CHUNK + count).stored()
        places = take(starts - firsts * _CHUNK, 0, bags) + bags.positions(0) * _CHUNK
        places = places.unsqueeze(1).broadcast_to([*bags.dims, _CHUNK])
        places = places + places.positions(1)
        rows = _rows(weight, take(indices, 0, places), factors and take(factors, 0, places))
        partial = where((places < take(limits, 0, bags).unsqueeze(1)).unsqueeze(2), rows, 0).sum([1]).stored()
        sums = _scattered(rows.like(0), self.dims, bags).write(partial, add)
        return [sums / sizes.maximum(1).unsqueeze(1) if self.mode == MEAN else sums]

    def of_even_bags(self, weight: Array, indices: Array, offsets: Array, factors: Array | None = None) -> list[Array]:
        rows = _rows(weight, indices, factors).resize_axis(0, self.dims[0], indices.count() // self.dims[0])
        return [rows.mean([1]) if self.mode == MEAN else rows.sum([1])]


def _rows(weight: Array, indices: Array, factors: Array | None) -> Array:
    rows = take(weight, 0, indices).widened()
    return rows * factors.unsqueeze(-1) if factors else rows


@lowering(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    c: Context,
    weight: Array,
    indices: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    sample_weights: Array | None,
    include_last_offset: bool,
    padding: int,
) -> tuple[Array, Array, Array | None, Array | None]:
    dims, bags = list(c.result.dims), _bags(indices, offsets, padding)
    rows, chosen = embedding(c, weight, indices).widened(), None
    sizes = _sizes(bags, dims[0])
    if mode == MAX:
        is_empty = sizes.eq(0).unsqueeze(1)
        result = _scattered(rows.like(rows.dtype.lowest), dims, bags).write(rows, Array.maximum)
        places = where(rows.eq(take(result, 0, bags)), rows.positions(0), DType.S32.highest)
        first = _scattered(places.like(DType.S32.highest), dims, bags).write(places, Array.minimum)
        result, chosen = where(is_empty, 0, result), where(is_empty, 0, take(indices, 0, first))
    else:
        total, operands = _Total(dims, mode, padding), [weight, indices, offsets, *filter(None, [sample_weights])]
        may_sum_runs = not c.for_gpu and padding < 0
        are_long = may_sum_runs and 0 < _CHUNK * tuning_size(dims[0]) <= tuning_size(indices.count())
        of_uneven_bags = total.of_long_bags if are_long else total.of_any_bags
        if may_sum_runs and (length := exact_quotient(indices.count(), dims[0])):
            are_even = offsets.eq(offsets.positions(0, offsets.dtype) * length).all([0])
            [result] = branch(are_even, total.of_even_bags, of_uneven_bags, *operands)
        else:
            [result] = of_uneven_bags(*operands)
    # Eager leaves the sizes unspecified in some modes, and gives them one more element in others.
    listed = c.results[2].dims[0] if c.results[2] else dims[0]
    return result, bags, sizes.pad({0: ops.Padding(0, listed - dims[0])}), chosen


@lowering(aten._embedding_bag_backward)
def embedding_bag_backward(
    c: Context,
    grad: Array,
    indices: Array,
    offsets: Array,
    saved_bags: Array,
    sizes: Array,
    chosen: Array,
    rows: Size,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    sample_weights: Array | None,
    padding: int,
) -> Array:
    decline_if(sparse or by_frequency or indices.count() == 0)
    grad, bags = grad.widened(), _bags(indices, offsets, padding)
    sizes = sizes.slice(0, 0, grad.dims[0]).unsqueeze(1)
    if mode == MAX:
        return put_along(c.filled(0).widened(), 0, where(sizes.eq(0), -1, chosen), grad, add)
    shares = take(grad / sizes.maximum(1) if mode == MEAN else grad, 0, bags)
    shares = shares * sample_weights.unsqueeze(1) if sample_weights else shares
    return embedding_backward(c, shares, where(bags < grad.dims[0], indices, -1), rows, padding, False)


@lowering(aten._embedding_bag_per_sample_weights_backward)
def sample_weights_backward(
    c: Context, grad: Array, weight: Array, indices: Array, offsets: Array, saved_bags: Array, mode: int, padding: int
) -> Array:
    bags = _bags(indices, offsets, padding)
    return where(bags < 0, 0, (take(grad, 0, bags).widened() * take(weight, 0, indices)).sum([1]))

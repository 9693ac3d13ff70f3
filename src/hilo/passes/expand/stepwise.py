"""Reductions, scatters and sorts as `while` loops, for combiners that no kernel can hold."""

from collections.abc import Callable

from hilo.hlo import ops
from hilo.hlo.dims import product
from hilo.hlo.dtypes import DType
from hilo.hlo.formula import Formula, where
from hilo.hlo.op import Op, other_dimensions
from hilo.passes.expand.graphs import (
    Formulas,
    apply_to_arrays,
    computation,
    counted_loop,
    emit,
    inline,
    iota_like,
    pad_along,
    slice_at,
    update_at,
)


def _reduce(op: ops.Reduce, *operands: Formula) -> Formulas:
    count, dims = len(operands) // 2, operands[0].dims
    kept = other_dimensions(len(dims), op.dimensions)
    length, rest = product(dims[d] for d in op.dimensions), [dims[d] for d in kept]
    rows = [x.transpose([*sorted(op.dimensions), *kept]).reshape([length, *rest]) for x in operands[:count]]

    def step(i: Formula, *state: Formula) -> Formulas:
        new = [slice_at(x, 0, i).reshape(rest) for x in state[:count]]
        return [*state[:count], *apply_to_arrays(op.to_apply, [*state[count:], *new])]

    return counted_loop(length, [*rows, *(x.broadcast(rest) for x in operands[count:])], step)[count:]


def _reduce_window(op: ops.ReduceWindow, *operands: Formula) -> Formulas:
    """Gathers each window into dimensions of its own, and reduces those."""
    count, rank = len(operands) // 2, len(op.window)
    arrays, initial, dims = operands[:count], operands[count:], operands[0].dims
    arrays = tuple(x.wrap(x.b.pad(x.node, y.node, [w.padding for w in op.window])) for x, y in zip(arrays, initial))
    windows = arrays[0].wrap(arrays[0].b.full([w.positions(n) for w, n in zip(op.window, dims)], 0, DType.S64))
    positions = windows.broadcast([*windows.dims, *(w.size for w in op.window)], range(rank))
    for d, (w, size) in enumerate(zip(op.window, arrays[0].dims)):
        start, tap = (iota_like(positions, axis, DType.S64) for axis in (d, rank + d))
        positions = positions * start.wrap(start.b.size(size, DType.S64)) + start * w.stride + tap * w.window_dilation
    taken = [emit(ops.Gather((), (0,), (0,), 2 * rank, (1,)), _flat(x), positions)[0] for x in arrays]
    return _reduce(ops.Reduce(op.to_apply, tuple(range(rank, 2 * rank))), *taken, *initial)


def _scatter(op: ops.Scatter, *operands: Formula) -> Formulas:
    """Updates that stick out go to a spare element at the end."""
    count, dims = len(operands) // 2, operands[0].dims
    arrays, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    if 0 in dims:
        return arrays
    inputs = [_flat(x) for x in (_destinations(op, arrays[0], indices, updates[0]), *updates)]

    def step(i: Formula, *state: Formula) -> Formulas:
        (place, *new), results = (slice_at(x, 0, i).reshape(()) for x in state[: count + 1]), state[count + 1 :]
        combined = inline(op.to_apply, [*(slice_at(x, 0, place).reshape(()) for x in results), *new])
        return [*state[: count + 1], *(update_at(x, 0, place, y.reshape([1])) for x, y in zip(results, combined))]

    results = counted_loop(inputs[0].dims[0], [*inputs, *(pad_along(_flat(x), 0, 0, high=1) for x in arrays)], step)
    return [x[: product(dims)].reshape(dims) for x in results[count + 1 :]]


def _destinations(op: ops.Scatter, x: Formula, indices: Formula, update: Formula) -> Formula:
    """For each update, the position in `x` that it goes to; the size of `x` if its window sticks out."""
    b, rank, vector = x.b, len(x.dims), op.index_vector_dim
    window = {d: update.dims[u] for d, u in zip(op.window_dims(rank), op.update_window_dims)}
    sizes = tuple(window.get(d, 1) for d in range(rank))
    numbers = op.update_window_dims, op.inserted_window_dims, op.scatter_dims_to_operand_dims, vector
    gather = ops.Gather(*numbers, sizes, op.input_batching_dims, op.scatter_indices_batching_dims)
    [positions] = emit(gather, iota_like(_flat(x), 0, DType.S64).reshape(x.dims), indices)
    listing = other_dimensions(len(indices.dims), [vector])
    starts = (
        indices.transpose([vector, *listing]) if vector < len(indices.dims) else indices.reshape([1, *indices.dims])
    )
    for k, d in enumerate(op.scatter_dims_to_operand_dims):
        fits = starts[k].to(DType.U64) <= x.wrap(b.size(x.dims[d] - sizes[d], DType.U64))
        fits = fits.broadcast(update.dims, other_dimensions(len(update.dims), op.update_window_dims))
        positions = where(fits, positions, x.wrap(b.size(product(x.dims), DType.S64)))
    return positions


def _sort(op: ops.Sort, *arrays: Formula) -> Formulas:
    """Counts the elements that go before each one, in quadratic time, and sorts by that."""
    d, dims = op.dimension, arrays[0].dims

    def step(i: Formula, ranks: Formula, *arrays: Formula) -> Formulas:
        others = [slice_at(x, d, i).broadcast(dims) for x in arrays]
        [is_before] = apply_to_arrays(op.to_apply, [x for pair in zip(others, arrays) for x in pair])
        return [ranks + is_before.to(DType.S64), *arrays]

    ranks, *_ = counted_loop(dims[d], [iota_like(arrays[0], d, DType.S64).like(0), *arrays], step)
    dtypes = [x.dtype for x in (ranks, *arrays) for _ in range(2)]
    by_rank = computation(ranks.b, "by_rank", dtypes, lambda first, second, *_: [first < second])
    return emit(ops.Sort(by_rank, d, is_stable=True), ranks, *arrays)[1:]


def _flat(x: Formula) -> Formula:
    return x.reshape([product(x.dims)])


STEPWISE: dict[type[Op], Callable[..., Formulas]] = {
    ops.Reduce: _reduce,
    ops.ReduceWindow: _reduce_window,
    ops.Scatter: _scatter,
    ops.Sort: _sort,
}

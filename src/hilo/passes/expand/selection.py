"""Map and select-and-scatter."""

from hilo.hlo import ops
from hilo.hlo.dims import product, provably_nonnegative
from hilo.hlo.dtypes import DType
from hilo.hlo.formula import Formula, where
from hilo.hlo.shape import row_major_strides
from hilo.passes.expand.driver import expands
from hilo.passes.expand.graphs import Formulas, apply_to_arrays, computation, emit, inline, iota_like


@expands(ops.Map)
def map_(op: ops.Map, *arrays: Formula) -> Formula:
    return apply_to_arrays(op.to_apply, arrays)[0]


@expands(ops.SelectAndScatter)
def select_and_scatter(
    op: ops.SelectAndScatter, x: Formula, source: Formula, initial: Formula, eligible: Formula | None = None
) -> Formula:
    """`eligible` says which elements of `x` may be picked."""
    count, result = product(x.dims), initial.broadcast(x.dims)
    if 0 in (*x.dims, *source.dims):
        return result
    index_type = DType.S32 if isinstance(count, int) and count < 2**31 else DType.S64
    positions = x.wrap(x.b.full(x.dims, 0, index_type))
    for d, stride in enumerate(row_major_strides(x.dims)):
        positions = positions + iota_like(x, d, index_type) * x.wrap(x.b.size(stride, index_type))
    picked = _picked_positions(op, x, where(eligible, positions, -1) if eligible else positions)
    if all(
        w.base_dilation == 1 and provably_nonnegative(w.stride - 1 - (w.size - 1) * w.window_dilation)
        for w in op.window
    ):
        is_picked = _over_windows(op.window, picked, -1, x).eq(positions)
        [combined] = apply_to_arrays(op.scatter, [result, _over_windows(op.window, source, 0, x)])
        return where(is_picked, combined, result)
    scatter = ops.Scatter(op.scatter, (), (0,), (0,), index_vector_dim=len(source.dims))
    return emit(scatter, initial.broadcast([count]), picked, source)[0].reshape(x.dims)


def _picked_positions(op: ops.SelectAndScatter, x: Formula, positions: Formula) -> Formula:
    """For each window, the position of its pick; -1 if it holds only padding."""

    def pick(p: Formula, i: Formula, q: Formula, j: Formula) -> Formulas:
        in_order = i < j
        [keeps_earlier] = inline(op.select, [where(in_order, p, q), where(in_order, q, p)])
        takes_p = (j < 0) | (i >= 0) & keeps_earlier.eq(in_order)
        return where(takes_p, p, q), where(takes_p, i, j)

    picker = computation(x.b, "pick", [x.dtype, positions.dtype] * 2, pick)
    nothing = x.wrap(x.b.constant(0, x.dtype)), x.wrap(x.b.constant(-1, positions.dtype))
    return emit(ops.ReduceWindow(picker, op.window), x, positions, *nothing)[1]


def _over_windows(window: ops.Window, values: Formula, elsewhere: int, x: Formula) -> Formula:
    """At each index of `x`, the value of the one window that can hold it."""
    blocks = [size for count, w in zip(values.dims, window) for size in (count, w.stride)]
    covered = [count * w.stride for count, w in zip(values.dims, window)]
    repeated = values.broadcast(blocks, range(0, len(blocks), 2)).reshape(covered)
    edges = [ops.Padding(-w.low, size + w.low - length) for w, size, length in zip(window, x.dims, covered)]
    return x.wrap(x.b.pad(repeated.node, elsewhere, edges))

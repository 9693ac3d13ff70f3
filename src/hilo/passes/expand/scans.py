"""Cumulative reductions. HLO writes one as a window as long as its array, which taken literally is quadratic."""

from dataclasses import dataclass
from typing import Any

from hilo.hlo import ops
from hilo.hlo.dims import Dim, ceil_div, product, tuning_size
from hilo.hlo.dtypes import DType
from hilo.hlo.formula import Formula
from hilo.hlo.module import Computation
from hilo.hlo.shape import Shape
from hilo.passes.expand.driver import expands
from hilo.passes.expand.graphs import (
    Formulas,
    apply_to_arrays,
    counted_loop,
    emit,
    pad_along,
    resized,
    reverse,
    slice_along,
    slice_at,
)
from hilo.passes.simplify.patterns import binary_op

_BLOCK, _BLOCK_OF_ROWS = 16, 4
"""Where the lanes can take a later dimension, short blocks cost fewer additions and no shuffles."""
_ROW, _LONGEST_ROW = 1024, 8192
_WORDS = (DType.F32, DType.F64, DType.S32, DType.S64, DType.U32, DType.U64)


@expands(ops.ReduceWindow)
def cumulative(op: ops.ReduceWindow, *operands: Formula) -> Any:
    arrays, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    moving = [d for d, w in enumerate(op.window) if w != ops.WindowDimension(1)]
    if len(moving) != 1 or op.is_short:
        return None
    [axis], dtype = moving, arrays[0].dtype
    length = arrays[0].dims[axis]
    is_reversed = op.window[axis] == ops.WindowDimension(length, high=length - 1)
    if not is_reversed and op.window[axis] != ops.WindowDimension(length, low=length - 1):
        return None
    if dtype.accumulator is not dtype and isinstance(binary_op(op.to_apply), ops.Add):
        wide = op.clone(to_apply=arrays[0].b.combiner(ops.Add(), dtype.accumulator))
        return cumulative(wide, *(x.to(dtype.accumulator) for x in operands)).to(dtype)
    flipped = [axis] * is_reversed
    arrays = tuple(reverse(x, *flipped) for x in arrays)
    if len(arrays) == 1 and product(arrays[0].dims[axis + 1 :]) == 1:
        [scanned] = emit(ops.RunningFold(op.to_apply), arrays[0].reshape(arrays[0].dims[: axis + 1]), *initial)
        return reverse(scanned.reshape(arrays[0].dims), *flipped)
    results = [reverse(x, *flipped) for x in _Scan(op.to_apply, initial, axis).by_blocks(arrays)]
    return results if len(results) > 1 else results[0]


def fits_one_row(op: ops.RunningFold, x: Shape) -> bool:
    """Whether a kernel can hold a row in a near cache, and combine whole vectors of it."""
    return _is_plain(op) and x.dims[-1] != 1 and tuning_size(x.dims[-1]) <= _LONGEST_ROW


def _is_plain(op: ops.RunningFold) -> bool:
    steps = op.to_apply.instructions
    are_simple = all(isinstance(x.op, ops.Parameter | ops.Constant | ops.Elementwise) for x in steps)
    return are_simple and steps[0].shape.dtype in _WORDS and {x.shape.dtype for x in steps} <= {*_WORDS, DType.PRED}


@expands(ops.RunningFold)
def running_fold(op: ops.RunningFold, x: Formula, initial: Formula) -> Formula:
    is_long = _is_plain(op) and tuning_size(x.dims[-1]) > _LONGEST_ROW
    return _Scan(op.to_apply, [initial], len(x.dims) - 1, by_rows=is_long).by_blocks([x])[0]


@dataclass(frozen=True)
class _Scan:
    combiner: Computation
    initial: Formulas
    axis: int
    by_rows: bool = False
    """Whether the blocks are long, and are left to running folds."""

    def by_blocks(self, arrays: Formulas) -> Formulas:
        """Scan within short blocks, then combine each with the scanned totals of those before it: linear work."""
        axis, length = self.axis, arrays[0].dims[self.axis]
        block = _BLOCK_OF_ROWS if tuning_size(product(arrays[0].dims[axis + 1 :])) >= _BLOCK else _BLOCK
        block = _ROW if self.by_rows else block
        if isinstance(length, int) and length <= 2 * block:
            return self._by_window(arrays, axis, length)
        count = ceil_div(length, block)
        padded = [pad_along(x, axis, value, high=count * block - length) for x, value in zip(arrays, self.initial)]
        blocks = [x.reshape(resized(x, axis, count, block)) for x in padded]
        totals = emit(ops.Reduce(self.combiner, (axis + 1,)), *blocks, *self.initial)
        if self.by_rows:
            scanned = self._by_window(totals, axis, count)
        else:
            scanned = self.by_blocks(totals) if isinstance(count, int) else self._by_doubling(totals)
        dims = blocks[0].dims
        along = [d for d in range(len(dims)) if d != axis + 1]
        before = [pad_along(x, axis, value, 1, -1).broadcast(dims, along) for x, value in zip(scanned, self.initial)]
        results = apply_to_arrays(self.combiner, [*before, *self._by_window(blocks, axis + 1, block)])
        return [slice_along(x.reshape(padded[0].dims), axis, 0, length) for x in results]

    def _by_window(self, arrays: Formulas, axis: int, length: Dim) -> Formulas:
        if self.by_rows:
            return emit(ops.RunningFold(self.combiner), *arrays, *self.initial)
        window = [ops.WindowDimension(1)] * len(arrays[0].dims)
        window[axis] = ops.WindowDimension(length, low=length - 1)
        return emit(ops.ReduceWindow(self.combiner, tuple(window)), *arrays, *self.initial)

    def _by_doubling(self, arrays: Formulas) -> Formulas:
        """For a symbolic length: a loop in which each element takes in as many again as it has so far."""
        length, count = arrays[0].dims[self.axis], len(arrays)

        def double(taken: Formula, *state: Formula) -> Formulas:
            values, initial = state[:count], state[count:]
            start = taken.wrap(taken.b.size(length, taken.dtype)) - (taken + 1)
            padded = [pad_along(x, self.axis, value, low=length) for x, value in zip(values, initial)]
            earlier = [slice_at(x, self.axis, start, length) for x in padded]
            return [*apply_to_arrays(self.combiner, [*earlier, *values]), *initial]

        return counted_loop(length, [*arrays, *self.initial], double, step=lambda taken: 2 * taken + 1)[:count]

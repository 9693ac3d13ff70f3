"""Ops that apply a scalar computation across elements, in a logarithmic number of whole-array steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from hilo.hlo import ops
from hilo.hlo.dtypes import Kind
from hilo.hlo.op import other_dimensions
from hilo.reference.arrangement import pad
from hilo.reference.contractions import window_taps
from hilo.reference.conversions import convert, widen
from hilo.reference.rules import Step, rule
from hilo.reference.values import Array, Value, one_or_many

Arrays: TypeAlias = Sequence[Array]
Combine: TypeAlias = Callable[[Arrays, Arrays], Arrays]

_ACCUMULATED = {ops.Add: np.add, ops.Multiply: np.multiply}


def _prepare(step: Step, operands: Arrays, widens: bool = True) -> tuple[Combine, Arrays, Arrays]:
    """The reducer, arrays and initial values. If it `widens`, plain sums and products are kept in double precision."""
    reducer, count = step.op.to_apply, len(operands) // 2
    root = reducer.root
    plain = _ACCUMULATED.get(type(root.op)) if set(root.operands) == set(reducer.parameters) else None
    if widens and plain and root.shape.dtype.kind in Kind.INEXACT:
        return lambda x, y: [plain(x[0], y[0])], [widen(operands[0])], [widen(operands[1])]
    return lambda x, y: step.machine.apply(reducer, [*x, *y]), operands[:count], operands[count:]


def _finish(step: Step, results: Arrays) -> Value:
    return one_or_many([convert(x, shape.dtype) for x, shape in zip(results, step.node.shape.leaves())])


def _take(arrays: Arrays, start: int, stop: int | None = None, stride: int = 1) -> Arrays:
    return [x[start:stop:stride] for x in arrays]


@rule(ops.Reduce)
def reduce(step: Step, *operands: Array) -> Value:
    combine, arrays, initial = _prepare(step, operands)
    folded = sorted(step.op.dimensions)
    kept = other_dimensions(arrays[0].ndim, folded)
    length, dims = math.prod(arrays[0].shape[d] for d in folded), [arrays[0].shape[d] for d in kept]
    if length == 0:
        return _finish(step, [np.broadcast_to(x, dims) for x in initial])
    arrays = [x.transpose([*folded, *kept]).reshape(length, *dims) for x in arrays]
    tails = []
    while length > 1:
        if length % 2:
            tails.append(_take(arrays, length - 1))
        arrays, length = combine(_take(arrays, 0, length - 1, 2), _take(arrays, 1, length, 2)), length // 2
    for tail in reversed(tails):
        arrays = combine(arrays, tail)
    return _finish(step, [x[0] for x in combine(initial, arrays)])


def _slide(combine: Combine, runs: Arrays, size: int, w: ops.WindowDimension, count: int) -> Arrays:
    """Fold each window along the first axis, from runs whose lengths are the powers of two that make up `size`."""
    total: Arrays = ()
    start, reach = 0, w.window_dilation
    while size:
        if size % 2:
            part = _take(runs, start, start + count * w.stride, w.stride)
            total, start = combine(total, part) if total else part, start + reach
        if size := size // 2:
            runs, reach = combine(_take(runs, 0, -reach), _take(runs, reach)), 2 * reach
    return total


@rule(ops.ReduceWindow)
def reduce_window(step: Step, *operands: Array) -> Value:
    window = step.op.window
    combine, arrays, initial = _prepare(step, operands, widens=not step.op.is_short)
    dims = [w.positions(size) for w, size in zip(window, arrays[0].shape)]
    if 0 in dims or any(w.size == 0 for w in window):
        return _finish(step, [np.broadcast_to(x, dims) for x in initial])
    arrays = [pad(x, value, [w.padding for w in window]) for x, value in zip(arrays, initial)]
    if step.op.is_short:
        return _finish(
            step,
            functools.reduce(combine, ([x[met] for x in arrays] for _, met in window_taps(window, dims)), initial),
        )
    for w, count in zip(reversed(window), reversed(dims)):
        arrays = _slide(combine, [np.moveaxis(x, -1, 0) for x in arrays], w.size, w, count)
    return _finish(step, combine(initial, arrays))


@rule(ops.RunningFold)
def running_fold(step: Step, x: Array, initial: Array) -> Value:
    combine, runs, first = _prepare(step, [np.moveaxis(x, -1, 0), initial])
    for reach in (1 << level for level in range((x.shape[-1] - 1).bit_length()) if x.size):
        runs = [np.concatenate([runs[0][:reach], *combine(_take(runs, 0, -reach), _take(runs, reach))])]
    return _finish(step, [np.moveaxis(combine(first, runs)[0], 0, -1)])


@rule(ops.Sort)
def sort(step: Step, *operands: Array) -> Value:
    """A stable merge sort. Whatever the comparator does, the result is a permutation."""
    arrays = [np.moveaxis(x, step.op.dimension, -1) for x in operands]
    length, width = arrays[0].shape[-1], 1
    while width < length:
        order = _merge_order(step, arrays, width)
        arrays, width = [np.take_along_axis(x, order, -1) for x in arrays], 2 * width
    return one_or_many([np.moveaxis(x, -1, step.op.dimension) for x in arrays])


def _merge_order(step: Step, arrays: Arrays, width: int) -> Array:
    """The permutation that merges sorted runs in pairs: each right element bisects for its place in the left run."""
    positions = np.arange(arrays[0].shape[-1])
    right = positions[positions // width % 2 == 1]
    left_start = right // (2 * width) * (2 * width)
    own = [x[..., right] for x in arrays]
    passed = np.zeros(own[0].shape, np.int64)
    for jump in (width >> shift for shift in range(width.bit_length())):
        probe = left_start + np.minimum(passed + jump, width) - 1
        pairs = [side for x, y in zip(own, arrays) for side in (x, np.take_along_axis(y, probe, -1))]
        [goes_first] = step.machine.apply(step.op.to_apply, pairs)
        passed = np.where(goes_first, passed, np.minimum(passed + jump, width))
    keys = np.broadcast_to(2 * positions + 1, arrays[0].shape).copy()
    keys[..., right] = 2 * (left_start + passed)
    return np.argsort(keys, axis=-1, kind="stable")

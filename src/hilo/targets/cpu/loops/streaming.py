"""Keeping memory busy while a loop computes: prefetches, and stores that go around the caches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hilo.hlo.dims import Variable, bound, hint, tuning_size, variables_of
from hilo.kernel.nest import Nest, count, typical
from hilo.kernel.terms import TRANSFORMED, Fold, Load, Store, Term, walk
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.scope import Scope
from hilo.targets.cpu.loops.accesses import address, lane_stride
from hilo.targets.cpu.loops.vectorize import Prefetch, VectorPlan
from hilo.targets.cpu.machine import LINE_BYTES

_SMALLEST = 16 << 10
"""Smaller arrays are likely to be in a near cache, and soon done with."""

_MOST_STREAMS = 8
_AHEAD_BYTES, _STEPS_AHEAD = 1024, 12
_LARGEST_CACHED, _LAST_CACHE = 8 << 20, 32 << 20
"""Larger results go past the caches if their kernel outgrows the last one. If it fits, that takes twice as long."""


def with_streaming(plan: VectorPlan, nest: Nest) -> VectorPlan:
    """Adds what to do about the large arrays that the nest walks along."""
    if nest.serial:
        return plan
    lane = plan.lane if plan.order and plan.lane is plan.order[-1] else None
    accesses = (x for x in nest.terms if isinstance(x.op, Load | Store) and x.op.memory is not TRANSFORMED)
    walked = [x for x in accesses if lane and lane_stride(x.op.dim, lane) == 1]
    large = [x for x in walked if _size_seen(x) > _LARGEST_CACHED]
    outgrows_caches = sum({x.op.memory: _size_seen(x) for x in large}.values()) > _LAST_CACHE
    uncached = frozenset(x.op.memory for x in large if isinstance(x.op, Store) and outgrows_caches)
    rows = [x for x in walked if x.op.memory not in uncached and variables_of(x.op.dim) <= set(plan.order)]
    prefetched = [*_next_rows(rows, plan.order), *_ahead_in_folds(nest, rows)] if nest.folds else []
    return replace(plan, prefetched=tuple(prefetched) * (len(prefetched) <= _MOST_STREAMS), uncached=uncached)


def _size(access: Term) -> int:
    return count(access.variables) * access.dtype.size


def _size_seen(access: Term) -> int:
    """At the hints themselves, which `_size` raises."""
    return math.prod(hint(bound(v.extent, upper=True) or 1) for v in access.variables) * access.dtype.size


def _next_rows(accesses: Sequence[Term], order: Sequence[Variable]) -> Iterator[Prefetch]:
    """A row that is passed over several times is read in the first pass alone, so the last fetches the next row."""
    for access in accesses:
        if _size(access) >= _SMALLEST:
            next_row = lane_stride(access.op.dim, order[-2]) if order[1:] else None
            is_long = typical(order[-1]) * access.dtype.size > _AHEAD_BYTES
            yield Prefetch(access, next_row if next_row and is_long else _AHEAD_BYTES // access.dtype.size, False)


def _ahead_in_folds(nest: Nest, others: Sequence[Term]) -> Iterator[Prefetch]:
    """The hardware does not foresee a fold that goes down the columns of a wide array. Along rows it does better."""
    for fold in nest.folds:
        last = fold.op.loops[-1]
        for load in walk(fold.args, lambda term: last in term.variables and not isinstance(term.op, Fold)):  # noqa: B023
            if isinstance(load.op, Load) and load not in others and _size(load) >= 8 * _SMALLEST:
                step = lane_stride(load.op.dim, last)
                if (
                    step
                    and tuning_size(step) * load.dtype.size >= _AHEAD_BYTES // 2
                    and typical(last) > 2 * _STEPS_AHEAD
                ):
                    yield Prefetch(load, _STEPS_AHEAD * step, True)


def emit_prefetches(frame: Frame, scope: Scope, wanted: Sequence[Prefetch], in_fold: bool) -> None:
    for access, ahead, is_in_fold in wanted:
        is_vector = scope.lanes and lane_stride(access.op.dim, scope.lanes.variable) == 1
        if is_vector and is_in_fold == in_fold and (access in scope.values or not in_fold):
            start = address(frame, scope, access, access.op.dim + ahead)
            for offset in range(0, scope.width_of(access.variables) * access.dtype.size, LINE_BYTES):
                frame.code.prefetch(frame.code.advance(start, offset), to_write=isinstance(access.op, Store))

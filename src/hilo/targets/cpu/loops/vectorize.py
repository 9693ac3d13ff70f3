"""How to run a nest: the order of its loops, and which of them goes in the vector lanes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from hilo.hlo.dims import Dim, Variable
from hilo.hlo.dtypes import DType
from hilo.kernel.nest import Nest, count, typical
from hilo.kernel.terms import TRUE, Fold, Inside, Load, Store, Term, Transform, is_plain_load, walk
from hilo.targets.cpu import costs
from hilo.targets.cpu.loops.accesses import SHORT_STRIDES, lane_stride
from hilo.targets.cpu.machine import Machine

_ACCUMULATORS = 4
"""Independent sums that hide an addition's latency."""

_WORTH_UNROLLING = 12
"""Loop bodies cheaper than this, in cycles, take several registers' worth at once."""

_LONG_FOLD = 64

_SHORT_ROW = 256
"""After a longer fold, it matters little that what follows takes one element at a time."""

Costs = dict[Term, float]


class Prefetch(NamedTuple):
    """Fetch the memory `ahead` elements past an access: in its fold's loop, or else in the loop that stores."""

    access: Term
    ahead: Dim
    is_in_fold: bool


@dataclass(frozen=True)
class VectorPlan:
    """With `across`, the two innermost loops go by square tiles, in which the `turned` loads are transposed."""

    order: tuple[Variable, ...]
    cycles: float
    lane: Variable | None = None
    width: int = 1
    across: Variable | None = None
    turned: tuple[Term, ...] = ()
    prefetched: tuple[Prefetch, ...] = ()
    uncached: frozenset[Hashable] = frozenset()
    """The memories that are stored to past the caches."""


class Vectorizer:
    def __init__(self, machine: Machine) -> None:
        self._lanes, self._tuning = machine.lanes(4), machine.tuning
        self._folds: dict[tuple[Term, Variable | None], tuple[Variable | None, Costs]] = {}

    def plan(self, nest: Nest) -> VectorPlan:
        candidates = [v for v in reversed(nest.loops) if v not in nest.serial | nest.bounding | _by_row(nest.stores)]
        return min((self._plan(nest, lane) for lane in [*candidates, None]), key=lambda plan: plan.cycles)

    def _plan(self, nest: Nest, lane: Variable | None) -> VectorPlan:
        levels = [
            term.variables for term in [*nest.folds, *nest.stores] if term.variables <= set(nest.loops) | _outside(nest)
        ]
        # The lanes go innermost, except that a nest may put last the loops that its masks do not depend on.
        masked = frozenset().union(*(x.variables for x in nest.terms if isinstance(x.op, Inside)))
        last = set(takewhile(lambda v: v not in masked, reversed(nest.loops))) if lane in masked else set()
        order = sorted(
            nest.loops, key=lambda v: (v not in nest.bounding, -sum(v in x for x in levels), v in last, v is lane)
        )
        in_turn = (v for v in nest.loops if v in nest.serial)
        order = [next(in_turn) if v in nest.serial else v for v in order]
        if lane is None:
            in_batches = 2 if nest.serial else 1  # What the updates take in is computed in vectors all the same.
            return VectorPlan(tuple(order), sum(self._costs(nest.stores, None).values()) / in_batches)
        across, turned = _transposable(nest, lane) if order[-1] is lane else (None, ())
        cycles = sum(self._costs(nest.stores, lane, turned).values())
        if across:
            order = [*(v for v in order[:-1] if v is not across), lane, across]
            return VectorPlan(tuple(order), cycles, lane, self._lanes, across, turned)
        vertical = [fold for fold in nest.folds if lane in fold.variables]
        width = self.fold_width(vertical, lane) if vertical else self._width(nest.stores, lane, 2)
        return VectorPlan(tuple(order), cycles, lane, width)

    def fold_lane(self, fold: Term, outer: Variable | None = None) -> Variable | None:
        """Which of its own loops a fold should run in the lanes. If `outer` has them too, it then goes by rows."""
        return self._best_for(fold, outer)[0] if outer is None or _may_go_by_rows(fold, outer) else None

    def fold_width(self, folds: Sequence[Term], lane: Variable) -> int:
        """The lanes to use for folds that run side by side."""
        siblings = sum(len(fold.op.update) for fold in folds if fold.op.loops == folds[0].op.loops)
        bodies = [x for fold in folds for x in fold.args]
        return self._width(bodies, lane, _ACCUMULATORS if siblings <= 2 else _ACCUMULATORS // 2)

    def _width(self, roots: Sequence[Term], lane: Variable, most_registers: int) -> int:
        body = walk(roots, lambda term: lane in term.variables)
        cycles = sum(self._cycles(term, lane, ()) for term in body)
        registers = most_registers if cycles < _WORTH_UNROLLING else 2 if cycles < 4 * _WORTH_UNROLLING else 1
        width = self._lanes * registers
        extent = typical(lane)
        if not isinstance(lane.extent, int):
            extent = max(extent, self._lanes)
        while width > 2 and (width >= 2 * extent or (width > self._lanes and -extent % width > extent // 8)):
            width //= 2
        return width

    def _best_for(self, fold: Term, outer: Variable | None = None) -> tuple[Variable | None, Costs]:
        if (fold, outer) not in self._folds:
            loops = fold.op.loops
            may_reorder = fold.op.combiner or (len(fold.op.update) > 1 and count(loops) >= _LONG_FOLD)
            lanes = [v for v in reversed(loops) if may_reorder and v not in _by_row(fold.args)]
            options = [(lane, self._fold_costs(fold, lane, outer)) for lane in [*lanes, None]]
            self._folds[fold, outer] = min(options, key=lambda option: sum(option[1].values()))
        return self._folds[fold, outer]

    def _fold_costs(self, fold: Term, lane: Variable | None, outer: Variable | None) -> Costs:
        spent, tuning = self._costs(fold.args, lane or outer, within=[fold]), self._tuning
        across = (tuning.horizontal_together if outer else tuning.horizontal) * bool(lane) * count(fold.variables)
        spent[fold] = self._runs(fold.variables.union(fold.op.loops), lane or outer) + across
        if lane and outer:  # Lanes past the end cost as much as the others.
            padding = self._lanes * self._runs(frozenset([outer]), outer) / max(typical(outer), 1)
            return {term: cycles * (padding if outer in term.variables else 1) for term, cycles in spent.items()}
        return spent

    def _costs(
        self, roots: Sequence[Term], lane: Variable | None, turned: Sequence[Term] = (), within: Sequence[Term] = ()
    ) -> Costs:
        spent: Costs = {}
        folds = list(within)

        def shares_lanes(term: Term) -> bool:
            if isinstance(term.op, Fold) and lane not in term.variables:
                spent.update(self._best_for(term)[1])
                return False
            if lane and isinstance(term.op, Fold) and self.fold_lane(term, lane):
                spent.update(self._best_for(term, lane)[1])
                return False
            folds.extend([term] * isinstance(term.op, Fold))
            return True

        for term in walk(roots, shares_lanes):
            variables = term.variables.union(term.op.loops) if isinstance(term.op, Fold) else term.variables
            # What depends on a fold's loop cannot be hoisted out of the loops around that fold.
            variables = variables.union(*(x.variables for x in folds if not variables.isdisjoint(x.op.loops)))
            spent[term] = self._runs(variables, lane) * self._cycles(term, lane, turned)
        return spent

    def _runs(self, variables: frozenset[Variable], lane: Variable | None) -> float:
        if lane is None or lane not in variables:
            return count(variables)
        return count(variables - {lane}) * math.ceil(typical(lane) / self._lanes)

    def _cycles(self, term: Term, lane: Variable | None, turned: Sequence[Term]) -> float:
        if not isinstance(term.op, Load | Store):
            return costs.op_cycles(term.op, term.dtype, self._tuning) if term.variables else 0
        stride = lane_stride(term.op.dim, lane) if lane and lane in term.variables else 1
        if stride == 1 or term in turned:
            return 1 if stride == 1 else self._tuning.transposed
        if stride in SHORT_STRIDES:
            return self._tuning.shuffled
        is_listed = stride is None and len(term.args) > 1 and isinstance(term.op, Load) and term.args[0] is TRUE
        return (self._tuning.listed if is_listed else self._tuning.gathered) * self._lanes / 16


def _may_go_by_rows(fold: Term, outer: Variable) -> bool:
    """Whether it can be done for one of `outer`'s lanes at a time, which needs no gathers if it runs along memory."""
    is_plain = fold.op.combiner and fold.dtype is not DType.PRED and outer not in fold.args[1].variables
    is_short = bool(is_plain) and count(fold.op.loops) <= _SHORT_ROW
    return is_short and not any(isinstance(x.op, Fold) for x in walk(fold.args))


def _by_row(roots: Sequence[Term]) -> frozenset[Variable]:
    """The loops that must take one value at a time, since a transform has the lanes."""
    return frozenset().union(*(term.variables for term in walk(roots) if isinstance(term.op, Transform)))


def _outside(nest: Nest) -> frozenset[Variable]:
    """The variables of loops around the nest."""
    return frozenset().union(*(store.variables for store in nest.stores))


def _transposable(nest: Nest, lane: Variable) -> tuple[Variable | None, tuple[Term, ...]]:
    """The loop along which most loads that are strided in `lane` are contiguous, and those loads."""
    by_loop: dict[Variable, list[Term]] = {}
    everywhere = frozenset.intersection(*(store.variables for store in nest.stores)) - nest.serial - nest.bounding
    for term in walk(nest.stores, lambda term: not isinstance(term.op, Fold)):
        is_candidate = is_plain_load(term) and lane in everywhere
        if is_candidate and lane_stride(term.op.dim, lane) not in (None, 0, 1, *SHORT_STRIDES):
            for v in nest.loops:
                if v in everywhere and typical(v) >= 4 and lane_stride(term.op.dim, v) == 1:
                    by_loop.setdefault(v, []).append(term)
    across = max(by_loop, key=lambda v: len(by_loop[v]), default=None)
    return across, tuple(by_loop[across]) if across else ()

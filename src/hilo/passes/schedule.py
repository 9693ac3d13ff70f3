"""Ordering instructions so that little memory is live at once, and in-place writes come after the reads they spoil."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import IntEnum
from itertools import pairwise

from hilo.hlo import ops
from hilo.hlo.analysis.aliasing import AliasAnalysis, LogicalBuffer
from hilo.hlo.dims import hint
from hilo.hlo.module import Computation, Instruction, Module
from hilo.passes.donation import Donations, transform_with_donations

_NEGLIGIBLE_SHARE = 1 / 512


class Scheduler:
    name = "schedule"

    def __call__(self, module: Module) -> Module:
        return transform_with_donations(module, _schedule)


def _schedule(computation: Computation, donations: Donations) -> Computation:
    order = _ListScheduler(computation, donations).run()
    return Computation(computation.name, computation.parameters, computation.root, computation.effects, order)


class _Urgency(IntEnum):
    FREES_MEMORY = 0
    COSTS_NOTHING = 1
    IN_TURN = 2
    WOULD_NEED_A_COPY = 3


class _ListScheduler:
    """Follows a depth-first order, but runs at once whatever frees as much memory as it takes.

    A step that reads only arguments, for one reader, is an escort: it runs just before that reader, which does not wait
    for it. Or else a weight's gradient would hold on to its operands until the turn of the activation that it repeats.
    """

    def __init__(self, computation: Computation, donations: Donations) -> None:
        self.aliasing = aliasing = AliasAnalysis(computation)
        self.before = {node: list(dict.fromkeys(node.operands)) for node in computation.instructions}
        for first, second in pairwise(computation.effects):
            if first not in self.before[second]:
                self.before[second].append(first)
        self.by_turn = _deepest_first([*computation.effects, computation.root], self.before)
        self.turn = {node: turn for turn, node in enumerate(self.by_turn)}

        self.readers: dict[LogicalBuffer, set[Instruction]] = {}
        for node, reads in aliasing.reads.items():
            for value in reads:
                self.readers.setdefault(value, set()).add(node)
        self.sizes = _temporary_sizes(aliasing)
        self.spoils = _spoiled_values(aliasing, donations)
        self.spoilers = {value: node for node, values in self.spoils.items() for value in values}
        self.escorts = self._find_escorts(computation)
        for node in self.escorts:
            for value in aliasing.defined_by(node):
                self.sizes.pop(value, None)
        self.ready: dict[Instruction, _Urgency] = {}
        self.queue: list[tuple[_Urgency, int]] = []

    def _find_escorts(self, computation: Computation) -> set[Instruction]:
        given, escorts, reads = set[Instruction](), set[Instruction](), self.aliasing.reads
        for node in self.by_turn:
            if isinstance(node.op, ops.Parameter | ops.Constant) or (node not in reads and given >= set(node.operands)):
                given.add(node)
            elif isinstance(node.op, ops.Fusion) and given >= set(node.operands) and node not in self.spoils:
                users = computation.users[node]
                if len(users) == 1 and reads.keys() >= set(users) and self.spoilers.keys().isdisjoint(reads[node]):
                    escorts.add(node)
        return escorts

    def run(self) -> list[Instruction]:
        waiting: dict[Instruction, int] = {}
        after: dict[Instruction, list[Instruction]] = {node: [] for node in self.by_turn}
        for node in (x for x in self.by_turn if x not in self.escorts):
            awaited = {y for x in self.before[node] for y in (self.before[x] if x in self.escorts else [x])}
            waiting[node] = len(awaited)
            for earlier in awaited:
                after[earlier].append(node)
            if not awaited:
                self._enqueue(node)
        order = []
        while self.queue:
            node = self.by_turn[heapq.heappop(self.queue)[1]]
            if self.ready.pop(node, None) is None:
                continue
            for step in (*(x for x in self.before[node] if x in self.escorts), node):
                order.append(step)
                self._finish_reading(step)
            for later in after[node]:
                waiting[later] -= 1
                if not waiting[later]:
                    self._enqueue(later)
        return order

    def _finish_reading(self, node: Instruction) -> None:
        for value in dict.fromkeys(self.aliasing.reads.get(node, ())):
            readers = self.readers[value]
            readers.remove(node)
            if len(readers) <= 1:
                for affected in (*readers, self.spoilers.get(value)):
                    if affected in self.ready:
                        self._enqueue(affected)

    def _enqueue(self, node: Instruction) -> None:
        urgency = self._urgency(node)
        if self.ready.get(node) != urgency:
            self.ready[node] = urgency
            heapq.heappush(self.queue, (urgency, self.turn[node]))

    def _urgency(self, node: Instruction) -> _Urgency:
        if node not in self.aliasing.reads:
            return _Urgency.FREES_MEMORY  # It touches none, but its readers may.
        alone = {node}
        if any(not self.readers.get(value, alone) <= alone for value in self.spoils.get(node, ())):
            return _Urgency.WOULD_NEED_A_COPY
        freed = sum(self.sizes.get(x, 0) for x in set(self.aliasing.reads[node]) if self.readers[x] == alone)
        taken = sum(self.sizes.get(value, 0) for value in self.aliasing.defined_by(node))
        if freed == taken:
            return _Urgency.COSTS_NOTHING
        return _Urgency.FREES_MEMORY if freed > taken else _Urgency.IN_TURN


def _temporary_sizes(aliasing: AliasAnalysis) -> dict[LogicalBuffer, int]:
    """The bytes of each value whose memory is taken when it is made and given back after its last reader."""
    results = set(aliasing.results)
    sizes = {
        value: hint(value.shape.byte_size)
        for node in aliasing.reads
        if not isinstance(node.op, ops.Parameter | ops.Constant)
        for value in aliasing.defined_by(node)
        if value not in results
    }
    # Putting off a learning rate to save its four bytes would hold back every update that waits for it.
    negligible = max(sizes.values(), default=0) * _NEGLIGIBLE_SHARE
    return {value: size for value, size in sizes.items() if size > negligible}


def _spoiled_values(aliasing: AliasAnalysis, donations: Donations) -> dict[Instruction, list[LogicalBuffer]]:
    """The values that each instruction will overwrite, if no copy is to be made."""
    spoils = {node: [x.overwrites for x in aliasing.defined_by(node) if x.overwrites] for node in aliasing.in_place}
    # No order saves the copy of a constant, or of what several loops start from. Waiting would run all else first.
    counts = Counter(value for values in spoils.values() for value in values)
    for values in spoils.values():
        values[:] = [x for x in values if counts[x] == 1 and not isinstance(x.definer.op, ops.Constant)]
    for result, parameter in donations.items():
        first = aliasing.results[result]
        while first.overwrites:
            first = first.overwrites
        if not isinstance(first.definer.op, ops.Parameter | ops.Constant):
            spoils.setdefault(first.definer, []).append(aliasing.parameters[parameter])
    return spoils


def _deepest_first(roots: Iterable[Instruction], before: Mapping[Instruction, list[Instruction]]) -> list[Instruction]:
    """A post-order that takes long chains first, so that short ones are not held while those run."""
    depth: dict[Instruction, int] = {}
    for node, earlier in before.items():
        depth[node] = 1 + max(map(depth.__getitem__, earlier), default=0)
    order: dict[Instruction, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            order[node] = None
        elif node not in order:
            stack.append((node, True))
            in_turn = sorted(before[node], key=depth.__getitem__, reverse=True)
            stack += [(x, False) for x in reversed(in_turn)]
    return list(order)

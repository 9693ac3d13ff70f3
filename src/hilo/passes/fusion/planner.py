"""Fusion: decide which instructions share a kernel, to save memory traffic without repeating much work.

Each instruction starts as a group of its own, and groups are merged greedily, a producer into its consumers. Merges
that repeat no work come first, consumers before producers. The rest wait in a queue by the time that they save:
computing a producer again in each of its consumers, or else once, in the first, which then stores it too.

A group runs at its root's place in the original order, and a merge never delays a value past another of its uses. So
that order stays a valid schedule, and no search for cycles is needed.
"""

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hilo.hlo import ops
from hilo.hlo.dims import tuning_size
from hilo.hlo.module import Computation, Instruction
from hilo.passes.fusion.attention.parts import Place
from hilo.passes.fusion.attention.recognise import find_attention
from hilo.passes.fusion.cost import CostModel
from hilo.passes.fusion.group import Group, Visit, Visits, destinations, is_fusible, points
from hilo.passes.fusion.merge import (
    Merge,
    Refusal,
    decodes_weights,
    growth,
    is_long_fold,
    is_weightless,
    own_work,
    picks_matrices,
    plan_merge,
)

_MOST_CONSUMERS = 8
"""Only weightless producers are repeated in more kernels than this."""

_CERTAIN = float("inf")


class Choice(NamedTuple):
    saving: float
    merges: list[Merge]


class FusionPlanner:
    """After `run`, `groups` holds each kernel under its root, and `refusals` why each is not inside its consumers."""

    def __init__(self, computation: Computation, model: CostModel) -> None:
        self._model, self._computation = model, computation
        self.position = {node: i for i, node in enumerate(computation.instructions)}
        self.groups = {node: Group.of(node) for node in computation.instructions if is_fusible(node)}
        self.refusals: dict[Instruction, str] = {}
        self.labels: dict[Place, Sequence[ops.AttentionPart]] = {}
        self._readers: dict[Instruction, dict[Group, None]] = {node: {} for node in computation.instructions}
        self._needed_at = {computation.root: len(self.position)}
        """The first place where a value must be in memory whatever is fused."""
        for node in reversed(computation.instructions):
            if group := self.groups.get(node):
                group.work = own_work(node, min(group.levels.values()), model)
                self._note_reads(group, group.reads)
            self._needed_at.update(dict.fromkeys(destinations(node) if group else node.operands, self.position[node]))
        self._unseen: list[int] = []
        self._grown: dict[Instruction, None] = {}
        self._postponed: dict[Instruction, None] = {}
        """Producers with several readers, of which one has moved. Pricing them again at once takes quadratic time."""

    def run(self) -> None:
        self._merge_attention()
        self._revisit(self.groups)
        nodes = self._computation.instructions
        queue: list[tuple[float, int]] = []
        while self._unseen or self._grown or queue or self._postponed:
            if not self._unseen and (waiting := self._grown if self._grown or queue else self._postponed):
                self._revisit(waiting)
                waiting.clear()
                continue
            is_best = not self._unseen
            place = -(heapq.heappop(queue)[1] if is_best else heapq.heappop(self._unseen))
            while self._unseen and self._unseen[0] == -place:
                heapq.heappop(self._unseen)
            if (group := self.groups.get(nodes[place])) and (choice := self._choose(group)):
                if choice.saving == _CERTAIN or is_best:
                    self._apply(group, choice.merges)
                else:
                    heapq.heappush(queue, (-choice.saving, -place))

    def _merge_attention(self) -> None:
        users, model = self._computation.users, self._model
        for node in reversed(self._computation.instructions):
            if node in self.groups:
                chain = find_attention(
                    self.groups[node], users, self.position, model.trains_attention, model.fewest_queries
                )
                self.labels.update(chain.labels)
                for member in chain.members:
                    merge = Merge(self.groups[member], self.groups[node], []).trace(self.position, self._model)
                    merge.outputs += [member] * (member in chain.stored)
                    self._apply(self.groups[member], [merge])

    def _choose(self, group: Group) -> Choice | None:
        readers, reasons = list(self._readers[group.root]), []
        if not readers:
            return None
        for attempt in (self._repeat, self._share):
            try:
                return attempt(group, readers)
            except Refusal as refusal:
                reasons.append(str(refusal))
        self.refusals[group.root] = reasons[0]
        return None

    def _repeat(self, group: Group, readers: list[Group]) -> Choice:
        """Compute the group inside every reader, and store it no more."""
        feeds_products = all(x.has(ops.Contraction) for x in readers)
        is_factor = feeds_products and (decodes_weights(group) or picks_matrices(group, self._model))
        if is_factor or _is_never_worth_storing(group):
            return Choice(_CERTAIN, self._wherever_possible(group, readers))
        if group.root in self._needed_at:
            raise Refusal("its value must be in memory")
        if len(readers) > 1 and (group.outputs or (len(readers) > _MOST_CONSUMERS and not is_weightless(group))):
            raise Refusal(f"{len(readers)} kernels use it")
        if len(readers) > 1 and group.has((ops.Reduction, ops.RowTransform)) and any(map(is_long_fold, group.members)):
            raise Refusal("a reduction is computed once, so that it is rounded in one way")
        merges = [self._plan(group, reader, is_stored=False) for reader in readers]
        if len(merges) == 1 and (merges[0].work <= 1.01 * group.work or group.has(ops.Contraction)):
            return Choice(_CERTAIN, merges)
        if group.has(ops.Contraction):
            raise Refusal("a product is never repeated")
        return self._if_faster(group, merges, self._traffic({group.root: {}}))

    def _share(self, group: Group, readers: list[Group]) -> Choice:
        """Compute the group inside its first reader, which stores it for the others."""
        if isinstance(group.root.op, ops.Bitcast):
            raise Refusal("a bitcast is never stored")
        first = min(readers, key=lambda reader: self.position[reader.root])
        return self._if_faster(group, [self._plan(group, first, is_stored=True)], 0)

    def _wherever_possible(self, group: Group, readers: list[Group]) -> list[Merge]:
        merges, refusal = [], Refusal("it stores several values")
        for reader in readers * (not group.outputs):
            try:
                merges.append(self._plan(group, reader, is_stored=False))
            except Refusal as reason:
                refusal = reason
        if not merges:
            raise refusal
        return merges

    def _plan(self, group: Group, reader: Group, is_stored: bool) -> Merge:
        outputs, deadline = [], self.position[reader.root]
        for node in [*group.outputs, *[group.root] * is_stored]:
            uses = [self.position[other.root] for other in self._readers[node] if other is not reader]
            uses += [self._needed_at[node]] if node in self._needed_at else []
            if any(use <= deadline for use in uses):
                raise Refusal("another kernel needs it sooner")
            outputs += [node] * bool(uses)
        return plan_merge(group, reader, outputs, self.position, self._model)

    def _if_faster(self, group: Group, merges: list[Merge], spared: float) -> Choice:
        apart = self._model.launch + group.work + self._traffic(group.reads) + spared
        together = 0.0
        for merge in merges:
            known = merge.consumer.reads
            apart += self._traffic({group.root: known[group.root]})
            together += merge.work + self._traffic({x: at for x, at in merge.reads.items() if x not in known})
        if together >= apart:
            raise Refusal("computing it again costs more than storing it")
        return Choice(apart - together, merges)

    def _traffic(self, reads: Visits) -> float:
        """The time to read arrays at their visits; one with no visits counts whole."""

        def size(node: Instruction, visits: Iterable[Visit]) -> float:
            whole = tuning_size(node.shape.count)
            return min(sum(points(visit.loops) for visit in visits) or whole, whole) * node.shape.dtype.bits / 8

        return sum(self._model.traffic(size(node, visits)) for node, visits in reads.items())

    def _apply(self, group: Group, merges: list[Merge]) -> None:
        is_stored = False
        for merge in merges:
            merge.apply()
            for node in (group.root, *group.outputs):
                self._readers[node].pop(merge.consumer, None)
            self._note_reads(merge.consumer, merge.reads)
            self._grown[merge.consumer.root] = None
            is_stored |= group.root in merge.outputs
        if is_stored or not (self._readers[group.root] or group.root in self._needed_at):
            del self.groups[group.root]
            for node in group.reads:
                del self._readers[node][group]
        for node in group.reads:
            if len(self._readers[node]) > 1:
                self._postponed[node] = None
            else:
                self._revisit([node])

    def _note_reads(self, group: Group, nodes: Iterable[Instruction]) -> None:
        for node in nodes:
            self._readers[node][group] = None

    def _revisit(self, nodes: Iterable[Instruction]) -> None:
        for node in nodes:
            if node in self.groups:
                heapq.heappush(self._unseen, -self.position[node])


def _is_never_worth_storing(group: Group) -> bool:
    """Views, conversions to a wider type, and masks by position, which a kernel can also use to skip work."""
    is_mask = isinstance(group.root.op, ops.Compare) and not group.reads and is_weightless(group)
    renames = ops.View | ops.Constant | ops.Iota | ops.BitcastConvert
    return is_mask or all(isinstance(x.op, renames) or growth(x) > 0 for x in group.members)

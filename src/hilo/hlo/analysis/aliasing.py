"""Which instructions of a computation share memory.

A value is what one instruction writes to one array. Bitcasts and tuples only pass values on. An instruction that
works in place makes a new value in the memory of an old one; such a run of values is a chain.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hilo.hlo import ops
from hilo.hlo.module import Computation, Instruction
from hilo.hlo.shape import Shape, leaf_starts

FORWARDING = (ops.Bitcast, ops.Tuple, ops.GetTupleElement, ops.OptimizationBarrier)
"""The ops that touch no memory."""


@dataclass(eq=False, slots=True)
class LogicalBuffer:
    """Leaf number `leaf` of what `definer` gives. `overwrites` is the value whose memory it must take."""

    definer: Instruction
    leaf: int
    shape: Shape
    overwrites: LogicalBuffer | None = None


class AliasAnalysis:
    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.values: dict[Instruction, Sequence[LogicalBuffer]] = {}
        """What each leaf of each instruction holds."""
        self.reads: dict[Instruction, Sequence[LogicalBuffer]] = {}
        """What each leaf of the operands holds, for each instruction that touches memory."""
        self.in_place: dict[Instruction, Mapping[int, Sequence[int]]] = {}
        """For each leaf that an instruction makes in place, the leaves of its operands that hold the old value."""
        self._starts: dict[Instruction, Sequence[int]] = {}
        for node in computation.instructions:
            self.values[node] = self._forwarded(node) if isinstance(node.op, FORWARDING) else self._made(node)
        self.parameters = [value for parameter in computation.parameters for value in self.values[parameter]]
        self.results = self.values[computation.root]

    def defined_by(self, node: Instruction) -> Iterator[LogicalBuffer]:
        return (value for value in self.values[node] if value.definer is node)

    def _forwarded(self, node: Instruction) -> Sequence[LogicalBuffer]:
        if isinstance(node.op, ops.GetTupleElement):
            [x], index = node.operands, node.op.index
            if x not in self._starts:
                self._starts[x] = leaf_starts(x.shape.elements)
            return self.values[x][self._starts[x][index] : self._starts[x][index + 1]]
        return [value for x in node.operands for value in self.values[x]]

    def _made(self, node: Instruction) -> Sequence[LogicalBuffer]:
        reads = self.reads[node] = [value for x in node.operands for value in self.values[x]]
        values = [LogicalBuffer(node, leaf, shape) for leaf, shape in enumerate(node.shape.leaves())]
        in_place = _overwritten_leaves(node, reads)
        if isinstance(node.op, ops.While):
            values = [value if value.leaf in in_place else reads[value.leaf] for value in values]
        if in_place:
            self.in_place[node] = in_place
        for result, leaves in in_place.items():
            values[result].overwrites = reads[leaves[0]]
        return values


def _overwritten_leaves(node: Instruction, reads: Sequence[LogicalBuffer]) -> Mapping[int, Sequence[int]]:
    match node.op:
        case ops.Fusion(_, body):
            return _updated_in_place(body)
        case ops.While(_, body):
            inside = AliasAnalysis(body)
            return {i: [i] for i, (old, new) in enumerate(zip(inside.parameters, inside.results)) if old is not new}
        case ops.Conditional():
            return _handed_through_branches(node, reads)
        case ops.CustomCall() as call:
            operands = Shape.tuple_of(x.shape for x in node.operands)
            return {result: [operand] for result, operand in call.aliased_leaves(operands)}
    return {}


def _updated_in_place(body: Computation) -> dict[int, list[int]]:
    """A fusion whose root updates part of a parameter writes only that part."""
    updated = {}
    roots = body.root.operands if isinstance(body.root.op, ops.Tuple) else [body.root]
    for root, start in zip(roots, leaf_starts([root.shape for root in roots])):
        if isinstance(root.op, ops.GetTupleElement) and isinstance(root.operands[0].op, ops.Scatter):
            destinations = [root.operands[0].operands[root.op.index]]
        elif isinstance(root.op, ops.DynamicUpdateSlice | ops.Scatter):
            destinations = list(root.operands[: len(root.shape.elements) or 1])
        else:
            continue
        for leaf, destination in enumerate(destinations, start):
            if isinstance(destination.op, ops.Parameter):
                updated[leaf] = [destination.op.number]
    return updated


def _handed_through_branches(node: Instruction, reads: Sequence[LogicalBuffer]) -> dict[int, list[int]]:
    """A conditional works in place on an array that some branch returns as it is, or updates in place.

    The answer looks through copies, so that it is the same before and after they are inserted.
    """
    starts = leaf_starts([x.shape for x in node.operands])
    spans = list(map(range, starts[1:], starts[2:]))
    places: dict[LogicalBuffer, list[int]] = {}
    for leaf in range(starts[1], len(reads)):
        places.setdefault(reads[leaf], []).append(leaf)
    for span in spans:
        for value, count in Counter(reads[leaf] for leaf in span).items():
            if count > 1:
                places.pop(value, None)
    handed: dict[int, list[int]] = {}
    for branch, span in zip(node.op.computations, spans):
        inside = AliasAnalysis(branch)
        outside = {parameter: reads[leaf] for parameter, leaf in zip(inside.parameters, span)}
        for result, value in enumerate(inside.results):
            while value.overwrites or isinstance(value.definer.op, ops.Copy):
                value = value.overwrites or inside.reads[value.definer][0]
            if result not in handed and value in outside and outside[value] in places:
                handed[result] = places.pop(outside[value])
    return handed

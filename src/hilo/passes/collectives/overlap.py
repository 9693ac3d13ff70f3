"""Splits collectives into a beginning and an end, and puts each end off until an effect or the root needs it."""

from collections import deque

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.module import Computation, Instruction, Module
from hilo.passes.collectives.order import last_effects_read
from hilo.passes.rewrite import CONTROL_FLOW, rewrite, transform


class OverlapCollectives:
    """The scheduler takes effects in order, each after just what it needs: so the work between beginnings overlaps."""

    name = "overlap-collectives"

    def __call__(self, module: Module) -> Module:
        return transform(module, _overlap, within=CONTROL_FLOW)


def _overlap(computation: Computation) -> Computation:
    if not any(type(node.op) in ops.BEGINNINGS for node in computation.effects):
        return computation
    split = rewrite(computation, _split)
    effects: list[Instruction] = []
    ends = deque[tuple[int, Instruction]]()
    for position, (node, read) in enumerate(zip(split.effects, last_effects_read(split))):
        if isinstance(node.op, ops.EndCollective):
            ends.append((position, node))
            continue
        while ends and ends[0][0] <= read:
            effects.append(ends.popleft()[1])
        effects.append(node)
    return Computation(split.name, split.parameters, split.root, [*effects, *(node for _, node in ends)])


def _split(b: Builder, node: Instruction) -> Instruction | None:
    if type(node.op) not in ops.BEGINNINGS:
        return None
    ticket = b.emit(ops.BEGINNINGS[type(node.op)](**node.op.attributes), *node.operands)
    return b.emit(ops.EndCollective(node.shape.without_layout()), ticket)

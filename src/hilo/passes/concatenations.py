"""Joins many parts in stages. One kernel for a thousand parts takes seconds to compile, and equal stages share one."""

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.module import Instruction
from hilo.passes.rewrite import RulePass

_MOST_PARTS, _PARTS_IN_A_STAGE = 128, 32


def _in_stages(b: Builder, node: Instruction) -> Instruction | None:
    if not isinstance(node.op, ops.Concatenate) or len(node.operands) <= _MOST_PARTS:
        return None
    parts = list(node.operands)
    while len(parts) > _PARTS_IN_A_STAGE:
        starts = range(0, len(parts), _PARTS_IN_A_STAGE)
        parts = [b.concatenate(parts[start : start + _PARTS_IN_A_STAGE], node.op.dimension) for start in starts]
    return b.concatenate(parts, node.op.dimension)


SPLIT_CONCATENATIONS = RulePass("split-concatenations", _in_stages)

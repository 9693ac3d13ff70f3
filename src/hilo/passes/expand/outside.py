"""Random numbers, the sizes of custom calls, and the halves of transfers that do not involve the host."""

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import concrete
from hilo.hlo.module import Instruction
from hilo.hlo.registry import is_native, needs_sizes
from hilo.hlo.shape import Shape
from hilo.hlo.special import random
from hilo.passes.expand.driver import RULES
from hilo.passes.rewrite import unflatten


def _random_numbers(b: Builder, node: Instruction) -> Instruction:
    if isinstance(node.op, ops.RngBitGenerator):
        return random.rng_bit_generator(b, node.op, *node.operands)
    assert isinstance(node.op, ops.Rng)
    return random.rng(b, node.op, *node.operands)


def _zeros(b: Builder, node: Instruction) -> Instruction:
    leaves = (b.full(x.dims, 0, x.dtype) if x.is_array else node.operands[-1] for x in node.shape.leaves())
    return unflatten(b, leaves, node.shape)


def _fix_sizes(b: Builder, node: Instruction) -> None:
    """Some targets are made for their sizes. And memory padded to whole tiles does not tell a Python target its own."""
    assert isinstance(node.op, ops.CustomCall)
    name, operands = node.op.custom_call_target, node.op.operand_layout_constraints or [x.shape for x in node.operands]
    for leaf in Shape.tuple_of([node.op.shape, *operands]).leaves():
        if needs_sizes(name) or (leaf.effective_layout.tiles and not is_native(name)):
            for size in leaf.dims:
                concrete(size)


RULES[ops.CustomCall] = _fix_sizes
RULES.update(dict.fromkeys([ops.Rng, ops.RngBitGenerator], _random_numbers))
RULES[ops.Recv] = _zeros
RULES[ops.SendDone] = lambda b, node: b.element(node.operands[0], 2)
RULES[ops.AddDependency] = lambda b, node: node.operands[0]

"""Moving work that is the same in every turn of a loop to before the loop."""

from typing import Any

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import hint
from hilo.hlo.module import Computation, Instruction, Module, post_order
from hilo.passes.rewrite import CONTROL_FLOW, replay, rewrite, transform

# Other ops cost less to redo inside their readers' kernels than to read from memory.
_COSTLY = (ops.Contraction, ops.Reduction, ops.Sort, ops.Dft, ops.Scatter, ops.Transcendental, ops.Power, ops.Atan2)
_REARRANGING = (ops.View, ops.BitcastConvert, ops.Concatenate, ops.Pad, ops.DynamicOp, ops.Gather, ops.GetTupleElement)
_MOVABLE = (*_COSTLY, *_REARRANGING, ops.Elementwise, ops.Constant, ops.Iota, ops.GetDimensionSize)


class Hoist:
    """What is moved joins the loop's state. It runs even if the loop does not, which is safe: none of it can fail."""

    name = "hoist"

    def __call__(self, module: Module) -> Module:
        return transform(module, _hoist_from_loops, within=CONTROL_FLOW)


def _hoist_from_loops(computation: Computation) -> Computation:
    has_loops = any(isinstance(node.op, ops.While) for node in computation.instructions)
    return rewrite(computation, _hoist) if has_loops else computation


def _hoist(b: Builder, node: Instruction) -> Instruction | None:
    if not isinstance(node.op, ops.While) or not isinstance(node.op.body.root.op, ops.Tuple):
        return None
    loop, body, initial = node.op, node.op.body, b.unpack(node.operands[0])
    before = {
        x: initial[i]
        for i, x in enumerate(body.root.operands)
        if x.op == ops.GetTupleElement(i) and x.operands == body.parameters
    }
    moved = _worth_moving(body, set(before))
    if not moved:
        return None
    for x in post_order(moved, known=before):
        before[x] = x.with_operands(before[operand] for operand in x.operands)
    start = b.pack([*initial, *(before[x] for x in moved)])

    def test(inner: Builder, state: Instruction) -> Instruction:
        return replay(inner, loop.condition, [inner.pack(inner.unpack(state)[: len(initial)])], lambda b, x: None)

    def turn(inner: Builder, state: Instruction) -> Instruction:
        parts = inner.unpack(state)
        own, added = parts[: len(initial)], parts[len(initial) :]
        special: dict[Instruction, Any] = {x: lambda b, _, part=part: part for x, part in zip(moved, added)}
        return inner.pack([*inner.unpack(replay(inner, body, [inner.pack(own)], lambda b, x: None, special)), *added])

    shapes = [start.shape.without_layout()]
    longer = ops.While(b.computation(loop.condition.name, shapes, test), b.computation(body.name, shapes, turn))
    return b.pack(b.unpack(b.emit(longer, start))[: len(initial)])


def _worth_moving(body: Computation, unchanged: set[Instruction]) -> list[Instruction]:
    """The last of each run of invariant instructions that includes a costly one, short of any that makes it larger."""
    invariant, costly = set(unchanged), dict[Instruction, None]()
    for node in body.instructions:
        if isinstance(node.op, _MOVABLE) and not node.op.has_effect and invariant.issuperset(node.operands):
            invariant.add(node)
            inherited = [_bytes(x) for x in node.operands if x in costly]
            if isinstance(node.op, _COSTLY) or (inherited and _bytes(node) <= max(inherited)):
                costly[node] = None
    return [node for node in costly if not all(user in costly for user in body.users[node])]


def _bytes(node: Instruction) -> int:
    return sum(hint(leaf.byte_size) for leaf in node.shape.leaves())

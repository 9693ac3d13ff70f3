"""Makes combiners fit inside kernels, where many elements go through at once and nothing can branch or loop."""

from typing import Any

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dtypes import DType
from hilo.hlo.formula import Formula
from hilo.hlo.module import Computation, Instruction
from hilo.passes.expand.stepwise import STEPWISE
from hilo.passes.rewrite import flatten, replay, rewrite, unflatten

_BRANCHING = (ops.Conditional, ops.OptimizationBarrier)
_STEPS_OF_THEIR_OWN = (ops.While, ops.Sort, ops.Scatter, ops.DynamicUpdateSlice, ops.CustomCall)


def fit_combiners(computation: Computation) -> Computation:
    nodes = (node for node in computation.instructions if type(node.op) in STEPWISE)
    return rewrite(computation, _fitted) if any(_branches(x.op) or _needs_steps(x.op) for x in nodes) else computation


def _branches(op: Any) -> bool:
    return any(isinstance(x.op, _BRANCHING) for x in op.to_apply.instructions)


def _needs_steps(op: Any) -> bool:
    """Branches count too: a loop in one that is not taken might never end, so it cannot be run regardless."""
    unfit = (*_STEPS_OF_THEIR_OWN, *((ops.Reduction, ops.Contraction) if isinstance(op, ops.Sort) else ()))
    nodes = list(op.to_apply.instructions)
    for node in nodes:
        if isinstance(node.op, unfit) or (isinstance(node.op, ops.Constant) and node.shape.count != 1):
            return True
        nodes += (x for callee in node.op.computations for x in callee.instructions)
    return op.has_effect


def _fitted(b: Builder, node: Instruction) -> Instruction | None:
    if type(node.op) not in STEPWISE:
        return None
    if _needs_steps(node.op):
        results = STEPWISE[type(node.op)](node.op, *(Formula(b, x) for x in node.operands))
        return unflatten(b, (x.node for x in results), node.shape)
    if _branches(node.op):
        return b.emit(node.op.map_computations(lambda combiner: rewrite(combiner, _run_every_branch)), *node.operands)
    return None


def _run_every_branch(b: Builder, node: Instruction) -> Instruction | None:
    if isinstance(node.op, ops.OptimizationBarrier):
        return node.operands[0]
    if not isinstance(node.op, ops.Conditional):
        return None
    selector, *operands = node.operands
    *earlier, chosen = (
        flatten(b, replay(b, branch, [x], _run_every_branch)) for branch, x in zip(node.op.computations, operands)
    )
    for index, values in enumerate(earlier):
        is_taken = selector if selector.shape.dtype is DType.PRED else b.eq(selector, index)
        chosen = [b.select(is_taken, x, otherwise) for x, otherwise in zip(values, chosen)]
    return unflatten(b, chosen, node.shape)

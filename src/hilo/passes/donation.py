"""Which results of a computation must end up in the memory of its parameters."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from hilo.hlo import ops
from hilo.hlo.analysis.aliasing import AliasAnalysis
from hilo.hlo.module import Computation, Instruction, Module
from hilo.hlo.op import Op
from hilo.hlo.shape import leaf_starts
from hilo.passes.rewrite import with_ops

Donations: TypeAlias = Mapping[int, int]
"""The leaf of the parameters that each leaf of the result takes over. The other parameters are read-only."""


def transform_with_donations(module: Module, change: Callable[[Computation, Donations], Computation]) -> Module:
    """Apply `change` to the entry and to the computations of loops and conditionals, callees first."""

    def changed(node: Instruction, aliasing: AliasAnalysis) -> Op:
        if isinstance(node.op, ops.While):
            carried = {leaf: leaf for leaf, _ in enumerate(node.shape.leaves())}
            return ops.While(visit(node.op.condition, {}), visit(node.op.body, carried))
        starts = leaf_starts([x.shape for x in node.operands])
        pairs = [(result, leaf) for result, leaves in aliasing.in_place.get(node, {}).items() for leaf in leaves]
        return ops.Conditional(
            tuple(
                visit(branch, {result: leaf - start for result, leaf in pairs if start <= leaf < end})
                for branch, start, end in zip(node.op.computations, starts[1:], starts[2:])
            )
        )

    def visit(computation: Computation, donations: Donations) -> Computation:
        if callers := [x for x in computation.instructions if isinstance(x.op, ops.While | ops.Conditional)]:
            aliasing = AliasAnalysis(computation)
            computation = with_ops(computation, {node: changed(node, aliasing) for node in callers})
        return change(computation, donations)

    return replace(module, entry=visit(module.entry, {alias.result: alias.parameter for alias in module.aliases}))

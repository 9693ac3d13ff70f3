"""The table of expansions, and the pass that applies them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from hilo.hlo.builder import Builder
from hilo.hlo.formula import Formula
from hilo.hlo.module import Computation, Instruction, Module
from hilo.hlo.op import Op
from hilo.passes.expand.combiners import fit_combiners
from hilo.passes.rewrite import Rule, rewrite, transform

Expansion: TypeAlias = Callable[..., Formula | Sequence[Formula] | None]
"""Called as `expansion(op, *operands)`: the result, the elements of a tuple, or None to keep the instruction."""

RULES: dict[type[Op], Rule] = {}

_E = TypeVar("_E", bound=Expansion)


def expands(*op_types: type[Op]) -> Callable[[_E], _E]:
    def register(expansion: _E) -> _E:
        def rule(b: Builder, node: Instruction) -> Instruction | None:
            result: Any = expansion(node.op, *(Formula(b, x) for x in node.operands))
            return b.pack(x.node for x in result) if isinstance(result, Sequence) else result and result.node

        RULES.update(dict.fromkeys(op_types, rule))
        return expansion

    return register


class Expand:
    """Afterwards only complex numbers stand between the module and the ops that every target has code for."""

    name = "expand"

    def __call__(self, module: Module) -> Module:
        return transform(module, _expand)


def _expand(computation: Computation) -> Computation:
    if any(type(node.op) in RULES for node in computation.instructions):
        computation = rewrite(computation, _apply_rule)
    return fit_combiners(computation)


def _apply_rule(b: Builder, node: Instruction) -> Instruction | None:
    rule = RULES.get(type(node.op))
    return rule(b, node) if rule else None

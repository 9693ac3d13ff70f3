"""The table of expansions, and the pass that applies them."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.formula import Formula
from hilo.hlo.module import Computation, Instruction, Module
from hilo.hlo.op import Op
from hilo.hlo.special.attributes import has_special_attribute, spelled_out
from hilo.passes.expand.combiners import fit_combiners
from hilo.passes.rewrite import Rule, rewrite, transform

Expansion: TypeAlias = Callable[..., Formula | Sequence[Formula] | None]
"""Called as `expansion(op, *operands)`: the result, the elements of a tuple, or None to keep the instruction."""

RULES: dict[type[Op], Rule] = {}

_STEPS = (ops.Dft, ops.RunningFold)
"""What expansions give that a target may or may not have a kernel for. Each may become shorter ones."""

_E = TypeVar("_E", bound=Expansion)


def expands(*op_types: type[Op]) -> Callable[[_E], _E]:
    def register(expansion: _E) -> _E:
        def rule(b: Builder, node: Instruction) -> Instruction | None:
            result: Any = expansion(node.op, *(Formula(b, x) for x in node.operands))
            return b.pack(x.node for x in result) if isinstance(result, Sequence) else result and result.node

        RULES.update(dict.fromkeys(op_types, rule))
        return expansion

    return register


@dataclass(frozen=True)
class Expand:
    """Afterwards only complex numbers stand between the module and the ops that the target has code for."""

    has_kernel_for: Callable[[Instruction], bool] = lambda _: False
    name = "expand"

    def __call__(self, module: Module) -> Module:
        return transform(module, self._expand)

    def _expand(self, computation: Computation) -> Computation:
        pending: Container[type[Op]] = RULES
        computation = without_special_attributes(computation)
        while any(type(node.op) in pending and not self.has_kernel_for(node) for node in computation.instructions):
            computation, pending = rewrite(computation, self._apply_rule), _STEPS
        return fit_combiners(computation)

    def _apply_rule(self, b: Builder, node: Instruction) -> Instruction | None:
        rule = RULES.get(type(node.op))
        return rule(b, node) if rule and not self.has_kernel_for(node) else None


def without_special_attributes(computation: Computation) -> Computation:
    """These go first, since the ops that they stand for may need expanding."""
    special = {node: spelled_out for node in computation.instructions if has_special_attribute(node.op)}
    return rewrite(computation, lambda b, node: None, special=special) if special else computation

"""What the passes need to know about a target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from hilo.hlo.module import Instruction, Module
from hilo.hlo.shape import Layout

if TYPE_CHECKING:
    from hilo.passes.fusion.cost import CostModel


class Pass(Protocol):
    """A step of the pipeline. It returns the module that it was given if it has nothing to change."""

    @property
    def name(self) -> str: ...

    def __call__(self, module: Module) -> Module: ...


@dataclass(frozen=True, slots=True)
class LayoutPreference:
    """How a target would like an instruction's arrays to lie. None, or a missing operand, accepts any layout.

    An operand that lies otherwise is copied, unless it is an argument of the program and `copy_arguments` is off.
    With `only_minor`, a reader may choose the order of all but the most minor of the result's dimensions.
    The `alternative` holds instead if the first operand already has the most minor dimension that it asks for.
    """

    result: Layout | None = None
    operands: tuple[Layout | None, ...] = ()
    copy_arguments: bool = False
    only_minor: bool = False
    alternative: LayoutPreference | None = None


class Target(Protocol):
    @property
    def lowering_passes(self) -> Sequence[Pass]:
        """The target's own rewrites, run on simplified HLO before layouts are assigned."""

    @property
    def passes_after_layout(self) -> Sequence[Pass]: ...

    @property
    def passes_after_fusion(self) -> Sequence[Pass]: ...

    @property
    def cost_model(self) -> CostModel: ...

    def has_kernel_for(self, instruction: Instruction) -> bool:
        """Whether the target would rather run this itself than have it expanded into simpler ops."""

    def layout_preference(self, instruction: Instruction) -> LayoutPreference | None:
        """Asked of each instruction before any has a layout."""

    def verify(self, instruction: Instruction) -> None:
        """Raise a `HiloError` unless the target can run this instruction of the final, scheduled program."""

"""The CPU as the pipeline and the runtime see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hilo.buffers.program import Program
from hilo.errors import UnsupportedError
from hilo.hlo import ops
from hilo.hlo.module import Instruction
from hilo.passes.target import LayoutPreference, Pass
from hilo.targets.cpu.code import jit
from hilo.targets.cpu.costs import CpuCostModel
from hilo.targets.cpu.machine import Machine, host


@dataclass(frozen=True)
class CpuTarget:
    machine: Machine = field(default_factory=lambda: host())

    @property
    def lowering_passes(self) -> Sequence[Pass]:
        from hilo.passes.fold import FoldConstants
        from hilo.passes.transposed_convolutions import SPLIT_PHASES
        from hilo.targets.cpu.rewrites.long_reductions import SPLIT_LONG_REDUCTIONS
        from hilo.targets.cpu.rewrites.thin_products import SPLIT_THIN_PRODUCTS
        from hilo.targets.cpu.rewrites.winograd import WINOGRAD

        return SPLIT_PHASES, FoldConstants(), WINOGRAD, SPLIT_THIN_PRODUCTS, SPLIT_LONG_REDUCTIONS

    @property
    def passes_after_fusion(self) -> Sequence[Pass]:
        return ()

    @property
    def cost_model(self) -> CpuCostModel:
        return CpuCostModel(self.machine)

    def has_kernel_for(self, instruction: Instruction) -> bool:
        from hilo.targets.cpu.fourier import suits_kernel

        return isinstance(instruction.op, ops.Dft) and suits_kernel(instruction.op, instruction.operands[0].shape)

    def layout_preference(self, instruction: Instruction) -> LayoutPreference | None:
        from hilo.targets.cpu.layouts import preference_of

        return preference_of(instruction, self.machine)

    def verify(self, instruction: Instruction) -> None:
        op = instruction.op
        inside = op.calls.instructions if isinstance(op, ops.Fusion) else [instruction] * isinstance(op, ops.Sort)
        for node in inside:
            if any(leaf.dtype.is_complex for leaf in node.shape.leaves()):
                raise UnsupportedError(f"The CPU has no code for {node.shape} {node.op.name}.", at=node.source)

    def listing(self, program: Program, stage: str) -> str:
        """The program's kernels as "llvm" or "asm" text."""
        from hilo.targets.cpu.steps import Steps  # A program from the cache needs no emitters.

        text = str(Steps(program, self.machine).unit)
        return text if stage == "llvm" else jit.assembly(text, self.machine)

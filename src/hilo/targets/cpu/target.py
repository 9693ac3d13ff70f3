"""The CPU as the pipeline, the runtime and the commands see it.

The methods import what they need, so that a program from a file or from the cache does not wait for the compiler.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from hilo.errors import UnsupportedError
from hilo.hlo import ops
from hilo.hlo.module import Instruction, Module
from hilo.passes.options import CompileOptions
from hilo.passes.target import LayoutPreference, Pass
from hilo.reference.values import Array
from hilo.runtime.running.backends import Backend, Loaded
from hilo.runtime.running.host import Host
from hilo.runtime.storing.archive import DamagedError, Members
from hilo.targets.cpu import native
from hilo.targets.cpu.code import jit
from hilo.targets.cpu.costs import CpuCostModel
from hilo.targets.cpu.launch.launcher import launcher
from hilo.targets.cpu.machine import Machine, host

if TYPE_CHECKING:
    from hilo.buffers.program import Program
    from hilo.runtime.observing.dumps import Dump
    from hilo.targets.cpu.report.inspection import Inspection

_LARGEST_HADAMARD = 1024


@dataclass(frozen=True)
class CpuTarget(Backend):
    machine: Machine = field(default_factory=lambda: host())

    @property
    def lowering_passes(self) -> Sequence[Pass]:
        from hilo.passes.fold import FoldConstants
        from hilo.passes.transposed_convolutions import SPLIT_PHASES
        from hilo.targets.cpu.rewrites.bf16_pairs import PAIR_BF16
        from hilo.targets.cpu.rewrites.byte_products import PackBytes
        from hilo.targets.cpu.rewrites.long_reductions import SPLIT_LONG_REDUCTIONS
        from hilo.targets.cpu.rewrites.padded_inputs import pad_inputs
        from hilo.targets.cpu.rewrites.short_inputs import SKIP_PADDING
        from hilo.targets.cpu.rewrites.thin_products import split_thin_products
        from hilo.targets.cpu.rewrites.winograd import WINOGRAD

        return (
            SPLIT_PHASES,
            SKIP_PADDING,
            FoldConstants(),
            PackBytes(self.machine),
            *[WINOGRAD] * self.cost_model.has_fma,
            *[PAIR_BF16] * self.machine.has("avx512bf16"),
            pad_inputs(self.machine),
            split_thin_products(self.machine),
            SPLIT_LONG_REDUCTIONS,
        )

    @property
    def passes_after_layout(self) -> Sequence[Pass]:
        from hilo.targets.cpu.rewrites.interleaved import SPLIT_INTERLEAVED

        return (SPLIT_INTERLEAVED,)

    @property
    def passes_after_fusion(self) -> Sequence[Pass]:
        return ()

    @property
    def cost_model(self) -> CpuCostModel:
        return CpuCostModel(self.machine)

    def has_kernel_for(self, instruction: Instruction) -> bool:
        from hilo.passes.expand.scans import fits_one_row
        from hilo.targets.cpu.fourier import suits_kernel

        if isinstance(instruction.op, ops.RunningFold):
            return fits_one_row(instruction.op, instruction.shape)
        if isinstance(instruction.op, ops.Hadamard):
            return 1 < instruction.op.block <= _LARGEST_HADAMARD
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

    def listing(self, program: "Program", stage: str) -> str:
        """The program's kernels as "llvm" or "asm" text."""
        from hilo.targets.cpu.steps import Steps

        text = str(Steps(program, self.machine).unit)
        return text if stage == "llvm" else jit.assembly(text, self.machine)

    def load(self, module: Module, options: CompileOptions, host: Host) -> Loaded:
        from hilo.targets.cpu.compiling import native_code

        return native.load_native(native_code(module, self, options), host)

    def load_and_dump(self, module: Module, options: CompileOptions, host: Host, dump: "Dump") -> Loaded:
        from hilo.targets.cpu.report.page import load_with_report

        return load_with_report(self.profiler(module, options), host, dump)

    def restore(
        self, module: Module, members: Members, constants: Callable[[], Sequence[Array]]
    ) -> Callable[[Host], Loaded] | None:
        if members.get(native.SETTING) != native.setting_of(module, self.machine).encode():
            return None
        try:
            return partial(native.load_native, native.Native.from_members(members, constants()))
        except KeyError as missing:
            raise DamagedError(f"it has no member {missing}") from None

    def profiler(self, module: Module, options: CompileOptions) -> "Inspection":
        from hilo.targets.cpu.report.inspection import Inspection

        return Inspection(module, self, options)

    def warm_up(self) -> None:
        launcher()

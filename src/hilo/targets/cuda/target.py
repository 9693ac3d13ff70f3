"""An NVIDIA GPU as the pipeline, the runtime and the commands see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module

from hilo.buffers.program import Program
from hilo.errors import UnsupportedError
from hilo.hlo import ops
from hilo.hlo.module import Instruction, Module
from hilo.passes.fusion.attention.recompute import RECOMPUTE_SCORES
from hilo.passes.options import CompileOptions
from hilo.passes.target import LayoutPreference, Pass
from hilo.passes.transposed_convolutions import SPLIT_PHASES
from hilo.runtime.running.backends import Backend, Loaded
from hilo.runtime.running.host import Host
from hilo.targets.cuda.code.source import HEADER
from hilo.targets.cuda.compiling import load_for_cuda, require_packages
from hilo.targets.cuda.emitter import Emitter, generated_instructions
from hilo.targets.cuda.kernels import Kernel
from hilo.targets.cuda.machine import KNOWN_GPUS, Gpu
from hilo.targets.cuda.profiler import StepTimer
from hilo.targets.cuda.rewrites.aligned_products import ALIGN_PRODUCTS
from hilo.targets.cuda.rewrites.libraries import CallLibraries, KernelTimer, layout_preference
from hilo.targets.cuda.rewrites.long_reductions import ShareLongReductions
from hilo.targets.cuda.rewrites.rounded_products import RoundProducts
from hilo.targets.cuda.rewrites.siblings import JOIN_SIBLINGS

_LARGEST_HADAMARD = 1024


@dataclass(frozen=True)
class CudaTarget(Backend):
    """Without a `timer`, which takes a GPU, every product is a generated kernel."""

    cost_model: Gpu = field(default_factory=Gpu)
    timer: KernelTimer | None = None
    keeps_results_on_host = False

    @property
    def lowering_passes(self) -> Sequence[Pass]:
        return (
            SPLIT_PHASES,
            RoundProducts(),
            RECOMPUTE_SCORES,
            ALIGN_PRODUCTS,
            ShareLongReductions(self.cost_model),
            *([CallLibraries(self.cost_model, self.timer)] if self.timer else []),
        )

    def has_kernel_for(self, instruction: Instruction) -> bool:
        return isinstance(instruction.op, ops.Hadamard) and 1 < instruction.op.block <= _LARGEST_HADAMARD

    @property
    def passes_after_layout(self) -> Sequence[Pass]:
        return ()

    @property
    def passes_after_fusion(self) -> Sequence[Pass]:
        return (JOIN_SIBLINGS,)

    def layout_preference(self, instruction: Instruction) -> LayoutPreference | None:
        return layout_preference(instruction)

    def verify(self, instruction: Instruction) -> None:
        is_generated = isinstance(instruction.op, ops.Fusion | ops.Sort)
        for node in (x for body in instruction.op.computations * is_generated for x in body.instructions):
            if any(leaf.dtype.is_complex for leaf in node.shape.leaves()):
                raise UnsupportedError(f"Triton has no type for {node.shape} {node.op.name}.", at=node.source)

    def kernels(self, program: Program) -> list[Kernel]:
        """Each distinct kernel, in the variant that is likeliest to win at typical sizes."""
        emitter, sizes = Emitter(self.cost_model), {symbol.text: symbol.hint for symbol in program.symbols}
        stages = (
            variants for node in generated_instructions(program.steps) for variants in emitter.kernels(node, sizes)
        )
        return list({variants[0].name: variants[0] for variants in stages}.values())

    def listing(self, program: Program, stage: str) -> str:
        """The program's kernels as "triton" text, or as "ptx" for each of `KNOWN_GPUS`."""
        if stage == "triton":
            kernels = self.kernels(program)
            return "\n\n".join([HEADER, *(f"# {x.programs} programs of {x.warps} warps\n{x.text}" for x in kernels)])
        require_packages("triton")
        from hilo.targets.cuda.launch import jit

        jobs = [(kernel, gpu.capability) for gpu in KNOWN_GPUS for kernel in CudaTarget(gpu).kernels(program)]
        return "\n".join(jit.side_by_side(lambda job: jit.compiled(*job).asm["ptx"], jobs))

    def load(self, module: Module, options: CompileOptions, host: Host) -> Loaded:
        return load_for_cuda(module, options, host, CudaTarget)

    def profiler(self, module: Module, options: CompileOptions) -> StepTimer:
        return StepTimer(module, partial(self.load, module, options))

    def warm_up(self) -> None:
        """Only imports: a child could not use a GPU that its parent has touched."""
        require_packages("torch", "triton")
        import_module("hilo.targets.cuda.launch.loaded")

"""An NVIDIA GPU as the pipeline and the tools see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec

from hilo.buffers.program import Program
from hilo.errors import UnsupportedError
from hilo.hlo import ops
from hilo.hlo.module import Instruction
from hilo.passes.target import LayoutPreference, Pass
from hilo.targets.cuda.kernels import Kernel
from hilo.targets.cuda.launches import Emitter, generated_launches
from hilo.targets.cuda.libraries import CallLibraries, channels_last
from hilo.targets.cuda.long_reductions import ShareLongReductions
from hilo.targets.cuda.machine import CAPABILITIES, Gpu
from hilo.targets.cuda.rounded_products import RoundProducts
from hilo.targets.cuda.source import HEADER


def require_packages(*names: str) -> None:
    if missing := [name for name in names if not find_spec(name)]:
        hint = "On Linux: pip install 'hilo-compiler[cuda]'"
        raise UnsupportedError(f"The cuda target needs {' and '.join(missing)}.", hint=hint)


@dataclass(frozen=True)
class CudaTarget:
    """Without `library_is_faster`, which takes a GPU to answer, every product is a generated kernel."""

    cost_model: Gpu = field(default_factory=Gpu)
    library_is_faster: Callable[[ops.Contraction, ops.CustomCall], bool] | None = None

    @property
    def lowering_passes(self) -> Sequence[Pass]:
        libraries = [CallLibraries(self.cost_model, self.library_is_faster)] if self.library_is_faster else []
        return RoundProducts(), ShareLongReductions(self.cost_model), *libraries

    def has_kernel_for(self, instruction: Instruction) -> bool:
        return False

    def layout_preference(self, instruction: Instruction) -> LayoutPreference | None:
        return channels_last(instruction.op) if isinstance(instruction.op, ops.Convolution) else None

    def verify(self, instruction: Instruction) -> None:
        is_generated = isinstance(instruction.op, ops.Fusion | ops.Sort)
        for node in (x for body in instruction.op.computations * is_generated for x in body.instructions):
            if any(leaf.dtype.is_complex for leaf in node.shape.leaves()):
                raise UnsupportedError(f"Triton has no type for {node.shape} {node.op.name}.", at=node.source)

    def kernels(self, program: Program) -> list[Kernel]:
        """Each distinct kernel, in the variant that is likeliest to win at typical sizes."""
        emitter, sizes = Emitter(self.cost_model), {symbol.text: symbol.hint for symbol in program.symbols}
        stages = (variants for step in generated_launches(program.steps) for variants in emitter.kernels(step, sizes))
        return list({variants[0].name: variants[0] for variants in stages}.values())

    def listing(self, program: Program, stage: str) -> str:
        """The program's kernels as "triton" text, or as "ptx" for each of `CAPABILITIES`."""
        kernels = self.kernels(program)
        if stage == "triton":
            return "\n\n".join([HEADER, *(f"# {x.programs} programs of {x.warps} warps\n{x.text}" for x in kernels)])
        require_packages("triton")
        from hilo.targets.cuda import jit

        jobs = [(kernel, capability) for capability in CAPABILITIES for kernel in kernels]
        return "\n".join(jit.side_by_side(lambda job: jit.compiled(*job).asm["ptx"], jobs))

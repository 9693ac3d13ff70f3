"""The order of the passes, and the runner that times and checks them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from hilo.errors import ArgumentError, HiloError, InternalError, UnsupportedError
from hilo.hlo import ops
from hilo.hlo.module import Computation, Module
from hilo.hlo.verifier import verify
from hilo.passes.collectives import BucketCollectives, OverlapCollectives
from hilo.passes.collector import collector_paused
from hilo.passes.concatenations import SPLIT_CONCATENATIONS
from hilo.passes.copies import InsertCopies
from hilo.passes.cse import Cse
from hilo.passes.dce import Dce
from hilo.passes.expand import Expand, ResolveBounds, SplitComplex, WidenNarrowTypes
from hilo.passes.expand.driver import without_special_attributes
from hilo.passes.fold import FoldConstants
from hilo.passes.fusion.fuse import Fuse
from hilo.passes.hoist import Hoist
from hilo.passes.inline import DROP_MARKS, DropLayouts, Inline
from hilo.passes.layout.assign import AssignLayouts
from hilo.passes.multiply_add import FUSE_MULTIPLY_ADDS
from hilo.passes.narrow import Narrow
from hilo.passes.options import QUANTIZED_BITS, CompileOptions
from hilo.passes.quantize.driver import Decision, Quantize
from hilo.passes.rewrite import ComputationPass, transform
from hilo.passes.schedule import Scheduler
from hilo.passes.simplify import Simplify
from hilo.passes.target import Pass, Target

Observer: TypeAlias = Callable[[str, Module, float], None]
"""Told, after each pass, its name, the module that it gave and the seconds that it took."""

_DEFAULTS = CompileOptions()


def pipeline(target: Target, options: CompileOptions = _DEFAULTS) -> Pipeline:
    """From any valid module to one that is ready for `assign_buffers`."""
    return Pipeline(
        *preparation(options).steps,
        DROP_MARKS,
        Inline(),
        DropLayouts(),
        ResolveBounds(),
        Expand(target.has_kernel_for),
        SplitComplex(),
        WidenNarrowTypes(),
        Fixpoint(Simplify(), Dce(), Narrow(), Hoist()),
        SPLIT_CONCATENATIONS,
        BucketCollectives(),
        OverlapCollectives(),
        *[FUSE_MULTIPLY_ADDS] * (options.fuses_multiply_adds and target.cost_model.has_fma),
        *target.lowering_passes,
        AssignLayouts(target.layout_preference),
        *target.passes_after_layout,
        Fuse(target.cost_model),
        *target.passes_after_fusion,
        Scheduler(),
        InsertCopies(),
        VerifyForTarget(target),
    )


def quantization(options: CompileOptions, on_decision: Callable[[Decision], None] = lambda _: None) -> Pipeline:
    """The passes that make a module what `options.quantize` asks for, on any target."""
    if not options.quantize:
        return Pipeline()
    return Pipeline(
        *[DROP_MARKS] * (not options.grid), *tidying().steps, Quantize(QUANTIZED_BITS[options.quantize], on_decision)
    )


def preparation(options: CompileOptions) -> Pipeline:
    """Those, and then the one that makes a module with shardings the program of one process of `options.grid`."""
    if not options.grid:
        return quantization(options)
    from hilo.passes.spmd.partition import Partition  # Few programs need it, and every process's start would pay.

    return Pipeline(*quantization(options).steps, Partition(options.grid))


def tidying() -> Pipeline:
    """Flatten a module and fold its constants, so that its weights are plain to see. It still suits any target."""
    spell_out = ComputationPass("spell-out", without_special_attributes)
    return Pipeline(Inline(), DropLayouts(), spell_out, Simplify(), Dce())


def passes_by_name(target: Target, options: CompileOptions = _DEFAULTS) -> dict[str, Pass]:
    """Every pass that can be asked for, in the order in which they run."""
    passes: dict[str, Pass] = {}
    for step in pipeline(target, options).steps:
        # The pipeline has no need of these two by themselves: `Simplify` does their work as it goes.
        members = (*step.passes, FoldConstants(), Cse()) if isinstance(step, Fixpoint) else (step,)
        passes |= {member.name: member for member in members}
    return passes


def pipeline_of(names: Iterable[str], target: Target, options: CompileOptions = _DEFAULTS) -> Pipeline:
    """The passes of those names, in that order."""
    known, steps = passes_by_name(target, options), []
    for name in names:
        if name not in known:
            raise ArgumentError(f"There is no pass called {name!r}.", hint=f"Choose from {', '.join(known)}.")
        steps.append(known[name])
    return Pipeline(*steps)


class Fixpoint:
    """Passes that take turns until none has anything to add. Each is expected to finish its own work in one run."""

    def __init__(self, *passes: Pass, max_rounds: int = 8) -> None:
        self.passes, self.max_rounds = passes, max_rounds

    def run(self, module: Module, run_pass: Callable[[Pass, Module], Module]) -> Module:
        settled = 0
        for step in self.passes * self.max_rounds:
            before, module = module, run_pass(step, module)
            settled = settled + 1 if module is before else 1
            if settled == len(self.passes):
                break
        return module


class Pipeline:
    always_verify: ClassVar[bool] = False
    """The tests turn this on."""

    def __init__(self, *steps: Pass | Fixpoint) -> None:
        self.steps: Sequence[Pass | Fixpoint] = steps

    def __call__(self, module: Module, *, verify_each: bool = False, observe: Observer | None = None) -> Module:
        """Run the passes. A fault in one is an `InternalError` that names it."""

        def run_pass(step: Pass, before: Module) -> Module:
            start = time.perf_counter()
            try:
                after = step(before)
                if observe:
                    observe(step.name, after, time.perf_counter() - start)
                if after is not before and (verify_each or self.always_verify):
                    verify(after)
            except (UnsupportedError, ArgumentError, MemoryError):
                raise
            except Exception as error:
                cause, at = (error.cause, error.at) if isinstance(error, HiloError) else (repr(error), None)
                hint = "This is a fault in hilo. HILO_DUMP_DIR saves the program, for a report."
                raise InternalError(f"The pass {step.name} failed: {cause}", at=at, hint=hint) from error
            return after

        with collector_paused():
            for step in self.steps:
                module = step.run(module, run_pass) if isinstance(step, Fixpoint) else run_pass(step, module)
        return module


@dataclass(frozen=True)
class VerifyForTarget:
    """Lets the target accept or reject each instruction that it will be asked to run."""

    target: Target
    name = "verify"

    def __call__(self, module: Module) -> Module:
        return transform(module, self._check, within=(ops.While, ops.Conditional))

    def _check(self, computation: Computation) -> Computation:
        for node in computation.instructions:
            self.target.verify(node)
        return computation

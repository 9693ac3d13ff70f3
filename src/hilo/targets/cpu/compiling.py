"""Takes a module through the CPU target's stages, unless the disk cache has been there before.

The cache has two kinds of entry. A program, keyed by its HLO and its options, saves all the work. But the passes may
fold or repack weights, and the cache holds none; so object code is also kept, keyed by its LLVM text, which saves
LLVM's share.
"""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from hilo import settings
from hilo.hlo import ops
from hilo.hlo.dims import concrete
from hilo.hlo.literal import Literal
from hilo.hlo.module import Module
from hilo.hlo.text.printer import print_module
from hilo.passes.collector import collector_paused
from hilo.passes.options import CompileOptions
from hilo.passes.target import Target
from hilo.runtime.observing.metrics import COUNTERS
from hilo.runtime.observing.progress import Progress
from hilo.runtime.running.pool import trim_heap
from hilo.runtime.storing import release
from hilo.runtime.storing.disk_cache import digest, usable_cache
from hilo.runtime.storing.packed import PackedWeights, Packing
from hilo.runtime.storing.weights import weights_of, without_weights
from hilo.targets.cpu.code import jit
from hilo.targets.cpu.code.llvm import Unit
from hilo.targets.cpu.launch.launcher import CORES, launcher
from hilo.targets.cpu.machine import Machine
from hilo.targets.cpu.native import Native, code_in, code_members, setting_of

if TYPE_CHECKING:
    from hilo.passes.pipeline import Pipeline
    from hilo.targets.cpu.steps import Steps

_MOST_BYTES_HASHED = 1 << 20
"""Weights are part of a program's key. Past this, they are likely to be repacked, and not worth the hashing."""

Observer: TypeAlias = Callable[[str, Module, float], None]


class TargetWithMachine(Target, Protocol):
    @property
    def machine(self) -> Machine: ...


class Compiled(NamedTuple):
    native: Native
    steps: "Steps"


def native_code(module: Module, target: TargetWithMachine, options: CompileOptions) -> Native:
    cache, weights = usable_cache(), weights_of(module)
    if cache is None or sum(concrete(weight.shape.byte_size) for weight in weights) > _MOST_BYTES_HASHED:
        return compile_module(module, target, options).native
    arrays = {name: weight.to_bytes() for weight, name in weights.items()}
    text = print_module(without_weights(module, weights), metadata=False)
    setting = setting_of(module, target.machine)
    key = digest("program", setting, repr(options), text, _places_of_calls(module), *arrays.values())
    if members := cache.get(key):
        COUNTERS.record_cache_hit()
        recipes = json.loads(bytes(members["constants.json"]))
        return Native.from_members(members, PackedWeights({**members, **arrays}, {}).constants(recipes))
    native = compile_module(module, target, options).native
    code, constants = native.to_members()
    packing = Packing.of(weights, [Literal(constant.array) for constant in constants])
    own = {name: content for name, content in packing.members.items() if name not in arrays}
    if not (weights and own) and release.is_as_imported():
        cache.put(key, {**code, **own, "constants.json": json.dumps(packing.recipes).encode()})
    return native


@collector_paused()
def compile_module(
    module: Module,
    target: TargetWithMachine,
    options: CompileOptions,
    passes: "Pipeline | None" = None,
    observe: Observer | None = None,
) -> Compiled:
    """Run the passes and the emitters. `passes` stands in for the target's pipeline, to inspect each step."""
    # Imported here so that a program from the cache, or from a file, does not wait for the compiler to load.
    from hilo.buffers.assign import assign_buffers
    from hilo.passes.pipeline import pipeline
    from hilo.targets.cpu.steps import Steps

    def after_pass(name: str, result: Module, seconds: float) -> None:
        progress.stage = f"running passes, {name} done"
        if observe:
            observe(name, result, seconds)

    with Progress(module.name, "running passes") as progress:
        program = assign_buffers((passes or pipeline(target, options))(module, observe=after_pass), options.spent)
        progress.stage = "writing kernels"
        steps = Steps(program, target.machine, step_by_step=passes is not None)
        progress.stage = "generating machine code"
        image = steps.image(_object_code(steps.unit, target.machine))
    constants = [literal.to_bytes() for literal in program.constants]
    origins = [literal.origin for literal in program.constants]
    return Compiled(Native(image, constants, setting_of(module, target.machine), launcher().code, origins), steps)


def _object_code(unit: Unit, machine: Machine) -> list[bytes]:
    cache, key = usable_cache(), digest("object", release.fingerprint(), repr(machine), str(unit))
    if cache and (members := cache.get(key)):
        COUNTERS.record_cache_hit()
        return code_in(members)
    code = jit.object_files(unit, machine, settings.num_threads() or CORES)
    if len(code) > 1:
        trim_heap()
    if cache:
        cache.put(key, code_members(code))
    return code


def _places_of_calls(module: Module) -> str:
    """The only source lines that an image keeps, for its errors. Other lines may move without a new compile."""
    return repr([node.source for node in module.instructions if isinstance(node.op, ops.CustomCall | ops.HostCall)])

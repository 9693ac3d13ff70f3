"""From LLVM text to assembly, object code, and addresses in this process."""

import ctypes
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from hilo.hlo.locks import held_during_forks
from hilo.targets.cpu.code.llvm import Unit
from hilo.targets.cpu.machine import Machine, host

STACK_IN_REGISTERS = "while"
"""In a function whose name starts with this, LLVM moves what it can of the stack into registers."""

_PART_LENGTH, _MOST_PARTS = 1 << 16, 8

_library_numbers = itertools.count()
held_during_forks(llvm.ffi.lib._lock)  # The collector takes this one too, when it unloads code.
_lock = held_during_forks(threading.Lock())


@cache
def _target_machine(machine: Machine, number: int = 0, level: int = 2) -> Any:
    """Threads that work at once must each use one of their own `number`."""
    if machine.is_x86 == host().is_x86:  # The other targets' code would take 9 MiB.
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=level, reloc="pic", codemodel="small")


@contextmanager
def _module(text: str, machine: Machine, inline: bool = False) -> Iterator[Any]:
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        target = _target_machine(machine)
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        module.verify()
        if inline:
            passes = llvm.create_new_module_pass_manager()
            passes.add_always_inliner_pass()
            passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
        for function in module.functions:
            if function.name.startswith(STACK_IN_REGISTERS):
                passes = llvm.create_new_function_pass_manager()
                passes.add_sroa_pass()
                passes.add_sccp_pass()
                passes.add_simplify_cfg_pass()
                passes.run(function, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
        yield module


def assembly(text: str, machine: Machine) -> str:
    with _lock, _module(text, machine) as module:
        return _target_machine(machine).emit_assembly(module)


def object_code(text: str, machine: Machine, inline: bool = False, quickly: bool = False) -> bytes:
    """`inline` expands the functions marked `alwaysinline`; no general optimiser runs before instruction selection.

    `quickly` makes plainer code in an eighth of the time.
    """
    with _lock, _module(text, machine, inline) as module:
        return (_target_machine(machine, level=0) if quickly else _target_machine(machine)).emit_object(module)


def object_files(unit: Unit, machine: Machine, threads: int) -> list[bytes]:
    """A large unit is compiled in parts, several at once. The parts do not depend on the number of threads."""
    texts = list(map(str, unit.parts(_PART_LENGTH, _MOST_PARTS)))
    if min(len(texts), threads) == 1:
        return [object_code(text, machine) for text in texts]
    with _lock, ExitStack() as modules, ThreadPoolExecutor(threads) as pool:
        jobs = (
            (_target_machine(machine, number), modules.enter_context(_module(text, machine)))
            for number, text in enumerate(texts, 1)
        )
        return [work.result() for work in [pool.submit(_emit_unlocked, *job) for job in jobs]]


def _emit_unlocked(target: Any, module: Any) -> bytes:
    """`emit_object` without llvmlite's global lock, which LLVM does not need for modules in contexts of their own."""
    lib = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        if not (buffer := lib.LLVMPY_TargetMachineEmitToMemory._cfn(target, module, 1, error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
    lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_target_machine(host()), use_jit_link=True)


def link(objects: Iterable[bytes], exports: Sequence[str]) -> Any:
    """Load object code. Index the result by name for an address, which is valid for as long as the result lives."""
    library = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        library.add_object_img(code)
    for name in exports:
        library.export_symbol(name)
    with _lock:
        return library.link(_linker(), f"hilo{next(_library_numbers)}")

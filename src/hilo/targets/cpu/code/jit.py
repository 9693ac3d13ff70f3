"""From LLVM text to assembly, object code, and addresses in this process."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from hilo.hlo.locks import held_during_forks
from hilo.targets.cpu.machine import Machine, host

STACK_IN_REGISTERS = "while"
"""In a function whose name starts with this, LLVM moves what it can of the stack into registers."""

_library_numbers = itertools.count()
held_during_forks(llvm.ffi.lib._lock)  # The collector takes this one too, when it unloads code.
_lock = held_during_forks(threading.Lock())


@cache
def _target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=2, reloc="pic", codemodel="small")


def _generate(text: str, machine: Machine, method: str, inline: bool = False) -> Any:
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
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
        return getattr(target, method)(module)


def assembly(text: str, machine: Machine) -> str:
    return _generate(text, machine, "emit_assembly")


def object_code(text: str, machine: Machine, inline: bool = False) -> bytes:
    """`inline` expands the functions marked `alwaysinline`; no general optimiser runs before instruction selection."""
    return _generate(text, machine, "emit_object", inline)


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

"""An image in this process's memory, ready to run."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hilo.errors import HiloError
from hilo.hlo import ops
from hilo.hlo.dims import evaluate
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Instruction
from hilo.hlo.plain_sizes import evaluator
from hilo.hlo.registry import NativeTarget, find_target, fitted_to, is_native
from hilo.hlo.shape import Shape
from hilo.targets.cpu.code import jit
from hilo.targets.cpu.code.frame import FAILED, Word
from hilo.targets.cpu.launch import workspace
from hilo.targets.cpu.launch.calls import call_from_text
from hilo.targets.cpu.launch.image import Image
from hilo.targets.cpu.launch.launcher import launcher

Host: TypeAlias = Callable[[Instruction, list[NDArray[Any]], list[NDArray[Any]]], None]
Span: TypeAlias = Callable[[str], AbstractContextManager[Any]]
"""Given a stage's title, a context for it to run in."""

_WORDS = ctypes.POINTER(ctypes.c_int64)
_HOST_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, _WORDS)
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, _WORDS, _WORDS, ctypes.c_int64, ctypes.c_void_p)
_NUMBER = 3
"""Where a stage's number is among its words."""

_PAGE = 4096
_BEYOND_MEMORY = 1 << 60
"""A call that needs this much is refused, and its sizes may not fit in words."""


class _Sized(NamedTuple):
    """What follows from the values of the symbols. `tail` is the table from the constants' addresses on."""

    temporary_bytes: int
    scratch_bytes: int
    tail: bytes


class _Route(NamedTuple):
    """The words that `launcher.ll` walks through, and the address at which it starts."""

    words: NDArray[np.int64]
    start: int


class LoadedProgram:
    """Safe to run from several threads at once: a call keeps its state in its own table and workspace.

    `constants` are contiguous. `calls` are the instructions that call outside code, by the numbers of their stages.
    """

    def __init__(
        self, image: Image, constants: Sequence[NDArray[Any]], host: Host, allocate: workspace.Allocate
    ) -> None:
        self.image, self.constants, self._allocate, self._launcher = image, constants, allocate, launcher()
        self._launcher.refresh()
        parse = cache(call_from_text)
        self.calls = {number: parse(stage.call) for number, stage in enumerate(image.stages) if stage.call}
        names = sorted({stage.kernel for stage in image.stages})
        self._library = jit.link(image.code, names) if names else {}
        self._natives = {number: _native_target(node) for number, node in self.calls.items()}
        self._head = Word.SYMBOLS + len(image.symbols) + image.argument_count + image.result_count + 1
        self._pack_head = struct.Struct(f"{self._head}q").pack
        self._route = self._lay_out()
        # Neither of these refers back to the program, so its code and constants go as soon as it does.
        self._sized = lru_cache(256)(_sizer(image, constants))
        self._failure = threading.local()
        self._callback = _HOST_CALLBACK(_host_caller(image, self.calls, host, self._failure))
        self._callback_address = _address_of(self._callback)

    def run(
        self,
        arguments: Sequence[int],
        results: Sequence[int],
        sizes: Sequence[int],
        profile: int = 0,
        route: _Route | None = None,
    ) -> None:
        """`profile` is the address of two s64 for each stage, which count the clock's ticks in it, and its runs."""
        route = route or self._route
        temporary_bytes, scratch_bytes, tail = self._sized(tuple(sizes))
        threads, start, end = self._launcher.team()
        memory = workspace.borrow(temporary_bytes + threads * scratch_bytes, self._allocate)
        try:
            scratch, host = memory.address + temporary_bytes, self._callback_address
            fixed = 0, threads, scratch, scratch_bytes, start, end, host, profile
            table = self._pack_head(*fixed, *sizes, *arguments, *results, memory.address) + tail
            failed_at = self._launcher.run(table, route.start)
        finally:
            workspace.give_back(memory)
        if failed_at:
            raise self._error(route.words[(failed_at - route.words.ctypes.data) // 8 + _NUMBER])

    def trace(self, arguments: Sequence[int], results: Sequence[int], sizes: Sequence[int], span: Span) -> None:
        """Run, coming back to Python before each stage to leave the last one's span and enter its own."""

        def mark(table: Any, buffers: Any, task: int, scratch: int) -> int:
            try:
                current.close()
                current.enter_context(span(self.image.stages[buffers[-1]].title))
            except BaseException as error:
                self._failure.error = error
                return FAILED
            return 0

        marker = _KERNEL(mark)
        route = self._lay_out(_address_of(marker))
        with ExitStack() as current:
            self.run(arguments, results, sizes, route=route)

    def memory_needed(self, sizes: Sequence[int]) -> int:
        """The bytes of one call's workspace."""
        temporary_bytes, scratch_bytes, _ = self._sized(tuple(sizes))
        return temporary_bytes + self._launcher.team().threads * scratch_bytes

    def _lay_out(self, marker: int = 0) -> _Route:
        """If `marker` is the address of a kernel, that runs before each stage, as one task with the stage's number."""
        words, entrances, places = [0], dict[int | None, int]({None: 0}), []
        for number, stage in enumerate(self.image.stages):
            if marker:
                entrances[number] = len(words) + 1
                words += [4 + len(stage.exits), marker, self._head + len(self.constants), 0, number]
            words += [0] * len(stage.exits)
            entrances.setdefault(number, len(words))
            places.append(len(words))
            words += [self._library[stage.kernel], stage.tasks, min(stage.cycles, 2**62), number, *stage.buffers]
            words += [self._natives[number].address] if stage.call else []
        for place, stage in zip(places, self.image.stages):
            for choice, following in enumerate(stage.exits):
                words[place - 1 - choice] = entrances[following] - place
        array = np.array(words, np.int64)
        return _Route(array, array.ctypes.data + 8 * entrances[self.image.first])

    def _error(self, stage: int) -> BaseException:
        if error := vars(self._failure).pop("error", None):
            return error
        node = self.calls[stage]
        name = node.op.custom_call_target if isinstance(node.op, ops.CustomCall) else node.op.name
        return HiloError(f"The call to {name!r} failed.", at=node.source)


def _address_of(callback: Any) -> int:
    return ctypes.c_size_t.from_buffer(callback).value


def _native_target(node: Instruction) -> NativeTarget:
    """With the address 0 for a call that the host serves."""
    is_custom = isinstance(node.op, ops.CustomCall) and is_native(name := node.op.custom_call_target)
    target = fitted_to(node, find_target(name)) if is_custom else None
    return target if isinstance(target, NativeTarget) else NativeTarget(0)


def _sizer(image: Image, constants: Sequence[NDArray[Any]]) -> Callable[[Sequence[int]], _Sized]:
    values_at = evaluator([image.temporary_bytes, *image.derived, *image.scratch_bytes], image.symbols)
    addresses = struct.pack(f"{len(constants)}q", *(x.ctypes.data for x in constants))
    count, pack = len(image.derived), struct.Struct(f"{len(image.derived)}q").pack

    def size(sizes: Sequence[int]) -> _Sized:
        temporary, *rest = values_at(*sizes)
        scratch = max(rest[count:], default=8)
        tail = addresses + pack(*rest[:count]) if temporary + scratch < _BEYOND_MEMORY else b""
        return _Sized(temporary + -temporary % _PAGE, scratch + -scratch % _PAGE, tail)

    return size


def _host_caller(
    image: Image, calls: dict[int, Instruction], host: Host, failure: threading.local
) -> Callable[..., int]:
    @lru_cache(256)
    def arrays_of(number: int, *values: int) -> list[list[tuple[Any, list[int], np.dtype[Any]]]]:
        """For the operands and for the results: the type of each leaf's memory, its sizes and its element type."""
        node, sizes = calls[number], dict(zip(image.symbols, values))

        def described(leaf: Shape) -> tuple[Any, list[int], np.dtype[Any]]:
            shape = leaf.addressable if leaf.is_array else Shape(DType.U8, (0,))
            dims = [evaluate(size, sizes) for size in shape.physical_dims]
            return ctypes.c_char * evaluate(shape.byte_size, sizes), dims, shape.dtype.numpy

        return [[described(leaf) for x in side for leaf in x.shape.leaves()] for side in (node.operands, [node])]

    def call(number: int, table: Any) -> int:
        try:
            words = iter(image.stages[number].buffers)
            starts = iter(
                [table[base] + table[moved] + offset or 1 for base, moved, offset in zip(words, words, words)]
            )
            operands, results = (
                [np.ndarray(dims, dtype, memory.from_address(next(starts))) for memory, dims, dtype in side]
                for side in arrays_of(number, *table[Word.SYMBOLS : Word.SYMBOLS + len(image.symbols)])
            )
            host(calls[number], operands, results)
        except BaseException as error:
            failure.error = error
            return FAILED
        return 0

    return call

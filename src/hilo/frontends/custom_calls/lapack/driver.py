"""Native code that calls one LAPACK routine for each matrix of a batch."""

import ctypes
import math
from collections.abc import Iterator, Sequence

import numpy as np

from hilo.buffers.program import ALIGNMENT
from hilo.errors import ShapeError
from hilo.frontends.custom_calls.lapack.call import Argument, MatrixMemory, RoutineCall, WorkArray
from hilo.hlo.registry import NativeTarget
from hilo.targets.cpu.code import jit
from hilo.targets.cpu.code.llvm import I1, I32, I64, PTR, VOID, Function, Type, Unit, Value, constant
from hilo.targets.cpu.elements.conversions import memory_element
from hilo.targets.cpu.elements.vectors import Vector
from hilo.targets.cpu.machine import host

_QUERY = -1
"""As a workspace's length, this makes LAPACK only write the length that it wants into that workspace."""


def compile_driver(name: str, routine: int, call: RoutineCall, arguments: Sequence[Argument]) -> NativeTarget:
    """`routine` is the address of the function of that name."""
    unit = Unit()
    with unit.function("driver", [PTR, PTR, PTR, I64], I32) as code:
        _Driver(code, call, list(_with_workspaces(name, routine, arguments))).emit(routine)
    library = jit.link([jit.object_code(str(unit), host())], ["driver"])
    return NativeTarget(library["driver"], library)


def _bytes_of(argument: int | str | bytes) -> bytes:
    if isinstance(argument, int):
        return np.int32(argument).tobytes()
    return argument.encode() if isinstance(argument, str) else argument


def _with_workspaces(name: str, routine: int, arguments: Sequence[Argument]) -> Iterator[MatrixMemory | bytes]:
    """A query reads no array, so each is stood in for by a few bytes. The last argument is the status."""
    stand_ins = {x: np.zeros(ALIGNMENT, np.uint8) for x in arguments if isinstance(x, MatrixMemory | WorkArray)}
    if any(isinstance(x, WorkArray) for x in arguments):
        pointers: list[object] = []
        for x in arguments:
            pointers.append(stand_ins[x].ctypes if isinstance(x, MatrixMemory | WorkArray) else _bytes_of(x))
            pointers += [_bytes_of(_QUERY)] * isinstance(x, WorkArray)
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(pointers))(routine)(*pointers)
        if status := [*stand_ins.values()][-1].view(np.int32)[0]:
            raise ShapeError(f"LAPACK's {name} refuses its argument number {-status}.")
    for x in arguments:
        if isinstance(x, WorkArray):
            # An f32 may have rounded the length down.
            length = math.ceil(float(stand_ins[x].view(x.dtype.component.numpy)[0]) * (1 + 2**-22))
            if not 0 <= length < 2**31:
                raise ShapeError(f"These matrices are too large for LAPACK's {name}.")
            yield from (MatrixMemory(x.dtype, length + 1), _bytes_of(length + 1))
        else:
            yield x if isinstance(x, MatrixMemory) else _bytes_of(x)


class _Driver:
    """Returns 1 if there is no memory for its scratch."""

    def __init__(self, code: Function, call: RoutineCall, arguments: Sequence[MatrixMemory | bytes]) -> None:
        self._code, self._call, self._arguments = code, call, arguments
        self._offsets: dict[MatrixMemory, int] = {}
        self._scratch_bytes = 0
        for x in arguments:
            if isinstance(x, MatrixMemory) and x.buffer is None:
                self._offsets[x] = self._scratch_bytes
                self._scratch_bytes += x.size + -x.size % ALIGNMENT

    def emit(self, routine: int) -> None:
        code, call = self._code, self._call
        self._scratch = code.call(PTR, "malloc", constant(I64, self._scratch_bytes + 1))
        has_memory = code.compare("ne", code.cast("ptrtoint", self._scratch, "i64"), 0)
        with code.when(has_memory), code.loop(0, call.matrices) as matrices:
            self._matrix = matrices.index
            for source, copy in call.copies:
                ends = self._address(copy), self._address(source)
                code.call(VOID, "llvm.memmove.p0.p0.i64", *ends, constant(I64, source.size), constant(I1, 0))
            with code.when(self._is_finite(*call.finite) if call.finite else constant(I1, 1)):
                pointers = (
                    self._address(x) if isinstance(x, MatrixMemory) else code.unit.data(x) for x in self._arguments
                )
                code.call(VOID, code.cast("inttoptr", constant(I64, routine), "ptr"), *pointers)
                for blocks in call.paired:
                    self._unpack_pairs(*blocks)
        code.call(VOID, "free", self._scratch)
        code.do(f"ret {code.select(has_memory, constant(I32, 0), 1)}")

    def _address(self, block: MatrixMemory) -> Value:
        code, operands = self._code, self._call.operand_count
        if block.buffer is None:
            return code.advance(self._scratch, self._offsets[block])
        is_result = block.buffer >= operands
        start = code.load(PTR, code.advance(code.parameters[is_result], block.buffer - operands * is_result, "ptr"))
        offset = code.binary("mul", self._matrix, block.size)
        return code.advance(start, code.binary("add", offset, block.skipped * block.dtype.size))

    def _place(self, block: MatrixMemory, index: Vector) -> Value:
        """Counting real numbers, of which a complex one is two."""
        return self._code.advance(self._address(block), index.value, memory_element(block.dtype.component))

    def _read(self, block: MatrixMemory, index: Vector) -> Vector:
        return index.holding(self._code.load(Type(memory_element(block.dtype.component)), self._place(block, index)))

    def _is_finite(self, matrix: MatrixMemory, status: MatrixMemory) -> Value:
        """Sets the status to a failure, until LAPACK overwrites it."""
        code = self._code
        code.store(constant(I32, -1), self._address(status))
        with code.loop(0, matrix.size // matrix.dtype.component.size, carry=[constant(I1, 1)]) as loop:
            is_finite = self._read(matrix, Vector(code, host(), loop.index)).abs() < math.inf
            loop.carried = [code.binary("and", loop.carried[0], is_finite.value)]
        return loop.carried[0]

    def _unpack_pairs(self, packed: MatrixMemory, imaginary: MatrixMemory, result: MatrixMemory) -> None:
        """LAPACK stores the eigenvectors of a conjugate pair as two real columns: the real and the imaginary part."""
        code, n = self._code, imaginary.count
        with code.loop(0, n) as columns, code.loop(0, n) as rows:
            j, i = (Vector(code, host(), loop.index) for loop in (columns, rows))
            side = self._read(imaginary, j)
            before, own, after = (self._read(packed, (j + k).at_least(0).at_most(n - 1) * n + i) for k in (-1, 0, 1))
            parts = own.unless(side < 0, before), own.like(0).unless(side > 0, after).unless(side < 0, -own)
            for k, part in enumerate(parts):
                code.store(part.value, self._place(result, (j * n + i) * 2 + k))

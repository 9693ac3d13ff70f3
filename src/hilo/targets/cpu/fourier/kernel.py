"""Fourier transforms of many signals, one in each vector lane, so that no butterfly needs a shuffle.

A task copies its signals into scratch memory as `[point, part, lane]`, makes Stockham's passes between that and a
second array, which leave the frequencies in order, and copies them out.
"""

import math
from collections.abc import Sequence

import numpy as np

from hilo.hlo import ops
from hilo.hlo.dims import Dim, Variable, ceil_div, concrete, hint, tuning_size, variable
from hilo.hlo.indexing import Index, element_offset
from hilo.hlo.shape import Shape
from hilo.kernel import terms
from hilo.kernel.nest import Nest
from hilo.kernel.partition import block_length
from hilo.passes.expand.dft import LONGEST_UNSPLIT, prime_factors, roots
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.llvm import I1, I8, I64, VOID, Type, Value, constant
from hilo.targets.cpu.elements.elementwise import memory_element
from hilo.targets.cpu.elements.vectors import Vector
from hilo.targets.cpu.fourier.butterflies import Point, butterfly
from hilo.targets.cpu.loops.emitter import emit_nest
from hilo.targets.cpu.machine import Machine

_LARGEST_PRIME = 13
_FEWEST_SIGNALS = 4
_CYCLES_A_PASS = 8
"""For each point of a task."""

_ROWS, _COLUMNS = 0, 3
_OPERAND, _RESULT, _SCRATCH = 0, 1, "signals"


def suits_kernel(op: ops.Dft, x: Shape) -> bool:
    has_signals = max(tuning_size(x.dims[d]) for d in (_ROWS, _COLUMNS)) >= _FEWEST_SIGNALS
    return has_signals and op.length <= LONGEST_UNSPLIT and max(prime_factors(op.length), default=1) <= _LARGEST_PRIME


def emit_dft(frame: Frame, op: ops.Dft, shapes: Sequence[Shape]) -> None:
    """`shapes` are the operand's and the result's."""
    _Transformer(frame, op, *shapes).emit()


def _radices(length: int, machine: Machine) -> list[int]:
    """Twos go together, as far as the registers allow."""
    primes, most = prime_factors(length), 3 if machine.registers >= 32 else 2
    twos = primes.count(2)
    passes = -(-twos // most)
    return [*(p for p in primes if p != 2), *(2 ** ((twos + k) // passes) for k in range(passes))]


class _Transformer:
    def __init__(self, frame: Frame, op: ops.Dft, operand: Shape, result: Shape) -> None:
        self._frame, self._code, self._op, self._operand, self._result = frame, frame.code, op, operand, result
        self._dtype, self._lanes = operand.dtype, frame.machine.lanes(operand.dtype.size)
        self._kind = Type(memory_element(self._dtype), self._lanes)
        rows, columns = (min(tuning_size(operand.dims[d]), self._lanes) for d in (_ROWS, _COLUMNS))
        self._across, self._other = (_COLUMNS, _ROWS) if columns >= rows else (_ROWS, _COLUMNS)
        self._groups = ceil_div(operand.dims[self._across], self._lanes)
        frame.kernel.tasks = self._groups * operand.dims[self._other]
        self._task = variable("task", frame.kernel.tasks)

    def emit(self) -> None:
        frame, op, radices = self._frame, self._op, _radices(self._op.length, self._frame.machine)
        frame.kernel.cycles = hint(frame.kernel.tasks) * op.length * (len(radices) + 2) * _CYCLES_A_PASS
        size = 2 * op.length * self._lanes * self._dtype.size
        source, target = frame.reserve(size), frame.reserve(size)
        if self._operand.dims[1:3] != (2, op.length) or self._groups * self._lanes != self._operand.dims[self._across]:
            self._code.call(VOID, "llvm.memset.p0.i64", source, constant(I8, 0), constant(I64, size), constant(I1, 0))
        self._copy(source, inwards=True)
        for number, radix in enumerate(radices):
            self._pass(source, target, radix, math.prod(radices[:number]))
            source, target = target, source
        self._copy(source, inwards=False)

    def _copy(self, scratch: Value, inwards: bool) -> None:
        frame, dtype, shape = self._frame, self._dtype, self._operand if inwards else self._result
        group, other = self._task % self._groups, self._task // self._groups
        lane = variable("lane", block_length(shape.dims[self._across], self._lanes, group))
        point, parts = variable("point", shape.dims[2]), concrete(shape.dims[1])
        part: Dim = variable("part", parts) if parts > 1 else 0
        signal = {self._across: group * self._lanes + lane, self._other: other}
        index: Index = signal[_ROWS], part, point, signal[_COLUMNS]
        inside, outside = (2 * point + part) * self._lanes + lane, element_offset(shape, index)
        if inwards:
            store = terms.store(_SCRATCH, inside, terms.load(_OPERAND, outside, dtype))
        else:
            value, scale = terms.load(_SCRATCH, inside, dtype), terms.constant(self._op.scale, dtype)
            scaled = value if self._op.scale == 1 else terms.apply(ops.Multiply(), value, scale)
            store = terms.store(_RESULT, outside, scaled)
        loops = (point, part, lane) if inwards or self._across == _COLUMNS else (lane, point, part)
        nest = Nest((store,), tuple(v for v in loops if isinstance(v, Variable))).coalesced()
        frame.pointers[_SCRATCH] = scratch
        emit_nest(
            frame, frame.scope.inside(self._task, frame.task), nest.unrolled(part) if part in nest.loops else nest
        )

    def _pass(self, source: Value, target: Value, radix: int, done: int) -> None:
        """Splits each of `done` interleaved transforms into `radix` shorter ones."""
        code, rest = self._code, self._op.length // done // radix
        with code.loop(0, rest) as positions:
            p = self._vector(positions.index)
            twiddles = [self._root(p * (j * done)) for j in range(1, radix)] if rest > 1 else []
            with code.loop(0, done) as transforms:
                q = self._vector(transforms.index)
                places = (self._places(source, p * done + q, k * rest * done) for k in range(radix))
                points = [Point(*(self._vector(code.load(self._kind, x)) for x in pair)) for pair in places]
                for j, y in enumerate(butterfly(points, self._op.sign)):
                    y = y.times(*twiddles[j - 1]) if j and twiddles else y
                    for x, place in zip((y.re, y.im), self._places(target, p * (radix * done) + q, j * done)):
                        code.store(x.value, place)

    def _places(self, array: Value, point: Vector, beyond: int) -> list[Value]:
        """Those of the real and the imaginary parts of `point + beyond`."""
        start = self._code.advance(array, (point * (2 * self._lanes)).value, self._kind.element)
        return [self._code.advance(start, (2 * beyond + part) * self._lanes, self._kind.element) for part in range(2)]

    def _root(self, exponent: Vector) -> list[Vector]:
        code, op, scalar = self._code, self._op, self._kind.times(1)
        table = roots(np.arange(op.length), op.length, op.sign).view(np.float64).astype(self._dtype.numpy)
        data = code.unit.data(table.tobytes())
        places = (code.advance(data, (exponent * 2 + part).value, scalar.element) for part in range(2))
        return [self._vector(code.splat(code.load(scalar, place), self._lanes)) for place in places]

    def _vector(self, value: Value) -> Vector:
        return Vector(self._code, self._frame.machine, value)

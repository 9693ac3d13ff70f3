"""LLVM values that take Python's operators, so that the code for an op reads like its formula."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from hilo.kernel.maths.number import DOUBLE, SINGLE, Format, Number
from hilo.targets.cpu.code.llvm import Function, Type, Value, constant
from hilo.targets.cpu.machine import Machine

_FLOATS = {SINGLE: "float", DOUBLE: "double"}


@dataclass(frozen=True, eq=False, slots=True)
class Vector(Number):
    """A value and the function that it is computed in. `signed` says how to read an integer."""

    code: Function
    machine: Machine
    value: Value
    signed: bool = True

    @property
    def type(self) -> Type:
        return self.value.type

    @property
    def known(self) -> float | None:
        return self.value.known

    @property
    def format(self) -> Format:
        return DOUBLE if self.type.bits == 64 else SINGLE

    def holding(self, value: Value) -> Self:
        return type(self)(self.code, self.machine, value, self.signed)

    def like(self, x: Self | float) -> Self:
        return self.holding(constant(self.type, x)) if isinstance(x, (int, float)) else x

    def unsigned(self) -> Self:
        return replace(self, signed=False)

    # Instructions

    def binary(self, opcode: str, y: Self | float) -> Self:
        return self.holding(self.code.binary(opcode, self.value, self.like(y).value))

    def compare(self, predicate: str, y: Self | float) -> Self:
        return self.holding(self.code.compare(predicate, self.value, self.like(y).value))

    def intrinsic(self, name: str, *others: Self | float) -> Self:
        return self.holding(self.code.intrinsic(name, self.value, *(self.like(x).value for x in others)))

    def cast(self, opcode: str, element: str) -> Self:
        return self.holding(self.code.cast(opcode, self.value, element))

    def _by_type(self, on_floats: str, on_signed: str, on_unsigned: str = "") -> str:
        return on_floats if self.type.is_float else on_signed if self.signed else on_unsigned or on_signed

    # Arithmetic

    def __add__(self, y: Self | float) -> Self:
        return self.binary(self._by_type("fadd", "add"), y)

    def __sub__(self, y: Self | float) -> Self:
        return self.binary(self._by_type("fsub", "sub"), y)

    def __mul__(self, y: Self | float) -> Self:
        return self.binary(self._by_type("fmul", "mul"), y)

    def __truediv__(self, y: Self | float) -> Self:
        return self.binary(self._by_type("fdiv", "sdiv", "udiv"), y)

    def __neg__(self) -> Self:
        if self.type.is_float:
            return self.holding(self.code.emit(self.type, f"fneg {self.value}"))
        return self.like(0) - self

    def abs(self) -> Self:
        if self.type.is_float:
            return self.intrinsic("fabs")
        return self.at_least(-self) if self.signed else self

    def fma(self, factor: Self | float, addend: Self | float) -> Self:
        return self.intrinsic("fma", factor, addend)

    def sqrt(self) -> Self:
        return self.intrinsic("sqrt")

    def floor(self) -> Self:
        return self.intrinsic("floor")

    def with_sign(self, source: Self) -> Self:
        return self.intrinsic("copysign", source)

    # Bits

    def __and__(self, y: Self | float) -> Self:
        return self.binary("and", y)

    def __or__(self, y: Self | float) -> Self:
        return self.binary("or", y)

    def __xor__(self, y: Self | float) -> Self:
        return self.binary("xor", y)

    def __invert__(self) -> Self:
        return self ^ -1

    def __lshift__(self, y: Self | int) -> Self:
        return self.binary("shl", y)

    def __rshift__(self, y: Self | int) -> Self:
        return self.binary("ashr" if self.signed else "lshr", y)

    # Comparisons

    def __lt__(self, y: Self | float) -> Self:
        return self.compare(self._by_type("olt", "slt", "ult"), y)

    def __le__(self, y: Self | float) -> Self:
        return self.compare(self._by_type("ole", "sle", "ule"), y)

    def __gt__(self, y: Self | float) -> Self:
        return self.like(y) < self

    def __ge__(self, y: Self | float) -> Self:
        return self.like(y) <= self

    def equals(self, y: Self | float) -> Self:
        return self.compare(self._by_type("oeq", "eq"), y)

    def differs(self, y: Self | float) -> Self:
        return self.compare(self._by_type("une", "ne"), y)

    def is_nan(self) -> Self:
        return self.compare("uno", self)

    def unless(self, condition: Self, other: Self | float) -> Self:
        return self.holding(self.code.select(condition.value, self.like(other).value, self.value))

    # Types

    def bits(self) -> Self:
        return replace(self.cast("bitcast", f"i{self.type.bits}"), signed=True)

    def from_bits(self) -> Self:
        return self.cast("bitcast", _FLOATS[self.format])

    def resize(self, bits: int) -> Self:
        return self.holding(self.code.resize(self.value, f"i{bits}", self.signed))

    def to(self, format: Format) -> Self:
        return self.cast(self._by_type("fpext" if format is DOUBLE else "fptrunc", "sitofp", "uitofp"), _FLOATS[format])

    def by_shortcut(self, limit: float, near_zero: Callable[[Self], Self], anywhere: Callable[[Self], Self]) -> Self:
        """Scalars tend to wait for one another, round a loop, and a predicted branch takes steps off that chain."""
        if self.type.lanes > 1:
            return anywhere(self)
        result = [near_zero(self).value]
        with self.code.when((~(self.abs() < limit)).value, result):
            result[0] = anywhere(self).value
        return self.holding(result[0])

    # The C library

    def unless_rarely(self, condition: Self, function: str, *arguments: Self) -> Self:
        result = [self.value]
        with self.code.when(condition.or_of_lanes().value, result):
            self.code.mark_rare()
            result[0] = self.unless(condition, arguments[0].library(function, *arguments[1:])).value
        return self.holding(result[0])

    def or_of_lanes(self) -> Self:
        if self.type.lanes == 1:
            return self
        return self.holding(self.code.call(self.type.times(1), f"llvm.vector.reduce.or.{self.type.suffix}", self.value))

    def library(self, name: str, *others: Self) -> Self:
        """The C library's function of that name, called in a loop over the lanes to keep the code short."""
        code, scalar = self.code, self.type.times(1)
        name += "f" if scalar.bits == 32 else ""
        if self.type == scalar:
            return self.holding(code.call(scalar, name, self.value, *(x.value for x in others)))
        slots = [code.stack(self.type.lanes * scalar.bits // 8) for _ in (self, *others)]
        for x, slot in zip((self, *others), slots):
            code.store(x.value, slot)
        with code.loop(0, self.type.lanes) as lane:
            places = [code.advance(slot, lane.index, scalar.element) for slot in slots]
            code.store(code.call(scalar, name, *(code.load(scalar, place) for place in places)), places[0])
        return self.holding(code.load(self.type, slots[0]))

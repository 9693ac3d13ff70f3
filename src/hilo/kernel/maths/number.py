"""The arithmetic that the approximations are written in. A target supplies it by emitting code."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol, Self


class Format(NamedTuple):
    """An IEEE format. `code` is its letter in `struct`."""

    bits: int
    fraction_bits: int
    code: str

    @property
    def bias(self) -> int:
        return (1 << self.bits - self.fraction_bits - 2) - 1

    @property
    def rounder(self) -> float:
        """Adding this rounds to a whole number, and leaves that number in the low bits of the sum."""
        return 1.5 * 2**self.fraction_bits

    @property
    def widest_scale(self) -> int:
        return self.bias + (self.bias + 1) // 2

    def nearest(self, x: Fraction) -> float:
        return struct.unpack(self.code, struct.pack(self.code, float(x)))[0]


SINGLE, DOUBLE = Format(32, 23, "f"), Format(64, 52, "d")


class Number(Protocol):
    """Lanes of floats, signed integers or truth values. Each operation rounds once; none is fused or reordered.

    A plain number stands for a constant of the other operand's type. The methods that have bodies are portable forms,
    for a target to override where it has an instruction.
    """

    @property
    def format(self) -> Format: ...
    def like(self, x: Self | float) -> Self: ...
    def __add__(self, y: Self | float, /) -> Self: ...
    def __sub__(self, y: Self | float, /) -> Self: ...
    def __mul__(self, y: Self | float, /) -> Self: ...
    def __truediv__(self, y: Self | float, /) -> Self: ...
    def __and__(self, y: Self | float, /) -> Self: ...
    def __or__(self, y: Self | float, /) -> Self: ...
    def __xor__(self, y: Self | float, /) -> Self: ...
    def __lshift__(self, y: int, /) -> Self: ...
    def __rshift__(self, y: int, /) -> Self: ...
    def __lt__(self, y: Self | float, /) -> Self: ...
    def __gt__(self, y: Self | float, /) -> Self: ...
    def __neg__(self) -> Self: ...
    def __invert__(self) -> Self: ...
    def abs(self) -> Self: ...
    def equals(self, y: Self | float) -> Self: ...
    def is_nan(self) -> Self: ...
    def fma(self, factor: Self | float, addend: Self | float) -> Self: ...
    def sqrt(self) -> Self: ...
    def floor(self) -> Self: ...
    def with_sign(self, source: Self) -> Self: ...
    def bits(self) -> Self: ...
    def from_bits(self) -> Self: ...

    def to(self, format: Format) -> Self:
        """The nearest float of that format to a float or an integer."""

    def unless(self, condition: Self, other: Self | float) -> Self:
        """This, but `other` where `condition` holds."""

    def unless_rarely(self, condition: Self, function: str, *arguments: Self) -> Self:
        """This, but the result of the C library's `function` where `condition` holds, however slowly."""

    def by_shortcut(self, limit: float, near_zero: Callable[[Self], Self], anywhere: Callable[[Self], Self]) -> Self:
        """`anywhere(self)`. Within ± `limit`, `near_zero` gives the same bits sooner, for a target that can branch."""
        return anywhere(self)

    @property
    def has_tables(self) -> bool:
        """Whether `look_up` works, and costs about as much as a multiplication for each column."""
        return False

    def look_up(self, rows: Sequence[Sequence[float]]) -> list[Self]:
        """The one of 16 rows that this integer's low four bits number."""
        raise TypeError("This target has no tables.")

    def at_least(self, low: Self | float) -> Self:
        """The greater; this if either is NaN."""
        return self.unless(self.like(low) > self, low)

    def at_most(self, high: Self | float) -> Self:
        """The lesser; this if either is NaN."""
        return self.unless(self.like(high) < self, high)

    def rsqrt(self) -> Self:
        return self.like(1) / self.sqrt()

    def scale(self, n: Self) -> Self:
        """This, a number near 1, times `2**n`, rounded once. `n` is whole, and within ± the `widest_scale`.

        A target that has tables also takes a fraction for `n`, and rounds it down.
        """
        form = self.format
        # `2**n` may be out of range, so a power that has n's sign is held back until last.
        last = self.like(2.0 ** (form.bias // 2 + 1))
        last = last.unless(n.bits() < 0, 2.0 ** -(form.bias // 2 + 1))
        first = ((n + (form.rounder + 2 * form.bias)).bits() << form.fraction_bits) - last.bits()
        return self * first.from_bits() * last

    def split(self) -> tuple[Self, Self]:
        """`m` in [0.75, 1.5) and a whole `e`, whose product `m * 2**e` is this.

        Where this has no finite logarithm, `e + m` is what the logarithm is.
        """
        form = self.format
        subnormal = self < 2.0 ** (1 - form.bias)
        bits = self.unless(subnormal, self * 2.0**form.bits).bits()
        exponent = bits - self.like(0.75).bits() >> form.fraction_bits
        mantissa = (bits - (exponent << form.fraction_bits)).from_bits()
        e = exponent.to(form)
        e = e.unless(subnormal, e - form.bits).unless(~(self < math.inf), self)
        return mantissa, e.unless(self.equals(0), -math.inf).unless(self < 0, math.nan)

"""Circular functions."""

import math

from hilo.kernel.maths import coefficients as fitted
from hilo.kernel.maths.number import DOUBLE, SINGLE, Format
from hilo.kernel.maths.steps import HALF_PI, N, divide_with_rest, flip_sign, polynomial

# Up to here, three floats hold enough of π. The C library takes what is larger.
_LARGEST_ANGLE = 2.0**20

_SMALL_ANGLE = 0.78
"""Below this, the nearest count of quarter turns is 0."""


def sin(x: N) -> N:
    return x.by_shortcut(_SMALL_ANGLE, lambda x: _sine(x, x.format).with_sign(x), _sin)


def cos(x: N) -> N:
    return x.by_shortcut(_SMALL_ANGLE, lambda x: _cosine(x, x.format), _cos)


def _sin(x: N) -> N:
    result = flip_sign(_sine_of_turns(*_quarter_turns(x.abs(), x.format)), x.bits())
    return result.unless_rarely(x.abs() > _LARGEST_ANGLE, "sin", x)


def _cos(x: N) -> N:
    turns, sine, cosine = _quarter_turns(x.abs(), x.format)
    return _sine_of_turns(turns + 1, sine, cosine).unless_rarely(x.abs() > _LARGEST_ANGLE, "cos", x)


def tan(x: N) -> N:
    """For f32 only. Worked in f64, since the quotient would add up the errors of both its parts."""
    turns, sine, cosine = _quarter_turns(x.abs().to(DOUBLE), SINGLE)
    odd = _is_odd(turns)
    result = flip_sign((sine.unless(odd, -cosine) / cosine.unless(odd, sine)).to(SINGLE), x.bits())
    return result.unless_rarely(x.abs() > _LARGEST_ANGLE, "tan", x)


def _quarter_turns(x: N, accuracy: Format) -> tuple[N, N, N]:
    """The nearest count of quarter turns, and the sine and cosine of the rest."""
    _, turns, r = divide_with_rest(x, HALF_PI, parts=3)
    return turns, _sine(r, accuracy), _cosine(r, accuracy)


def _sine(r: N, accuracy: Format) -> N:
    square = r * r
    return (r * square).fma(polynomial(square, fitted.SIN[accuracy.bits]), r)


def _cosine(r: N, accuracy: Format) -> N:
    return polynomial(r * r, (1, *fitted.COS[accuracy.bits]))


def _sine_of_turns(turns: N, sine: N, cosine: N) -> N:
    return flip_sign(sine.unless(_is_odd(turns), cosine), turns << turns.format.bits - 2)


def _is_odd(n: N) -> N:
    return (n << n.format.bits - 1) < 0


def atan2(y: N, x: N) -> N:
    """For f32 only; worked in f64."""
    run, rise = x.abs().to(DOUBLE), y.abs().to(DOUBLE)
    steep = rise > run
    ratio = rise.unless(steep, run) / run.unless(steep, rise)
    ratio = ratio.unless(rise.equals(run), x.like(1).unless(y.equals(0), 0).to(DOUBLE))
    angle = ratio * polynomial(ratio * ratio, (1, *fitted.WIDE_ATAN))
    angle = angle.unless(steep, -angle + math.pi / 2)
    return angle.unless(x.bits() < 0, -angle + math.pi).to(SINGLE).with_sign(y)

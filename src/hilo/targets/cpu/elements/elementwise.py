"""The code for each elementwise op, on scalars or on vectors of any power of two lanes. No operand can make it trap."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from hilo.errors import InternalError
from hilo.hlo import ops
from hilo.hlo.dtypes import DType
from hilo.hlo.op import Op
from hilo.kernel import maths
from hilo.kernel.terms import DotWords, MultiplyAdd
from hilo.targets.cpu.code.llvm import Function, Value, zeros
from hilo.targets.cpu.elements import conversions, integers
from hilo.targets.cpu.elements.avx512 import Avx512Vector
from hilo.targets.cpu.elements.conversions import from_memory, literal, memory_element, register_element, to_memory
from hilo.targets.cpu.elements.micro_kernels import micro_kernel_for
from hilo.targets.cpu.elements.vectors import Vector
from hilo.targets.cpu.machine import Machine

__all__ = ["apply", "from_memory", "literal", "memory_element", "register_element", "to_memory"]

_Rules = dict[type[Op], Callable[..., Vector]]


def apply(code: Function, machine: Machine, op: Op, operands: Sequence[Value], dtypes: Sequence[DType]) -> Value:
    """`op` on operands in register form, which all have the same number of lanes."""
    vector = Avx512Vector if machine.has("avx512bw") else Vector
    vectors = [vector(code, machine, x, dtype.is_signed) for x, dtype in zip(operands, dtypes)]
    return _apply(op, vectors, dtypes[-1]).value


def _apply(op: Op, operands: Sequence[Vector], dtype: DType) -> Vector:
    x, kind = operands[0], type(op)
    match op:
        case ops.Convert():
            return conversions.convert(x, dtype, op.dtype)
        case ops.BitcastConvert():
            return conversions.bitcast(x, dtype, op.dtype)
        case ops.ReducePrecision():
            return conversions.reduce_precision(x, dtype, op.exponent_bits, op.mantissa_bits)
        case DotWords((lhs, rhs, seven_bits)):
            total = op.result_type(dtype)
            kernel = micro_kernel_for(lhs, rhs, total, x.machine, seven_bits)
            assert kernel
            sums = zeros(x.value.type.of(memory_element(total)))
            return x.holding(kernel.step(x.code, x.value, operands[1].value, sums))
        case ops.Compare():
            return _RELATIONS[op.direction](*(map(_rank, operands) if op.total_order else operands))
    if dtype.is_float and kind in _ARITHMETIC:
        return conversions.round_to(_ARITHMETIC[kind](*operands), dtype, short_nans=True)
    if dtype.is_float and kind in _INEXACT:
        return conversions.round_to(_INEXACT[kind](*operands), dtype)
    rules = _ON_FLOATS if dtype.is_float else _ON_PREDS if dtype is DType.PRED else _ON_INTEGERS
    if kind not in rules:
        raise InternalError(f"The CPU target has no code for {op.name} on {dtype}.")
    return rules[kind](*operands)


def _rank(x: Vector) -> Vector:
    """What compares as `x` does in the total order."""
    if not x.type.is_float:
        return x
    bits = x.bits()
    return bits ^ (bits >> x.type.bits - 1).unsigned() >> 1


def _extreme(x: Vector, y: Vector, *, greater: bool) -> Vector:
    """IEEE's maximum or minimum: NaN if either is, and -0 ranks below +0."""
    if x.known is not None:
        x, y = y, x
    if x.type.is_float and not x.machine.is_x86:
        return x.intrinsic("maximum" if greater else "minimum", y)
    result = x.at_least(y) if greater else x.at_most(y)
    if not x.type.is_float or (y.known and not math.isnan(y.known)):
        return result
    # A tie gave `x`. But a maximum is negative only if `y` is, and a minimum is whenever `y` is.
    sign = -1 << x.type.bits - 1
    result = (result.bits() & (y.bits() | ~sign) if greater else result.bits() | y.bits() & sign).from_bits()
    # A reduction passes its running value first: testing the other keeps the test off the chain of dependences.
    return result.unless(y.is_nan(), y)


_maximum = partial(_extreme, greater=True)
_minimum = partial(_extreme, greater=False)


def _intrinsic(name: str) -> Callable[..., Vector]:
    return lambda x, *others: x.intrinsic(name, *others)


def _single_only(function: Callable[..., Vector], name: str) -> Callable[..., Vector]:
    """`function`, but for f64 the C library's of that name."""
    return lambda x, *others: function(x, *others) if x.type.bits == 32 else x.library(name, *others)


_RELATIONS: dict[ops.Direction, Callable[..., Vector]] = {
    ops.Direction.EQ: Vector.equals,
    ops.Direction.NE: Vector.differs,
    ops.Direction.LT: operator.lt,
    ops.Direction.LE: operator.le,
    ops.Direction.GT: operator.gt,
    ops.Direction.GE: operator.ge,
}
_ON_ALL: _Rules = {
    ops.Select: lambda predicate, on_true, on_false: on_false.unless(predicate, on_true),
    ops.Maximum: _maximum,
    ops.Minimum: _minimum,
    ops.Clamp: lambda low, x, high: _minimum(_maximum(x, low), high),
}
_ON_BITS: _Rules = {ops.Not: operator.inv, ops.And: operator.and_, ops.Or: operator.or_, ops.Xor: operator.xor}
_ON_PREDS: _Rules = {
    **_ON_ALL,
    **_ON_BITS,
    ops.Add: operator.or_,
    ops.Maximum: operator.or_,
    ops.Multiply: operator.and_,
    ops.Minimum: operator.and_,
    ops.Clamp: lambda low, x, high: (x | low) & high,
}
_ON_INTEGERS: _Rules = {
    **_ON_ALL,
    **_ON_BITS,
    ops.Abs: Vector.abs,
    ops.Negate: operator.neg,
    ops.Sign: lambda x: (x.at_least(-1) if x.signed else x).at_most(1),
    ops.Add: operator.add,
    ops.Subtract: operator.sub,
    ops.Multiply: operator.mul,
    ops.Divide: integers.divide,
    ops.Remainder: integers.remainder,
    ops.Power: integers.power,
    ops.ShiftLeft: integers.shift_left,
    ops.ShiftRightLogical: integers.shift_right_logical,
    ops.ShiftRightArithmetic: integers.shift_right_arithmetic,
    ops.CountLeadingZeros: integers.count_leading_zeros,
    ops.Popcnt: _intrinsic("ctpop"),
}
# The results of these need no rounding to a narrow type.
_ON_FLOATS: _Rules = {
    **_ON_ALL,
    ops.Abs: Vector.abs,
    ops.Negate: operator.neg,
    ops.Sign: lambda x: x.unless(x.compare("one", 0), x.like(1).with_sign(x)),
    ops.Real: lambda x: x,
    ops.Imag: lambda x: x.like(0),
    ops.IsFinite: lambda x: x.abs() < math.inf,
    ops.Floor: Vector.floor,
    ops.Ceil: _intrinsic("ceil"),
    ops.RoundNearestAfz: _intrinsic("round"),
    ops.RoundNearestEven: _intrinsic("roundeven"),
    ops.Remainder: _single_only(maths.fmod, "fmod"),
}
_ARITHMETIC: _Rules = {
    ops.Add: operator.add,
    ops.Subtract: operator.sub,
    ops.Multiply: operator.mul,
    ops.Divide: operator.truediv,
    ops.Fma: Vector.fma,
    MultiplyAdd: _intrinsic("fmuladd"),
}
_INEXACT: _Rules = {
    ops.Sqrt: Vector.sqrt,
    ops.Rsqrt: lambda x: x.rsqrt(),
    ops.Exp: maths.exp,
    ops.Expm1: maths.expm1,
    ops.Log: maths.log,
    ops.Log1p: maths.log1p,
    ops.Logistic: maths.logistic,
    ops.Tanh: maths.tanh,
    ops.Sin: maths.sin,
    ops.Cos: maths.cos,
    ops.Tan: _single_only(maths.tan, "tan"),
    ops.Erf: _single_only(maths.erf, "erf"),
    ops.Cbrt: _single_only(maths.cbrt, "cbrt"),
    ops.Power: _single_only(maths.power, "pow"),
    ops.Atan2: _single_only(maths.atan2, "atan2"),
}

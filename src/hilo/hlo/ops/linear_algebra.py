"""Fourier transforms and triangular matrices. Leading dimensions are a batch."""

from enum import Enum
from typing import ClassVar

from hilo.hlo.dimension_maps import DimensionMap, aligned, linked
from hilo.hlo.dims import concrete, exact_quotient, minimum
from hilo.hlo.dtypes import DType, Kind
from hilo.hlo.op import Op
from hilo.hlo.ops.reductions import RowTransform
from hilo.hlo.shape import Dims, Shape


class FftType(Enum):
    FFT = "FFT"
    IFFT = "IFFT"
    RFFT = "RFFT"
    IRFFT = "IRFFT"


class Fft(Op, name="fft"):
    """Transforms the last `len(fft_length)` dimensions. The inverses divide by the number of points.

    The spectrum of a real signal keeps only the first `n // 2 + 1` frequencies of its last dimension.
    """

    fft_type: FftType
    fft_length: Dims

    def infer(self, x: Shape) -> Shape:
        rank = len(self.fft_length)
        self.require(0 < rank <= x.rank, "cannot transform {} dimensions of {}", rank, x)
        is_real = self.fft_type is FftType.RFFT
        self.require(x.dtype.component.bits >= 32, "does not accept {}", x)
        self.require_kind(x, Kind.FLOAT if is_real else Kind.COMPLEX)
        *outer, last = signal = (*x.dims[:-rank], *self.fft_length)
        spectrum = (*outer, last // 2 + minimum(last, 1))
        self.require_match("its operand", x, Shape(x.dtype, spectrum if self.fft_type is FftType.IRFFT else signal))
        if is_real:
            return Shape(DType.sized(Kind.COMPLEX, 2 * x.dtype.bits), spectrum)
        return Shape(x.dtype.component if self.fft_type is FftType.IRFFT else x.dtype, signal)

    def dimension_map(self, *operands: Shape) -> DimensionMap:
        return [aligned(x.rank, range(x.rank - len(self.fft_length), x.rank)) for x in operands]


class Dft(Op, name="dft"):
    """hilo's own step of an `fft`: `scale * sum(x[k] * exp(sign * 2πi * j * k / length))` for each frequency `j`.

    Signals are real arrays, `[rows, parts, points, columns]`. The parts are the real and the imaginary one, or the real
    one alone. Points that the operand lacks are zero, and the result has only the first `frequencies` and `parts`.
    """

    length: int
    sign: int
    frequencies: int
    parts: int = 2
    scale: float = 1.0

    def infer(self, x: Shape) -> Shape:
        is_signal = x.dtype in (DType.F32, DType.F64) and x.rank == 4 and x.dims[1] in (1, 2)
        self.require(is_signal and isinstance(x.dims[2], int), "does not accept {}", x)
        fits = 0 < concrete(x.dims[2]) <= self.length < 2**31 and 0 < self.frequencies <= self.length
        self.require(fits, "needs from 1 to `length` points and frequencies")
        self.require(self.sign in (-1, 1) and self.parts in (1, 2), "needs a sign of 1 or -1, and 1 or 2 parts")
        return Shape(x.dtype, (x.dims[0], self.parts, self.frequencies, x.dims[3]))


class Hadamard(RowTransform, name="hadamard"):
    """hilo's own: each `block` of the last dimension times Sylvester's matrix of ±1."""

    block: int

    def infer(self, x: Shape) -> Shape:
        self.require(x.dtype is DType.F32 and x.rank > 0, "does not accept {}", x)
        self.require(self.block > 0 and self.block.bit_count() == 1, "needs a block that is a power of two")
        self.require(exact_quotient(x.dims[-1], self.block) is not None, "cannot cut {} into such blocks", x)
        return Shape(x.dtype, x.dims)


class DotNibbles(Op, name="dot-nibbles"):
    """hilo's own: rows of signed bytes times rows of weights, each `code * step + lowest` with a 4-bit code.

    Every 32 weights share a step and a lowest value, and have four words of codes. The low halves of a word's bytes
    come first, then the high ones.
    """

    GROUP: ClassVar[int] = 32

    def infer(self, x: Shape, codes: Shape, steps: Shape, lowest: Shape) -> Shape:
        self.require(x.rank == steps.rank == 2, "takes matrices, not {} and {}", x, steps)
        (rows, _), (columns, groups) = x.dims, steps.dims
        wanted = [(DType.S8, (rows, groups * self.GROUP)), (DType.S32, (*steps.dims, 4)), *[(DType.S8, steps.dims)] * 2]
        for given, (dtype, dims) in zip((x, codes, steps, lowest), wanted):
            self.require((given.dtype, given.dims) == (dtype, dims), "needs a {}, not a {}", Shape(dtype, dims), given)
        return Shape(DType.S32, (rows, columns))


class MatrixOp(Op):
    def require_square(self, a: Shape) -> None:
        self.require_kind(a, Kind.INEXACT)
        self.require(a.rank >= 2 and a.dims[-1] == a.dims[-2], "needs square matrices, not {}", a)

    def dimension_map(self, *operands: Shape) -> DimensionMap:
        return [linked(x.rank, range(x.rank - 2), range(x.rank - 2)) for x in operands]


class Cholesky(MatrixOp, name="cholesky"):
    """Reads one triangle and zeroes the other. A matrix that is not positive definite gives NaN in its triangle."""

    lower: bool = False

    def infer(self, a: Shape) -> Shape:
        self.require_square(a)
        return Shape(a.dtype, a.dims)


class Transposition(Enum):
    NO_TRANSPOSE = "NO_TRANSPOSE"
    TRANSPOSE = "TRANSPOSE"
    ADJOINT = "ADJOINT"


class TriangularSolve(MatrixOp, name="triangular-solve"):
    """The `x` with `op(a) @ x == b` if `left_side`, or else `x @ op(a) == b`. Reads only one triangle of `a`."""

    left_side: bool = False
    lower: bool = False
    unit_diagonal: bool = False
    transpose_a: Transposition = Transposition.NO_TRANSPOSE

    def infer(self, a: Shape, b: Shape) -> Shape:
        self.require_square(a)
        fits = (a.dtype, a.rank, a.dims[:-2]) == (b.dtype, b.rank, b.dims[:-2])
        self.require(fits and a.dims[-1] == b.dims[-2 if self.left_side else -1], "cannot solve {} for {}", a, b)
        return Shape(b.dtype, b.dims)

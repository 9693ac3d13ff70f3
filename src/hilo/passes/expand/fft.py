"""`fft` as one `dft` for each dimension that it transforms."""

from hilo.hlo import ops
from hilo.hlo.dims import concrete, product
from hilo.hlo.dtypes import DType, Kind
from hilo.hlo.formula import Formula, stack, where
from hilo.hlo.shape import Shape
from hilo.hlo.special.basic import imag, real
from hilo.passes.expand.driver import expands
from hilo.passes.expand.graphs import emit, iota_like, resized


@expands(ops.Fft)
def fft(op: ops.Fft, x: Formula) -> Formula:
    (*lengths, length), shape = map(concrete, op.fft_length), op.infer(x.node.shape)
    if 0 in x.dims:
        return x.wrap(x.b.full(shape.dims, 0, shape.dtype))
    sign = 1 if op.fft_type in (ops.FftType.IFFT, ops.FftType.IRFFT) else -1
    if op.fft_type is not ops.FftType.IRFFT:
        x = _along(x, -1, ops.Dft(length, sign, concrete(shape.dims[-1])))
    for axis, size in enumerate(lengths, start=-len(op.fft_length)):
        x = _along(x, axis, ops.Dft(size, sign, size))
    return _along(x, -1, ops.Dft(length, sign, length, parts=1)) if op.fft_type is ops.FftType.IRFFT else x


def _along(x: Formula, axis: int, op: ops.Dft) -> Formula:
    """The parts go in and out as complex arrays hold them, side by side, so that at most a view is left of this."""
    parts = stack([real(x), imag(x)] if x.dtype.is_complex else [x], -1)
    signal = parts.reshape([product(x.dims[:axis]), x.dims[axis], product(x.dims[axis:][1:]), parts.dims[-1]])
    if op.parts == 1:  # A frequency stands for its mirror image too, unless it is its own.
        twice = 2 * iota_like(signal, 1)
        signal = where((twice > 0) & (twice < op.length), 2 * signal, signal)
    [y] = emit(op.clone(scale=1 / op.length if op.sign > 0 else 1.0), signal.transpose([0, 3, 1, 2]))
    y, dims = y.transpose([0, 2, 3, 1]), tuple(resized(x, axis, op.frequencies))
    if op.parts == 1:
        return y.reshape(dims)
    return emit(ops.Bitcast(Shape(DType.sized(Kind.COMPLEX, 2 * y.dtype.bits), dims)), y.reshape([*dims, 2]))[0]

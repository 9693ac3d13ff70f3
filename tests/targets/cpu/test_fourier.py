"""The kernel for batches of Fourier transforms, against NumPy."""

import numpy as np
import pytest

from hilo.hlo import ops
from tests.support.cpu import each_machine, module_of, optimised  # noqa: F401
from tests.support.guarded import compile_guarded
from tests.support.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("each_machine")

NUMPY = {"FFT": np.fft.fftn, "IFFT": np.fft.ifftn, "RFFT": np.fft.rfftn, "IRFFT": np.fft.irfftn}


@pytest.mark.parametrize(
    ("kind", "dtype", "batch", "lengths"),
    [
        ("FFT", "c64", 19, [1]),
        ("FFT", "c64", 32, [128]),
        ("IFFT", "c128", 5, [2 * 7 * 13]),
        ("RFFT", "f32", 21, [400]),
        ("IRFFT", "c64", 16, [45]),
        ("FFT", "c64", 3, [12, 18]),
        ("RFFT", "f64", 9, [6, 4]),
        ("IRFFT", "c128", 1, [11, 20]),
        ("IFFT", "c64", 1, [6000]),
        ("FFT", "c64", 6, [131]),
    ],
)
def test_transforms_match_numpy(kind, dtype, batch, lengths):
    dims = [batch, *lengths[:-1], lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1]]
    text = f"x = {dtype}{dims} parameter(0)  ROOT y = fft(x), fft_type={kind}, fft_length={{{str(lengths)[1:-1]}}}"
    assert any(isinstance(node.op, ops.Dft) for node in optimised(text).instructions)
    x = normal(dtype, *dims)
    expected = NUMPY[kind](x.astype(np.promote_types(x.dtype, np.float64)), lengths, range(1, len(dims)))
    assert_close(compile_guarded(module_of(text))([x], {}), expected, 8 * np.finfo(x.dtype).eps)


def test_the_batch_may_be_symbolic_and_a_nan_stays_in_its_signal():
    transform = compile_guarded(
        module_of("x = f32[n,24] parameter(0)  ROOT y = fft(x), fft_type=RFFT, fft_length={24}")
    )
    for n in (0, 1, 16, 35):
        x = normal("f32", n, 24)
        x[1:2] = np.nan
        assert_close(transform([x], {"n": n}), np.fft.rfft(x), 1e-6)


def test_a_complex_batch_is_one_kernel_with_no_copies():
    module = optimised("x = c64[64,32] parameter(0)  ROOT y = fft(x), fft_type=IFFT, fft_length={32}")
    assert {node.op.name for node in module.instructions} == {"parameter", "bitcast", "dft"}

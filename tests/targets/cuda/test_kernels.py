import math
import random

import numpy as np
import pytest
import torch

import hilo
from hilo.hlo.dtypes import DType
from hilo.reference.interpreter import evaluate
from hilo.targets.cuda.machine import Gpu
from hilo.targets.cuda.rewrites.aligned_products import ALIGN_PRODUCTS
from hilo.targets.cuda.rewrites.rounded_products import RoundProducts
from hilo.targets.cuda.target import CudaTarget
from tests.support.cpu import module_of, random_arguments
from tests.support.cuda import assert_near, assert_runs_right, kernels_of, kinds_of, needs_device
from tests.support.cuda_programs import CASES, projections, scatter
from tests.support.passes import assert_same_values, sample_arguments, sample_sizes
from tests.support.programs import attention, linear, softmax
from tests.support.random_modules import LARGEST_N, random_module

pytestmark = needs_device


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_kind_of_kernel(case):
    assert kinds_of(case.text)[-len(case.kinds.split()) :] == case.kinds.split()
    assert_runs_right(case.text, *case.sizes, tolerance=case.tolerance)


@pytest.mark.parametrize(
    "seed", [*range(60), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(60, 1000))]
)
def test_random_modules(seed):
    module = random_module(random.Random(seed).randrange)
    executable = hilo.compile(module, "cuda")
    for sizes in [sample_sizes(module, n) for n in (1 + seed % LARGEST_N, 0)][: 1 + bool(module.symbols)]:
        arguments = sample_arguments(module, sizes, special=0.02 * (seed % 2))
        expected = evaluate(module.entry, arguments, sizes)
        assert_same_values(executable(*arguments), expected, rounding=4, signed_zeros=False)


@pytest.mark.parametrize(("dtype", "kind"), [("f32", "ordered"), ("s32", "scatter")])
def test_deterministic_algorithms_add_floats_in_order(device, dtype, kind):
    kinds, build = [], device.build
    device.build = lambda kernel, aligned: kinds.append(kernel.name.split("_")[0]) or build(kernel, aligned)
    torch.use_deterministic_algorithms(True)
    try:
        assert_runs_right(scatter(dtype, "add(a, b)"), tolerance=0)
    finally:
        torch.use_deterministic_algorithms(False)
    assert {"ordered", "scatter"}.intersection(kinds) == {kind}


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(150))
def test_random_modules_whose_sizes_keep_changing(seed):
    modules = (random_module(random.Random(f"{seed} {k}").randrange) for k in range(100))
    module = next(x for x in modules if x.symbols)
    executable = hilo.compile(module, "cuda")
    for n in 1, 2, 3, LARGEST_N, 2, 0:
        arguments = sample_arguments(module, sizes := sample_sizes(module, n))
        expected = evaluate(module.entry, arguments, sizes)
        assert_same_values(executable(*arguments), expected, rounding=4, signed_zeros=False)


@pytest.mark.parametrize("name", [name for name in CASES if "attention of" in name])
def test_attention_is_one_kernel_that_reads_its_keys_once(name):
    (kernel,) = kernels_of(CASES[name].text)
    assert kernel.text.count("tl.load(") == 4  # The queries, the keys, a bias and the values.


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


def test_tf32_rounds_its_factors(tf32):
    """Dropping their last bits would make each sum too small by about 7e-4 of it."""
    text = """x = f32[32,256] parameter(0)  y = f32[256,32] parameter(1)
        z = f32[32,32] dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}"""
    x, y = 1 + np.random.default_rng(0).random((2, 32, 256), np.float32)
    errors = hilo.compile(module_of(text), "cuda")(x, y.T) / (x.astype(float) @ y.T) - 1
    assert 1e-5 < np.abs(errors).max() < 1e-4


@pytest.mark.parametrize(
    "text",
    [
        "x = c64[40,256] parameter(0)  y = fft(x), fft_type=FFT, fft_length={256}",
        "x = f32[300,300] parameter(0)  y = cholesky(x), lower=true",
        "a = c64[300,300] parameter(0)  y = triangular-solve(a, a), left_side=true, lower=true",
    ],
    ids=["fft", "cholesky", "solve"],
)
def test_expansions_never_use_tf32(text):
    code = "".join(kernel.text for kernel in kernels_of(text, CudaTarget(Gpu(tf32_dots=True))))
    assert '"ieee"' in code and "tf32" not in code


@pytest.mark.parametrize(
    "text",
    [
        """a = f32[3,50,2] parameter(0)  b = f32[3,50,40] parameter(1)  c = f32[3,50,1] parameter(2)
        y = concatenate(a, b, c), dimensions={2}""",
        """a = f32[50,2] parameter(0)  b = f32[50,3000] parameter(1)  y = concatenate(b, a), dimensions={1}""",
        """a = f32[2] parameter(0)  b = f32[3000] parameter(1)  y = concatenate(b, a), dimensions={0}""",
        """x = f32[70,40] parameter(0)  stack = f32[120,50] parameter(1)  i = s32[] parameter(2)  j = add(i, i)
        w = dynamic-slice(stack, j, i), dynamic_slice_sizes={40,48}
        y = f32[70,48] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
        "x = s32[2,9000] parameter(0)  zero = s32[] constant(0)  y = running-fold(x, zero), to_apply=add_s32",
    ],
    ids=["edges", "an edge of long rows", "an edge of one row", "a moving window as a factor", "a long running sum"],
)
def test_parts_of_arrays(text):
    assert_runs_right(text)


def test_a_row_that_fits_in_registers_is_read_once():
    (kernel,) = kernels_of(softmax((4096, 1000), 1))
    assert kernel.text.count("tl.load") == kernel.text.count("libdevice.exp") == 1


def test_a_short_sum_that_scales_a_long_array_is_shared_out():
    text = """x = f32[100] parameter(0)  y = f32[50000] parameter(1)  zero = f32[] constant(0)
        sum = reduce(x, zero), dimensions={0}, to_apply=add_f32
        sums = f32[50000] broadcast(sum), dimensions={}  ROOT z = multiply(y, sums)"""
    assert kernels_of(text)[-1].programs > 10
    assert_runs_right(text)


@pytest.mark.parametrize(("root", "products"), [("tuple(z)", ["bf16"]), ("tuple(z, y)", ["f32"])])
def test_a_product_is_narrowed_unless_its_wide_value_is_needed(root, products):
    text = f"""x = bf16[20,20] parameter(0)
        y = f32[20,20] dot(x, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
        z = bf16[20,20] convert(y)  ROOT r = {root}"""
    nodes = RoundProducts()(module_of(text)).entry.instructions
    assert [str(node.shape.dtype) for node in nodes if node.op.name == "dot"] == products
    assert_runs_right(text, tolerance=1e-2)


def test_attention_passes_over_the_keys_once():
    (kernel,) = kernels_of(attention(8, 1024, 1024, 64))
    before, loop = kernel.text.split(" in range(")
    assert (before.count("tl.load"), loop.count("tl.dot")) == (1, 2)


@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan, -1e30])
def test_online_softmax_keeps_special_scores(value):
    module = module_of(attention(1, 16, 300, 16))
    *arguments, mask = random_arguments(module, {})
    mask[0], mask[1, :200], mask[2, 150:], mask[3, 7] = value, value, value, value
    assert_near(*(hilo.compile(module, target)(*arguments, mask) for target in ("cuda", "reference")), 1e-4)


@pytest.mark.parametrize("combine", ["maximum", "minimum"])
def test_atomic_extremes_keep_nan(combine):
    module = module_of(scatter("f32", f"{combine}(a, b)"))
    x, indices, updates = random_arguments(module, {})
    x[:, 0], x[:, 1], updates[::3, 2], updates[::3, 3] = np.nan, -np.nan, np.nan, -np.nan
    assert_near(*(hilo.compile(module, target)(x, indices, updates) for target in ("cuda", "reference")), 0)


@pytest.mark.parametrize(
    ("allowed", "attribute", "precision"),
    [(False, "", "ieee"), (True, "", "tf32"), (True, "operand_precision={highest,highest}, ", "ieee")],
)
def test_tf32_only_where_it_is_allowed(allowed, attribute, precision):
    text = linear(64, 64, 64).replace("lhs_contracting", f"{attribute}lhs_contracting")
    (kernel,) = kernels_of(text, CudaTarget(Gpu(tf32_dots=allowed, tf32_convolutions=not allowed)))
    assert f'input_precision="{precision}"' in kernel.text


def test_indices_widen_only_for_large_arrays():
    assert ["tl.int64" in kernels_of(softmax((rows, 1024), 1))[0].text for rows in (1 << 18, 1 << 21)] == [False, True]


@pytest.mark.parametrize("name", ["gather", "pool", "attention of any size", "transposed convolution"])
def test_wide_indices(name, monkeypatch):
    monkeypatch.setattr("hilo.targets.cuda.emitter.index_type_for", lambda nest, sizes: DType.S64)
    assert_runs_right(CASES[name].text, *CASES[name].sizes, tolerance=CASES[name].tolerance)


def test_gelus_erf_is_as_close_as_float32_allows():
    text = """x = f32[2005] parameter(0)  e = erf(x)  one = f32[] constant(1)
        ones = f32[2005] broadcast(one), dimensions={}  ROOT y = add(e, ones)"""
    x = np.float32([*np.linspace(-5, 5, 2001), -np.inf, np.inf, -1e30, np.nan])
    y = hilo.compile(module_of(text), "cuda")(x)
    assert "libdevice.erf" not in kernels_of(text)[0].text and y[-4:-1].tolist() == [0, 2, 0]
    np.testing.assert_allclose(y, [1 + math.erf(number) for number in x], 0, 3e-7)


def test_a_padded_softmax_sums_each_row_once():
    last = module_of(softmax((8, 300), 1)).entry.root.name
    padding = f"  nought = f32[] constant(0)  ROOT padded = pad({last}, nought), padding=0_0x0_20"
    text = softmax((8, 300), 1).replace("ROOT ", "") + padding
    (kernel,) = kernels_of(text)
    assert kernel.programs <= 8 and " in range(" not in kernel.text
    assert_runs_right(text)


@pytest.mark.parametrize(("left", "right"), [(1, 1), (1, 0), (0, 0)])
def test_a_large_dot_with_odd_rows_is_padded(monkeypatch, left, right):
    monkeypatch.setattr("hilo.targets.cuda.rewrites.aligned_products.LARGE_PRODUCT", 1)
    monkeypatch.setattr("hilo.targets.cuda.rewrites.aligned_products._LEAST_USES", 1)
    text = f"""x = bf16[67,67] parameter(0)  y = bf16[67,67] parameter(1)
        ROOT z = f32[67,67] dot(x, y), lhs_contracting_dims={{{left}}}, rhs_contracting_dims={{{right}}}"""
    (dot,) = (x for x in ALIGN_PRODUCTS(module_of(text)).entry.instructions if x.op.name == "dot")
    assert [x.shape.dims[-1] for x in (dot, *dot.operands)] == [128] * 3
    assert_runs_right(text)


def test_a_band_of_rows_shares_a_large_factor(monkeypatch):
    text, gpu = linear(256, 16, 140), Gpu(processors=1)
    (plain,) = kernels_of(text, CudaTarget(gpu))
    monkeypatch.setattr("hilo.targets.cuda.products.plans._CACHED_BYTES", 1)
    assert kernels_of(text, CudaTarget(gpu))[0].text != plain.text
    assert_runs_right(text)


def test_large_kernels_and_those_that_write_results_stay_apart():
    assert kinds_of(projections(1 << 15, 1 << 16)) == ["product", "product"]
    assert kinds_of("x = f32[9] parameter(0)  a = negate(x)  b = abs(x)  ROOT r = tuple(a, b)") == ["loop", "loop"]

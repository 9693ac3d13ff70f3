import math
from functools import partial

import numpy as np
import pytest

import hilo
from hilo.hlo import ops
from hilo.targets.cpu import kernels
from tests.support.cpu import (
    assert_matches_reference,
    convolution,
    each_machine,  # noqa: F401
    fused_instructions,
    kernels_of,
    module_of,
    random_arguments,
)
from tests.support.programs import attention, linear

pytestmark = pytest.mark.usefixtures("each_machine")


@pytest.mark.parametrize(
    "sizes", [(1, 100, 50), (3, 64, 33), (32, 96, 64), (37, 53, 101), (130, 2500, 70), (200, 5, 7)]
)
@pytest.mark.parametrize("layouts", [("1,0", "1,0"), ("1,0", "0,1"), ("0,1", "1,0"), ("0,1", "0,1")])
def test_dots(sizes, layouts):
    assert_matches_reference(linear(*sizes, *layouts))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("f64", 1e-13), ("bf16", 1e-2), ("f16", 1e-3), ("s32", 0), ("u64", 0)]
)
def test_dots_of_other_types(dtype, tolerance):
    assert_matches_reference(linear(37, 70, 45, dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize("layouts", [("1,0", "1,0"), ("0,1", "0,1")])
def test_dots_of_any_size(layouts):
    sizes = [(1, 1, 1), (17, 40, 100), (49, 2300, 65), (128, 16, 7), (0, 3, 4), (5, 0, 4)]
    assert_matches_reference(linear("m", "k", "n", *layouts), *(dict(zip("mkn", x)) for x in sizes))


@pytest.mark.parametrize(
    "sizes", [(2, 32, 32, 32), (1, 64, 64, 64), (2, 70, 197, 24), (1, 9, 130, 80), (1, 50, 60, 128)]
)
def test_attention_is_one_kernel(sizes):
    assert len(kernels_of(attention(*sizes))) == 1
    assert_matches_reference(attention(*sizes), tolerance=1e-4)


def test_attention_of_any_size():
    sizes = [(1, 1, 1), (2, 20, 20), (3, 100, 70), (1, 5, 200)]
    assert_matches_reference(attention("b", "q", "k", 32), *(dict(zip("bqk", x)) for x in sizes), tolerance=1e-4)


@pytest.mark.parametrize(
    ("x", "w", "y", "attributes"),
    [
        ("1,16,14,14", "24,16,3,3", "1,24,14,14", "window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01"),
        ("3,8,7,7", "20,8,1,1", "3,20,7,7", "window={size=1x1}, dim_labels=bf01_oi01->bf01"),
        ("2,3,45,40", "16,3,7,7", "2,16,23,20", "window={size=7x7 stride=2x2 pad=3_3x3_3}, dim_labels=bf01_oi01->bf01"),
        ("1,300,9,9", "12,300,3,3", "1,12,4,4", "window={size=3x3 stride=2x2}, dim_labels=bf01_oi01->bf01"),
        (
            "2,12,10,10",
            "12,1,3,3",
            "2,12,10,10",
            "window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01, feature_group_count=12",
        ),
        ("2,12,10,10", "16,6,3,3", "2,16,8,8", "window={size=3x3}, dim_labels=bf01_oi01->bf01, feature_group_count=2"),
        ("2,11,13,20", "3,3,20,40", "2,11,13,40", "window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f"),
        (
            "2,8,6,6",
            "8,10,3,3",
            "2,10,13,13",
            "window={size=3x3 pad=2_2x2_2 lhs_dilate=2x2 rhs_reversal=1x1}, dim_labels=bf01_io01->bf01",
        ),
        ("4,10,12,12", "4,14,10,10", "14,10,3,3", "window={size=10x10}, dim_labels=fb01_io01->fb01"),
        ("4,6,9", "8,6,2", "2,8,6", "window={size=2 rhs_dilate=3}, dim_labels=bf0_oi0->bf0, batch_group_count=2"),
    ],
)
def test_convolutions(x, w, y, attributes):
    assert_matches_reference(f"""
        x = f32[{x}] parameter(0)
        w = f32[{w}] parameter(1)
        y = f32[{y}] convolution(x, w), {attributes}
        ROOT z = abs(y)
    """)


def test_convolution_of_any_size():
    assert_matches_reference(
        """
        x = f32[n,8,h,w] parameter(0)
        k = f32[10,8,3,3] parameter(1)
        ROOT y = f32[n,10,h,floordiv(w+1,2)] convolution(x, k), window={size=3x3 stride=1x2 pad=1_1x1_1},
            dim_labels=bf01_oi01->bf01
        """,
        *({"n": n, "h": h, "w": w} for n, h, w in [(1, 1, 1), (3, 9, 14), (2, 30, 75)]),
    )


@pytest.mark.parametrize(
    ("taps", "y", "window"),
    [
        ("4,4", "14,18", "size=4x4 pad=2_2x2_2 lhs_dilate=2x2 rhs_reversal=1x1"),
        ("3,3", "14,23", "size=3x3 pad=1_2x0_0 lhs_dilate=2x3"),
        ("1,2", "14,7", "size=1x2 pad=0_1x-1_0 lhs_dilate=2x1"),
        ("2,5", "26,35", "size=2x5 pad=-2_4x7_-1 lhs_dilate=4x4 rhs_reversal=0x1"),
        ("16,16", "112,144", "size=16x16 pad=15_15x15_15 lhs_dilate=16x16 rhs_reversal=1x1"),
        ("7,3", "28,39", "size=7x3 pad=4_-1x-2_2 lhs_dilate=5x5"),
    ],
)
def test_transposed_convolutions(taps, y, window):
    assert_matches_reference(f"""
        x = f32[2,6,7,9] parameter(0)
        w = f32[6,10,{taps}] parameter(1)
        ROOT y = f32[2,10,{y}] convolution(x, w), window={{{window}}}, dim_labels=bf01_io01->bf01
    """)


def test_a_panel_made_of_many_short_stretches():
    assert_matches_reference("""
        x = f32[2,130,96]{0,1,2:T(4,4)} parameter(0)
        w = f32[1100,96] parameter(1)
        y = f32[1100,2,130] dot(w, x), lhs_contracting_dims={1}, rhs_contracting_dims={2}
        ROOT z = f32[1100,2,130]{0,1,2} abs(y)
    """)


@pytest.mark.parametrize("sizes", [(7, 768, 200), (19, 1100, 50), (9, 33, 37), (5, 4500, 70)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-5), ("f64", 1e-13), ("bf16", 1e-2)])
def test_few_rows_by_weights_that_run_along_the_sum(sizes, dtype, tolerance):
    assert_matches_reference(linear(*sizes, dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize("layouts", [("1,0", "1,0"), ("1,0", "0,1"), ("0,1", "0,1")])
def test_bf16_dots_of_any_size(layouts):
    sizes = [(1, 1, 1), (17, 41, 100), (150, 2301, 65), (5, 0, 4)]
    assert_matches_reference(
        linear("m", "k", "n", *layouts, "bf16"), *(dict(zip("mkn", x)) for x in sizes), tolerance=1e-2
    )


def masks(queries, keys):
    row, key = np.indices((queries, keys))
    return {"causal": key <= row, "padded": key < 70, "last": key == keys - 1, "none for some": key < row - 60}


@pytest.mark.parametrize("sizes", [(1, 200, 200, 32), ("b", "q", "k", 32)])
def test_masked_keys_are_skipped_unless_they_would_spoil_the_result(sizes):
    module = module_of(attention(*sizes))
    native, reference = hilo.compile(module, "cpu"), hilo.compile(module, "reference")
    for is_visible in masks(200, 200).values():
        for spoilt, value in [(None, 0), (1, np.nan), (1, np.inf), (2, np.nan), (2, np.inf)]:
            arguments = random_arguments(module, {"b": 1, "q": 200, "k": 200})
            arguments[3] = np.where(is_visible, arguments[3], np.float32(-np.inf))
            if spoilt:
                arguments[spoilt][0, 190, 1, 5] = value
            np.testing.assert_allclose(native(*arguments), reference(*arguments), 1e-3, 1e-4)


def test_masked_keys_are_really_left_out(monkeypatch):
    """With no key too large to skip, one whose score would overflow shows whether it was multiplied."""
    monkeypatch.setenv("HILO_CACHE_DIR", "off")
    monkeypatch.setattr("hilo.targets.cpu.products.attention._MODERATE", np.inf)
    module = module_of(attention(1, 200, 200, 32))
    arguments = random_arguments(module, {})
    arguments[3] = np.where(masks(200, 200)["padded"], arguments[3], np.float32(-np.inf))
    native, reference = hilo.compile(module, "cpu"), hilo.compile(module, "reference")
    expected = reference(*arguments)
    arguments[1][0, 190] = 3e38
    assert np.isnan(reference(*arguments)).any()
    np.testing.assert_allclose(native(*arguments), expected, 1e-3, 1e-4)


@pytest.mark.parametrize(
    ("labels", "x", "w"),
    [("bf01_oi01->bf01", "2,24,12,18", "24,1,{0},{0}"), ("b01f_01io->b01f", "2,12,18,24", "{0},{0},1,24")],
)
@pytest.mark.parametrize("size", [5, 7, 9])
def test_wide_depthwise_convolutions(labels, x, w, size):
    assert_matches_reference(f"""
        x = f32[{x}] parameter(0)
        w = f32[{w.format(size)}] parameter(1)
        ROOT y = f32[{x}] convolution(x, w), dim_labels={labels}, feature_group_count=24,
            window={{size={size}x{size} pad={size // 2}_{size // 2}x{size // 2}_{size // 2}}}
    """)


@pytest.mark.parametrize(("rows", "dtype", "tolerance"), [(1, "f32", 1e-5), (3, "f32", 1e-5), (2, "bf16", 1e-2)])
def test_a_vector_times_a_large_matrix_goes_by_bands(rows, dtype, tolerance):
    text = f"""
        x = {dtype}[{rows},800] parameter(0)
        w = {dtype}[800,700] parameter(1)
        ROOT y = {dtype}[{rows},700] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
    """
    assert len(kernels_of(text)) == 2
    assert_matches_reference(text, tolerance=tolerance)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("heads", "queries", "keys", "width"), [(2, 1, 77, 64), (6, 1, 300, 24), (8, 2, 9, 128)])
def test_attention_for_a_few_queries_is_one_kernel_that_shares_its_keys(heads, queries, keys, width, dtype):
    torch = pytest.importorskip("torch")
    dtype = getattr(torch, dtype)
    torch.manual_seed(0)
    inputs = [torch.randn(2, *dims, width).to(dtype) for dims in ((heads, queries), (2, keys), (2, keys))]
    attend = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    module = hilo.export(lambda *x: attend(*x), inputs)
    [kernel] = kernels_of(str(module))
    assert kernel.count("dot") == 2
    actual, expected = hilo.compile(module, "cpu")(*inputs), attend(*(x.double() for x in inputs))
    np.testing.assert_allclose(actual.astype(np.float64), expected, atol=4 * torch.finfo(dtype).eps + 1e-6)


@pytest.mark.parametrize(
    ("x", "w", "y", "window", "labels"),
    [
        ("n,5,h,w", "16,5,3,3", "n,16,h,w", "3x3 pad=1_1x1_1", "bf01_oi01->bf01"),
        ("2,90,9,11", "32,90,3,5", "2,32,9,11", "3x5 pad=2_2x2_2 rhs_dilate=2x1", "bf01_oi01->bf01"),
        ("2,24,19,21", "32,12,3,3", "2,32,19,21", "3x3 pad=1_1x1_1", "bf01_oi01->bf01, feature_group_count=2"),
        ("2,7,9,11", "7,16,3,3", "2,16,9,11", "3x3 pad=1_1x1_1 rhs_reversal=1x1", "bf01_io01->bf01"),
        ("9,7,20,21", "9,32,20,21", "32,7,3,3", "20x21 pad=1_1x1_1", "fb01_io01->fb01"),
    ],
)
def test_patches_are_read_where_they_lie(x, w, y, window, labels, monkeypatch):
    text = convolution(x, w, y, window, labels)
    chosen, emit = [], kernels.emit_product_kernel
    monkeypatch.setattr(kernels, "emit_product_kernel", lambda *args: chosen.append(args[-1]) or emit(*args))
    monkeypatch.setenv("HILO_CACHE_DIR", "off")
    sizes = [{"n": n, "h": h, "w": w} for n, h, w in [(1, 1, 1), (3, 9, 14), (2, 30, 75), (0, 4, 4)]]
    assert_matches_reference(text, *sizes * ("n" in x))
    assert [plan.by_tables for plan in chosen] == [True]


@pytest.mark.parametrize("layouts", [("1,0", "1,0"), ("0,1", "0,1")])
@pytest.mark.parametrize("rows", [1, 30, 500])
def test_products_of_moving_windows(rows, layouts):
    assert_matches_reference(f"""
        a = f32[{rows + 9},709]{{{layouts[0]}}} parameter(0)
        b = f32[720,64]{{{layouts[1]}}} parameter(1)
        starts = s32[3] parameter(2)
        third = slice(starts), slice={{[2:3]}}
        i = s32[] reshape(third)
        j = add(i, i)
        x = dynamic-slice(a, i, j), dynamic_slice_sizes={{{rows},700}}
        w = dynamic-slice(b, j, i), dynamic_slice_sizes={{700,64}}
        ROOT y = f32[{rows},64] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
    """)


@pytest.mark.parametrize("columns", [17, 49, 67, 196, 135])
@pytest.mark.parametrize(("rows", "depth"), [(203, 130), (100, 2500)])
def test_a_few_columns_beyond_the_last_vector(rows, depth, columns):
    assert_matches_reference(linear(rows, depth, columns, "1,0", "0,1"))
    assert_matches_reference(linear(rows, depth, columns, "1,0", "1,0"))


@pytest.mark.parametrize(
    ("x", "w", "y", "window", "labels", "taps"),
    [
        ("n,6,9,1", "6,2,3,20", "n,2,11,20", "3x20 pad=2_2x19_19 rhs_reversal=1x1", "bf01_io01->bf01", 3),
        ("2,3,2,32", "5,7,16,6", "6,8,2,6", "5x7 pad=4_5x7_3", "b01f_01io->f0b1, feature_group_count=2", 1),
        ("n,4,1,1", "5,4,3,3", "n,5,1,1", "3x3 pad=1_1x1_1", "bf01_oi01->bf01", 1),
        ("3,4,2,h", "5,4,7,2", "3,5,2,h", "7x2 pad=4_2x0_1 rhs_reversal=1x0", "bf01_oi01->bf01", 6),
        ("3,16,2", "5,16,9", "3,5,11", "9 pad=8_8 lhs_dilate=2", "bf0_oi0->bf0", 1),
        ("3,32,3", "5,32,4", "3,5,12", "4 pad=9_9 rhs_dilate=3", "bf0_oi0->bf0", 1),
        ("2,4,5,7", "5,4,3,5", "2,5,5,2", "3x5 stride=1x3 pad=6_6x9_4 rhs_dilate=6x4", "bf01_oi01->bf01", 2),
    ],
)
def test_windows_longer_than_their_inputs_skip_the_padding(x, w, y, window, labels, taps):
    text = convolution(x, w, y, window, labels)
    assert_matches_reference(text, {"n": 1, "h": 1}, {"n": 5, "h": 9})
    windows = [x.op.window for x in fused_instructions(text) if isinstance(x.op, ops.Convolution)]
    assert {math.prod(w.size for w in window) for window in windows} == {taps}

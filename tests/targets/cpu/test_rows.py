"""Kernels that take a row at a time: running folds, nearby gathers, edges, scatters in batches, and tall sums."""

import numpy as np
import pytest

from tests.support.cpu import assert_matches_reference, each_machine, kernels_of, module_of  # noqa: F401
from tests.support.guarded import compile_guarded

pytestmark = pytest.mark.usefixtures("each_machine")


def scan(rows, length, dtype="f32", by="add", is_reversed=False):
    before = f"({length})-1" if isinstance(length, str) else length - 1
    padding = f"0_{before}" if is_reversed else f"{before}_0"
    return f"""
        x = {dtype}[{rows},{length}] parameter(0)
        start = {dtype}[] constant({0 if by == "add" else -9})
        y = reduce-window(x, start), window={{size=1x{length} pad=0_0x{padding}}}, to_apply={by}_{dtype}
    """


@pytest.mark.parametrize("length", [33, 64, 1000, 9000])
@pytest.mark.parametrize(("dtype", "by", "is_reversed"), [("f32", "add", False), ("s32", "max", True)])
def test_running_folds(length, dtype, by, is_reversed):
    assert_matches_reference(scan(3, length, dtype, by, is_reversed))


def test_a_running_fold_and_its_neighbours_are_one_kernel_at_any_size():
    text = """x = f32[m,n] parameter(0)  zero = f32[] constant(0)  y = abs(x)
        z = running-fold(y, zero), to_apply=add_f32  w = sqrt(z)"""
    assert len(kernels_of(text)) == 1
    assert_matches_reference(text, *({"m": m, "n": n} for m, n in [(1, 1), (0, 5), (3, 0), (5, 17), (2, 20_000)]))


@pytest.mark.parametrize(
    "reader",
    [
        "z = f32[50,6] transpose(y), dimensions={1,0}",
        "flat = f32[300] reshape(y)  z = slice(flat), slice={[7:290]}",
        "z = slice(y), slice={[0:6],[49:50]}",
        "z = reduce(y, start), dimensions={0}, to_apply=max_f32",
    ],
)
def test_a_running_fold_is_not_repeated_for_readers_that_cut_across_rows(reader):
    assert_matches_reference(scan(6, 50) + reader)
    assert len(kernels_of(scan(6, 50) + reader)) == 2


@pytest.mark.parametrize("length", [5, 40, 200])
def test_gathers_along_a_row_stay_inside_it(length):
    run = compile_guarded(
        module_of(f"""x = f32[3,{length}] parameter(0)  i = s32[75] parameter(1)
            y = f32[3,75] gather(x, i), offset_dims={{0}}, collapsed_slice_dims={{1}}, start_index_map={{1}},
                index_vector_dim=1, slice_sizes={{3,1}}""")
    )
    x, evenly = np.arange(3 * length, dtype=np.float32).reshape(3, -1), np.linspace(-2, length + 2, 75)
    for i in evenly, evenly[::-1], np.random.default_rng(0).permutation(evenly), np.arange(75) % 2 * 32:
        np.testing.assert_array_equal(run([x, i.astype(np.int32)], {}), x[:, i.astype(np.int32).clip(0, length - 1)])


@pytest.mark.parametrize("layout", ["2,1,0", "2,0,1"])
def test_narrow_parts_are_written_with_their_rows(layout):
    text = f"""a = f32[3,n,2] parameter(0)  b = f32[3,n,40] parameter(1)  c = f32[3,n,1] parameter(2)
        d = f32[3,n,33] parameter(3)  y = f32[3,n,78]{{{layout}}} concatenate(a, b, c, d, a), dimensions={{2}}"""
    assert_matches_reference(text, {"n": 3}, {"n": 40}, {"n": 0})


def test_a_long_scatter_skips_what_lies_outside():
    text = """x = f32[11] parameter(0)  i = s32[1003] parameter(1)  u = f32[1003] parameter(2)
        y = scatter(x, i, u), update_window_dims={}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0},
            index_vector_dim=1, to_apply=add_f32"""
    assert_matches_reference(text)


def test_a_sum_down_tall_columns_goes_by_bands_of_rows():
    text = """x = f32[1031,600] parameter(0)  zero = f32[] constant(0)
        y = reduce(x, zero), dimensions={0}, to_apply=add_f32"""
    assert len(kernels_of(text)) == 2
    assert_matches_reference(text)


@pytest.mark.parametrize("dims", [(2, 16, 5000), (2, 5000, 16), (1, 40, 3001)])
def test_transposes_with_a_short_side(dims):
    assert_matches_reference(f"x = f32{list(dims)} parameter(0)  y = transpose(x), dimensions={{0,2,1}}")


def test_the_totals_of_a_long_scans_blocks_have_a_kernel_of_their_own():
    assert not [names for names in kernels_of(scan(1, 40000)) if {"reduce", "running-fold"} <= set(names)]

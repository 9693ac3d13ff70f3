import numpy as np
import pytest

import hilo
from hilo.targets.cpu import machine
from tests.support.cpu import (
    assert_matches_reference,
    each_machine,  # noqa: F401
    kernels_of,
    listing,
    module_of,
    random_arguments,
)
from tests.support.guarded import compile_guarded
from tests.support.programs import softmax

pytestmark = pytest.mark.usefixtures("each_machine")

SIZES = [{"n": n, "m": m} for n, m in [(1, 1), (3, 70), (130, 17), (0, 5), (64, 64), (500, 333)]]


@pytest.mark.parametrize("size", [1, 7, 16, 33, 1000, 100_003])
def test_elementwise_with_every_kind_of_tail(size):
    assert_matches_reference(f"""
        x = f32[{size}] parameter(0)
        y = f32[{size}] parameter(1)
        sum = add(x, y)
        ROOT z = multiply(sum, x)
    """)


@pytest.mark.parametrize("dtype", ["f32", "f64", "s8", "bf16", "pred"])
@pytest.mark.parametrize("dims", ["64,32", "37,21", "5,300", "11,2"])
def test_transposes(dtype, dims):
    assert_matches_reference(f"""
        x = {dtype}[3,{dims}] parameter(0)
        ROOT y = transpose(x), dimensions={{0,2,1}}
    """)


@pytest.mark.parametrize(
    "view",
    [
        "slice(x), slice={[1:20], [3:90:2]}",
        "slice(x), slice={[0:20:3], [0:96:3]}",
        "slice(x), slice={[0:20], [1:96:7]}",
        "reverse(x), dimensions={0,1}",
        "f32[96,20]{0,1} reshape(x)",
        "f32[20,96]{1,0:T(8,16)} copy(x)",
        "pad(x, value), padding=2_-1_1x-3_5_2",
        "concatenate(x, x, x), dimensions={1}",
    ],
)
@pytest.mark.parametrize("root", ["negate", "copy"])
def test_rearranging(view, root):
    assert_matches_reference(f"""
        x = f32[20,96] parameter(0)
        value = f32[] parameter(1)
        y = {view}
        ROOT z = {root}(y)
    """)


SHORT_SUMS = """
    x = {0}[n,{1}] parameter(0)
    w = {0}[{1}] parameter(1)
    start = {0}[] parameter(2)
    d = {0}[n] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
    most = {0}[n] reduce(x, start), dimensions={{1}}, to_apply=max_{0}
    ROOT y = {2}(d, most)
"""


@pytest.mark.parametrize(("dtype", "depth"), [("f32", 5), ("f32", 100), ("f32", "m"), ("s32", 10), ("bf16", 16)])
def test_short_sums_along_rows(dtype, depth):
    sizes = [{"n": n, "m": m} for n, m in [(1, 1), (16, 0), (37, 10), (1000, 70)]]
    assert_matches_reference(
        SHORT_SUMS.format(dtype, depth, "add"), *sizes, tolerance=1e-2 if dtype == "bf16" else 1e-5
    )


def test_what_follows_a_short_sum_is_in_vectors():
    code = listing(SHORT_SUMS.format("f32", 10, "divide"), machine.AVX2, "llvm")
    assert "fdiv <" in code and "fdiv float" not in code and "gather" not in code


@pytest.mark.parametrize(
    ("dims", "along"), [((5, 3), 1), ((64, 64), 1), ((37, 1001), 1), ((70, 45), 0), ((3, 20, 50), 1)]
)
def test_softmax(dims, along):
    assert_matches_reference(softmax(dims, along))


@pytest.mark.parametrize("along", [0, 1])
def test_one_compile_serves_every_size(along):
    assert_matches_reference(softmax(["n", "m"], along), *SIZES)


def test_symbolic_reshape_and_transpose():
    assert_matches_reference(
        """
        x = f32[n,4*m] parameter(0)
        split = f32[n,4,m] reshape(x)
        turned = transpose(split), dimensions={2,0,1}
        flat = f32[m,4*n] reshape(turned)
        ROOT y = negate(flat)
        """,
        *SIZES,
    )


@pytest.mark.parametrize("dimensions", ["0", "1", "2", "0,2", "0,1,2"])
@pytest.mark.parametrize("combiner", ["add_f32", "max_s32", "add_bf16"])
def test_reductions_count_their_initial_value_once(dimensions, combiner):
    dtype = combiner[4:]
    text = f"""
        x = {dtype}[19,150,70] parameter(0)
        start = {dtype}[] parameter(1)
        ROOT y = reduce(x, start), dimensions={{{dimensions}}}, to_apply={combiner}
    """
    assert_matches_reference(text, tolerance=1e-2 if dtype == "bf16" else 1e-5)


@pytest.mark.parametrize("dims", ["1500000", "500000,3"])
def test_long_sums_do_not_drift(dims):
    module = module_of(f"""
        x = f32[{dims}] parameter(0)
        zero = f32[] constant(0)
        ROOT y = reduce(x, zero), dimensions={{0}}, to_apply=add_f32
    """)
    x = np.full(module.entry.parameters[0].shape.dims, 0.3, np.float32)
    np.testing.assert_allclose(hilo.compile(module, "cpu")(x), x.sum(0, dtype=np.float64), rtol=1e-6)


@pytest.mark.parametrize(
    "window", ["size=1x3x3 stride=1x2x2 pad=0_0x1_1x1_1", "size=1x4x5 rhs_dilate=1x2x1 lhs_dilate=1x1x2"]
)
def test_pooling(window):
    assert_matches_reference(f"""
        x = f32[6,23,40] parameter(0)
        lowest = f32[] constant(-inf)
        ROOT y = reduce-window(x, lowest), window={{{window}}}, to_apply=max_f32
    """)


@pytest.mark.parametrize("columns", [1, 40])
def test_gather_clamps_and_scatter_skips(columns):
    assert_matches_reference(f"""
        table = f32[9,{columns}] parameter(0)
        ids = s32[50] parameter(1)
        rows = gather(table, ids), offset_dims={{1}}, collapsed_slice_dims={{0}}, start_index_map={{0}},
            index_vector_dim=1, slice_sizes={{1,{columns}}}
        ROOT sums = scatter(table, ids, rows), update_window_dims={{1}}, inserted_window_dims={{0}},
            scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=add_f32
    """)


def test_an_update_computed_from_its_own_destination():
    assert_matches_reference("""
        x = f32[30,50] parameter(0)
        i = s32[] parameter(1)
        one = s32[] constant(1)
        y = negate(x)
        part = dynamic-slice(y, one, one), dynamic_slice_sizes={25,40}
        update = exponential(part)
        ROOT z = dynamic-update-slice(y, update, i, i)
    """)


def test_a_scalar_result_is_stored_when_the_other_results_are_empty():
    text = """
        x = f32[n,30] parameter(0)
        lowest = f32[] constant(-inf)
        peak = reduce(x, lowest), dimensions={0,1}, to_apply=max_f32
        peaks = f32[n,30] broadcast(peak), dimensions={}
        shifted = subtract(x, peaks)
        ROOT both = tuple(peak, shifted)
    """
    assert_matches_reference(text, {"n": 0}, {"n": 500})


@pytest.mark.parametrize(("dims", "dimensions"), [("200003", "0"), ("3,70001", "1"), ("2,n,3000", "1,2")])
def test_long_reductions_are_split_among_the_cores(dims, dimensions):
    text = f"""
        x = f32[{dims}] parameter(0)
        start = f32[] parameter(1)
        ROOT y = reduce(x, start), dimensions={{{dimensions}}}, to_apply=add_f32
    """
    assert len(kernels_of(text)) == 2
    assert_matches_reference(text, {"n": 0}, {"n": 77})


def test_results_too_large_to_cache_are_written_at_any_alignment():
    size = 3 << 20
    executable = hilo.compile(module_of(f"x = f32[{size}] parameter(0)\nROOT y = negate(x)"), "cpu")
    x, memory = np.arange(size, dtype=np.float32), np.zeros(size + 16, np.float32)
    for start in (0, 1, 4, 8, 12):
        executable._run_at([x.ctypes.data], [memory[start:].ctypes.data])
        np.testing.assert_array_equal(memory[start : start + size], -x)


def test_overlapping_windows_are_written_one_after_another():
    assert_matches_reference("""
        second { a = f32[] parameter(0)  ROOT b = f32[] parameter(1) }
        ENTRY main {
            x = f32[12,300] parameter(0)
            at = s32[6,3,2] parameter(1)
            updates = f32[6,200,3] parameter(2)
            ROOT y = scatter(x, at, updates), update_window_dims={1}, inserted_window_dims={0},
                scatter_dims_to_operand_dims={1,0}, index_vector_dim=2, to_apply=second
        }
    """)


def test_a_strided_load_in_a_last_partial_vector_stays_inside_its_array():
    module = module_of("""
        x = f32[2,2]{1,0:T(2,3)} parameter(0)
        y = f32[2,44] parameter(1)
        one = f32[] constant(1)
        ones = f32[2,2] broadcast(one), dimensions={}
        rows = f32[8,2] concatenate(ones, x, x, x), dimensions={0}
        flat = f32[16] reshape(rows)
        longer = f32[88] pad(flat, one), padding=0_72
        folded = f32[2,44] reshape(longer)
        ROOT z = add(y, folded)
    """)
    arguments = random_arguments(module, {})
    np.testing.assert_array_equal(compile_guarded(module)(arguments, {}), hilo.compile(module, "reference")(*arguments))


SUMMED_BY_COLUMNS = """
    rows = f32[7,40] parameter(2)  zero = f32[] constant(0)  sums = reduce(rows, zero), dimensions={1}, to_apply=add
    wide = f32[9,7] broadcast(sums), dimensions={1}  steps = f32[9,7] iota(), iota_dimension=0
    updates = add(wide, steps)
"""


@pytest.mark.parametrize("layout", ["{0,1}", "{1,0}"])
@pytest.mark.parametrize(
    "updates", ["updates = f32[9,7]{0,1} parameter(2)", SUMMED_BY_COLUMNS], ids=["given", "summed"]
)
def test_the_last_update_wins_however_the_updates_lie(layout, updates):
    assert_matches_reference(f"""
        second {{ a = f32[] parameter(0)  ROOT b = f32[] parameter(1) }}
        add {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = add(a, b) }}
        ENTRY main {{
            x = f32[12] parameter(0)
            at = s32[9,7]{layout} parameter(1)
            {updates}
            ROOT y = scatter(x, at, updates), update_window_dims={{}}, inserted_window_dims={{0}},
                scatter_dims_to_operand_dims={{0}}, index_vector_dim=2, to_apply=second
        }}
    """)


@pytest.mark.parametrize("count", ["1003", "n"])
def test_colliding_updates_keep_their_order_in_batches(count):
    text = f"""
        HloModule m, size_hints={{n=1000}}
        halve_and_add {{ a = f32[] parameter(0)  b = f32[] parameter(1)  h = f32[] constant(0.5)
                         c = multiply(a, h)  ROOT d = add(c, b) }}
        ENTRY main {{
            x = f32[9] parameter(0)  at = s32[{count}] parameter(1)  logarithms = f32[{count}] parameter(2)
            updates = exponential(logarithms)
            ROOT y = scatter(x, at, updates), update_window_dims={{}}, inserted_window_dims={{0}},
                scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=halve_and_add
        }}
    """
    assert_matches_reference(text, *({"n": n} for n in (0, 5, 8, 301)))


@pytest.mark.parametrize("copies", [2, 3, 4])
def test_strided_stores_that_fill_each_others_gaps_need_no_masks(copies):
    def repeated(length):
        return f"""x = f32[5,{length}] parameter(0)  y = negate(x)
            z = f32[5,{length},{copies}] broadcast(y), dimensions={{0,1}}"""

    assert_matches_reference(repeated("n"), {"n": 3}, {"n": 77})
    assert "masked.store" not in listing(repeated(64), machine.AVX2, "llvm")


@pytest.mark.parametrize("dims", ["2000,1000", "100,1000"])
def test_a_whole_arrays_mean_is_not_computed_again_by_each_task(dims):
    text = f"""x = f32[{dims}] parameter(0)  zero = f32[] constant(0)
        total = reduce(x, zero), dimensions={{0,1}}, to_apply=add_f32
        spread = f32[{dims}] broadcast(total), dimensions={{}}  centred = subtract(x, spread)
        squares = multiply(centred, centred)  y = reduce(squares, zero), dimensions={{1}}, to_apply=add_f32"""
    assert "subtract" not in kernels_of(text)[0]


def test_a_strided_load_is_priced_for_every_row_that_repeats_it():
    text = """
        x = f32[500,64] parameter(0)  y = f32[500,64] parameter(1)  zero = f32[] constant(0)
        a = f32[500,500,64] broadcast(x), dimensions={0,2}  b = f32[500,500,64] broadcast(y), dimensions={1,2}
        c = maximum(a, b)  d = reduce(c, zero), dimensions={2}, to_apply=add_f32
    """
    assert "gather" not in listing(text, machine.AVX512, "llvm")

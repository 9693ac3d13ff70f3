"""Which instructions share a kernel. Each program is also run, against the interpreter."""

import pytest

from hilo.hlo import ops
from hilo.passes.fusion.overwrite import may_overwrite
from hilo.passes.fusion.planner import FusionPlanner
from hilo.targets.cpu.target import CpuTarget
from tests.support.cpu import assert_matches_reference, kernels_of, module_of, optimised
from tests.support.programs import linear, softmax

DOT = "dot({}, {}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
PLUMBING = {"parameter", "constant", "broadcast", "bitcast", "tuple"}
LAYER_NORM = """
    x = f32[1,200,96] parameter(0)
    zero = f32[] constant(0)
    sum = reduce(x, zero), dimensions={2}, to_apply=add_f32
    mean = sine(sum)
    means = f32[1,200,96] broadcast(mean), dimensions={0,1}
    centred = subtract(x, means)
    squares = multiply(centred, centred)
    spread = reduce(squares, zero), dimensions={2}, to_apply=add_f32
    scale = rsqrt(spread)
    scales = f32[1,200,96] broadcast(scale), dimensions={0,1}
    y = multiply(centred, scales)
"""


def work_in_kernels(text):
    assert_matches_reference(text, tolerance=1e-4)
    return [[name for name in kernel if name not in PLUMBING] for kernel in kernels_of(text)]


@pytest.mark.parametrize("along", [0, 1])
def test_softmax_is_one_kernel(along):
    assert len(work_in_kernels(softmax((300, 200), along))) == 1


@pytest.mark.parametrize("root", ["copy(y)", "tuple(y, mean, scale)"])
def test_layer_norm_is_one_kernel_even_when_its_statistics_are_kept(root):
    assert len(work_in_kernels(f"{LAYER_NORM}\nROOT out = {root}")) == 1


@pytest.mark.parametrize("rows", [1, 8])
def test_a_product_reads_a_moving_matrix_where_it_lies(rows):
    text = f"""
        x = f32[{rows},40] parameter(0)
        stack = f32[120,50] parameter(1)
        i = s32[] parameter(2)
        matrix = dynamic-slice(stack, i, i), dynamic_slice_sizes={{40,50}}
        y = f32[{rows},50] {DOT.format("x", "matrix")}
    """
    assert work_in_kernels(text) == [["dynamic-slice", "dot"]]


def test_elementwise_work_follows_a_dot():
    assert work_in_kernels(linear(40, 50, 60)) == [["dot", "add"]]


def test_a_dot_stores_its_result_and_an_activation_of_it():
    text = linear(40, 50, 60).replace("ROOT", "") + "a = tanh(z)\nROOT out = tuple(z, a)"
    assert work_in_kernels(text) == [["dot", "add", "tanh"]]


def test_a_dot_does_not_compute_its_factors():
    text = f"x = f32[50,50] parameter(0)\ne = exponential(x)\nROOT y = f32[50,50] {DOT.format('e', 'x')}"
    assert work_in_kernels(text) == [["exponential"], ["dot"]]


def test_a_dot_is_never_repeated():
    text = f"""
        x = f32[50,50] parameter(0)
        y = f32[50,50] {DOT.format("x", "x")}
        turned = transpose(y), dimensions={{1,0}}
        ROOT z = add(y, turned)
    """
    assert sum(kernel.count("dot") for kernel in work_in_kernels(text)) == 1


def test_costly_work_on_a_broadcast_operand_is_done_once():
    text = """
        x = f32[500,300] parameter(0)
        v = f32[300] parameter(1)
        e = exponential(v)
        es = f32[500,300] broadcast(e), dimensions={1}
        ROOT y = multiply(x, es)
    """
    assert work_in_kernels(text) == [["exponential"], ["multiply"]]


def test_cheap_work_is_repeated_rather_than_stored():
    text = """
        v = f32[600] parameter(0)
        rows = f32[600,600] broadcast(v), dimensions={0}
        columns = f32[600,600] broadcast(v), dimensions={1}
        outer = multiply(rows, columns)
        zero = f32[] constant(0)
        a = reduce(outer, zero), dimensions={0}, to_apply=add_f32
        b = reduce(outer, zero), dimensions={1}, to_apply=max_f32
        ROOT both = tuple(a, b)
    """
    assert work_in_kernels(text) == [["multiply", "reduce"]] * 2


def test_reductions_along_different_dimensions_stay_apart():
    text = """
        x = f32[200,200] parameter(0)
        zero = f32[] constant(0)
        a = reduce(x, zero), dimensions={0}, to_apply=add_f32
        b = reduce(x, zero), dimensions={1}, to_apply=add_f32
        as = f32[200,200] broadcast(a), dimensions={1}
        bs = f32[200,200] broadcast(b), dimensions={0}
        ROOT y = multiply(as, bs)
    """
    assert [kernel.count("reduce") for kernel in work_in_kernels(text)] == [1, 1]


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    steps = "\n".join(f"x{i + 1} = {('sine', 'cosine')[i % 2]}(x{i})" for i in range(1000))
    assert max(map(len, kernels_of(f"x0 = f32[8] parameter(0)\n{steps}"))) < 500


def test_each_refusal_has_a_reason():
    text = f"x = f32[50,50] parameter(0)\ne = exponential(x)\nROOT y = f32[50,50] {DOT.format('e', 'x')}"
    planner = FusionPlanner(module_of(text).entry, CpuTarget().cost_model)
    planner.run()
    assert {node.name: why for node, why in planner.refusals.items()} == {"e": "a product reads its factors many times"}


@pytest.mark.parametrize(
    ("use", "expected"),
    [("exponential(x)", True), ("reverse(x), dimensions={0}", False), ("transpose(x), dimensions={1,0}", False)],
)
def test_only_an_operand_read_in_step_may_be_overwritten(use, expected):
    root = optimised(f"x = f32[9,9] parameter(0)\ny = {use}\nROOT z = add(x, y)").entry.root
    assert isinstance(root.op, ops.Fusion)
    assert may_overwrite(root.op, 0, 0) == expected


def test_a_reduction_of_several_arrays_overwrites_nothing():
    nodes = optimised("""
        both { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] parameter(2)  d = f32[] parameter(3)
            x = add(a, c)  y = maximum(b, d)  ROOT z = tuple(x, y) }
        ENTRY main { x = f32[9,9] parameter(0)  zero = f32[] constant(0)
            ROOT y = reduce(x, x, zero, zero), dimensions={1}, to_apply=both }
    """).entry.instructions
    [fusion] = (node.op for node in nodes if isinstance(node.op, ops.Fusion))
    assert not may_overwrite(fusion, 0, 1)


def test_a_kept_value_that_only_a_short_reduction_reads():
    text = """
        x = f32[2,3,40] parameter(0)
        e = exponential(x)
        zero = f32[] constant(0)
        sum = reduce(e, zero), dimensions={1}, to_apply=add_f32
        sums = f32[2,3,40] broadcast(sum), dimensions={0,2}
        y = multiply(x, sums)
        ROOT both = tuple(e, y)
    """
    assert len(work_in_kernels(text)) == 1


def test_reshapes_that_cut_across_each_other_end_a_kernel():
    shuffles = (
        f"r{i} = f32[{rows},{720 // rows}] reshape(x{i})  t{i} = transpose(r{i}), dimensions={{1,0}}"
        f"  x{i + 1} = f32[720] reshape(t{i})"
        for i, rows in enumerate([2, 5, 9, 16, 3, 10] * 5)
    )
    assert len(work_in_kernels("\n".join(["x0 = f32[720] parameter(0)", *shuffles]))) > 1


def test_sums_of_rows_and_of_columns_do_not_nest():
    def sinkhorn(i):
        return f"""s{i} = reduce(x{i}, zero), dimensions={{{i % 2}}}, to_apply=add_f32
            b{i} = f32[8,8] broadcast(s{i}), dimensions={{{1 - i % 2}}}  x{i + 1} = divide(x{i}, b{i})"""

    start = "x = f32[8,8] parameter(0)  x0 = exponential(x)  zero = f32[] constant(0)"
    kernels = work_in_kernels("\n".join([start, *map(sinkhorn, range(8))]))
    assert [kernel.count("reduce") for kernel in kernels] == [1] * 8


@pytest.mark.parametrize(("dims", "along"), [((6, 300), 1), ((6, 20), 1), ((300, 300), 0), ((1, 300), 1)])
def test_only_long_rows_are_normalised_in_place(dims, along):
    assert may_overwrite(optimised(softmax(dims, along)).entry.root.op, 0, 0) == (dims == (6, 300))


def test_rows_normalised_in_place_are_right():
    rows = softmax((40, 300), 1).replace("ROOT", "").replace("parameter(0)", DOT.format("a", "w"))
    assert_matches_reference(f"""
        a = f32[40,9] parameter(0)
        w = f32[9,300] parameter(1)
        v = f32[300,300] parameter(2)
        {rows}
        ROOT z = f32[40,300] {DOT.format("y", "v")}
    """)

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hilo
from tests.support.torch_device import assert_same, compiled, counting

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    "view", [torch.t, lambda x: x[1:, 2::3], lambda x: x[0].expand(4, 8), lambda x: x.unfold(1, 3, 1)]
)
def test_strided_inputs(view):
    x = view(torch.randn(6, 8))
    actual = compiled(lambda x: x * 2)(x)
    assert_same(actual, x * 2)
    assert actual.stride() == (x * 2).stride()


def test_one_graph_serves_inputs_that_overlap_and_inputs_that_do_not():
    def function(a, b):
        a.add_(1)
        return a * b

    run = compiled(function)
    for start in (4, 2, 1, 4):
        x, expected = torch.arange(8.0), torch.arange(8.0)
        assert_same((run(x[:4], x[start:][:4]), x), (function(expected[:4], expected[start:][:4]), expected))


def test_a_written_input_changes_version():
    x = torch.ones(3)
    version = x._version
    assert compiled(lambda x: x.mul_(2))(x) is x and x._version > version


def test_outputs_alias_as_in_eager():
    def function(x):
        y = x + 1
        return x[1], y, y.t(), y, x * 1, x * 1

    x = torch.zeros(4, 3)[1:]
    row, y, transposed, again, first, second = compiled(function)(x)
    for tensor in (row, transposed[0], first):
        tensor.fill_(7)
    assert again is y and x[:, 0].tolist() == [0, 7, 0] and y[0].tolist() == [7, 1, 1] and not second.any()


def test_as_strided_sees_an_inputs_whole_storage():
    run, x = compiled(lambda x: x.as_strided((3,), (2,), 1) + 0), torch.arange(10.0)
    assert [run(x[i : i + 2]).tolist() for i in (0, 6)] == [[1, 3, 5]] * 2


def test_a_changed_weight_is_seen():
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    run = compiled(model)
    run(x)
    with counting() as counts:
        model.weight.data.mul_(2)
        assert_same(run(x), model(x))
        model.weight.data = torch.randn(3, 4)
        assert_same(run(x), model(x))
    assert not counts.compiles


def test_frozen_weights_are_constants_of_their_own_model():
    first, second = (nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)).eval() for _ in range(2))
    x = torch.randn(1, 2, 4, 4)
    torch.compiler.reset()
    with counting() as counts, torch.enable_grad():
        for model in (first, second, first):
            actual = torch.compile(model, backend="hilo", options={"freeze": True})(x)
            assert_same(actual, model(x))
    assert counts.executions == 3 and not actual.requires_grad


def test_a_frozen_model_may_still_write_its_buffers():
    model, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    expected = copy.deepcopy(model)
    run = compiled(model, options={"freeze": True})
    for _ in range(2):
        assert_same((run(x), model.state_dict()), (expected(x), expected.state_dict()))


@pytest.mark.parametrize("options", [{"fast": True}, {"freeze": "yes"}])
def test_bad_options_are_named(options):
    with pytest.raises(Exception, match=f"'{min(options)}'"):
        compiled(torch.exp, options=options)(torch.ones(1))


def test_an_index_out_of_range_raises_with_its_line():
    run, table = compiled(lambda ids, table: F.embedding(ids, table)), torch.randn(5, 2)
    with pytest.raises(IndexError, match=r"out of range.*test_backend.py"):
        run(torch.tensor([1, 5]), table)
    assert_same(run(torch.tensor([1, 4]), table), table[[1, 4]])


def test_autocast_outside_and_inside():
    def function(x, w):
        with torch.autocast("cpu"):
            return torch.einsum("ij,kj->ik", x, w).softmax(-1)

    x, w = torch.randn(3, 8), torch.randn(4, 8)
    assert_same(compiled(function)(x, w), function(x, w), tolerance=0.02)
    with torch.autocast("cpu"):
        assert_same(compiled(lambda x, w: F.linear(x, w))(x, w), F.linear(x, w), tolerance=0.02)


def test_inference_mode():
    with torch.inference_mode():
        x = torch.ones(3)
        assert compiled(lambda x: x.add_(1) * 2)(x).tolist() == [4] * 3 and x.tolist() == [2] * 3


def test_grad_mode_that_a_graph_leaves_behind():
    def function(x):
        torch.set_grad_enabled(True)
        return x + 1

    run = compiled(function)
    for _ in range(2):
        torch.set_grad_enabled(False)
        run(torch.ones(1))
        assert torch.is_grad_enabled()


def attend(x, table):
    batch, length, width = x.shape
    q = (x + table[:length]).view(batch, length, 2, width // 2).transpose(1, 2)
    y = F.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).reshape(batch, length, width)
    y[:, -1] += torch.arange(width) / length
    return torch.cat([y[:, 1:], y[:, ::2]], 1).mean(1), y[:, -1], length * 2


def test_one_compile_serves_every_size():
    run, table = compiled(attend, dynamic=True), torch.randn(40, 8)
    with counting() as counts:
        for batch, length in [(3, 5), (2, 17), (7, 6), (4, 33)]:
            x = torch.randn(batch, length, 8)
            assert_same(run(x, table), attend(x, table))
    assert (counts.compiles, counts.fallbacks) == (1, {})


def test_sizes_that_must_be_equal_though_dynamo_does_not_know():
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v), k.sum() + q.sum()

    run = compiled(function)
    with counting() as counts:
        for queries, keys in [(3, 4), (5, 5), (4, 6), (2, 7), (9, 9)]:
            args = [torch.randn(1, 2, n, 8) for n in (queries, keys, keys)]
            assert_same(run(*args), function(*args))
    assert counts.compiles <= 3


def test_a_size_that_only_picks_a_position():
    run, x = compiled(lambda x, i: x[i] + 1), torch.randn(9, 3)
    with counting() as counts:
        for i in range(2, 8):
            assert_same(run(x, i), x[i] + 1)
    assert counts.compiles <= 2


def test_sizes_are_specialised_where_an_operator_needs_it():
    def function(x):
        return F.adaptive_avg_pool1d(x, 3), torch.fft.rfft(x).abs(), x.unfold(1, 3, 2).sum(-1), torch.kron(x, x)

    run = compiled(function, dynamic=True)
    with counting() as counts:
        for x in (torch.randn(2, 7), torch.randn(3, 12)):
            assert_same(run(x), function(x))
    assert not counts.fallbacks


def test_a_float_that_changes_is_passed_at_run_time():
    run, x = compiled(lambda x, rate: x * (1 - rate)), torch.randn(5)
    with counting() as counts:
        for rate in (0.5, 0.25, 0.1, 0.01):
            assert_same(run(x, rate), x * (1 - rate))
    assert counts.compiles <= 2 and not counts.fallbacks


def test_a_compiled_optimizer():
    weights = [nn.Parameter(torch.arange(6.0)) for _ in range(2)]
    ours, eager = (torch.optim.AdamW([weight], 0.1) for weight in weights)
    steps = compiled(lambda: ours.step()), eager.step
    with counting() as counts:
        for _ in range(3):
            for weight, step in zip(weights, steps):
                weight.grad = weight.cos()
                step()
    assert_same(*weights)
    assert (counts.executions, counts.fallbacks) == (3, {})


def test_random_operators_follow_the_seed():
    run, x = compiled(lambda x: (F.dropout(x), F.dropout(x))), torch.ones(1000)
    torch.manual_seed(1)
    first, second = run(x), run(x)
    torch.manual_seed(1)
    assert_same(run(x), first)
    assert not torch.equal(*first) and not torch.equal(first[0], second[0]) and 0.8 < first[0].mean() < 1.2


@torch.library.custom_op("hilo_tests::accumulate", mutates_args=["total"], device_types="cpu")
def accumulate(total: torch.Tensor, x: torch.Tensor, scale: float) -> torch.Tensor:
    total.numpy()[...] += x.numpy() * scale
    return total.sum()


accumulate.register_fake(lambda total, x, scale: total.new_empty(()))


def with_unknown_operator(totals, x):
    return accumulate(totals[1], x + 1, 2.0) * 2, totals + 1


def test_an_operator_with_no_lowering_runs_in_eager_and_is_counted():
    args, expected_args = ((torch.zeros(2, 3), torch.arange(3.0)) for _ in range(2))
    with counting() as counts:
        assert_same(
            (compiled(with_unknown_operator)(*args), args), (with_unknown_operator(*expected_args), expected_args)
        )
    assert (counts.executions, counts.fallbacks) == (1, {"hilo_tests.accumulate.default": 1})
    assert hilo.metrics().fallback_log[-1].source.line == with_unknown_operator.__code__.co_firstlineno + 1


def test_strict_mode_refuses_to_fall_back(monkeypatch):
    monkeypatch.setenv("HILO_STRICT", "1")
    with pytest.raises(hilo.HiloError, match=r"test_backend.py:\d+: hilo cannot compile hilo_tests.accumulate"):
        compiled(with_unknown_operator)(torch.zeros(2, 3), torch.ones(3))


@pytest.mark.parametrize(
    ("function", "x", "parts"),
    [(lambda x: x + 1, torch.ones(2, device="meta"), 1), (lambda x: x.to(torch.complex32).real, torch.ones(2), 2)],
)
def test_a_graph_that_cannot_be_traced_runs_in_eager_and_is_counted(function, x, parts):
    with counting() as counts:
        assert compiled(function)(x).shape == (2,)
    assert list(counts.fallbacks.values()) == [1] * parts


def test_function_transforms():
    function, x = torch.vmap(torch.func.grad(lambda row: (row @ row).sin())), torch.randn(4, 3)
    with counting() as counts:
        assert_same(compiled(lambda x: function(x))(x), function(x))
    assert (counts.executions, counts.fallbacks) == (1, {})


def test_calls_from_several_threads():
    run, results = compiled(lambda x: x.sin() * 2), {}
    run(torch.zeros(100))

    def work(n):
        with torch.no_grad():
            results[n] = [run(torch.full((100,), float(n))) for _ in range(50)]

    threads = [threading.Thread(target=work, args=[n]) for n in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert_same(results, {n: [torch.full((100,), float(n)).sin() * 2] * 50 for n in range(4)})


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x + n * n % 1_000_003,
        lambda x, n: x.sort().values * (n * 1000) - x.clamp(max=n - 7),
        lambda x, n: torch.arange(n, n + 3) + torch.full((3,), -n),
    ],
)
def test_an_integer_that_changes_may_be_larger_than_any_size(function):
    run, x = compiled(function), torch.arange(3)
    for n in (2, 3, 10**6, 2**31 - 1, 2**31, 5 * 10**9, 10**13, 5):
        assert torch.equal(run(x, n), function(x, n))

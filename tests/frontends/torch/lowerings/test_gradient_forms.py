"""Lowerings that pick among several forms by their sizes. Each form gives eager's values and gradients."""

import sys
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import linalg

import hilo
from tests.support.torch_device import assert_same, compiled, counting, to_device


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_gradients(function, arguments):
    arguments = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
    y = function(*arguments)
    seed = torch.arange(y.numel(), device=y.device).sin().view(y.shape).to(y.dtype)
    return y, torch.autograd.grad(y, [x for x in arguments if x.requires_grad], seed)


def assert_agrees(function, *calls, on_device=False):
    """A second call with other sizes makes them symbolic."""
    run = function if on_device else compiled(lambda *arguments: function(*arguments))
    with counting() as counts:
        for arguments in calls:
            actual = with_gradients(run, to_device(arguments) if on_device else arguments)
            assert_same(actual, with_gradients(function, arguments))
    assert not counts.fallbacks


@pytest.mark.parametrize(
    "settings", [(2, 2, 0, 1), (3, 2, 1, 1), (3, 1, 1, 1), (2, 3, 1, 1), (2, 2, 0, 2), (3, 2, 0, 1, True), (5, 1, 2, 1)]
)
def test_max_pooling(settings):
    ties = [torch.randint(3, (2, 3, *sizes)).float() for sizes in [(12, 18), (18, 6), (7, 12)]]
    ties[0][0, 0, :5], ties[0][1, 1, 3, 2:5] = -torch.inf, torch.nan
    assert_agrees(lambda x: F.max_pool2d(x, *settings), *([x] for x in ties))


@pytest.mark.parametrize("pooled", [(7, 4), (20, 13), (1, 9)])
def test_adaptive_averages(pooled):
    assert_agrees(lambda x: F.adaptive_avg_pool2d(x, pooled), [torch.randn(2, 17, 10)], on_device=True)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("mode", "has_last", "is_weighted"), [("mean", False, False), ("sum", True, True)])
def test_long_bags_of_uneven_sizes(mode, has_last, is_weighted, on_device):
    def function(table, indices, offsets, *factors):
        weights = factors[0] if factors else None
        return F.embedding_bag(
            indices, table, offsets, mode=mode, per_sample_weights=weights, include_last_offset=has_last
        )

    def call(*offsets):
        table = torch.randn(30, 5).index_fill(0, torch.tensor(0), torch.inf)
        indices, factors = torch.randint(1, 30, (offsets[-1],)), [torch.randn(offsets[-1])] * is_weighted
        indices[9] = 0  # Its neighbours in other bags stay finite.
        return table, indices, torch.tensor(offsets if has_last else offsets[:-1]), *factors

    calls = call(0, 0, 9, 17, 18, 70), call(0, 14, 28, 42, 56, 70), call(0, 1, 2, 93, 93), call(0, 3, 6, 7, 10)
    assert_agrees(function, *calls, on_device=on_device)


@pytest.mark.parametrize("p", [1, 2, 3, torch.inf])
def test_distances_between_pairs(p):
    x = torch.randn(9, 4)
    x[5] = x[2]
    assert_agrees(lambda x: F.pdist(x, p), [x], [x[:2]], on_device=True)


@pytest.mark.parametrize("side", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: linalg.inv(a) @ b,
        lambda a, b: linalg.solve(a, b),
        lambda a, b: linalg.solve(a.mT, b[..., 0]),
        lambda a, b: linalg.det(a)[:, None, None] * b,
        lambda a, b: torch.stack(linalg.slogdet(a.mT)) * b.sum(),
    ],
)
def test_tiny_systems_need_no_lapack(function, side):
    a, b = (
        (torch.eye(side).roll(1, 0) * 3 + torch.rand(7, side, side)) * torch.randn(7, 1, 1).sign(),
        torch.randn(7, side, 2),
    )
    assert_agrees(function, [a, b], [a[:5], b[:5]], on_device=side == 3)


def test_singular_tiny_matrices():
    a = torch.tensor([[[1.0, 0], [0, 1]], [[1, 2], [2, 4]], [[0, 0], [0, 0]]])
    assert_same(*([f(linalg.det)(a), *f(linalg.slogdet)(a)] for f in (lambda f: compiled(lambda x: f(x)), lambda f: f)))
    with pytest.raises(linalg.LinAlgError, match=r"Batch element 1.* diagonal element 2 is zero"):
        compiled(lambda x: linalg.inv(x))(a)


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 2},
        {"scale_factor": (1.5, 0.7), "mode": "nearest-exact"},
        {"scale_factor": 1.3, "mode": "bilinear", "recompute_scale_factor": True},
        {"scale_factor": 3, "mode": "bilinear"},
        {"size": (7, 20), "mode": "bicubic", "align_corners": True},
        {"size": 4, "mode": "bilinear", "antialias": True},
        {"size": 4, "mode": "area"},
    ],
)
def test_resizing_images_of_any_size(options):
    images = ([torch.randn(2, 3, *sizes)] for sizes in [(6, 9), (8, 5), (11, 12)])
    assert_agrees(lambda x: F.interpolate(x, **options), *images)


@pytest.mark.parametrize("mode", ["nearest", "linear", "trilinear"])
def test_resizing_signals_and_volumes_of_any_size(mode):
    inputs = ([torch.randn(2, 3, *[size] * (3 if mode == "trilinear" else 1))] for size in (4, 7, 5))
    assert_agrees(lambda x: F.interpolate(x, scale_factor=2, mode=mode), *inputs)


@pytest.mark.parametrize(
    ("mode", "antialias", "scale", "sizes"),
    [
        ("nearest", False, 1.1, [(14,), (23,), (7,)]),
        ("nearest", False, 1.01, [(120, 110), (130, 140), (80, 80), (30, 20)]),
        ("nearest", False, 2.2, [(9, 8), (10, 12), (4, 70), (4, 3)]),
        ("bilinear", False, 1.2, [(12, 14), (13, 9), (6, 17), (8, 10), (4, 9)]),
        ("bilinear", False, 0.5, [(8, 8), (12, 12)]),
        ("bilinear", True, 1.1, [(7, 30)]),
    ],
)
@pytest.mark.parametrize("on_device", [False, True])
def test_a_scale_that_leaves_a_side_as_it_is(mode, antialias, scale, sizes, on_device):
    resize = partial(F.interpolate, scale_factor=scale, mode=mode, antialias=antialias)
    assert_agrees(resize, *([torch.randn(1, 2, *size)] for size in sizes), on_device=on_device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * max(1, int(x.shape[1] * 0.3)) * max(1, x.shape[1] / 10),
        lambda x: x[:, 1:].var(1, correction=2),
        lambda x: x[:, 2:].square().mean(1),
        lambda x: x.tril(x.shape[1] ** 10) + x.triu(-sys.maxsize),
    ],
)
def test_arithmetic_on_sizes_to_its_limits(function):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert_agrees(function, *([torch.randn(2, width)] for width in (8, 12, 3)))


def test_the_mean_loss_of_nothing():
    def loss(x):
        return F.mse_loss(x[:, 3:], x[:, 3:].sin())

    run = compiled(loss)
    for x in (torch.randn(2, width) for width in (8, 12, 3)):
        assert_same(with_gradients(run, [x]), with_gradients(loss, [x]))


def test_a_size_of_one_that_only_the_backward_pass_minds():
    run = compiled(lambda x: x[:, 2:].var(1, correction=0), dynamic=True)
    with counting() as counts:
        for x in (torch.randn(2, width) for width in (5, 3)):
            assert_same(with_gradients(run, [x]), with_gradients(lambda x: x[:, 2:].var(1, correction=0), [x]))
    assert not counts.fallbacks


def test_exported_attention_finds_that_keys_and_values_are_as_many():
    def inputs(queries, keys):
        return [torch.randn(1, 2, length, 8) for length in (queries, keys, keys)]

    attend, x = F.scaled_dot_product_attention, inputs(4, 9)
    lengths = [{2: torch.export.Dim.AUTO}] * 3
    run = hilo.compile(hilo.export(lambda q, k, v: attend(q, k, v), tuple(inputs(5, 7)), dynamic_shapes=lengths))
    assert_same(torch.from_numpy(run(*(y.numpy() for y in x))), attend(*x))


def test_the_gradient_of_doubling_an_image_of_any_size_scatters_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HILO_DUMP_DIR", str(tmp_path))
    run = compiled(lambda x: F.interpolate(x, scale_factor=2), dynamic=True)
    with counting() as counts:
        for side in (6, 9):
            with_gradients(run, [torch.randn(2, 3, side, side + 1)])
    programs = [path.read_text() for path in tmp_path.glob("*.input.hlo")]
    assert counts.compiles == len(programs) == 2 and not any(" scatter(" in text for text in programs)


def test_parts_of_a_padded_square_of_any_size_are_slices():
    side = torch.export.Dim("side", min=3)
    module = hilo.export(
        lambda x: F.pad(x, [2] * 4, "circular"), (torch.randn(2, 6, 6),), dynamic_shapes=({1: side, 2: side},)
    )
    assert " scatter(" not in str(module) and " gather(" not in str(module)
    for x in (torch.randn(2, n, n) for n in (4, 9)):
        assert torch.equal(torch.from_numpy(hilo.compile(module)(x.numpy())), F.pad(x, [2] * 4, "circular"))


def test_writes_in_steps_along_any_size_compile_once():
    def interleaved(x):
        y = torch.zeros_like(x)
        y[:, 0::2], y[1::3, 1::2] = x[:, 0::2].sin(), x[1::3, 1::2].cos()
        return y

    run = compiled(interleaved, dynamic=True)
    with counting() as counts:
        for x in (torch.randn(size) for size in [(7, 10), (8, 12), (13, 16)]):
            assert_same(with_gradients(run, [x]), with_gradients(interleaved, [x]))
    assert (counts.compiles, counts.fallbacks) == (2, {})


@pytest.mark.parametrize("rows", [5, 500])
def test_a_scatter_by_an_index_that_may_be_narrower(rows):
    inputs = ([torch.randn(20, width), torch.randint(rows, (20, width))] for width in (8, 6, 7))
    assert_agrees(lambda x, index: x.new_ones(rows, 8).scatter_add(0, index, x), *inputs)


def test_the_highest_of_rows_of_any_length():
    rows = ([torch.randn(3, length)] for length in [900, 1000, 5, 37, 4000])
    assert_agrees(lambda x: x.topk(5).values, *rows)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda x, i: x.new_zeros(9, 6).index_add(0, i, x), [torch.ones(5, 6), torch.arange(5)]),
        (lambda x: linalg.inv(x), [torch.eye(3).repeat(5, 1, 1)]),
    ],
)
def test_a_size_that_a_lowering_needs_is_fixed_rather_than_left_to_eager(function, arguments):
    with counting() as counts:
        assert_same(compiled(function, dynamic=True)(*arguments), function(*arguments))
    assert not counts.fallbacks


def test_a_size_that_only_the_backward_pass_needs_is_fixed_for_both():
    attend = F.scaled_dot_product_attention
    run = compiled(lambda x: attend(x, x, x), dynamic=True)
    with counting() as counts:
        for heads, length in (2, 520), (2, 530), (3, 520):
            x = [torch.randn(1, heads, length, 8)]
            assert_same(with_gradients(run, x), with_gradients(lambda x: attend(x, x, x), x), 1e-3)
    assert (counts.compiles, counts.fallbacks) == (4, {})

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import hilo
from tests.support.torch_device import assert_same, compiled, counting


def scaled_by_an_item(x, total):
    y = x.sin()
    total.add_(y.detach().sum())
    return y * y.max().item() + total


def masked(x, total):
    y = x.tanh()
    with torch.no_grad():
        picked = y[y > 0]
        total.add_(picked.sum())
    return y * picked.numel() + total


def padded_by_a_tensor(x, total):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return F.pad(x.exp(), (0, count)).cumsum(0) * 2


def among_other_subgraphs(x, total):
    y = checkpoint(torch.sin, x, use_reentrant=False) * x.max().item()
    return torch.cond(y.sum() > 0, lambda y: y.cos(), lambda y: y * y, (y,))


def branches_on_what_a_mask_picks(x, total):
    picked = x[x > 0]
    return torch.cond(x.sum() > 0, lambda: (picked * 2).sum(), lambda: picked.sin().sum()) + total


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (branches_on_what_a_mask_picks, {"getitem"}),
        (scaled_by_an_item, {"Tensor.item"}),
        (masked, {"getitem"}),
        pytest.param(padded_by_a_tensor, {"Tensor.item"}, marks=pytest.mark.sweep),
        pytest.param(among_other_subgraphs, {"Tensor.item", "tag_activation_checkpoint"}, marks=pytest.mark.sweep),
    ],
)
def test_an_operator_that_reads_values_costs_only_itself(function, left):
    def outcome(run, size):
        x, total = torch.linspace(-1, size, size, requires_grad=True), torch.ones(())
        y = run(x, total)
        return y, total, torch.autograd.grad(y.sum(), x)

    run = compiled(function, fullgraph=True)
    for size in (4, 5, 7, 9, 12):
        expected = outcome(function, size)
        with counting() as counts:
            assert_same(outcome(run, size), expected)
        assert counts.fallbacks == dict.fromkeys(left, 1) and counts.executions >= 3
    assert not counts.compiles
    assert hilo.metrics().fallback_log[-1].source.file == hilo.metrics().compile_log[-1].source.file == __file__


@torch.no_grad()
def test_frozen_weights_on_both_sides_stay_in_step():
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(2, 4)

    def function(x):
        return second(x * first(x).sum().item())

    run = compiled(function, fullgraph=True, options={"freeze": True})
    for layer in (first, second):
        layer.weight.mul_(2)
        assert_same(run(x), function(x))


def test_an_assert_on_a_tensor_is_part_of_the_program():
    def function(x):
        torch._assert_async(x.sum() > 0, "too small")
        return x * 2

    run = compiled(function, fullgraph=True)
    with counting() as counts:
        assert_same(run(torch.ones(2)), torch.full((2,), 2.0))
    assert (counts.executions, counts.fallbacks) == (1, {})
    with pytest.raises(RuntimeError, match="too small"):
        run(-torch.ones(2))


def test_strict_mode_refuses_to_split(monkeypatch):
    monkeypatch.setenv("HILO_STRICT", "1")
    with pytest.raises(hilo.HiloError, match=r"Tensor\.item"):
        compiled(scaled_by_an_item, fullgraph=True)(torch.ones(2), torch.ones(()))


def test_a_setting_is_changed_and_restored_around_a_split_at_every_call():
    def function(x, mask):
        with sdpa_kernel(SDPBackend.MATH):
            y = F.scaled_dot_product_attention(x, x, x).sum((0, 1, 2))[mask].sum()
        return y * 2

    run = compiled(function, fullgraph=True, dynamic=True)
    for length, picked in (3, 2), (5, 3), (4, 2), (6, 1), (7, 0):
        arguments = torch.randn(2, 2, length, 4), torch.arange(4) < picked
        assert_same(run(*arguments), function(*arguments))
        assert torch.backends.cuda.flash_sdp_enabled()

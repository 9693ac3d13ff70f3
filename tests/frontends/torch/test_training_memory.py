"""The memory that training plans for, and that it gives eager's gradients all the same."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hilo
from benchmarks.training import Blocks
from hilo.buffers.assign import assign_buffers
from hilo.frontends.torch.device.cuts import CuttingRecorder
from hilo.frontends.torch.recording import programs
from hilo.hlo.dims import hint
from hilo.passes.pipeline import pipeline
from hilo.targets.cpu.target import CpuTarget
from tests.support.torch_device import assert_same, compiled, counting

ROUTES = pytest.mark.parametrize("route", ["compile", "device"])


@pytest.fixture
def most_bytes(monkeypatch):
    """Gives the most that any program made so far needs for its temporaries and results."""
    modules, make = [], programs.DirectExecutable
    monkeypatch.setattr(
        programs, "DirectExecutable", lambda module, *rest: modules.append(module) or make(module, *rest)
    )
    torch.manual_seed(0)

    def measure():
        plans = [assign_buffers(pipeline(CpuTarget())(module)) for module in modules]
        return max(hint(x.temporary_bytes + sum(result.byte_size for result in x.results)) for x in plans)

    return measure


def gradients(model, batches, route="eager"):
    model, device = copy.deepcopy(model), hilo.device() if route == "device" else "cpu"
    run = compiled(model, fullgraph=True) if route == "compile" else model.to(device)
    for x in batches:
        run(x.to(device, copy=True).requires_grad_()).square().mean().backward()
    return [p.grad.cpu() for p in model.parameters()]


class Checkpointed(Blocks):
    reentrant = False

    def forward(self, x):
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=self.reentrant)
        return x


@ROUTES
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_are_held_one_at_a_time(route, reentrant, most_bytes):
    model, batches, activation = Checkpointed(5, 4, 128 + reentrant), [torch.randn(512, 4)], 512 * 128 * 4
    model.reentrant = reentrant
    assert_same(gradients(model, batches, route), gradients(model, batches))
    assert most_bytes() < 5 * activation  # Each block saves two or three.


def test_a_compiled_checkpoint_repeats_its_dropout():
    x = torch.ones(200, requires_grad=True)
    y = compiled(lambda x: checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False))(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@ROUTES
def test_nested_checkpoints_with_shared_weights_and_buffers(route):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

        def inner(self, x):
            return self.shared(x).tanh_()

        def outer(self, x):
            y = checkpoint(self.inner, x.sin(), use_reentrant=False)
            return self.norm(y) * y, y.exp()

        def forward(self, x):
            first, second = checkpoint(self.outer, x, use_reentrant=False)
            return checkpoint(self.inner, first, use_reentrant=False) * second

    model, batches = Model(), [torch.randn(6, 4)]
    assert_same(gradients(model, batches, route), gradients(model, batches))


def test_micro_batches_share_programs_once_they_are_large(monkeypatch, most_bytes):
    monkeypatch.setattr(CuttingRecorder, "small_tape_bytes", 1 << 16)
    model, batches = Blocks(1, 4, 64), list(torch.randn(6, 256, 4))
    with counting() as counts:
        assert_same(gradients(model, batches, "device"), gradients(model, batches))
    assert counts.executions == len(batches) and counts.compiles <= 2
    assert most_bytes() < 5 * 256 * 64 * 4


def attended(attend, *operands):
    leaves = [x.requires_grad_() for x in operands[:3]]
    y = attend(*operands)
    return y.detach(), torch.autograd.grad(y.sin().sum(), leaves)


def check_attention(route, options, cases, tolerance=1e-4):
    def attend(q, k, v, mask=None):
        return F.scaled_dot_product_attention(q, k, v, mask, **options)

    run, device = (compiled(attend), "cpu") if route == "compile" else (attend, hilo.device())
    for operands in cases:
        with counting() as counts:
            actual = attended(run, *(x.to(device, copy=True) for x in operands))
            assert_same(actual, attended(attend, *operands), tolerance)
        assert not counts.fallbacks
    return counts


@ROUTES
def test_attention_keeps_no_scores_once_sequences_grow_long(route, most_bytes):
    cases = [[torch.randn(1, heads, n, 8) for heads in (4, 2, 2)] for n in (20, 30, 1100, 1000, 777)]
    assert check_attention(route, {"is_causal": True, "enable_gqa": True}, cases).compiles == 0
    assert most_bytes() < 4 * 1000 * 1000 * 4 / 3


def test_attention_keeps_no_scores_though_only_gradients_are_wanted(most_bytes):
    def of_keys(q, k, v):
        return torch.autograd.grad(F.scaled_dot_product_attention(q, k.requires_grad_(), v).sum(), k)[0]

    operands = torch.randn(3, 1, 2, 900, 8)
    assert_same(of_keys(*operands.to(hilo.device())), of_keys(*operands), 1e-4)
    assert most_bytes() < 2 * 900 * 900 * 4 / 2


@ROUTES
@pytest.mark.parametrize(
    "mask",
    [
        (2, 1, 300, 900),
        *(pytest.param(x, marks=pytest.mark.sweep) for x in [(300, 900), (1, 3, 1, 900), (1, 3, 300, 900)]),
    ],
)
def test_long_attention_with_a_mask(route, mask, most_bytes):
    mask = torch.rand(mask) > 0.3 if mask[0] > 1 else torch.randn(mask)
    mask[..., :400] = mask.view(-1, 900)[-1] = False if mask.dtype is torch.bool else -torch.inf
    check_attention(route, {"scale": 0.3}, [[*(torch.randn(2, 3, n, 8) for n in (300, 900, 900)), mask]])
    assert most_bytes() < 2 * 3 * 300 * 900 * 4


@pytest.mark.sweep
@ROUTES
@pytest.mark.parametrize("lengths", [(512, 512), (700, 400), (130, 2100), (2100, 130)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float64, 1e-9)])
def test_long_causal_attention(route, lengths, dtype, tolerance):
    operands = [torch.randn(2, lengths[i], 5, 16, dtype=dtype).transpose(1, 2) for i in (0, 1, 1)]
    check_attention(route, {"is_causal": True}, [operands], tolerance)


def test_an_activation_between_two_products_is_not_kept():
    model, x, saved = Blocks(3, 8, 256), torch.randn(64, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        y = compiled(model)(x)
    assert saved.count(64 * 256) == 3  # Eager keeps each GELU's result too.
    assert_same(*(torch.autograd.grad(z.square().sum(), list(model.parameters())) for z in (y, model(x))), 1e-4)

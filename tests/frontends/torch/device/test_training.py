import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hilo
from benchmarks.device import Classifier
from benchmarks.workloads import TinyGPT
from tests.support.torch_device import assert_same, compiled, counting, to_device


def gpt(batch, length=128, vocab=4096, **config):
    def adamw(parameters):
        return torch.optim.AdamW(parameters, 1e-3)

    return (
        TinyGPT(length=length, vocab=vocab, **config),
        adamw,
        lambda: tuple(torch.randint(vocab, (2, batch, length)).unbind()),
    )


def resnet(batch, **config):
    def sgd(parameters):
        return torch.optim.SGD(parameters, 1e-4, momentum=0.9, weight_decay=1e-4)

    return Classifier(**config), sgd, lambda: (torch.randn(batch, 3, 64, 64), torch.randint(10, (batch,)))


def losses(model, make_optimizer, batches):
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()


RUNS = [
    pytest.param(lambda: gpt(2, length=8, vocab=30, width=16, depth=1), 6, id="small-gpt"),
    pytest.param(lambda: resnet(3, embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1]), 6, id="small-resnet"),
    pytest.param(lambda: gpt(8), 50, id="train-gpt", marks=pytest.mark.sweep),
    pytest.param(lambda: resnet(8), 50, id="resnet-18", marks=pytest.mark.sweep),
]


@pytest.mark.parametrize("route", ["device", "compile"])
@pytest.mark.parametrize(("build", "steps"), RUNS)
def test_training_follows_eager(build, steps, route, device):
    model, make_optimizer, draw = build()
    batches = [[x.clone() for x in draw()] for _ in range(steps)]
    expected = list(losses(copy.deepcopy(model), make_optimizer, batches))
    if route == "device":
        run = losses(model.to(device), make_optimizer, to_device(batches))
    else:
        run = losses(compiled(model), make_optimizer, batches)
    with counting() as early:
        actual = [next(run) for _ in range(3)]
    with counting() as late:
        actual += run
    assert_same(actual, expected, tolerance=1e-3 if steps > 10 else 1e-4)
    assert (early.fallbacks, late.fallbacks, late.compiles) == ({}, {}, 0)
    assert late.executions == (steps - 3) * (1 if route == "device" else 2)


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}])
def test_optimizers_update_in_place(options, device):
    expected = nn.Parameter(torch.randn(5))
    weight = nn.Parameter(expected.detach().to(device))
    address = weight.untyped_storage().hilo.memory.data_ptr()
    for p in (weight, expected):
        optimizer = torch.optim.Adam([p], 0.1, **options)
        for _ in range(3):
            p.grad = p.detach().sin()
            optimizer.step()
    assert_same(weight, expected)
    assert weight.untyped_storage().hilo.memory.data_ptr() == address


def test_autocast_casts_as_on_the_cpu(device):
    def run(model, x):
        with torch.autocast(x.device.type):
            y = model(x)
            results = y, torch.einsum("ij,kj->ik", x, x), F.mse_loss(y, y.detach() + 1), torch.cat([x, y], 1)
        return *results, torch.autograd.grad(results[2], model.weight)

    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    expected = run(model, x)
    assert_same(run(model.to(device), x.to(device)), expected, tolerance=0.02)
    with torch.no_grad(), torch.autocast("hilo", torch.float16):
        assert torch.einsum("ij,kj->ik", *to_device([x, x])).dtype is torch.float16


def test_hooks(device):
    model, seen = nn.Linear(2, 1, bias=False).to(device), []
    model.register_forward_hook(lambda module, args, y: y * 3)
    model.register_full_backward_hook(lambda module, into, out: seen.append(out[0].item()))
    model.weight.register_hook(lambda gradient: gradient + 1)
    model(torch.ones(2, device=device, requires_grad=True)).backward()
    assert (seen, model.weight.grad.tolist()) == ([1], [[4, 4]])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout(reentrant, device):
    x = torch.ones(200, device=device, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=reentrant)
    y.sum().backward()
    assert_same(x.grad, 2 * y)


def test_double_backward():
    def penalty(x, w):
        x, w = x.requires_grad_(), w.requires_grad_()
        [slope] = torch.autograd.grad(F.linear(x, w).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)

    args = torch.randn(3, 4), torch.randn(2, 4)
    assert_same(penalty(*to_device(args)), penalty(*args))


@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU, lambda width, _: nn.TransformerEncoderLayer(width, 2, 8, dropout=0)])
def test_layers_with_fused_kernels_on_other_devices(make, device):
    def run(model, x):
        y = model(x)[0]
        return y, torch.autograd.grad((y * x[0]).sum(), list(model.parameters()))

    model, x = make(4, 4), torch.randn(2, 3, 4)
    expected = run(model, x)
    with counting() as counts:
        assert_same(run(model.to(device), x.to(device)), expected)
    assert not counts.fallbacks


def test_torch_compile_on_the_device(device):
    def loss(model, x):
        y = model(x).relu()
        return y.sum() if y.max() > 0 else y.mean()

    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    expected = torch.autograd.grad(loss(model, x), model.weight)
    with counting() as counts:
        assert_same(torch.autograd.grad(compiled(loss)(model.to(device), x.to(device)), model.weight), expected)
    assert (counts.executions, counts.fallbacks) == (2, {})
    assert hilo.metrics().cut_log[-2].reason == "a value was read"

"""Grad modes and batched gradients around and inside compiled functions."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian

from tests.support.torch_device import assert_same, compiled, counting

MODES = {
    "plain": nullcontext,
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
    "inference": torch.inference_mode,
    "no_inference": partial(torch.inference_mode, False),
}


@pytest.mark.parametrize("inner", list(MODES)[1:])
@pytest.mark.parametrize("outer", ["plain", "no_grad", "inference"])
def test_nested_grad_modes(outer, inner):
    mode = MODES[inner]

    def function(x, w):
        before = x * w
        with mode():
            y, view = (x * w).sin(), w[1:]
        return before, y, view, y * 2, y[1:]

    def observe(f):
        x, w = torch.arange(3.0), torch.ones(3, requires_grad=True)
        with MODES[outer]():
            outputs = f(x, w)
            state = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        gradients = [y.grad_fn and torch.autograd.grad(y.sum(), w, retain_graph=True) for y in outputs]
        return outputs, state, [y.requires_grad for y in outputs], gradients

    run = compiled(function)
    with counting() as counts:
        for _ in range(2):
            assert_same(observe(run), observe(function))
    assert not counts.fallbacks


def test_guidance_under_no_grad():
    critic, x = torch.nn.Linear(3, 1), torch.randn(2, 3)

    def guidance(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(critic(x).tanh().sum(), x)[0]

    with torch.no_grad():
        assert_same(compiled(guidance)(x), guidance(x))
        assert not torch.is_grad_enabled()


def test_a_write_under_enable_grad_gives_a_plain_tensor_a_gradient():
    def function(total, x):
        with torch.enable_grad():
            total.mul_(x)

    total, x = torch.full((2,), 3.0), torch.ones(2, requires_grad=True)
    with torch.no_grad(), counting() as counts:
        compiled(function)(total, x)
    assert torch.autograd.grad(total.sum(), x)[0].tolist() == [3, 3] and not counts.fallbacks


def two_results(x, w):
    return (w @ x).tanh(), x.exp()


def test_a_vectorized_jacobian():
    args = torch.randn(4), torch.randn(3, 4)
    assert_same(jacobian(compiled(two_results), args, vectorize=True), jacobian(two_results, args))


def test_vmap_over_a_backward_pass():
    x, w = torch.randn(4, requires_grad=True), torch.randn(3, 4)
    tangents, shared = torch.randn(2, 5, 3), torch.randn(4)

    def gradients(f):
        outputs = f(x, w)
        return torch.vmap(torch.vmap(lambda v: torch.autograd.grad(outputs, x, [v, shared])))(tangents)

    assert_same(gradients(compiled(two_results)), gradients(two_results))


def test_forward_mode_runs_in_eager_and_is_counted():
    run, x, w = compiled(two_results), torch.randn(4), torch.randn(3, 4)
    run(x, w)
    with forward_ad.dual_level(), counting() as counts:
        dual = forward_ad.make_dual(x, torch.ones(4))
        assert_same(*([forward_ad.unpack_dual(y).tangent for y in f(dual, w)] for f in (run, two_results)))
    assert list(counts.fallbacks.values()) == [1]


def inside(mode, x):
    with mode:
        y = x[x[:, 0] > 0] @ x.T
    return y.float() * 1, x @ x.T


STOPS_INSIDE = {
    "grad, for a size": torch.func.grad(lambda x: (x[: len(x) // 4] * x).sin().sum()),
    "grad, for a mask": torch.func.grad(lambda x: x[x > 0].sin().sum()),
    "vmap": lambda x: torch.vmap(lambda row: row * x.max().item())(x),
    "jvp": lambda x: torch.func.jvp(lambda y: y.sin() * x.max().item(), (x,), (x,)),
    "inference mode": lambda x: inside(torch.inference_mode(), x),
    "autocast": lambda x: inside(torch.autocast("cpu"), x),
}


@pytest.mark.parametrize("name", STOPS_INSIDE)
@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_a_trace_that_stops_inside_a_mode_leaves_it(name):
    function, inputs = STOPS_INSIDE[name], [torch.randn(rows, 3) for rows in (4, 7, 5)]
    run, expected = compiled(lambda x: function(x)), list(map(function, inputs))
    assert_same(list(map(run, inputs)), expected)
    assert torch.is_grad_enabled() and not (torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu"))

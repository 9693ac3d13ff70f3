"""What may happen between a compiled forward pass and its backward pass."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from hilo.frontends.torch.dynamo.calls import BoundProgram
from tests.support.torch_device import assert_same, compiled, counting


@pytest.fixture(autouse=True)
def nothing_falls_back():
    torch.manual_seed(0)
    with counting() as counts:
        yield
    assert not counts.fallbacks


def outcome(scenario, function):
    """What the scenario gives, or that autograd noticed a write."""
    torch.manual_seed(1)
    try:
        return scenario(function)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return None


FUNCTIONS = {
    "saves its result": lambda x, w, b: F.linear(x.relu(), w, b).tanh(),
    "saves a sum": lambda x, w, b: (x + b).square() @ w.detach().clone(),
    "saves copies": lambda x, w, b: x.clone().sin() * w.t().contiguous() * (b * 1),
    "saves an argument and a copy": lambda x, w, b: x.sin() * x.clone().cos() + w + b,
    "has a teacher": lambda x, w, b: (x - F.linear(x.detach(), w.detach(), b.detach())).square(),
    "normalises": lambda x, w, b: F.silu(F.layer_norm(x * 2, [8], w[0], b)),
    "returns a loss": lambda x, w, b: ((x + w).sigmoid() + b).square().sum(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_writes_to_arguments_are_seen_as_eager_sees_them(name):
    function = FUNCTIONS[name]
    run = compiled(function)

    def scenario(position, through_data, f):
        leaves = [torch.randn(shape, requires_grad=True) for shape in [(8, 8), (8, 8), (8,)]]
        args = [x * 1 for x in leaves]
        y = f(*args)
        with torch.no_grad():
            (args[position].data if through_data else args[position]).mul_(-0.5)
        return torch.autograd.grad(y.sum(), leaves, allow_unused=True)

    def undisturbed(f):
        leaves = [torch.randn(shape, requires_grad=True) for shape in [(8, 8), (8, 8), (8,)]]
        return torch.autograd.grad(f(*leaves).sum(), leaves, allow_unused=True)

    for case in itertools.product(range(3), [True, False]):
        actual, expected = (outcome(partial(scenario, *case), f) for f in (run, function))
        if expected is None and actual is not None:  # Eager saves some arguments that it never reads.
            expected = outcome(undisturbed, function)
        assert_same(actual, expected)


def test_a_residual_is_added_in_place():
    block, x = nn.Sequential(nn.ReLU(), nn.Linear(3, 3)), torch.randn(2, 3, requires_grad=True)

    def gradient(f):
        h = x * 1
        for _ in range(2):
            h += f(h)
        return torch.autograd.grad(h.square().sum(), [x, *block.parameters()])

    assert_same(gradient(compiled(block)), gradient(block))


def test_an_output_and_the_data_of_a_weight_may_be_replaced():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3, requires_grad=True)
    expected = torch.autograd.grad(model(x).sum(), x)
    y = compiled(model)(x)
    y.data.zero_()
    model[0].weight.data = torch.empty(0)
    assert_same(torch.autograd.grad(y.sum(), x), expected)


def test_weights_are_saved_without_a_copy():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8))
    y = compiled(model)(torch.randn(4, 8, requires_grad=True))
    saved = [x.data_ptr() for x in y.grad_fn.saved_tensors if x.shape == (8, 8)]
    assert sorted(saved) == sorted(model[i].weight.data_ptr() for i in (0, 3))


def classify(x, w):
    return F.cross_entropy((x @ w).tanh() @ w, torch.zeros(len(x), dtype=torch.int64))


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_the_last_backward_pass_works_in_the_residuals(dynamic):
    args = [torch.randn(shape, requires_grad=True) for shape in [(6, 128), (128, 128)]]
    run, expected = compiled(classify, dynamic=dynamic), torch.autograd.grad(classify(*args), args)

    def is_spent(y, **how):
        saved = [(x.detach(), x.clone()) for x in y.grad_fn.saved_tensors]
        torch.testing.assert_close(torch.autograd.grad(y, args, **how), expected, atol=1e-4, rtol=1e-4)
        return not all(torch.equal(*pair) for pair in saved)

    assert is_spent(run(*args))
    y = run(*args)
    assert not is_spent(y, retain_graph=True) and not is_spent(y, create_graph=True, retain_graph=False)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
        y = run(*args)
    assert not is_spent(y)


def test_a_gradient_can_be_differentiated_after_the_last_backward_pass():
    def scenario(f):
        x = torch.randn(4, 4, requires_grad=True)
        y = f(x).sum()
        [slope] = torch.autograd.grad(y, x, create_graph=True)
        y.backward()
        return torch.autograd.grad(slope.sum(), x)

    def function(x):
        return x.sin() * 2

    assert_same(outcome(scenario, compiled(function)), outcome(scenario, function))


def test_a_last_backward_pass_that_was_interrupted_cannot_be_repeated(monkeypatch):
    def interrupted(*args):
        run_program(*args)
        raise KeyboardInterrupt

    y, run_program = (
        compiled(classify)(torch.randn(6, 128), torch.randn(128, 128, requires_grad=True)),
        BoundProgram.__call__,
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BoundProgram, "__call__", interrupted)
        y.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def attend(x):
    heads = x.unflatten(-1, (2, -1)).transpose(0, 1)[None]
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.25)[0].transpose(0, 1).flatten(1)


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.first, self.norm, self.rate = nn.Linear(4, 4), nn.LayerNorm(4), rate

    def forward(self, x):
        y = F.gelu(self.norm(self.first(x) * x[:, :1]))
        return x + (attend(F.dropout(y, self.rate)) + torch.randn_like(y) if self.rate else y)


@pytest.mark.parametrize("rate", [0, 0.5])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_a_block_whose_size_changes(reentrant, rate):
    block, x = Block(rate), torch.randn(3, 4, requires_grad=True)

    def gradients(f):
        torch.manual_seed(1)
        x.grad = None
        block.zero_grad()
        loss = f(f(f(x).repeat(7, 1))).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return loss, x.grad, [weight.grad for weight in block.parameters()]

    run = compiled(block)
    first, second = (gradients(partial(checkpoint, run, use_reentrant=reentrant)) for _ in range(2))
    assert_same([first, second], [gradients(run if rate else block)] * 2, tolerance=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_draws_one_mask(reentrant):
    x = torch.ones(200, requires_grad=True)
    y = compiled(lambda x: checkpoint(lambda x: F.dropout(x * 3), x, use_reentrant=reentrant))(x)
    y.sum().backward()
    assert_same(x.grad, y)


def test_hooks_see_real_tensors_and_may_change_their_layout():
    def function(x, w, b):
        return (x @ w).sin() * b

    def pack(x):
        assert type(x) is torch.Tensor
        return x.double().t().contiguous().t()

    leaves = [torch.randn(shape, requires_grad=True) for shape in [(3, 8), (4, 5), (5,)]]
    args = leaves[0][:, ::2], leaves[1], leaves[2].expand(3, 5)
    with torch.autograd.graph.saved_tensors_hooks(pack, torch.Tensor.float):
        y = compiled(function)(*args)
    assert_same(*(torch.autograd.grad(z.sum(), leaves) for z in (y, function(*args))))


def test_a_hook_that_changes_a_size_is_refused():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x[:1]):
        y = compiled(lambda x: x.sin())(torch.ones(3, requires_grad=True))
    with pytest.raises(RuntimeError, match=r"size \[3\] came back from its hook as \[1\]"):
        y.sum().backward()


def test_two_calls_of_batch_norm_before_one_backward_pass():
    expected = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.SiLU())
    model, batches = copy.deepcopy(expected), torch.randn(2, 5, 3)
    for f in (compiled(model), expected):
        sum(f(x).square().sum() for x in batches).backward()
    assert_same(*([[x.grad for x in m.parameters()], m.state_dict()] for m in (model, expected)))


def test_a_step_between_the_backward_passes_of_two_losses():
    def gradient(wrap, second):
        models, x = [nn.Linear(3, 3), nn.Linear(3, 3)], torch.randn(2, 3, requires_grad=True)
        losses = wrap(lambda x: [model(x).square().sum() for model in models])(x)
        losses[0].backward(retain_graph=True)
        torch.optim.SGD(models[0].parameters(), 0.5).step()
        losses[second].backward()
        return x.grad

    for second in (0, 1):
        actual, expected = (outcome(partial(gradient, second=second), wrap) for wrap in (compiled, lambda f: f))
        assert_same(actual, expected)
        assert (actual is None) == (second == 0)


def test_a_backward_pass_frees_what_was_saved():
    x = torch.ones(3, requires_grad=True) * 1
    outputs, memory = compiled(lambda x: (x.sin(), x.cos()))(x), StorageWeakRef(x.untyped_storage())
    del x
    assert not memory.expired()
    sum(outputs).sum().backward()
    assert memory.expired()


@pytest.mark.parametrize("training", [False, True])
def test_a_bad_index_keeps_the_writes_before_it_and_skips_those_after(training):
    def function(table, ids, before, after, cache):
        before.add_(1)
        rows = torch.nn.functional.embedding(ids, table)
        after.add_(rows.detach().sum(0))
        cache.index_copy_(0, torch.arange(2), rows.detach())
        return rows

    def state(run):
        table, written = torch.ones(3, 2, requires_grad=training), [torch.ones(2), torch.ones(2), torch.zeros(5, 2)]
        loss = (written[0] * torch.ones(2, requires_grad=True)).sum()
        with pytest.raises(IndexError):
            run(table, torch.tensor([0, 3]), *written)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
        failed = [x.clone() for x in written]
        run(table, torch.tensor([0, 2]), *written)
        return failed, written

    assert_same(state(compiled(function)), state(function))

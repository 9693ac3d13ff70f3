import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import hilo
from tests.support.torch_device import assert_same, compiled, counting


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def check_gradients(function, *shapes, loss=lambda y: (y * y).sum(), tolerance=1e-4, **options):
    run = compiled(function, **options)
    for _ in range(2):
        leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        with counting() as counts:
            outputs = [f(*(x * 1 for x in leaves)) for f in (run, function)]
            gradients = [torch.autograd.grad(loss(y), leaves, allow_unused=True) for y in outputs]
        assert_same((outputs[0], gradients[0]), (outputs[1], gradients[1]), tolerance)
    assert (counts.compiles, counts.executions, counts.fallbacks) == (0, 2, {})


def test_a_forward_pass_alone_compiles_no_backward():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    with counting() as counts:
        y = compiled(model)(x)
    assert counts.compiles <= 1 and counts.executions == 1
    assert_same(*(torch.autograd.grad(z.square().sum(), list(model.parameters())) for z in (y, model(x))))


def test_layers():
    check_gradients(lambda x, w, b: F.gelu(F.layer_norm(F.linear(x, w, b), (5,))).softmax(-1), (2, 3, 4), (5, 4), (5,))


def test_an_unused_output_gives_no_gradient():
    check_gradients(lambda a, b: (a.exp(), b.sin(), a.argmax()), (3,), (4,), loss=lambda y: y[0].sum())


def test_outputs_that_are_views_of_inputs_and_of_each_other():
    def function(x):
        y = x.tanh()
        return x.t(), y, y[1], y.detach(), y.exp()[:, 0]

    def loss(outputs):
        return sum(y.square().sum() * (i + 1) for i, y in enumerate(outputs))

    check_gradients(function, (3, 4), loss=loss)


def test_a_write_to_an_input_is_differentiated():
    def function(x, w):
        x[0].mul_(w.sin())
        return x

    check_gradients(function, (2, 3), (3,))


def test_a_graph_that_only_writes_is_differentiated():
    w, cache = torch.randn(3, requires_grad=True), torch.zeros(2, 3)
    compiled(lambda cache, w: (cache[1].copy_(w.exp()), None)[1])(cache, w)
    assert_same(torch.autograd.grad(cache.sum(), w)[0], w.exp())


def test_checkpointing_and_custom_functions():
    class Flip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    check_gradients(lambda x: Flip.apply(checkpoint(torch.sin, x, use_reentrant=False)), (5,))


def test_autocast():
    def function(x, w):
        with torch.autocast("cpu"):
            return F.linear(x, w).relu().float()

    check_gradients(function, (3, 8), (4, 8), tolerance=0.05)


def test_dropout_uses_one_mask_both_ways():
    x = torch.ones(500, requires_grad=True)
    y = compiled(lambda x: F.dropout(x))(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y)


def test_changing_a_saved_input_is_an_error():
    x = torch.ones(3, requires_grad=True) * 1
    y = compiled(lambda x: x.sin().sum())(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_gradient_penalty():
    def penalised(run):
        y = run(x * 2)
        [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(
            y.square().mean() + (slope.norm(dim=1) - 1).square().mean(), [x, *model.parameters()]
        )

    model = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.GELU(), nn.Linear(5, 1))
    run = compiled(model, dynamic=True)
    for batch in (4, 6):
        x = torch.randn(batch, 3, requires_grad=True)
        with counting() as counts:
            assert_same(penalised(run), penalised(model))
    assert (counts.compiles, counts.fallbacks) == (0, {})


@pytest.mark.parametrize("autocast", [False, True])
def test_a_penalty_now_and_then_at_sizes_that_torchs_formulas_fix(autocast):
    def step(run, x, is_penalised):
        with torch.autocast("cpu", enabled=autocast):
            y = run(x).float().square().sum()
        if is_penalised:
            y = torch.autograd.grad(y, x, create_graph=True)[0].square().sum()
        return [g / g.abs().max() for g in torch.autograd.grad(y, [x, model[0].weight])]

    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1, bias=False), nn.BatchNorm2d(3), nn.Tanh())
    run, images = compiled(model, dynamic=True), [torch.randn(n, 2, 6, n + 4, requires_grad=True) for n in (4, 5, 7)]
    for order, is_penalised in ((0, 1, 2), False), ((1, 2, 0), True), ((0, 1, 2), True), ((2, 1, 0), False):
        with counting() as counts:
            for x in (images[i] for i in order):
                assert_same(step(run, x, is_penalised), step(model, x, is_penalised), 0.1 if autocast else 1e-3)
        assert counts.compiles == 0 or order != (0, 1, 2) or not is_penalised


def written_in_part(x):
    y = x * 1
    y[-3:-1, y.shape[1] // 2 :].add_(1)
    return y.sin()


@pytest.mark.parametrize("function", [written_in_part, lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)])
def test_a_second_derivative_follows_the_path_of_its_forward_pass(function):
    def second(run, x):
        with sdpa_kernel(SDPBackend.MATH):
            run(first)
            y = run(x)
        return torch.autograd.grad(torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum(), x)

    first, x = torch.randn(12, 7, requires_grad=True), torch.randn(3, 8, requires_grad=True)
    assert_same(second(compiled(function, dynamic=True), x), second(function, x), 1e-3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_third_derivatives_and_hessians(dynamic):
    def function(x):
        return (x.tanh() @ weight).sin()

    def derivatives(run):
        [first] = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        [second] = torch.autograd.grad(first[0], x, create_graph=True)
        hessian = torch.autograd.functional.hessian(lambda x: run(x).sum(), x, vectorize=True)
        return torch.autograd.grad(second.square().sum(), [x, weight]), hessian

    x, weight = torch.randn(3, requires_grad=True), torch.randn(3, 2, requires_grad=True)
    assert_same(derivatives(compiled(function, dynamic=dynamic)), derivatives(function))


def test_a_second_derivative_uses_the_same_dropout():
    x = torch.ones(100, requires_grad=True)
    y = compiled(lambda x: F.dropout(x) * x)(x)
    [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_same(torch.autograd.grad(slope.sum(), x)[0], 2 * y)


def test_a_custom_gradient_is_not_differentiated_wrongly():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.exp())
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    x = torch.ones(3, requires_grad=True)
    [slope] = torch.autograd.grad(compiled(lambda x: Exp.apply(x).sum())(x), x, create_graph=True)
    assert_same(slope, x.exp())
    with pytest.raises(hilo.HiloError, match=r"autograd\.Function"):
        slope.sum().backward()


def test_training_with_batch_norm_on_batches_of_any_size():
    expected = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3))
    model = copy.deepcopy(expected)
    runs = [
        (compiled(model), torch.optim.SGD(model.parameters(), 0.1)),
        (expected, torch.optim.SGD(expected.parameters(), 0.1)),
    ]
    with counting() as counts:
        for batch in (4, 5, 6, 9):
            x, labels = torch.randn(batch, 2, 5, 5), torch.randint(3, (batch,))
            for run, optimizer in runs:
                optimizer.zero_grad()
                F.cross_entropy(run(x), labels).backward()
                optimizer.step()
    assert_same(model.state_dict(), expected.state_dict())
    assert counts.compiles <= 4 and not counts.fallbacks


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [lambda a, b: torch.cat([a, b], 1), lambda a, b: (a + b).sum(0), lambda a, b: a.t().contiguous() + b.t()],
)
def test_gradients_that_are_views_in_eager_cost_no_program(function, dynamic):
    run = compiled(function, dynamic=dynamic)
    for rows in (3, 5):
        leaves = [torch.randn(rows, 4, requires_grad=True) for _ in range(2)]
        y, expected = run(*leaves), function(*leaves)
        tangent = torch.randn(2, *y.shape)[1]
        with counting() as counts:
            found = torch.autograd.grad(y, leaves, tangent)
        assert_same(found, torch.autograd.grad(expected, leaves, tangent))
        assert counts.executions == 0


@pytest.mark.parametrize("function", [torch.add, lambda a, b: (a + b).flatten() + 1])
def test_gradients_that_are_one_view_accumulate_apart(function):
    a, b, run = torch.ones(2, 3, requires_grad=True), torch.ones(2, 3, requires_grad=True), compiled(function)
    for _ in range(2):
        (run(a, b) * 2).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [[4] * 3] * 2

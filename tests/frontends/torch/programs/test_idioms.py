"""Short scripts in the many styles that people write. Each takes a device and a stand-in for `torch.compile`."""

import copy
import dataclasses
import io
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.nn.utils import prune
from torch.optim import swa_utils

import hilo
from tests.support.torch_device import assert_same, counting

SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


def randn(device, *shape):
    return torch.randn(shape).to(device)


def mlp(device):
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).to(device)


def gradients(model):
    return [p.grad for p in model.parameters()]


@script
def per_sample_gradients(device, compile):
    model = mlp(device)

    def loss(weights, x, label):
        return F.cross_entropy(func.functional_call(model, weights, x[None]), label[None])

    weights, labels = {k: p.detach() for k, p in model.named_parameters()}, torch.tensor([0, 1, 1], device=device)
    return compile(func.vmap(func.grad(loss), (None, 0, 0)))(weights, randn(device, 3, 4), labels)


@script
def jacobians_and_hessians(device, compile):
    model, x = mlp(device), randn(device, 4)
    transforms = func.jacrev(model), func.jacfwd(model), func.hessian(lambda x: model(x).logsumexp(0))
    return [compile(transform)(x) for transform in transforms], torch.autograd.functional.jacobian(
        model, x, vectorize=True
    )


@script
def forward_mode(device, compile):
    model, x, dual = (
        nn.Sequential(mlp(device), nn.Softmax(-1)),
        randn(device, 3, 4),
        torch.autograd.forward_ad,
    )
    with dual.dual_level():
        tangent = dual.unpack_dual(model(dual.make_dual(x, x.cos()))).tangent
    return tangent, compile(lambda x: func.jvp(model, (x,), (x.sin(),)))(x)


@script
def ensemble(device, compile):
    models = [mlp(device) for _ in range(3)]
    weights, _ = func.stack_module_state(models)
    y = compile(func.vmap(partial(func.functional_call, models[0]), (0, None)))(weights, randn(device, 2, 4))
    y.var(0).sum().backward()
    return y, [p.grad for p in weights.values()]


@script
def gradient_penalty(device, compile):
    model, x = mlp(device), randn(device, 3, 4).requires_grad_()
    [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    compile(lambda slope: (slope.norm(dim=1) - 1).square().mean())(slope).backward()
    return gradients(model)[:3]


@script
def backward_twice_and_accumulation(device, compile):
    model = mlp(device)
    run = compile(model)
    for _ in range(2):
        y = run(run(randn(device, 3, 4)).repeat(1, 2))
        y.retain_grad()
        y[:, 0].sum().backward(retain_graph=True)
        y.square().sum().backward()
    return y.grad, gradients(model)


@script
def a_whole_step_in_one_function(device, compile):
    model = mlp(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    @compile
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return loss

    return [step(randn(device, 3, 4)) for _ in range(3)], model.state_dict()


@script
def loss_scaling(device, compile):
    model, scaler = mlp(device), torch.amp.GradScaler(str(device), 16.0, growth_interval=2)
    optimizer, run = torch.optim.SGD(model.parameters(), 0.1), compile(model)
    for factor in (1.0, torch.inf, 1.0, 1.0):
        optimizer.zero_grad()
        scaler.scale(run(randn(device, 3, 4)).sum() * factor).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), model.state_dict()


@script
def averaged_weights(device, compile):
    model = nn.Sequential(mlp(device), nn.BatchNorm1d(2, device=device))
    averages = [swa_utils.AveragedModel(model, multi_avg_fn=how) for how in (None, swa_utils.get_ema_multi_avg_fn(0.5))]
    for _ in range(3):
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()) * 0.9, model.parameters())
        for average in averages:
            average.update_parameters(model)
    swa_utils.update_bn([randn(device, 3, 4)] * 2, averages[0])
    return [compile(average.eval())(randn(device, 3, 4)) for average in averages]


@script
def pruning_and_freezing(device, compile):
    model, x = mlp(device), randn(device, 3, 4)
    prune.l1_unstructured(model[0], "weight", 0.4)
    run = compile(model)
    run(x).sum().backward()
    model[2].requires_grad_(False)
    run(x).sum().backward()
    return gradients(model)


@script
def resuming_from_a_checkpoint(device, compile):
    def train(model, optimizer):
        compile(model)(torch.ones(4, device=device)).sum().backward()
        optimizer.step()

    first, second, file = mlp(device), mlp(device), io.BytesIO()
    optimizers = [torch.optim.AdamW(model.parameters(), amsgrad=True) for model in (first, second)]
    train(first, optimizers[0])
    torch.save([first.state_dict(), optimizers[0].state_dict()], file)
    for owner, state in zip([second, optimizers[1]], torch.load(io.BytesIO(file.getvalue()), map_location=device)):
        owner.load_state_dict(state)
    train(second, optimizers[1])
    return second.state_dict()


@script
def modules_made_late(device, compile):
    with torch.device("meta"):
        empty = nn.Linear(3, 3)
    with torch.device(device):
        model = nn.Sequential(nn.LazyLinear(3), empty.to_empty(device=device), nn.LayerNorm(3))
    x = randn(device, 2, 4)
    model(x)
    for p in model.parameters():
        p.data.copy_(torch.arange(p.numel()).sin().view_as(p))
    nn.init.eye_(empty.weight)
    return compile(model.double())(x.double())


@script
def hooks_that_keep_activations(device, compile):
    model, kept = mlp(device), []
    model[1].register_forward_hook(lambda module, args, y: kept.append(y))
    model[0].weight.register_post_accumulate_grad_hook(lambda p: p.grad.mul_(2).size() and None)
    with torch.autograd.graph.save_on_cpu():
        y = compile(model)(randn(device, 3, 4))
    (y.sum() + kept[0].abs().sum()).backward()
    return kept, gradients(model)


@script
def beam_search_with_a_cache(device, compile):
    table, cache = randn(device, 6, 6), torch.zeros(2, 5, 6, device=device)

    @compile
    def step(tokens, scores, t):
        cache[:, t] = table[tokens[:, -1]]
        logits = cache[:, : t + 1].mean(1).scatter(1, tokens, -9.0)
        scores, best = (scores[:, None] + logits.log_softmax(-1)).view(-1).topk(2)
        cache.copy_(cache[best // 6])
        return torch.cat([tokens[best // 6], best[:, None] % 6], 1), scores

    state = torch.tensor([[0], [1]], device=device), torch.zeros(2, device=device)
    for t in range(5):
        state = step(*state, t)
    return state, cache


@script
def ring_buffer(device, compile):
    @dataclasses.dataclass
    class Queue:
        items: torch.Tensor
        position: torch.Tensor
        pushes: int = 0

    @compile
    def push(queue, x):
        at = int(queue.position)
        queue.items[:, at : at + 2] = x.T
        queue.position[0] = (at + 2) % 6
        queue.pushes += 1
        return queue.items.sum(1) / queue.pushes

    queue = Queue(torch.zeros(3, 6, device=device), torch.zeros(1, dtype=torch.long, device=device))
    return [push(queue, randn(device, 2, 3)) for _ in range(5)], queue.items


@script
def wave_equation(device, compile):
    @compile
    def step(now, before, dt):
        inner = now[1:-1, 1:-1]
        bend = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * inner
        before[1:-1, 1:-1] = 2 * inner - before[1:-1, 1:-1] + dt**2 * bend
        before[0], before[:, -1] = before[1], 0
        return before, now

    state = randn(device, 2, 5, 6).unbind()
    for dt in (0.1, 0.2, 0.3, 0.4):
        state = step(*state, dt)
    return state


@script
def k_means(device, compile):
    @compile
    def step(x, centres):
        nearest = (x[:, None] - centres).norm(dim=-1).argmin(1)
        sizes = torch.bincount(nearest, minlength=3).clamp(min=1)
        return torch.zeros_like(centres).index_add(0, nearest, x) / sizes[:, None], nearest.unique(return_counts=True)

    x = randn(device, 12, 2)
    centres = x[:3]
    while not torch.allclose(centres, (result := step(x, centres))[0]):
        centres = result[0]
    return result


@script
def numpy_in_the_middle(device, compile):
    @compile
    def function(x):
        order = np.argsort(x.sum(1).cpu().numpy())
        y = x[order] * np.float32(2) + torch.as_tensor(np.eye(3), dtype=x.dtype, device=x.device)
        return y[[0, 2], 1:].tolist(), f"{y[0, 0]:.2f}" == "", y[np.int64(1)], y[torch.tensor(0, device=x.device)]

    return function(randn(device, 3, 3))


@script
def weights_in_four_bits(device, compile):
    @compile
    def function(x, weight):
        scale = weight.abs().amax(1, keepdim=True) / 7
        levels = (weight / scale).round().add(8).to(torch.uint8)
        packed = levels[:, ::2] << 4 | levels[:, 1::2]
        unpacked = torch.stack([packed >> 4, packed & 15], -1).flatten(1).to(torch.int8) - 8
        rounded = torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127)
        return F.linear(rounded, unpacked * scale), packed.view(torch.int32), torch._int_mm(unpacked, unpacked.T)

    return function(randn(device, 2, 8), randn(device, 3, 8))


@script
def values_and_shapes_in_one_graph(device, compile):
    def function(x):
        y = (x @ x.T).relu()
        count = (y > 1).sum().item()
        large = y[y > 1]
        return (large.sqrt().sum() + y * count).tanh(), torch.ones(count, device=x.device).cumsum(0)

    run, results = compile(function, fullgraph=True), []
    for scale in (1.0, 0.5, 0.01, 2.0):
        x = (randn(device, 4, 3) * scale).requires_grad_()
        results.append(run(x))
        results.append(torch.autograd.grad(results[-1][0].sum(), x))
    return results


@script
def control_flow_operators(device, compile):
    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x @ x, [x * 2])
        return y.softmax(0)

    run, x = compile(function), randn(device, 3, 3)
    return run(x), run(-x)


@script
def scripted_and_traced_modules(device, compile):
    model, x = mlp(device), randn(device, 3, 4)
    traced, graph = torch.jit.trace(model, x), torch.fx.symbolic_trace(model)
    return torch.jit.script(model)(x), traced(x), compile(graph)(x)


@script
def sparse_gradients(device, compile):
    table = nn.Embedding(6, 3, sparse=True).to(device)
    compile(lambda ids: table(ids).tanh().sum())(torch.tensor([1, 4, 1], device=device)).backward()
    torch.optim.SGD(table.parameters(), 0.5).step()
    return table.weight


@script
def complex_parameters_used_and_unused(device, compile):
    used, unused = (torch.randn(3, dtype=torch.complex64).to(device).requires_grad_() for _ in range(2))
    optimizer = torch.optim.Adam([used, unused], 0.1)
    run = compile(lambda x, y: ((x * x.conj().roll(1)).abs().sum(), y * 2)[0])
    for _ in range(2):
        run(used, unused).backward()
        optimizer.step()
    return used, unused


@script
def sampling(device, compile):
    @compile
    def function(logits):
        ordered, order = logits.sort(descending=True)
        ordered = ordered.masked_fill(ordered.softmax(-1).cumsum(-1) - ordered.softmax(-1) > 0.5, -torch.inf)
        token = order.gather(1, torch.multinomial(ordered.softmax(-1), 1))
        hard, shuffled = F.gumbel_softmax(logits, hard=True), torch.randperm(4, device=logits.device)
        shares = torch.distributions.Dirichlet(logits.sigmoid() + 1, validate_args=False).sample()
        return token, hard.argmax(1), shuffled.sort().values, shares.sum(1)

    return function(torch.eye(4, device=device) * 50)


@script
def legacy_constructors_and_queries(device, compile):
    x = torch.empty(2, 3).to(device, non_blocking=True).fill_(2)
    like = compile(lambda x: torch.ones(3).type_as(x) + torch.ones(3).type(x.type()) + x.new([1, 2, 3]))(x)
    return like, copy.copy(x), x.is_pinned(), x.untyped_storage().nbytes(), list(reversed(x)), 2 in x


OPTIMIZERS = {
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {"lr_decay": 0.1},
    "Adamax": {},
    "ASGD": {"t0": 1},
    "LBFGS": {"max_iter": 2, "line_search_fn": "strong_wolfe"},
    "Muon": {"lr": 1e-3},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "nesterov": True, "fused": True},
}


def optimize(name, device, compile):
    weight, x = nn.Parameter(randn(device, 3, 4)), randn(device, 4, 2)
    optimizer = getattr(torch.optim, name)([weight], **OPTIMIZERS[name])

    def closure():
        optimizer.zero_grad()
        loss = objective()
        loss.backward()
        return loss

    def objective():
        return (weight @ x).cos().sum()

    step = compile(optimizer.step)
    if name == "LBFGS":  # Dynamo never looks inside its step.
        objective = compile(objective)
    return [step(closure) for _ in range(4)], weight


CASES = {f.__name__: f for f in SCRIPTS} | {name: partial(optimize, name) for name in OPTIMIZERS}
UNTRACEABLE = ["sparse_gradients"]


def unchanged(function, **options):
    return function


@pytest.mark.sweep
@pytest.mark.parametrize("route", ["device", "compile"])
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, route):
    def run(device, compile):
        torch.manual_seed(0)
        return CASES[name](device, compile)

    torch.compiler.reset()
    expected = run("cpu", unchanged)
    with counting() as counts:
        if route == "device":
            assert_same(run(hilo.device().type, unchanged), expected)
        else:
            assert_same(run("cpu", partial(torch.compile, backend="hilo")), expected)
    is_eager = any("whole graph" in what for what in counts.fallbacks)
    assert is_eager == (route == "compile" and name in UNTRACEABLE) and (is_eager or counts.executions)

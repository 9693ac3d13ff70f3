"""PyTorch programs on the target. Without a GPU the tensors are on the CPU, and HILO_TARGET sends them there."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import fx, nn
from torch._subclasses import FakeTensorMode

from benchmarks.workloads import TinyGPT
from hilo.buffers.assign import assign_buffers
from hilo.frontends.torch import private
from hilo.frontends.torch.backend import compile_graph
from hilo.frontends.torch.dynamo import calls
from hilo.targets.cuda import compiling as cuda
from hilo.targets.cuda.launch.steps import stays_on_device
from hilo.targets.cuda.target import CudaTarget
from tests.frontends.torch.test_models import TINY
from tests.support.cuda import INTERPRETING, WHERE, assert_close, needs_device, needs_gpu, slow_when_interpreted
from tests.support.torch_cases import CASES
from tests.support.torch_device import assert_same, compiled, counting

pytestmark = [needs_device, pytest.mark.usefixtures("on_cuda")]


TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2}
QUICK = ["llama-bfloat16", "resnet-float32"]
OTHERS = sorted({f"{name}-{dtype}" for name in TINY for dtype in ("float32", "bfloat16")}.difference(QUICK))


@pytest.mark.parametrize("model_and_type", [*QUICK, *slow_when_interpreted(OTHERS)])
def test_models(model_and_type):
    name, type_name = model_and_type.split("-")
    dtype, tolerance = getattr(torch, type_name), TOLERANCES[type_name]
    config, make_inputs = TINY[name]
    model = (
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **config)).to(WHERE, dtype).eval()
    )
    inputs = {key: x.to(WHERE, dtype if x.is_floating_point() else None) for key, x in make_inputs().items()}
    with torch.no_grad(), counting() as counts:
        assert_close(compiled(model)(**inputs)[0], model(**inputs)[0], tolerance)
    assert counts.executions and not counts.fallbacks


def test_training():
    model = TinyGPT(width=16, depth=1, heads=2, vocab=20, length=8).to(WHERE)
    twin, batch = copy.deepcopy(model), torch.randint(20, (2, 2, 8), device=WHERE)
    with counting() as counts:
        compiled(model)(*batch).backward()
    twin(*batch).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        assert_close(ours.grad, theirs.grad)
    assert counts.executions == 2 and not counts.fallbacks


@pytest.mark.parametrize("kind", ["causal-bfloat16", *slow_when_interpreted(["mask-bfloat16", "causal-float32"])])
def test_training_attention_never_stores_its_scores(monkeypatch, kind):
    masking, type_name = kind.split("-")
    dtype, tolerance = getattr(torch, type_name), TOLERANCES[type_name]

    def attend(x):
        return F.scaled_dot_product_attention(*x.transpose(2, 3), mask, is_causal=mask is None)

    x = torch.randn(3, 1, 150, 2, 16, device=WHERE, dtype=dtype, requires_grad=True)
    mask, programs = torch.rand(150, 150, device=WHERE) > 0.3 if masking == "mask" else None, []
    monkeypatch.setattr(cuda, "assign_buffers", lambda x: programs.append(assign_buffers(x)) or programs[-1])
    outputs = [function(x) for function in (compiled(attend), attend)]
    assert_close(*outputs, tolerance)
    assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs), tolerance)
    forward, backward = ("".join(x.text for x in CudaTarget().kernels(program)) for program in programs[-2:])
    assert (forward.count("tl.dot"), backward.count("tl.dot")) == (2, 8)
    assert (forward + backward).count("tl.max(") == (4 if mask is None else 0)  # Each kernel skips masked tiles.
    assert max(program.temporary_bytes for program in programs[-2:]) < 2 * 150 * 150 * x.itemsize


@pytest.mark.parametrize("queries", slow_when_interpreted([1, 3]))
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_with_few_queries_trains(queries, is_causal):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal) * q

    inputs = [torch.randn(2, 2, n, 16, device=WHERE, requires_grad=True) for n in (queries, 150, 150)]
    outputs = [function(*inputs) for function in (compiled(attend), attend)]
    assert_close(*outputs)
    assert_close(*(torch.cat(torch.autograd.grad(y.square().sum(), inputs), 2) for y in outputs))


def test_a_norm_between_two_square_layers_trains():
    """It has attention's form, and all its sums have one length, so they share a loop variable."""
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32)).to(WHERE)
    x = torch.randn(32, 32, device=WHERE)
    losses = [(function(x) * x).sum() for function in (compiled(model), model)]
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, model[0].weight)[0] for loss in losses))


@pytest.mark.parametrize(
    "case", [((3, 3, 4, 20), False), *slow_when_interpreted([((0, 0, 0, 20), True), ((20, 20, 20, 20), False)])]
)
def test_grouped_products_never_wait_for_the_host(monkeypatch, case):
    def function(x, weights):
        return F.grouped_mm(weights, x.mT, offs=ends) if transposed else F.grouped_mm(x, weights.mT, offs=ends)

    def plain(x, weights):
        y = torch.cat([part @ matrix.T for part, matrix in zip(x.tensor_split(case[0][:-1]), weights)])
        return y.T if transposed else y

    ends, transposed, programs = torch.tensor(case[0], dtype=torch.int32, device=WHERE), case[1], []
    inputs = [torch.randn(x, device=WHERE, dtype=torch.bfloat16, requires_grad=True) for x in ((20, 64), (4, 48, 64))]
    monkeypatch.setattr(cuda, "assign_buffers", lambda x: programs.append(assign_buffers(x)) or programs[-1])
    outputs = [f(*inputs) for f in (compiled(function), plain)]
    assert_close(*outputs, 2e-2)
    for ours, theirs in zip(*(torch.autograd.grad(y.square().sum(), inputs) for y in outputs)):
        assert_close(ours, theirs, 2e-2)
    assert len(programs) == 2 and all(stays_on_device(step) for program in programs for step in program.steps)
    assert programs[0].temporary_bytes < inputs[1].nbytes  # No block has a copy of its matrix.


@torch.library.custom_op("hilo_tests::add_into", mutates_args=["row"])
def add_into(row: torch.Tensor, x: torch.Tensor) -> None:
    row += x


def test_a_custom_operator_writes_a_view():
    def function(cache, x):
        add_into(cache[1], x[:, 0])
        return cache * 2

    caches, x = torch.ones(2, 3, 4, device=WHERE), torch.randn(4, 5, device=WHERE)
    with counting() as counts:
        assert_same((compiled(function)(caches[0], x), caches[0]), (function(caches[1], x), caches[1]))
    assert counts.fallbacks["hilo_tests.add_into.default"] == 1


def test_an_index_out_of_range_is_eagers_error():
    with pytest.raises(IndexError):
        compiled(F.embedding)(torch.tensor([1, 7], device=WHERE), torch.randn(3, 4, device=WHERE))


@pytest.mark.parametrize("name", slow_when_interpreted(CASES))
def test_regression_programs(name):
    (function, expected_args), (_, args) = CASES[name](), CASES[name]()
    expected = function(*expected_args)
    assert_same((compiled(function)(*args), args), (expected, expected_args))


@needs_gpu
def test_results_outlive_later_calls_on_any_stream():
    function, inputs = compiled(lambda x: x.sin().sum(0)), torch.randn(20, 64, 64, device=WHERE)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results = [function(x) for x in inputs]
    stream.synchronize()
    assert_close(torch.stack(results), inputs.sin().sum(1))


@needs_gpu
def test_running_out_of_memory_is_torchs_error():
    with pytest.raises(torch.OutOfMemoryError):
        compiled(lambda x: x[:, None] + x)(torch.ones(1 << 20, device=WHERE))


def as_if_on_gpu(function, *examples, last="cuda:0"):
    """A graph like Dynamo's for tensors on a GPU."""
    graph = fx.symbolic_trace(function)
    *nodes, _ = graph.graph.nodes
    with FakeTensorMode():
        for node, x in zip(nodes, [*examples, *[examples[0]] * len(nodes)]):
            node.meta["example_value"] = torch.empty(
                x.shape, dtype=x.dtype, device=last if node is nodes[-1] else "cuda:0"
            )
    return graph


@pytest.fixture
def allocations(monkeypatch):
    """The devices that results are asked for on. They are made on the CPU all the same."""
    if not INTERPRETING:
        pytest.skip("stands in for a GPU")
    places, allocator = [], calls.allocator
    monkeypatch.delenv("HILO_TARGET")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(calls, "allocator", lambda geometry, device: places.append(str(device)) or allocator(geometry))
    return places


def test_a_graph_on_a_gpu_takes_the_target(allocations, monkeypatch):
    asked, context, x = [], cuda.current_context, torch.randn(4)
    monkeypatch.setattr(cuda, "current_context", lambda: asked.append(1) or context())
    graph = as_if_on_gpu(lambda x: (x.cuda() + x.new_ones(4, device="cuda"),), x)
    with counting() as counts:
        assert torch.equal(compile_graph(graph, [x])(x)[0], x + 1)
    assert (allocations, asked, counts.fallbacks) == (["cuda:0"], [1], {})


class Generator:
    """Stands in for a GPU's."""

    def __init__(self, seed):
        self.initial_seed, self._offset = lambda: seed, 0

    def get_offset(self):
        return self._offset

    def set_offset(self, offset):
        assert offset % 4 == 0
        self._offset = offset


def test_random_numbers_follow_the_gpus_generator(request, monkeypatch):
    x, function, seed = torch.ones(32, device=WHERE), lambda x: (torch.rand_like(x),), torch.cuda.manual_seed
    if INTERPRETING:
        request.getfixturevalue("allocations")
        seed = lambda number: monkeypatch.setattr(torch.cuda, "default_generators", [Generator(number)])  # noqa: E731
    draw = compile_graph(as_if_on_gpu(function, x), [x]) if INTERPRETING else compiled(function)
    before = torch.get_rng_state()
    first, again, other = (seed(number) or [draw(x)[0].tolist() for _ in range(2)] for number in (1, 1, 2))
    assert first == again != other and first[0] != first[1] and torch.equal(torch.get_rng_state(), before)


def test_a_graph_with_a_result_on_the_cpu_says_why_it_falls_back(allocations):
    x = torch.randn(4)
    with counting() as counts:
        assert torch.equal(compile_graph(as_if_on_gpu(lambda x: (x + 1,), x, last="cpu"), [x])(x)[0], x + 1)
    assert ["current GPU" in name for name in counts.fallbacks] == [True] and not allocations


@pytest.mark.parametrize("fast", [torch.bfloat16, torch.float16])
def test_cudas_autocast_is_followed_and_not_the_cpus(allocations, fast):
    def function(x, weight):
        y = F.linear(x, weight)
        return y, y.softmax(-1), F.layer_norm(y, [4]), y.sum(0), y.sum(0, dtype=fast), y * 2

    x, weight = torch.randn(2, 4, 4)
    graph, y = as_if_on_gpu(function, x, weight), F.linear(x.to(fast), weight.to(fast))
    expected = y, y.float().softmax(-1), F.layer_norm(y.float(), [4]), y.float().sum(0), y.sum(0), y * 2
    with private.only_autocast_of("cuda", fast), counting() as counts:
        results = compile_graph(graph, [x, weight])(x, weight)
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs, 1e-2)
    assert not counts.fallbacks


@needs_gpu
def test_training_under_autocast():
    model = TinyGPT(width=64, depth=1, heads=2, vocab=50, length=32).to(WHERE)
    twin, batch = copy.deepcopy(model), torch.randint(50, (2, 2, 32), device=WHERE)
    with torch.autocast("cuda", torch.bfloat16), counting() as counts:
        losses = compiled(model)(*batch), twin(*batch)
    sum(losses).backward()
    assert_close(model.head.weight.grad, twin.head.weight.grad, 4e-2)
    assert not counts.fallbacks


@pytest.mark.parametrize("make", slow_when_interpreted([nn.LSTM, nn.GRU]))
def test_recurrent_layers_train(make):
    layer, x = make(8, 16).to(WHERE), torch.randn(3, 2, 8, device=WHERE)
    with torch._dynamo.config.patch(allow_rnn=True), counting() as counts:
        outputs = [run(x)[0] for run in (compiled(lambda x: layer(x), fullgraph=True), layer)]
        assert_same(*((y, torch.autograd.grad(y.sum(), list(layer.parameters()))) for y in outputs), tolerance=2e-3)
    assert not counts.fallbacks


@pytest.mark.parametrize("width", slow_when_interpreted([32]))
def test_a_vector_through_a_stack_of_weights(width):
    def function(x, weights):
        return torch._higher_order_ops.scan(lambda x, w: ((x @ w).tanh(), x.sum()), x, weights)[0]

    args = torch.randn(1, width, device=WHERE), torch.randn(3, width, width, device=WHERE) / 4
    assert_same(compiled(function)(*args), function(*args), tolerance=2e-3)

import json
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_module, distribute_tensor, init_device_mesh

import hilo
from hilo.frontends.torch import private
from hilo.frontends.torch.recording import memory
from hilo.passes.pipeline import Pipeline
from tests.support.torch_device import assert_same, compiled, counting


@pytest.fixture
def broken_passes(monkeypatch):
    def fail(*args, **kwargs):
        raise hilo.errors.InternalError("The pass fuse failed.")

    monkeypatch.setattr(Pipeline, "__call__", fail)


@pytest.mark.parametrize("training", [False, True])
def test_a_fault_in_hilo_warns_once_and_is_counted(broken_passes, training):
    run = compiled(lambda x: x.sin(), dynamic=True)
    with warnings.catch_warnings(record=True) as caught, counting() as counts:
        warnings.simplefilter("always", RuntimeWarning)
        for size in (3, 3, 4):
            x = torch.ones(size, requires_grad=training)
            assert_same(run(x), x.sin())
    [message] = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert all(part in message for part in ("test_fallbacks.py", "fuse failed", "report", "HILO_DUMP_DIR"))
    assert list(counts.fallbacks.values()) == [3]


def test_strict_mode_raises_a_fault(broken_passes, monkeypatch):
    monkeypatch.setenv("HILO_STRICT", "1")
    with pytest.raises(hilo.HiloError, match="fuse failed"):
        compiled(lambda x: x.sin())(torch.ones(1))


@pytest.mark.parametrize(("backend", "counted"), [("hilo", [1]), ("eager", [])])
def test_the_recompile_limit_is_counted(backend, counted):
    def function(x, name):
        return x + len(name)

    function.__code__ = function.__code__.replace(co_name=f"for_{backend}")
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=2), counting() as counts:
        for name in ("a", "bb", "ccc", "dddd"):
            assert torch.compile(function, backend=backend)(torch.zeros(()), name) == len(name)
    assert list(counts.fallbacks.values()) == counted and all("recompile limit" in name for name in counts.fallbacks)


def on_the_device(options):
    model, x = torch.nn.Linear(4, 4).to(hilo.device()), torch.ones(1, 4, device=hilo.device())
    assert_same(compiled(model, options=options)(x), model(x))


def on_dtensors(options):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        model, x = distribute_module(torch.nn.Linear(4, 4), mesh), distribute_tensor(torch.ones(1, 4), mesh)
        assert_same(compiled(model, options=options)(x).to_local(), model(x).to_local())
    finally:
        dist.destroy_process_group()


def with_changing_weights(options):
    model, x = torch.nn.Linear(4, 4), torch.ones(1, 4)
    run = compiled(model, options=options)
    for _ in range(4):
        model.weight.add_(1)
        found = run(x)
    assert_same(found, model(x))


@pytest.mark.parametrize(
    ("program", "option", "where"),
    [
        (on_the_device, "quantize", "hilo device"),
        (on_the_device, "freeze", "hilo device"),
        (on_dtensors, "quantize", "DTensors"),
        (with_changing_weights, "quantize", "keep changing, such as .*weight"),
    ],
)
@torch.no_grad()
def test_an_option_that_cannot_be_honoured_warns_or_raises(program, option, where, monkeypatch):
    options, message = {option: "int8" if option == "quantize" else True}, f"'{option}' has no effect on .*{where}"
    with pytest.warns(RuntimeWarning, match=message):
        program(options)
    monkeypatch.setenv("HILO_STRICT", "1")
    with pytest.raises(Exception, match=message):
        program(options)


SEEN = []


@torch.library.custom_op("hilo_tests::look", mutates_args=["total"], device_types="cpu")
def look(weight: torch.Tensor, passing: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    SEEN.append((weight.data_ptr(), weight.stride(), passing))
    total += 1
    return weight[0].clone()


look.register_fake(lambda weight, passing, total: weight[0].clone())


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_an_operator_in_eager_reads_its_operands_where_they_lie_and_may_keep_them(order):
    def function(weight, scale):
        total = weight * 2
        return look(weight.permute(order), weight * scale, total), total, weight * 2

    weight, run = torch.randn(8, 32, 128), compiled(function)
    SEEN.clear()
    found = [run(weight, torch.tensor(scale)) for scale in (3.0, 5.0)]
    assert [seen[:2] for seen in SEEN] == [(weight.data_ptr(), weight.permute(order).stride())] * 2
    assert_same([seen[2] for seen in SEEN], [weight * 3, weight * 5])
    assert_same(found[0], function(weight, 3))


@torch.library.custom_op("hilo_tests::mix", mutates_args=["first", "second"], device_types="cpu")
def mix(first: torch.Tensor, second: torch.Tensor, read: torch.Tensor, shift: int) -> torch.Tensor:
    # Torch itself resolves a lazy conjugate into new memory.
    SEEN.append([(x.data_ptr(), x.stride(), x.dtype) for x in (first, second, read) if not x.is_complex()])
    first += 1
    second *= 2
    return read.contiguous() + shift


mix.register_fake(lambda first, second, read, shift: read.new_empty(read.shape))

VIEWS = {
    "row": lambda x: x[1],
    "first rows": lambda x: x[:2],
    "columns": lambda x: x[:, 1::2].T,
    "diagonal": lambda x: x.diagonal(),
    "windows": lambda x: x.unfold(1, 3, 1),
    "expanded": lambda x: x[:, 2:3].expand(-1, 7),
    "bits": lambda x: x.view(torch.int32)[1:],
    "conjugate": lambda x: torch.view_as_complex(x[:, :4].unflatten(1, (2, 2))).conj(),
    "empty": lambda x: x[2:2],
}


@pytest.fixture
def small_operands_are_lent(monkeypatch):
    monkeypatch.setattr(memory, "_BORROWED_BYTES", 1)


@pytest.mark.usefixtures("small_operands_are_lent")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_an_operator_in_eager_reads_and_writes_views_where_they_lie(view, dynamic):
    def function(cache, other):
        return mix(cache[0], cache[1, :, 1:], VIEWS[view](other), 1 - other.shape[0]), cache.sum(0)

    run = compiled(function, dynamic=dynamic)
    for rows in (4, 5) if dynamic else (5, 5):
        cache, other = torch.randn(2, rows + 3, 3), torch.randn(rows, 6)
        before = cache.clone()
        SEEN.clear()
        with counting() as counts:
            found = run(cache, other), cache.clone()
        assert_same(found, (function(cache.copy_(before), other), cache))
        assert SEEN[0] == SEEN[1] and counts.fallbacks == {"hilo_tests.mix.default": 1}
    assert counts.compiles == 0


def overlapping(x):
    y = x * 3
    return mix(y[:2], y[1:], y.T, 0), y


def equal_twins(x):
    first, second, read = x * 3, x * 3, x * 3
    return mix(first, second, read, 0), first, second, read, x * 3


def one_tensor_thrice(x):
    y = x.T * 3
    return mix(y, y, y, 0), y


def constants(x):
    first, second = torch.zeros(3, 4), torch.tensor([1.0, 2.0, 3.0])
    return mix(first[1], second, x, 0), first, second


def resized(x):
    y = x[0] * 3
    y.resize_(4, 4).fill_(2)
    return mix(y[3], y[0], y[1:], 0), y


@pytest.mark.usefixtures("small_operands_are_lent")
@pytest.mark.parametrize("function", [overlapping, equal_twins, one_tensor_thrice, constants, resized])
@pytest.mark.parametrize("route", ["compile", "reference", "saved", "no swapping"])
def test_an_operator_in_eager_sees_the_memory_that_its_arguments_share(function, route, monkeypatch, tmp_path):
    x = torch.randn(3, 4)
    if route == "no swapping":
        monkeypatch.setattr(private, "CAN_SWAP_MEMORY", False)
    run, is_exported = compiled(function), route in ("reference", "saved")
    if is_exported:
        with pytest.warns(RuntimeWarning, match="needs torch"):
            run = hilo.compile(hilo.export(function, (x,)), target="cpu" if route == "saved" else route)
            if route == "saved":
                run.save(tmp_path / "saved.hilo")
                run = hilo.load_executable(tmp_path / "saved.hilo")
    for _ in range(2):
        found = run(x.numpy() if is_exported else x)
        assert_same(tuple(torch.as_tensor(y).contiguous() for y in found), tuple(y.contiguous() for y in function(x)))


@torch.library.custom_op("hilo_tests::counted", mutates_args=[])
def counted(x: torch.Tensor, power: int) -> torch.Tensor:
    SEEN.append(None)
    return x.contiguous() ** power * len(SEEN)


counted.register_fake(lambda x, power: x.new_empty(x.shape))
counted.register_autograd(
    lambda ctx, gradient: (gradient * counted(ctx.saved_tensors[0], ctx.power - 1), None),
    setup_context=lambda ctx, inputs, output: (ctx.save_for_backward(inputs[0]), setattr(ctx, "power", inputs[1])),
)


@pytest.mark.parametrize("route", ["compile", "device"])
def test_a_custom_operator_for_every_device_runs_at_every_call(route):
    def function(x):
        return counted(x.cos()[1:, ::2], len(x)).sum() + (counted(x.detach(), 1) - counted(x.detach(), 1)).sum()

    def history(run, device):
        SEEN.clear()
        inputs = (torch.arange(n * 7.0).view(n, 7).to(device).requires_grad_() for n in (3, 3, 4))
        return [(y := run(x), torch.autograd.grad(y, x)) for x in inputs]

    found = history(function, hilo.device()) if route == "device" else history(compiled(function, dynamic=True), "cpu")
    assert_same(found, history(function, "cpu"))


@torch.library.custom_op("hilo_tests::replace", mutates_args=["out"])
def replace(out: torch.Tensor, x: torch.Tensor) -> None:
    SEEN.append(x.numpy())
    out.set_(x + 1)


def test_an_operator_may_keep_an_array_and_give_its_argument_new_memory():
    def function(x, size):
        replace(out := x.new_zeros(size), x * 2)
        return out * 3

    run, inputs = compiled(function), torch.arange(6.0).view(3, 2)
    SEEN.clear()
    assert_same(([run(x, 2) for x in inputs], torch.from_numpy(np.stack(SEEN))), (list(inputs * 6 + 3), inputs * 2))
    with pytest.raises(hilo.HiloError, match=r"test_fallbacks.py.*replace.* resized an argument to \[2\]"):
        run(inputs[0], 5)


def test_a_call_of_the_first_release_writes_no_operand():
    config = {"operator": "hilo_tests.look.default", "runs_on": "cpu", "source": None}
    config["arguments"] = [{"tensor": [1, 0]}, {"tensor": [0, 1]}, {"tensor": [0, 1]}]
    run = hilo.compile(
        hilo.parse(f"""
        x = f32[2,3] parameter(0)
        ROOT y = (f32[2], f32[2,3]) custom-call(x, x, x), custom_call_target="hilo.torch.eager",
            backend_config={json.dumps(json.dumps(config))}
        """)
    )
    x = torch.arange(6.0).view(2, 3)
    assert_same([*map(torch.from_numpy, run(x.numpy())), x[0]], [torch.tensor([0.0, 3]), x + 1, torch.arange(3.0)])


def test_lapacks_status_returns_to_python_only_to_raise():
    run, good = compiled(lambda x: torch.linalg.cholesky(x * 2), dynamic=True), torch.eye(6).repeat(2, 1, 1) + 0.5
    with counting() as counts:
        assert_same(run(good), torch.linalg.cholesky(good * 2))
    assert counts.fallbacks == {"aten.linalg_cholesky_ex.default": 1}
    good[1, 3, 3] = -1
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1.* minor of order 4"):
        run(good)


@pytest.mark.parametrize("name", ["svdvals", "eigvalsh"])
def test_spectra_alone_need_no_vectors(name):
    function, x = getattr(torch.linalg, name), torch.randn(9, 9)
    run = compiled(lambda x: function(x))
    run(x)
    with torch.profiler.profile(record_shapes=True) as profile:
        assert torch.equal(run(x), function(x))
    calls = [event.concrete_inputs for event in profile.events() if event.name.startswith("aten::_linalg_")]
    assert calls and calls[: len(calls) // 2] == calls[len(calls) // 2 :]

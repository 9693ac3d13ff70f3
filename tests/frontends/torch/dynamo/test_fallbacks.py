import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_module, distribute_tensor, init_device_mesh

import hilo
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

"""Quantised programs stay near the float ones, and the interpreter stays their oracle."""

import numpy as np
import pytest
import torch
from torch import nn

import hilo
from hilo.hlo import ops
from hilo.passes.options import CompileOptions
from hilo.passes.pipeline import quantization
from tests.support.cpu import kernels_of

BOUNDS = {"int8": 0.025, "int4": 0.2}
each_width = pytest.mark.parametrize("quantize", BOUNDS)


class Calls(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *args):
        return self.function(self, *args)


def mlp():
    layers = nn.LayerNorm(96), nn.Linear(96, 200), nn.GELU(), nn.Linear(200, 70)
    return nn.Sequential(*layers), torch.randn(3, 11, 96)


def convolutions():
    layers = [nn.Conv2d(6, 32, 5, 2, 2), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=2, dilation=2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(64, 32, 1, 2), nn.ConvTranspose2d(32, 32, 4, 2)), torch.randn(2, 6, 14, 17)


def tied():
    model = Calls(lambda m, ids: m.norm(m.table(ids)) @ m.table.weight.T, table=nn.Embedding(4100, 128))
    model.norm = nn.LayerNorm(128)
    model.table.weight.data += torch.randn(128)
    return model, torch.randint(4100, (2, 5))


MODELS = {
    "mlp": mlp,
    "one row": lambda: (nn.Linear(256, 96), torch.randn(256)),
    "convolutions": convolutions,
    "sequence": lambda: (nn.Conv1d(32, 40, 3), torch.randn(2, 32, 30)),
    "tied": tied,
    "table": lambda: (nn.Embedding(16400, 260), torch.randint(16400, (3, 4))),
    "weights first": lambda: (Calls(lambda m, x: m.w @ x, w=torch.randn(48, 64)), torch.randn(2, 64, 9)),
    "experts": lambda: (Calls(lambda m, x: x @ m.w, w=torch.randn(3, 64, 48)), torch.randn(3, 9, 64)),
    "heads": lambda: (
        Calls(lambda m, x: torch.tensordot(x, m.w, ([1, 3], [2, 0])), w=torch.randn(16, 40, 4)),
        torch.randn(2, 4, 5, 16),
    ),
    "shared": lambda: (
        Calls(lambda m, x: m.a(m.a(x).tanh()) + m.b(x), a=nn.Linear(64, 64), b=nn.Linear(64, 64)),
        torch.randn(7, 64),
    ),
}


def error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def built(name):
    torch.manual_seed(0)
    model, x = MODELS[name]()
    return model.eval().requires_grad_(False), x


def decisions(module, quantize="int8"):
    found = []
    quantization(CompileOptions(quantize=quantize), found.append)(module)
    return found


@each_width
@pytest.mark.parametrize("name", MODELS)
def test_results_stay_near_floats_and_agree_with_the_interpreter(name, quantize):
    model, x = built(name)
    module = hilo.export(model, (x,))
    assert all(decision.bits for decision in decisions(module, quantize))
    native, reference = (hilo.compile(module, name, quantize=quantize)(x.numpy()) for name in ("cpu", "reference"))
    assert 1e-4 < error(native, model(x).numpy()) < BOUNDS[quantize]
    assert error(native, reference) < 2e-3


@each_width
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_compile_serves_every_size_and_rows_ignore_their_neighbours(quantize, dtype):
    model, x = built("mlp")
    model, x = model.to(dtype), x.to(dtype)
    compiled, before = (
        torch.compile(model, backend="hilo", dynamic=True, options={"quantize": quantize}),
        hilo.metrics(),
    )
    first = compiled(x)
    assert 1e-4 < error(first.float(), model(x).float().numpy()) < BOUNDS[quantize]
    for batch, length in (2, 7), (5, 60):
        larger = 100 * torch.randn(batch, length, 96, dtype=dtype)
        larger[1, :5] = x[0, :5]
        torch.testing.assert_close(compiled(larger)[1, :5], first[0, :5], rtol=0, atol=0)
    assert hilo.metrics().compiles == before.compiles + 1


def test_an_image_ignores_its_neighbours():
    model, x = built("convolutions")
    run, other = hilo.compile(hilo.export(model, (x,)), quantize="int8"), x.numpy().copy()
    other[1] *= 1000
    np.testing.assert_array_equal(run(other)[0], run(x.numpy())[0])


@each_width
@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_special_activations(target, quantize):
    model, x = nn.Linear(64, 48).requires_grad_(False), torch.randn(7, 64)
    x[0, 3], x[1, 4], x[2, 5], x[3], x[4], x[5] = np.nan, np.inf, -np.inf, 0, x[4] * 1e37, x[5] * 1e-28
    y = hilo.compile(hilo.export(model, (x,)), target, quantize=quantize)(x.numpy())
    assert np.isnan(y[0]).all() and not np.isfinite(y[1:3]).any()
    np.testing.assert_array_equal(y[3], model.bias)
    for row in range(4, 7):
        assert error(y[row], model(x)[row].double().numpy()) < BOUNDS[quantize]


def test_an_outlying_feature_does_not_coarsen_the_rest():
    model, x = nn.Linear(256, 64, bias=False).requires_grad_(False), torch.randn(20, 256)
    x[:, 7], model.weight[:, 7] = 60, 0
    y = hilo.compile(hilo.export(model, (x,)), quantize="int8")(x.numpy())
    assert error(y, model(x).numpy()) < 0.02  # Rounded as they are, the others would be off by 0.14.


@pytest.mark.parametrize("name", ["mlp", "convolutions", "table"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_named(name, value):
    model, x = built(name)
    path, weight = [(path, w) for path, w in model.named_parameters() if w.ndim > 1][-1]
    weight.view(-1)[5] = value
    with pytest.raises(hilo.HiloError, match=f"The weight .*{path.replace('.', '.+')}.* is not finite"):
        hilo.compile(hilo.export(model, (x,)), quantize="int8")
    torch.compiler.reset()  # At its recompile limit, Dynamo would run the model in eager.
    with pytest.raises(Exception, match=f"The weight .*{path.replace('.', '.+')}.* is not finite"):
        torch.compile(model, backend="hilo", options={"quantize": "int8"})(x)


@pytest.mark.parametrize("value", ["int3", "INT8", 8, True, ["int8"]])
def test_other_values_are_refused_with_the_choices(value):
    with pytest.raises(hilo.HiloError, match="'int8', 'int4' or None"):
        hilo.compile(hilo.parse("x = f32[2] parameter(0)"), quantize=value)


@pytest.mark.parametrize(
    ("model", "x", "reason"),
    [
        (nn.Linear(64, 2), torch.ones(3, 64), "too small"),
        (Calls(lambda m, x: x @ x.T), torch.ones(64, 64), "not constant"),
        (nn.Conv2d(64, 64, 3, groups=64), torch.ones(1, 64, 5, 5), "grouped"),
        (nn.Embedding(100, 64), torch.ones(3, dtype=torch.int64), "small"),
    ],
)
def test_what_is_left_in_float_has_a_reason(model, x, reason):
    module = hilo.export(model, (x,))
    [decision] = decisions(module)
    assert decision.bits is None and reason in decision.reason
    np.testing.assert_array_equal(hilo.compile(module, quantize="int8")(x.numpy()), hilo.compile(module)(x.numpy()))


def test_activations_are_scaled_once_where_they_are_made_and_rescaled_behind_the_product():
    parts = {"norm": nn.LayerNorm(64), "a": nn.Linear(64, 64), "b": nn.Linear(64, 96)}
    model = Calls(lambda m, x: (m.a(y := m.norm(x)).relu(), m.b(y)), **parts)
    scaling, *products = kernels_of(
        str(hilo.compile(hilo.export(model, (torch.ones(20, 64),)), quantize="int8").module)
    )
    assert {"rsqrt", "hadamard"} <= set(scaling)
    assert len(products) == 2 and all({"dot", "convert", "fma"} <= set(kernel) for kernel in products)


def arrived(scale_dims):
    codes, scale = torch.randint(-128, 128, (64, 48), dtype=torch.int8), torch.rand(scale_dims) + 0.5
    return lambda x: x @ (codes * scale), codes, torch.randn(9, 64)


def test_weights_that_arrive_quantised_keep_their_numbers():
    function, codes, x = arrived((48,))
    executable = hilo.compile(hilo.export(function, (x,)), quantize="int8")
    [dot] = (node for node in executable.module.instructions if isinstance(node.op, ops.Dot))
    np.testing.assert_array_equal(dot.operands[1].op.literal.array, codes.T)
    assert 1e-4 < error(executable(x.numpy()), function(x).numpy()) < 0.01


@pytest.mark.parametrize(("scale_dims", "quantize"), [((48,), None), ((64, 1), None), ((64, 1), "int8")])
def test_other_arrivals_are_decoded_inside_the_product_and_lose_nothing(scale_dims, quantize):
    function, _, x = arrived(scale_dims)
    executable = hilo.compile(hilo.export(function, (x,)), quantize=quantize)
    [kernel] = kernels_of(str(executable.module))
    assert {"convert", "dot"} <= set(kernel)
    assert error(executable(x.numpy()), function(x).numpy()) < 1e-6


def test_what_a_vocabularys_rows_have_in_common_costs_no_precision():
    torch.manual_seed(0)
    head, common, x = nn.Linear(160, 1 << 14, bias=False), torch.randn(160), torch.randn(5, 160)
    plain = error(hilo.compile(hilo.export(head, x), quantize="int8")(x), head(x).numpy(force=True))
    own = head(x).detach().norm()
    head.weight.data += torch.randn(1 << 14, 1) * common
    lost = torch.from_numpy(hilo.compile(hilo.export(head, x), quantize="int8")(x)) - head(x).detach()
    assert lost.norm() / own < 1.2 * plain


@pytest.mark.parametrize(
    ("before", "is_rectified"),
    [
        (nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1)), True),
        (nn.ReLU6(), True),
        (nn.Threshold(0, -1), False),
        (nn.Threshold(-1, 0), False),
        (nn.Hardtanh(-1, 6), False),
        (nn.Sequential(nn.ReLU(), nn.ConstantPad2d(2, -1)), False),
    ],
)
def test_only_activations_that_are_never_negative_lose_their_top_bit(before, is_rectified):
    torch.manual_seed(0)
    model, x = nn.Sequential(before, nn.Conv2d(32, 32, 3, padding=1)), torch.randn(1, 32, 8, 8)
    executable = hilo.compile(hilo.export(model, x), quantize="int8")
    assert (" and(" in str(executable.module)) == is_rectified
    assert error(executable(x), model(x).numpy(force=True)) < BOUNDS["int8"]

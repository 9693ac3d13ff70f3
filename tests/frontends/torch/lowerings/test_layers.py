import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hilo
from tests.support.parity import assert_matches_eager
from tests.support.torch_device import assert_same

PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


def assert_exports(layer, call):
    x = torch.randn(2, 5, 8)
    with torch.no_grad():
        for parameter in layer.eval().parameters():
            parameter.normal_(0, 0.5)
        module, expected = hilo.export(lambda x: call(layer, x), [x]), call(layer, x)
    assert_same(tuple(map(torch.tensor, hilo.compile(module)(x))), expected)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_encoder_layer(options):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **options)
    assert_exports(layer, lambda layer, x: (layer(x), layer(x, None, PADDING), layer(x, CAUSAL, PADDING)))


@pytest.mark.parametrize(
    "options", [{"key_padding_mask": PADDING}, {"attn_mask": CAUSAL, "average_attn_weights": False}]
)
def test_multi_head_attention(options):
    assert_exports(nn.MultiheadAttention(8, 2, batch_first=True), lambda layer, x: layer(x, x, x, **options))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False, "proj_size": 3}]
)
def test_lstm(options):
    def call(layer, x):
        outputs, state = layer(x)
        return outputs, *state

    assert_exports(nn.LSTM(8, 6, **options), call)


@pytest.mark.parametrize("ends", [[3, 3, 4, 20], [0, 0, 0, 20], [20, 20, 20, 20]])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_products_and_their_gradients(ends, transposed):
    def function(x, weights, ends):
        x, weights = x.requires_grad_(), weights.requires_grad_()
        y = F.grouped_mm(weights, x.mT, offs=ends) if transposed else F.grouped_mm(x, weights.mT, offs=ends)
        return y, torch.autograd.grad(y.sin().sum(), [x, weights])

    assert_matches_eager(function, torch.randn(20, 8), torch.randn(4, 12, 8), torch.tensor(ends, dtype=torch.int32))

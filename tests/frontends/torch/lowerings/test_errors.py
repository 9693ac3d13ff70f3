"""What eager refuses, though torch's meta kernels accept it, is refused on the device with the same error."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.parity import on_device

INDEXERS = {
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x),
    "take": lambda x, i: x[0].take(i),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
}


def assert_raises_as_eager(function, *args):
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(*args)
    with pytest.raises(eager.type):
        on_device(function, *args)


@pytest.mark.parametrize("position", [3, -4, 2**40])
@pytest.mark.parametrize("name", INDEXERS)
def test_index_out_of_range(name, position):
    assert_raises_as_eager(INDEXERS[name], torch.ones(3, 3), torch.tensor([0, position]))


@pytest.mark.parametrize(
    "function",
    [
        lambda n: n // n,
        lambda n: n % 0,
        lambda n: n.fmod(n),
        lambda n: F.binary_cross_entropy(n.float(), n / 2),
        lambda n: torch.bernoulli(n.float()),
        lambda n: torch.multinomial(n - 1.0, 1),
        lambda n: torch.multinomial(n, 1),
        lambda n: n.float().uniform_(3.0, -1.0),
        lambda n: n.float().bernoulli_(1.5),
        lambda n: torch.complex(n.float(), n.double()),
        lambda n: n.expand(3, 3).index_add(0, n, n[:, None]),
        lambda n: n.masked_scatter(n > 0, n[:1]),
        lambda n: torch.repeat_interleave(n, output_size=2),
    ],
)
def test_invalid_values(function):
    assert_raises_as_eager(function, torch.arange(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1:].add_(x[:-1]),
        lambda x: torch.neg(x[1:], out=x[:-1]),
        lambda x: torch.cat([x[:2], x[:1]], out=x),
        lambda x: torch.index_select(x, 0, x[0].long(), out=x),
        lambda x: x.index_add_(0, x[0].long(), x),
        lambda x: torch.mm(x, x, out=x.double()),
        lambda x: torch.softmax(x, 0, out=x.double()),
    ],
)
def test_invalid_destinations(function):
    assert_raises_as_eager(function, torch.ones(3, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cumsum(x, 0, out=x),
        lambda x: torch.mul(x[0], 2, out=x[1]),
        lambda x: torch.add(x, x, out=x.double()),
        lambda x: torch.floor_divide(x.long(), x.long(), out=x),
    ],
)
def test_unusual_destinations_that_eager_accepts(function):
    x = torch.arange(1.0, 7).view(2, 3)
    torch.testing.assert_close(on_device(function, x), [function(x.clone())])

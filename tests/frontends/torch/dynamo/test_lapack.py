"""Factorisations that a compiled graph asks of torch's LAPACK without returning to Python."""

import pytest
import torch
from torch import linalg

from hilo.frontends.torch.lowerings.operators.tiny_systems import factors_the_transpose
from hilo.frontends.torch.tracing import lapack
from tests.support.torch_device import assert_same, compiled, counting

pytestmark = pytest.mark.skipif(not lapack._address("sgetrf"), reason="this build of torch hides its LAPACK")

FUNCTIONS = {
    "cholesky": lambda a, b: linalg.cholesky(a @ a.mT),
    "upper cholesky": lambda a, b: linalg.cholesky(a @ a.mT, upper=True) @ b,
    "inverse": lambda a, b: linalg.inv(a.mT),
    "determinant": lambda a, b: linalg.det(a / 5),
    "log-determinant": lambda a, b: linalg.slogdet(a.mT)[1],
    "solve": lambda a, b: linalg.solve(a, b),
    "solve for vectors": lambda a, b: linalg.solve(a.mT, b[..., 0]),
}


def operands(batch, dtype=torch.float32):
    torch.manual_seed(0)
    return (torch.randn(*batch, 7, 7) + 5 * torch.eye(7)).flip(-2).to(dtype), torch.randn(*batch, 7, 3, dtype=dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("batch", "dtype"), [((), torch.float32), ((2, 3), torch.float64)])
def test_values_strides_and_gradients(name, batch, dtype):
    leaves = [x.requires_grad_() for x in operands(batch, dtype)]

    def results(function):
        y = function(*leaves)
        return y, y.stride(), torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True)

    with counting() as counts:
        assert_same(results(compiled(FUNCTIONS[name])), results(FUNCTIONS[name]), 1e-4)
    assert not counts.fallbacks or ("solve" in name and factors_the_transpose(torch.ops.aten._linalg_solve_ex))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: linalg.lu_factor(a[:, :5]),
        lambda a, b: linalg.lu_solve(*linalg.lu_factor(a), b, adjoint=True),
        lambda a, b: linalg.lu_solve(*linalg.lu_factor(a), b.mT, left=False),
        lambda a, b: linalg.solve(a, b[0]),
        lambda a, b: linalg.solve(a, b[..., :0]),
        lambda a, b: linalg.inv(a.cfloat()),
        lambda a, b: linalg.cholesky_ex(a).info,
    ],
)
def test_other_calls_agree_whichever_way_they_go(function):
    assert_same(compiled(function)(*operands([2])), function(*operands([2])), 1e-4)


def test_errors():
    a, b = operands([3])
    a[1, :, 2] = 0
    with pytest.raises(linalg.LinAlgError, match=r"Batch element 1.*singular"):
        compiled(FUNCTIONS["solve"])(a, b)
    with pytest.raises(RuntimeError, match="Pivots"):
        compiled(lambda *x: linalg.lu_solve(*x))(a, torch.full([3, 7], 10**9, dtype=torch.int32), b)

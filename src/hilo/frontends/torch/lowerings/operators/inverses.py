"""Inverses of tiny matrices, such as the transforms of points in space. Larger ones are left to LAPACK."""

from hilo.frontends.torch.lowerings.array import Array
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.table import aten, decline_if, lowering
from hilo.hlo.dtypes import DType
from hilo.hlo.formula import Formula
from hilo.hlo.special.tiny_matrices import LARGEST_SIDE, array, elements, lu, lu_solve


@lowering(aten.linalg_inv_ex)
def inverse(c: Context, a: Array, check_errors: bool) -> list[Array]:
    side = a.dims[-1]
    decline_if(check_errors or a.dtype not in (DType.F32, DType.F64) or side not in range(1, LARGEST_SIDE + 1))
    factors, pivots, status = lu(elements(Formula(c, a.node)))
    identity = [[x.like(i == j) for j, x in enumerate(row)] for i, row in enumerate(factors)]
    return [Array(c, x.node) for x in (array(lu_solve(factors, pivots, identity)), status)]

"""LU, inverses and solves of tiny matrices, such as transforms of points in space. Larger ones are left to LAPACK."""

from functools import cache
from typing import Any

import torch

from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings.array import Array
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.table import aten, decline_if, lowering
from hilo.hlo.dims import hint
from hilo.hlo.dtypes import DType
from hilo.hlo.formula import Formula
from hilo.hlo.special.tiny_matrices import LARGEST_SIDE, Matrix, array, elements, lu, lu_solve, vector


@cache
def factors_the_transpose(packet: Any) -> bool:
    """Of a contiguous matrix. Releases of torch differ, and a gradient reads the factors as its release leaves them."""
    with private.without_modes():
        a = torch.tensor([[1.0, 2.0], [3.0, 5.0]], device=private.CPU)
        results = packet(a, a) if packet is aten._linalg_solve_ex else packet(a)
        return not any(torch.equal(x, torch.linalg.lu_factor(a)[0]) for x in results if x.dtype is a.dtype)


def checked_pivots(c: Context, pivots: Array) -> Array:
    size = pivots.dims[-1]
    c.raise_if((pivots < 1) | (pivots > size), RuntimeError, f"Pivots given to lu_solve must all be from 1 to {size}.")
    return pivots.clamp(1, size)


def _elements(x: Array) -> Matrix:
    is_tiny = all(hint(side) in range(1, LARGEST_SIDE + 1) for side in x.dims[-2:])
    decline_if(x.dtype not in (DType.F32, DType.F64) or not is_tiny)
    return elements(Formula(x.builder, x.node))


def _arrays(*formulas: Formula) -> list[Array]:
    return [Array(x.b, x.node) for x in formulas]


@lowering(aten.linalg_lu_factor_ex)
def factorise(c: Context, a: Array, pivot: bool, check_errors: bool) -> list[Array]:
    decline_if(check_errors or not pivot)
    factors, pivots, status = lu(_elements(a))
    return _arrays(array(factors), vector(pivots), status)


@lowering(aten.linalg_lu_solve)
def solve_factorised(c: Context, factors: Array, pivots: Array, b: Array, left: bool, adjoint: bool) -> Array:
    decline_if(not left or b.dims[:-1] != factors.dims[:-1] or pivots.dims != factors.dims[:-1])
    matrix, columns = _elements(factors), _elements(b)
    rows = [row for [row] in elements(Formula(c, checked_pivots(c, pivots).unsqueeze(-1).node))]
    return _arrays(array(lu_solve(matrix, rows, columns, adjoint)))[0]


@lowering(aten.linalg_inv_ex)
def inverse(c: Context, a: Array, check_errors: bool) -> list[Array]:
    decline_if(check_errors)
    factors, pivots, status = lu(_elements(a))
    identity = [[x.like(i == j) for j, x in enumerate(row)] for i, row in enumerate(factors)]
    return _arrays(array(lu_solve(factors, pivots, identity)), status)


@lowering(aten._linalg_solve_ex)
def solve(c: Context, a: Array, b: Array, left: bool, check_errors: bool) -> list[Array]:
    b = b.unsqueeze(-1) if b.dims == a.dims[:-1] else b
    decline_if(check_errors or not left or b.dims[:-1] != a.dims[:-1] or factors_the_transpose(aten._linalg_solve_ex))
    factors, pivots, status = lu(_elements(a))
    return _arrays(array(lu_solve(factors, pivots, _elements(b))), array(factors), vector(pivots), status)

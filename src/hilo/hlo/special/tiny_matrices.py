"""LU and triangular solves of many tiny matrices, as arithmetic on vectors that have one element of each matrix.

A call to LAPACK costs far more than a tiny matrix's few operations.
"""

from typing import TypeAlias

from hilo.hlo import ops
from hilo.hlo.dims import concrete
from hilo.hlo.dtypes import DType
from hilo.hlo.formula import Formula, stack, where

LARGEST_SIDE = 4
"""The code grows with its cube."""

Matrix: TypeAlias = list[list[Formula]]


def _stored(x: Formula) -> Formula:
    """Fused with what is around it, the work would be vectorised along a matrix's rows, not along the batch."""
    return x.wrap(x.b.emit(ops.OptimizationBarrier(), x.node))


def elements(x: Formula) -> Matrix:
    *batch, rows, columns = x.dims
    x = _stored(x.transpose([len(batch), len(batch) + 1, *range(len(batch))]))
    return [[x[i, j] for j in range(concrete(columns))] for i in range(concrete(rows))]


def vector(elements: list[Formula]) -> Formula:
    return stack(elements, 0).transpose([*range(1, len(elements[0].dims) + 1), 0])


def array(a: Matrix) -> Formula:
    return _stored(stack([stack(row, 0) for row in a], 0)).transpose([*range(2, len(a[0][0].dims) + 2), 0, 1])


def transposed(a: Matrix) -> Matrix:
    return list(map(list, zip(*a)))


def lu(a: Matrix) -> tuple[Matrix, list[Formula], Formula]:
    """With partial pivoting. As in LAPACK, rows count from 1, and the status names the first pivot that is zero."""
    a, zero = list(map(list, a)), a[0][0].like(0).to(DType.S32)
    pivots, status = [], zero
    for k in range(min(len(a), len(a[0]))):
        largest, chosen, below = abs(a[k][k]), zero.like(k + 1), range(k + 1, len(a))
        for i in below:
            is_larger = abs(a[i][k]) > largest
            largest, chosen = where(is_larger, abs(a[i][k]), largest), where(is_larger, i + 1, chosen)
        _swap_rows(a, k, chosen)
        is_singular = a[k][k].eq(0)
        pivots.append(chosen)
        status = where(is_singular & status.eq(0), k + 1, status)
        for i in below:
            factor = a[i][k] / where(is_singular, 1, a[k][k])
            a[i][k:] = factor, *(x - factor * y for x, y in zip(a[i][k + 1 :], a[k][k + 1 :]))
    return a, pivots, status


def _swap_rows(a: Matrix, k: int, pivot: Formula) -> None:
    for i in range(k + 1, len(a)):
        swaps, pairs = pivot.eq(i + 1), list(zip(a[k], a[i]))
        a[k], a[i] = [where(swaps, y, x) for x, y in pairs], [where(swaps, x, y) for x, y in pairs]


def substitute(a: Matrix, x: Matrix, is_lower: bool, has_unit_diagonal: bool) -> Matrix:
    """Solves with one triangle of `a`."""
    x, order = list(x), list(range(len(a)))[:: 1 if is_lower else -1]
    for step, i in enumerate(order):
        for k in order[:step]:
            x[i] = [y - a[i][k] * known for y, known in zip(x[i], x[k])]
        if not has_unit_diagonal:
            x[i] = [y / a[i][i] for y in x[i]]
    return x


def lu_solve(factors: Matrix, pivots: list[Formula], x: Matrix, is_transposed: bool = False) -> Matrix:
    if is_transposed:
        factors = transposed(factors)
        x = substitute(factors, substitute(factors, x, True, False), False, True)
        for k in reversed(range(len(pivots))):
            _swap_rows(x, k, pivots[k])
        return x
    x = list(x)
    for k, pivot in enumerate(pivots):
        _swap_rows(x, k, pivot)
    return substitute(factors, substitute(factors, x, True, True), False, False)

"""Factorisations as native calls to torch's own LAPACK. A return to Python takes as long as one of 200 rows does.

Only a graph of `torch.compile` has them, and only for real matrices of known sizes on the CPU. Each call is made for
its sizes, so a device's program would be compiled again for every new one; and a saved file could not name the library.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from hilo.frontends.custom_calls.lapack import target_for
from hilo.frontends.custom_calls.lapack.call import MatrixMemory, RoutineCall
from hilo.frontends.custom_calls.lapack.routines import ROUTINES, Arguments
from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings import Context, Lowering
from hilo.frontends.torch.lowerings.array import Array, where
from hilo.frontends.torch.lowerings.operators.tiny_systems import checked_pivots, factors_the_transpose
from hilo.frontends.torch.lowerings.table import aten, decline_if
from hilo.hlo import ops
from hilo.hlo.dims import minimum
from hilo.hlo.dtypes import DType
from hilo.hlo.registry import provide_custom_call
from hilo.hlo.shape import Layout, Shape

LAPACK_CALLS: dict[Any, Lowering] = {}
_PREFIXES = {DType.F32: "s", DType.F64: "d"}


def _calls(packet: Any) -> Callable[[Callable[..., Any]], Any]:
    return lambda rule: LAPACK_CALLS.setdefault(packet.default, Lowering(rule)).rule


def _getrs(c: RoutineCall) -> Arguments:
    factors, pivots = c.operand(0, c.m, c.m), c.operand(1, c.m, dtype=DType.S32)
    return (
        c.letter("trans", "NT"),
        c.m,
        c.n,
        factors,
        c.m,
        pivots,
        c.updated(2, 0, c.m, c.n),
        c.m,
        MatrixMemory(DType.S32, 1),
    )


@cache
def _address(name: str) -> int:
    """0 if this build of torch hides it."""
    function = getattr(ctypes.CDLL(private.EXTENSION_PATH), f"{name}_", None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


def _call(stem: str, options: dict[str, str], *operands: Array, vectors: tuple[int, ...] = ()) -> list[Array]:
    """The last operand's new matrices, then integers: a vector of them or one, for each of `vectors` that is 1 or 0."""
    x, rank = operands[-1], operands[-1].rank
    decline_if(x.dtype not in _PREFIXES or any(y.node.shape.symbols or 0 in y.dims for y in operands))
    name = _PREFIXES[x.dtype] + stem
    decline_if(not _address(name))
    provide_custom_call(
        target := f"hilo.torch.{name}", target_for(name, (ROUTINES | {"getrs": _getrs})[stem], _address)
    )
    by_columns = Layout((rank - 2, rank - 1, *reversed(range(rank - 2))))
    given = tuple(
        y.node.shape.with_layout(by_columns if y.rank == rank else Layout.row_major(y.rank)) for y in operands
    )
    integers = (Shape(DType.S32, (*x.dims[:-2], *[minimum(*x.dims[-2:])] * count)) for count in vectors)
    config = ", ".join(f"{option} = {ord(letter)}" for option, letter in options.items())
    call = ops.CustomCall(target, Shape.tuple_of([given[-1], *integers]), config, operand_layout_constraints=given)
    return operands[0].emit(call, *operands[1:]).unpack()


def _solved(factors: Array, pivots: Array, b: Array, is_transposed: bool = False) -> Array:
    decline_if(b.dims[:-1] != factors.dims[:-1] or pivots.dims != factors.dims[:-1] or b.dtype is not factors.dtype)
    return _call("getrs", {"trans": "NT"[is_transposed]}, factors, pivots, b)[0]


@_calls(aten.linalg_cholesky_ex)
def cholesky(c: Context, a: Array, upper: bool, check_errors: bool) -> list[Array]:
    decline_if(check_errors)
    factor, status = _call("potrf", {"uplo": "LU"[upper]}, a, vectors=(0,))
    rows, columns = factor.positions(-2), factor.positions(-1)
    return [where(rows <= columns if upper else rows >= columns, factor, 0), status]


@_calls(aten.linalg_lu_factor_ex)
def lu(c: Context, a: Array, pivot: bool = True, check_errors: bool = False) -> list[Array]:
    decline_if(check_errors or not pivot)
    return _call("getrf", {}, a, vectors=(1, 0))


@_calls(aten.linalg_lu_solve)
def lu_solve(c: Context, factors: Array, pivots: Array, b: Array, left: bool, adjoint: bool) -> Array:
    decline_if(not left)
    return _solved(factors, checked_pivots(c, pivots), b, adjoint)


@_calls(aten.linalg_inv_ex)
def inverse(c: Context, a: Array, check_errors: bool) -> list[Array]:
    factors, pivots, status = lu(c, a, True, check_errors)
    return [_solved(factors, pivots, a.like(a.positions(-2).eq(a.positions(-1)))), status]


@_calls(aten._linalg_solve_ex)
def solve(c: Context, a: Array, b: Array, left: bool, check_errors: bool) -> list[Array]:
    decline_if(not left or factors_the_transpose(aten._linalg_solve_ex))
    factors, pivots, status = lu(c, a, True, check_errors)
    return [_solved(factors, pivots, b.unsqueeze(-1) if b.dims == a.dims[:-1] else b), factors, pivots, status]

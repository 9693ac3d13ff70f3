"""Replaces JAX's calls to LAPACK on many tiny matrices with arithmetic."""

import math

from hilo.frontends.custom_calls.config import numbers_in
from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.formula import Formula
from hilo.hlo.module import Instruction, Module
from hilo.hlo.special.tiny_matrices import LARGEST_SIDE, Matrix, array, elements, lu, substitute, transposed, vector
from hilo.passes.rewrite import rewrite_module
from hilo.reference.values import sizes_of

_FEWEST_MATRICES = 128
_LU, _SOLVE = (tuple(f"lapack_{prefix}{stem}_ffi" for prefix in "sd") for stem in ("getrf", "trsm"))


def unroll_tiny_matrices(module: Module) -> Module:
    """For a module that JAX has just lowered, whose calls are well formed."""
    return rewrite_module(module, _unroll) if any(map(_is_tiny, module.instructions)) else module


def _is_tiny(node: Instruction) -> bool:
    if not (isinstance(node.op, ops.CustomCall) and node.op.custom_call_target in _LU + _SOLVE):
        return False
    *batch, rows, columns = sizes_of(node.operands[-1].shape.dims)
    return 0 < rows <= LARGEST_SIDE and 0 < columns <= LARGEST_SIDE and math.prod(batch) >= _FEWEST_MATRICES


def _unroll(b: Builder, node: Instruction) -> Instruction | None:
    if not (isinstance(node.op, ops.CustomCall) and _is_tiny(node)):
        return None
    matrices = [elements(Formula(b, x)) for x in node.operands]
    if node.op.custom_call_target in _LU:
        factors, pivots, status = lu(*matrices)
        return b.pack(x.node for x in (array(factors), vector(pivots), status))
    return array(_solve(matrices[0], matrices[1], {k: chr(int(x)) for k, x in numbers_in(node.op).items()})).node


def _solve(a: Matrix, x: Matrix, options: dict[str, str]) -> Matrix:
    """A solve from the right is one from the left, transposed."""
    is_right, is_lower = options["side"] == "R", options["uplo"] == "L"
    if (options["trans_x"] != "N") != is_right:
        a, is_lower = transposed(a), not is_lower
    x = substitute(a, transposed(x) if is_right else x, is_lower, options["diag"] == "U")
    return transposed(x) if is_right else x

"""JAX's calls for sparse and tridiagonal matrices that LAPACK has no routine for, served by SciPy through Python."""

import numpy as np

from hilo.errors import ArgumentError
from hilo.hlo import ops
from hilo.reference.values import Array


def _csr_times_dense(op: ops.CustomCall, values: Array, row_starts: Array, columns: Array, dense: Array) -> Array:
    """JAX pads the entries, with columns that are out of range."""
    from scipy.sparse import csr_array

    is_real = (columns >= 0) & (columns < len(dense))
    entries = np.where(is_real, values, 0), np.where(is_real, columns, 0), np.array(row_starts)
    try:
        matrix = csr_array(entries, shape=(len(row_starts) - 1, len(dense)))
        matrix.check_format()
    except ValueError as error:
        raise ArgumentError(f"{op.custom_call_target} was given no valid CSR matrix: {error}.") from error
    return (matrix @ dense).astype(dense.dtype)


def _solve_perturbed(op: ops.CustomCall, below: Array, diagonal: Array, above: Array, b: Array) -> Array:
    """Tridiagonal solves for inverse iteration, whose matrices are singular: tiny pivots are enlarged."""
    from scipy.linalg import get_lapack_funcs

    factorise, solve = get_lapack_funcs(["gbtrf", "gbtrs"], [b])
    result = np.empty_like(b)
    for i in np.ndindex(b.shape[:-2]) if b.size else ():
        bands = np.stack([np.zeros_like(diagonal[i]), np.roll(above[i], 1), diagonal[i], np.roll(below[i], -1)])
        factors, pivots, _ = factorise(bands, 1, 1)
        least = np.finfo(b.dtype).eps * (np.abs(factors[:3]).max() or 1)
        tiny = np.abs(factors[2]) < least
        factors[2, tiny] = np.copysign(least, factors[2, tiny].real)
        result[i] = solve(factors, 1, 1, b[i], pivots)[0]
    return result


TARGETS = {"cpu_csr_sparse_dense_ffi": _csr_times_dense, "tridiagonal_solve_perturbed_ffi": _solve_perturbed}

"""Fourier transforms of any length, in n log n work: as shorter ones, and in the end as products with small matrices.

No work goes into the zeros that pad a signal or into results that are not wanted, which halves the cost of real
transforms and of padded ones.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hilo.hlo import ops
from hilo.hlo.dims import concrete
from hilo.hlo.formula import Formula, stack
from hilo.passes.expand.driver import expands
from hilo.passes.expand.graphs import emit, pad_along, precise_dot, resized

_RADIX = 16
_LARGEST_PRIME = 127
"""A length with a larger factor is cheaper as a convolution."""

LONGEST_UNSPLIT = 4096
"""A longer transform would outgrow the caches, so it is done as two of about its square root."""


@expands(ops.Dft)
def dft(op: ops.Dft, x: Formula) -> Formula:
    primes = prime_factors(op.length) or [1]
    if primes[0] > _LARGEST_PRIME:
        return _as_convolution(op, x)
    if op.length > LONGEST_UNSPLIT:
        return _in_two_steps(op, x, *_balanced(primes, 2))
    stages = next(count for count in range(1, 64) if _RADIX**count >= op.length or count == len(primes))
    return _in_stages(op, x, sorted(_balanced(primes, stages))) * op.scale


def _in_stages(op: ops.Dft, x: Formula, radices: list[int]) -> Formula:
    """Cooley and Tukey's decimation in time. Each frequency found so far has its own matrix, twiddles included.

    A stage adds a digit to the frequencies. Leaving the digits in reverse order until the end spares transposes.
    """
    rows, columns = x.dims[0], x.dims[3]
    x = _in_blocks(x, op.length // radices[0]).transpose([1, 0, 2, 3, 4])
    x, found = x.reshape([1, *x.dims[:3], x.dims[3] * columns]), np.zeros(1, np.int64)
    digits = [*radices[:-1], -(-op.frequencies * radices[-1] // op.length)]
    for stage, (radix, digit) in enumerate(zip(radices, digits), start=1):
        order, is_last = found.size * radix, stage == len(radices)
        found = found.reshape(-1, 1) + found.size * np.arange(digit)
        w = roots(found[..., None] * np.arange(concrete(x.dims[3])), order, op.sign)
        matrices = np.array([[w.real, -w.imag], [w.imag, w.real]])[: op.parts if is_last else 2, : x.dims[1]]
        x = _stage(x, matrices.transpose(2, 3, 0, 1, 4))
        if not is_last:
            rest = op.length // order // radices[stage] * columns
            x = x.reshape([found.size, 2, rows, radices[stage], rest])
    count = len(digits)
    natural = x.reshape([*digits, op.parts, rows, columns]).transpose([count + 1, *range(count, -1, -1), count + 2])
    return natural.reshape([rows, op.parts, math.prod(digits), columns])[:, :, : op.frequencies]


def _in_two_steps(op: ops.Dft, x: Formula, first: int, second: int) -> Formula:
    """Bailey's four-step method: transform the columns of a matrix, twiddle, then transform its rows."""
    rows, columns, x = x.dims[0], x.dims[3], _in_blocks(x, second)
    [y] = emit(ops.Dft(first, op.sign, first), x.reshape([*x.dims[:3], second * columns]))
    twiddles = roots(np.outer(np.arange(first), np.arange(second)), op.length, op.sign)
    y = y.reshape([rows, 2, first, second, columns])
    wanted = -(-op.frequencies // first)
    y = _scaled(y, twiddles).transpose([0, 2, 1, 3, 4])
    [y] = emit(op.clone(length=second, frequencies=wanted), y.reshape([rows * first, 2, second, columns]))
    natural = y.reshape([rows, first, op.parts, wanted, columns]).transpose([0, 2, 3, 1, 4])
    return natural.reshape([rows, op.parts, wanted * first, columns])[:, :, : op.frequencies]


def _as_convolution(op: ops.Dft, x: Formula) -> Formula:
    """Bluestein's method: a convolution with a chirp, which can be padded to a convenient length."""
    points = concrete(x.dims[2])
    padded = min(odd << ((points + op.frequencies - 2) // odd).bit_length() for odd in (1, 3, 5))
    chirp = roots(np.arange(op.length) ** 2, 2 * op.length, op.sign)
    kernel = np.zeros(padded, complex)
    offsets = np.arange(1 - points, op.frequencies)
    kernel[offsets] = chirp[np.abs(offsets)].conj()
    [spectrum] = emit(ops.Dft(padded, -1, padded), _scaled(x, chirp[:points]))
    [y] = emit(ops.Dft(padded, 1, op.frequencies), _scaled(spectrum, np.fft.fft(kernel) / padded))
    return _scaled(y, chirp[: op.frequencies] * op.scale)[:, : op.parts]


def _stage(x: Formula, matrices: NDArray[Any]) -> Formula:
    """`[found, digit, part out, part in, point]` times `[found, part in, rows, point, rest]`."""
    if x.dims[4] != 1:
        return precise_dot(x.wrap(x.b.constant(matrices.copy(), x.dtype)), x, (3, 4), (1, 3), (0,))
    # With nothing left for vectors to run along, they run along the new digit.
    weights = x.wrap(x.b.constant(matrices.transpose(0, 3, 4, 2, 1).copy(), x.dtype))
    return precise_dot(x[..., 0], weights, (1, 3), (1, 2), (0,)).transpose([0, 3, 2, 1])


def _in_blocks(x: Formula, size: int) -> Formula:
    """`[rows, parts, blocks, size, columns]`, the last block filled with zeros."""
    points = concrete(x.dims[2])
    return pad_along(x, 2, 0, high=-points % size).reshape(resized(x, 2, -(-points // size), size))


def _scaled(x: Formula, factors: NDArray[Any]) -> Formula:
    """The complex product with a constant that spans the dimensions between the parts and the columns."""
    re, im = x[:, 0], x[:, 1] if x.dims[1] == 2 else None
    parts = (x.wrap(x.b.constant(part, x.dtype)) for part in (factors.real, factors.imag))
    c, s = (part.broadcast(re.dims, range(1, 1 + factors.ndim)) for part in parts)
    return stack([re * c - im * s, re * s + im * c] if im else [re * c, re * s], 1)


def prime_factors(n: int) -> list[int]:
    """Largest first."""
    factors, divisor = [], 2
    while divisor * divisor <= n:
        if n % divisor:
            divisor += 1
        else:
            factors.append(divisor)
            n //= divisor
    return [n] * (n > 1) + factors[::-1]


def _balanced(primes: list[int], count: int) -> list[int]:
    """`count` factors of about equal size."""
    factors = [1] * count
    for prime in primes:
        factors[factors.index(min(factors))] *= prime
    return factors


def roots(exponents: NDArray[Any], order: int, sign: int) -> NDArray[Any]:
    """Powers of a root of unity, exact at the quarter turns."""
    quarters, rest = np.divmod(4 * (exponents % order), order)
    return (np.array([1, 1j, -1, -1j]) ** sign)[quarters] * np.exp(sign * 0.5j * np.pi / order * rest)

"""The special functions against SciPy, on each target."""

import numpy as np
import pytest

import hilo
from hilo.hlo import special
from hilo.hlo.builder import Builder
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Module
from hilo.hlo.shape import Shape

scipy = pytest.importorskip("scipy.special")

RNG = np.random.default_rng(0)
WIDE = np.concatenate([RNG.normal(0, 4, 300), 10.0 ** RNG.uniform(-30, 30, 100), RNG.uniform(-30, 30, 200)])
EDGES = np.array([0.0, -0.0, 1, -1, 2, 0.5, np.inf, -np.inf, np.nan])
UNIT = np.concatenate([RNG.uniform(-1, 1, 300), 1 - 10.0 ** RNG.uniform(-16, 0, 200), [0, 1e-30, 1, -1, 2, np.nan]])
ORDERS = RNG.integers(1, 12, 300).astype(float)
ALL = np.concatenate([WIDE, EDGES])

# The function, its oracle, its arguments, and the size below which errors count as absolute: sums cancel near a root.
CASES = {
    "erfc": (scipy.erfc, [ALL], 0),
    "erf_inv": (scipy.erfinv, [UNIT], 0),
    "lgamma": (lambda x: np.where(np.isinf(x), np.inf, scipy.gammaln(x)), [ALL], 1),
    "digamma": (lambda x: np.where(x == 0, np.nan, scipy.digamma(x)), [ALL], 4),
    "zeta": (scipy.zeta, [RNG.uniform(0.5, 30, 300), RNG.uniform(0, 40, 300)], 0),
    "polygamma": (scipy.polygamma, [ORDERS, RNG.uniform(-25, 25, 300)], 0),
    "bessel_i0e": (scipy.i0e, [ALL], 0),
    "bessel_i1e": (scipy.i1e, [ALL], 0),
    "atan": (np.arctan, [ALL], 0),
    "hypot": (np.hypot, [ALL, ALL[::-1]], 0),
    "copysign": (np.copysign, [ALL, np.roll(WIDE, 1).repeat(2)[: ALL.size]], 0),
}


def run(name, arrays, target):
    b = Builder()
    root = getattr(special, name)(b, *(b.parameter(Shape(DType.of(x.dtype), x.shape)) for x in arrays))
    return hilo.compile(Module(name, b.build(name, root)), target)(*arrays)


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 6e-7), (np.float64, 1e-13)])
@pytest.mark.parametrize("name", CASES)
def test_matches_scipy(name, dtype, tolerance, target):
    oracle, arrays, floor = CASES[name]
    arrays = [x.astype(dtype) for x in arrays]
    with np.errstate(all="ignore"):
        expected = oracle(*(x.astype(np.float64) for x in arrays)).astype(dtype)
    absolute = max(floor * tolerance, np.finfo(dtype).tiny)
    np.testing.assert_allclose(run(name, arrays, target), expected, rtol=tolerance, atol=absolute)


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_next_after_is_exact(dtype, target):
    x, towards = (np.ascontiguousarray(grid, dtype) for grid in np.meshgrid(EDGES, EDGES))
    np.testing.assert_array_equal(run("next_after", [x, towards], target), np.nextafter(x, towards))


def test_lgamma_keeps_its_relative_accuracy_at_its_roots():
    x = np.array([1 + 1e-9, 1 - 1e-9, 2 + 1e-9, 2 - 1e-9])
    slope = scipy.digamma(np.rint(x))
    np.testing.assert_allclose(run("lgamma", [x], "reference"), slope * (x - np.rint(x)), rtol=1e-8)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_erf_inv_is_within_a_few_units_in_the_last_place(target):
    np.testing.assert_array_max_ulp(run("erf_inv", [UNIT[:500]], target), scipy.erfinv(UNIT[:500]), 4)

"""The kinds of random module, and how each is compared with the interpreter."""

import numpy as np

from hilo.hlo.dtypes import DType
from hilo.reference.interpreter import evaluate
from hilo.tools import arrays
from hilo.tools.options import parameters_of
from tests.support import random_ops, random_rare_ops
from tests.support.passes import assert_same_values, sample_arguments, sample_sizes
from tests.support.random_modules import random_module
from tests.support.random_networks import random_network

_ALL_STEPS = random_ops.STEPS + random_rare_ops.STEPS
_TOLERANCES = {DType.BF16: 6e-2, DType.F16: 1e-2, DType.F32: 1e-4, DType.F64: 1e-11}
"""The share of a result's largest value by which a network may err."""

KINDS = {
    "small": lambda choose: random_module(choose, steps=_ALL_STEPS),
    "large": lambda choose: random_module(choose, steps=_ALL_STEPS, large=True),
    "network": random_network,
}


def assert_agrees(kind, module, run, size, special):
    """`size` is the value of the symbol, and `special` the share of floats that are NaN, infinite or -0."""
    for sizes in [sample_sizes(module, n) for n in (size, 0)][: 1 + bool(module.symbols)]:
        if kind == "network":
            arguments = arrays.random_arguments(parameters_of(module), sizes, seed=0)
            _assert_close(run(arguments, sizes), evaluate(module.entry, arguments, sizes))
        else:
            arguments = sample_arguments(module, sizes, special=special)
            expected = evaluate(module.entry, arguments, sizes)
            assert_same_values(run(arguments, sizes), expected, rounding=4, signed_zeros=False)


def _assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        error, wrong = arrays.compare(got, wanted, _TOLERANCES[DType.of(wanted.dtype)])
        assert not wrong.any(), f"{np.count_nonzero(wrong)} of {wrong.size} elements are wrong, by up to {error:.1e}"

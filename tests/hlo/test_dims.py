"""Symbolic sizes and indices against plain integer arithmetic."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hilo.hlo import dims
from hilo.hlo.dims import symbol, variable, variables_in_order
from hilo.hlo.text.shapes import ShapeScanner

N, M = symbol("n"), symbol("m")
ROW, COLUMN = variable("i", 6), variable("j", N + 1)
seeded = settings(max_examples=300, derandomize=True, deadline=None)

# An expression is a function of the atoms' values, so that it can be applied to integers and to symbols alike.
DIVISORS = [
    lambda v: 2,
    lambda v: 3,
    lambda v: 12,
    lambda v: v[N] + 1,
    lambda v: 2 * v[M] + 2,
    lambda v: (v[N] + 1) * (v[M] + 1),
    lambda v: (v[N] + 2) * (v[N] + 2),
]


def combined(operation, left, right):
    return lambda values: operation(left(values), right(values))


def expressions(*atoms):
    leaves = st.integers(-6, 12).map(lambda k: lambda v: k) | st.sampled_from(list(map(operator.itemgetter, atoms)))
    total = st.sampled_from([operator.add, operator.add, operator.sub, operator.mul, dims.minimum, dims.maximum])
    partial = st.sampled_from([operator.floordiv, operator.mod])
    return st.recursive(
        leaves,
        lambda x: st.builds(combined, total, x, x) | st.builds(combined, partial, x, st.sampled_from(DIVISORS)),
        max_leaves=8,
    )


SYMBOLIC = {atom: atom for atom in (N, M, ROW, COLUMN)}
POINTS = [
    {N: n, M: m, ROW: i, COLUMN: j}
    for n, m, i in itertools.product((0, 1, 4), (0, 7), (0, 2, 5))
    for j in {0, n // 2, n}
]


@seeded
@given(expressions(N, M, ROW, COLUMN))
def test_simplified_expressions_keep_their_values_and_lie_within_their_bounds(expression):
    dim = expression(SYMBOLIC)
    low, high = (dims.bound(dim, upper=upper) for upper in (False, True))
    for point in POINTS:
        value = expression(point)
        assert dims.substitute(dim, point) == value
        assert low is None or dims.substitute(low, point) <= value
        assert high is None or dims.substitute(high, point) >= value
        assert value >= 0 or not dims.provably_nonnegative(dim)
        assert value < 0 or not dims.provably_negative(dim)


@seeded
@given(expressions(N, M), st.sampled_from(DIVISORS))
def test_sizes_read_back_from_text_and_divide_exactly(expression, divisor):
    dim, by = expression(SYMBOLIC), divisor(SYMBOLIC)
    assert ShapeScanner(str(dim), "").dim() == dim
    assert dims.exact_quotient(dim * by, by) == dim
    if (quotient := dims.exact_quotient(dim, by)) is not None:
        assert quotient * by == dim


def test_equal_sizes_are_one_object():
    assert (N + 1) * (N - 1) is N * N - 1
    assert (4 * N + 2) // 2 is 2 * N + 1
    assert (N * M + N) // N is M + 1
    assert (ROW + 6 * COLUMN) % 6 is ROW
    assert type(N - N) is int


def test_hints_and_the_need_for_a_concrete_size():
    rows = symbol("rows", hint=10)
    assert (dims.hint(2 * rows + 1), dims.evaluate(2 * rows + 1, {"rows": 3})) == (21, 7)
    with pytest.raises(dims.NeedsConcreteSize) as need:
        dims.concrete(rows + N)
    assert need.value.symbols == {rows, N}


def test_variables_of_one_name_keep_their_order():
    made = [variable("data", 9, source) for source in range(1, 20)][::-1]
    assert variables_in_order(sum(v * (k + 1) for k, v in enumerate(made)) + variable("a", 9) // 2)[1:] == made

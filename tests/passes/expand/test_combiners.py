"""Control flow inside the computations that kernels apply to each element."""

import numpy as np
import pytest

from tests.support.oracles import assert_close, normal, run

LARGER = """
HloModule m
same { ROOT x = f32[] parameter(0) }
larger {
  a = f32[] parameter(0)  b = f32[] parameter(1)
  o = opt-barrier(a)
  p = compare(o, b), direction=LT
  i = s32[] convert(p)
  ROOT r = conditional(SELECTED), branch_computations={same, same}
}
ENTRY main {
  x = f32[4,40] parameter(0)  z = f32[] constant(-inf)
  ROOT r = reduce(x, z), dimensions={1}, to_apply=larger
}
"""


@pytest.mark.parametrize("selected", ["p, b, a", "i, a, b"])
def test_a_reducer_may_branch(selected):
    x = normal("f32", 4, 40)
    assert_close(run(LARGER.replace("SELECTED", selected), "cpu", x), np.max(x, 1))


EUCLID = """
HloModule m
goes_on { s = (s32[], s32[]) parameter(0)  b = get-tuple-element(s), index=1  z = s32[] constant(0)
          ROOT c = compare(b, z), direction=NE }
divide { s = (s32[], s32[]) parameter(0)  a = get-tuple-element(s), index=0  b = get-tuple-element(s), index=1
         r = remainder(a, b)  ROOT t = tuple(b, r) }
gcd { a = s32[] parameter(0)  b = s32[] parameter(1)  s = tuple(a, b)  w = while(s), condition=goes_on, body=divide
      ROOT r = get-tuple-element(w), index=0 }
shares_less { a = s32[] parameter(0)  b = s32[] parameter(1)  k = s32[] constant(12)
              p = call(a, k), to_apply=gcd  q = call(b, k), to_apply=gcd  ROOT c = compare(p, q), direction=LT }
ENTRY main {
  x = s32[4,6] parameter(0)  z = s32[] constant(0)
  i = s32[4] constant({2, 3, -1, 2})  u = slice(x), slice={[0:4], [0:4]}
  ROOT r = OP
}
"""
WHOLE = np.random.default_rng(0).integers(1, 30, (4, 6), np.int32) * 6


def scattered(x):
    x = x.copy()
    x[0, 2:] = np.gcd.reduce([x[0, 2:], WHOLE[0, :4], WHOLE[3, :4]])
    return x


LOOPING = {
    "reduce(x, z), dimensions={1}, to_apply=gcd": lambda x: np.gcd.reduce(x, 1),
    "reduce-window(x, z), window={size=1x2 stride=2x1 pad=0_0x1_0}, to_apply=gcd": (
        lambda x: np.gcd(x[::2], np.pad(x[::2, :-1], [(0, 0), (1, 0)]))
    ),
    "scatter(x, i, u), update_window_dims={1}, inserted_window_dims={0}, scatter_dims_to_operand_dims={1}, "
    "index_vector_dim=1, to_apply=gcd": scattered,
    "sort(x), dimensions={1}, is_stable=true, to_apply=shares_less": (
        lambda x: np.take_along_axis(x, np.argsort(np.gcd(x, 12), stable=True), 1)
    ),
}


@pytest.mark.parametrize("op", LOOPING, ids=lambda op: op.partition("(")[0])
def test_a_combiner_may_loop(op):
    assert_close(run(EUCLID.replace("OP", op), "cpu", WHOLE), LOOPING[op](WHOLE))

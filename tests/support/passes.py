"""Running passes on HLO text, and checking that what a module computes has not changed."""

from dataclasses import dataclass, field

import numpy as np

from hilo.hlo.dtypes import DType
from hilo.hlo.specialise import Specialiser
from hilo.hlo.text.parser import parse_module
from hilo.hlo.text.printer import print_module
from hilo.passes.fusion.cost import CostModel
from hilo.passes.pipeline import Pipeline
from hilo.passes.simplify import Simplify
from hilo.reference.interpreter import evaluate
from hilo.reference.values import TOKEN_VALUE, flatten
from hilo.targets.cpu.target import CpuTarget

SUM = "sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = add(a, b) }"
SPECIAL_FLOATS = [np.nan, np.inf, -np.inf, -0.0]


@dataclass
class PlainTarget:
    """Fuses as the CPU does, and has only the layout preferences that a test gives it, by op name."""

    preferences: dict = field(default_factory=dict)
    cost_model: CostModel = field(default_factory=lambda: CpuTarget().cost_model)
    lowering_passes = passes_after_layout = passes_after_fusion = ()

    def has_kernel_for(self, instruction):
        return False

    def layout_preference(self, instruction):
        return self.preferences.get(instruction.op.name)

    def verify(self, instruction):
        pass


def sample_sizes(module, size=5):
    return {symbol.text: size for symbol in module.symbols}


def sample_arguments(module, sizes, seed=0, special=0.15):
    """Small whole numbers, so that sums are exact, with that share of the floats NaN, infinite or -0."""
    rng = np.random.default_rng(seed)

    def sample(shape):
        if shape.is_tuple:
            return tuple(map(sample, shape.elements))
        if not shape.is_array:
            return TOKEN_VALUE
        values = rng.integers(0, 2, shape.dims) if shape.dtype is DType.PRED else rng.integers(-3, 4, shape.dims)
        if shape.dtype.is_float:
            values = np.where(rng.random(shape.dims) < special, rng.choice(SPECIAL_FLOATS, shape.dims), values)
        if shape.dtype.is_complex:
            values = values + 1j * rng.integers(-3, 4, shape.dims)
        return np.asarray(values).astype(shape.dtype.numpy)

    return [sample(Specialiser(sizes)(parameter.shape)) for parameter in module.entry.parameters]


def assert_same_values(actual, expected, *, rounding=0, signed_zeros=True):
    """`rounding` is how many units in the last place floats may differ by."""
    for got, wanted in zip(flatten(actual), flatten(expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted is TOKEN_VALUE:
            continue
        dtype = DType.of(wanted.dtype)
        if not dtype.is_float:
            np.testing.assert_array_equal(got, wanted)
            continue
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        unit = {DType.F16: 2**-10, DType.BF16: 2**-7, DType.F32: 2**-23, DType.F64: 2**-52}[dtype]
        np.testing.assert_allclose(got, wanted, rtol=rounding * unit, atol=0)
        if signed_zeros:
            np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))


def run_passes(text, *passes):
    """The module that the passes make of `text`, having checked that it computes the same."""
    before = parse_module(text)
    after = Pipeline(*passes)(before, verify_each=True)
    for size, special in ((5, 0), (2, 0.3)):
        sizes = sample_sizes(before, size)
        arguments = sample_arguments(before, sizes, special=special)
        assert_same_values(
            evaluate(after.entry, arguments, sizes), evaluate(before.entry, arguments, sizes), rounding=1
        )
    return after


def assert_rewrites(*passes, before, after):
    actual, expected = run_passes(before, *passes), parse_module(after)
    assert actual.entry == expected.entry, f"The passes gave:\n{print_module(actual, metadata=False)}"


def assert_simplifies(*, before, after):
    assert_rewrites(Simplify(), before=before, after=after)


def assert_unchanged(*passes, text):
    assert_rewrites(*passes, before=text, after=text)


def op_names(computation):
    """The ops that do something, in order."""
    plumbing = ("parameter", "constant", "tuple", "get-tuple-element")
    return [node.op.name for node in computation.instructions if node.op.name not in plumbing]


def counted_loop(types, names, limit, body):
    """The text of the computations `condition` and `body`, for a state that starts with the counter `i`.

    Its other elements have these types and names. `body` finds them read, and `next` counted, and makes the root.
    """
    state = f"state = (s32[], {types}) parameter(0)"
    reads = [f"{name} = get-tuple-element(state), index={n}" for n, name in enumerate(["i", *names.split()])]
    test = [state, reads[0], f"limit = {limit}", "ROOT go = compare(i, limit), direction=LT"]
    turn = [state, *reads, "one = s32[] constant(1)", "next = add(i, one)", body]
    return "\n".join(["condition {", *test, "}", "body {", *turn, "}"])

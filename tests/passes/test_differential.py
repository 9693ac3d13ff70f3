"""Random modules, compiled and interpreted. A failure prints the smallest module found, as HLO text."""

import random

import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from hilo.buffers.assign import assign_buffers
from hilo.hlo import ops
from hilo.hlo.text.printer import print_module
from hilo.passes.pipeline import pipeline
from hilo.passes.target import LayoutPreference
from tests.support.buffers import simulate
from tests.support.differential import KINDS, assert_agrees
from tests.support.guarded import compile_guarded
from tests.support.passes import PlainTarget
from tests.support.random_modules import LARGEST_N, random_layout


class FickleTarget(PlainTarget):
    """Prefers arbitrary layouts, tiled ones among them, for every dot and convolution."""

    def layout_preference(self, instruction):
        if not isinstance(instruction.op, ops.Contraction):
            return None
        choose = random.Random(str(instruction.shape)).randrange
        result, *operands = (random_layout(choose, x.shape.rank) for x in (instruction, *instruction.operands))
        return LayoutPreference(result, tuple(operands))


def in_buffer_form(module):
    leaves = range(sum(1 for x in module.entry.parameters for _ in x.shape.leaves()))
    spent = set(leaves[::2]).difference(alias.parameter for alias in module.aliases)
    program = assign_buffers(pipeline(FickleTarget())(module), spent)
    return lambda arguments, sizes: simulate(module, program, arguments, sizes, spent)


@pytest.mark.parametrize(
    ("compiled", "kind", "examples"),
    [
        (in_buffer_form, "small", 400),
        (compile_guarded, "small", 200),
        (compile_guarded, "large", 20),
        (compile_guarded, "network", 15),
        pytest.param(in_buffer_form, "small", 20_000, marks=pytest.mark.sweep),
        pytest.param(compile_guarded, "small", 5000, marks=pytest.mark.sweep),
    ],
)
def test_compiled_code_agrees_with_the_interpreter(compiled, kind, examples):
    @settings(derandomize=True, deadline=None, max_examples=examples, suppress_health_check=list(HealthCheck))
    # Hypothesis favours small choices, which shrink well but seldom make a large module.
    @given(st.randoms(use_true_random=kind != "small"), st.integers(1, LARGEST_N), st.sampled_from([0, 0.02]))
    def check(source, size, special):
        module = KINDS[kind](source.randrange)
        note(print_module(module, elide_above=6000))
        assert_agrees(kind, module, compiled(module), size, special)

    check()

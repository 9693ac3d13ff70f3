"""Copy insertion and buffer assignment together: what is done in place, and what must be moved."""

import pytest

from hilo.buffers.assign import assign_buffers
from hilo.buffers.program import Allocation, Buffer, Launch, Move, Space
from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Module
from hilo.hlo.shape import Shape
from hilo.hlo.text.parser import parse_module
from hilo.passes.pipeline import pipeline
from hilo.reference.interpreter import evaluate
from tests.support import random_modules  # noqa: F401  (It registers `reversed_in_place`.)
from tests.support.buffers import all_steps, simulate
from tests.support.passes import PlainTarget, assert_same_values, counted_loop, sample_arguments, sample_sizes


def compiled(text, donated=(), spent=()):
    """The buffer form, checked against the interpreter. Result `i` takes over parameter `donated[i]`."""
    aliases = ", ".join(f"{{{result}}}: ({parameter}, {{}})" for result, parameter in enumerate(donated))
    body = text if "ENTRY" in text else f"ENTRY main {{ {text} }}"
    module = parse_module(f"HloModule m, input_output_alias={{ {aliases} }}\n{body}")
    program, sizes = assign_buffers(pipeline(PlainTarget())(module), spent), sample_sizes(module)
    arguments = sample_arguments(module, sizes)
    assert_same_values(simulate(module, program, arguments, sizes, spent), evaluate(module.entry, arguments, sizes))
    return program


def moves(program):
    return sum(isinstance(step, Move) for step in all_steps(program.steps))


def test_bitcasts_and_tuples_are_aliases_and_results_are_written_where_they_belong():
    program = compiled("""
        x = f32[4,6] parameter(0)
        a = f32[24] reshape(x)
        b = f32[24] custom-call(a), custom_call_target="reversed_in_place"
        c = f32[2,12] reshape(b)
        ROOT t = tuple(c)
    """)
    [step] = program.steps
    assert step.operands == (Buffer(Allocation(Space.ARGUMENT, 0), 0, step.instruction.operands[0].shape),)
    assert step.results == (Buffer(Allocation(Space.RESULT, 0), 0, step.instruction.shape),)
    assert program.temporary_bytes == 0


def test_parameters_constants_and_repeats_are_moved_to_results():
    program = compiled("""
        x = f32[2] parameter(0)
        c = f32[2] constant({1, 2})
        a = negate(x)
        ROOT t = tuple(x, c, a, a)
    """)
    assert moves(program) == 3


UPDATE = """
    cache = f32[n+2,3] parameter(0)
    row = f32[1,3] parameter(1)
    i = s32[] parameter(2)
    new = dynamic-update-slice(cache, row, i, i)
"""


def test_an_update_is_in_place_only_if_its_operand_is_donated():
    assert moves(compiled(UPDATE + "ROOT t = tuple(new)", donated=[0])) == 0
    assert moves(compiled(UPDATE + "ROOT t = tuple(new)")) == 1


def test_readers_of_the_old_value_go_first_unless_they_need_the_new_one_too():
    assert moves(compiled(UPDATE + "old = negate(cache)  ROOT t = tuple(new, old)", donated=[0])) == 0
    assert moves(compiled(UPDATE + "both = add(cache, new)  ROOT t = tuple(new, both)", donated=[0])) > 0


def test_an_optimizer_step_updates_everything_in_place():
    program = compiled(
        """
        w = f32[64,64] parameter(0)
        momentum = f32[64,64] parameter(1)
        x = f32[8,64] parameter(2)
        y = f32[8,64] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        gradient = f32[64,64] dot(x, y), lhs_contracting_dims={0}, rhs_contracting_dims={0}
        back = f32[8,64] dot(y, w), lhs_contracting_dims={1}, rhs_contracting_dims={1}
        new_momentum = add(momentum, gradient)
        new_w = subtract(w, new_momentum)
        ROOT t = tuple(new_w, new_momentum, back)
        """,
        donated=[0, 1],
    )
    assert moves(program) == 0


@pytest.mark.parametrize(("results", "count"), [("x, y, z", 0), ("y, x, z", 3), ("y, z, x", 4), ("y, z, z", 2)])
def test_donated_parameters_change_places_safely(results, count):
    text = f"x = f32[5] parameter(0)  y = f32[5] parameter(1)  z = f32[5] parameter(2)  ROOT t = tuple({results})"
    assert moves(compiled(text, donated=[0, 1, 2])) == count


def test_a_transpose_is_not_written_over_its_operand():
    text = "x = f32[5,5] parameter(0)  a = f32[5,5] transpose(x), dimensions={1,0}  ROOT t = tuple(a)"
    assert moves(compiled(text, donated=[0])) == 1


OPAQUE = 'custom_call_target="reversed_in_place"'


def test_a_result_is_written_over_the_value_that_it_comes_from():
    text = f"x = f32[n] parameter(0)  a = f32[n] custom-call(x), {OPAQUE}  ROOT b = negate(a)"
    assert compiled(text).temporary_bytes == 0


@pytest.mark.parametrize(("spent", "temporaries"), [((), 2), ((0,), 1), ((0, 1), 0)])
def test_spent_arguments_hold_intermediate_values(spent, temporaries):
    text = f"""
        x = f32[16] parameter(0)
        y = f32[16] parameter(1)
        a = add(x, y)
        b = f32[16] custom-call(a), {OPAQUE}
        c = f32[16] custom-call(b), {OPAQUE}
        ROOT d = f32[16] custom-call(c), {OPAQUE}
    """
    assert compiled(text, spent=spent).temporary_bytes == 64 * temporaries


def test_an_aliased_custom_call_works_in_place():
    text = """
        x = f32[5] parameter(0)
        a = f32[5] custom-call(x), custom_call_target="reversed_in_place", output_to_operand_aliasing={{}: (0, {})}
        ROOT t = tuple(a)
    """
    for donated, count in (([0], 0), ([], 1)):
        program = compiled(text, donated)
        assert (moves(program), program.steps[-1].operands) == (count, program.steps[-1].results)


def test_a_loop_carries_its_state_in_place_and_never_copies_what_it_only_reads():
    body = "more = dynamic-update-slice(rows, row, i, i)  ROOT t = tuple(next, more, row)"
    loop = counted_loop("f32[4,3], f32[1,3]", "rows row", "s32[] constant(4)", body)
    program = compiled(f"""
        {loop}
        ENTRY main {{
          row = f32[1,3] parameter(0)
          zero = s32[] constant(0)
          rows = f32[4,3] iota(), iota_dimension=0
          start = tuple(zero, rows, row)
          end = while(start), condition=condition, body=body
          ROOT result = get-tuple-element(end), index=1
        }}
    """)
    [counter] = [step for step in all_steps(program.steps) if isinstance(step, Move)]
    assert counter.source.shape.dims == ()
    assert program.temporary_bytes <= 128


def test_a_conditional_update_is_in_place():
    program = compiled(
        """
        write {
          given = (f32[4,3], f32[1,3], s32[]) parameter(0)
          cache = get-tuple-element(given), index=0
          row = get-tuple-element(given), index=1
          i = get-tuple-element(given), index=2
          ROOT new = dynamic-update-slice(cache, row, i, i)
        }
        keep { cache = f32[4,3] parameter(0) }
        double { cache = f32[4,3] parameter(0)  ROOT new = add(cache, cache) }
        ENTRY main {
          cache = f32[4,3] parameter(0)
          row = f32[1,3] parameter(1)
          i = s32[] parameter(2)
          given = tuple(cache, row, i)
          new = conditional(i, given, cache, cache), branch_computations={write, keep, double}
          ROOT t = tuple(new)
        }
        """,
        donated=[0],
    )
    assert (moves(program), program.temporary_bytes) == (0, 0)


def test_a_chain_far_deeper_than_the_stack_needs_two_temporaries():
    b = Builder()
    x = b.parameter(Shape(DType.F32, (4, 4)))
    for _ in range(1500):
        x = b.emit(ops.CustomCall("reversed_in_place", x.shape), b.transpose(b.transpose(x, [1, 0]), [1, 0]))
    program = assign_buffers(pipeline(PlainTarget())(Module("chain", b.build("main", x))))
    assert [type(step) for step in program.steps] == [Launch] * 1500
    assert program.temporary_bytes == 128

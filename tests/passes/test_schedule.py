from hilo.hlo.text.parser import parse_module
from hilo.passes.schedule import Scheduler


def order(text):
    return [node.name for node in Scheduler()(parse_module(text)).entry.instructions if node.operands]


def test_long_chains_run_before_short_ones():
    assert order("""
        x = f32[9] parameter(0)
        short = negate(x)
        first = abs(x)
        second = sine(first)
        ROOT end = add(short, second)
    """) == ["first", "second", "short", "end"]


def test_a_reader_that_frees_memory_runs_at_once():
    names = order("""
        x = f32[999] parameter(0)
        a = negate(x)
        b = abs(a)
        c = sine(b)
        d = cosine(c)
        summary = slice(a), slice={[0:1]}
        late = negate(summary)
        ROOT t = tuple(d, late)
    """)
    assert names.index("summary") < names.index("c")


def test_a_scalar_does_not_hold_back_a_reader_that_frees_memory():
    names = order("""
        x = f32[999] parameter(0)
        step = f32[] parameter(1)
        a = negate(x)
        b = abs(a)
        c = sine(b)
        d = cosine(c)
        rate = sqrt(step)
        update = f32[999] custom-call(a, rate), custom_call_target="f"
        ROOT t = tuple(d, update)
    """)
    assert names.index("update") < names.index("c")


def test_a_donated_parameter_is_read_before_it_is_replaced():
    names = order("""
        HloModule m, input_output_alias={ {0}: (0, {}) }
        ENTRY main {
          x = f32[9] parameter(0)
          new = negate(x)
          a = abs(x)
          b = sine(a)
          reader = add(b, x)
          ROOT t = tuple(new, reader)
        }
    """)
    assert names.index("reader") < names.index("new")


def test_effects_keep_their_order():
    names = order("""
        x = f32[999] parameter(0)
        a = negate(x)
        b = abs(a)
        first = f32[999] custom-call(b), custom_call_target="f", custom_call_has_side_effect=true
        second = () custom-call(x), custom_call_target="f", custom_call_has_side_effect=true
        ROOT c = sine(first)
    """)
    assert names.index("first") < names.index("second")


def test_loops_that_start_from_one_value_do_not_wait_for_all_else():
    names = order("""
        HloModule m
        test {
          s = (f32[999], f32[999]) parameter(0)
          ROOT p = pred[] custom-call(s), custom_call_target="f"
        }
        turn {
          s = (f32[999], f32[999]) parameter(0)
          total = f32[999] get-tuple-element(s), index=0
          x = f32[999] get-tuple-element(s), index=1
          more = add(total, x)
          ROOT t = tuple(more, x)
        }
        ENTRY main {
          x = f32[999] parameter(0)
          start = negate(x)
          a = tuple(start, x)
          first = (f32[999], f32[999]) while(a), condition=test, body=turn
          b = f32[999] get-tuple-element(first), index=0
          c = tuple(start, b)
          second = (f32[999], f32[999]) while(c), condition=test, body=turn
          d = f32[999] get-tuple-element(second), index=0
          late = sine(x)
          ROOT end = add(d, late)
        }
    """)
    assert names.index("second") < names.index("late")


def test_a_reader_that_frees_memory_does_not_wait_for_what_is_made_from_arguments():
    names = order("""
        HloModule m
        again {
          p = f32[999] parameter(0)
          ROOT t = tanh(p)
        }
        ENTRY main {
          x = f32[999] parameter(0)
          a = negate(x)
          b = abs(a)
          c = sine(b)
          d = cosine(c)
          activation = f32[999] fusion(x), kind=kLoop, calls=again
          gradient = multiply(a, activation)
          ROOT t = tuple(d, gradient)
        }
    """)
    assert names.index("activation") + 1 == names.index("gradient") < names.index("c")

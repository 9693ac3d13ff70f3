import pytest

from hilo.targets.cpu.code import jit
from tests.support.cpu import assert_matches_reference

TEXT = """
    x = f32[40,24] parameter(0)
    w = f32[24,24] parameter(1)
    zero = f32[] constant(0)
    y = f32[40,24] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    t = f32[40,24] tanh(y)
    z = f32[40,40] dot(t, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
    sums = f32[40] reduce(z, zero), dimensions={0}, to_apply=add_f32
    ROOT both = tuple(z, sums)
"""


@pytest.mark.parametrize("threads", ["1", "3"])
def test_a_unit_compiled_in_parts_links_and_comes_back_from_the_cache(threads, monkeypatch):
    def noting(*arguments):
        made.append(object_files(*arguments))
        return made[-1]

    made, object_files = [], jit.object_files
    monkeypatch.setenv("HILO_NUM_THREADS", threads)
    monkeypatch.setattr(jit, "_PART_LENGTH", 1000)
    monkeypatch.setattr(jit, "object_files", noting)
    for _ in range(2):
        assert_matches_reference(TEXT)
    assert len(made[0]) > 2

import pytest

from hilo.hlo import ops
from hilo.passes.concatenations import SPLIT_CONCATENATIONS
from tests.support.passes import run_passes


@pytest.mark.parametrize(("count", "widest"), [(128, 128), (129, 32), (1100, 32)])
def test_many_parts_are_joined_in_stages(count, widest):
    parts = ", ".join("xy"[i * i % 7 % 2] for i in range(count))
    text = f"x = f32[2,1] parameter(0)  y = f32[2,n] parameter(1)  z = concatenate({parts}), dimensions={{1}}"
    nodes = run_passes(text, SPLIT_CONCATENATIONS).instructions
    assert max(len(node.operands) for node in nodes if isinstance(node.op, ops.Concatenate)) == widest

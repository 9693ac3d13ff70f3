"""Arrays whose channels come last stay so, and their kernels take whole vectors of channels."""

import pytest

from hilo.hlo import ops
from tests.support.cpu import assert_matches_reference, each_machine, fused_instructions, kernels_of  # noqa: F401

pytestmark = pytest.mark.usefixtures("each_machine")

LAST, FIRST = "1,3,2,0", "3,2,1,0"


@pytest.mark.parametrize("layout", [LAST, FIRST])
def test_depthwise_convolutions_follow_their_input(layout):
    text = f"""
        x = f32[n,24,9,10]{{{layout}}} parameter(0)
        w = f32[24,1,3,3] parameter(1)
        y = f32[n,24,9,10]{{{layout}}} convolution(x, w), window={{size=3x3 pad=1_1x1_1}}, dim_labels=bf01_oi01->bf01,
            feature_group_count=24
        g = f32[24,1,3,3] convolution(x, y), window={{size=9x10 pad=1_1x1_1}}, dim_labels=fb01_io01->fb01,
            batch_group_count=24
        ROOT both = tuple(y, g)
    """
    assert_matches_reference(text, {"n": 1}, {"n": 3})
    assert not [x for x in fused_instructions(text) if isinstance(x.op, ops.Copy) and x.shape.symbols]


def centred(dims, layout, reduced, kept):
    return f"""
        x = f32[{dims}]{{{layout}}} parameter(0)
        start = f32[] constant(3)
        sums = reduce(x, start), dimensions={{{reduced}}}, to_apply=add_f32
        wide = f32[{dims}] broadcast(sums), dimensions={{{kept}}}
        ROOT y = f32[{dims}]{{{layout}}} subtract(x, wide)
    """


@pytest.mark.parametrize(
    ("text", "is_interleaved"),
    [
        (centred("n,8,5,17,19", "2,1,4,3,0", "2,3,4", "0,1"), True),
        (centred("n,300,16,2", "3,2,1,0", "1,3", "0,2"), True),
        (centred("n,8,5,17,19", "4,3,2,1,0", "2,3,4", "0,1"), False),
    ],
)
def test_interleaved_groups_are_reduced_down_their_pixels_first(text, is_interleaved):
    assert_matches_reference(text, {"n": 1}, {"n": 3}, {"n": 0})
    assert sum("reduce" in kernel for kernel in kernels_of(text)) == 1 + is_interleaved

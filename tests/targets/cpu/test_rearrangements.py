"""Work that would have to gather every lane if it shared a kernel with a rearrangement."""

import pytest
import torch

import hilo
from hilo.targets.cpu import machine
from tests.support.cpu import assert_matches_reference, kernels_of, listing

SHUFFLED = """
    parts = f32[1,8,2,2,20,24] parameter(0)
    turned = transpose(parts), dimensions={0,1,4,2,5,3}
    image = f32[1,8,40,48] reshape(turned)
"""
CONVOLUTION = "window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01"
SUMMED = """zero = f32[] constant(0)  sums = reduce(x, zero), dimensions={1}, to_apply=add_f32
    wide = f32[96,128] broadcast(sums), dimensions={0}  ROOT y = subtract(x, wide)"""

APART = {
    "a window over shuffled pixels": (
        f"{SHUFFLED} w = f32[3,8,3,3] parameter(1)  y = f32[1,3,40,48] convolution(image, w), {CONVOLUTION}",
        {"reshape", "convolution"},
    ),
    "a part of shuffled pixels": (
        f"{SHUFFLED} y = slice(image), slice={{[0:1], [0:8], [0:39], [0:47]}}",
        {"reshape", "slice"},
    ),
    "shuffled pixels in an epilogue": (
        f"""{SHUFFLED} x = f32[1,4,40,48] parameter(1)  w = f32[8,4,3,3] parameter(2)
        y = f32[1,8,40,48] convolution(x, w), {CONVOLUTION}
        z = add(y, image)""",
        {"reshape", "convolution"},
    ),
    "sums across a gather's rows": (
        f"""table = f32[128,200] parameter(0)  at = s32[128,96] parameter(1)  other = f32[96,128] parameter(2)
        picked = gather(table, at), offset_dims={{}}, collapsed_slice_dims={{1}}, start_index_map={{1}},
            index_vector_dim=2, slice_sizes={{1,1}}, operand_batching_dims={{0}}, start_indices_batching_dims={{0}}
        turned = transpose(picked), dimensions={{1,0}}  x = add(turned, other)  {SUMMED}""",
        {"gather", "reduce"},
    ),
    "sums of interleaved rows": (
        f"""parts = f32[96,2,64] parameter(0)  turned = transpose(parts), dimensions={{0,2,1}}
        other = f32[96,128] parameter(1)  flat = f32[96,128] reshape(turned)  x = add(flat, other)  {SUMMED}""",
        {"reshape", "reduce"},
    ),
}


@pytest.mark.parametrize("name", APART)
def test_they_stay_apart(name):
    text, pair = APART[name]
    assert_matches_reference(text)
    kernels = list(map(set, kernels_of(text)))
    assert pair <= set().union(*kernels) and not any(pair <= names for names in kernels)


def test_padded_columns_do_not_make_a_gather_of_rows_go_by_lanes():
    text = """
        table = f32[50,64] parameter(0)  at = s32[90] parameter(1)  zero = f32[] constant(0)
        rows = gather(table, at), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1,
            slice_sizes={1,64}
        y = pad(rows, zero), padding=1_1x1_1
    """
    assert_matches_reference(text)
    assert "gather" not in listing(text, machine.AVX512, "llvm")


def test_constant_weights_of_few_features_run_along_the_channels():
    layers = torch.nn.Sequential(torch.nn.Conv2d(4, 32, 1), torch.nn.ReLU(), torch.nn.Conv2d(32, 3, 3))
    text = str(hilo.export(layers, [torch.randn(1, 4, 20, 20)]))
    assert_matches_reference(text)
    assert "gather" not in listing(text, machine.AVX512, "llvm")


def test_a_convolution_of_few_terms_can_take_its_features_in_the_lanes():
    text = """
        x = f32[2,20,20,8] parameter(0)  w = f32[48,8,1,1] parameter(1)
        y = f32[2,20,20,48] convolution(x, w), window={size=1x1}, dim_labels=b01f_oi01->b01f
    """
    assert_matches_reference(text)
    assert "gather" not in listing(text, machine.AVX512, "llvm")

"""Convolutions of bf16 as products of words."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import hilo
from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.literal import Literal
from hilo.hlo.module import Module
from hilo.targets.cpu import machine
from hilo.targets.cpu.rewrites.bf16_pairs import PAIR_BF16
from tests.support.cpu import assert_matches_reference, convolution, listing, module_of, random_arguments

CASES = [
    ("n,6,9,11", "16,6,3,3", "n,16,9,11", "3x3 pad=1_1x1_1", "bf01_oi01->bf01"),
    ("2,9,11,3", "5,5,3,40", "2,3,4,40", "5x5 stride=2x2", "b01f_01io->b01f"),
    ("2,10,30", "24,5,3", "2,24,32", "3 pad=2_2 rhs_reversal=1", "bf0_oi0->bf0, feature_group_count=2"),
    ("n,4,9,11", "n,16,9,11", "16,2,3,3", "9x11 pad=1_1x1_1", "fb01_io01->fb01, batch_group_count=2"),
    ("1,40,1", "9,40,1", "1,9,1", "1", "bf0_oi0->bf0"),
    ("2,4,21", "8,4,1", "2,8,21", "1", "bf0_oi0->bf0"),
]
of_bf16 = partial(convolution, dtype="bf16")


def with_constant_weights(text):
    module = module_of(text)
    x, w = random_arguments(module, {})
    root = Builder().computation(
        "main",
        [module.entry.parameters[0].shape],
        lambda b, x: b.emit(module.entry.root.op, x, b.emit(ops.Constant(Literal(w)))),
    )
    return Module("frozen", root), x


@pytest.mark.parametrize("case", CASES)
def test_values(case):
    assert_matches_reference(of_bf16(*case), {"n": 1}, {"n": 3}, {"n": 4})


@pytest.mark.parametrize("case", [x for x in CASES if "n" not in x[0]])
def test_constant_weights_pair_their_neighbours(case):
    module, x = with_constant_weights(of_bf16(*case))
    paired, expected = PAIR_BF16(module), hilo.compile(module, "reference")(x)
    assert paired.entry.root.op.packed
    for actual in hilo.compile(paired, "reference")(x), hilo.compile(module, "cpu")(x):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_the_instruction_is_used_where_there_is_one():
    able = replace(machine.AVX512, features=machine.AVX512.features + ",+avx512bf16")
    assert [("dpbf16ps" in listing(of_bf16(*CASES[0]), x, "llvm")) for x in (able, machine.AVX512)] == [True, False]


def test_a_saved_file_holds_the_weights_once(tmp_path):
    module, x = with_constant_weights(of_bf16("1,256,6,6", "256,256,3,3", "1,256,4,4", "3x3", "bf01_oi01->bf01"))
    compiled = hilo.compile(module, "cpu")
    compiled.save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 1.2 * 256 * 256 * 9 * 2
    np.testing.assert_array_equal(hilo.load_executable(tmp_path / "saved")(x), compiled(x))

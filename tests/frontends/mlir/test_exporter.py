import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hilo
from hilo.errors import UnsupportedError
from hilo.hlo import ops
from hilo.hlo.module import Alias
from hilo.hlo.op import OPS
from hilo.reference.values import flatten
from tests.support.op_examples import NOT_IN_XLA, example
from tests.support.passes import assert_same_values, sample_arguments
from tests.support.random_modules import random_module
from tests.support.xla import hlo_printed_by_xla, run_in_xla, xla_reads

EXPORTED = {name: op for name, op in OPS.items() if name not in NOT_IN_XLA}
NEED_A_HOST = [
    name
    for name, op in EXPORTED.items()
    if issubclass(op, ops.Effect | ops.CustomCall | ops.AfterAll)
    and not issubclass(op, ops.Collective | ops.ReplicaId | ops.PartitionId)
]
NOT_ON_XLAS_CPU = ["collective-broadcast"]


def arguments_for(module):
    generator = np.random.default_rng(0)
    whole = sample_arguments(module, {}, special=0)
    return [x + generator.random(x.shape, np.float32) if x.dtype == np.float32 else x for x in whole]


def leaves_from_reference(module, arguments):
    return flatten(hilo.compile(module, "reference")(*arguments))


@pytest.mark.parametrize("name", [name for name in EXPORTED if name not in NEED_A_HOST + NOT_ON_XLAS_CPU])
def test_xla_and_hilo_compute_the_same_from_the_stablehlo_of_every_op(name):
    module = example(name)
    arguments, text = arguments_for(module), hilo.to_stablehlo(module)
    assert "chlo." not in text and "mhlo." not in text
    expected = leaves_from_reference(module, arguments)
    for results in (run_in_xla(module, *arguments), leaves_from_reference(hilo.parse(text), arguments)):
        for actual, wanted in zip(results, expected, strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            if jax.dtypes.issubdtype(wanted.dtype, np.inexact):
                np.testing.assert_allclose(actual.astype(complex), wanted.astype(complex), rtol=1e-5, atol=1e-5)
            else:
                np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("name", NEED_A_HOST + NOT_ON_XLAS_CPU)
def test_the_other_ops_come_back_with_their_attributes(name):
    module = example(name)
    there_and_back = hilo.parse(hilo.to_stablehlo(module))
    before, after = ([x.op for x in m.instructions if x.op.name == name] for m in (module, there_and_back))
    assert before == after


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=True))
def test_random_modules_come_back_computing_the_same(random):
    module = random_module(random.randrange)
    calls = [node.op for node in module.instructions if isinstance(node.op, ops.CustomCall)]
    if module.symbols or any(":T(" in str(op.attributes) and op.operand_layout_constraints for op in calls):
        with pytest.raises(UnsupportedError, match=r"symbolic|tiled"):
            hilo.to_stablehlo(module)
        return
    arguments = sample_arguments(module, {})
    actual = leaves_from_reference(hilo.parse(hilo.to_stablehlo(module)), flatten(tuple(arguments)))
    assert_same_values(tuple(actual), tuple(leaves_from_reference(module, arguments)), rounding=4)


def test_sources_and_donations_are_kept():
    module = hilo.parse("""HloModule m, input_output_alias={ {1}: (0, {}) }
        x = f32[2] parameter(0)  y = abs(x), metadata={source_file="m.py" source_line=4}  t = tuple(x, y)""")
    back = hilo.parse(hilo.to_stablehlo(module))
    assert (back.name, back.aliases, str(back.entry.root.operands[1].source)) == ("m", (Alias(1, 0),), "m.py:4")


def test_what_stablehlo_cannot_say_is_named_with_its_place():
    with pytest.raises(UnsupportedError, match=r"a\.hlo:1:1: .*cannot have a window"):
        hilo.to_stablehlo(hilo.parse('x = f32[] custom-call(), custom_call_target="f", window={size=2}', "a.hlo"))


def test_a_model_exported_from_pytorch_runs_in_xla():
    import torch
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    config = BertConfig(vocab_size=50, hidden_size=24, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48)
    model, tokens = BertModel(config).eval(), torch.randint(50, (2, 7))
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    actual = run_in_xla(hilo.export(model, (tokens, mask)), tokens.numpy(), mask.numpy())
    with torch.no_grad():
        np.testing.assert_allclose(actual[0], model(tokens, mask).last_hidden_state, atol=1e-5)


def test_a_composite_keeps_its_name_on_every_route():
    text = r"""
        func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
          %y = stablehlo.composite "my.flip" %x {composite_attributes = {n = 1 : i32, s = "a}\22b"}, decomposition = @f,
                                                 version = 2 : i32} : (tensor<2xf32>) -> tensor<2xf32>
          return %y : tensor<2xf32>
        }
        func.func private @f(%x: tensor<2xf32>) -> tensor<2xf32> {
          %y = stablehlo.negate %x : tensor<2xf32>
          return %y : tensor<2xf32>
        }
    """
    module = hilo.parse(text)
    for form in (str(module), xla_reads(str(module)).to_string(), hlo_printed_by_xla(text), hilo.to_stablehlo(module)):
        again = hilo.parse(form)
        assert again.entry.root.op.composite == ("my.flip", r'{n = 1 : i32, s = "a}\22b"}', 2)
        assert hilo.compile(again)(np.float32([1, -2])).tolist() == [-1, 2]

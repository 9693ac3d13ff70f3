"""Runs HLO text as native code and compares it with the interpreter."""

import numpy as np
import pytest

import hilo
from hilo.buffers.assign import assign_buffers
from hilo.hlo import ops
from hilo.hlo.dims import evaluate
from hilo.hlo.text.parser import parse_module
from hilo.passes.pipeline import pipeline
from hilo.targets.cpu import machine
from hilo.targets.cpu.target import CpuTarget

COMBINERS = "\n".join(
    f"{name}_{t} {{\n a = {t}[] parameter(0)\n b = {t}[] parameter(1)\n ROOT c = {t}[] {op}(a, b)\n}}"
    for name, op in (("add", "add"), ("max", "maximum"))
    for t in ("f32", "s32", "bf16")
)


def module_of(text):
    """`text` is the entry's body, which may use `add_f32`, `max_s32` and the like; or else a whole module."""
    return parse_module(text if "ENTRY" in text else f"HloModule m\n{COMBINERS}\nENTRY main {{\n{text}\n}}")


def random_arguments(module, sizes):
    rng = np.random.default_rng(0)
    arrays = []
    for parameter in module.entry.parameters:
        dims, dtype = [evaluate(size, sizes) for size in parameter.shape.dims], parameter.shape.dtype
        values = rng.standard_normal(dims) if dtype.is_float else rng.integers(-2 * dtype.is_signed, 12, dims)
        arrays.append(np.asarray(values > 4 if str(dtype) == "pred" else values).astype(dtype.numpy))
    return arrays


def assert_matches_reference(text, *size_choices, tolerance=1e-5):
    """The largest error is at most `tolerance` times the largest result."""
    module = module_of(text)
    native, reference = hilo.compile(module, "cpu"), hilo.compile(module, "reference")
    for sizes in size_choices or [{}]:
        arguments = random_arguments(module, sizes)
        results = [x if isinstance(x, tuple) else (x,) for x in (native(*arguments), reference(*arguments))]
        for actual, expected in zip(*results, strict=True):
            scale = np.abs(expected.astype(np.float64)).max(initial=0, where=np.isfinite(expected.astype(np.float64)))
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), 0, tolerance * scale)


def optimised(text, target=None):
    return pipeline(target or CpuTarget())(module_of(text))


def kernels_of(text):
    """The names of the ops in each fusion, in the order in which they run."""
    fusions = [node.op for node in optimised(text).entry.instructions if isinstance(node.op, ops.Fusion)]
    return [[node.op.name for node in fusion.calls.instructions] for fusion in fusions]


def fused_instructions(text):
    fusions = (node.op for node in optimised(text).entry.instructions if isinstance(node.op, ops.Fusion))
    return [node for fusion in fusions for node in fusion.calls.instructions]


def convolution(x, w, y, window, labels, dtype="f32"):
    """The text of one with an f32 result, from the sizes of its three arrays."""
    return f"""
        x = {dtype}[{x}] parameter(0)  w = {dtype}[{w}] parameter(1)
        ROOT y = f32[{y}] convolution(x, w), window={{size={window}}}, dim_labels={labels}
    """


def listing(text, for_machine, stage):
    target = CpuTarget(for_machine)
    return target.listing(assign_buffers(optimised(text, target)), stage)


@pytest.fixture(params=["host", "avx2"])
def each_machine(request, monkeypatch):
    """Runs a test with the host's vectors, and again with AVX2's where the host has wider ones."""
    if request.param == "avx2":
        if not machine.host().has("avx512f"):
            pytest.skip("the host's own vectors are no wider than AVX2's")
        monkeypatch.setattr("hilo.targets.cpu.target.host", lambda: machine.AVX2)

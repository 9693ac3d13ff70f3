"""A convolution over a dilated input as one dense convolution for each phase of the result.

Of the taps, only every `dilation`-th meets a real element, and which ones depends on the position modulo `dilation`.
"""

import itertools
import math

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import Dim, ceil_div
from hilo.hlo.module import Instruction
from hilo.passes.rewrite import RulePass

_MOST_PHASES = 16


def _rewrite(b: Builder, node: Instruction) -> Instruction | None:
    op = node.op
    if not isinstance(op, ops.Convolution) or not 1 < math.prod(w.base_dilation for w in op.window) <= _MOST_PHASES:
        return None
    if any(w.stride * w.window_dilation > 1 or not isinstance(w.size + w.low, int) for w in op.window):
        return None
    labels, dims = op.dim_labels, node.shape.dims
    dilations = [w.base_dilation for w in op.window]
    counts = [ceil_div(dims[d], step) for d, step in zip(labels.output_spatial, dilations)]
    phases = [_phase(b, node, phase, counts) for phase in itertools.product(*map(range, dilations))]
    part = phases[0].shape.dims
    y = b.reshape(b.concatenate([b.reshape(x, (1, *part)) for x in phases], 0), (*dilations, *part))

    # Each phase number goes just inside its dimension, which interleaves the phases.
    phase_of = {d: k for k, d in enumerate(labels.output_spatial)}
    order = [n for d in range(len(dims)) for n in (len(dilations) + d, phase_of.get(d)) if n is not None]
    joined = [size * dilations[phase_of[d]] if d in phase_of else size for d, size in enumerate(part)]
    return b.slice(b.reshape(b.transpose(y, order), joined), [0] * len(dims), dims)


def _phase(b: Builder, node: Instruction, phase: tuple[int, ...], counts: list[Dim]) -> Instruction:
    """The results at `phase`, `phase + dilation` and so on: `counts` of them along each dimension."""
    op, (x, kernel) = node.op, node.operands
    assert isinstance(op, ops.Convolution)
    labels, window = op.dim_labels, []
    kernel = b.reverse(kernel, [d for d, w in zip(labels.kernel_spatial, op.window) if w.reversed])
    for w, offset, count, along, taps in zip(op.window, phase, counts, labels.input_spatial, labels.kernel_spatial):
        first = (w.low - offset) % w.base_dilation
        kernel = b.slice_along(kernel, taps, min(first, w.size), w.size, w.base_dilation)  # type: ignore[type-var]
        size, low = kernel.shape.dims[taps], (w.low - offset - first) // w.base_dilation
        window.append(ops.WindowDimension(size, low=low, high=count + size - 1 - low - x.shape.dims[along]))
    if any(w.size == 0 for w in window):
        sizes = dict(zip(labels.output_spatial, counts))
        return b.full([sizes.get(d, size) for d, size in enumerate(node.shape.dims)], 0, op.dtype)
    return b.emit(op.clone(window=tuple(window)), x, kernel)


SPLIT_PHASES = RulePass("split-phases", _rewrite)

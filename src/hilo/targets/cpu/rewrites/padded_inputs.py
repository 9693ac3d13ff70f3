"""Pads a convolution's input beforehand, where that spares its kernel more than the copy costs.

A product can then read its patches where they lie, which matters if few output features would share a copy of them.
A wide depthwise convolution is spared a mask for each tap, which matters where masks are dear.
"""

from functools import partial

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import product, tuning_size
from hilo.hlo.module import Instruction
from hilo.passes.rewrite import RulePass
from hilo.targets.cpu.machine import Machine

_FEWEST_TAPS = 16
_FEWEST_READS = 4
"""Of each element of the input, by the windows that overlap it."""


def pad_inputs(machine: Machine) -> RulePass:
    return RulePass("pad-inputs", partial(_rewrite, machine))


def _rewrite(machine: Machine, b: Builder, node: Instruction) -> Instruction | None:
    """Constant weights put the channels in the lanes, which need no masks, and are quick to copy."""
    if not isinstance(op := node.op, ops.Convolution) or isinstance(node.operands[1].op, ops.Constant):
        return None
    if all(w.low == w.high == 0 for w in op.window) or any(w.base_dilation > 1 for w in op.window):
        return None
    x, kernel = node.operands
    taps = tuning_size(product(w.size for w in op.window))
    if kernel.shape.dims[op.dim_labels.kernel_input_feature] == 1 and op.feature_group_count > 1:
        is_worth_it = taps >= _FEWEST_TAPS and not machine.has("avx512f")
    else:
        is_worth_it = _is_narrow(node, op, machine) and _reads(node, op, taps) >= _FEWEST_READS
    if not is_worth_it:
        return None
    edges = {d: w.padding for d, w in zip(op.dim_labels.input_spatial, op.window)}
    padded = b.pad(x, 0, [edges.get(d, ops.Padding()) for d in range(x.shape.rank)])
    return b.emit(op.clone(window=tuple(w._replace(low=0, high=0) for w in op.window)), padded, kernel)


def _is_narrow(node: Instruction, op: ops.Convolution, machine: Machine) -> bool:
    """Whether a group's output features make one panel of whole vectors, and the tiles can take the input as it is."""
    dtype, groups = node.operands[0].shape.dtype, op.feature_group_count * op.batch_group_count
    width = tuning_size(node.shape.dims[op.dim_labels.output_feature]) // groups * dtype.bits // 8
    return dtype is dtype.accumulator and width % machine.vector_bytes == 0 and width <= machine.tuning.panel_bytes


def _reads(node: Instruction, op: ops.Convolution, taps: int) -> float:
    positions = product(node.shape.dims[d] for d in op.dim_labels.output_spatial)
    pixels = product(node.operands[0].shape.dims[d] for d in op.dim_labels.input_spatial)
    return taps * tuning_size(positions) / max(tuning_size(pixels), 1)

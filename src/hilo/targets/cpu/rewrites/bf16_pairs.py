"""A convolution of bf16 as one of words that each hold two input features, which one instruction multiplies.

A dot's factors usually run along its sum, and its tiles take them as they are. A convolution's seldom do. Each feature
of a group's first half is paired with one of its second, which keeps rows whole in any layout. Constant weights, which
have the channels last, pair neighbours instead.
"""

import numpy as np

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import ceil_div, tuning_size
from hilo.hlo.dtypes import DType
from hilo.hlo.formula import Formula
from hilo.hlo.literal import Literal
from hilo.hlo.module import Instruction
from hilo.hlo.shape import Layout
from hilo.passes.expand.graphs import pad_along
from hilo.passes.rewrite import RulePass

_FEWEST_OUTPUTS = 8
"""For each group. With fewer, pairing takes longer than it saves."""


def _rewrite(b: Builder, node: Instruction) -> Instruction | None:
    op = node.op
    if not isinstance(op, ops.Convolution) or {x.shape.dtype for x in node.operands} != {DType.BF16}:
        return None
    (x, kernel), labels = (Formula(b, x) for x in node.operands), op.dim_labels
    outputs = tuning_size(node.shape.dims[labels.output_feature]) // (op.feature_group_count * op.batch_group_count)
    has_pairs = tuning_size(kernel.dims[labels.kernel_input_feature]) > 1 and 0 not in (*x.dims, *kernel.dims)
    if op.dtype.accumulator is not DType.F32 or op.asks_for_precision or outputs < _FEWEST_OUTPUTS or not has_pairs:
        return None
    weights = kernel.node.op.literal if isinstance(kernel.node.op, ops.Constant) else None
    words = [_paired(x, labels.input_feature, op.feature_group_count, are_neighbours=weights is not None)]
    if weights is not None:
        words.append(b.emit(ops.Constant(_constant_pairs(weights, labels))))
        rank = len(kernel.dims)
        labels = ops.ConvolutionDimensions(*labels[:3], 0, rank - 1, tuple(range(1, rank - 1)), *labels[-3:])
    else:
        words.append(_paired(kernel, labels.kernel_input_feature, 1, are_neighbours=False))
    paired = op.clone(dtype=DType.F32, dim_labels=labels, packed=ops.Packing(DType.BF16, DType.BF16))
    return b.convert(b.emit(paired, *words), op.dtype)


def _paired(x: Formula, axis: int, groups: int, are_neighbours: bool) -> Instruction:
    b, before, after, size = x.b, x.dims[:axis], x.dims[axis + 1 :], x.dims[axis] // groups
    half, along = ceil_div(size, 2), axis + 1
    even = pad_along(x.reshape((*before, groups, size, *after)), along, 0, high=2 * half - size).node
    cuts = ((0, 2 * half, 2), (1, 2 * half, 2)) if are_neighbours else ((0, half, 1), (half, 2 * half, 1))
    low, high = (x.wrap(b.slice_along(even, along, *cut)).view(DType.U16).to(DType.S32) for cut in cuts)
    return (low | high << 16).reshape((*before, groups * half, *after)).node


def _constant_pairs(weights: Literal, labels: ops.ConvolutionDimensions) -> Literal:
    """With the input features last. That is only another layout, so a saved file still holds the weights once."""
    order = labels.kernel_output_feature, *labels.kernel_spatial, labels.kernel_input_feature
    array = np.ascontiguousarray(weights.array.transpose(order))
    if array.shape[-1] % 2:
        return Literal(np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 1)]).view(np.int32))
    return Literal(array.view(np.int32), (*weights.origin, weights.shape.with_layout(Layout(order[::-1]))))


PAIR_BF16 = RulePass("pair-bf16", _rewrite)

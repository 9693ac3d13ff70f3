"""A convolution whose window is longer than its input would multiply mostly padding.

That is the usual gradient of one that covers most of its input, such as a filter as wide as a word's embedding. Taps
that meet nothing but padding are dropped. Where results still far outnumber inputs, each input meets all the taps as
further output features, and the overlapping products are added up afterwards.
"""

import math
from functools import reduce

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import concrete, product, tuning_size
from hilo.hlo.module import Instruction
from hilo.hlo.op import inverse
from hilo.passes.rewrite import RulePass

_MOST_INPUTS = 32
"""Along one dimension. Each is a term of the final sum."""
_WORTH_ONE_SUM, _WORTH_OVERLAPS = 1.4, 2
"""Results for each input: along one dimension, and along all."""
_FEWEST_FEATURES, _TERMS_TO_ADDITION = 16, 32
"""The multiplications that take as long as storing one product does, and as adding it in."""


def _rewrite(b: Builder, node: Instruction) -> Instruction | None:
    op = node.op
    if not isinstance(op, ops.Convolution) or op.packed or op.batch_group_count > 1 or 0 in node.shape.dims:
        return None
    (x, kernel), labels = node.operands, op.dim_labels
    window, waste = list(op.window), dict[int, float]()
    for d, w in enumerate(op.window):
        sizes = x.shape.dims[labels.input_spatial[d]], node.shape.dims[labels.output_spatial[d]], w.size, w.low
        if w.base_dilation > 1 or not all(isinstance(n, int) for n in sizes):
            continue
        inputs, results, size, low = map(concrete, sizes)
        step, last_start = w.window_dilation, (results - 1) * w.stride - low
        first, stop = max(-(last_start // step), 0), min((inputs - 1 + low) // step + 1, size)
        if inputs and first < stop:
            start = size - stop if w.reversed else first
            kernel = b.slice_along(kernel, labels.kernel_spatial[d], start, start + stop - first)
            window[d] = w._replace(size=stop - first, low=low - first * step, high=w.high - (size - stop) * step)
            if w.stride == 1 < stop - first and inputs <= _MOST_INPUTS and results >= _WORTH_ONE_SUM * inputs:
                waste[d] = results / inputs
    op = op.clone(window=tuple(window))
    additions = sum(concrete(x.shape.dims[labels.input_spatial[d]]) - 1 for d in waste)
    features = tuning_size(kernel.shape.dims[labels.kernel_input_feature])
    terms = features * tuning_size(product(w.size for w in window))
    are_sums_cheap = not additions or (features >= _FEWEST_FEATURES and terms >= _TERMS_TO_ADDITION * additions)
    if math.prod(waste.values()) >= _WORTH_OVERLAPS and are_sums_cheap:
        return _by_overlaps(b, op, x, kernel, list(waste))
    return b.emit(op, x, kernel) if op != node.op else None


def _by_overlaps(
    b: Builder, op: ops.Convolution, x: Instruction, kernel: Instruction, spread: list[int]
) -> Instruction:
    """`spread` are the numbers of the spatial dimensions whose taps become features."""
    labels, rank = op.dim_labels, len(op.window)
    kernel = b.reverse(b.transpose(kernel, labels.kernel), [2 + d for d in spread if not op.window[d].reversed])
    (outputs, inputs, *_), taps = kernel.shape.dims, [op.window[d].size for d in spread]
    window = tuple(ops.WindowDimension(1) if d in spread else w for d, w in enumerate(op.window))
    kernel = b.transpose(kernel, [0, *(2 + d for d in spread), 1, *(2 + d for d in range(rank) if d not in spread)])
    kernel = b.reshape(kernel, (outputs * math.prod(taps), inputs, *(w.size for w in window)))
    plain = ops.ConvolutionDimensions(*labels[:3], *ops.ConvolutionDimensions.channels_first(rank)[3:])
    y = b.emit(op.clone(dtype=op.dtype.accumulator, dim_labels=plain, window=window), x, kernel)
    y = b.reshape(y, (y.shape.dims[0], outputs, *taps, *y.shape.dims[2:]))
    for d in spread:
        y = _overlapped(b, y, y.shape.rank - rank + d, op.window[d])
    return b.transpose(b.convert(y, op.dtype), inverse(labels.output))


def _overlapped(b: Builder, y: Instruction, axis: int, w: ops.WindowDimension) -> Instruction:
    """Dimension 2 has the taps, and `axis` the inputs. The results take the place of the inputs."""
    count, span = concrete(y.shape.dims[axis]), (w.size - 1) * w.window_dilation
    y = b.transpose(y, [0, 1, *range(3, axis + 1), 2, *range(axis + 1, y.shape.rank)])
    dims, along = y.shape.dims[: axis - 1] + y.shape.dims[axis:], axis - 1

    def share(i: int) -> Instruction:
        edges = ops.Padding(w.low - span + i, w.high - span + count - 1 - i, w.window_dilation - 1)
        padding = [edges if d == along else ops.Padding() for d in range(len(dims))]
        return b.pad(b.reshape(b.slice_along(y, along, i, i + 1), dims), 0, padding)

    return reduce(b.add, map(share, range(count)))


SKIP_PADDING = RulePass("skip-padding", _rewrite)

"""How the CPU likes arrays to lie.

Its kernels read and write any layout, so little is worth rearranging. Constant weights are packed as the panels of a
product, which then copies nothing and has its output features in the vector lanes.
"""

import math
from collections.abc import Sequence
from functools import partial

from hilo.hlo import ops
from hilo.hlo.analysis.index_maps import folded_dims
from hilo.hlo.dims import concrete, product, tuning_size
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Instruction
from hilo.hlo.op import other_dimensions
from hilo.hlo.shape import Layout
from hilo.kernel.elements import UNROLLED_WINDOW
from hilo.passes.target import LayoutPreference
from hilo.reference.values import sizes_of
from hilo.targets.cpu.machine import Machine


def preference_of(node: Instruction, machine: Machine) -> LayoutPreference | None:
    match node.op:
        case ops.Dot() as op:
            free = op.rhs_free_dims(node.operands[1].shape.rank)
            packed = _panels(node, op.rhs_contracting_dims, free[-1], machine) if free else None
            return LayoutPreference(Layout.row_major(node.shape.rank), (None, packed), only_minor=True)
        case ops.Convolution(dim_labels=labels) if isinstance(node.operands[1].op, ops.Constant) or _has_bytes(node):
            # Channels go last, so that each pixel is a row of the next product.
            result = Layout((labels.output_feature, *reversed(labels.output_spatial), labels.output_batch))
            summed = (*labels.kernel_spatial, labels.kernel_input_feature)
            if node.op.feature_group_count > 1:
                return LayoutPreference(result, (None, Layout((labels.kernel_output_feature, *reversed(summed)))))
            if _is_written_out(node):
                return LayoutPreference(result, _for_either_lanes(node.op, node.shape.rank), True)
            is_deep = concrete(node.operands[1].shape.dims[labels.kernel_input_feature]) >= machine.lanes(4)
            packed = (
                _panels(node, summed, labels.kernel_output_feature, machine) if is_deep or _has_bytes(node) else None
            )
            along_channels = Layout((*reversed(summed), labels.kernel_output_feature)) if is_deep else None
            return LayoutPreference(result, (None, packed or along_channels))
        case ops.Convolution() as op if _has_lone_channels(node, op, machine):
            return _following_input(op, node.shape.rank)
        case ops.Convolution() as op if _is_written_out(node):
            return LayoutPreference(Layout.row_major(node.shape.rank), _for_either_lanes(op, node.shape.rank), True)
        case ops.Convolution(dim_labels=labels, window=window) if any(w.size != 1 for w in window):
            # Each input is read once for every tap, so it should run the same way as the weights do.
            rank = node.shape.rank
            minor = labels.input_spatial if labels.kernel_spatial[-1] == rank - 1 else (labels.input_feature,)
            return LayoutPreference(Layout.row_major(rank), (_with_last(rank, *minor),), True)
        case ops.DotNibbles():
            weights = (nibble_panels(sizes_of(x.shape.dims), 0, machine) for x in node.operands[1:])
            return LayoutPreference(Layout.row_major(2), (Layout.row_major(2), *weights), copy_arguments=True)
        case ops.Fusion():  # A rewrite has fused this already, with its dimensions in the order that suits it.
            operands = tuple(Layout.row_major(x.shape.rank) for x in node.operands)
            return LayoutPreference(Layout.row_major(node.shape.rank), operands, copy_arguments=True)
    return None


def _has_bytes(node: Instruction) -> bool:
    return bool(node.op.attributes["packed"]) and node.shape.dtype.is_integer


def _with_last(rank: int, *minor: int) -> Layout:
    return Layout((*other_dimensions(rank, minor), *minor)[::-1])


def _is_written_out(node: Instruction) -> bool:
    """Whether a convolution has so few terms that it is plain loops, which copy neither operand."""
    terms = product(folded_dims(node))
    return isinstance(terms, int) and terms <= UNROLLED_WINDOW and not _has_bytes(node)


def _for_either_lanes(op: ops.Convolution, rank: int) -> tuple[Layout, Layout]:
    """Pixels or output features, whichever the result has last. The other operand is then broadcast."""
    return _with_last(rank, *op.dim_labels.input_spatial), _with_last(rank, op.dim_labels.kernel_output_feature)


def _channel(op: ops.Convolution) -> int:
    """The input's dimension that is cut into groups."""
    return op.dim_labels.input_batch if op.batch_group_count > 1 else op.dim_labels.input_feature


def _has_lone_channels(node: Instruction, op: ops.Convolution, machine: Machine) -> bool:
    """Whether it is depthwise, or gives such a one's gradient, with channels enough for a vector."""
    channels = node.operands[0].shape.dims[_channel(op)], node.shape.dims[op.dim_labels.output_feature]
    groups = op.batch_group_count * op.feature_group_count
    return groups >= machine.lanes(4) and channels == (groups, groups)


def _following_input(op: ops.Convolution, rank: int) -> LayoutPreference:
    """The lanes take pixels, unless the input has its channels last. Then the other two arrays do too."""
    labels, last = op.dim_labels, partial(_with_last, rank)
    operands = last(_channel(op)), last(labels.kernel_output_feature)
    by_channels = LayoutPreference(last(labels.output_feature), operands, True)
    operands = last(*labels.input_spatial), last(*labels.kernel_spatial)
    return LayoutPreference(last(*labels.output_spatial), operands, True, alternative=by_channels)


def _panels(node: Instruction, summed: Sequence[int], columns: int, machine: Machine) -> Layout | None:
    """For a second operand that is constant, and that the tiles multiply as it is."""
    weights = node.operands[1]
    is_ready = weights.shape.dtype in (DType.F32, DType.F64) or node.op.attributes["packed"]
    if not (isinstance(weights.op, ops.Constant) and is_ready) or 0 in (dims := weights.op.literal.array.shape):
        return None
    rows, size = tuning_size(node.shape.count) // dims[columns], node.shape.dtype.accumulator.size
    if isinstance(node.op, ops.Convolution):
        return panels(dims, size, summed, columns, rows, machine) if rows > machine.tuning.thin else None
    # One layout for any number of rows lets programs share their weights.
    is_worth_it = rows > machine.tuning.thin or weights.op.literal.array.nbytes > machine.tuning.least_streamed_bytes
    return panels(dims, size, summed, columns, 1, machine) if is_worth_it else None


def nibble_panels(dims: Sequence[int], columns: int, machine: Machine) -> Layout | None:
    """For the codes or the scales of 4-bit weights, which are summed over all dimensions after `columns`."""
    return panels(dims, 4, range(columns + 1, len(dims)), columns, 1, machine)


def panels(
    dims: Sequence[int], size: int, summed: Sequence[int], columns: int, rows: int, machine: Machine
) -> Layout | None:
    """Tiles of the whole sum by one panel's width, for elements of `size` bytes. The last may be padded."""
    widths = [machine.tuning.panel_bytes // size * quarters // 4 for quarters in (4, 3, 2)]
    fitting = [n for n in widths if dims[columns] % n == 0] or widths[:1] * (dims[columns] > widths[0])
    if not fitting:
        return None
    width = fitting[0]
    if rows <= machine.tuning.few_rows:  # Then a panel is a task, and the cores should get as many columns each.
        panels = math.prod(dims[d] for d in other_dimensions(len(dims), summed))
        width = min(fitting, key=lambda n: math.ceil(panels / n / machine.cores) * (n + 1))
    order = (*other_dimensions(len(dims), (*summed, columns)), *summed, columns)
    return Layout(order[::-1], ((*(dims[d] for d in summed), width),))

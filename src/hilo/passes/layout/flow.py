"""How a layout flows through each op, from an operand to the result and back."""

from collections.abc import Sequence

from hilo.hlo import ops
from hilo.hlo.dimension_maps import Role
from hilo.hlo.module import Instruction
from hilo.hlo.shape import Dims, Layout
from hilo.passes.layout.algebra import extended, permuted, reshaped, resized, restricted


def carriers(node: Instruction) -> Sequence[Instruction]:
    """The operands whose layouts bear on the result's."""
    match node.op:
        case ops.Elementwise() | ops.Concatenate():
            return [x for x in node.operands if x.shape.dims]
        case ops.Reduction() | ops.Scatter():
            return node.operands[: len(node.operands) // 2]
        case ops.View() | ops.Pad() | ops.DynamicOp() | ops.RowTransform() if node.shape.is_array:
            return node.operands[:1]
        case ops.BitcastConvert() if node.shape.rank == node.operands[0].shape.rank:
            return node.operands
    return ()


def forwards(node: Instruction, x: Instruction, layout: Layout) -> Layout | None:
    """The natural layout of `node` when its carrier `x` has `layout`."""
    return _across(node, x, layout, is_forwards=True)


def backwards(node: Instruction, x: Instruction, layout: Layout) -> Layout | None:
    """The natural layout of the carrier `x` when `node` has `layout`."""
    # A row-major result says nothing of where the reduced dimensions should lie.
    if isinstance(node.op, ops.Reduce) and layout == Layout.row_major(len(layout.minor_to_major)):
        return None
    return _across(node, x, layout, is_forwards=False)


def _across(node: Instruction, x: Instruction, layout: Layout, is_forwards: bool) -> Layout | None:
    if isinstance(node.op, ops.Elementwise):
        return layout
    dims, new_dims = (x.shape.dims, result_dims(node)) if is_forwards else (result_dims(node), x.shape.dims)
    if isinstance(node.op, ops.Reshape):
        return reshaped(layout, dims, new_dims)
    places = dict(sorted(pair if is_forwards else pair[::-1] for pair in _places(node, x).items()))
    if len(new_dims) > len(dims):
        return extended(layout, list(places.values()), len(new_dims))
    kept = sorted(places, key=places.__getitem__)
    moved = restricted(layout, kept) if len(kept) < len(dims) else permuted(layout, list(places.values()))
    return resized(moved, tuple(dims[d] for d in kept), new_dims)


def _places(node: Instruction, x: Instruction) -> dict[int, int]:
    """The dimension of the result along which each of the carrier's runs, unless it is reduced."""
    # A concatenation's operands all map alike, and asking about them all for each would take quadratic time.
    links = (node.op.dimension_map(x.shape) if isinstance(node.op, ops.Concatenate) else node.dimension_map())[0]
    return {d: link.number for d, link in enumerate(links) if link and link.role is not Role.FOLDED}


def result_dims(node: Instruction) -> Dims:
    """The dimensions of an array, or those that the arrays of a variadic op share."""
    return (node.shape.elements[0] if node.shape.elements else node.shape).dims

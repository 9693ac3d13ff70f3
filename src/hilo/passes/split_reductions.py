"""A reduction in two steps, the first of which has more results to share out. Each target says when that pays."""

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import ceil_div
from hilo.hlo.module import Instruction
from hilo.passes.simplify.patterns import binary_op


def can_split(node: Instruction) -> bool:
    """Whether it is a reduction by one op that has an identity, with which the last part can be filled up."""
    if not isinstance(node.op, ops.Reduce) or node.shape.is_tuple or not node.op.dimensions:
        return False
    op = binary_op(node.op.to_apply)
    return isinstance(op, ops.Binary) and op.identity(node.shape.dtype) is not None


def reduce_in_parts(b: Builder, node: Instruction, cut: int, parts: int, keep_apart: bool = False) -> Instruction:
    """Cuts that dimension into parts. `keep_apart` forbids fusion to put the two steps together again."""
    op = binary_op(node.op.computations[0])
    assert isinstance(node.op, ops.Reduce) and isinstance(op, ops.Binary)
    (x, initial), dtype, dimensions = node.operands, node.shape.dtype, node.op.dimensions
    dims, filler, working = x.shape.dims, op.identity(dtype), dtype.accumulator if isinstance(op, ops.Add) else dtype
    assert filler is not None
    length = ceil_div(dims[cut], parts)
    padding = [ops.Padding(high=(parts * length - size) * (d == cut)) for d, size in enumerate(dims)]
    shares = b.reshape(b.pad(b.convert(x, working), filler, padding), (*dims[:cut], parts, length, *dims[cut + 1 :]))
    first = b.reduce(shares, op, filler, [d + (d >= cut) for d in dimensions])
    first = b.emit(ops.OptimizationBarrier(), first) if keep_apart else first
    among_kept = sum(d not in dimensions for d in range(cut))
    return b.convert(b.reduce(first, op, b.convert(initial, working), [among_kept]), dtype)

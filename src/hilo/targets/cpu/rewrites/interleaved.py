"""Statistics of groups that are interleaved in memory, as a group norm's are when its channels come last.

Each pixel has a few elements of every group in turn, too few for a vector. So a reduction first goes down the pixels,
for all of those columns at once, and a broadcast first stores one whole pixel.
"""

from collections.abc import Collection, Sequence
from itertools import takewhile

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import product, tuning_size
from hilo.hlo.indexing import sizeable
from hilo.hlo.module import Instruction
from hilo.hlo.op import other_dimensions
from hilo.hlo.shape import Shape
from hilo.passes.layout.algebra import restricted
from hilo.passes.rewrite import RulePass
from hilo.passes.simplify.patterns import binary_op
from hilo.passes.split_reductions import can_split

_FEWEST_PIXELS, _FEWEST_COLUMNS = 16, 32
_VECTOR, _FEW_LINES = 16, 128
"""Runs this long suit a broadcast, and a reduction, which also skips from one to the next."""


def _count(shape: Shape, dimensions: Sequence[int]) -> int:
    return tuning_size(product(shape.dims[d] for d in dimensions))


def _pixels(whole: Shape, in_group: Collection[int], long_run: int) -> list[int]:
    """Those of a group's dimensions that lie outside the columns, minor first; none if it is not interleaved."""
    order = sizeable(whole.dims, whole.effective_layout.minor_to_major)
    run = list(takewhile(in_group.__contains__, order))
    columns = run + list(takewhile(lambda d: d not in in_group, order[len(run) :]))
    pixels = [d for d in order[len(columns) :] if d in in_group]
    is_worth_it = _count(whole, pixels) >= _FEWEST_PIXELS**2 and _count(whole, columns) >= _FEWEST_COLUMNS
    return pixels if is_worth_it and 1 < _count(whole, run) < long_run and not whole.effective_layout.tiles else []


def _part(whole: Shape, kept: Sequence[int]) -> Shape:
    return Shape(whole.dtype, tuple(whole.dims[d] for d in kept), restricted(whole.effective_layout, kept))


def _stored(b: Builder, x: Instruction) -> Instruction:
    return Instruction(ops.OptimizationBarrier(), (x,), x.shape, b.source)


def _rewrite(b: Builder, node: Instruction) -> Instruction | None:
    op = node.op
    if isinstance(op, ops.Broadcast) and op.dimensions and node.shape.dtype.is_float:
        if pixels := _pixels(node.shape, other_dimensions(node.shape.rank, op.dimensions), _VECTOR):
            kept = other_dimensions(node.shape.rank, pixels)
            pixel = _part(node.shape, kept)
            first = ops.Broadcast(pixel.dims, tuple(map(kept.index, op.dimensions)))
            one = _stored(b, Instruction(first, node.operands, pixel, b.source))
            return node.with_operands([one], op.clone(dimensions=tuple(kept)))
    elif isinstance(op, ops.Reduce) and can_split(node) and node.shape.dtype is node.shape.dtype.accumulator:
        x, initial = node.operands
        if pixels := _pixels(x.shape, op.dimensions, _FEW_LINES):
            if _count(x.shape, pixels[:-1]) >= _FEWEST_PIXELS:
                pixels.pop()  # The cores share out the outermost.
            kept, combiner = other_dimensions(x.shape.rank, pixels), binary_op(op.to_apply)
            assert isinstance(combiner, ops.Binary)
            identity = combiner.identity(x.shape.dtype)
            assert identity is not None
            columns = b.reduce(x, combiner, identity, pixels)
            columns = Instruction(columns.op, columns.operands, _part(x.shape, kept), b.source)
            rest = tuple(kept.index(d) for d in op.dimensions if d in kept)
            return node.with_operands([_stored(b, columns), initial], op.clone(dimensions=rest))
    return None


SPLIT_INTERLEAVED = RulePass("split-interleaved", _rewrite)

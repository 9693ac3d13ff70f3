"""A long reduction becomes two, so that the first has rows for every core.

That suits one with few results. It also suits one down the columns of a large array, which would otherwise take a few
lines from every page, and half of them from another core's cache.
"""

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import tuning_size
from hilo.hlo.module import Instruction
from hilo.passes.rewrite import RulePass
from hilo.passes.split_reductions import can_split, reduce_in_parts

_LONG = 1 << 17
_FEW_RESULTS = 32
_TALL, _FAR_BYTES = 512, 2 << 20
_PARTS = range(64, 7, -1)


def _rewrite(b: Builder, node: Instruction) -> Instruction | None:
    if not can_split(node) or node.shape.dtype is not node.shape.dtype.accumulator:
        return None
    assert isinstance(node.op, ops.Reduce)
    x = node.operands[0].shape
    goes_down_columns = x.rank - 1 not in node.op.dimensions and tuning_size(x.byte_size) >= _FAR_BYTES
    is_tall = (
        goes_down_columns and 0 in node.op.dimensions and tuning_size(x.count) >= _TALL * tuning_size(node.shape.count)
    )
    if not is_tall and (tuning_size(node.shape.count) > _FEW_RESULTS or tuning_size(x.count) < _LONG):
        return None
    outermost = next((d for d in sorted(node.op.dimensions) if tuning_size(x.dims[d]) >= min(_PARTS)), None)
    if outermost is None:
        return None
    size = x.dims[outermost]
    parts = next((n for n in _PARTS if size % n == 0), min(tuning_size(size), max(_PARTS)))
    total = reduce_in_parts(b, node, outermost, parts, keep_apart=True)
    return b.emit(ops.OptimizationBarrier(), total) if is_tall else total  # Or its readers would go down columns too.


SPLIT_LONG_REDUCTIONS = RulePass("split-reductions", _rewrite)

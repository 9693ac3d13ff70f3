"""Chooses which values a forward program keeps for the backward one.

Keeping all that autograd saves costs memory and its traffic, though much of it is a few elementwise steps from
something else that is kept. So one sweep, in the forward program's order, finds the fewest bytes from which each value
can be had: its own, or its operands' if it is cheap. A wanted value makes way for its sources if they are much smaller,
and what is at hand from then on costs nothing. Every wanted value follows from the residuals and what is given by cheap
steps alone. The graph's arguments are not given, since they may change before the backward pass: they cost a copy.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set

from hilo.hlo import ops
from hilo.hlo.dims import tuning_size
from hilo.hlo.module import Instruction, post_order

_CHEAP = (
    *(ops.View, ops.Constant, ops.Iota, ops.GetDimensionSize),
    *(ops.Elementwise, ops.BitcastConvert, ops.Pad, ops.Concatenate),
)
_WORTH_DERIVING = 0.6
"""A value makes way for sources of at most this share of its size, as an f32 log-softmax does for bf16 logits."""


def choose_residuals(
    forward: Sequence[Instruction], backward: Sequence[Instruction], given: Collection[Instruction]
) -> list[Instruction]:
    """What autograd would save, less what is cheap to work out again from the rest and from what is `given`.

    One product's operand is not worked out from another's that is: along a residual stream, the last layer's gradient
    would have to repeat every layer.
    """
    earlier = post_order(forward)
    known = set(earlier)
    later = post_order(backward, known=known)
    wanted = {_behind_views(x) for x in (*backward, *(x for node in later for x in node.operands)) if x in known}
    contractions = (node for node in earlier if isinstance(node.op, ops.Contraction))
    contracted = {_behind_views(x) for node in contractions for x in node.operands}
    wanted |= _covered_by_slices(wanted)
    costs: dict[Instruction, float] = dict.fromkeys(given, 0)  # The fewest bytes to keep, to work out each value.
    residuals: list[Instruction] = []
    derived, from_derived_operands = set[Instruction](), set[Instruction]()
    for node in earlier:
        if node not in costs:
            size = sum(tuning_size(leaf.byte_size) for leaf in node.shape.leaves()) + 1
            is_chained = not from_derived_operands.isdisjoint(node.operands)
            is_cheap = isinstance(node.op, _CHEAP) and not (is_chained and node in contracted)
            sources = sum(costs[x] for x in set(node.operands)) if is_cheap else math.inf
            if sources <= size * (_WORTH_DERIVING if node in wanted else 1):
                derived.add(node)
                from_derived_operands |= {node} if is_chained or node in contracted else set()
            costs[node] = min(size, sources)
        if node in wanted and costs[node]:
            needed = _sources(node, derived, costs)
            residuals += [x for x in needed if x not in derived]
            costs.update(dict.fromkeys(needed, 0))
    return residuals


def _sources(node: Instruction, derived: Set[Instruction], costs: Mapping[Instruction, float]) -> list[Instruction]:
    """The node, and all that it is derived from which is not yet at hand."""
    found = [node]
    for x in found:
        found += [y for y in dict.fromkeys(x.operands) if x in derived and costs[y] and y not in found]
    return found


def _covered_by_slices(wanted: Set[Instruction]) -> set[Instruction]:
    """Values that are wanted piece by piece, as queries, keys and values are. One array saves copying the pieces."""
    sliced = Counter[Instruction]()
    for node in wanted:
        if isinstance(node.op, ops.Slice):
            sliced[_behind_views(node.operands[0])] += tuning_size(node.shape.count)
    return {whole for whole, count in sliced.items() if count >= tuning_size(whole.shape.count)}


def _behind_views(node: Instruction) -> Instruction:
    """The value that a node rearranges. A slice is not looked through, since it may be far smaller."""
    while isinstance(node.op, ops.View) and not isinstance(node.op, ops.Slice):
        [node] = node.operands
    return node

"""Finding attention: a dot, work along the rows of its result, and a second dot that sums those rows."""

import heapq
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple, TypeAlias

from hilo.hlo import ops
from hilo.hlo.module import Instruction
from hilo.passes.fusion.attention.parts import NO_LABELS, Element, Labels, label_parts
from hilo.passes.fusion.group import Group, Loops, Visit, operand_visits, points

Users: TypeAlias = Mapping[Instruction, Sequence[Instruction]]

WIDEST_HEAD = 256
"""Beyond this the dots, and not the scores' trip through memory, decide the time."""

_FEWEST = 5
_LONGEST_CHAIN = 64
_PLACE_BY_PLACE = (ops.Elementwise, ops.Bitcast, ops.Reshape, ops.Transpose, ops.Copy)
_ALONG_ROWS = (*_PLACE_BY_PLACE, ops.Broadcast, ops.Reduce)


class Attention(NamedTuple):
    """What lies between the first dots and an operand of the second, last first. Others read the `stored` rows too."""

    members: Sequence[Instruction] = ()
    stored: Set[Instruction] = frozenset()
    labels: Labels = NO_LABELS


def find_attention(
    second: Group,
    users: Users | None,
    position: Mapping[Instruction, int],
    for_training: bool,
    fewest_queries: int = _FEWEST,
) -> Attention:
    """`for_training` admits weights that are rebuilt from the statistics of a softmax.

    Without `users`, it finds what the dot would have if it rebuilt the weights for itself.
    """
    dot = second.root
    if not isinstance(dot.op, ops.Dot) or not dot.op.dtype.is_float or len(second.reads) != 2:
        return Attention()
    sides = [(x, visit) for x, visits in second.reads.items() for visit in visits]
    for (weights, at), (_, values) in (sides, sides[::-1]):
        rows, columns, keys = at.loops - values.loops, values.loops - at.loops, at.loops - set(second.loops)
        if points(rows) >= fewest_queries and points(keys) >= _FEWEST and _FEWEST <= points(columns) <= WIDEST_HEAD:
            chain = _chain(dot, weights, users, position, for_training)
            kinds = {type(node.op) for node in chain.members}
            if (ops.Reduce in kinds or (for_training and ops.Exp in kinds)) and _keeps_rows(chain, at, rows, keys):
                labels = label_parts(Element(weights, at, keys), set(chain.members), for_training)
                return chain._replace(labels={(dot, None): [ops.AttentionPart.OUTPUT], **labels})
    return Attention()


def _chain(
    second: Instruction,
    weights: Instruction,
    users: Users | None,
    position: Mapping[Instruction, int],
    for_training: bool,
) -> Attention:
    """What lies between dots of the weights' size and `second`, provided that nothing else uses any of it."""
    private, waiting = {second: None}, [(-position[weights], weights)]
    firsts: list[Instruction] = []

    def outsiders(node: Instruction) -> list[Instruction]:
        return [x for x in users[node] if x not in private] if users else []

    while waiting and len(private) < _LONGEST_CHAIN and len(firsts) < 1 + for_training:
        node = heapq.heappop(waiting)[1]
        may_store = node.shape.is_array and node.shape.count != weights.shape.count
        if node in private or any(not (may_store and position[x] > position[second]) for x in outsiders(node)):
            continue
        if isinstance(node.op, ops.Dot) and node.shape.count == weights.shape.count:
            private[node] = None
            firsts.append(node)
        elif isinstance(node.op, _ALONG_ROWS if users else _PLACE_BY_PLACE) and node.shape.is_array:
            private[node] = None
            for x in node.operands:
                heapq.heappush(waiting, (-position[x], x))
    chain: dict[Instruction, None] = {}
    for node in reversed(list(private)[1:]):
        if node in firsts or any(x in chain for x in node.operands):
            chain[node] = None
    return Attention(list(reversed(chain)), set(filter(outsiders, chain)))


def _keeps_rows(chain: Attention, at: Visit, rows: Loops, keys: Loops) -> bool:
    """Whether every reduction runs along the keys alone, and the first dots multiply the rows by the keys."""
    visits = {chain.members[0]: {at}}
    for node in chain.members:
        is_dot, is_stored = isinstance(node.op, ops.Dot), node in chain.stored
        if (is_dot or is_stored) and len(visits[node]) > 1:
            return False
        for visit in visits[node]:
            folded, needed = operand_visits(node, visit, keys)
            if is_stored and (visit.loops != at.loops - keys or isinstance(node.op, ops.Bitcast)):
                return False
            if is_dot:
                sides = {x.loops & (rows | keys) for _, x in needed}
                if sides != {rows, keys} or not _FEWEST <= points(folded) <= WIDEST_HEAD:
                    return False
            elif folded not in (keys, frozenset()):
                return False
            for operand, its_visit in needed:
                visits.setdefault(operand, set()).add(its_visit)
    return True

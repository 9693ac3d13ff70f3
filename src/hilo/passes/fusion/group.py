"""A kernel in the making: its instructions, and where it reads the others."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hilo.hlo import ops
from hilo.hlo.analysis.index_maps import folded_dims, name_loops, reads, starts
from hilo.hlo.dims import Variable, total, tuning_size, variable, variables_of
from hilo.hlo.indexing import Index
from hilo.hlo.module import Instruction

Loops = frozenset[Variable]

_IN_KERNELS = (
    *(ops.Elementwise, ops.View, ops.BitcastConvert, ops.Iota, ops.GetDimensionSize, ops.Concatenate, ops.Pad),
    *(ops.DynamicOp, ops.IndexedOp, ops.Reduction, ops.Contraction, ops.RowTransform),
)
IN_PLACE = (ops.DynamicUpdateSlice, ops.Scatter)


def is_fusible(node: Instruction) -> bool:
    match node.op:
        case ops.Constant(literal):
            return literal.array.size == 1 and not node.shape.dtype.is_complex
        case ops.Bitcast(shape):
            source = node.operands[0].shape
            return shape.dtype is source.dtype and not (shape.effective_layout.tiles or source.effective_layout.tiles)
        case ops.Copy():
            return node.shape.is_array
    return isinstance(node.op, _IN_KERNELS)


def destinations(node: Instruction) -> tuple[Instruction, ...]:
    """The operands that an instruction updates in place."""
    return node.operands[: len(list(node.shape.leaves()))] if isinstance(node.op, IN_PLACE) else ()


class Visit(NamedTuple):
    """A place where a kernel needs an element. A factor of a product is read again for each row or column."""

    at: Index
    is_guarded: bool = False
    is_factor: bool = False

    @property
    def loops(self) -> Loops:
        return frozenset(v for i in self.at for v in variables_of(i) if v.source is None)


Visits = dict[Instruction, dict[Visit, None]]


def points(loops: Iterable[Variable]) -> int:
    return math.prod(tuning_size(v.extent) for v in loops)


def operand_visits(
    node: Instruction, visit: Visit, preferred: Iterable[Variable]
) -> tuple[Loops, list[tuple[Instruction, Visit]]]:
    """The loops that `node` folds over at `visit`, and what it reads."""
    dims = folded_dims(node)
    folded = name_loops(dims, visit.loops, list(preferred)) if dims else ()
    wanted = starts(node, visit.at)
    moved = {x.dimension: total(Visit(x.read.at).loops) + variable("data", x.limit + 1, source="data") for x in wanted}
    is_factor = visit.is_factor or isinstance(node.op, ops.Contraction)
    every = [*(x.read for x in wanted), *reads(node, visit.at, folded, moved)[len(destinations(node)) :]]
    return Visit(folded).loops, [
        (x.operand, Visit(x.at, visit.is_guarded or any(margin != 0 for margin in x.margins), is_factor)) for x in every
    ]


@dataclass(eq=False)
class Group:
    """`root` decides the loops. `outputs` are the other members whose values are also stored.

    `rows` are the nested subsets of the loops at which reductions are hoisted; `levels` adds the loop bodies, each
    with how often it runs. `work` is the time spent computing.
    """

    root: Instruction
    members: dict[Instruction, None]
    kinds: set[type]
    loops: tuple[Variable, ...] = ()
    reads: Visits = field(default_factory=dict)
    outputs: list[Instruction] = field(default_factory=list)
    rows: list[Loops] = field(default_factory=list)
    levels: dict[Loops, int] = field(default_factory=dict)
    work: float = 0

    @staticmethod
    def of(node: Instruction) -> Group:
        group = Group(node, {node: None}, {type(node.op)})
        for operand, visit in group._root_visits():
            group.reads.setdefault(operand, {})[visit] = None
        return group

    def _root_visits(self) -> Iterator[tuple[Instruction, Visit]]:
        node = self.root
        if isinstance(node.op, ops.Concatenate):  # Each part gets loops of its own.
            yield from ((x, self._open(x)) for x in node.operands)
            return
        update = node.operands[-1 if isinstance(node.op, ops.Scatter) else 1] if destinations(node) else node
        visit = self._open(update)
        folded, visits = operand_visits(node, visit, self.loops)
        self.levels[visit.loops | folded] = points(visit.loops | folded)
        yield from visits

    def _open(self, node: Instruction) -> Visit:
        visit = Visit(name_loops(next(node.shape.leaves()).dims))
        self.loops = tuple(v for v in reversed(visit.at) if isinstance(v, Variable))
        self.levels[visit.loops] = points(visit.loops)
        return visit

    def has(self, kinds: type | tuple[type, ...]) -> bool:
        return any(issubclass(kind, kinds) for kind in self.kinds)

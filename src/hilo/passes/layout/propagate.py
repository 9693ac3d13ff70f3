"""Layout propagation: choose a layout for every instruction of a computation, with few copies.

Some layouts are fixed (parameters, results, custom calls) or preferred by the target, and a copy is needed wherever two
that disagree meet. The rest follow their neighbours along the ops' dimension maps, in three sweeps:

1. Backwards, each array learns which layout its first reader requests.
2. Forwards, each takes the layout that is fixed for it, or else follows its largest operand; requests break ties.
3. Backwards, what is made of constants, iotas and broadcasts alone takes the layout that its first reader has.

A choice is never revisited, so the time is linear. Any choice is correct, since `assign.py` copies where one must.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from hilo.hlo import ops
from hilo.hlo.dims import hint
from hilo.hlo.module import Computation, Instruction
from hilo.hlo.shape import Layout, Shape
from hilo.passes.layout.algebra import same_memory
from hilo.passes.layout.flow import backwards, carriers, forwards, result_dims
from hilo.passes.target import LayoutPreference

Placement: TypeAlias = "Layout | tuple[Placement, ...] | None"
"""The layouts of a value: of an array, of each element of a tuple, or one for them all. None is row-major."""

_CHEAP_IN_ANY_LAYOUT = (ops.Broadcast, ops.Iota, ops.Constant)
_PASS_THROUGH = (ops.While, ops.OptimizationBarrier)


def placement_of(shape: Shape) -> Placement:
    return tuple(map(placement_of, shape.elements)) if shape.is_tuple else shape.effective_layout


def placed(shape: Shape, placement: Placement) -> Shape:
    """`shape`, with a layout on every array."""
    if shape.is_tuple:
        return Shape.tuple_of(placed(element, _part(placement, i)) for i, element in enumerate(shape.elements))
    if not shape.is_array:
        return shape
    return shape.with_layout(placement if isinstance(placement, Layout) else Layout.row_major(shape.rank))


def mandatory_operands(node: Instruction) -> Sequence[Shape]:
    """The operands' shapes, layouts included, for an op whose meaning depends on them."""
    match node.op:
        case ops.Bitcast():
            return [node.operands[0].shape]
        case ops.CustomCall() as call:
            return call.operand_layout_constraints or [x.shape.without_layout() for x in node.operands]
        case ops.Collective():  # NumPy moves these, and is slow to transpose.
            return [x.shape.without_layout() for x in node.operands]
    return ()


def choose_layouts(
    computation: Computation,
    parameters: Sequence[Shape],
    result: Shape,
    preferences: Mapping[Instruction, LayoutPreference],
) -> tuple[Mapping[Instruction, Placement], Mapping[Instruction, LayoutPreference]]:
    """Layouts for `computation`, whose parameters and result must lie as those shapes say.

    They come with the preferences that they follow: those given, or their alternatives.
    """
    propagation = _Propagation(dict(preferences))
    steps = computation.instructions[len(parameters) :]
    requests: dict[Instruction, Placement] = {computation.root: placement_of(result)}
    for node in reversed(steps):
        if isinstance(node.op, ops.Reshape):  # It is free only if its operand lies to suit it.
            requests.setdefault(node, Layout.row_major(node.shape.rank))
        requests.update(propagation.demands(node, propagation.fixed(node, requests.get(node)) or requests.get(node)))

    chosen = propagation.chosen
    chosen.update(zip(computation.parameters, map(placement_of, parameters)))
    for node in steps:
        propagation.follow_operands(node, requests.get(node))

    requests = {computation.root: placement_of(result)}
    for node in reversed(steps):
        if node not in chosen:
            chosen[node] = (
                requests.get(node) or propagation.best_candidate(node, None) or Layout.row_major(node.shape.rank)
            )
        if not all(x in chosen for x in node.operands):
            requests.update(propagation.demands(node, chosen[node]))
    return chosen, propagation.preferences


class _Propagation:
    def __init__(self, preferences: dict[Instruction, LayoutPreference]) -> None:
        self.preferences = preferences
        self.chosen: dict[Instruction, Placement] = {}
        self.preferred: set[Instruction] = set()
        """The instructions whose layouts descend from a preference of the target's."""

    def fixed(self, node: Instruction, request: Placement) -> Placement:
        """The layouts that `node` has whatever its operands', if any."""
        if isinstance(node.op, ops.Bitcast | ops.CustomCall):
            return placement_of(node.op.shape)
        if isinstance(node.op, ops.Collective | ops.EndCollective):
            return placement_of(node.shape.without_layout())
        if isinstance(node.op, ops.Copy) and node.shape.layout:
            return node.shape.layout
        if (preference := self.preferences.get(node)) and preference.result:
            if preference.only_minor and isinstance(request, Layout) and not request.tiles:
                return request if _share_minor(node.shape, request, preference.result) else preference.result
            return preference.result
        if isinstance(node.op, ops.Contraction | ops.Sort):
            return Layout.row_major(len(result_dims(node)))
        return None

    def demands(self, node: Instruction, placement: Placement) -> Iterable[tuple[Instruction, Placement]]:
        """The layouts that `node`, placed so, would like its operands in."""
        if mandatory := mandatory_operands(node):
            return zip(node.operands, map(placement_of, mandatory))
        wanted: list[tuple[Instruction, Placement]]
        if (preference := self.preferences.get(node)) and preference.operands:
            wanted = list(zip(node.operands, preference.operands))
        elif isinstance(node.op, (ops.Tuple, *_PASS_THROUGH)):
            whole = not isinstance(node.op, ops.Tuple)
            wanted = [(x, placement if whole else _part(placement, i)) for i, x in enumerate(node.operands)]
        elif isinstance(placement, Layout):
            wanted = [(x, backwards(node, x, placement)) for x in carriers(node)]
        else:
            return ()
        return [(x, request) for x, request in wanted if request]

    def follow_operands(self, node: Instruction, request: Placement) -> None:
        """Place `node`, unless it is better left for its readers to decide."""
        chosen = self.chosen
        if (preference := self.preferences.get(node)) and (other := preference.alternative):
            x = node.operands[0]
            if isinstance(layout := chosen.get(x), Layout) and _share_minor(x.shape, layout, other.operands[0]):
                self.preferences[node] = other
        if fixed := self.fixed(node, request):
            chosen[node] = fixed
            self.preferred.add(node)
        elif isinstance(node.op, ops.Tuple):
            parts = zip(node.operands, range(len(node.operands)))
            chosen[node] = tuple(chosen.get(x) or _part(request, i) or placement_of(x.shape) for x, i in parts)
        elif isinstance(node.op, ops.GetTupleElement):
            chosen[node] = _part(chosen.get(node.operands[0]), node.op.index) or placement_of(node.shape)
        elif isinstance(node.op, _PASS_THROUGH):
            chosen[node] = chosen.get(node.operands[0]) or request or placement_of(node.shape)
        elif isinstance(node.op, _CHEAP_IN_ANY_LAYOUT):
            return
        elif candidate := self.best_candidate(node, request):
            chosen[node] = candidate
            if any(x in self.preferred for x in carriers(node)):
                self.preferred.add(node)
        elif node.shape.is_tuple or not carriers(node) or any(x in chosen for x in carriers(node)):
            own_choice = request if isinstance(request, Layout) or not carriers(node) else None
            chosen[node] = own_choice or placement_of(node.shape.without_layout())

    def best_candidate(self, node: Instruction, request: Placement) -> Layout | None:
        """Of the layouts that placed operands suggest, the one that should cost least in copies."""
        candidates = [
            (x, candidate)
            for x in carriers(node)
            if isinstance(layout := self.chosen.get(x), Layout) and (candidate := forwards(node, x, layout))
        ]
        if all(candidate == candidates[0][1] for _, candidate in candidates[1:]):
            return candidates[0][1] if candidates else None

        def merit(pair: tuple[Instruction, Layout]) -> tuple[int, bool, bool]:
            x, candidate = pair
            requested = isinstance(request, Layout) and same_memory(result_dims(node), candidate, request)
            return hint(x.shape.count), requested, x in self.preferred

        return max(candidates, key=merit)[1]


def _share_minor(shape: Shape, first: Layout, second: Layout | None) -> bool:
    return shape.with_layout(first).minor_dimension == shape.with_layout(second).minor_dimension


def _part(placement: Placement, index: int) -> Placement:
    return placement[index] if isinstance(placement, tuple) else placement

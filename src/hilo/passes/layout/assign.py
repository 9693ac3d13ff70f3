"""The pass that gives every array its chosen layout, with bitcasts where memory agrees and copies where it does not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.module import Computation, Instruction, Module
from hilo.hlo.op import Op
from hilo.hlo.shape import Layout, Shape
from hilo.passes.layout.algebra import same_memory
from hilo.passes.layout.flow import carriers, forwards
from hilo.passes.layout.propagate import Placement, choose_layouts, mandatory_operands, placed, placement_of
from hilo.passes.target import LayoutPreference


@dataclass(frozen=True)
class AssignLayouts:
    preference: Callable[[Instruction], LayoutPreference | None]
    name = "layout"

    def __call__(self, module: Module) -> Module:
        entry = module.entry
        return replace(module, entry=self.assign(entry, [x.shape for x in entry.parameters], entry.root.shape))

    def assign(self, computation: Computation, parameters: Sequence[Shape], result: Shape) -> Computation:
        """`computation` with layouts. Its parameters and result lie as those shapes say."""
        stated = {node: found for node in computation.instructions if (found := self.preference(node))}
        chosen, preferences = choose_layouts(computation, parameters, result, stated)
        rebuilder = _Rebuilder(self)
        new: dict[Instruction, Instruction] = {}
        for node in computation.instructions:
            operands = [new[x] for x in node.operands]
            new[node] = rebuilder.rebuild(node, operands, chosen[node], preferences.get(node))
        root = rebuilder.conform(new[computation.root], result)
        effects = [new[x] for x in computation.effects]
        return Computation(computation.name, [new[x] for x in computation.parameters], root, effects)


class _Rebuilder:
    def __init__(self, owner: AssignLayouts) -> None:
        self.owner, self.b = owner, Builder()
        self.relaid: dict[tuple[Instruction, Layout], Instruction] = {}

    def rebuild(
        self, old: Instruction, operands: list[Instruction], placement: Placement, preference: LayoutPreference | None
    ) -> Instruction:
        self.b.source = old.source
        op, shape = old.op, placed(old.shape, placement)
        if mandatory := mandatory_operands(old):
            operands = list(map(self.conform, operands, mandatory))
        elif preference and preference.operands:
            operands[: len(preference.operands)] = self._as_preferred(operands, preference)

        match op:
            case ops.Parameter():
                op = op.clone(shape=shape)
            case ops.Tuple():
                shape = Shape.tuple_of(x.shape for x in operands)
            case ops.GetTupleElement(index):
                return self.b.element(operands[0], index)
            case ops.Copy():
                return self.conform(operands[0], shape)
            case ops.Transpose() | ops.Reshape():
                natural = forwards(old, operands[0], operands[0].shape.effective_layout)
                if natural and same_memory(shape.dims, natural, shape.effective_layout):
                    return self._bitcast(operands[0], shape, old.name)
            case ops.Elementwise() | ops.Concatenate():
                operands = [self._agreeing(x, shape.effective_layout) if x.shape.dims else x for x in operands]
            case ops.DynamicUpdateSlice() | ops.Scatter():
                operands[: len(carriers(old))] = map(self.conform, operands, shape.leaves())
            case ops.Sort() if not (preference and preference.operands):
                operands = list(map(self.conform, operands, shape.leaves()))
            case ops.While() | ops.OptimizationBarrier():
                operands = [self.conform(operands[0], shape)]
        return Instruction(self._assign_callees(op, operands, shape), tuple(operands), shape, old.source, old.name)

    def conform(self, x: Instruction, shape: Shape) -> Instruction:
        """`x`, in exactly the layouts of `shape`."""
        if x.shape.is_tuple:
            if placement_of(x.shape) == placement_of(shape):
                return x
            return self.b.pack(list(map(self.conform, self.b.unpack(x), shape.elements)))
        return self._in_layout(x, shape.effective_layout) if x.shape.is_array else x

    def _assign_callees(self, op: Op, operands: Sequence[Instruction], result: Shape) -> Op:
        if not op.computations:
            return op
        assign, shapes = self.owner.assign, [x.shape for x in operands]
        match op:
            case ops.While(condition, body):
                return ops.While(assign(condition, shapes, condition.root.shape), assign(body, shapes, result))
            case ops.Conditional(branches):
                return ops.Conditional(tuple(assign(branch, [x], result) for branch, x in zip(branches, shapes[1:])))
            case ops.Call() | ops.Fusion():
                return op.map_computations(lambda callee: assign(callee, shapes, result))
        return op

    def _as_preferred(self, operands: Sequence[Instruction], preference: LayoutPreference) -> list[Instruction]:
        def worth_it(x: Instruction, layout: Layout) -> bool:
            is_free = same_memory(x.shape.dims, x.shape.effective_layout, layout)
            return is_free or preference.copy_arguments or not _is_argument(x)

        pairs = zip(operands, preference.operands)
        return [self._in_layout(x, layout) if layout and worth_it(x, layout) else x for x, layout in pairs]

    def _agreeing(self, x: Instruction, layout: Layout) -> Instruction:
        """`x` in `layout`, or in one that differs only in name."""
        return x if same_memory(x.shape.dims, x.shape.effective_layout, layout) else self._in_layout(x, layout)

    def _in_layout(self, x: Instruction, layout: Layout) -> Instruction:
        if x.shape.effective_layout == layout:
            return x
        if (x, layout) not in self.relaid:
            shape = x.shape.with_layout(layout)
            if isinstance(x.op, ops.Constant | ops.Iota | ops.Broadcast):
                relaid = Instruction(x.op, x.operands, shape, x.source, x.name)
            elif same_memory(shape.dims, x.shape.effective_layout, layout):
                relaid = self._bitcast(x, shape)
            else:
                relaid = Instruction(ops.Copy(), (x,), shape, x.source or self.b.source)
            self.relaid[x, layout] = relaid
        return self.relaid[x, layout]

    def _bitcast(self, x: Instruction, shape: Shape, name: str = "") -> Instruction:
        if isinstance(x.op, ops.Bitcast):
            x = x.operands[0]
        return x if x.shape == shape else Instruction(ops.Bitcast(shape), (x,), shape, self.b.source, name)


def _is_argument(x: Instruction) -> bool:
    while isinstance(x.op, ops.Bitcast | ops.GetTupleElement):
        x = x.operands[0]
    return isinstance(x.op, ops.Parameter)

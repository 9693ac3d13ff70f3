"""From a scheduled module, with its copies inserted, to the buffer form.

An intermediate value needs no temporary where the caller's memory can hold it: that of a result which is then written
over it, or that of a spent argument which has been read for the last time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from hilo.buffers.constants import in_memory
from hilo.buffers.offsets import Request, peak_bytes, plan_offsets
from hilo.buffers.program import Allocation, Branch, Buffer, Launch, Loop, Move, Program, Space, Step
from hilo.hlo import ops
from hilo.hlo.analysis.aliasing import AliasAnalysis, LogicalBuffer
from hilo.hlo.analysis.liveness import Liveness
from hilo.hlo.dims import Dim
from hilo.hlo.dtypes import DType
from hilo.hlo.literal import Literal
from hilo.hlo.module import Computation, Instruction, Module
from hilo.hlo.shape import Layout, Shape, leaf_starts
from hilo.passes.collector import collector_paused
from hilo.passes.copies import can_write_over


@dataclass(eq=False, slots=True)
class _Slot:
    """Memory that one value after another lives in. A temporary is in use from step `start` to step `end`."""

    allocation: Allocation
    size: Dim = 0
    start: int = 0
    end: int = 0
    offset: Dim = 0

    def holding(self, shape: Shape) -> Buffer:
        return Buffer(self.allocation, self.offset, shape)


_Pending: TypeAlias = Callable[[], Step]
"""A step that can be written down once offsets are planned."""


@collector_paused()
def assign_buffers(module: Module, spent: Collection[int] = ()) -> Program:
    """The leaves of the arguments that are `spent` may be left holding anything. No result may alias one."""
    entry = module.entry
    arguments = tuple(leaf for parameter in entry.parameters for leaf in parameter.shape.leaves())
    results = tuple(entry.root.shape.leaves())
    argument_slots = [_Slot(Allocation(Space.ARGUMENT, number)) for number in range(len(arguments))]
    result_slots = [_Slot(Allocation(Space.RESULT, number)) for number in range(len(results))]
    for alias in module.aliases:
        result_slots[alias.result] = argument_slots[alias.parameter]

    memory = _Memory()
    unwritten = [slot for slot in result_slots if slot.allocation.space is Space.RESULT]
    pending = _Frame(memory, entry, argument_slots, result_slots, [argument_slots[i] for i in spent], unwritten).steps()
    requests = [Request(slot.size, slot.start, slot.end) for slot in memory.temporaries]
    offsets, total = plan_offsets(requests)
    for slot, offset in zip(memory.temporaries, offsets):
        slot.offset = offset
    constants = in_memory(memory.constants)
    steps = _finished(pending)
    return Program(module.name, steps, arguments, results, constants, module.symbols, total, peak_bytes(requests))


def _finished(pending: Sequence[_Pending]) -> tuple[Step, ...]:
    return tuple(finish() for finish in pending)


class _Memory:
    """The slots of a whole program. Its clock runs on through loops and branches."""

    def __init__(self) -> None:
        self.now = 0
        self.temporaries: dict[_Slot, None] = {}
        self.constants: dict[tuple[Literal, Layout], _Slot] = {}

    def temporary(self, shape: Shape) -> _Slot:
        slot = _Slot(Allocation(Space.TEMPORARY), shape.byte_size, self.now, self.now)
        self.temporaries[slot] = None
        return slot

    def move_into(self, temporary: _Slot, home: _Slot) -> None:
        """All that has lived in the temporary now lives in `home`, which was unused."""
        del self.temporaries[temporary]
        temporary.allocation = home.allocation

    def constant(self, literal: Literal, layout: Layout) -> _Slot:
        return self.constants.setdefault((literal, layout), _Slot(Allocation(Space.CONSTANT, len(self.constants))))


class _Frame:
    """One use of a computation, whose parameters and results have been given their slots."""

    def __init__(
        self,
        memory: _Memory,
        computation: Computation,
        parameters: Sequence[_Slot],
        results: Sequence[_Slot],
        spent: Collection[_Slot] = (),
        unwritten: Collection[_Slot] = (),
    ) -> None:
        self.memory, self.computation = memory, computation
        self.aliasing = AliasAnalysis(computation)
        self.liveness = Liveness(self.aliasing)
        self.slots: dict[LogicalBuffer, _Slot] = {}
        for result, slot in zip(self.aliasing.results, results):
            value: LogicalBuffer | None = result
            while value:
                self.slots[value], value = slot, value.overwrites
        self.slots.update(zip(self.aliasing.parameters, parameters))
        self.borrowed, self.spent, self.unwritten = {*parameters, *results}, set(spent), set(unwritten)
        self.vacant = defaultdict[Dim, list[_Slot]](list)
        """The spent slots that hold nothing now, by size."""

    def steps(self) -> list[_Pending]:
        steps: list[_Pending] = []
        for node, reads in self.aliasing.reads.items():
            if isinstance(node.op, ops.Constant):
                slot = self.memory.constant(node.op.literal, node.shape.effective_layout)
                self.slots[self.aliasing.values[node][0]] = slot
            elif not isinstance(node.op, ops.Parameter):
                self.memory.now += 1
                self._place_results(node)
                operands = [self.slots[value] for value in reads]
                results = [self.slots[value] for value in self.aliasing.values[node]]
                steps += self._step(node, operands, results)
                for slot in (*operands, *results):
                    slot.end = self.memory.now
        return steps

    def _place_results(self, node: Instruction) -> None:
        reads = dict.fromkeys(self.aliasing.reads[node])
        dying = [value for value in reads if self.liveness.last_use[value] == self.liveness.time[node]]
        passing = [value for value in dying if self._is_own_temporary(self.slots[value])]
        spent = [value for value in dying if self.slots[value] in self.spent]
        taken = {value.overwrites for value in self.aliasing.defined_by(node)}

        def take(value: LogicalBuffer, candidates: list[LogicalBuffer]) -> _Slot | None:
            for old in candidates:
                if old not in taken and can_write_over(self.aliasing, value, old):
                    taken.add(old)
                    return self.slots[old]
            return None

        for value in self.aliasing.defined_by(node):
            if value.overwrites:
                self.slots.setdefault(value, self.slots[value.overwrites])
            elif value not in self.slots:
                self.slots[value] = take(value, spent + passing) or self._room_for(value.shape)
            elif self.slots[value] in self.unwritten and (earlier := take(value, passing)):
                self.memory.move_into(earlier, self.slots[value])
        for value in spent:
            if value not in taken:
                self.vacant[value.shape.byte_size].append(self.slots[value])

    def _is_own_temporary(self, slot: _Slot) -> bool:
        return slot.allocation.space is Space.TEMPORARY and slot not in self.borrowed

    def _room_for(self, shape: Shape) -> _Slot:
        vacant = self.vacant.get(shape.byte_size)
        return vacant.pop() if vacant else self.memory.temporary(shape)

    def _step(self, node: Instruction, operands: Sequence[_Slot], results: Sequence[_Slot]) -> Iterator[_Pending]:
        match node.op:
            case ops.AfterAll():
                pass
            case ops.Copy():
                yield lambda: Move(operands[0].holding(node.shape), results[0].holding(node.shape))
            case ops.While(condition, body):
                predicate = self.memory.temporary(Shape(DType.PRED))
                test = _Frame(self.memory, condition, results, [predicate]).steps()
                predicate.end = self.memory.now
                turn = _Frame(self.memory, body, results, results).steps()
                yield lambda: Loop(_finished(test), predicate.holding(condition.root.shape), _finished(turn))
            case ops.Conditional(branches):
                starts = leaf_starts([x.shape for x in node.operands])
                arms = [
                    _Frame(self.memory, branch, operands[start:end], results).steps()
                    for branch, start, end in zip(branches, starts[1:], starts[2:])
                ]
                yield lambda: Branch(operands[0].holding(node.operands[0].shape), tuple(map(_finished, arms)))
            case _:
                yield partial(_launch, node, operands, results)


def _launch(node: Instruction, operands: Sequence[_Slot], results: Sequence[_Slot]) -> Launch:
    operand_shapes = (leaf for x in node.operands for leaf in x.shape.leaves())
    written = map(_Slot.holding, results, node.shape.leaves())
    return Launch(node, tuple(map(_Slot.holding, operands, operand_shapes)), tuple(written))

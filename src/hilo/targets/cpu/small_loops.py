"""A `while` loop of small steps as one kernel, with its state in registers. Launching each step would take longer."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TypeAlias

from hilo.buffers.program import ALIGNMENT, Allocation, Branch, Buffer, Launch, Loop, Move, Step
from hilo.hlo import ops
from hilo.hlo.dims import concrete, maximum
from hilo.targets.cpu.code.frame import Frame, Kernel
from hilo.targets.cpu.code.llvm import I1, I64, VOID, Value, constant

UNFINISHED, FINISHED = 0, 1
"""The kernel's results. It returns now and then, so that the launcher can look for Ctrl-C."""

_MOST_STEPS = 64
_MOST_CYCLES_A_TRIP = 4000
_CYCLES_A_CALL = 50_000
_LEAST_CYCLES_A_STEP = 2
_MOST_LOCAL_BYTES = 256

EmitStep: TypeAlias = Callable[[Frame, Step], None]
"""Emits the kernel of a launch or a move; for a loop or a branch, the one that chooses the way on."""


class NotSmall(Exception):
    """The loop is better off, or only possible, step by step."""


def buffers_of(step: Step) -> tuple[Buffer, ...]:
    """Those that the step's own kernel takes."""
    match step:
        case Launch():
            return step.operands + step.results
        case Move():
            return step.source, step.destination
    return (step.predicate if isinstance(step, Loop) else step.selector,)


def _within(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for branch in step.branches if isinstance(step, Branch) else ():
            yield from _within(branch)


def buffers_in(loop: Loop) -> tuple[Buffer, ...]:
    """All that the loop's kernel takes."""
    steps = list(_within(loop.condition + loop.body))
    launched = (step.instruction.op for step in steps if isinstance(step, Launch))
    is_plain = all(isinstance(op, ops.Fusion) for op in launched)
    if not is_plain or len(steps) > _MOST_STEPS or any(isinstance(step, Loop) for step in steps):
        raise NotSmall
    return tuple(dict.fromkeys(buffer for step in (loop, *steps) for buffer in buffers_of(step)))


@dataclass
class _Region:
    """Buffers whose bytes overlap, lowest first."""

    buffers: list[Buffer]
    start: int
    size: int


def _small_regions(buffers: Sequence[Buffer]) -> Iterator[_Region]:
    by_allocation: dict[Allocation, list[Buffer]] = {}
    for buffer in buffers:
        by_allocation.setdefault(buffer.allocation, []).append(buffer)
    for group in by_allocation.values():
        if not all(isinstance(x.offset, int) and isinstance(x.shape.byte_size, int) for x in group):
            continue
        regions: list[_Region] = []
        for buffer in sorted(group, key=lambda x: concrete(x.offset)):
            start, size = concrete(buffer.offset), concrete(buffer.shape.byte_size)
            if not regions or start >= regions[-1].start + regions[-1].size:
                regions.append(_Region([], start, 0))
            region = regions[-1]
            region.buffers.append(buffer)
            region.size = max(region.size, start + size - region.start)
        yield from (region for region in regions if 0 < region.size <= _MOST_LOCAL_BYTES)


class SmallLoop:
    def __init__(self, frame: Frame, loop: Loop, emit_step: EmitStep) -> None:
        self._frame, self._loop, self._emit_step, self._cycles = frame, loop, emit_step, 0.0
        self._pointers = {buffer: frame.pointers[number] for number, buffer in enumerate(buffers_in(loop))}
        self._write_backs: list[tuple[Value, Value, int]] = []

    def emit(self) -> None:
        """Raises `NotSmall` as soon as the steps turn out not to be."""
        code, loop = self._frame.code, self._loop
        self._make_locals()
        budget = code.stack(8)
        code.store(constant(I64, _CYCLES_A_CALL), budget)
        top, body, finished, unfinished = (code.label() for _ in range(4))
        code.jump(top)
        code.begin(top)
        self._steps(loop.condition)
        code.jump(body, code.compare("eq", self._step(loop), 0), finished)
        code.begin(body)
        self._steps(loop.body)
        code.store(left := code.binary("sub", code.load(I64, budget), int(self._cycles)), budget)
        code.jump(top, code.compare("sgt", left, 0), unfinished)
        code.begin(finished)
        self._write_back()
        code.do(f"ret {constant(I64, FINISHED)}")
        code.begin(unfinished)
        self._write_back()
        self._frame.result, self._frame.kernel.cycles = constant(I64, UNFINISHED), _CYCLES_A_CALL

    def _make_locals(self) -> None:
        """Small buffers move to the stack, where nothing can alias them and LLVM makes registers of them."""
        code, steps = self._frame.code, list(_within(self._loop.condition + self._loop.body))
        written = {x for step in steps if isinstance(step, Launch) for x in step.results}
        written |= {step.destination for step in steps if isinstance(step, Move)}
        for region in _small_regions(list(self._pointers)):
            home, local = self._pointers[region.buffers[0]], code.stack(region.size)
            self._copy(local, home, region.size)
            self._pointers |= {x: code.advance(local, concrete(x.offset) - region.start) for x in region.buffers}
            if written.intersection(region.buffers):
                self._write_backs.append((home, local, region.size))

    def _write_back(self) -> None:
        for destination, source, size in self._write_backs:
            self._copy(destination, source, size)

    def _copy(self, destination: Value, source: Value, size: int) -> None:
        self._frame.code.call(VOID, "llvm.memcpy.p0.p0.i64", destination, source, constant(I64, size), constant(I1, 0))

    def _steps(self, steps: Sequence[Step]) -> None:
        code = self._frame.code
        for step in steps:
            choice = self._step(step)
            for number, branch in enumerate(step.branches if isinstance(step, Branch) else ()):
                with code.when(code.compare("eq", choice, number)):
                    self._steps(branch)

    def _step(self, step: Step) -> Value:
        """All the step's tasks, in a frame that shares this kernel's function and scratch."""
        outer, frame, code = self._frame, copy(self._frame), self._frame.code
        frame.kernel, frame.scope = Kernel(outer.kernel.name), outer.scope.without(frozenset())
        frame.is_whole_kernel = False
        frame.pointers = dict(enumerate(self._pointers[buffer] for buffer in buffers_of(step)))
        counter, top, done = code.stack(8), code.label(), code.label()
        code.store(constant(I64, 0), counter)
        code.jump(top)
        code.begin(top)
        frame.task = code.load(I64, counter)
        self._emit_step(frame, step)  # Only now is the number of tasks known.
        tasks, self._cycles = frame.kernel.tasks, self._cycles + max(frame.kernel.cycles, _LEAST_CYCLES_A_STEP)
        if not isinstance(tasks, int) or tasks < 1 or self._cycles > _MOST_CYCLES_A_TRIP:
            raise NotSmall
        if tasks > 1:
            code.store(following := code.binary("add", frame.task, 1), counter)
            code.jump(top, code.compare("slt", following, tasks), done)
            code.begin(done)
        if frame.kernel.scratch_bytes != ALIGNMENT:  # The next step must find the scratch as the launcher leaves it.
            code.store(constant(I64, -1), frame.scratch)
        outer.kernel.scratch_bytes = maximum(outer.kernel.scratch_bytes, frame.kernel.scratch_bytes)
        return frame.result

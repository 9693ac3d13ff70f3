"""A row that is transformed as a whole: it is written to scratch, changed there, and read back as it is needed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hilo.hlo.dims import Variable, most, product
from hilo.kernel.terms import Term
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.llvm import Value, integers
from hilo.targets.cpu.code.scope import Scope
from hilo.targets.cpu.elements.elementwise import memory_element
from hilo.targets.cpu.loops.accesses import lane_stride
from hilo.targets.cpu.loops.hadamard import emit_hadamard
from hilo.targets.cpu.loops.values import emit_update, run_loop


def emit_transform(frame: Frame, scope: Scope, row: Term, prepare: Callable[[Scope, Sequence[Term]], None]) -> Value:
    """Gives the address of the row. `prepare(scope, terms)` computes what it can of the terms."""
    code, (element, place, *initial), block = frame.code, row.args, row.op.block
    length, lanes, kind = product(v.extent for v in row.op.loops), frame.machine.lanes(4), memory_element(row.dtype)
    width = min(2 * lanes, block) if block else lanes  # Two chains of work hide each other's latency.
    start = frame.reserve(row.dtype.bytes_for(most(length) + lanes))

    def fill(scope: Scope, loops: Sequence[Variable]) -> list[Value]:
        prepare(scope, [element])
        if loops:
            is_dense = not loops[1:] and lane_stride(place.op.dim, loops[0]) == 1
            return run_loop(scope, loops[0], width if is_dense else 1, lambda inner, _: fill(inner, loops[1:]))
        value = code.splat(scope.values[element], scope.lanes.width if scope.lanes else 1)
        code.store(value, code.advance(start, scope.scalar(place.op.dim), kind), scope.lanes and scope.lanes.mask)
        return []

    fill(replace(scope.without(frozenset(row.op.loops)), lanes=None), row.op.loops)
    if block:
        emit_hadamard(code, start, scope.scalar(length), block, min(lanes, block))
    else:
        _running_fold(frame, row, start, scope.scalar(length), code.splat(scope.values[initial[0]], lanes))
    return start


def _running_fold(frame: Frame, row: Term, start: Value, length: Value, initial: Value) -> None:
    """Each lane takes in 1, 2, 4... of those before it, then the last vector's last. No lane sees a later one."""
    code, lanes = frame.code, range(initial.type.lanes)
    with code.loop(0, length, len(lanes), [initial]) as loop:
        place = code.advance(start, loop.index, initial.type.element)
        x = code.load(initial.type, place)
        for reach in (1 << level for level in range(len(lanes).bit_length() - 1)):
            [longer] = emit_update(frame, row, [code.shuffle(x, [(lane - reach) % len(lanes) for lane in lanes])], [x])
            x = code.select(integers("i1", [int(lane >= reach) for lane in lanes]), longer, x)
        [x] = emit_update(frame, row, loop.carried, [x])
        code.store(x, place)
        loop.carried = [code.shuffle(x, [lanes[-1]] * len(lanes))]

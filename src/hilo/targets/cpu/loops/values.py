"""Code for one term, given its arguments, and for a loop over one variable."""

from collections.abc import Callable, Sequence

from hilo.hlo import ops
from hilo.hlo.dims import Variable, bound, exact_quotient
from hilo.kernel.terms import Inside, Load, Part, Position, Slot, Term, walk
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.llvm import I64, Value, constant, integers
from hilo.targets.cpu.code.scope import Lanes, Scope
from hilo.targets.cpu.elements import elementwise
from hilo.targets.cpu.loops.accesses import emit_load

Body = Callable[[Scope, list[Value]], list[Value]]
"""Emits one round of a loop: takes the scope and the carried values, and gives the next round's."""


def emit_term(frame: Frame, scope: Scope, term: Term) -> Value:
    code = frame.code
    if term in scope.kept:
        return scope.kept[term].recall(scope)
    match term.op:
        case ops.Constant(literal):
            return elementwise.literal(literal)
        case Position(dim):
            return code.resize(scope.vector(dim), elementwise.register_element(term.dtype))
        case Inside(dim):
            return code.compare("sge", scope.vector(dim), 0)
        case Load():
            return emit_load(frame, scope, term)
        case Part(number):
            return scope.values[term.args[0]][number]
    width = max(scope.values[x].type.lanes for x in term.args)
    operands = [code.splat(scope.values[x], width) for x in term.args]
    return elementwise.apply(code, frame.machine, term.op, operands, [x.dtype for x in term.args])


def emit_update(frame: Frame, fold: Term, running: list[Value], new: list[Value]) -> list[Value]:
    """One step of a fold."""
    scope, slots = Scope(frame.code, frame.scope.positions), running + new
    for term in walk(fold.op.update):
        scope.values[term] = slots[term.op.number] if isinstance(term.op, Slot) else emit_term(frame, scope, term)
    return [frame.code.splat(scope.values[x], running[0].type.lanes) for x in fold.op.update]


def run_loop(
    scope: Scope,
    v: Variable,
    width: int,
    body: Body,
    carry: Sequence[Value] = (),
    span: tuple[Value, Value] | None = None,
) -> list[Value]:
    """Loop over `v`, `width` values at a time and then a masked remainder. A `span` starts at a multiple of `width`."""
    code = scope.code
    start, stop = span or (constant(I64, 0), scope.scalar(v.extent))
    end = stop if exact_quotient(v.extent, width) is not None else code.binary("and", stop, -width)
    carried, most = list(carry), bound(v.extent, upper=True)
    if end is stop or not (isinstance(most, int) and most < width):
        with code.loop(start, end, width, carried) as loop:
            loop.carried = body(scope.inside(v, loop.index, Lanes(v, width) if width > 1 else None), loop.carried)
        carried = loop.carried
    if end is not stop:
        with code.when(code.compare("slt", end, stop), carried):
            rest = code.splat(code.resize(code.binary("sub", stop, end), "i32"), width)
            mask = code.compare("slt", integers("i32", range(width)), rest)
            carried[:] = body(scope.inside(v, end, Lanes(v, width, mask)), carried)
    return carried

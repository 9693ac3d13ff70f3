"""A loop of single updates that may collide, as in a scatter: only the updates themselves need go one at a time."""

from collections.abc import Callable, Sequence

from hilo.hlo.dims import Variable
from hilo.kernel.nest import typical
from hilo.kernel.terms import Fold, Load, Store, Term, walk
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.scope import Lanes, Scope

_BATCH = 8
_FEWEST_UPDATES, _MOST_SERIAL_TERMS = 256, 16


def inputs_of_updates(stores: Sequence[Term], v: Variable) -> list[Term]:
    """The places, guards and values that the updates take in; none if computing them in batches would not pay."""
    written, serial = {store.op.memory for store in stores}, dict[Term, None]()
    for term in walk(stores):
        if (isinstance(term.op, Load | Store) and term.op.memory in written) or serial.keys() & term.args:
            serial[term] = None
    is_simple = len(serial) <= _MOST_SERIAL_TERMS and not any(isinstance(term.op, Fold) for term in serial)
    inputs = dict.fromkeys(x for term in serial for x in term.args if x not in serial and v in x.variables)
    return list(inputs) if is_simple and typical(v) >= _FEWEST_UPDATES else []


def emit_in_batches(
    frame: Frame,
    scope: Scope,
    v: Variable,
    inputs: Sequence[Term],
    prepare: Callable[[Scope, Sequence[Term]], None],
    update: Callable[[Scope], None],
) -> None:
    """Computes `inputs` in vectors. That also spares each update waiting for the last one's address to be known."""
    code, extent = frame.code, scope.scalar(v.extent)
    whole = code.binary("and", extent, -_BATCH)
    with code.loop(0, whole, _BATCH) as batches:
        together = scope.inside(v, batches.index, Lanes(v, _BATCH))
        prepare(together, inputs)
        for lane in range(_BATCH):
            alone = scope.inside(v, code.binary("add", batches.index, lane))
            alone.values |= {x: code.shuffle(code.splat(together.values[x], _BATCH), [lane]) for x in inputs}
            update(alone)
    with code.loop(whole, extent) as rest:
        update(scope.inside(v, rest.index))

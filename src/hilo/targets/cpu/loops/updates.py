"""A loop of single updates that may collide, as in a scatter: only the updates themselves need go one at a time."""

from collections.abc import Callable, Sequence

from hilo.hlo import ops
from hilo.hlo.dims import Variable
from hilo.hlo.dtypes import DType
from hilo.kernel.nest import typical
from hilo.kernel.terms import Fold, Load, Store, Term, walk
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.llvm import I1, Type, constant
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
    # Other conditions are likely to fail in every batch.
    guards = set(walk((x.args[0] for x in stores), arguments=lambda x: x.args * isinstance(x.op, ops.And)))
    is_simple &= all(x in guards for x in inputs if x.dtype is DType.PRED)
    return list(inputs) if is_simple and typical(v) >= _FEWEST_UPDATES else []


def emit_in_batches(
    frame: Frame,
    scope: Scope,
    v: Variable,
    inputs: Sequence[Term],
    prepare: Callable[[Scope, Sequence[Term]], None],
    update: Callable[[Scope], None],
) -> None:
    """Computes `inputs` in vectors. That also spares each update waiting for the last one's address to be known.

    A batch in which some guard fails is done one update at a time, as is the remainder.
    """
    code, extent = frame.code, scope.scalar(v.extent)
    guards, numbers = ([x for x in inputs if (x.dtype is DType.PRED) == wanted] for wanted in (True, False))
    with code.loop(0, extent, _BATCH) as batches:
        stop, first = code.binary("add", batches.index, _BATCH), [batches.index]
        with code.when(code.compare("sle", stop, extent), first):
            together = scope.inside(v, batches.index, Lanes(v, _BATCH))
            prepare(together, inputs)
            all_hold = constant(I1, 1)
            for x in guards:
                bits = code.bitcast(code.splat(together.values[x], _BATCH), Type(f"i{_BATCH}"))
                all_hold = code.binary("and", all_hold, code.compare("eq", bits, -1))
            with code.when(all_hold, first):
                lanes = {x: code.splat(together.values[x], _BATCH) for x in numbers}
                for lane in range(_BATCH):
                    alone = scope.inside(v, code.binary("add", batches.index, lane))
                    alone.values |= dict.fromkeys(guards, constant(I1, 1)) | {
                        x: code.shuffle(lanes[x], [lane]) for x in numbers
                    }
                    update(alone)
                first[0] = stop
        with code.loop(first[0], code.intrinsic("smin", stop, extent)) as rest:
            update(scope.inside(v, rest.index))

"""A comparator, split into keys that are computed once for each element and a test between two elements' keys."""

from collections.abc import Sequence

from hilo.hlo import ops
from hilo.hlo.dtypes import DType, Kind
from hilo.hlo.module import Computation
from hilo.kernel import terms
from hilo.kernel.elements import inline
from hilo.kernel.rewriting import swap
from hilo.kernel.terms import Slot, Term, apply, walk
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.llvm import Type, Value
from hilo.targets.cpu.code.scope import Scope
from hilo.targets.cpu.elements import elementwise
from hilo.targets.cpu.elements.vectors import Vector
from hilo.targets.cpu.loops.values import emit_term


class Order:
    """Keys are taken and given as memory holds them; `key_types` are their types."""

    def __init__(self, frame: Frame, comparator: Computation) -> None:
        self._frame = frame
        slots = [terms.make(Slot(k), (), x.shape.dtype) for k, x in enumerate(comparator.parameters)]
        self._firsts, seconds = slots[::2], slots[1::2]
        self._test = _with_integer_ranks(inline(comparator, slots)[0])
        self._keys = list(dict.fromkeys(swap(_one_sided_parts(self._test), dict(zip(seconds, self._firsts)))))
        self._other_keys = swap(self._keys, dict(zip(self._firsts, seconds)))
        self.key_types = [Type(elementwise.memory_element(key.dtype.accumulator)) for key in self._keys]
        self.arrays_read = [term.op.number // 2 for term in walk(self._keys) if isinstance(term.op, Slot)]

    def keys(self, elements: Sequence[Value]) -> list[Value]:
        """The keys of one element from each of `arrays_read`."""
        code, machine = self._frame.code, self._frame.machine
        slots = [self._firsts[number] for number in self.arrays_read]
        given = {slot: elementwise.from_memory(code, machine, x, slot.dtype) for slot, x in zip(slots, elements)}
        keys = zip(self._evaluate(self._keys, given), self._keys)
        return [elementwise.to_memory(code, machine, x, key.dtype.accumulator) for x, key in keys]

    def precedes(self, first: Sequence[Value], second: Sequence[Value], lanes: int = 1) -> Vector:
        code, machine = self._frame.code, self._frame.machine
        keys = zip([*self._keys, *self._other_keys], [*first, *second])
        given = {key: elementwise.from_memory(code, machine, x, key.dtype.accumulator) for key, x in keys}
        return Vector(code, machine, code.splat(self._evaluate([self._test], given)[0], lanes), signed=False)

    def _evaluate(self, roots: Sequence[Term], given: dict[Term, Value]) -> list[Value]:
        scope = Scope(self._frame.code, {}, given)
        for term in walk(roots, lambda term: term not in given):
            given[term] = emit_term(self._frame, scope, term)
        return [given[root] for root in roots]


def _with_integer_ranks(test: Term) -> Term:
    """Comparisons in the total order as comparisons of integers, so that the integers become the keys."""
    ranked = {
        term: apply(ops.Compare(term.op.direction), *map(_rank, term.args))
        for term in walk([test])
        if isinstance(term.op, ops.Compare) and term.op.total_order and term.args[0].dtype.is_float
    }
    return swap([test], ranked)[0]


def _rank(x: Term) -> Term:
    x = terms.convert(x, x.dtype.accumulator)
    whole = DType.sized(Kind.SIGNED, x.dtype.bits)
    bits = apply(ops.BitcastConvert(whole), x)
    sign = apply(ops.ShiftRightArithmetic(), bits, terms.constant(whole.bits - 1, whole))
    return apply(ops.Xor(), bits, apply(ops.And(), sign, terms.constant(whole.highest, whole)))


def _one_sided_parts(test: Term) -> list[Term]:
    """The largest terms that read only the first element or only the second."""
    sides: dict[Term, set[int]] = {}
    for term in walk([test]):
        own = {term.op.number % 2} if isinstance(term.op, Slot) else set()
        sides[term] = own.union(*(sides[x] for x in term.args))
    parts = [test, *(x for term, read in sides.items() if len(read) == 2 for x in term.args)]
    return [part for part in parts if len(sides[part]) == 1]

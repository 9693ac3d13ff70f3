"""What is known at one point of a kernel, and index expressions as code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple

from hilo.hlo.dims import Atom, Dim, Operation, Variable, bound, from_terms, provably_nonnegative, terms_of
from hilo.kernel.terms import Term, loop_variables
from hilo.targets.cpu.code.llvm import I64, Function, Type, Value, constant, integers


class Lanes(NamedTuple):
    """The loop over `variable` takes `width` values at once, of which `mask`, if given, says which are real."""

    variable: Variable
    width: int
    mask: Value | None = None


class Kept(NamedTuple):
    """A term that an earlier pass over `row` left in memory; `recall` reads it back."""

    row: Variable
    recall: Callable[[Scope], Value]


@dataclass
class Scope:
    """`positions` has each symbol and open loop variable; for the one in `lanes`, its first lane."""

    code: Function
    positions: dict[Atom, Value]
    values: dict[Term, Any] = field(default_factory=dict)
    kept: dict[Term, Kept] = field(default_factory=dict)
    lanes: Lanes | None = None

    def without(self, hidden: frozenset[Variable]) -> Scope:
        """An inner scope that has forgotten `hidden`, so that new loops can use those variables."""
        return Scope(
            self.code,
            {atom: value for atom, value in self.positions.items() if atom not in hidden},
            {term: value for term, value in self.values.items() if hidden.isdisjoint(term.variables)},
            {term: kept for term, kept in self.kept.items() if hidden.isdisjoint(term.variables - {kept.row})},
            None if self.lanes and self.lanes.variable in hidden else self.lanes,
        )

    def inside(self, v: Variable, index: Value, lanes: Lanes | None = None) -> Scope:
        """The scope within a loop over `v`."""
        return Scope(self.code, {**self.positions, v: index}, dict(self.values), dict(self.kept), lanes or self.lanes)

    def width_of(self, variables: frozenset[Variable]) -> int:
        return self.lanes.width if self.lanes and self.lanes.variable in variables else 1

    def scalar(self, dim: Dim) -> Value:
        """The expression's value in the first lane."""
        return replace(self, lanes=None)._evaluate(dim, I64) if self.lanes else self._evaluate(dim, I64)

    def vector(self, dim: Dim) -> Value:
        """The expression's value in every lane, as 32-bit integers where all of it is known to fit."""
        width = self.width_of(loop_variables(dim))
        return self._evaluate(dim, Type("i32" if width > 1 and _fits_32_bits(dim) else "i64", width))

    def split(self, dim: Dim) -> tuple[Dim, Dim]:
        """`dim` as the sum of what all lanes share and what varies among them."""
        varying = from_terms({m: f for m, f in terms_of(dim).items() if any(map(self._varies, m))})
        return dim - varying, varying

    def _varies(self, dim: Dim) -> bool:
        return self.width_of(loop_variables(dim)) > 1

    def _evaluate(self, dim: Dim, kind: Type) -> Value:
        code = self.code
        if isinstance(dim, int):
            return constant(kind, dim)
        if kind.lanes > 1:
            shared, varying = self.split(dim)
            if shared != 0:
                start = code.splat(code.resize(self.scalar(shared), kind.element), kind.lanes)
                return start if varying == 0 else code.binary("add", self._evaluate(varying, kind), start)
        if isinstance(dim, Atom):
            return self._atom(dim, kind)
        products = []
        for monomial, factor in dim.terms.items():
            factors = [self._evaluate(x, kind) for x in monomial]
            if factor != 1 or not factors:
                factors.append(constant(kind, factor))
            products.append(reduce(lambda x, y: code.binary("mul", x, y), factors))
        return reduce(lambda x, y: code.binary("add", x, y), products)

    def _atom(self, atom: Atom, kind: Type) -> Value:
        code = self.code
        if isinstance(atom, Operation):
            return self._operation(atom, self._evaluate(atom.left, kind), self._evaluate(atom.right, kind))
        if isinstance(atom, Variable) and atom.source:
            return code.resize(self.values[atom.source], kind.element)
        first = code.splat(code.resize(self.positions[atom], kind.element), kind.lanes)
        return code.binary("add", first, integers(kind.element, range(kind.lanes))) if kind.lanes > 1 else first

    def _operation(self, atom: Operation, left: Value, right: Value) -> Value:
        code = self.code
        if atom.name in ("min", "max"):
            return code.intrinsic(f"s{atom.name}", left, right)
        if right.known is None:  # A size of zero must not trap in code hoisted out of a loop that never runs.
            right = code.intrinsic("smax", right, 1)
        if provably_nonnegative(atom.left):
            return code.binary("udiv" if atom.name == "floordiv" else "urem", left, right)
        sign = code.binary("ashr", left, left.type.bits - 1)
        quotient = code.binary("xor", code.binary("udiv", code.binary("xor", left, sign), right), sign)
        return quotient if atom.name == "floordiv" else code.binary("sub", left, code.binary("mul", quotient, right))


def _fits_32_bits(dim: Dim) -> bool:
    extremes = [bound(dim, upper=upper) for upper in (False, True)]
    operands = (x for m in terms_of(dim) for atom in m if isinstance(atom, Operation) for x in (atom.left, atom.right))
    return all(isinstance(x, int) and abs(x) < 1 << 30 for x in extremes) and all(map(_fits_32_bits, operands))

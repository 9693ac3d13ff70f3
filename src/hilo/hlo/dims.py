"""Sizes and indices: integers, or polynomials over symbols, loop variables and a few non-linear atoms.

Expressions are canonical and interned, so `==` means "provably equal" and costs a pointer comparison.
They have no `<`: ask `provably_nonnegative`, compare `hint`s, or demand a `concrete` size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Number
from typing import Any, TypeAlias, Union, cast

from hilo.errors import UnsupportedError
from hilo.hlo.interning import intern

DEFAULT_HINT = 64

_remembered = lru_cache(1 << 12, typed=True)
"""The layers of a model ask the same few things of their sizes, again and again."""

Dim: TypeAlias = Union[int, "Expr"]
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"


class Expr:
    """A sum of products of atoms. Never a constant: those are plain integers."""

    __slots__ = ("__weakref__", "symbols", "terms", "text", "variables")

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), [a.text for a in term[0]])))
        atoms = [atom for monomial in terms for atom in monomial]
        self.symbols: frozenset[Symbol] = frozenset().union(*(atom.symbols for atom in atoms))
        self.variables: frozenset[Variable] = frozenset().union(*(atom.variables for atom in atoms))
        self.text = "+".join(_term_text(*term) for term in self.terms.items()).replace("+-", "-")

    def __repr__(self) -> str:
        return self.text

    def __deepcopy__(self, memo: object) -> Expr:
        return self

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, _TERMS):
            return NotImplemented
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, _TERMS):
            return NotImplemented
        return self if other == 1 else _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divmod(other, self)[0]

    def __mod__(self, other: Dim) -> Dim:
        return _divmod(self, other)[1]

    def __rmod__(self, other: Dim) -> Dim:
        return _divmod(other, self)[1]


_TERMS = (int, Expr, Number)
"""Any other operand, such as a formula, is left to its own reflected operator."""


class Atom(Expr):
    """An expression that is not a sum or a product."""

    __slots__ = ()

    def __init__(self, text: str, *operands: Dim) -> None:
        self.text, self.terms = text, {(self,): 1}
        self.symbols = frozenset().union(*map(symbols_of, operands))
        self.variables = frozenset().union(*map(variables_of, operands))


class Symbol(Atom):
    """A size known only at run time; never negative. `hint` is a typical value, used for tuning alone."""

    __slots__ = ("hint",)

    def __init__(self, name: str, hint: int) -> None:
        super().__init__(name)
        self.hint, self.symbols = hint, frozenset([self])


class Variable(Atom):
    """An index in `range(extent)`. `source` identifies one that is computed from data, not counted by a loop."""

    __slots__ = ("extent", "source")

    def __init__(self, name: str, extent: Dim, source: Any) -> None:
        super().__init__(name)
        self.extent, self.source, self.variables = extent, source, frozenset([self])


class Operation(Atom):
    """`left // right` or `left % right` for a positive `right`, `min` or `max`."""

    __slots__ = ("left", "name", "right")

    def __init__(self, name: str, left: Dim, right: Dim) -> None:
        super().__init__(f"{name}({left},{right})", left, right)
        self.name, self.left, self.right = name, left, right


def symbol(name: str, hint: int = DEFAULT_HINT) -> Symbol:
    return intern((Symbol, name, hint), lambda: Symbol(name, hint))


def variable(name: str, extent: Dim, source: Hashable = None) -> Variable:
    return intern((Variable, name, extent, source), lambda: Variable(name, extent, source))


def _operation(name: str, left: Dim, right: Dim) -> Operation:
    return intern((Operation, name, left, right), lambda: Operation(name, left, right))


def _term_text(monomial: Monomial, factor: int) -> str:
    text = "*".join(atom.text for atom in monomial)
    return str(factor) if not text else {1: text, -1: f"-{text}"}.get(factor, f"{factor}*{text}")


def terms_of(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): dim}


def from_terms(terms: Terms) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if len(terms) <= 1:
        monomial, factor = next(iter(terms.items()), ((), 0))
        if not monomial:
            return factor
        if len(monomial) == factor == 1:
            return monomial[0]
    return intern(frozenset(terms.items()), lambda: Expr(terms))


@_remembered
def _sum(x: Expr, y: Dim) -> Dim:
    return total((x, y))


@_remembered
def _product(x: Expr, y: Dim) -> Dim:
    terms: Terms = {}
    for left, left_factor in x.terms.items():
        for right, right_factor in terms_of(y).items():
            monomial = tuple(sorted(left + right, key=lambda atom: atom.text)) if right else left
            terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
    return from_terms(terms)


def symbols_of(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, Expr) else frozenset()


def variables_in_order(dim: Dim) -> list[Variable]:
    """By name, and then as they come. Those computed from data share a name, and a set's order is not repeatable."""
    found: list[Variable] = []
    for atom in (atom for monomial in terms_of(dim) for atom in monomial if atom.variables):
        parts = (atom.left, atom.right) if isinstance(atom, Operation) else ()
        found += [atom] if isinstance(atom, Variable) else [v for part in parts for v in variables_in_order(part)]
    return sorted(dict.fromkeys(found), key=str)


def variables_of(dim: Dim) -> frozenset[Variable]:
    return dim.variables if isinstance(dim, Expr) else frozenset()


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def total(dims: Iterable[Dim]) -> Dim:
    terms: Terms = {}
    for dim in dims:
        for monomial, factor in terms_of(dim).items():
            terms[monomial] = terms.get(monomial, 0) + factor
    return from_terms(terms)


def ceil_div(dim: Dim, divisor: Dim) -> Dim:
    return (dim + divisor - 1) // divisor


def minimum(a: Dim, b: Dim) -> Dim:
    if provably_nonnegative(b - a):
        return a
    return b if provably_nonnegative(a - b) else _operation("min", *sorted((a, b), key=str))


def maximum(a: Dim, b: Dim) -> Dim:
    if provably_nonnegative(a - b):
        return a
    return b if provably_nonnegative(b - a) else _operation("max", *sorted((a, b), key=str))


OPERATIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "floordiv": lambda a, b: a // b if b != 0 else 0,
    "mod": lambda a, b: a % b if b != 0 else 0,
    "min": minimum,
    "max": maximum,
}


def map_atoms(dim: Dim, replace: Callable[[Atom], Dim]) -> Dim:
    """Rebuild `dim` with each symbol and variable replaced, and simplify."""

    def rebuilt(atom: Atom) -> Dim:
        if isinstance(atom, Operation):
            return OPERATIONS[atom.name](map_atoms(atom.left, replace), map_atoms(atom.right, replace))
        return replace(atom)

    if isinstance(dim, int):
        return dim
    if isinstance(dim, Atom):
        return rebuilt(dim)
    return total(product(map(rebuilt, monomial)) * factor for monomial, factor in dim.terms.items())


def substitute(dim: Dim, values: Mapping[Any, Dim]) -> Dim:
    """Replace the symbols and variables that are keys of `values`."""
    if isinstance(dim, int) or (values.keys().isdisjoint(dim.variables) and values.keys().isdisjoint(dim.symbols)):
        return dim
    return map_atoms(dim, lambda atom: values.get(atom, atom))


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of `dim`, given each symbol's by name."""
    return concrete(map_atoms(dim, lambda atom: sizes.get(atom.text, atom)))


def hint(dim: Dim, least: int = 0) -> int:
    """A size at its symbols' hints, each raised to `least`; or the largest value that an index then has."""
    return dim if isinstance(dim, int) else _hint(dim, least)


@_remembered
def _hint(dim: Expr, least: int) -> int:
    def value(atom: Atom) -> int:
        return hint(atom.extent, least) - 1 if isinstance(atom, Variable) else max(cast(Symbol, atom).hint, least)

    return concrete(map_atoms(dim, value))


def tuning_size(dim: Dim) -> int:
    """The size to tune code for. A symbol first seen at 2 may well be 200 next, so none counts as tiny."""
    return hint(dim, least=16)


class NeedsConcreteSize(UnsupportedError):
    """Asks the compiler to specialise the program on `symbols`."""

    def __init__(self, dim: Expr) -> None:
        super().__init__(f"The size {dim} must be known when the program is compiled.")
        self.symbols = dim.symbols


def concrete(dim: Dim) -> int:
    if isinstance(dim, Expr):
        raise NeedsConcreteSize(dim)
    return dim


def provably_nonnegative(dim: Dim) -> bool:
    if isinstance(dim, int):
        return dim >= 0
    low = bound(dim, upper=False)
    return low is not None and all(f >= 0 and all(map(_is_size, m)) for m, f in terms_of(low).items())


def provably_negative(dim: Dim) -> bool:
    return provably_nonnegative(-dim - 1)


def _is_size(atom: Atom) -> bool:
    """Whether an atom without variables is never negative."""
    if not isinstance(atom, Operation) or atom.name == "mod":
        return True
    either = any if atom.name == "max" else all
    return either(map(provably_nonnegative, (atom.left, atom.right)))


def bound(dim: Dim, *, upper: bool) -> Dim | None:
    """An inclusive bound on `dim` over all values of its variables, if one is known."""
    if not variables_of(dim):
        return dim
    parts = []
    for monomial, factor in terms_of(dim).items():
        varying = [atom for atom in monomial if atom.variables]
        extreme = _atom_bound(varying[0], upper == (factor > 0)) if varying else 1
        if extreme is None or len(varying) > 1:
            return None
        parts.append(extreme * product(atom for atom in monomial if not atom.variables) * factor)
    return total(parts)


def most(dim: Dim) -> Dim:
    """The upper bound of a size that must have one, such as a block's."""
    limit = bound(dim, upper=True)
    assert limit is not None
    return limit


def _atom_bound(atom: Atom, upper: bool) -> Dim | None:
    if isinstance(atom, Variable):
        return bound(atom.extent - 1, upper=True) if upper else 0
    assert isinstance(atom, Operation)
    if atom.name == "mod":
        return atom.right - 1 if upper else 0
    left, right = bound(atom.left, upper=upper), bound(atom.right, upper=upper)
    if left is None or right is None:
        return None
    if atom.name == ("min" if upper else "max") and isinstance(left, int) != isinstance(right, int):
        return left if isinstance(left, int) else right
    return OPERATIONS[atom.name](left, right)


@dataclass(frozen=True, slots=True)
class _Split:
    """`dim == quotient * divisor + rest`, where `quotient` takes every term that it can."""

    quotient: Dim
    rest: Dim

    @staticmethod
    def of(dim: Dim, divisor: Dim) -> _Split:
        """Long division: a step leaves only terms of a lower order, so it ends."""
        split = _Split.by_leading_term(dim, divisor)
        while len(terms_of(divisor)) > 1 and not split.is_exact(divisor):
            step = _Split.by_leading_term(split.rest, divisor)
            if step.quotient == 0:
                break
            split = _Split(split.quotient + step.quotient, step.rest)
        return split

    @staticmethod
    def by_leading_term(dim: Dim, divisor: Dim) -> _Split:
        lead, lead_factor = next(iter(terms_of(divisor).items()))
        terms: Terms = {}
        for monomial, factor in terms_of(dim).items():
            others = list(monomial)
            for atom in lead:
                if atom not in others:
                    break
                others.remove(atom)
            else:
                if factor % lead_factor == 0 or not monomial:
                    terms[tuple(others)] = factor // lead_factor
        quotient = from_terms(terms)
        return _Split(quotient, dim - quotient * divisor)

    def is_exact(self, divisor: Dim) -> bool:
        return self.rest == 0 or (provably_nonnegative(self.rest) and provably_negative(self.rest - divisor))


def exact_quotient(dim: Dim, divisor: Dim) -> Dim | None:
    """`dim // divisor` if that provably leaves no remainder."""
    if divisor == 0:
        return None
    split = _Split.of(dim, divisor)
    return split.quotient if split.rest == 0 else None


@_remembered
def _divmod(dim: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    if isinstance(dim, int) and isinstance(divisor, int):
        return divmod(dim, divisor)
    split = _Split.of(dim, divisor)
    whole, rest = split.quotient, split.rest
    if split.is_exact(divisor):
        return whole, rest
    if len(terms_of(divisor)) > 1:
        whole, rest = 0, dim
    for factor in _common_factors(rest, divisor):
        inner, reduced = _Split.of(rest, factor), exact_quotient(divisor, factor)
        if reduced is not None and inner.is_exact(factor):
            quotient, remainder = _divmod(inner.quotient, reduced)
            return whole + quotient, remainder * factor + inner.rest
    for atom in (m[0] for m, factor in terms_of(rest).items() if len(m) == factor == 1):
        # Two divisions become one. Sizes keep the form that they have in saved text.
        if isinstance(atom, Operation) and atom.name == "floordiv" and (atom is rest or atom.variables):
            dividend = (rest - atom) * atom.right + atom.left
            return whole + dividend // (atom.right * divisor), _operation("mod", rest, divisor)
    if isinstance(rest, Operation) and rest.name == "mod" and (count := exact_quotient(rest.right, divisor)):
        quotient, remainder = _divmod(rest.left, divisor)
        return whole + quotient % count, remainder
    return whole + _operation("floordiv", rest, divisor), _operation("mod", rest, divisor)


def _common_factors(dim: Dim, divisor: Dim) -> list[Dim]:
    """What each term of `dim` shares with `divisor`, largest first."""
    lead, lead_factor = next(iter(terms_of(divisor).items()))
    shared = {
        product(atom for atom in dict.fromkeys(monomial) if atom in lead) * math.gcd(factor, lead_factor): None
        for monomial, factor in terms_of(dim).items()
        if monomial
    }
    return sorted((factor for factor in shared if factor != 1), key=hint, reverse=True)

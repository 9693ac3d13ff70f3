"""Loop nests, and the ways to reshape their loops without changing what they compute."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, permutations

from hilo.hlo.dims import (
    Dim,
    Variable,
    bound,
    exact_quotient,
    from_terms,
    substitute,
    terms_of,
    tuning_size,
    variable,
    variables_of,
)
from hilo.hlo.indexing import operations_in, stride_along
from hilo.kernel.attention import Attention
from hilo.kernel.rewriting import Bindings, bind, rename, renamed_loops
from hilo.kernel.terms import INDEXED, Fold, Inside, Load, Store, Term, loop_variables, walk


def typical(v: Variable) -> int:
    """How many times the loop over `v` usually runs, at most."""
    return max(tuning_size(bound(v.extent, upper=True) or 0), 1)


def count(loops: Iterable[Variable]) -> int:
    return math.prod(map(typical, loops))


@dataclass(frozen=True)
class Nest:
    """Stores, each done for every value of those `loops` that it depends on. `serial` loops must run in order."""

    stores: tuple[Term, ...]
    loops: tuple[Variable, ...]
    serial: frozenset[Variable] = frozenset()
    attention: Attention | None = None

    @cached_property
    def terms(self) -> list[Term]:
        return walk(self.stores)

    @cached_property
    def folds(self) -> list[Term]:
        return [term for term in self.terms if isinstance(term.op, Fold)]

    @cached_property
    def bounding(self) -> frozenset[Variable]:
        """The loops that decide how long another is, and so must stay outside it, one value at a time."""
        return frozenset().union(*(variables_of(v.extent) for v in self.loops)).intersection(self.loops)

    @cached_property
    def offsets(self) -> list[Dim]:
        return list(dict.fromkeys(term.op.dim for term in self.terms if isinstance(term.op, Load | Store)))

    @cached_property
    def expressions(self) -> list[Dim]:
        return list(dict.fromkeys(term.op.dim for term in self.terms if isinstance(term.op, INDEXED)))

    def bound(self, values: Bindings, loops: Sequence[Variable]) -> Nest:
        """The same stores with `values` for some variables, over other `loops`."""
        fresh = [v for old in self.serial & values.keys() for v in loop_variables(values[old])]
        return Nest(tuple(bind(self.stores, values)), tuple(loops), self.serial.union(fresh))

    def split(self, v: Variable, size: Dim) -> tuple[Nest, Variable, Variable]:
        """Make two loops of `v`, the inner of `size`, which must divide its extent."""
        outer, inner = variable(f"{v}o", v.extent // size), variable(f"{v}i", size)
        return self._renamed({v: outer * size + inner}, {v: [outer, inner]}), outer, inner

    def unrolled(self, v: Variable) -> Nest:
        assert isinstance(v.extent, int)
        stores = dict.fromkeys(store for value in range(v.extent) for store in bind(self.stores, {v: value}))
        return replace(self, stores=tuple(stores), loops=tuple(u for u in self.loops if u is not v))

    def refined(self) -> Nest:
        """Split loops until no index divides one of their variables, where sizes allow."""
        nest = self
        while cut := next(nest._cuts(), None):
            nest = nest.split(*cut)[0]
        return nest

    def coalesced(self) -> Nest:
        """Merge the loops that every index treats as one."""
        nest = self
        while pair := next(nest._mergeable(), None):
            outer, inner = pair
            merged = variable(f"{outer}{inner}", outer.extent * inner.extent)
            # It takes the place of the inner loop, unless that lies outside a loop that decides its length.
            place = inner
            if not nest.bounding.isdisjoint(variables_of(outer.extent)) and outer in nest.loops:
                place = max(pair, key=nest.loops.index)
            nest = nest._renamed({outer: 0, inner: merged}, {outer: [], inner: [], place: [merged]})
        return nest

    def _renamed(self, values: Bindings, loops: dict[Variable, Sequence[Variable]]) -> Nest:
        stores = tuple(rename(self.stores, values, loops))
        attention = self.attention and self.attention.changed(lambda parts: rename(parts, values, loops))
        return Nest(stores, renamed_loops(self.loops, loops), frozenset(renamed_loops(self.serial, loops)), attention)

    def _cuts(self) -> Iterator[tuple[Variable, Dim]]:
        for dim in self.expressions:
            for operation in operations_in(dim):
                if operation.name in ("floordiv", "mod"):
                    yield from _divisions(operation.left, operation.right)
        for term in self.terms:
            # A concatenation of a few equal parts, or a pad, changes branch at a multiple of some size.
            if isinstance(term.op, Inside) and len(term.variables) == 1:
                (v,) = term.variables
                edge = -(term.op.dim - v) if isinstance(term.op.dim - v, int) else term.op.dim + v + 1
                if isinstance(edge, int) and edge > 1 and v.extent == 2 * edge:
                    yield v, edge

    def _mergeable(self) -> Iterator[tuple[Variable, Variable]]:
        groups = [frozenset(self.loops), self.serial, *(frozenset(fold.op.loops) for fold in self.folds)]
        candidates = dict.fromkeys([*self.loops, *(v for fold in self.folds for v in fold.op.loops)])
        in_turn = set(pairwise(v for v in self.loops if v in self.serial))
        for outer, inner in permutations(candidates, 2):
            together = all((outer in group) == (inner in group) for group in groups)
            together &= outer not in self.serial or (outer, inner) in in_turn
            if together and self.bounding.isdisjoint((outer, inner)) and are_contiguous(outer, inner, self.expressions):
                yield outer, inner


def are_contiguous(outer: Variable, inner: Variable, expressions: Sequence[Dim]) -> bool:
    """Whether `expressions` use the two only as `outer * inner.extent + inner`."""
    merged = variable("merged", outer.extent * inner.extent)

    def holds_for(dim: Dim) -> bool:
        strides = stride_along(dim, outer), stride_along(dim, inner)
        if isinstance(strides[0], int) and isinstance(strides[1], int):
            return strides[0] == strides[1] * inner.extent
        return substitute(substitute(dim, {outer: 0, inner: merged}), {merged: outer * inner.extent + inner}) == dim

    return all(map(holds_for, expressions))


def _divisions(dividend: Dim, divisor: Dim) -> Iterator[tuple[Variable, Dim]]:
    for monomial, factor in terms_of(dividend).items():
        for v in monomial:
            if isinstance(v, Variable) and v.source is None:
                size = exact_quotient(divisor, from_terms({tuple(a for a in monomial if a is not v): abs(factor)}))
                if size not in (None, 1, v.extent) and exact_quotient(v.extent, size) is not None:
                    yield v, size

"""Seeing a contraction in a nest as a matrix product."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hilo.hlo import ops
from hilo.hlo.dims import (
    Dim,
    Variable,
    from_terms,
    maximum,
    minimum,
    product,
    terms_of,
    tuning_size,
    variable,
    variables_of,
)
from hilo.hlo.indexing import delinearize, stride_along
from hilo.kernel.nest import are_contiguous
from hilo.kernel.partition import block_length
from hilo.kernel.terms import Fold, Load, Store, Term, walk


@dataclass(frozen=True)
class Factor:
    """One operand of a product, and the loops that it has and the other lacks, outermost first."""

    term: Term
    loops: tuple[Variable, ...]


def is_sum_of_products(term: Term) -> bool:
    return isinstance(term.op, Fold) and term.op.is_contraction and isinstance(term.args[0].op, ops.Multiply)


def contractions(roots: Sequence[Term]) -> list[Term]:
    """The sums of products under `roots`, not counting those inside one."""
    return list(filter(is_sum_of_products, walk(roots, arguments=lambda x: () if is_sum_of_products(x) else x.args)))


def factors(fold: Term, loops: Sequence[Variable]) -> tuple[Factor, Factor]:
    x, y = fold.args[0].args
    own = [v for v in loops if v in fold.variables]
    return Factor(x, tuple(v for v in own if v not in y.variables)), Factor(
        y, tuple(v for v in own if v not in x.variables)
    )


def offsets_in(roots: Sequence[Term]) -> list[Dim]:
    return [term.op.dim for term in walk(roots) if isinstance(term.op, Load | Store)]


def first_offset(term: Term) -> Dim:
    """Where the first array that `term` reads is read."""
    return next(iter(offsets_in([term])), 0)


def part_with(offset: Dim, loops: Sequence[Variable]) -> Dim:
    """Those of an offset's terms that depend on any of `loops`."""
    parts = terms_of(offset).items()
    return from_terms({m: f for m, f in parts if any(not variables_of(x).isdisjoint(loops) for x in m)})


def by_stride(loops: Sequence[Variable], term: Term) -> tuple[Variable, ...]:
    """The loops in the order in which `term` lies in memory, outermost first."""
    offset = first_offset(term)
    return tuple(sorted(loops, key=lambda v: -abs(tuning_size(stride_along(offset, v) or 0))))


def runs(loops: Sequence[Variable], offsets: Sequence[Dim]) -> Iterator[tuple[Variable, ...]]:
    """The longest stretches of `loops` that `offsets` treat as one loop, innermost first."""
    end = len(loops)
    for start in reversed(range(len(loops))):
        if start == 0 or not are_contiguous(loops[start - 1], loops[start], offsets):
            yield tuple(loops[start:end])
            end = start


@dataclass(frozen=True)
class Cover:
    """Loops that visit a span: the `values` of its variables, and the `place` of each point within it."""

    loops: tuple[Variable, ...]
    values: dict[Variable, Dim]
    place: Dim


@dataclass(frozen=True)
class Span:
    """`length` consecutive points of several loops taken as one. `name` must differ among the spans of a nest."""

    name: str
    loops: tuple[Variable, ...]
    start: Dim
    length: Dim

    @staticmethod
    def block(name: str, loops: tuple[Variable, ...], size: int, number: Dim) -> Span:
        return Span(name, loops, number * size, block_length(product(v.extent for v in loops), size, number))

    def cover(self, offsets: Sequence[Dim]) -> Cover:
        """One loop if `offsets` are linear over the span; otherwise an outer loop over the stretches where they are."""
        inner = next(runs(self.loops, offsets), ())
        outer = self.loops[: len(self.loops) - len(inner)]
        if not outer:
            point = variable(self.name, self.length)
            return Cover((point,), _values(inner, self.start + point), point)
        size, end = product(v.extent for v in inner), self.start + self.length
        stretch = variable(f"{self.name}s", (end - 1) // size - self.start // size + 1)
        number = self.start // size + stretch
        skipped = maximum(self.start - number * size, 0)
        point = variable(self.name, minimum(minimum(end - number * size, size) - skipped, size))
        values = _values(outer, number) | _values(inner, skipped + point)
        return Cover((stretch, point), values, number * size + skipped + point - self.start)


def _values(loops: Sequence[Variable], position: Dim) -> dict[Variable, Dim]:
    return dict(zip(loops, delinearize(position, [v.extent for v in loops])))

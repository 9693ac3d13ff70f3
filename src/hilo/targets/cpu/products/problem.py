"""What a product kernel has to compute, whatever the machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hilo.hlo import ops
from hilo.hlo.dims import Dim, Variable, variable
from hilo.kernel import terms
from hilo.kernel.nest import Nest
from hilo.kernel.product import Factor, contractions, factors, offsets_in, runs
from hilo.kernel.rewriting import swap
from hilo.kernel.terms import Term, is_plain_load
from hilo.targets.cpu.loops.accesses import lane_stride


@dataclass(frozen=True)
class Problem:
    """`fold` is the sum of `lhs` times `rhs`, and the rest of `nest` is its epilogue.

    Each factor has the loops that the other lacks: the matrices' sizes. Those that both have number separate products.
    Attention may have `row_stores` too, of what it finds out about each row of weights.
    """

    nest: Nest
    fold: Term
    lhs: Factor
    rhs: Factor
    row_stores: tuple[Term, ...] = ()

    @staticmethod
    def of(nest: Nest) -> Problem | None:
        row_stores = tuple(x for x in nest.stores if not set(nest.loops) <= x.variables)
        nest = replace(nest, stores=tuple(x for x in nest.stores if x not in row_stores))
        found = contractions(nest.stores)
        if len(found) != 1 or nest.serial or (row_stores and not nest.attention):
            return None
        lhs, rhs = matrices(found[0], nest.loops)
        return Problem(nest, found[0], lhs, rhs, row_stores)

    @cached_property
    def epilogue_offsets(self) -> list[Dim]:
        return offsets_in(swap(self.nest.stores, {self.fold: terms.constant(0, self.fold.dtype)}))

    def stores_in_order(self, v: Variable) -> bool:
        return lane_stride(self.nest.stores[-1].op.dim, v) == 1


def matrices(fold: Term, loops: Sequence[Variable]) -> list[Factor]:
    """The factors, of which a vector is a matrix with one row."""
    return [Factor(x.term, x.loops or (variable("single", 1),)) for x in factors(fold, loops)]


def unwidened(factor: Factor) -> Factor:
    """The factor before its conversion to the type of the sum."""
    return Factor(factor.term.args[0], factor.loops) if isinstance(factor.term.op, ops.Convert) else factor


def strides(factor: Factor, depth: tuple[Variable, ...]) -> tuple[Dim, Dim] | None:
    """Along the factor's own loops and along the sum, if it is one array, converted or not, linear in both."""
    load = factor.term
    while isinstance(load.op, ops.Convert):
        load = load.args[0]
    if not is_plain_load(load) or any(len([*runs(x, [load.op.dim])]) != 1 for x in (depth, factor.loops)):
        return None
    own, summed = (lane_stride(load.op.dim, loops[-1]) for loops in (factor.loops, depth))
    return None if own is None or summed is None else (own, summed)

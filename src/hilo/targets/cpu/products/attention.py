"""Attention: a product whose rows are computed from another product, of queries and keys.

The inner product runs first, for a task's rows and all its columns, so the scores exist only a few rows at a time, in
scratch. Keys past the last that a mask shows to any of those rows are left out of both products.
"""

from collections.abc import Mapping, Sequence

from hilo.hlo import ops
from hilo.hlo.dims import Dim, Variable, minimum, most, variable
from hilo.hlo.dtypes import DType
from hilo.hlo.indexing import linearize
from hilo.kernel import terms
from hilo.kernel.nest import Nest
from hilo.kernel.product import Span, by_stride
from hilo.kernel.rewriting import bind, rename, swap
from hilo.kernel.terms import Term
from hilo.targets.cpu.code.llvm import I32, Value
from hilo.targets.cpu.code.scope import Scope
from hilo.targets.cpu.loops.emitter import emit_nest
from hilo.targets.cpu.products.macro_kernel import ALWAYS, FRESH, NEVER, Copies, MacroKernel, Matrix, Section
from hilo.targets.cpu.products.prefetch import Region
from hilo.targets.cpu.products.problem import matrices
from hilo.targets.cpu.products.schedule import Schedule, along_sum

_TOO_FEW_PANELS = (0, 1, 2)
"""With these, looking at the mask costs about what it saves."""

_MODERATE = 1e15
"""Sums of products of numbers below this are finite."""


def scores_schedule(plan: Schedule) -> Schedule | None:
    """The product that the rows are computed from, if it has the same rows, and the sum's loops as its columns."""
    found = plan.attention.scores if plan.attention else []
    if len(found) != 1 or found[0].dtype is not plan.fold.dtype:
        return None
    sides = matrices(found[0], (*plan.rows.loops, *plan.depth))
    for rows, panel in (sides, sides[::-1]):
        if (rows.loops, panel.loops) == (plan.rows.loops, plan.depth):
            depth = by_stride(found[0].op.loops, rows.term)
            inner = Schedule(found[0], rows, panel, depth, plan.machine, plan.micro_kernel)
            return along_sum(inner) if _has_few_queries(plan) and inner.lanes >= 4 else inner
    return None


def _has_few_queries(plan: Schedule) -> bool:
    """Then each key is used too little to be worth a transposed copy, or a look at whether it can be left out."""
    return isinstance(plan.row_count, int) and plan.row_count <= plan.machine.tuning.few_queries


class Scores:
    """One task's part of the inner product. `values` are those of the loops that number separate products."""

    def __init__(self, macro: MacroKernel, outer: Schedule, values: Mapping[Variable, Dim], rows: Span) -> None:
        self.macro, self.code, self.plan = macro, macro.code, macro.plan
        self.outer, self.rows = outer, rows
        # The inner sum may run over a variable that the kernel has a loop of too.
        self.values = {v: value for v, value in values.items() if v not in self.plan.depth}
        self.section = Section(self.values, self.plan.depth)

    def regions(self, scope: Scope, keys_are_new: Value) -> list[Region]:
        """What the task of `scope` will read first."""
        plan, regions = self.plan, self.macro.regions
        keys = Span("key", plan.panel.loops, 0, plan.column_count)
        return [
            *regions(scope, plan.panel, self.section, keys, keys_are_new),
            *regions(scope, plan.rows, self.section, self.rows, ALWAYS),
            *regions(scope, self.outer.rows, Section(self.values, self.outer.depth), self.rows, ALWAYS),
        ]

    def multiply(
        self, scope: Scope, stale: Value, regions: Sequence[Region], made: Sequence[Term]
    ) -> tuple[Scope, Section, list[Term]]:
        """Run the product into scratch. Gives the keys that are needed, and what is `made` from the scores there."""
        code, macro, plan, rows = self.code, self.macro, self.plan, self.rows
        scope, panels = self._panels_needed(scope, stale)
        keys = plan.column_count
        if panels != plan.panel_count:
            keys = minimum(panels * plan.panel_width, keys)
        pitch = plan.panel_count * plan.panel_width + plan.lanes
        memory = macro.reserve(most(rows.length) * pitch * plan.fold.dtype.size)
        queries = macro.rows(scope, self.section, rows, FRESH)
        prefetches = macro.prefetch_list(scope, regions, (rows.length, keys, self.section.length))
        number = variable("keys", plan.panel_count)
        with code.loop(0, scope.scalar(plan.panel_count)) as loop:
            inner = scope.inside(number, loop.index)
            columns = Span.block("key", plan.panel.loops, plan.panel_width, number)
            panel = macro.panel(inner, self.section, columns, Copies(stale, number, plan.panel_count))
            sums = Matrix(code.advance(memory, inner.scalar(columns.start), plan.tile.kind.element), pitch)
            with code.when(code.compare("slt", loop.index, scope.scalar(panels))):
                sizes = rows.length, columns.length, self.section.length
                macro.multiply(inner, (queries, panel, sums), sizes, NEVER, prefetches)

        row, key = (linearize(side.loops, [v.extent for v in side.loops]) for side in (plan.rows, plan.panel))
        score = terms.load(memory, (row - rows.start) * pitch + key, plan.fold.dtype)
        weights, depth = swap(made, {plan.fold: score}), self.outer.depth
        if keys != plan.column_count:
            depth = (variable("shown", keys),)
            weights = rename(weights, {self.outer.depth[0]: depth[0]}, {self.outer.depth[0]: depth})
        return scope, Section(self.values, depth), weights

    def _panels_needed(self, scope: Scope, stale: Value) -> tuple[Scope, Dim]:
        """A masked key still spoils the result if it or its value is not finite, so then all are needed."""
        code, plan, outer = self.code, self.plan, self.outer
        key, *others = outer.depth
        conditions = outer.attention.visibility if outer.attention else []
        if others or plan.panel_count in _TOO_FEW_PANELS or not conditions or _has_few_queries(outer):
            return scope, plan.panel_count
        cover, memory = self.rows.cover([]), self.macro.reserve(8)
        none, every = terms.constant(0, DType.S32), terms.position(key.extent - 1, DType.S32)

        def if_wild(x: Term) -> Term:
            size, limit = terms.apply(ops.Abs(), x), terms.constant(_MODERATE, x.dtype)
            return terms.select(terms.apply(ops.Compare(ops.Direction.LT), size, limit), none, every)

        def store_last(place: int, *candidates: Term) -> None:
            last = none
            for x in bind(candidates, {**self.values, **cover.values}):
                loops = (*cover.loops, key, *plan.depth, *outer.panel.loops)
                last = terms.apply(ops.Maximum(), last, terms.fold(ops.Maximum(), x, loops))
            emit_nest(self.macro.frame, scope, Nest((terms.store(memory, place, last),), ()))

        with code.when(stale):
            store_last(1, if_wild(plan.panel.term), if_wild(outer.panel.term))
        shown = terms.select(terms.all_of(conditions), terms.position(key, DType.S32), none)
        store_last(0, shown, if_wild(plan.rows.term), terms.load(memory, 1, DType.S32))
        last = variable("last", key.extent)
        return scope.inside(last, code.resize(code.load(I32, memory), "i64")), last // plan.panel_width + 1

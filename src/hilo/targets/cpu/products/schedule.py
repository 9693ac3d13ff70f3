"""The ways to run a product: which factor goes in the lanes, and which can be used where they lie."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from hilo.hlo.dims import Dim, Variable, ceil_div, product, substitute, tuning_size, variable, variables_of
from hilo.kernel.attention import Attention
from hilo.kernel.nest import count
from hilo.kernel.product import Factor, by_stride, contractions, first_offset, part_with, runs
from hilo.kernel.terms import Load, Term, is_plain_load
from hilo.targets.cpu.elements.micro_kernels import MicroKernel, micro_kernel_for, micro_kernel_of
from hilo.targets.cpu.loops.accesses import SHORT_STRIDES, lane_stride
from hilo.targets.cpu.machine import Machine
from hilo.targets.cpu.products.problem import Problem, strides, unwidened
from hilo.targets.cpu.products.tile import Tile

_MOST_TABLED_ROWS = 6
"""Each takes a register for its address. When those run short, LLVM loads early, and spills the sums."""


@dataclass(frozen=True)
class Schedule:
    """`fold` is the sum over `depth` of `rows` times `panel`. The nest's other loops number separate products.

    The vector lanes hold the panel's columns, or else run `along_sum`. With `by_tables`, rows that do not lie ready are
    read where they are all the same.
    """

    fold: Term
    rows: Factor
    panel: Factor
    depth: tuple[Variable, ...]
    machine: Machine
    micro_kernel: MicroKernel
    attention: Attention | None = None
    along_sum: bool = False
    by_tables: bool = False

    @property
    def lanes(self) -> int:
        return self.machine.lanes(self.fold.dtype.size)

    @property
    def row_count(self) -> Dim:
        return product(v.extent for v in self.rows.loops)

    @property
    def column_count(self) -> Dim:
        return product(v.extent for v in self.panel.loops)

    @property
    def panel_count(self) -> Dim:
        return ceil_div(self.column_count, self.panel_width)

    @property
    def usual_width(self) -> int:
        return self.machine.tuning.panel_bytes // self.fold.dtype.size

    @cached_property
    def panel_width(self) -> int:
        widest, columns, tuning = self.usual_width, self.column_count, self.machine.tuning
        if self._has_padded_panels:
            return widest
        has_few_rows = count(self.rows.loops) < tuning.few_rows // 2
        if self.attention or (self.copies_rows and not (self.panel_streams or has_few_rows)):
            widest = min(widest * tuning.wider_panels, widest * math.ceil(tuning_size(columns) / widest))
        elif self.along_sum and self.rows_lie_ready and has_few_rows:
            widest //= 2  # More tasks to share out.
        return min(widest, columns + -columns % self.lanes) if isinstance(columns, int) else widest

    @cached_property
    def tile(self) -> Tile:
        return self.tile_for(count(self.rows.loops))

    def tile_for(self, height: int) -> Tile:
        dtypes = self.rows.term.dtype, self.panel.term.dtype
        tile = Tile.best(self.machine, self.micro_kernel, dtypes, height, self.panel_width, self.along_sum)
        return tile._replace(rows=min(tile.rows, _MOST_TABLED_ROWS)) if self.by_tables and tile.registers > 1 else tile

    @cached_property
    def stragglers(self) -> int:
        """The columns after the last whole vector, if they are so few that tiles along the sum should take them."""
        columns, is_deep = self.column_count, count(self.depth) >= 8 * self.lanes
        is_copied = not (self.along_sum or self.attention or self.panel_lies_ready)
        if not (isinstance(columns, int) and is_copied and is_deep and self.rows_lie_ready and self.lanes >= 8):
            return 0
        return columns % self.lanes if columns > self.lanes and 2 * (columns % self.lanes) < self.lanes else 0

    def strides(self, factor: Factor) -> tuple[Dim, Dim] | None:
        return strides(factor, self.depth)

    def _lies_along_sum(self, factor: Factor) -> bool:
        found = self.strides(factor)
        return found is not None and found[1] == 1 and isinstance(factor.term.op, Load)

    @cached_property
    def rows_lie_ready(self) -> bool:
        """Whether the tiles can read the rows where they are."""
        return self._lies_along_sum(self.rows)

    @property
    def copies_rows(self) -> bool:
        return not (self.rows_lie_ready or self.by_tables)

    @cached_property
    def panel_lies_ready(self) -> bool:
        """Whether memory already holds the panel as a copy would."""
        if self.along_sum:
            return self._lies_along_sum(self.panel)
        is_dense = self.strides(self.panel) == (1, self.panel_width) and self.column_count == self.panel_width
        return self._has_padded_panels or (is_dense and isinstance(self.panel.term.op, Load))

    @cached_property
    def _has_padded_panels(self) -> bool:
        """Whether the columns lie in tiles of the usual width, which does not divide them."""
        width, load, (v, *others) = self.usual_width, self.panel.term, self.panel.loops
        if self.along_sum or others or not is_plain_load(load) or lane_stride(load.op.dim, v) is not None:
            return False
        within = variable("within", width)
        offset = substitute(load.op.dim, {v: variable("tile", ceil_div(v.extent, width)) * width + within})
        steps = lane_stride(offset, within), lane_stride(offset, self.depth[-1])
        return steps == (1, width) and len([*runs(self.depth, [offset])]) == 1

    @cached_property
    def panel_streams(self) -> bool:
        """Whether few rows pass over a panel that comes from memory a line of columns at a time."""
        found = self.strides(self.panel)
        is_large = self.is_far(self.panel.term) and count(self.rows.loops) <= self.machine.tuning.few_rows
        return is_large and not self.along_sum and (self._has_padded_panels or bool(found and found[0] == 1))

    @property
    def suits_thin_tiles(self) -> bool:
        size = count(self.panel.term.variables) * self.panel.term.dtype.size
        return self.panel_lies_ready and size > self.machine.tuning.least_streamed_bytes

    @cached_property
    def copies_rows_across(self) -> bool:
        """Whether a copy of the rows runs along their own loops rather than the sum. Tiles can read either."""
        return not self.along_sum and self.copy_cycles(self.rows, True) < self.copy_cycles(self.rows, False)

    def copy_cycles(self, factor: Factor, is_across: bool) -> float:
        """For one vector's worth. A short run, such as a window's taps, leaves most lanes idle."""
        offset, tuning = first_offset(factor.term), self.machine.tuning
        run = next(runs(factor.loops if is_across else self.depth, [offset]))
        stride, idle = lane_stride(offset, run[-1]), max(self.lanes / max(count(run), 1), 1)
        if stride in (0, 1) and idle < 4:
            return idle * tuning.in_order
        return idle * (tuning.shuffled if stride in (0, 1, *SHORT_STRIDES) else tuning.transposed)

    def is_far(self, term: Term) -> bool:
        return count(term.variables) * term.dtype.size > self.machine.cache_bytes // 8


def schedules(problem: Problem, machine: Machine) -> Iterator[Schedule]:
    """None, if the product has no micro-kernel, or is so thin that a copy of its long factor would not pay."""
    fold, lhs, rhs, attention = problem.fold, problem.lhs, problem.rhs, problem.nest.attention
    thin, oriented = machine.tuning.thin, []
    for rows, panel in (lhs, rhs), (rhs, lhs):
        kernel = micro_kernel_of(fold.args[0], machine, swapped=rows is rhs)
        if kernel and count(panel.loops) > thin and not contractions([panel.term]):
            whole = Schedule(fold, rows, panel, by_stride(fold.op.loops, rows.term), machine, kernel, attention)
            if all(x.variables.isdisjoint(panel.loops) for x in problem.row_stores):
                oriented.append(_with_stretches(whole, problem))
    if min(count(lhs.loops), count(rhs.loops)) <= thin:
        yield from (x for x in oriented if attention or x.suits_thin_tiles)
    else:
        yield from oriented
        yield from (along_sum(x) for x in oriented if x.lanes >= 4 and not attention)
        yield from (replace(x, by_tables=True) for x in oriented if _suits_tables(x))


def _suits_tables(plan: Schedule) -> bool:
    """Whether an element's offset is that of its row plus that of its term."""
    rows = plan.rows
    if plan.attention or plan.rows_lie_ready or not is_plain_load(rows.term):
        return False
    return variables_of(part_with(rows.term.op.dim, plan.depth)).isdisjoint(rows.loops)


def _with_stretches(whole: Schedule, problem: Problem) -> Schedule:
    """Each side takes all its loops as one, unless a stretch that memory treats as one serves alone."""
    rows, panel, width, offsets = whole.rows, whole.panel, whole.usual_width, problem.nest.offsets
    columns, stretch = next(runs(panel.loops, offsets)), max(runs(rows.loops, offsets), key=count)
    if not whole.strides(Factor(rows.term, stretch)):  # Patches should be neighbours, not one from each image.
        stretch = next(runs(rows.loops, offsets))
    if count(stretch) < width:
        stretch = rows.loops
    schedule = replace(whole, rows=Factor(rows.term, stretch), panel=Factor(panel.term, columns))
    is_long = count(columns) >= 4 * width and isinstance(columns[-1].extent, int)
    serves = is_long or count(columns) % width == 0 or schedule.panel_lies_ready
    return schedule if serves else replace(schedule, panel=panel)


def along_sum(schedule: Schedule) -> Schedule:
    """The same product with the sum in the lanes, where a micro-kernel may take its factors unwidened."""
    rows, panel = unwidened(schedule.rows), unwidened(schedule.panel)
    narrow = micro_kernel_for(rows.term.dtype, panel.term.dtype, schedule.fold.dtype, schedule.machine)
    if narrow and narrow.needs and narrow.depth > schedule.micro_kernel.depth:
        return replace(schedule, rows=rows, panel=panel, micro_kernel=narrow, along_sum=True)
    return replace(schedule, along_sum=True)

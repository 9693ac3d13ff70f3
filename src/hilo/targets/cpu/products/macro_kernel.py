"""The steps of a blocked matrix product: get a panel, get a block of rows, multiply them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hilo.hlo.dims import Dim, Variable, ceil_div, exact_quotient, most, product, tuning_size, variable
from hilo.hlo.indexing import linearize
from hilo.kernel import terms
from hilo.kernel.nest import Nest, count
from hilo.kernel.product import Cover, Factor, Span, offsets_in, part_with
from hilo.kernel.rewriting import bind
from hilo.kernel.terms import Inside, Load, Term, walk
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.llvm import I1, I64, Function, Value, constant
from hilo.targets.cpu.code.scope import Scope
from hilo.targets.cpu.elements.elementwise import memory_element
from hilo.targets.cpu.loops.accesses import address
from hilo.targets.cpu.loops.emitter import emit_nest
from hilo.targets.cpu.products.blocking import Blocking
from hilo.targets.cpu.products.prefetch import PrefetchList, Region, write_prefetch_list
from hilo.targets.cpu.products.schedule import Schedule
from hilo.targets.cpu.products.tile import SUMMED_TOGETHER, Operands, Tile, multiply_tile


class Matrix(NamedTuple):
    """`pitch` is the elements from row to row, or from column to column of a panel; `step` those along the sum.

    Where those vary, `tables` have the offsets of the rows and of the terms. A panel's `stragglers` are a copy of its
    last columns that runs along the sum.
    """

    start: Value
    pitch: Dim
    step: Dim = 1
    tables: Sequence[Value] = ()
    stragglers: Matrix | None = None


class Copies(NamedTuple):
    """If a factor needs a copy, that is made only where `stale`, as number `slot` of `slots`."""

    stale: Value
    slot: Dim
    slots: Dim


NEVER, ALWAYS = constant(I1, 0), constant(I1, 1)
FRESH = Copies(ALWAYS, 0, 1)


@dataclass(frozen=True)
class Section:
    """What one multiplication covers: values for the outer variables, and the loops of the sum that remain."""

    values: Mapping[Variable, Dim]
    depth: tuple[Variable, ...]

    @property
    def length(self) -> Dim:
        return product(v.extent for v in self.depth)

    @property
    def place(self) -> Dim:
        return linearize(self.depth, [v.extent for v in self.depth])


class MacroKernel:
    def __init__(self, frame: Frame, plan: Schedule, blocking: Blocking) -> None:
        self.frame, self.code, self.plan, self.height = frame, frame.code, plan, blocking.height
        self.element, self.panel_element = map(memory_element, (plan.tile.dtype, plan.tile.panel_dtype))
        # A tile that prefetches the next one's rows keeps less in the caches than a prefetch of a whole block does.
        self.prefetches_row_blocks = not plan.rows_lie_ready or plan.along_sum or blocking.rows_lead
        are_far = count(plan.rows.term.variables) * plan.tile.dtype.size > plan.machine.cache_bytes // 2
        self.tile = plan.tile._replace(fetches_rows=are_far and not self.prefetches_row_blocks)
        self._may_stream = not (plan.attention or plan.along_sum) and plan.panel_lies_ready
        self.is_thin = self._may_stream and count(plan.rows.loops) <= plan.machine.tuning.thin

    def reserve(self, size: Dim) -> Value:
        """Bytes of scratch that terms can name as their memory."""
        start = self.frame.reserve(size)
        self.frame.pointers[start] = start
        return start

    def regions(self, scope: Scope, factor: Factor, section: Section, span: Span, condition: Value) -> list[Region]:
        """What a block of a factor reads from large arrays."""
        loads = [x for x in walk([factor.term]) if isinstance(x.op, Load) and self.plan.is_far(x)]
        cover = span.cover(offsets_in(loads))
        loops = (*cover.loops, *section.depth)
        return [Region(scope, x, loops, condition) for x in bind(loads, {**section.values, **cover.values})]

    def panel(self, scope: Scope, section: Section, columns: Span, copies: Copies) -> Matrix:
        """The panel for `columns`, in place if possible."""
        plan, width = self.plan, self.plan.panel_width
        if plan.panel_lies_ready:
            return self.in_place(scope, plan.panel, section, columns)
        pitch, step = (self._padded(section.length), 1) if plan.along_sum else (1, width)
        size = width * (pitch if plan.along_sum else most(section.length))
        memory = self.reserve(size * copies.slots * plan.tile.panel_dtype.size)
        cover = columns.cover(offsets_in([plan.panel.term]))
        (value,) = bind([plan.panel.term], {**section.values, **cover.values})
        line = copies.slot * size + section.place * step
        with self.code.when(copies.stale):
            if not plan.along_sum and exact_quotient(columns.length, plan.lanes) is None:
                # Lanes past the end are computed and dropped; leftover subnormals there would be slow.
                lane, last = variable("lane", plan.lanes), (columns.length - 1) // plan.lanes * plan.lanes
                self._fill(scope, memory, line + last + lane, terms.constant(0, value.dtype), (*section.depth, lane))
            loops = (*cover.loops, *section.depth) if plan.along_sum else _along_span(cover, section, value)
            self._fill(scope, memory, line + cover.place * pitch, value, loops)
        panel = Matrix(self.code.advance(memory, scope.scalar(copies.slot * size), self.panel_element), pitch, step)
        if not plan.stragglers:
            return panel
        column, pitch = variable("straggler", plan.stragglers), self._padded(section.length)
        value = terms.load(memory, line + columns.length - column.extent + column, value.dtype)
        turned = self.reserve(copies.slots * column.extent * pitch * value.dtype.size)
        first = copies.slot * column.extent * pitch
        with self.code.when(self.code.binary("and", copies.stale, self._has_stragglers(scope, columns.length))):
            self._fill(scope, turned, first + column * pitch + section.place, value, (column, *section.depth))
        start = self.code.advance(turned, scope.scalar(first), self.panel_element)
        return panel._replace(stragglers=Matrix(start, pitch))

    def _has_stragglers(self, scope: Scope, width: Dim) -> Value:
        return self.code.compare("ne", scope.scalar(width % self.plan.lanes), 0)

    def rows(self, scope: Scope, section: Section, rows: Span, copies: Copies, made: Sequence[Term] = ()) -> Matrix:
        """The block of `rows`, in place if possible. `made` is a term to stand in for the plan's, then other stores."""
        plan = self.plan
        if plan.rows_lie_ready:
            return self.in_place(scope, plan.rows, section, rows)
        cover = rows.cover([] if made else offsets_in([plan.rows.term]))
        value, *stores = bind(made or [plan.rows.term], {**section.values, **cover.values})
        if plan.by_tables:
            return self._tabled(scope, section, rows, cover, value, copies)
        height, pitch = most(rows.length), self._padded(section.length)
        memory, first = self.reserve(copies.slots * height * pitch * value.dtype.size), copies.slot * height * pitch
        start = self.code.advance(memory, scope.scalar(first), self.element)
        if not made and plan.copies_rows_across:
            copy, loops = Matrix(start, 1, height), _along_span(cover, section, value)
        else:
            copy, loops = Matrix(start, pitch), (*cover.loops, *section.depth)
        with self.code.when(copies.stale):
            place = first + cover.place * copy.pitch + section.place * copy.step
            self._fill(scope, memory, place, value, loops, *stores)
        return copy

    def _tabled(self, scope: Scope, section: Section, rows: Span, cover: Cover, load: Term, copies: Copies) -> Matrix:
        along, tables = part_with(load.op.dim, section.depth), []
        sides = (rows, cover.place, cover.loops, load.op.dim - along), (section, section.place, section.depth, along)
        for side, place, loops, offset in sides:
            memory, first = self.reserve(8 * copies.slots * most(side.length)), copies.slot * most(side.length)
            with self.code.when(copies.stale):
                self._fill(scope, memory, first + place, terms.position(offset * load.dtype.size), loops)
            tables.append(self.code.advance(memory, scope.scalar(first), "i64"))
        return Matrix(self.frame.pointers[load.op.memory], 0, 0, tables)

    def in_place(self, scope: Scope, factor: Factor, section: Section, span: Span) -> Matrix:
        plan, cover = self.plan, span.cover([])
        strides = (1, plan.panel_width) if factor is plan.panel and not plan.along_sum else plan.strides(factor)
        assert strides
        block = bind([factor.term], {**section.values, **cover.values})
        (corner,) = bind(block, dict.fromkeys((*cover.loops, *section.depth), 0))
        return Matrix(address(self.frame, scope, corner), *strides)

    def _padded(self, length: Dim) -> Dim:
        """An odd number of vectors to a row spreads rows over the cache's sets."""
        lanes = self.plan.machine.lanes(self.plan.tile.dtype.size)
        return ((most(length) + lanes - 1) // (2 * lanes) * 2 + 1) * lanes

    def _fill(
        self, scope: Scope, memory: Value, offset: Dim, value: Term, loops: tuple[Variable, ...], *others: Term
    ) -> None:
        emit_nest(self.frame, scope, Nest((*others, terms.store(memory, offset, value)), loops).coalesced())

    def prefetch_list(self, scope: Scope, regions: Sequence[Region], sizes: tuple[Dim, Dim, Dim]) -> PrefetchList:
        """A list for the tiles to work through while they multiply these sizes."""
        tile, (height, width, depth) = self.tile, sizes
        counts = height, ceil_div(width, tile.columns_in_register), depth // tile.terms_in_step
        typical_work = math.prod(tuning_size(most(x)) for x in counts)
        return write_prefetch_list(self.frame, regions, scope.scalar(product(counts)), typical_work)

    def multiply(
        self,
        scope: Scope,
        matrices: tuple[Matrix, Matrix, Matrix],
        sizes: tuple[Dim, Dim, Dim],
        accumulate: Value,
        prefetches: PrefetchList,
    ) -> None:
        """Rows times panel into sums, for `sizes` (rows, columns, depth). Thin products have tiles of their own."""
        code, plan, tuning = self.code, self.plan, self.plan.machine.tuning
        cover = partial(self._cover, scope, matrices, sizes, accumulate, prefetches.words)
        heights = range(1, tuning.thin + 1) if self._may_stream and plan.suits_thin_tiles else range(0)
        if isinstance(plan.row_count, int):
            heights = range(plan.row_count, plan.row_count + 1) if self.is_thin else range(0)
        for height in heights:
            with code.when(code.compare("eq", scope.scalar(plan.row_count), height)):
                cover(plan.tile_for(height)._replace(streams=tuning.streams), [height])
        if not (self.is_thin and isinstance(plan.row_count, int)):
            with (
                code.when(code.compare("sgt", scope.scalar(plan.row_count), len(heights))) if heights else nullcontext()
            ):
                tile = self.tile._replace(density=prefetches.density)
                cover(tile, piece_sizes(tile.rows, self.height, plan.row_count))

    def _cover(
        self,
        scope: Scope,
        matrices: tuple[Matrix, Matrix, Matrix],
        sizes: tuple[Dim, Dim, Dim],
        accumulate: Value,
        prefetches: Value,
        tile: Tile,
        heights: Sequence[int],
    ) -> None:
        """With whole tiles, then smaller ones."""
        code, plan = self.code, self.plan
        (rows, panel, sums), (height, width, depth) = matrices, sizes

        def at(matrix: Matrix, line: Value, element: str) -> Value:
            return code.advance(matrix.start, code.binary("mul", line, scope.scalar(matrix.pitch)), element)

        def one(tile: Tile, row: Value, panel: Matrix, column: Value, first: Dim = 0) -> None:
            """`first` is the place among the sums of the panel's first column."""
            if rows.tables:
                own_rows = rows.start, code.advance(rows.tables[0], row, "i64"), rows.tables[1]
            else:
                own_rows = at(rows, row, self.element), scope.scalar(rows.pitch), scope.scalar(rows.step)
            place = code.binary("add", column, scope.scalar(first))
            operands = Operands(
                *own_rows,
                *(at(panel, column, self.panel_element), scope.scalar(panel.pitch), scope.scalar(panel.step)),
                *(code.advance(at(sums, row, tile.kind.element), place, tile.kind.element), scope.scalar(sums.pitch)),
                *(scope.scalar(depth), accumulate, prefetches),
            )
            multiply_tile(code, tile, operands)

        def across(row: Value, tall: int) -> None:
            def whole(register: Value, wide: int) -> None:
                column = code.binary("mul", register, tile.columns_in_register)
                one(tile._replace(registers=wide, rows=tall), row, panel, column)

            by_pieces(code, scope.scalar(here), piece_sizes(tile.registers, block, every), whole)
            if panel.stragglers:
                together = max(min((plan.machine.registers - 1) // tall - 1, SUMMED_TOGETHER), 1)
                with code.when(self._has_stragglers(scope, width)):
                    for start in range(0, spare, together):
                        wide = min(spare - start, together)
                        turned = tile._replace(along_sum=True, registers=wide, rows=tall, density=0, fetches_rows=False)
                        one(turned, row, panel.stragglers, constant(I64, start), width - spare)

        spare = plan.stragglers
        here, every, block = (
            ceil_div(x - spare, tile.columns_in_register) for x in (width, plan.column_count, plan.panel_width)
        )
        by_pieces(code, scope.scalar(height), heights, across)


def by_pieces(code: Function, count: Value, pieces: Iterable[int], body: Callable[[Value, int], None]) -> None:
    """Cover `count` things with as many as fit of each size in turn."""
    done = constant(I64, 0)
    for piece in pieces:
        with code.loop(done, code.binary("sub", count, piece - 1), piece, [done]) as loop:
            body(loop.index, piece)
            loop.carried = [code.binary("add", loop.index, piece)]
        (done,) = loop.carried


def _along_span(cover: Cover, section: Section, value: Term) -> tuple[Variable, ...]:
    """Loops for a copy that runs along a span. Those that decide a convolution's padding go outside, with its masks."""
    guarded = frozenset().union(*(x.variables for x in walk([value]) if isinstance(x.op, Inside)))
    return *cover.loops[:-1], *sorted((*section.depth, cover.loops[-1]), key=lambda v: v not in guarded)


def piece_sizes(size: int, block: Dim, total: Dim) -> list[int]:
    """The sizes, largest first, that it takes to cover each block of a total, with as many of `size` as fit."""
    if not (isinstance(total, int) and isinstance(block, int)):
        return [size, *(piece for piece in (4, 3, 2, 1) if piece < size)]
    lengths = {min(block, total), total % block}
    return sorted({*(min(x, size) for x in lengths), *(x % size for x in lengths)} - {0}, reverse=True)

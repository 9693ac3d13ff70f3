"""The innermost step of a matrix product: a tile of sums held in registers.

Usually one factor, the panel, has its columns in the vector lanes. The other, the rows, is broadcast an element at a
time from wherever it lies, so a weight can be used without a packed copy. So can a convolution's patches, by way of a
table of the rows' offsets and one of the terms'.

Where both factors run along the sum in memory, the lanes can follow the sum instead. Then nothing is copied and no
lane is idle however few the rows are, but each result ends with a sum across its lanes.
"""

import math
from abc import ABC, abstractmethod
from functools import cache, partial
from operator import itemgetter
from typing import NamedTuple

from hilo.hlo.dtypes import DType
from hilo.targets.cpu.code.frame import word
from hilo.targets.cpu.code.llvm import I64, PTR, VOID, Function, Type, Unit, Value, constant, integers, zeros
from hilo.targets.cpu.elements.elementwise import memory_element
from hilo.targets.cpu.elements.micro_kernels import MicroKernel
from hilo.targets.cpu.machine import LINE_BYTES, Machine
from hilo.targets.cpu.products.prefetch import Prefetcher, PrefetchList

SUMMED_TOGETHER = 4
"""The columns of a tile whose lanes follow the sum."""


class Tile(NamedTuple):
    """`rows` × `registers` vectors of sums, of rows that lie in memory as `dtype` and a panel of `panel_dtype`.

    As it goes it prefetches from a list of that `density`, and the next tile's rows if `fetches_rows`. Or else it reads
    that many parts of its panel at once, as `streams`.
    """

    machine: Machine
    micro_kernel: MicroKernel
    dtype: DType
    panel_dtype: DType
    rows: int
    registers: int
    along_sum: bool = False
    fetches_rows: bool = False
    density: float = 0
    streams: int = 0

    @staticmethod
    def best(
        machine: Machine, kernel: MicroKernel, dtypes: tuple[DType, DType], height: int, width: int, along_sum: bool
    ) -> "Tile":
        """The most sums that fit in registers beside one step's factors. More than eight rows thrash a cache set.

        A thin product's tile is as wide as can be instead, so that it reads its panel in order.
        """
        free = machine.registers - machine.tuning.loaded_ahead
        if along_sum:
            rows = next(n for n in (6, 4, 3) if n * (SUMMED_TOGETHER + 1) <= free)
            return Tile(machine, kernel, *dtypes, rows, SUMMED_TOGETHER, along_sum=True)
        across = width // machine.lanes(kernel.total.size)
        if height <= machine.tuning.thin:
            passes = math.ceil(across / ((free - height * kernel.registers) // height))
            return Tile(machine, kernel, *dtypes, height, math.ceil(across / passes))
        registers = min(across, 4 if machine.registers > 16 else 2)
        room = machine.registers - (registers + 2) * kernel.registers
        rows = next(n for n in (8, 6, 4) if n * registers <= room)
        return Tile(machine, kernel, *dtypes, rows, registers)

    @property
    def kind(self) -> Type:
        """One register of sums."""
        total = self.micro_kernel.total
        return Type(memory_element(total), self.machine.lanes(total.size))

    @property
    def columns_in_register(self) -> int:
        return 1 if self.along_sum else self.kind.lanes

    @property
    def terms_in_step(self) -> int:
        """How many terms of the sum one multiplication of vectors takes."""
        return self.machine.lanes(self.dtype.size) if self.along_sum else 1


class Operands(NamedTuple):
    """`sums[r, c] = Σ rows[r, k] * panel[c, k]`, added to what `sums` holds if `accumulate`.

    A pitch is the elements from one `r` or `c` to the next, and a step those from one `k` to the next. If the rows' are
    addresses instead, they are of tables with the offset in bytes for each.
    """

    rows: Value
    row_pitch: Value
    row_step: Value
    panel: Value
    panel_pitch: Value
    panel_step: Value
    sums: Value
    sum_pitch: Value
    depth: Value
    accumulate: Value
    prefetches: Value


def multiply_tile(code: Function, tile: Tile, operands: Operands) -> None:
    """Calls a function that has the constants among `operands` built in."""
    fixed = tuple(x.type if x.known is None else x for x in operands)
    name = code.unit.once((tile, fixed), "tile", lambda name: _define(code.unit, name, tile, operands))
    code.call(VOID, name, *(x for x in operands if x.known is None))


def _define(unit: Unit, name: str, tile: Tile, model: Operands) -> None:
    with unit.function(name, [x.type for x in model if x.known is None]) as code:
        given, writer = iter(code.parameters), _AlongSum if tile.along_sum else _AlongColumns
        writer(code, tile, Operands(*(next(given) if x.known is None else x for x in model))).write()


class _TileWriter(ABC):
    def __init__(self, code: Function, tile: Tile, operands: Operands) -> None:
        self.code, self.tile, self.kind, self.given = code, tile, tile.kind, operands
        self.multiply_add = partial(tile.micro_kernel.step, code)
        tabled = range(tile.rows if operands.row_pitch.type == PTR else 0)
        self._row_starts = [code.advance(operands.rows, word(code, operands.row_pitch, r)) for r in tabled]

    @abstractmethod
    def _step(self, k: Value, sums: list[Value], mask: Value | None = None) -> list[Value]:
        """Add in one step's terms, from number `k` on."""

    @abstractmethod
    def _finished(self, row: list[Value]) -> list[Value]:
        """One row's registers as vectors of consecutive results."""

    def write(self) -> None:
        code, tile, given = self.code, self.tile, self.given
        sums, results, places = self._sums(), [], []
        for r in range(tile.rows):
            start = code.advance(given.sums, code.binary("mul", given.sum_pitch, r), self.kind.element)
            for v, x in enumerate(self._finished(sums[r * tile.registers : (r + 1) * tile.registers])):
                results.append(x)
                places.append(code.advance(start, v * x.type.lanes, self.kind.element))
        if given.accumulate.known != 0:
            with code.when(given.accumulate, results):
                results[:] = [self._add(x, code.load(x.type, place)) for x, place in zip(results, places)]
        for x, place in zip(results, places):
            code.store(x, place)

    def _sums(self) -> list[Value]:
        code, tile, depth, terms = self.code, self.tile, self.given.depth, self.tile.terms_in_step
        sums = [zeros(self.kind)] * (tile.rows * tile.registers)
        unroll = min(4 if 4 * len(sums) <= tile.machine.tuning.unrolled_steps else 2, tile.micro_kernel.unrolled)
        unroll = tile.streams or unroll
        most, whole = (code.binary("and", depth, -size) for size in (unroll * terms, terms))
        if most.known != 0:
            sums = self._main_loop(most, unroll, sums)
        if code.binary("sub", whole, most).known != 0:
            with code.loop(most, whole, terms, sums) as loop:
                loop.carried = self._step(loop.index, loop.carried)
            sums = loop.carried
        if terms > 1 and (rest := code.binary("sub", depth, whole)).known != 0:
            with code.when(code.compare("sgt", rest, 0), sums):
                mask = code.compare("slt", integers("i32", range(terms)), code.splat(code.resize(rest, "i32"), terms))
                sums[:] = self._step(whole, sums, mask)
        return sums

    def _main_loop(self, stop: Value, unroll: int, sums: list[Value]) -> list[Value]:
        code, tile, terms = self.code, self.tile, self.tile.terms_in_step
        prefetcher = Prefetcher(code, PrefetchList(self.given.prefetches, tile.density), unroll * len(sums))
        stop, step = (code.binary("udiv", stop, unroll), 1) if tile.streams else (stop, unroll * terms)
        apart = stop if tile.streams else constant(I64, terms)
        with code.loop(0, stop, step, [prefetcher.start(), *sums]) as loop:
            place, sums = prefetcher.fetch(loop.carried[0]), loop.carried[1:]
            if tile.fetches_rows:
                self._fetch_rows(loop.index, unroll)
            for ahead in range(unroll):
                sums = self._step(code.binary("add", loop.index, code.binary("mul", apart, ahead)), sums)
            loop.carried = [place, *sums]
        prefetcher.finish(loop.carried[0])
        return loop.carried[1:]

    def _fetch_rows(self, k: Value, unroll: int) -> None:
        """The rounds that it takes to go along one cache line take turns with the next tile's rows."""
        code, given, rounds = self.code, self.given, LINE_BYTES // self.tile.dtype.size // unroll
        turn = code.binary("and", code.binary("udiv", k, unroll), rounds - 1)
        start = code.advance(self._row(self.tile.rows, k), code.binary("mul", turn, given.row_pitch), self.kind.element)
        pitch_bytes = (given.row_pitch.known or 0) * self.tile.dtype.size
        level = 1 if pitch_bytes % self.tile.machine.tuning.same_sets_bytes else 2
        for r in range(0, self.tile.rows, rounds):
            code.prefetch(code.advance(start, code.binary("mul", given.row_pitch, r), self.kind.element), level)

    def _add(self, x: Value, y: Value) -> Value:
        return self.code.binary("fadd" if self.kind.is_float else "add", x, y)

    def _row(self, r: int, k: Value) -> Value:
        if self._row_starts:
            return self.code.advance(self._row_starts[r], word(self.code, self.given.row_step, k))
        return self._at(self.given.rows, self.given.row_pitch, r, self.given.row_step, k, self.tile.dtype)

    def _column(self, c: int, k: Value) -> Value:
        return self._at(self.given.panel, self.given.panel_pitch, c, self.given.panel_step, k, self.tile.panel_dtype)

    def _at(self, start: Value, pitch: Value, line: int, step: Value, k: Value, dtype: DType) -> Value:
        code = self.code
        offset = code.binary("add", code.binary("mul", pitch, line), code.binary("mul", k, step))
        return code.advance(start, offset, memory_element(dtype))


class _AlongColumns(_TileWriter):
    def _step(self, k: Value, sums: list[Value], mask: Value | None = None) -> list[Value]:
        code, tile, lanes, new = self.code, self.tile, self.kind.lanes, list(sums)

        @cache
        def row(r: int) -> Value:
            return code.splat(code.load(Type(memory_element(tile.dtype)), self._row(r, k)), lanes)

        @cache
        def column(v: int) -> Value:
            return code.load(Type(memory_element(tile.panel_dtype), lanes), self._column(v * lanes, k))

        # The shorter side stays in registers.
        is_flat = tile.rows <= tile.machine.tuning.thin
        places = [(r, v) for r in range(tile.rows) for v in range(tile.registers)]
        for v in () if is_flat else range(tile.registers):
            column(v)
        for r, v in sorted(places, key=itemgetter(is_flat)):
            new[r * tile.registers + v] = self.multiply_add(row(r), column(v), sums[r * tile.registers + v])
        return new

    def _finished(self, row: list[Value]) -> list[Value]:
        return row


class _AlongSum(_TileWriter):
    def _step(self, k: Value, sums: list[Value], mask: Value | None = None) -> list[Value]:
        code, tile, new = self.code, self.tile, list(sums)
        kind = Type(memory_element(tile.dtype), tile.terms_in_step)
        rows = [code.load(kind, self._row(r, k), mask) for r in range(tile.rows)]
        for c in range(tile.registers):
            column = code.load(kind.of(memory_element(tile.panel_dtype)), self._column(c, k), mask)
            for r, row in enumerate(rows):
                new[r * tile.registers + c] = self.multiply_add(row, column, sums[r * tile.registers + c])
        return new

    def _finished(self, row: list[Value]) -> list[Value]:
        """Registers are merged in pairs until lane `i` holds a part of result `i % 4`, and then folded in half."""
        code, lanes = self.code, self.kind.lanes
        row, apart = row + [zeros(self.kind)] * (SUMMED_TOGETHER - len(row)), 1
        while len(row) > 1:
            low = [i + (lanes - apart if i & apart else 0) for i in range(lanes)]
            high = [i + (lanes if i & apart else apart) for i in range(lanes)]
            pairs = zip(row[::2], row[1::2])
            row = [self._add(code.shuffle(x, low, y), code.shuffle(x, high, y)) for x, y in pairs]
            apart *= 2
        while (half := row[0].type.lanes // 2) >= SUMMED_TOGETHER:
            row = [self._add(*(code.shuffle(row[0], range(k, k + half)) for k in (0, half)))]
        return row

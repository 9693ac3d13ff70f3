"""A stable sort of each row, which gives a permutation whatever the comparator does.

Rows are cut into short runs, which a network sorts side by side in the vector lanes, and which are then merged. Only
keys and origins move meanwhile; the operands are read in their new order at the end.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hilo.hlo import ops
from hilo.hlo.dims import Dim, bound, ceil_div, hint, maximum, minimum, product, variable
from hilo.hlo.indexing import delinearize, element_offset
from hilo.hlo.shape import Shape
from hilo.targets.cpu.code.frame import Frame
from hilo.targets.cpu.code.llvm import I32, I64, Type, Value
from hilo.targets.cpu.elements.elementwise import memory_element
from hilo.targets.cpu.elements.vectors import Vector
from hilo.targets.cpu.sort.merging import Records
from hilo.targets.cpu.sort.network import Network
from hilo.targets.cpu.sort.order import Order

# The network's work for each element grows as the square of the logarithm; beyond this, merging is cheaper.
_LONGEST_RUN = 1024
_CYCLES_PER_LEVEL = 3

_Places = Callable[[int, Vector], Value]
"""The address of an element of one row, given a buffer's number and a position."""


def emit_sort(frame: Frame, op: ops.Sort, shapes: Sequence[Shape]) -> None:
    """`shapes` are the operands', then the results'."""
    if shapes[0].count != 0:
        _Sorter(frame, op, shapes).emit()


class _Sorter:
    """A task takes `_group` rows, and gives each of them `_spread` of the lanes."""

    def __init__(self, frame: Frame, op: ops.Sort, shapes: Sequence[Shape]) -> None:
        self._frame, self._code, self._shapes, self._dimension = frame, frame.code, shapes, op.dimension
        self._others = [d for d in shapes[0].effective_layout.major_to_minor if d != op.dimension]
        self._length, self._rows = shapes[0].dims[op.dimension], product(shapes[0].dims[d] for d in self._others)
        lanes = frame.machine.lanes(I32.bits // 8)
        rows_for_each = ceil_div(self._rows, frame.machine.cores if hint(self._length) > _LONGEST_RUN else 1)
        wanted_spread = maximum(maximum(ceil_div(self._length, _LONGEST_RUN), lanes // maximum(rows_for_each, 1)), 1)
        self._group = maximum(lanes // wanted_spread, 1)
        self._spread = lanes // self._group
        self._order = Order(frame, op.to_apply)
        self._network = Network(frame, self._order, lanes, minimum(self._length, _LONGEST_RUN))

    def emit(self) -> None:
        frame, length = self._frame, self._length
        frame.kernel.tasks = ceil_div(self._rows, self._group)
        frame.kernel.cycles = hint(self._rows * length) * _CYCLES_PER_LEVEL * math.log2(hint(length) + 2)
        tiles = ceil_div(length, _LONGEST_RUN * self._spread)
        run = ceil_div(length, tiles * self._spread)
        first_row = self._vector(frame.task) * self._size(self._group)
        rows = (self._size(self._rows) - first_row).at_most(self._size(self._group))

        if run == length:
            with self._sorted_items(first_row, rows, tiles, run) as (_, places, position, _, origin):
                self._deliver(places, position, origin)
            return
        most = bound(length, upper=True)
        records = Records(self._code, self._order, I32 if isinstance(most, int) and most < 1 << 31 else I64)
        # A merge may read, and ignore, one record past the end.
        row_bytes = (length + 1) * records.size
        arrays, spare = frame.reserve(self._group * row_bytes), frame.reserve(row_bytes)

        def array_of(row: Vector) -> Value:
            return self._code.advance(arrays, (row * self._size(row_bytes)).value)

        with self._sorted_items(first_row, rows, tiles, run) as (row, _, position, keys, origin):
            records.put(array_of(row), position, keys, origin)
        with self._code.when((self._size(length) > 0).value), self._each(rows) as row:
            merged = records.merge_all(array_of(row), spare, self._size(run), self._size(length))
            places = self._places(first_row + row)
            with self._each(self._size(length)) as position:
                self._deliver(places, position, records.origin(merged, position))

    @contextmanager
    def _sorted_items(
        self, first_row: Vector, rows: Vector, tiles: Dim, run: Dim
    ) -> Iterator[tuple[Vector, _Places, Vector, list[Value], Vector]]:
        """Sort every run, then loop over the items: each one's row, that row's places, its position, keys, origin."""
        network, order = self._network, self._order
        length, spread, longest = map(self._size, (self._length, self._spread, run))

        @contextmanager
        def each_run(tile: Vector) -> Iterator[tuple[Vector, Vector, Vector, Vector]]:
            with self._each(rows) as row, self._each(spread) as part:
                start = (tile * spread + part) * longest
                yield row, row * spread + part, start, (length - start).at_most(longest)

        with self._each(self._size(tiles)) as tile:
            network.clear()
            with each_run(tile) as (row, lane, start, count):
                network.set_length(lane, count)
                places = self._places(first_row + row)
                with self._each(count) as i:
                    network.put(lane, i, order.keys([self._read(places, k, start + i) for k in order.arrays_read]))
            network.sort(longest)
            with each_run(tile) as (row, lane, start, count):
                places = self._places(first_row + row)
                with self._each(count) as i:
                    keys, origin = network.take(lane, i)
                    yield row, places, start + i, keys, start + origin

    def _deliver(self, places: _Places, position: Vector, origin: Vector) -> None:
        operands = len(self._shapes) // 2
        for number in range(operands):
            self._code.store(self._read(places, number, origin), places(operands + number, position))

    def _read(self, places: _Places, number: int, position: Vector) -> Value:
        return self._code.load(Type(memory_element(self._shapes[number].dtype)), places(number, position))

    def _places(self, row: Vector) -> _Places:
        frame, dims = self._frame, self._shapes[0].dims
        index, number = [variable(f"i{d}", size) for d, size in enumerate(dims)], variable("row", self._rows)
        scope = frame.scope.inside(number, row.value)
        for d, coordinate in zip(self._others, delinearize(number, [dims[d] for d in self._others])):
            scope = scope.inside(index[d], scope.scalar(coordinate))

        def place(buffer: int, position: Vector) -> Value:
            shape = self._shapes[buffer]
            offset = scope.inside(index[self._dimension], position.value).scalar(element_offset(shape, tuple(index)))
            return self._code.advance(frame.pointers[buffer], offset, memory_element(shape.dtype))

        return place

    @contextmanager
    def _each(self, count: Vector) -> Iterator[Vector]:
        with self._code.loop(0, count.value) as loop:
            yield self._vector(loop.index)

    def _size(self, dim: Dim) -> Vector:
        return self._vector(self._frame.scope.scalar(dim))

    def _vector(self, value: Value) -> Vector:
        return Vector(self._code, self._frame.machine, value)

"""Shapes, and the layouts that place their elements in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

from hilo.hlo.dims import Dim, Symbol, ceil_div, product, symbols_of
from hilo.hlo.dtypes import DType

Dims: TypeAlias = tuple[Dim, ...]


@dataclass(frozen=True, slots=True)
class Layout:
    """The order of dimensions in memory, then tiles, each of which blocks the most minor dimensions so far."""

    minor_to_major: tuple[int, ...]
    tiles: tuple[tuple[int, ...], ...] = ()

    @staticmethod
    def row_major(rank: int) -> Layout:
        return Layout(tuple(reversed(range(rank))))

    @property
    def major_to_minor(self) -> tuple[int, ...]:
        return self.minor_to_major[::-1]

    def physical_dims(self, dims: Sequence[Dim]) -> Dims:
        """The dimensions of the row-major array that memory holds, padding included."""
        return self._arrange(dims, 1, lambda size, tile: (ceil_div(size, tile), tile))

    def physical_index(self, index: Sequence[Dim]) -> Dims:
        """Where an element lies in the array of `physical_dims`."""
        return self._arrange(index, 0, lambda position, tile: (position // tile, position % tile))

    def logical_index(self, physical: Sequence[Dim]) -> Dims:
        """The inverse of `physical_index`."""
        index = list(physical)
        for tile in reversed(self.tiles):
            n = len(tile)
            index[-2 * n :] = [outer * size + inner for outer, inner, size in zip(index[-2 * n :], index[-n:], tile)]
        by_dimension = dict(zip(self.minor_to_major, reversed(index)))
        return tuple(by_dimension[d] for d in range(len(self.minor_to_major)))

    def _arrange(self, values: Sequence[Dim], filler: int, cut: Callable[[Dim, int], tuple[Dim, Dim]]) -> Dims:
        arranged = [values[d] for d in self.major_to_minor]
        for tile in self.tiles:
            arranged[:0] = [filler] * (len(tile) - len(arranged))
            outer, inner = zip(*map(cut, arranged[-len(tile) :], tile))
            arranged[-len(tile) :] = [*outer, *inner]
        return tuple(arranged)

    def __str__(self) -> str:
        tiles = ":T" + "".join(f"({_commas(tile)})" for tile in self.tiles) if self.tiles else ""
        return f"{{{_commas(self.minor_to_major)}{tiles}}}"


@dataclass(frozen=True, slots=True)
class Shape:
    """The type of an array, a token or a tuple. `bounded` lists dimensions whose size is only an upper bound."""

    dtype: DType
    dims: Dims = ()
    layout: Layout | None = None
    elements: tuple[Shape, ...] = ()
    bounded: frozenset[int] = frozenset()

    @staticmethod
    def tuple_of(elements: Iterable[Shape]) -> Shape:
        return Shape(DType.TUPLE, elements=tuple(elements))

    @property
    def is_tuple(self) -> bool:
        return self.dtype is DType.TUPLE

    @property
    def is_array(self) -> bool:
        return self.dtype.bits > 0

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def count(self) -> Dim:
        return product(self.dims)

    @property
    def effective_layout(self) -> Layout:
        """The layout, or row-major while none is assigned."""
        return self.layout or Layout.row_major(self.rank)

    @property
    def minor_dimension(self) -> int | None:
        """The dimension along which neighbours in memory lie."""
        return next((d for d in self.effective_layout.minor_to_major if self.dims[d] != 1), None)

    @property
    def physical_dims(self) -> Dims:
        return self.effective_layout.physical_dims(self.dims)

    @property
    def byte_size(self) -> Dim:
        """Bytes in memory of an array, padding included."""
        return self.dtype.bytes_for(product(self.physical_dims))

    @property
    def addressable(self) -> Shape:
        """The shape of its memory, for code that gives each element an address: bytes, if its own are packed."""
        return Shape(DType.U8, (self.byte_size,)) if self.dtype.is_packed else self

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(symbols_of(dim) for leaf in self.leaves() for dim in leaf.dims))

    def leaves(self) -> Iterator[Shape]:
        """The arrays and tokens inside, depth first."""
        if not self.is_tuple:
            yield self
        for element in self.elements:
            yield from element.leaves()

    def map_leaves(self, change: Callable[[Shape], Shape]) -> Shape:
        return Shape.tuple_of(e.map_leaves(change) for e in self.elements) if self.is_tuple else change(self)

    def with_dtype(self, dtype: DType) -> Shape:
        return Shape(dtype, self.dims, self.layout, bounded=self.bounded)

    def with_layout(self, layout: Layout | None) -> Shape:
        return Shape(self.dtype, self.dims, layout, bounded=self.bounded)

    def without_layout(self) -> Shape:
        if self.is_tuple:
            return self.map_leaves(Shape.without_layout)
        return self if self.layout is None else replace(self, layout=None)

    def matches(self, other: Shape) -> bool:
        """Whether types and sizes agree, whatever the layouts."""
        if self.is_tuple and other.is_tuple:
            return len(self.elements) == len(other.elements) and all(map(Shape.matches, self.elements, other.elements))
        return self.dtype is other.dtype and self.dims == other.dims

    def __str__(self) -> str:
        if self.is_tuple:
            return f"({', '.join(map(str, self.elements))})"
        dims = _commas(f"<={size}" if d in self.bounded else size for d, size in enumerate(self.dims))
        layout = str(self.layout) if self.layout and (self.dims or self.layout.tiles) else ""
        if layout and self.dtype.is_packed:
            layout = f"{layout[:-1]}{':' * (':' not in layout)}E({self.dtype.bits})}}"
        return f"{self.dtype}[{dims}]{layout}"

    __repr__ = __str__


TOKEN = Shape(DType.TOKEN)


def row_major_strides(dims: Sequence[Dim]) -> Dims:
    strides: list[Dim] = [1] * len(dims)
    for d in reversed(range(1, len(dims))):
        strides[d - 1] = strides[d] * dims[d]
    return tuple(strides)


def _commas(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def leaf_starts(shapes: Sequence[Shape]) -> list[int]:
    """The number of the first leaf of each shape, and then how many there are in all."""
    return [0, *accumulate(sum(1 for _ in shape.leaves()) for shape in shapes)]

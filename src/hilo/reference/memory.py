"""Moves arrays between their logical form and the form that a layout gives them in memory."""

import ctypes

import numpy as np

from hilo.hlo.op import inverse
from hilo.hlo.packing import pack, unpack
from hilo.hlo.shape import Layout, Shape
from hilo.reference.values import Array, sizes_of

_DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def address_of(array: Array) -> int:
    """`array.ctypes.data`, five times as fast: NumPy's C ABI puts the pointer right after the object's header."""
    return _pointer_at(id(array) + _DATA_OFFSET).value


def array_at(address: int, shape: Shape) -> Array:
    """The memory at `address`, as an array of the shape's physical dimensions, or of bytes if it is packed."""
    shape = shape.addressable
    size, *dims = sizes_of((shape.byte_size, *shape.physical_dims))
    return np.ndarray(
        dims, shape.dtype.numpy, memoryview((ctypes.c_char * size).from_address(address)) if size else None
    )


def _is_row_major(shape: Shape) -> bool:
    return shape.layout is None or shape.layout == Layout.row_major(shape.rank)


def arranged(array: Array, shape: Shape) -> Array:
    """A logical array as one of physical dimensions: a view, unless tiles need padding, which is zero."""
    if _is_row_major(shape):
        return array
    layout = shape.effective_layout
    array = array.transpose(layout.major_to_minor)
    for tile in layout.tiles:
        array = _tiled(array[(None,) * (len(tile) - array.ndim)], tile)
    return array


def to_memory(array: Array, shape: Shape) -> Array:
    """The same, contiguous, aligned and packed. Copies only if it must."""
    if shape.dtype.is_packed:
        return pack(arranged(array, shape))
    return np.require(arranged(array, shape), requirements=["C", "A"])


def _tiled(array: Array, tile: tuple[int, ...]) -> Array:
    """The last dimensions as a grid of tiles, padded to whole ones."""
    kept = array.ndim - len(tile)
    padding = [(0, 0)] * kept + [(0, -size % step) for size, step in zip(array.shape[kept:], tile)]
    padded = np.pad(array, padding) if any(after for _, after in padding) else array
    cuts = [n for size, step in zip(padded.shape[kept:], tile) for n in (size // step, step)]
    grid = padded.reshape(*array.shape[:kept], *cuts)
    return grid.transpose(*range(kept), *range(kept, grid.ndim, 2), *range(kept + 1, grid.ndim, 2))


def from_memory(memory: Array, shape: Shape) -> Array:
    """The inverse of `to_memory`: a view, unless it is tiled or packed."""
    if shape.dtype.is_packed:
        memory = unpack(memory, shape.dtype, sizes_of(shape.physical_dims))
    if _is_row_major(shape):
        return memory
    layout = shape.effective_layout
    for count in reversed(range(len(layout.tiles))):
        before = Layout(layout.minor_to_major, layout.tiles[:count]).physical_dims(shape.dims)
        memory = _untiled(memory, len(layout.tiles[count]), sizes_of(before))
    return memory.transpose(inverse(layout.major_to_minor))


def _untiled(memory: Array, rank: int, dims: tuple[int, ...]) -> Array:
    """The array of `dims`, from a grid of tiles of that rank."""
    kept = memory.ndim - 2 * rank
    grid = memory.transpose([*range(kept), *(d + part for d in range(kept, kept + rank) for part in (0, rank))])
    padded = grid.reshape(*memory.shape[:kept], *np.multiply(memory.shape[kept:-rank], memory.shape[-rank:]))
    return padded[tuple(map(slice, (1,) * (padded.ndim - len(dims)) + dims))].reshape(dims)

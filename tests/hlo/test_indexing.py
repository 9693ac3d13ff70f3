"""Index arithmetic and layouts against NumPy."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hilo.hlo.dims import substitute, symbol, variable
from hilo.hlo.dtypes import DType
from hilo.hlo.indexing import delinearize, element_offset, linearize, reshape_index
from hilo.hlo.shape import Layout, Shape

seeded = settings(max_examples=100, derandomize=True, deadline=None)
N = symbol("n")


def loop_index(dims):
    return tuple(variable(f"i{d}", size) for d, size in enumerate(dims))


@st.composite
def grouped(draw, factors):
    """Dimensions whose product is that of `factors`."""
    factors = draw(st.permutations(factors))
    cuts = sorted(draw(st.lists(st.integers(0, len(factors)), max_size=3)))
    return tuple(math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, len(factors)]))


@seeded
@given(st.data(), st.lists(st.sampled_from([2, 2, 3, N]), max_size=4))
def test_a_reshape_keeps_the_row_major_position(data, factors):
    old, new = data.draw(grouped(factors)), data.draw(grouped(factors))
    index = loop_index(old)
    moved, sizes = reshape_index(index, old, new), [[substitute(size, {N: 3}) for size in dims] for dims in (old, new)]
    for position, point in enumerate(np.ndindex(*sizes[0])):
        values = {N: 3, **dict(zip(index, point))}
        assert tuple(substitute(i, values) for i in moved) == np.unravel_index(position, sizes[1])


def test_linearizing_undoes_delinearizing():
    position = variable("p", 24 * N)
    assert linearize(delinearize(position, (N, 4, 6)), (N, 4, 6)) is position


@st.composite
def laid_out_shapes(draw):
    dims = draw(st.lists(st.integers(1, 5), max_size=3))
    tiles = draw(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple), max_size=2))
    return Shape(DType.S32, tuple(dims), Layout(tuple(draw(st.permutations(range(len(dims))))), tuple(tiles)))


def arranged_by_numpy(array, layout):
    array = array.transpose(layout.major_to_minor)
    for tile in layout.tiles:
        array = array.reshape((1,) * (len(tile) - array.ndim) + array.shape)
        kept = array.ndim - len(tile)
        padding = [(0, 0)] * kept + [(0, -size % block) for size, block in zip(array.shape[kept:], tile)]
        array = np.pad(array, padding, constant_values=-1)
        array = array.reshape(
            *array.shape[:kept], *(n for size, t in zip(array.shape[kept:], tile) for n in (size // t, t))
        )
        array = array.transpose(*range(kept), *range(kept, array.ndim, 2), *range(kept + 1, array.ndim, 2))
    return array


@seeded
@given(laid_out_shapes())
def test_layouts_place_elements_as_padding_and_transposing_do(shape):
    array = np.arange(shape.count, dtype=np.int32).reshape(shape.dims)
    memory, index = arranged_by_numpy(array, shape.layout), loop_index(shape.dims)
    assert (shape.physical_dims, shape.byte_size) == (memory.shape, memory.nbytes)
    offset = element_offset(shape, index)
    for point in np.ndindex(shape.dims):
        assert memory.flat[substitute(offset, dict(zip(index, point)))] == array[point]
        assert shape.layout.logical_index(shape.layout.physical_index(point)) == point


def test_a_position_in_a_block_is_rejoined_though_a_size_divides_the_block():
    position = 48 * variable("block", 11) + variable("row", 48)
    assert linearize(delinearize(position, (9, 8, 8)), (9, 8, 8)) is position

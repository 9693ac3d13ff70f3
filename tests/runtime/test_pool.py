"""The pool of result memory."""

import os

import numpy as np
import pytest

from hilo.reference.memory import address_of
from hilo.runtime.running import pool

BYTE, MEGABYTE = np.dtype(np.uint8), 1 << 20


@pytest.mark.parametrize("dims", [(), (0,), (3, 5), (100_000,), (3, MEGABYTE)])
def test_arrays_start_on_a_cache_line(dims):
    array = pool.empty(dims, np.dtype(np.float32))
    array[...] = 1
    assert array.shape == dims and address_of(array) == array.ctypes.data
    assert address_of(array) % 64 == 0 or not array.size


def test_memory_comes_back_when_its_last_view_dies():
    own = pool.Pool(8 * MEGABYTE)
    view = own.empty([MEGABYTE], BYTE)[10:].reshape(2, -1)
    start = address_of(view) - 10
    assert own.idle_bytes == 0
    del view
    assert own.idle_bytes == MEGABYTE
    assert address_of(own.empty([MEGABYTE - 100], BYTE)) == start


def test_it_keeps_no_more_than_its_capacity():
    own = pool.Pool(3 * MEGABYTE)
    arrays = [own.empty([size * MEGABYTE], BYTE) for size in (1, 1, 1, 2, 4)]
    arrays.clear()
    assert own.idle_bytes == 3 * MEGABYTE


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_memory_of_its_own():
    array = pool.empty([MEGABYTE], BYTE)
    array[:] = 1
    if (child := os.fork()) == 0:
        array[:] = pool.empty([MEGABYTE], BYTE)[:] = 2
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and (array == 1).all()

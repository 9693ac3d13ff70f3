from hilo.hlo.dims import variable
from hilo.hlo.dtypes import DType
from hilo.kernel import terms
from hilo.kernel.nest import Nest


def test_merged_loops_stay_inside_the_loop_that_decides_their_length():
    half, block = variable("half", 2), variable("block", 3)
    row = variable("row", block + 1)
    store = terms.store(0, 100 * block + 2 * row + half, terms.constant(0, DType.F32))
    assert [v.extent for v in Nest((store,), (half, block, row)).coalesced().loops] == [3, 2 * block + 2]

"""More steps of a random module: complex numbers, and the ops that only `passes/expand` knows."""

from hilo.hlo import ops
from hilo.hlo.dtypes import DType, Kind
from hilo.hlo.shape import Shape
from tests.support.random_ops import need, static, window_dimension


def to_complex(g, x):
    dtype = g.pick([DType.C64, DType.C64, DType.C128])
    if g.choose(2):
        return g.b.add(g.b.convert(x, dtype), g.array(x.shape.dims, dtype))
    return g.b.make_complex(g.b.convert(x, dtype.component), g.array(x.shape.dims, dtype.component))


def part(g, x):
    return g.b.emit(g.pick([ops.Real(), ops.Imag()]), x)


def rounded(g, x):
    """Halves are exact, and are where the ways of rounding differ."""
    need(x.shape.dtype.is_float)
    op = g.pick([ops.RoundNearestEven(), ops.RoundNearestAfz(), ops.Ceil(), ops.Floor()])
    return g.b.emit(op, g.b.multiply(x, 0.5))


def narrowed(g, x):
    return g.b.emit(ops.ReducePrecision(g.pick([8, 5, 3]), g.pick([7, 10, 1, 0])), x)


def upper_half(g, x):
    return g.b.emit(ops.Mulhi(), x, g.like(x))


def clamp(g, x):
    need(x.shape.dtype.kind in Kind.REAL)
    low, high = (g.array(g.pick([(), x.shape.dims]), x.shape.dtype) for _ in range(2))
    return g.b.emit(ops.Clamp(), low, x, high)


def map_(g, x):
    need(x.shape.dtype.kind in Kind.REAL)
    scalars = [Shape(x.shape.dtype)] * 2
    body = g.b.computation("mapped", scalars, lambda b, p, q: b.select(b.lt(p, q), b.add(p, q), p))
    return g.b.emit(ops.Map(body), x, g.like(x))


def top_k(g, x):
    need(x.shape.rank and static(x.shape.dims[-1:]))
    keys = g.b.convert(g.b.convert(x, DType.S16), g.pick([DType.F32, DType.S16]))  # The total order sees signs of zero.
    return g.b.emit(ops.TopK(g.choose(min(x.shape.dims[-1], 9) + 1), not g.rarely(3)), keys)


def running_total(g, x):
    need(x.shape.rank and x.shape.dtype.kind in Kind.REAL)
    d, x = g.choose(x.shape.rank), g.b.convert(g.tame(x), x.shape.dtype.accumulator)
    size = x.shape.dims[d]
    need(static([size]) and 0 < size <= 130)
    along = ops.WindowDimension(size, 1, *g.shuffled([size - 1, 0]))
    window = tuple(along if other == d else ops.WindowDimension(1) for other in range(x.shape.rank))
    return g.b.emit(ops.ReduceWindow(g.b.combiner(ops.Add(), x.shape.dtype), window), x, g.b.constant(0, x.shape.dtype))


def select_and_scatter(g, x):
    need(static(x.shape.dims) and x.shape.count <= 6000)
    x, plain = g.b.convert(x, DType.S32), {"base_dilation": 1, "window_dilation": 1}
    window = tuple(
        window_dimension(g, g.pick([2, 3]))._replace(**plain) if g.choose(2) else ops.WindowDimension(1)
        for _ in x.shape.dims
    )
    source = g.tame(g.array(map(ops.WindowDimension.positions, window, x.shape.dims), DType.F32))
    select = g.b.computation("select", [Shape(DType.S32)] * 2, lambda b, kept, other: b.ge(kept, other))
    op = ops.SelectAndScatter(select, g.b.combiner(ops.Add(), DType.F32), window)
    return g.b.emit(op, x, source, g.b.constant(0, DType.F32))


def random_bits(g, x):
    need(static(x.shape.dims))
    state, dtype = g.array([2], DType.U64), g.pick([DType.U32, DType.U8, DType.U64])
    shape = Shape.tuple_of([Shape(DType.U64, (2,)), Shape(dtype, x.shape.dims)])
    return g.b.emit(ops.RngBitGenerator(g.pick(list(ops.Algorithm)), shape), state)


STEPS = [to_complex] * 8 + [part] * 2
STEPS += [rounded, narrowed, upper_half, clamp, map_, top_k, running_total, select_and_scatter, random_bits]

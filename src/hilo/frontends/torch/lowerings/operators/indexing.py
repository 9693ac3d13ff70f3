"""Reading and writing at positions that tensors give."""

from collections.abc import Callable

from hilo.frontends.torch.lowerings.array import Array, Operand, Scalar, Size, stack, where
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.operators.addressing import (
    Combine,
    Selection,
    add,
    checked,
    cropped,
    overwrite,
    put_along,
    take,
    take_along,
)
from hilo.frontends.torch.lowerings.operators.arithmetic import floor_divide, scaled
from hilo.frontends.torch.lowerings.operators.reductions import norm
from hilo.frontends.torch.lowerings.operators.scans import running_sum
from hilo.frontends.torch.lowerings.table import aten, decline_if, effectful, lowering
from hilo.hlo.dims import concrete
from hilo.hlo.dtypes import DType

_OUT_OF_RANGE = "index out of range in self"


def _within(c: Context, index: Array, x: Array, axis: int, error: type[Exception], wraps: bool = False) -> Array:
    size = x.dims[axis]
    return checked(c, index, size, error, f"index is out of bounds for dimension {axis} with size {size}", wraps)


def _is_mask(index: Array) -> bool:
    return index.dtype in (DType.PRED, DType.U8)


def _advanced(c: Context, x: Array, indices: list[Array | None]) -> Selection:
    """NumPy's rule: the indices' axes take the place of the indexed ones if those are adjacent, or else go first."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    decline_if(not given or any(map(_is_mask, given.values())))
    adjacent = max(given) - min(given) < len(given)
    safe = {axis: _within(c, index, x, axis, IndexError, wraps=True) for axis, index in given.items()}
    return Selection(x, safe, None if adjacent else 0)


@lowering(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(c: Context, x: Array, indices: list[Array | None]) -> Array:
    return _advanced(c, x, indices).read()


@lowering(aten.index_put, aten._index_put_impl, aten._unsafe_index_put)
def index_put(c: Context, x: Array, indices: list[Array | None], values: Array, accumulate: bool) -> Array:
    combine = add if accumulate else overwrite
    match [(axis, index) for axis, index in enumerate(indices) if index]:
        case [(axis, mask)] if _is_mask(mask):
            # How many elements the mask picks need not be known, so long as they all get the same values.
            trailing = x.rank - axis - mask.rank
            decline_if(values.count(range(values.rank - trailing)) != 1)
            values = x.like(values.squeeze(*range(values.rank - trailing)))
            return where(mask.to(DType.PRED).spread(x.dims, range(axis, axis + mask.rank)), combine(x, values), x)
    selection = _advanced(c, x, indices)
    return selection.write(values.squeeze(*range(values.rank - len(selection.dims))), combine)


@lowering(aten.embedding)
def embedding(c: Context, weight: Array, indices: Array) -> Array:
    return take(weight, 0, checked(c, indices, weight.dims[0], IndexError, _OUT_OF_RANGE))


@effectful(aten.one_hot)  # With no classes, the result is empty and every label is wrong.
def one_hot(c: Context, labels: Array, classes: Size) -> Array:
    if labels.dtype is not DType.S64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    c.raise_if(labels < 0, RuntimeError, "Class values must be non-negative.")
    c.raise_if(labels >= classes, RuntimeError, "Class values must be smaller than num_classes.")
    return labels.unsqueeze(-1).eq(c.arange(classes, DType.S64))


@lowering(aten.embedding_dense_backward)
def embedding_backward(c: Context, grad: Array, indices: Array, rows: Size, padding: Size, by_frequency: bool) -> Array:
    grad = grad.widened()
    if by_frequency:
        counts = Selection(grad.like(0).broadcast_to([rows]), {0: indices}).write(grad.like(1), add)
        grad = grad / take(counts, 0, indices).unsqueeze(-1)
    if padding != -1:
        indices = where(indices.eq(padding), -1, indices)
    return Selection(grad.like(c.filled(0)), {0: indices}).write(grad, add)


@lowering(aten.embedding_renorm)
def embedding_renorm(c: Context, weight: Array, indices: Array, max_norm: float, order: float) -> Array:
    selection = _slices(c, weight, 0, indices, wraps=True)
    rows = selection.read().widened()
    norms = norm(rows, order, [1]).unsqueeze(1)
    return selection.write(where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


def _slices(c: Context, x: Array, dim: int, index: Array, wraps: bool = False) -> Selection:
    x, axis = x.at_least_1d(), x.axis(dim)
    return Selection(x, {axis: checked(c, index.flatten(), x.dims[axis], IndexError, _OUT_OF_RANGE, wraps)})


def _slices_for(c: Context, x: Array, dim: int, index: Array, source: Array) -> Selection:
    """Meta kernels let through sources that only broadcast, which eager refuses."""
    selection = _slices(c, x, dim, index)
    dims = source.at_least_1d().dims
    decline_if(len(dims) != len(selection.dims) or source.dtype is not x.dtype)
    decline_if(any(a != b and concrete(a) != concrete(b) for a, b in zip(dims, selection.dims)))
    return selection


@lowering(aten.index_select)
def index_select(c: Context, x: Array, dim: int, index: Array) -> Array:
    return _slices(c, x, dim, index).read()


@lowering(aten.index_add)
def index_add(c: Context, x: Array, dim: int, index: Array, source: Array, alpha: Scalar) -> Array:
    return _slices_for(c, x, dim, index, source).write(scaled(source, alpha), add)


@lowering(aten.index_copy)
def index_copy(c: Context, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _slices_for(c, x, dim, index, source).write(source)


@lowering(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(c: Context, x: Array, dim: int, index: Array, value: Operand) -> Array:
    return _slices(c, x, dim, index, wraps=True).write(x.like(value))


@lowering(aten.take)
def take_flat(c: Context, x: Array, index: Array) -> Array:
    return _slices(c, x.flatten(), 0, index, wraps=True).read()


@lowering(aten.put)
def put_flat(c: Context, x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    return _slices(c, x.flatten(), 0, index, wraps=True).write(source.flatten(), add if accumulate else overwrite)


@lowering(aten.gather)
def gather(c: Context, x: Array, dim: int, index: Array) -> Array:
    x, index, axis = x.at_least_1d(), index.at_least_1d(), x.axis(dim)
    x = cropped(x, [*index.dims[:axis], x.dims[axis], *index.dims[axis + 1 :]])
    return take_along(x, axis, _within(c, index, x, axis, RuntimeError))


Write = Callable[[Array, Array, Combine], Array]
"""Combines values into an array, at positions already chosen."""


def _reduced(c: Context, x: Array, source: Array, write: Write, reduction: str | None, include_self: bool) -> Array:
    """Writes `source` by one of the reductions that scatters name."""
    if reduction is None:
        return write(x, source, overwrite)
    x = x.widened()
    combine, identity = {
        "prod": (Array.__mul__, 1),
        "multiply": (Array.__mul__, 1),
        "amax": (Array.maximum, x.dtype.lowest),
        "amin": (Array.minimum, x.dtype.highest),
    }.get(reduction, (add, 0))
    result = write(x if include_self else write(x, x.like(identity), overwrite), source, combine)
    if reduction != "mean":
        return result
    counts = write(c.array(int(include_self), DType.S32).broadcast_to(x.dims), c.array(1, DType.S32), add).maximum(1)
    return floor_divide(c, result, counts) if x.dtype.is_integer else result / counts


@lowering(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
def scatter(
    c: Context, x: Array, dim: int, index: Array, source: Operand, reduction: str | None = None, own: bool = True
) -> Array:
    if 0 in index.dims:
        return x
    x, index, axis, values = x.at_least_1d(), index.at_least_1d(), x.axis(dim), x.like(source)
    index = _within(c, index, x, axis, RuntimeError)
    values = cropped(values, index.dims) if values.rank else values
    return _reduced(c, x, values, lambda into, new, combine: put_along(into, axis, index, new, combine), reduction, own)


@lowering(aten.scatter_add)
def scatter_add(c: Context, x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter(c, x, dim, index, source, "sum")


@lowering(aten.index_reduce)
def index_reduce(c: Context, x: Array, dim: int, index: Array, source: Array, reduction: str, own: bool) -> Array:
    def write(into: Array, values: Array, combine: Combine) -> Array:
        return _slices(c, into, dim, index).write(values, combine)

    return _reduced(c, x.at_least_1d(), source, write, reduction, own)


def _ranks(mask: Array) -> Array:
    """For each true element of a flat mask, how many come before it."""
    return running_sum(mask.to(DType.S64), 0) - 1


@lowering(aten.masked_scatter)
def masked_scatter(c: Context, x: Array, mask: Array, source: Array) -> Array:
    decline_if(source.count() == 0)
    x, mask = (part.broadcast_to(c.result.dims).flatten() for part in (x, mask))
    ranks = _ranks(mask)
    c.raise_if(ranks >= source.count(), RuntimeError, "Number of elements of source < number of ones in mask")
    return where(mask, take(source.flatten(), 0, ranks), x)


@lowering(aten.masked_scatter_backward)
def masked_scatter_backward(c: Context, grad: Array, mask: Array) -> Array:
    mask = mask.broadcast_to(grad.dims).flatten()
    return Selection(c.filled(0).flatten(), {0: where(mask, _ranks(mask), -1)}).write(grad.flatten())


@lowering(aten.nonzero_static)
def nonzero_static(c: Context, x: Array, size: Size, fill_value: int) -> Array:
    mask = x.ne(0).flatten()
    positions = stack([x.positions(d, DType.S64).flatten() for d in range(x.rank)], 1)
    return Selection(c.filled(fill_value), {0: where(mask, _ranks(mask), -1)}).write(positions)

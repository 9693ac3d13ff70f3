"""Gathers and scatters in the two forms that PyTorch's indexing needs."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from hilo.frontends.torch.lowerings.array import Array, broadcast, scalar_function, stack, where
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.loops import with_window
from hilo.frontends.torch.lowerings.table import decline_if
from hilo.hlo import ops
from hilo.hlo.dims import Dim, hint
from hilo.hlo.op import other_dimensions

Combine: TypeAlias = Callable[[Array, Array], Array]

_COPIES_PER_UPDATE = 4
"""So many elements can be cut out and put back in the time that one update by a vector of positions takes."""


def overwrite(old: Array, new: Array) -> Array:
    return new


def add(old: Array, new: Array) -> Array:
    return old + new


def checked(c: Context, index: Array, size: Dim, error: type[Exception], message: str, wraps: bool = False) -> Array:
    """Raises for an index out of range, which meanwhile a gather clamps and a scatter skips."""
    decline_if(size == 0 and index.count() != 0)
    if wraps:
        index = where(index < 0, index + size, index)
    c.raise_if((index < 0) | (index >= size), error, message)
    return index


class Selection:
    """The slices of an array at `indices`, by axis. The indices broadcast together; their axes go at `position`.

    If `is_batched`, the first axis of the indices runs along that of the array.
    """

    def __init__(
        self, x: Array, indices: dict[int, Array], position: int | None = None, is_batched: bool = False
    ) -> None:
        self.x, self.axes, self.batch = x, tuple(indices), (0,) * is_batched
        first, *rest = broadcast(*indices.values())
        self.starts, self.vector_dim = stack([first, *map(first.like, rest)], -1) if rest else first, first.rank
        position = self.axes[0] if position is None else position
        kept = [x.dims[d] for d in other_dimensions(x.rank, self.batch + self.axes)]
        self.dims = (*kept[:position], *first.dims, *kept[position:])
        self.window = other_dimensions(len(self.dims), range(position, position + first.rank))

    def read(self) -> Array:
        sizes = tuple(1 if d in self.batch + self.axes else size for d, size in enumerate(self.x.dims))
        op = ops.Gather(self.window, self.axes, self.axes, self.vector_dim, sizes, self.batch, self.batch)
        return self.x.emit(op, self.starts)

    def write(self, values: Array, combine: Combine = overwrite) -> Array:
        if 0 in self.dims:
            return self.x
        body = scalar_function(self.x.builder, combine, [self.x.dtype] * 2)
        op = ops.Scatter(body, self.window, self.axes, self.axes, self.vector_dim, self.batch, self.batch)
        return self.x.emit(op, self.starts, self.x.like(values).broadcast_to(self.dims))


def take(x: Array, axis: int, index: Array) -> Array:
    return Selection(x, {x.axis(axis): index}).read()


def take_along(x: Array, axis: int, index: Array) -> Array:
    """One element for each of `index`, which says where along `axis`; along the other axes it is the same place."""
    axis = x.axis(axis)
    others = other_dimensions(x.rank, [axis])
    return x.emit(ops.Gather((), (axis,), (axis,), x.rank, (1,) * x.rank, others, others), index)


def put_along(x: Array, axis: int, index: Array, values: Array, combine: Combine = overwrite) -> Array:
    """The inverse of `take_along`. The index may be shorter than `x` along the other axes."""
    if 0 in index.dims:
        return x
    axis = x.axis(axis)
    others = other_dimensions(x.rank, [axis])
    if any(index.dims[d] != x.dims[d] for d in others):
        if hint(x.count()) <= _COPIES_PER_UPDATE * hint(index.count()):
            part = cropped(x, [x.dims[d] if d == axis else index.dims[d] for d in range(x.rank)])
            return with_window(x, {}, put_along(part, axis, index, values, combine))
        places = {d: index if d == axis else index.positions(d, index.dtype) for d in range(x.rank)}
        return Selection(x, places).write(values, combine)
    body = scalar_function(x.builder, combine, [x.dtype] * 2)
    op = ops.Scatter(body, (), (axis,), (axis,), x.rank, others, others)
    return x.emit(op, index, x.like(values).broadcast_to(index.dims))


def cropped(x: Array, dims: Sequence[Dim]) -> Array:
    return Array(x.builder, x.builder.slice(x.node, [0] * x.rank, dims))

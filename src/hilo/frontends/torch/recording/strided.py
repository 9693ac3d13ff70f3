"""Reading and writing a strided view of a storage, in HLO.

A view is cut out with reshapes, a slice, a transpose and a broadcast wherever that can be done; only windows that
overlap or interleave need a gather or a scatter.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hilo.errors import Location
from hilo.frontends.torch.lowerings.dtypes import HLO_DTYPES
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import Dim, ceil_div, exact_quotient, hint, provably_nonnegative
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Instruction
from hilo.hlo.op import inverse
from hilo.hlo.shape import Shape, row_major_strides

Axes = Sequence[tuple[Dim, Dim]]


class Content(NamedTuple):
    """What a storage holds at one time: an array, laid densely from the storage's start as `geometry` says."""

    value: Instruction
    geometry: Geometry


class _Box(NamedTuple):
    """A slice of memory seen as an array of `dims`."""

    dims: Sequence[Dim]
    starts: Sequence[Dim]
    limits: Sequence[Dim]
    steps: Sequence[int]


class StridedBuilder(Builder):
    """`assume(size)` says whether a size is not negative, and holds the program to that answer."""

    def __init__(self, assume: Callable[[Dim], bool], source: Location | None = None) -> None:
        super().__init__(source)
        self.assume = assume

    def zeros(self, geometry: Geometry) -> Content:
        whole = geometry.in_memory
        return Content(self.full(whole.sizes, 0, whole.shape.dtype), whole)

    def read(self, content: Content, view: Geometry) -> Instruction:
        if view == content.geometry:
            return content.value
        if 0 in view.sizes:
            return self.full(view.sizes, 0, view.shape.dtype)
        memory = self._memory(content, view)
        if box := self._box(memory.shape, view.axes, view.offset):
            elements = self._cut(memory, box)
        elif box := self._box(self._stretch_shape(view), view.axes, 0):
            elements = self._cut(self._stretch(memory, view), box)
        else:
            gather = ops.Gather((), (0,), (0,), len(view.axes), (1,))
            elements = self.emit(gather, self._flat(memory), self._positions(view))
        order = [d for d in view.order if d not in view.repeated]
        value = self.transpose(self.reshape(elements, [view.sizes[d] for d in order]), inverse(order))
        return self.broadcast(self._apply_flags(value, view), view.sizes, sorted(order))

    def write(self, content: Content | None, view: Geometry, value: Instruction) -> Content:
        """The storage's content once `view` holds `value`. None stands for a new storage."""
        covers = content is None or view.byte_end == content.geometry.byte_end
        if covers and view.offset == 0 and view.is_dense:
            return Content(value, view)
        content = content or self.zeros(view)
        if 0 in view.sizes:
            return content
        for d in view.repeated:
            value = self.slice_along(value, d, 0, 1)
        update = self.transpose(self._apply_flags(value, view), view.order)
        memory = self._memory(content, view)
        if box := self._box(memory.shape, view.axes, view.offset):
            memory = self._paste(memory, box, update)
        elif box := self._box(self._stretch_shape(view), view.axes, 0):
            stretch = self._flat(self._paste(self._stretch(memory, view), box, update))
            written = self.slice(stretch, [0], [view.end - view.offset])
            memory = self._paste(memory, _Box([memory.shape.count], [view.offset], [view.end], [1]), written)
        else:
            keep_last = self.computation("overwrite", [Shape(value.shape.dtype)] * 2, lambda b, old, new: new)
            positions = self._positions(view)
            scatter = ops.Scatter(keep_last, (), (0,), (0,), len(view.axes))
            memory = self.emit(scatter, self._flat(memory), positions, self.reshape(update, positions.shape.dims))
        return Content(memory, Geometry.contiguous(view.dtype, memory.shape.dims))

    def _memory(self, content: Content, view: Geometry) -> Instruction:
        """The storage as a row-major array of the view's type, grown if the tensor has been resized beyond it."""
        memory = self.transpose(self._apply_flags(content.value, content.geometry), content.geometry.order)
        if view.dtype != content.geometry.dtype:
            memory = self._reinterpret(self._flat(memory), HLO_DTYPES[view.dtype])
        if hint(view.end) > hint(memory.shape.count):
            memory = self._lengthen(self._flat(memory), view.end)
        return memory

    def _box(self, memory: Shape, axes: Axes, offset: Dim) -> _Box | None:
        # Keeping the array's own dimensions apart, where the view does not run across them, spares later copies.
        own = {stride for size, stride in zip(memory.dims, row_major_strides(memory.dims)) if size != 1}
        kept = [(1, s) for s in own if not any(hint(stride) <= hint(s) < hint(size * stride) for size, stride in axes)]
        refined = sorted([*axes, *kept], key=lambda axis: -hint(axis[1]))
        return self._fit(memory.count, refined, offset) or self._fit(memory.count, axes, offset)

    def _fit(self, count: Dim, axes: Axes, offset: Dim) -> _Box | None:
        """Give each axis a dimension of its own, within one element of the dimension before."""
        ranges = []
        for size, stride in axes if axes and axes[-1][1] == 1 else [*axes, (1, 1)]:
            if exact_quotient(count, stride) is not None:
                unit, step = stride, 1
            elif isinstance(stride, int):
                unit = math.gcd(count, stride) if isinstance(count, int) else 1
                step = stride // unit
            else:
                return None
            # Dividing by a symbolic size would leave the division in every index.
            is_within = offset != 0 and hint(offset) < hint(unit) and self.assume(unit - offset - 1)
            extent, (start, rest) = count // unit, (0, offset) if is_within else (offset // unit, offset % unit)
            limit = start + (size - 1) * step + 1
            if not self.assume(extent - limit):
                return None
            if extent != 1 or size != 1:
                ranges.append((extent, start, limit, step))
            count, offset = unit, rest
        return _Box(*zip(*ranges)) if ranges else _Box((), (), (), ())

    def _cut(self, memory: Instruction, box: _Box) -> Instruction:
        if tuple(box.limits) == tuple(box.dims) and not any(box.starts) and set(box.steps) <= {1}:
            return memory
        return self.slice(self.reshape(memory, box.dims), box.starts, box.limits, box.steps)

    def _paste(self, memory: Instruction, box: _Box, update: Instruction) -> Instruction:
        memory = self.reshape(memory, box.dims)
        ranges = list(zip(*box))
        update = self.reshape(update, [ceil_div(limit - start, step) for _, start, limit, step in ranges])
        if set(box.steps) <= {1}:
            return self.emit(ops.DynamicUpdateSlice(), memory, update, *(self.size(s, DType.S64) for s in box.starts))
        written = self._spread(self.full(update.shape.dims, True, DType.PRED), box)
        return self.select(written, self._spread(update, box), memory)

    def _spread(self, x: Instruction, box: _Box) -> Instruction:
        """The elements at their places in the box, with zeros between."""
        padding = []
        for d, (extent, start, limit, step) in enumerate(zip(*box)):
            before, size, after = x.shape.dims[:d], x.shape.dims[d], x.shape.dims[d + 1 :]
            if step == 1 or provably_nonnegative(size - 1):
                padding.append(ops.Padding(start, extent - limit, step - 1))
                continue
            # Interior padding would make its size a maximum, in case there are no elements.
            gaps = [ops.Padding(0, (step - 1) * (k == d + 1)) for k in range(x.shape.rank + 1)]
            x = self.pad(self.reshape(x, [*before, size, 1, *after]), 0, gaps)
            x = self.reshape(x, [*before, size * step, *after])
            padding.append(ops.Padding(start, extent - start - size * step))
        return self.pad(x, 0, padding)

    def _stretch_shape(self, view: Geometry) -> Shape:
        size, stride = view.axes[0]
        return Shape(view.shape.dtype, (size * stride,))

    def _stretch(self, memory: Instruction, view: Geometry) -> Instruction:
        """The memory from the view's first element on, as whole steps of its outermost axis."""
        length, count = self._stretch_shape(view).count, memory.shape.count
        limit = view.offset + length if self.assume(count - view.offset - length) else count
        return self._lengthen(self.slice(self._flat(memory), [view.offset], [limit]), length)

    def _positions(self, view: Geometry) -> Instruction:
        dims = [size for size, _ in view.axes]
        positions = self.broadcast(self.size(view.offset, DType.S64), dims, ())
        for d, (_, stride) in enumerate(view.axes):
            strides = self.broadcast(self.size(stride, DType.S64), dims, ())
            positions = self.add(positions, self.multiply(self.iota(dims, d, DType.S64), strides))
        return positions

    def _reinterpret(self, x: Instruction, dtype: DType) -> Instruction:
        """The bytes of a vector as a vector of `dtype`."""
        if x.shape.dtype.is_complex:
            x = self._flat(
                self.concatenate([self.reshape(p(x), (*x.shape.dims, 1)) for p in (self.real, self.imag)], 1)
            )
        elif x.shape.dtype is DType.PRED:
            x = self.convert(x, DType.U8)
        plain = DType.U8 if dtype is DType.PRED else dtype.component
        parts = plain.size // x.shape.dtype.size
        x = self._flat(self.bitcast_convert(self._groups(x, parts) if parts > 1 else x, plain))
        if not dtype.is_complex:
            return self.convert(x, dtype)
        pairs = self._groups(x, 2)
        return self.make_complex(*(self._flat(self.slice_along(pairs, 1, i, i + 1)) for i in range(2)))

    def _groups(self, x: Instruction, size: int) -> Instruction:
        count = ceil_div(x.shape.count, size)
        return self.reshape(self._lengthen(x, count * size), [count, size])

    def _lengthen(self, x: Instruction, length: Dim) -> Instruction:
        return self.pad(x, 0, [ops.Padding(0, length - x.shape.count)])

    def _flat(self, x: Instruction) -> Instruction:
        return self.reshape(x, [x.shape.count])

    def _apply_flags(self, x: Instruction, geometry: Geometry) -> Instruction:
        if geometry.conjugated and x.shape.dtype.is_complex:
            x = self.make_complex(self.real(x), self.negate(self.imag(x)))
        return self.negate(x) if geometry.negated else x

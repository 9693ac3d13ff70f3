"""Passes between complex arrays, as callers and custom calls hold them, and pairs of real arrays."""

from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.formula import Formula, stack
from hilo.hlo.module import Instruction
from hilo.hlo.shape import Layout, Shape
from hilo.passes.rewrite import laid_out_as


def pair_shape(shape: Shape) -> Shape:
    """`shape`, with a tuple of two real arrays in place of each complex one."""

    def pair(leaf: Shape) -> Shape:
        return Shape.tuple_of([Shape(leaf.dtype.component, leaf.dims)] * 2) if leaf.dtype.is_complex else leaf

    return shape.map_leaves(pair)


def interleaved_shape(shape: Shape) -> Shape:
    """The real array, with a last dimension of 2, that has the same memory as a complex one."""
    layout, tiles = shape.effective_layout, []
    added = [2]  # From the most minor dimension so far: its size if only the real array has it, or else 0.
    for tile in layout.tiles:
        sizes, wider = list(tile), list[int]()
        while sizes:
            added += [0] * (len(wider) == len(added))
            wider.append(added[len(wider)] or sizes.pop())
        tiles.append(tuple(reversed(wider)))
        blocked = added[: len(wider)]
        added = [*blocked, *(min(size, 1) for size in blocked), *added[len(wider) :]]
    return Shape(shape.dtype.component, (*shape.dims, 2), Layout((shape.rank, *layout.minor_to_major), tuple(tiles)))


def interleave(b: Builder, pair: Instruction) -> Instruction:
    return stack([Formula(b, part) for part in b.unpack(pair)], -1).node


def deinterleave(b: Builder, x: Instruction) -> Instruction:
    return b.pack(Formula(b, x)[..., part].node for part in range(2))


def split(b: Builder, x: Instruction) -> Instruction:
    """A value as its `pair_shape`."""
    if not has_complex(x.shape):
        return x
    if x.shape.is_tuple:
        return b.pack(split(b, element) for element in b.unpack(x))
    return deinterleave(b, b.emit(ops.Bitcast(interleaved_shape(x.shape)), x))


def join(b: Builder, pairs: Instruction, shape: Shape) -> Instruction:
    """The inverse of `split`. Complex arrays get the layouts that `shape` has."""
    if not has_complex(shape):
        return pairs
    if shape.is_tuple:
        return b.pack(join(b, part, element) for part, element in zip(b.unpack(pairs), shape.elements))
    return b.emit(ops.Bitcast(shape), laid_out_as(b, interleave(b, pairs), interleaved_shape(shape)))


def has_complex(shape: Shape) -> bool:
    return any(map(has_complex, shape.elements)) if shape.is_tuple else shape.dtype.is_complex

"""Ops that apply a scalar computation across elements."""

from collections.abc import Sequence

from hilo.hlo.dimension_maps import DimensionMap, aligned, linked
from hilo.hlo.dims import product
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Computation
from hilo.hlo.op import Op, one_or_tuple, other_dimensions
from hilo.hlo.ops.window import Window, sliding, window_positions
from hilo.hlo.shape import Dims, Shape


class Reduction(Op):
    """Operands: N arrays, then N initial values, which may be combined in any order and any number of times."""

    to_apply: Computation

    def input_dims(self, operands: Sequence[Shape]) -> Dims:
        count = len(operands) // 2
        self.require(count > 0 and len(operands) % 2 == 0, "needs N arrays and N initial values")
        scalars = [Shape(x.dtype) for x in operands[:count]]
        for x, initial, scalar in zip(operands, operands[count:], scalars):
            self.require_kind(x)
            self.require_match("each array", x, Shape(x.dtype, operands[0].dims))
            self.require_match("the initial value", initial, scalar)
        self.require_signature(self.to_apply, scalars * 2, one_or_tuple(scalars))
        return operands[0].dims

    def results(self, dims: Dims) -> Shape:
        return self.to_apply.root.shape.map_leaves(lambda scalar: Shape(scalar.dtype, dims))


class Reduce(Reduction, name="reduce"):
    dimensions: tuple[int, ...]

    def infer(self, *operands: Shape) -> Shape:
        dims = self.input_dims(operands)
        self.require_dimensions("dimensions", self.dimensions, len(dims))
        return self.results(tuple(dims[d] for d in other_dimensions(len(dims), self.dimensions)))

    def dimension_map(self, *operands: Shape) -> DimensionMap:
        rank, count = operands[0].rank, len(operands) // 2
        kept = other_dimensions(rank, self.dimensions)
        return [linked(rank, kept, range(len(kept)), folded=self.dimensions)] * count + [()] * count


class ReduceWindow(Reduction, name="reduce-window"):
    window: Window

    @property
    def is_short(self) -> bool:
        """Whether the window is folded in order in its own type, as XLA does. A longer sum may be kept wider."""
        return product(w.size for w in self.window) in range(33)

    def infer(self, *operands: Shape) -> Shape:
        return self.results(window_positions(self, self.window, self.input_dims(operands)))

    def dimension_map(self, *operands: Shape) -> DimensionMap:
        return [aligned(x.rank, sliding(self.window)) for x in operands]


class RowTransform(Op):
    """Each element of the result depends on others along the last dimension of the first operand."""

    def dimension_map(self, *operands: Shape) -> DimensionMap:
        return [aligned(x.rank, (x.rank - 1,)) if x.rank else () for x in operands]


class RunningFold(RowTransform, name="running-fold"):
    """hilo's own: along the last dimension, the initial value combined with all elements so far, in order."""

    to_apply: Computation

    def infer(self, x: Shape, initial: Shape) -> Shape:
        self.require(x.is_array and x.rank > 0, "does not accept {}", x)
        self.require_match("the initial value", initial, Shape(x.dtype))
        self.require_signature(self.to_apply, [Shape(x.dtype)] * 2, Shape(x.dtype))
        return Shape(x.dtype, x.dims)


class Sort(Op, name="sort"):
    """Sorts N arrays together. `to_apply` takes a pair from each array and says whether the first goes first."""

    to_apply: Computation
    dimension: int
    is_stable: bool = False

    def infer(self, first: Shape, *rest: Shape) -> Shape:
        arrays = (first, *rest)
        self.require_dimensions("its dimension", [self.dimension], first.rank)
        for x in arrays:
            self.require_kind(x)
            self.require_match("each array", x, Shape(x.dtype, first.dims))
        self.require_signature(self.to_apply, [Shape(x.dtype) for x in arrays for _ in range(2)], Shape(DType.PRED))
        return one_or_tuple([Shape(x.dtype, x.dims) for x in arrays])

    def dimension_map(self, *operands: Shape) -> DimensionMap:
        return [aligned(x.rank, (self.dimension,)) for x in operands]

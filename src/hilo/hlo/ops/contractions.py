"""Sums of products. Operands are converted to the result's type; narrow floats are summed in f32 and rounded once."""

from typing import NamedTuple

from hilo.hlo.dimension_maps import DimensionMap, linked
from hilo.hlo.dims import Dim, exact_quotient
from hilo.hlo.dtypes import DType, Kind
from hilo.hlo.op import Op, other_dimensions
from hilo.hlo.ops.precision import DotAlgorithm, Precision
from hilo.hlo.ops.window import Window, sliding, window_positions
from hilo.hlo.shape import Shape


class Packing(NamedTuple):
    """Each element of an operand is a word of several terms of these types, which follow one another along the sum.

    `seven_bits` promises that the left terms are from 0 to 127.
    """

    lhs: DType
    rhs: DType
    seven_bits: bool = False


class Contraction(Op):
    dtype: DType
    from_result = ("dtype",)

    @property
    def asks_for_precision(self) -> bool:
        """Whether the program has ruled out shortcuts that round more than a plain sum of products does."""
        return any(precision is not Precision.DEFAULT for precision in self.attributes["operand_precision"])

    def require_arrays(self, lhs: Shape, rhs: Shape) -> None:
        self.require_kind(lhs)
        self.require_kind(rhs)
        self.require(self.dtype.kind in Kind.ANY, "cannot give a {}", self.dtype)
        if (packed := self.attributes["packed"]) and packed.lhs is packed.rhs is DType.BF16:
            fits = lhs.dtype is rhs.dtype is DType.S32 and self.dtype is DType.F32
            self.require(fits, "can only have two bf16 packed in each s32, and give f32")
        elif packed:
            words = (DType.S32, DType.S16 if packed.lhs is DType.S16 else DType.S32)
            fits = packed.lhs in (DType.S8, DType.U8, DType.S16) and packed.rhs in (DType.S8, DType.U8)
            problem = "can only have four bytes packed in each s32, or two s16 in an s32 and two bytes in an s16"
            self.require(fits and (lhs.dtype, rhs.dtype) == words and self.dtype is DType.S32, problem)


class Dot(Contraction, name="dot"):
    """The result has the batch dimensions, then the left operand's free ones, then the right's."""

    lhs_contracting_dims: tuple[int, ...] = ()
    rhs_contracting_dims: tuple[int, ...] = ()
    lhs_batch_dims: tuple[int, ...] = ()
    rhs_batch_dims: tuple[int, ...] = ()
    operand_precision: tuple[Precision, ...] = ()
    algorithm: DotAlgorithm = DotAlgorithm.UNSET
    packed: Packing | None = None

    def lhs_free_dims(self, rank: int) -> tuple[int, ...]:
        return other_dimensions(rank, self.lhs_batch_dims + self.lhs_contracting_dims)

    def rhs_free_dims(self, rank: int) -> tuple[int, ...]:
        return other_dimensions(rank, self.rhs_batch_dims + self.rhs_contracting_dims)

    def infer(self, lhs: Shape, rhs: Shape) -> Shape:
        self.require_arrays(lhs, rhs)
        self.require_dimensions("the left dimensions", self.lhs_batch_dims + self.lhs_contracting_dims, lhs.rank)
        self.require_dimensions("the right dimensions", self.rhs_batch_dims + self.rhs_contracting_dims, rhs.rank)
        for verb, left, right in (
            ("contract", self.lhs_contracting_dims, self.rhs_contracting_dims),
            ("batch", self.lhs_batch_dims, self.rhs_batch_dims),
        ):
            self.require(len(left) == len(right), "must {} as many left dimensions as right ones", verb)
            for i, j in zip(left, right):
                problem = "cannot {} {} with {}: left dimension {} has size {}, right dimension {} has size {}"
                self.require(lhs.dims[i] == rhs.dims[j], problem, verb, lhs, rhs, i, lhs.dims[i], j, rhs.dims[j])
        left_dims = [lhs.dims[d] for d in self.lhs_batch_dims + self.lhs_free_dims(lhs.rank)]
        return Shape(self.dtype, (*left_dims, *(rhs.dims[d] for d in self.rhs_free_dims(rhs.rank))))

    def dimension_map(self, *operands: Shape) -> DimensionMap:
        lhs, rhs = (x.rank for x in operands)
        left, right = self.lhs_batch_dims + self.lhs_free_dims(lhs), self.rhs_free_dims(rhs)
        right_places = *range(len(self.rhs_batch_dims)), *range(len(left), len(left) + len(right))
        return [
            linked(lhs, left, range(len(left)), folded=self.lhs_contracting_dims),
            linked(rhs, self.rhs_batch_dims + right, right_places, folded=self.rhs_contracting_dims),
        ]


class ConvolutionDimensions(NamedTuple):
    """Which dimension plays which part. In text, `bf01_oi01->bf01`."""

    input_batch: int
    input_feature: int
    input_spatial: tuple[int, ...]
    kernel_output_feature: int
    kernel_input_feature: int
    kernel_spatial: tuple[int, ...]
    output_batch: int
    output_feature: int
    output_spatial: tuple[int, ...]

    @staticmethod
    def channels_first(spatial_rank: int) -> "ConvolutionDimensions":
        spatial = tuple(range(2, 2 + spatial_rank))
        return ConvolutionDimensions(0, 1, spatial, 0, 1, spatial, 0, 1, spatial)

    @property
    def input(self) -> tuple[int, ...]:
        return self.input_batch, self.input_feature, *self.input_spatial

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.kernel_output_feature, self.kernel_input_feature, *self.kernel_spatial

    @property
    def output(self) -> tuple[int, ...]:
        return self.output_batch, self.output_feature, *self.output_spatial


class Convolution(Contraction, name="convolution"):
    dim_labels: ConvolutionDimensions
    window: Window = ()
    feature_group_count: int = 1
    batch_group_count: int = 1
    operand_precision: tuple[Precision, ...] = ()
    algorithm: DotAlgorithm = DotAlgorithm.UNSET
    packed: Packing | None = None

    def infer(self, lhs: Shape, rhs: Shape) -> Shape:
        self.require_arrays(lhs, rhs)
        labels = self.dim_labels
        for order, x in ((labels.input, lhs), (labels.kernel, rhs), (labels.output, lhs)):
            self.require_per_dimension("dim_labels", order, x)
            self.require_dimensions("dim_labels", order, lhs.rank)
        batch, features, *spatial = (lhs.dims[d] for d in labels.input)
        outputs, inputs, *taps = (rhs.dims[d] for d in labels.kernel)
        groups = self.feature_group_count, self.batch_group_count
        self.require(min(groups) == 1, "needs positive group counts, at most one of them above 1")
        problem = "has {} input features, but its kernel takes {} in each of {} groups"
        self.require(features == inputs * groups[0], problem, features, inputs, groups[0])
        self.require([w.size for w in self.window] == taps, "needs a window of the kernel's size, {}", taps)
        self._per_group(outputs, max(groups))
        sizes = self._per_group(batch, groups[1]), outputs, *window_positions(self, self.window, tuple(spatial))
        return Shape(self.dtype, tuple(size for _, size in sorted(zip(labels.output, sizes))))

    def dimension_map(self, *operands: Shape) -> DimensionMap:
        labels, rank = self.dim_labels, operands[0].rank
        moved = [labels.input_spatial[d] for d in sliding(self.window)] + [labels.input_batch] * (
            self.batch_group_count > 1
        )
        along, places = (labels.input_batch, *labels.input_spatial), (labels.output_batch, *labels.output_spatial)
        return [
            linked(rank, along, places, tuple(moved), (labels.input_feature,) * (self.feature_group_count == 1)),
            linked(rank, labels.kernel[:1], (labels.output_feature,), folded=labels.kernel[1:]),
        ]

    def _per_group(self, size: Dim, groups: int) -> Dim:
        self.require(exact_quotient(size, groups) is not None, "cannot divide {} into {} groups", size, groups)
        return size // groups

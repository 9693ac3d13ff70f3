"""A call to code outside the program."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hilo.hlo.module import Computation
from hilo.hlo.op import Op
from hilo.hlo.ops.contractions import ConvolutionDimensions
from hilo.hlo.ops.window import Window
from hilo.hlo.shape import Shape, leaf_starts


class OutputAlias(NamedTuple):
    """The result at tuple path `output` takes over the memory at `path` in operand number `operand`."""

    output: tuple[int, ...]
    operand: int
    path: tuple[int, ...] = ()


class CustomCall(Op, name="custom-call"):
    """Operands lie as `operand_layout_constraints` say and results as `shape` says; row-major where those do not."""

    custom_call_target: str
    shape: Shape
    backend_config: str = ""
    window: Window = ()
    dim_labels: ConvolutionDimensions | None = None
    feature_group_count: int = 1
    batch_group_count: int = 1
    operand_layout_constraints: tuple[Shape, ...] | None = None
    output_to_operand_aliasing: tuple[OutputAlias, ...] = ()
    called_computations: tuple[Computation, ...] = ()
    custom_call_has_side_effect: bool = False
    api_version: str = "API_VERSION_ORIGINAL"
    from_result = ("shape",)

    @property
    def has_effect(self) -> bool:
        return self.custom_call_has_side_effect

    def infer(self, *operands: Shape) -> Shape:
        if self.operand_layout_constraints is not None:
            constraints = Shape.tuple_of(self.operand_layout_constraints)
            self.require_match("operand_layout_constraints", constraints, Shape.tuple_of(operands))
        for alias in self.output_to_operand_aliasing:
            donor = self._part(Shape.tuple_of(operands), (alias.operand, *alias.path))
            self.require_match("an aliased result", self._part(self.shape, alias.output), donor)
        return self.shape

    def aliased_leaves(self, operands: Shape) -> Iterator[tuple[int, int]]:
        """Each leaf of the result that takes over memory, and the leaf of the operands that gives it."""
        for alias in self.output_to_operand_aliasing:
            yield from zip(_leaves_at(self.shape, alias.output), _leaves_at(operands, (alias.operand, *alias.path)))

    def _part(self, shape: Shape, path: tuple[int, ...]) -> Shape:
        for index in path:
            self.require(0 <= index < len(shape.elements), "aliases element {} of {}, which has none", index, shape)
            shape = shape.elements[index]
        return shape


def _leaves_at(shape: Shape, path: Sequence[int]) -> range:
    start = 0
    for index in path:
        start, shape = start + leaf_starts(shape.elements)[index], shape.elements[index]
    return range(start, start + leaf_starts([shape])[1])

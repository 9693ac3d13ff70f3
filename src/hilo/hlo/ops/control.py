"""Tuples, calls and control flow."""

from typing import NamedTuple

from hilo.hlo.dtypes import DType
from hilo.hlo.limits import check_tuple
from hilo.hlo.module import Computation
from hilo.hlo.op import Op
from hilo.hlo.shape import TOKEN, Shape


class Tuple(Op, name="tuple"):
    def infer(self, *elements: Shape) -> Shape:
        check_tuple(elements)
        return Shape.tuple_of(elements)


class GetTupleElement(Op, name="get-tuple-element"):
    index: int

    def infer(self, x: Shape) -> Shape:
        self.require(0 <= self.index < len(x.elements), "finds no element {} in {}", self.index, x)
        return x.elements[self.index]


class Composite(NamedTuple):
    """The named op that a call's computation spells out. `attributes` is a dictionary in MLIR's text."""

    name: str
    attributes: str = "{}"
    version: int = 0


class Call(Op, name="call"):
    to_apply: Computation
    composite: Composite | None = None

    def infer(self, *operands: Shape) -> Shape:
        self.require_signature(self.to_apply, operands, None)
        return self.to_apply.root.shape


class Fusion(Op, name="fusion"):
    """A call that runs as one kernel. `kind` is XLA's label: `kLoop`, `kInput`, `kOutput` or `kCustom`."""

    kind: str
    calls: Computation

    def infer(self, *operands: Shape) -> Shape:
        self.require_signature(self.calls, operands, None)
        return self.calls.root.shape


class While(Op, name="while"):
    condition: Computation
    body: Computation

    def infer(self, state: Shape) -> Shape:
        self.require_signature(self.condition, [state], Shape(DType.PRED))
        self.require_signature(self.body, [state], state)
        return state.without_layout()


class Conditional(Op, name="conditional"):
    """A `pred` picks the first of two branches when true. An `s32` out of range picks the last."""

    branch_computations: tuple[Computation, ...]

    def infer(self, selector: Shape, *operands: Shape) -> Shape:
        branches = self.branch_computations
        self.require(0 < len(branches) == len(operands), "needs one operand for each of its branches")
        by_truth = selector.dtype is DType.PRED and len(branches) == 2
        self.require_match("the selector", selector, Shape(DType.PRED if by_truth else DType.S32))
        for branch, operand in zip(branches, operands):
            self.require_signature(branch, [operand], branches[0].root.shape)
        return branches[0].root.shape.without_layout()


class AfterAll(Op, name="after-all"):
    def infer(self, *tokens: Shape) -> Shape:
        for token in tokens:
            self.require_match("each operand", token, TOKEN)
        return TOKEN


class OptimizationBarrier(Op, name="opt-barrier"):
    def infer(self, x: Shape) -> Shape:
        return x.without_layout()

"""Ops that exchange values with the Python process that runs the program. Tokens order them."""

from dataclasses import field
from typing import TypeAlias

from hilo.hlo.dtypes import DType
from hilo.hlo.op import Op
from hilo.hlo.shape import TOKEN, Shape

Groups: TypeAlias = tuple[tuple[int, ...], ...]

_CONTEXT = Shape(DType.U32)


class Effect(Op):
    @property
    def has_effect(self) -> bool:
        return True

    def require_token(self, token: Shape) -> None:
        self.require_match("its last operand", token, TOKEN)

    def require_pairs(self, pairs: Groups) -> None:
        self.require(all(len(pair) == 2 and min(pair) >= 0 for pair in pairs), "needs pairs of replicas")
        self.require(all(len(set(ends)) == len(pairs) for ends in zip(*pairs)), "names a source or a target twice")


class HostCall(Effect):
    """Served by the executable's host on every target."""


class Exchange(HostCall):
    """Passes a value to or from a queue.

    Once bounds are resolved, `bounded_shape` is that of the value on the queue, and the op's is a tuple of the padded
    value and its sizes.
    """

    bounded_shape: Shape | None = field(default=None, kw_only=True)


class Infeed(Exchange, name="infeed"):
    """`shape` is that of the value, then a token."""

    shape: Shape
    infeed_config: str = ""
    from_result = ("shape",)

    def infer(self, token: Shape) -> Shape:
        self.require_token(token)
        self.require(self.shape.elements[1:] == (TOKEN,), "must give a value and a token, not {}", self.shape)
        return self.shape


class Outfeed(Exchange, name="outfeed"):
    outfeed_shape: Shape | None = None
    outfeed_config: str = ""

    def infer(self, x: Shape, token: Shape) -> Shape:
        self.require_token(token)
        self.require_match("outfeed_shape", self.outfeed_shape or x, x)
        return TOKEN


class Transfer(Effect):
    """One end of a channel. A transfer in flight is a tuple: the value, a context and a token."""

    channel_id: int
    is_host_transfer: bool = False

    def value_in_flight(self, transfer: Shape) -> Shape:
        fits = Shape.tuple_of(transfer.elements[1:]).matches(Shape.tuple_of([_CONTEXT, TOKEN]))
        self.require(fits, "needs a tuple of a value, u32[] and a token, not {}", transfer)
        return transfer.elements[0]


class TransferStart(Transfer):
    """With `source_target_pairs` the channel leads to other processes, and without them to the host."""

    source_target_pairs: Groups = field(default=(), kw_only=True)

    def require_token(self, token: Shape) -> None:
        super().require_token(token)
        self.require_pairs(self.source_target_pairs)
        self.require(all(a != b for a, b in self.source_target_pairs), "cannot pair a process with itself")


class Send(TransferStart, Exchange, name="send"):
    def infer(self, x: Shape, token: Shape) -> Shape:
        self.require_token(token)
        return Shape.tuple_of([x.without_layout(), _CONTEXT, TOKEN])


class SendDone(Transfer, name="send-done"):
    def infer(self, transfer: Shape) -> Shape:
        self.value_in_flight(transfer)
        return TOKEN


class Recv(TransferStart, name="recv"):
    shape: Shape = field(kw_only=True)
    from_result = ("shape",)

    def infer(self, token: Shape) -> Shape:
        self.require_token(token)
        self.value_in_flight(self.shape)
        return self.shape


class RecvDone(Transfer, Exchange, name="recv-done"):
    def infer(self, transfer: Shape) -> Shape:
        return Shape.tuple_of([self.value_in_flight(transfer).without_layout(), TOKEN])


class Trace(HostCall, name="trace"):
    """Writes `tag` and its operand to standard error."""

    tag: str = ""

    def infer(self, x: Shape) -> Shape:
        return Shape.tuple_of([])


class AddDependency(Op, name="add-dependency"):
    def infer(self, x: Shape, token: Shape) -> Shape:
        self.require_match("its last operand", token, TOKEN)
        return x.without_layout()

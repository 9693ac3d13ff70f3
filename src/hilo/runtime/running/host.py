"""The way out of a running program: calls to Python."""

import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hilo.errors import ArgumentError, InternalError
from hilo.hlo import ops
from hilo.hlo.module import Instruction
from hilo.hlo.registry import Target, find_target
from hilo.hlo.shape import Shape
from hilo.reference.custom_calls import accept_value, call_target
from hilo.reference.memory import address_of, arranged, from_memory, to_memory
from hilo.reference.values import TOKEN_VALUE, Array, Value, flatten, unflatten
from hilo.runtime.running.arguments import flatten_arguments
from hilo.runtime.running.feeds import Feed
from hilo.runtime.running.padding import cut_to_sizes, pad_to_bounds
from hilo.runtime.running.replicas.current import current_process


class Host:
    """Serves one executable. Its custom-call targets are those that were registered when it was compiled."""

    def __init__(self) -> None:
        self.infeed, self.outfeed = Feed("infeed"), Feed("outfeed")
        self.channels: dict[int, Feed] = {}
        self._targets: dict[str, Target] = {}
        self._rng_counter, self._rng_lock = 0, threading.Lock()
        self._pairs_received: dict[int, ops.Groups] = {}
        self._begun: dict[int, Callable[[], Sequence[Array]]] = {}
        self._tickets = itertools.count()

    def link(self, nodes: Iterable[Instruction]) -> None:
        """Provide for everything that these instructions will ask for, or refuse it."""
        for node in nodes:
            match node.op:
                case ops.CustomCall(custom_call_target=name) if name not in self._targets:
                    self._targets[name] = find_target(name, node.source)
                case ops.Recv(channel_id=channel, source_target_pairs=pairs) if pairs:
                    self._pairs_received[channel] = pairs
                case ops.Transfer(channel_id=channel):
                    self.channels.setdefault(channel, Feed(f"channels[{channel}]"))

    def evaluate(self, node: Instruction, operands: Sequence[Value]) -> Value:
        """The value of a host call, for the interpreter."""
        match op := node.op:
            case ops.CustomCall():
                return call_target(self._targets[op.custom_call_target], node, operands)
            case ops.Infeed():
                return _receive(self.infeed, node)
            case ops.RecvDone(channel_id=channel) if channel in self._pairs_received:
                return current_process().receive(node, self._pairs_received[channel], operands[0][0])
            case ops.RecvDone():
                return _receive(self.channels[op.channel_id], node)
            case ops.Outfeed():
                self.outfeed.put(_to_send(op, operands[0]))
                return TOKEN_VALUE
            case ops.Send():
                if op.source_target_pairs:
                    current_process().send(node, op.source_target_pairs, operands[0])
                else:
                    self.channels[op.channel_id].put(_to_send(op, operands[0]))
                return operands[0], np.zeros((), np.uint32), TOKEN_VALUE
            case ops.Beginning():
                ticket = next(self._tickets)
                self._begun[ticket] = current_process().begin(node, operands)
                return np.array(ticket, np.int64)
            case ops.EndCollective():
                if not (wait := self._begun.pop(int(operands[0]), None)):
                    raise ArgumentError(f"{op.name} needs the ticket of a collective that has begun.", at=node.source)
                return unflatten(node.shape, iter(wait()))
            case ops.Collective() | ops.ReplicaId() | ops.PartitionId():
                return current_process().evaluate(node, operands)
            case ops.Trace():
                print(f"{op.tag or 'trace'}: {operands[0]}", file=sys.stderr)
                return ()
            case ops.RngGetAndUpdateState():
                with self._rng_lock:
                    counter, self._rng_counter = self._rng_counter, (self._rng_counter + op.delta) % 2**128
                return np.array(divmod(counter, 2**64)[::-1], np.uint64)
        raise InternalError(f"{op.name} is not a host call.", at=node.source)

    def __call__(self, node: Instruction, operands: Sequence[Array], results: Sequence[Array]) -> None:
        """The same for compiled code, on the memory of each leaf."""
        shapes = Shape.tuple_of(x.shape for x in node.operands)
        leaves = (from_memory(x, leaf) if leaf.is_array else TOKEN_VALUE for x, leaf in zip(operands, shapes.leaves()))
        if isinstance(op := node.op, ops.CustomCall):
            value = call_target(self._targets[op.custom_call_target], node, unflatten(shapes, leaves), copy=False)
        else:
            value = self.evaluate(node, unflatten(shapes, leaves))
        stores, taken_over = [], results if getattr(op, "output_to_operand_aliasing", ()) else ()
        for array, shape, memory in zip(flatten(value), node.shape.leaves(), results):
            if shape.is_array:
                physical = (to_memory if shape.dtype.is_packed else arranged)(array, shape)
                if physical.shape != memory.shape:
                    problem = f"{node.op.name} gave {list(array.shape)}, which is not {shape} at this call's sizes."
                    raise ArgumentError(problem, at=node.source)
                if not any(np.may_share_memory(physical, other) for other in taken_over):
                    stores.append((memory, physical))
                elif (address_of(physical), physical.strides) != (address_of(memory), memory.strides):
                    stores.append((memory, physical.copy()))  # It views an operand that a result takes over.
        for memory, physical in stores:
            memory[...] = physical


def _receive(feed: Feed, node: Instruction) -> Value:
    value, name, shape = feed.next_value(), f"the value on {feed.name}", node.op.attributes["bounded_shape"]
    if shape:
        padded, sizes = pad_to_bounds(flatten_arguments([value], [shape], name), shape, itertools.repeat(name))
        value = padded, *sizes
    return accept_value(value, node.shape.elements[0], name, node), TOKEN_VALUE


def _to_send(op: ops.Exchange, value: Any) -> Value:
    return _copied(cut_to_sizes(value[0], value[1:], op.bounded_shape) if op.bounded_shape else value)


def _copied(value: Value) -> Value:
    return tuple(map(_copied, value)) if isinstance(value, tuple) else np.array(value)

"""The fake tensors that stand for a graph's arguments, and what a trace does to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hilo.frontends.torch import private
from hilo.frontends.torch.dynamo.graph import Graph, picker
from hilo.frontends.torch.dynamo.sharing import SharedMemory
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.frontends.torch.recording.plans import is_supported
from hilo.frontends.torch.recording.recorder import Untraceable
from hilo.frontends.torch.recording.tape import storage_of
from hilo.frontends.torch.tracing.tracer import Tracer
from hilo.hlo.module import Instruction


class Argument(NamedTuple):
    """All that a trace takes from a tensor, unless it is frozen."""

    geometry: Geometry
    requires_grad: bool
    is_leaf: bool


def describe_tensors(graph: Graph, args: Sequence[Any]) -> dict[int, Argument]:
    if obstacle := graph.placement.obstacle:
        raise Untraceable(obstacle, "the cuda target does not support that", graph.source)
    for x in picker(graph.tensors)(args):
        if not ((x.is_cpu or x.device == graph.placement.device) and is_supported(x)) or private.has_python_dispatch(x):
            what = f"an input of type {type(x).__name__}, {x.dtype}, {x.layout}, on {x.device}"
            raise Untraceable(what, "it takes plain, dense CPU or CUDA tensors", graph.source)
        if not private.has_memory(x):
            raise Untraceable("an input that has no memory", "a program reads its inputs there", graph.source)
    return {i: Argument(Geometry.of(args[i]), args[i].requires_grad, args[i].is_leaf) for i in graph.tensors}


class InputMemory(NamedTuple):
    """The memory of one storage, which starts `before` bytes ahead of the argument at `positions[0]`."""

    positions: tuple[int, ...]
    before: int
    whole: Tensor
    placeholder: Instruction


class Changes(NamedTuple):
    """The positions of the arguments whose memory, version and place in autograd's graph have changed."""

    written: set[int]
    bumped: set[int]
    tracked: set[int]


class _State(NamedTuple):
    place: tuple[Any, Geometry]
    slot: int
    version: int
    grad_fn: Any


class _Computed(torch.autograd.Function):
    """Makes a tensor one that autograd has computed, which unlike a leaf may be written to."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None


class Inputs:
    """`fakes` has one for each argument. `edges` are where the gradients of those that are `watched` arrive."""

    def __init__(
        self,
        graph: Graph,
        args: Mapping[int, Argument],
        groups: Sequence[SharedMemory],
        tracer: Tracer,
        watched: Sequence[int],
    ) -> None:
        self._tracer, self._source = tracer, graph.source
        self.feeds: list[InputMemory] = []
        self.fakes = [graph.number(example, tracer.symbols.numbers) for example in graph.examples]
        for group in groups:
            self._add_group(group, args)
        for i in sorted(set(graph.tensors).difference(i for group in groups for i, _ in group.members)):
            geometry = graph.geometry(i, args[i].geometry, tracer)
            whole = self._feed([i], 0, geometry.in_memory)
            self.fakes[i] = whole if geometry == geometry.in_memory else tracer.alias(whole, geometry)
        # Dynamo's example also requires a gradient if the graph writes a value that has one into it.
        self.edges = {i: self._watch(self.fakes[i], args[i].is_leaf) for i in watched if args[i].requires_grad}
        self._before = {i: self._state(self.fakes[i]) for i in graph.tensors}

    def changes(self) -> Changes:
        states = [(i, old, self._state(self.fakes[i])) for i, old in self._before.items()]
        if any(old.place != new.place for _, old, new in states):
            raise Untraceable("a change to an input's sizes or strides", "the caller would not see it", self._source)
        return Changes(
            written={i for i, old, new in states if old.slot != new.slot},
            bumped={i for i, old, new in states if old.version != new.version},
            tracked={i for i, old, new in states if old.grad_fn is not new.grad_fn},
        )

    def _add_group(self, group: SharedMemory, args: Mapping[int, Argument]) -> None:
        positions, offsets = zip(*group.members)
        views = [args[i].geometry for i in positions]
        dtype = views[0].dtype
        if group.size % dtype.itemsize or any(view.dtype != dtype for view in views):
            dtype = torch.uint8
        whole = self._feed(positions, offsets[0], Geometry.contiguous(dtype, [group.size // dtype.itemsize]))
        for i, offset, view in zip(positions, offsets, views):
            self.fakes[i] = self._tracer.alias(whole, view._replace(offset=offset // view.dtype.itemsize))

    def _feed(self, positions: Sequence[int], before: int, geometry: Geometry) -> Tensor:
        whole = self._tracer.input(geometry, is_protected=True)
        self.feeds.append(InputMemory(tuple(positions), before, whole, self._tracer.value_of(whole)))
        return whole

    def _watch(self, fake: Tensor, is_leaf: bool) -> Any:
        with torch.enable_grad(), self._tracer.tracing():
            if is_leaf:
                fake.requires_grad_()
            else:
                _Computed.apply(fake, torch.empty((), requires_grad=True))
            return torch.autograd.graph.get_gradient_edge(fake)

    def _state(self, fake: Tensor) -> _State:
        storage = storage_of(fake)
        return _State((storage, self._tracer.geometry_of(fake)), storage.slot, private.version_of(fake), fake.grad_fn)

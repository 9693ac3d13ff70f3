"""One run of a graph on fake tensors: what it reads, writes and returns, as HLO."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from hilo.errors import ShapeError
from hilo.frontends.torch import private
from hilo.frontends.torch.dynamo.graph import Graph
from hilo.frontends.torch.dynamo.inputs import Argument, Inputs, describe_tensors
from hilo.frontends.torch.dynamo.modes import Modes
from hilo.frontends.torch.dynamo.outputs import Outputs
from hilo.frontends.torch.dynamo.sharing import SharedMemory
from hilo.frontends.torch.recording.recorder import Untraceable
from hilo.frontends.torch.recording.symbols import Symbols
from hilo.frontends.torch.tracing.lapack import LAPACK_CALLS
from hilo.frontends.torch.tracing.tracer import Tracer, constant
from hilo.hlo.dims import NeedsConcreteSize

T = TypeVar("T")


class Trace:
    """With `differentiable`, autograd watches, and so a backward pass can be traced afterwards."""

    def __init__(
        self,
        graph: Graph,
        args: Mapping[int, Argument],
        groups: Sequence[SharedMemory],
        frozen: Mapping[int, Tensor],
        symbols: Symbols,
        differentiable: bool,
    ) -> None:
        self.graph, self.symbols = graph, symbols
        self._again = partial(Trace, graph, args, groups, frozen, differentiable=differentiable)
        self._modes = Modes.current(graph.placement.device)
        native_calls = LAPACK_CALLS if graph.options.target == "cpu" else {}
        tracer = self.tracer = Tracer(symbols, False, graph.placement.device, native_calls)
        tracer.line = graph.source
        casts = torch.is_autocast_enabled("cpu") or graph.placement.casts
        grad_mode, has_autograd = torch.is_grad_enabled(), differentiable or graph.steers_dispatch
        with (
            private.without_modes(autocast=True),
            private.without_saved_tensor_hooks(),
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_mode),
        ):
            self.inputs = Inputs(graph, args, groups, tracer, graph.differentiable if has_autograd else [])
            with tracer.tracing(whole_composites=not (has_autograd or casts)), graph.placement.autocast():
                returned = graph.run(tracer, self.inputs.fakes)
            self.grad_mode = None if torch.is_grad_enabled() == grad_mode else not grad_mode
            """The mode that the graph switches to for good, if it does."""
            self.outputs = Outputs(tracer, self.inputs.fakes, private.tree_map_only(Tensor, tracer.capture, returned))
            self._note_writes(differentiable)
            self._freeze(frozen)
        excluded = {i for group in groups for i, _ in group.members} | {feed.positions[0] for feed in self.written}
        self.unchanged = [feed for feed in self.inputs.feeds if feed.positions[0] not in excluded]
        """The feeds that are the memory of one argument alone, and are not written."""
        self.checks, self.effects = list(tracer.replay.checks), list(tracer.replay.builder.effects)

    @staticmethod
    def take(
        graph: Graph,
        args: Sequence[Any],
        groups: Sequence[SharedMemory],
        frozen: Sequence[int],
        differentiable: bool,
        go_on: Callable[[Trace], T],
    ) -> tuple[Trace, T]:
        """Trace with as many sizes symbolic as the operators allow, those that `go_on` traces afterwards included."""
        numbers = graph.numbers(args)
        sizes = {i for i, number in enumerate(numbers) if type(number) is int}
        fixed = sizes if groups else set()
        described = describe_tensors(graph, args)
        with private.without_modes():
            weights = {i: args[i].detach() for i in frozen}
        while True:
            symbols = Symbols(numbers, fixed, merge_equal=True)
            try:
                trace = Trace(graph, described, groups, weights, symbols, differentiable)
                if not (wanted := symbols.settled()):
                    return trace, go_on(trace)
            except NeedsConcreteSize as need:
                wanted = symbols.positions_of(need.symbols) or sizes
            except (Untraceable, ShapeError, RuntimeError, TypeError):
                if not symbols.has_sizes:
                    raise
                wanted = symbols.settled() or sizes
            fixed = fixed | wanted

    def at(self, numbers: Sequence[Any]) -> Trace:
        """The same trace with the same symbols, which now stand for other numbers that it admits."""
        with self._modes.restored():
            return self._again(Symbols(numbers, like=self.symbols))

    def _note_writes(self, differentiable: bool) -> None:
        fakes, changes = self.inputs.fakes, self.inputs.changes()
        tracked = changes.tracked if differentiable else set()
        self.written = [feed for feed in self.inputs.feeds if feed.positions[0] in changes.written]
        if any(len(feed.positions) > 1 and tracked.intersection(feed.positions) for feed in self.written):
            raise Untraceable("a write to overlapping inputs", "it needs a gradient", self.graph.source)
        self.copied = {i: self.outputs.add_root(fakes[i]) - len(fakes) for i in sorted(tracked)}
        """The roots to copy into arguments, where autograd must see the write. The program makes the other writes."""
        in_place = (feed for feed in self.written if feed.positions[0] not in tracked)
        self.overwrites = {feed.placeholder: self.tracer.value_of(feed.whole) for feed in in_place}
        self.bumped = sorted(changes.bumped - tracked)

    def _freeze(self, weights: Mapping[int, Tensor]) -> None:
        frozen = set(weights).difference(feed.positions[0] for feed in self.written)
        self.constants, self.feeds = self.tracer.constants(), []
        for feed in self.inputs.feeds:
            # A GPU reads a matrix as it lies, so a constant would only be a second copy of it.
            graph, (position, *others) = self.graph, feed.positions
            is_read_in_place = (
                graph.placement.is_gpu and graph.examples[position].dim() == 2 and not graph.options.quantize
            )
            if position in frozen and not (others or feed.before or is_read_in_place):
                self.constants[feed.placeholder] = constant(weights[position], feed.placeholder, graph.names[position])
            else:
                self.feeds.append(feed)

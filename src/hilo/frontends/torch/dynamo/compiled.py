"""The callable that Dynamo gets back. It traces and compiles at the first call that needs it."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from hilo.errors import ArgumentError, HiloError, UnsupportedError
from hilo.frontends.torch import private
from hilo.frontends.torch.dynamo.calls import Call, Forward
from hilo.frontends.torch.dynamo.derivatives import Derivatives
from hilo.frontends.torch.dynamo.fallbacks import in_eager, partly_in_eager
from hilo.frontends.torch.dynamo.gradients import Training
from hilo.frontends.torch.dynamo.graph import Graph
from hilo.frontends.torch.dynamo.sharing import SharedMemory, by_storage, overlapping
from hilo.frontends.torch.dynamo.trace import Trace
from hilo.frontends.torch.recording.recorder import Untraceable
from hilo.passes.collector import collector_paused
from hilo.runtime.storing.cache import BoundedCache

_CALLS_KEPT = 4096
_VARIANTS_KEPT = 64


class CompiledGraph:
    """Holds a variant for each way in which calls differ that Dynamo does not guard on, and a `Call` for each size.

    The arguments at the positions `frozen` become constants, unless the graph writes them: the caller sees to it that
    they are the same in every call. `reason` is why there is a new one for a graph that has been compiled before.
    """

    def __init__(self, graph: Graph, frozen: Sequence[int] = (), reason: str | None = None) -> None:
        self._graph, self._frozen, self._first_reason = graph, frozen, reason or "torch.compile captured a new graph"
        self._held = tuple(graph.held.values())
        self.written: set[int] = set()
        """The positions of the arguments that it has been found to write."""
        self._variants: list[tuple[tuple[SharedMemory, ...], Forward | Training]] = []
        self._calls = BoundedCache[Hashable, Call](_CALLS_KEPT)
        self._lock = threading.RLock()

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.run(args + self._held)

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        if private.is_forward_mode_on():
            why = Untraceable("forward-mode AD", "it would lose the tangents", self._graph.source)
            return in_eager(self._graph, why)(args)
        return (self._calls.get(self._key(args)) or self.prepare(args))(args)

    def prepare(self, args: Sequence[Any]) -> Call:
        with self._lock:
            try:
                call = self._graph.split or self._bind(args)
            except Untraceable as untraceable:
                call = partly_in_eager(self._graph, untraceable)
            return self._calls.keep(self._key(args), call)

    def _key(self, args: Sequence[Any]) -> Hashable:
        numbers = self._graph.numbers(args)
        # As numbers, both zeros would be one key, and each NaN a new one.
        return repr(numbers) if self._graph.takes_floats else numbers, self._groups(args)

    def _groups(self, args: Sequence[Any]) -> tuple[SharedMemory, ...]:
        if self._graph.sees_storages:
            return by_storage(args, self._graph.tensors)
        return overlapping(args, self._graph.tensors, self.written) if self.written else ()

    def _bind(self, args: Sequence[Any]) -> Call:
        numbers, groups = self._graph.numbers(args), self._groups(args)
        fitting = (v for its_groups, v in self._variants if its_groups == groups and v.trace.symbols.admit(numbers))
        if not (variant := next(fitting, None)):
            variant = self._compile(args)
            self._variants = [(self._groups(args), variant), *self._variants[: _VARIANTS_KEPT - 1]]
        return variant.bind(numbers)

    @collector_paused()
    def _compile(self, args: Sequence[Any]) -> Forward | Training:
        may_record = self._graph.switches_inference_mode or not torch.is_inference_mode_enabled()
        differentiable, reason = self._graph.needs_gradients and may_record, self._reason(args)
        try:
            trace, derivatives = self._trace(args, differentiable)
            return Training(derivatives, reason) if derivatives else Forward(trace, reason)
        except (UnsupportedError, ArgumentError):
            raise
        except (RuntimeError, TypeError, ValueError, IndexError, ArithmeticError, HiloError) as error:
            # Whatever stops a trace, eager either has the answer or raises the right error.
            culprit, why = f"code whose trace raises {type(error).__name__}", str(error).rstrip(".")
            raise Untraceable(culprit, why, self._graph.source) from error

    def _trace(self, args: Sequence[Any], differentiable: bool) -> tuple[Trace, Derivatives | None]:
        def differentiate(trace: Trace) -> Derivatives | None:
            return Derivatives(trace) if differentiable else None

        while True:
            groups = self._groups(args)
            trace, derivatives = Trace.take(self._graph, args, groups, self._frozen, differentiable, differentiate)
            self.written.update(i for feed in trace.written for i in feed.positions)
            if self._groups(args) == groups:
                return trace, derivatives

    def _reason(self, args: Sequence[Any]) -> str:
        if not self._variants:
            return self._first_reason
        if self._groups(args) != self._variants[0][0]:
            return "a graph was called again, and its inputs share memory in a new way"
        return f"a graph was called again, and its code does not fit the numbers {list(self._graph.numbers(args))}"

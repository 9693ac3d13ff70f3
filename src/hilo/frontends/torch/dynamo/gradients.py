"""Compiled graphs as nodes of autograd."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hilo.errors import UnsupportedError
from hilo.frontends.torch import private
from hilo.frontends.torch.dynamo.calls import Call, Forward, Launch, draw_seed
from hilo.frontends.torch.dynamo.graph import Graph, picker
from hilo.frontends.torch.dynamo.residuals import choose_residuals
from hilo.frontends.torch.dynamo.trace import Trace
from hilo.frontends.torch.lowerings.dtypes import TORCH_DTYPES
from hilo.frontends.torch.memory import allocator
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.frontends.torch.recording.programs import Program, needed
from hilo.hlo.dims import evaluate
from hilo.hlo.module import Instruction

Pattern = tuple[int, ...]
"""The roots that receive a gradient."""


class _Pass(NamedTuple):
    """A traced backward pass: the memory of the roots' gradients, and that of the arguments', by position."""

    tangents: list[Instruction]
    gradients: dict[int, tuple[Instruction, Geometry]]
    effects: list[Instruction]


class Training:
    """A forward program that keeps residuals, and a backward one for each set of outputs that gets gradients."""

    def __init__(self, trace: Trace, reason: str) -> None:
        self.trace = trace
        self._passes: dict[Pattern, _Pass] = {}
        self._programs: dict[Pattern, Program] = {}
        self._lock = threading.Lock()
        roots, replay = trace.outputs.roots, trace.tracer.replay
        self.differentiable = tuple(i for i, root in enumerate(roots) if root.fake.requires_grad)
        forward = [*(root.value for root in roots), *trace.overwrites.values(), *replay.values()]
        backward = [value for value, _ in self._pass(self.differentiable).gradients.values()]
        written = {feed.placeholder for feed in trace.written}
        feeds = [feed for feed in trace.feeds if feed.placeholder not in written]
        given = [feed.placeholder for feed in feeds]
        residuals = choose_residuals(forward, backward, [*given, *trace.constants, *replay.scalars])
        self._feeds = [feeds[i] for i in needed(backward, [*given, *residuals]) if i < len(given)]
        self._saved = [*(feed.placeholder for feed in self._feeds), *residuals]
        layouts = (Geometry.contiguous(TORCH_DTYPES[x.shape.dtype], x.shape.dims) for x in residuals)
        self.forward = Forward(trace, reason, list(zip(residuals, layouts)))
        self.pick_saved = picker([feed.positions[0] for feed in self._feeds])

    def bind(self, numbers: Sequence[Any]) -> Call:
        step, finish = _Step(self, numbers), self.forward.finisher(numbers)
        pick = picker(self.trace.graph.differentiable)
        return lambda args: finish(args, _Train.apply(step, args, *pick(args)))

    def backward(self, pattern: Pattern, numbers: Sequence[Any]) -> Callable[..., list[Tensor | None]]:
        """The function from the saved tensors, the tangents and the seed to the arguments' gradients."""
        trace = self.trace
        with self._lock:
            tangents, gradients, effects = self._pass(pattern)
            if pattern not in self._programs:
                self._programs[pattern] = Program(
                    "backward",
                    tensors=[*self._saved, *tangents],
                    scalars=trace.tracer.replay.scalars,
                    results=[value for value, _ in gradients.values()],
                    constants=trace.constants | trace.tracer.constants(),
                    effects=effects,
                    symbols=trace.symbols.used,
                    target=trace.graph.placement.target,
                    reason="the first backward pass from these outputs",
                    source=trace.graph.source,
                )
        program = self._programs[pattern]
        befores = [self._feeds[i].before if i < len(self._feeds) else 0 for i in program.tensors]
        launch = Launch(program, trace, numbers, [geometry for _, geometry in gradients.values()], befores)
        pick = picker(program.tensors)

        def run(tensors: Sequence[Tensor], seed: int) -> list[Tensor | None]:
            by_position = dict(zip(gradients, launch(pick(tensors), seed)))
            return [by_position.get(i) for i in trace.graph.differentiable]

        return run

    def _pass(self, pattern: Pattern) -> _Pass:
        if pattern not in self._passes:
            self._passes[pattern] = self._trace_backward(pattern)
        return self._passes[pattern]

    def _trace_backward(self, pattern: Pattern) -> _Pass:
        trace, tracer = self.trace, self.trace.tracer
        roots, effects = [trace.outputs.roots[i] for i in pattern], tracer.replay.builder.effects
        first_effect, gradients = len(effects), {}
        with private.without_modes(), torch.inference_mode(False):
            tangents = [tracer.input(_plain(root.geometry)) for root in roots]
            placeholders = [tracer.value_of(x, tracer.geometry_of(x).in_memory) for x in tangents]
            with tracer.tracing():
                outputs, edges = [root.fake for root in roots], list(trace.inputs.edges.values())
                found = (
                    torch.autograd.grad(outputs, edges, tangents, retain_graph=True, allow_unused=True) if roots else ()
                )
            for position, gradient in zip(trace.inputs.edges, found):
                if gradient is not None:
                    # A gradient that is laid out as its parameter becomes the parameter's `.grad` without a copy.
                    like = tracer.geometry_of(trace.inputs.fakes[position])
                    like = _plain(like) if like.is_dense else Geometry.contiguous(like.dtype, like.sizes)
                    value = tracer.replay.builder.transpose(tracer.value_of(gradient), like.order)
                    gradients[position] = value, like
        return _Pass(placeholders, gradients, effects[first_effect:])


def _plain(geometry: Geometry) -> Geometry:
    return Geometry(geometry.dtype, geometry.sizes, geometry.strides)


class _Step:
    """A `Training` with the sizes of one call."""

    def __init__(self, training: Training, numbers: Sequence[Any]) -> None:
        sizes, roots = training.trace.symbols.sizes(numbers), training.trace.outputs.roots
        self.training, self.numbers, self.launch = training, numbers, training.forward.launch(numbers)
        self.layouts = [_plain(root.geometry).map(lambda dim: evaluate(dim, sizes)) for root in roots]
        self.inert = [i for i in range(len(roots)) if i not in training.differentiable]
        self.backwards: dict[Pattern, Callable[..., list[Tensor | None]]] = {}

    def lay_out(self, tangent: Tensor, root: int) -> Tensor:
        fits = Geometry.of(tangent)._replace(offset=0) == self.layouts[root] and tangent.data_ptr()
        return tangent if fits else allocator(self.layouts[root], tangent.device)().copy_(tangent)


def _refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        hint = "Use the device, hilo.device(), for gradients of gradients."
        raise UnsupportedError("A graph from torch.compile cannot be differentiated with create_graph=True.", hint=hint)


class _Train(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, args: Sequence[Any], *differentiable: Tensor) -> tuple[Tensor, ...]:
        ctx.step, ctx.seed = step, draw_seed() if step.launch.keys else 0
        results, count = step.launch(step.training.forward.pick(args), ctx.seed), len(step.layouts)
        ctx.save_for_backward(*step.training.pick_saved(args), *results[count:])
        ctx.mark_non_differentiable(*(results[i] for i in step.inert))
        ctx.set_materialize_grads(False)
        return tuple(results[:count])

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_double_backward()
        step: _Step = ctx.step
        given = {i: step.lay_out(x, i) for i in step.training.differentiable if (x := tangents[i]) is not None}
        pattern = tuple(given)
        if pattern not in step.backwards:
            step.backwards[pattern] = step.training.backward(pattern, step.numbers)
        return None, None, *step.backwards[pattern]([*ctx.saved_tensors, *given.values()], ctx.seed)


class Recompute(torch.autograd.Function):
    """Keeps nothing but the arguments, on a bet that no backward pass will come. If one does, it runs `train` first.

    This is for the model that is only called with gradients enabled because nobody turned them off.
    """

    @staticmethod
    def forward(ctx: Any, graph: Graph, infer: Call, train: Call, *args: Any) -> tuple[Tensor, ...]:
        outputs = infer(args)
        ctx.graph, ctx.train = graph, train
        ctx.others = {i: args[i] for i in graph.others}
        ctx.save_for_backward(*graph.pick_tensors(args))
        ctx.mark_non_differentiable(*(x for x, example in zip(outputs, graph.outputs) if not example.requires_grad))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_double_backward()
        graph: Graph = ctx.graph
        by_position = ctx.others | {i: x.detach() for i, x in zip(graph.tensors, ctx.saved_tensors)}
        args = [by_position[i] for i in range(len(by_position))]
        leaves = [args[i].requires_grad_() for i in graph.differentiable]
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            pairs = [
                (x, tangent) for x, tangent in zip(ctx.train(args), tangents) if tangent is not None and x.requires_grad
            ]
        found = (
            torch.autograd.grad([x for x, _ in pairs], leaves, [t for _, t in pairs], allow_unused=True)
            if pairs
            else ()
        )
        gradients = dict(zip(graph.differentiable, found))
        return None, None, None, *map(gradients.get, range(len(args)))

"""The backward passes of a traced graph, of any order, and their programs."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hilo.errors import UnsupportedError
from hilo.frontends.torch import private
from hilo.frontends.torch.dynamo.checkpoints import repeats
from hilo.frontends.torch.dynamo.residuals import choose_residuals
from hilo.frontends.torch.dynamo.trace import Trace
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.frontends.torch.recording.programs import TensorProgram, substitute
from hilo.frontends.torch.recording.tape import storage_of
from hilo.hlo import ops
from hilo.hlo.dims import NeedsConcreteSize
from hilo.hlo.module import Instruction, post_order

Pattern = tuple[tuple[int, ...], ...]
"""The roots that receive a gradient. Then, for each further derivative, which of the last one's results do."""

_TWINS_KEPT = 64


class Pass(NamedTuple):
    """A traced backward pass: the memory of the tangents that it takes, and that of its results.

    Those are the gradients of the differentiable arguments, and then of the tangents of lower derivatives.
    Where eager would give a tangent itself, or a view of one, so do the `views`, which number the tangents in order.
    """

    tangents: dict[Instruction, Geometry]
    gradients: dict[int, tuple[Instruction, Geometry]]
    effects: list[Instruction]
    views: dict[int, tuple[int, Geometry | None]]

    @property
    def roots(self) -> list[Instruction]:
        return [*(value for value, _ in self.gradients.values()), *self.effects]

    def reading(self, replacements: Mapping[Instruction, Instruction]) -> Pass:
        if not replacements:
            return self
        made = substitute(self.roots, replacements)
        gradients = {position: (made[value], like) for position, (value, like) in self.gradients.items()}
        return self._replace(gradients=gradients, effects=[made[x] for x in self.effects])


class _Unlike(Exception):
    """Two traces of a graph have given different instructions."""


class Derivatives:
    """The backward passes of a trace, each traced when it is first asked for. All read the values that are `saved`.

    A pass reads an argument where it lies only where eager's would, and so sees the same writes to it.
    One that is `like` another, of the same graph, has the same saved values.
    """

    def __init__(self, trace: Trace, like: Derivatives | None = None) -> None:
        self.trace = trace
        self._passes: dict[Pattern, Pass] = {}
        self._programs: dict[tuple[Pattern, bool], TensorProgram] = {}
        self._twins = defaultdict[Pattern, deque[Derivatives]](lambda: deque(maxlen=_TWINS_KEPT))
        self.options = replace(trace.graph.options, fuses_multiply_adds=False)
        roots, tracer = trace.outputs.roots, trace.tracer
        self.differentiable = tuple(i for i, root in enumerate(roots) if root.fake.requires_grad)
        forward = [*(root.value for root in roots), *trace.overwrites.values(), *tracer.replay.values()]
        self._forward: list[Instruction] = post_order(forward)
        reread = {feed.placeholder: tracer.replay.rebind(storage_of(feed.whole).slot) for feed in trace.unchanged}
        rebound = {feed.positions[0]: reread[feed.placeholder] for feed in trace.unchanged}
        self._repeats = repeats(forward, tracer.checkpoints, reread)
        self.arguments: list[int]
        """The positions of those that are saved. They come before the residuals."""
        self.residuals: list[Instruction]
        if like:
            if like._outline != self._outline:
                raise _Unlike
            counterparts = dict(zip(like._forward, self._forward))
            self.arguments, self.residuals = like.arguments, [counterparts[x] for x in like.residuals]
        else:
            backward, positions = self.traced((self.differentiable,)).roots, {x: i for i, x in rebound.items()}
            self.arguments = [positions[x] for x in post_order(backward, known=set(forward)) if x in positions]
            self.residuals = choose_residuals(forward, backward, {*tracer.constants(), *tracer.replay.scalars})
        self._saved = [*(rebound[i] for i in self.arguments), *self.residuals]
        tracer.planner.may_fix_sizes = False

    def serving(self, pattern: Pattern, numbers: Sequence[Any]) -> Derivatives:
        """These, or their twin, with that pass traced in a way that is right for these numbers.

        Torch's formulas for higher derivatives fix sizes, so they must not be traced with symbols that other calls use.
        """
        if len(pattern) == 1 or not self.trace.symbols.shape_env:
            self.traced(pattern)
        for found in (self, *self._twins[pattern]):
            if pattern in found._passes and found.trace.symbols.admit(numbers):
                return found
        for values in (numbers, self.trace.symbols.values):  # Hints steer a trace, so the first may not match.
            with suppress(_Unlike, NeedsConcreteSize):
                twin = Derivatives(self.trace.at(values), like=self)
                twin.traced(pattern)
                if values is numbers or twin.trace.symbols.admit(numbers):
                    self._twins[pattern].appendleft(twin)
                    return twin
        raise self._not_differentiable("these sizes would have been compiled differently")

    def traced(self, pattern: Pattern) -> Pass:
        if pattern not in self._passes:
            self._passes[pattern] = self._trace_backward(pattern)
        return self._passes[pattern]

    def program(self, pattern: Pattern, is_last: bool) -> TensorProgram:
        """It takes what is saved, then the tangents. If it `is_last` to read the residuals, it may work in them."""
        trace, traced = self.trace, self.traced(pattern)
        spends = is_last and (pattern, False) not in self._programs  # That would not be worth a second compile.
        if (pattern, spends) not in self._programs:
            self._require_saved(traced)
            self._programs[pattern, spends] = TensorProgram(
                "backward",
                tensors=[*self._saved, *traced.tangents],
                scalars=trace.tracer.replay.scalars,
                results=[value for value, _ in traced.gradients.values()],
                spent=self.residuals if spends else (),
                constants=trace.tracer.constants(),
                effects=traced.effects,
                symbols=trace.symbols.used,
                options=self.options,
                reason="the first backward pass from these outputs",
                source=trace.graph.source,
            )
        return self._programs[pattern, spends]

    @cached_property
    def _outline(self) -> list[tuple[str, str]]:
        """As text, since the symbols of two traces differ in their hints."""
        return [(x.op.name, str(x.shape)) for x in self._forward]

    def _require_saved(self, traced: Pass) -> None:
        """The forward program keeps what the first derivative reads. Higher ones rarely read more."""
        tracer = self.trace.tracer
        known = [*self._saved, *traced.tangents, *tracer.replay.scalars, *tracer.constants()]
        if any(isinstance(x.op, ops.Parameter) for x in post_order(traced.roots, known=known)):
            raise self._not_differentiable("its forward pass did not keep all that this needs")

    def _not_differentiable(self, why: str) -> UnsupportedError:
        problem = f"The gradient of this graph from torch.compile cannot be differentiated: {why}."
        return UnsupportedError(problem, at=self.trace.graph.source, hint="It can be on the device, hilo.device().")

    def _trace_backward(self, pattern: Pattern) -> Pass:
        trace, tracer = self.trace, self.trace.tracer
        if len(pattern) > 1 and trace.graph.has_custom_gradients:  # Dynamo's copy of one hides what it saves.
            raise self._not_differentiable("it has an autograd.Function")
        effects, positions = tracer.replay.builder.effects, trace.graph.differentiable
        first_effect, tangents = len(effects), dict[Instruction, Geometry]()
        sources: list[Any] = [trace.inputs.edges.get(i) for i in positions]
        layouts = [_gradient_layout(tracer.geometry_of(trace.inputs.fakes[i])) for i in positions]
        found = {i: (root.fake, plain(root.geometry)) for i, root in enumerate(trace.outputs.roots)}
        with private.without_modes(), private.without_saved_tensor_hooks(), torch.inference_mode(False):
            for order, chosen in enumerate(pattern, 1):
                given = {i: tracer.input(found[i][1]) for i in chosen}
                tangents |= {tracer.value_of(x, found[i][1].in_memory): found[i][1] for i, x in given.items()}
                goes_on = order < len(pattern)
                pairs = [(found[i][0], x.requires_grad_(goes_on)) for i, x in given.items()]
                with tracer.tracing():
                    gradients = _gradients([pair for pair in pairs if pair[0].requires_grad], sources, goes_on)
                sources += given.values()
                layouts += (_gradient_layout(found[i][1]) for i in given)
                found = {i: (x, layouts[i]) for i, x in gradients.items()}
            views = self._views(gradients, list(given.values())) if len(pattern) == 1 else {}
            found = {i: pair for i, pair in found.items() if i not in views}
            transpose = tracer.replay.builder.transpose
            results = {i: (transpose(tracer.value_of(x), like.order), like) for i, (x, like) in found.items()}
        return Pass(tangents, results, effects[first_effect:], views).reading(self._repeats)

    def _views(self, gradients: dict[int, Tensor], tangents: list[Tensor]) -> dict[int, tuple[int, Geometry | None]]:
        """The gradients that lie in a tangent's memory, which the pass has not written to."""
        tracer, views = self.trace.tracer, {}
        numbers = {storage_of(x): n for n, x in enumerate(tangents) if storage_of(x).slot in tracer.tape.inputs}
        for i, x in gradients.items():
            n, view = numbers.get(storage_of(x)), tracer.geometry_of(x)
            if n is not None and x.dtype == tangents[n].dtype and not (view.conjugated or view.negated):
                views[i] = n, None if x is tangents[n] else view
        return views


def _gradients(pairs: Sequence[tuple[Tensor, Tensor]], sources: Sequence[Any], create_graph: bool) -> dict[int, Tensor]:
    """From outputs with their tangents, by the positions of those sources that get one."""
    wanted = {i: x for i, x in enumerate(sources) if x is not None}
    if not pairs:
        return {}
    outputs, tangents = zip(*pairs)
    found = torch.autograd.grad(outputs, list(wanted.values()), tangents, True, create_graph, allow_unused=True)
    return {i: x for i, x in zip(wanted, found) if x is not None}


def _gradient_layout(like: Geometry) -> Geometry:
    """A gradient that is laid out as its parameter becomes the parameter's `.grad` without a copy."""
    return plain(like) if like.is_dense else Geometry.contiguous(like.dtype, like.sizes)


def plain(geometry: Geometry) -> Geometry:
    return Geometry(geometry.dtype, geometry.sizes, geometry.strides)

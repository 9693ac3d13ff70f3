"""Compiled graphs as nodes of autograd."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from hilo.errors import UnsupportedError
from hilo.frontends.torch import private
from hilo.frontends.torch.dynamo.calls import BoundProgram, Call, Forward
from hilo.frontends.torch.dynamo.checkpoints import repeats
from hilo.frontends.torch.dynamo.graph import picker
from hilo.frontends.torch.dynamo.residuals import choose_residuals
from hilo.frontends.torch.dynamo.trace import Trace
from hilo.frontends.torch.lowerings.dtypes import TORCH_DTYPES
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.frontends.torch.recording.memory import allocator
from hilo.frontends.torch.recording.programs import TensorProgram, substitute
from hilo.frontends.torch.recording.tape import storage_of
from hilo.hlo import ops
from hilo.hlo.dims import evaluate
from hilo.hlo.module import Instruction, post_order

Pattern = tuple[tuple[int, ...], ...]
"""The roots that receive a gradient. Then, for each further derivative, which of the last one's results do."""
Saved = Sequence[Tensor | None]
"""None stands for an argument that has been written to since."""
Backward = Callable[[Saved, Sequence[Tensor], int], list[Tensor | None]]


class _Pass(NamedTuple):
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

    def reading(self, replacements: Mapping[Instruction, Instruction]) -> _Pass:
        if not replacements:
            return self
        made = substitute(self.roots, replacements)
        gradients = {position: (made[value], like) for position, (value, like) in self.gradients.items()}
        return self._replace(gradients=gradients, effects=[made[x] for x in self.effects])


class Training:
    """A forward program that keeps residuals, and a backward one for each set of outputs that gets gradients.

    The backward pass reads an argument where it lies only where eager's would, and so sees the same writes to it.
    """

    def __init__(self, trace: Trace, reason: str) -> None:
        self.trace = trace
        self._passes: dict[Pattern, _Pass] = {}
        self._programs: dict[tuple[Pattern, bool], TensorProgram] = {}
        self._lock = threading.Lock()
        roots, tracer = trace.outputs.roots, trace.tracer
        self.differentiable = tuple(i for i, root in enumerate(roots) if root.fake.requires_grad)
        forward = [*(root.value for root in roots), *trace.overwrites.values(), *tracer.replay.values()]
        reread = {feed.placeholder: tracer.replay.rebind(storage_of(feed.whole).slot) for feed in trace.unchanged}
        rebound = {reread[feed.placeholder]: feed.positions[0] for feed in trace.unchanged}
        self._repeats = repeats(forward, tracer.checkpoints, reread)
        backward = self._pass((self.differentiable,)).roots
        residuals = choose_residuals(forward, backward, {*tracer.constants(), *tracer.replay.scalars})
        arguments = {x: rebound[x] for x in post_order(backward, known=set(forward)) if x in rebound}
        self._saved = [*arguments, *residuals]
        layouts = [Geometry.contiguous(TORCH_DTYPES[x.shape.dtype], x.shape.dims) for x in residuals]
        self.saved_layouts = [*(tracer.geometry_of(trace.inputs.fakes[i]) for i in arguments.values()), *layouts]
        self._options = replace(trace.graph.options, fuses_multiply_adds=False)
        self.forward = Forward(trace, reason, list(zip(residuals, layouts)), self._options)
        self._arguments = list(arguments.values())
        self.pick_saved = picker(self._arguments)

    def bind(self, numbers: Sequence[Any]) -> Call:
        step, pick = _Step(self, numbers), picker(self.trace.graph.differentiable)
        call = self.forward.around(lambda args: _Train.apply(step, args, *pick(args))[:-1], numbers)
        leaves_gradients_on = bool(self.trace.grad_mode)

        def call_with_gradients(args: Sequence[Any]) -> Sequence[Any]:
            with torch.inference_mode(False), torch.enable_grad():
                outputs = call(args)
            torch.set_grad_enabled(leaves_gradients_on)
            return outputs

        return call if torch.is_grad_enabled() else call_with_gradients

    def backward(self, pattern: Pattern, numbers: Sequence[Any], is_last: bool) -> Backward:
        """The function from the saved tensors, the tangents and the seed to the results of that pass.

        One that `is_last` to read the residuals may work in their memory.
        """
        trace = self.trace
        with self._lock:
            tangents, gradients, effects, views = self._pass(pattern)
            spends = is_last and (pattern, False) not in self._programs  # That would not be worth a second compile.
            if (pattern, spends) not in self._programs:
                self._require_saved(self._pass(pattern))
                self._programs[pattern, spends] = TensorProgram(
                    "backward",
                    tensors=[*self._saved, *tangents],
                    scalars=trace.tracer.replay.scalars,
                    results=[value for value, _ in gradients.values()],
                    spent=self._saved[len(self._arguments) :] if spends else (),
                    constants=trace.tracer.constants(),
                    effects=effects,
                    symbols=trace.symbols.used,
                    options=self._options,
                    reason="the first backward pass from these outputs",
                    source=trace.graph.source,
                )
        program = self._programs[pattern, spends]
        launch = BoundProgram(program, trace, numbers, [geometry for _, geometry in gradients.values()])
        pick, sizes = picker(program.tensors), trace.symbols.sizes(numbers)
        layouts = [geometry.map(lambda dim: evaluate(dim, sizes)) for geometry in tangents.values()]
        views = {i: (n, view and view.map(lambda dim: evaluate(dim, sizes))) for i, (n, view) in views.items()}
        results = range(len(trace.graph.differentiable) + len(tangents) - len(pattern[-1]))

        def run(saved: Saved, given: Sequence[Tensor], seed: int) -> list[Tensor | None]:
            given = list(map(_laid_out, given, layouts))
            read = pick(tensors := [*saved, *given])
            if NoneType in map(type, read):
                position = next(self._arguments[i] for i in program.tensors if tensors[i] is None)
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"{trace.graph.names[position]}, an input of the compiled graph at {trace.graph.source}."
                )
            found = dict(zip(gradients, launch(read, seed))) if gradients or effects else {}
            if views:
                made = {place: _viewed(given[place[0]], place[1]) for place in views.values()}
                found |= {i: made[place] for i, place in views.items()}
            return list(map(found.get, results))

        return run

    def _pass(self, pattern: Pattern) -> _Pass:
        if pattern not in self._passes:
            self._passes[pattern] = self._trace_backward(pattern)
        return self._passes[pattern]

    def _require_saved(self, traced: _Pass) -> None:
        """The forward program keeps what the first derivative reads. Higher ones rarely read more."""
        tracer = self.trace.tracer
        known = [*self._saved, *traced.tangents, *tracer.replay.scalars, *tracer.constants()]
        if any(isinstance(x.op, ops.Parameter) for x in post_order(traced.roots, known=known)):
            raise self._not_differentiable("its forward pass did not keep all that this needs")

    def _not_differentiable(self, why: str) -> UnsupportedError:
        problem = f"The gradient of this graph from torch.compile cannot be differentiated: {why}."
        return UnsupportedError(problem, at=self.trace.graph.source, hint="It can be on the device, hilo.device().")

    def _trace_backward(self, pattern: Pattern) -> _Pass:
        trace, tracer = self.trace, self.trace.tracer
        if len(pattern) > 1 and trace.graph.has_custom_gradients:  # Dynamo's copy of one hides what it saves.
            raise self._not_differentiable("it has an autograd.Function")
        effects, positions = tracer.replay.builder.effects, trace.graph.differentiable
        first_effect, tangents = len(effects), dict[Instruction, Geometry]()
        sources: list[Any] = [trace.inputs.edges.get(i) for i in positions]
        layouts = [_gradient_layout(tracer.geometry_of(trace.inputs.fakes[i])) for i in positions]
        found = {i: (root.fake, _plain(root.geometry)) for i, root in enumerate(trace.outputs.roots)}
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
        return _Pass(tangents, results, effects[first_effect:], views).reading(self._repeats)

    def _views(self, gradients: dict[int, Tensor], tangents: list[Tensor]) -> dict[int, tuple[int, Geometry | None]]:
        """The gradients that lie in a tangent's memory, which the pass has not written to."""
        tracer, views = self.trace.tracer, {}
        numbers = {storage_of(x): n for n, x in enumerate(tangents) if storage_of(x).slot in tracer.tape.inputs}
        for i, x in gradients.items():
            n, view = numbers.get(storage_of(x)), tracer.geometry_of(x)
            if n is not None and x.dtype == tangents[n].dtype and not (view.conjugated or view.negated):
                views[i] = n, None if x is tangents[n] else view
        return views


def _viewed(x: Tensor, view: Any) -> Tensor:
    return x.as_strided(view.sizes, view.strides, x.storage_offset() + view.offset) if view else x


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
    return _plain(like) if like.is_dense else Geometry.contiguous(like.dtype, like.sizes)


def _plain(geometry: Geometry) -> Geometry:
    return Geometry(geometry.dtype, geometry.sizes, geometry.strides)


class _Step:
    """A `Training` with the sizes of one call."""

    def __init__(self, training: Training, numbers: Sequence[Any]) -> None:
        sizes, roots = training.trace.symbols.sizes(numbers), training.trace.outputs.roots

        def sized(geometry: Geometry) -> Geometry:
            return geometry.map(lambda dim: evaluate(dim, sizes))

        self.training, self._numbers, self.launch = training, numbers, training.forward.launch(numbers)
        self.layouts = [sized(_plain(root.geometry)) for root in roots]
        self.inert = [i for i in range(len(roots)) if i not in training.differentiable]
        self.saved_layouts = list(map(sized, training.saved_layouts))
        graph = training.trace.graph
        self.signature = [graph.names[i] for i in graph.differentiable], [layout.sizes for layout in self.layouts]
        self._backwards: dict[tuple[Pattern, bool], Backward] = {}

    def backward(self, pattern: Pattern, is_last: bool = False) -> Backward:
        if (pattern, is_last) not in self._backwards:
            self._backwards[pattern, is_last] = self.training.backward(pattern, self._numbers, is_last)
        return self._backwards[pattern, is_last]


def _laid_out(x: Tensor, layout: Geometry) -> Tensor:
    """The tensor, or a copy of it, as a program expects to find it in memory."""
    x = x if x.layout is torch.strided else x.to_dense()
    if (x.dtype, x.shape, x.stride(), 0, x.is_conj(), x.is_neg()) == layout and x.data_ptr():
        return x
    if x.shape != layout.sizes:
        raise RuntimeError(f"A saved tensor of size {list(layout.sizes)} came back from its hook as {list(x.shape)}.")
    copy = allocator(layout, x.device)()
    once = tuple(slice(1 if d in layout.repeated else None) for d in range(x.dim()))
    copy[once].copy_(x[once])
    return copy


def _bundle(step: _Step, saved: list[Tensor]) -> Tensor:
    """One tensor that carries a step and all that it saves, which autograd frees as usual but cannot see into."""
    bundle = torch.empty(1, device=private.CPU)
    bundle.untyped_storage().hilo_saved = step, saved  # type: ignore[attr-defined]
    return bundle


def _save(ctx: Any, step: _Step, anchor: Tensor, arguments: list[Tensor], residuals: list[Tensor]) -> None:
    """Two cases need a bundle.

    Activation checkpointing drops what a call saves, and takes it from a second call. By then Dynamo may have another
    graph for the function, with more symbolic sizes, whose residuals only its own backward program can read.

    And autograd would refuse a write to any saved argument, though a pass from one of several outputs may not read it.
    """
    ctx.step, ctx.hook = step, private.unpack_hook()
    ctx.is_bundled = private.is_checkpointing(ctx.hook) if ctx.hook else len(step.training.differentiable) > 1
    ctx.versions = list(map(private.version_of, arguments)) if ctx.is_bundled and not ctx.hook else []
    ctx.save_for_backward(
        anchor, *([_bundle(step, arguments + residuals)] if ctx.is_bundled else arguments + residuals)
    )


def _restore(ctx: Any) -> tuple[_Step, Tensor, Saved]:
    step, (anchor, *saved) = ctx.step, ctx.saved_tensors
    if not ctx.is_bundled:
        return step, anchor, list(map(_laid_out, saved, step.saved_layouts)) if ctx.hook else saved
    step, saved = getattr(saved[0].untyped_storage(), "hilo_saved", (None, []))
    if step is None or step.signature != ctx.step.signature:
        raise CheckpointError("A compiled function took another path when activation checkpointing called it again.")
    arguments = [x if private.version_of(x) == version else None for x, version in zip(saved, ctx.versions)]
    return step, anchor, arguments + saved[len(arguments) :]


class _Train(torch.autograd.Function):
    """Its last output is an empty anchor, by which gradients that are to be differentiated again depend on it.

    Those cannot depend on the arguments themselves, which may be gone. So they leave the arguments' gradients in
    `ctx.owed`, under the number of the backward pass, and this node hands them on.
    """

    @staticmethod
    def forward(ctx: Any, step: _Step, args: Sequence[Any], *differentiable: Tensor) -> tuple[Tensor, ...]:
        training, anchor = step.training, torch.empty(0, device=private.CPU)
        ctx.seed, ctx.owed = step.launch.draw_seed(), {}
        results, count = step.launch(training.forward.pick(args), ctx.seed), len(step.layouts)
        # A detached tensor shares its version, but keeps its memory should `.data` be assigned.
        _save(ctx, step, anchor, list(map(Tensor.detach, training.pick_saved(args))), results[count:])
        if step.inert:
            ctx.mark_non_differentiable(*(results[i] for i in step.inert))
        ctx.set_materialize_grads(False)
        return *results[:count], anchor

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        shares = ctx.owed.pop(private.backward_pass_number(), [])
        given = {i: x for i in ctx.step.training.differentiable if (x := tangents[i]) is not None}
        if given or not shares:
            step, anchor, saved = _restore(ctx)
            which = _Derivative(step, (tuple(given),), ctx.seed, ctx.owed)
            is_last = not (ctx.hook or private.keeps_graph())  # A hook may keep what it unpacks.
            shares.append(_pull_back(which, anchor, saved, [*given.values()], is_last))
        return None, None, *reduce(lambda xs, ys: list(map(_sum, xs, ys)), shares)


def _sum(x: Tensor | None, y: Tensor | None) -> Tensor | None:
    return y if x is None else x if y is None else x + y


class _Derivative(NamedTuple):
    step: _Step
    pattern: Pattern
    seed: int
    owed: dict[int, list[Sequence[Tensor | None]]]


def _pull_back(
    which: _Derivative, anchor: Tensor, saved: Saved, tangents: Sequence[Tensor], is_last: bool = False
) -> Sequence[Tensor | None]:
    if batching := private.innermost_batching(tangents):
        stacks = list(map(batching.remove, tangents))
        turns = range(max(map(len, stacks)))
        rows = [_pull_back(which, anchor, saved, [x[n % len(x)] for x in stacks]) for n in turns]
        return [None if column[0] is None else batching.add(torch.stack(column)) for column in zip(*rows)]
    if torch.is_grad_enabled():
        return _Differentiable.apply(which, saved, anchor, *tangents)
    run = which.step.backward(which.pattern, is_last)
    if is_last:  # Autograd keeps the saved tensors of a pass that raises, and must refuse to use them again.
        torch.autograd.graph.increment_version(anchor)
    return run(saved, tangents, which.seed)


class _Differentiable(torch.autograd.Function):
    """A backward pass under `create_graph`. Its own is that of the next derivative."""

    @staticmethod
    def forward(ctx: Any, which: _Derivative, saved: Saved, anchor: Tensor, *tangents: Tensor) -> Any:
        ctx.which, ctx.count = which, len(tangents)
        ctx.save_for_backward(anchor, *tangents, *saved)
        ctx.set_materialize_grads(False)
        return tuple(_pull_back(which, anchor, saved, tangents))

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (anchor, *rest), given = ctx.saved_tensors, {i: x for i, x in enumerate(tangents) if x is not None}
        which = ctx.which._replace(pattern=(*ctx.which.pattern, tuple(given)))
        found = _pull_back(which, anchor, rest[ctx.count :], [*rest[: ctx.count], *given.values()])
        if private.will_run(anchor.grad_fn):
            which.owed.setdefault(private.backward_pass_number(), []).append(found[: len(found) - ctx.count])
        return None, None, torch.zeros_like(anchor), *found[len(found) - ctx.count :]

"""Compiled graphs as nodes of autograd."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import reduce
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from hilo.frontends.torch import private
from hilo.frontends.torch.dynamo.calls import BoundProgram, Call, Forward
from hilo.frontends.torch.dynamo.derivatives import Derivatives, Pattern, plain
from hilo.frontends.torch.dynamo.graph import picker
from hilo.frontends.torch.lowerings.dtypes import TORCH_DTYPES
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.frontends.torch.recording.memory import allocator
from hilo.hlo.dims import evaluate

Saved = Sequence[Tensor | None]
"""None stands for an argument that has been written to since."""
Backward = Callable[[Saved, Sequence[Tensor], int], list[Tensor | None]]


class Training:
    """A forward program that keeps residuals, and a backward one for each set of outputs that gets gradients."""

    def __init__(self, derivatives: Derivatives, reason: str) -> None:
        trace = self.trace = derivatives.trace
        self._derivatives, self._lock = derivatives, threading.Lock()
        self.differentiable, self.pick_saved = derivatives.differentiable, picker(derivatives.arguments)
        residuals = [(x, Geometry.contiguous(TORCH_DTYPES[x.shape.dtype], x.shape.dims)) for x in derivatives.residuals]
        arguments = (trace.tracer.geometry_of(trace.inputs.fakes[i]) for i in derivatives.arguments)
        self.saved_layouts = [*arguments, *(layout for _, layout in residuals)]
        self.forward = Forward(trace, reason, residuals, derivatives.options)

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
        """The function from the saved tensors, the tangents and the seed to the results of that pass."""
        with self._lock:
            derivatives = self._derivatives.serving(pattern, numbers)
            program = derivatives.program(pattern, is_last)
        trace, (tangents, gradients, effects, views) = derivatives.trace, derivatives.traced(pattern)
        launch = BoundProgram(program, trace, numbers, [geometry for _, geometry in gradients.values()])
        pick, sizes = picker(program.tensors), trace.symbols.sizes(numbers)
        layouts = [geometry.map(lambda dim: evaluate(dim, sizes)) for geometry in tangents.values()]
        views = {i: (n, view and view.map(lambda dim: evaluate(dim, sizes))) for i, (n, view) in views.items()}
        results = range(len(trace.graph.differentiable) + len(tangents) - len(pattern[-1]))

        def run(saved: Saved, given: Sequence[Tensor], seed: int) -> list[Tensor | None]:
            given = list(map(_laid_out, given, layouts))
            read = pick(tensors := [*saved, *given])
            if NoneType in map(type, read):
                position = next(derivatives.arguments[i] for i in program.tensors if tensors[i] is None)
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


def _viewed(x: Tensor, view: Any) -> Tensor:
    return x.as_strided(view.sizes, view.strides, x.storage_offset() + view.offset) if view else x


class _Step:
    """A `Training` with the sizes of one call."""

    def __init__(self, training: Training, numbers: Sequence[Any]) -> None:
        sizes, roots = training.trace.symbols.sizes(numbers), training.trace.outputs.roots

        def sized(geometry: Geometry) -> Geometry:
            return geometry.map(lambda dim: evaluate(dim, sizes))

        self.training, self._numbers, self.launch = training, numbers, training.forward.launch(numbers)
        self.layouts = [sized(plain(root.geometry)) for root in roots]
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
    ctx.is_shared = bool(ctx.hook)  # Whether a hook, or later a gradient with a graph, may hold the residuals too.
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
            ctx.is_shared = ctx.is_shared or torch.is_grad_enabled()
            is_last = not (ctx.is_shared or private.keeps_graph())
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

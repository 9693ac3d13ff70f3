"""What can be told about one of Dynamo's graphs before it is called, and how to run it under a tracer."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import dropwhile, islice
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from hilo.errors import Location
from hilo.frontends.torch import private
from hilo.frontends.torch.dynamo.placement import Placement
from hilo.frontends.torch.dynamo.resizing import interpolate
from hilo.frontends.torch.lowerings.composites import COMPOSITES, recurrent
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.frontends.torch.recording.recorder import Untraceable
from hilo.frontends.torch.recording.sources import line_in
from hilo.frontends.torch.recording.symbols import SYMBOLIC
from hilo.frontends.torch.tracing.control_flow import CONTROL_FLOW
from hilo.frontends.torch.tracing.tracer import Tracer
from hilo.passes.options import CompileOptions

_SEE_STORAGES = ("as_strided", "storage_offset", "resize_", "set_")
_RECURRENT: Any = {getattr(torch, kind): getattr(torch.ops.aten, kind).input for kind in recurrent.KINDS}
"""Autograd would split these up in torch's way."""
_LAYERS = ("batch_norm", "conv", "linear")


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick `[items[i] for i in positions]`."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def source_of(nodes: Iterable[fx.Node]) -> Location | None:
    """The first of the user's lines."""
    return next(filter(None, (line_in(node.stack_trace) for node in nodes)), None)


class Graph:
    """Dynamo has already made sure that the arguments' types, sizes and strides fit the placeholders."""

    def __init__(self, module: fx.GraphModule, options: CompileOptions) -> None:
        self.module, self._options = module, options
        attributes = {node: attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")}
        self.held = {node: value for node, value in attributes.items() if isinstance(value, Tensor)}
        """Tensors that the graph holds, such as an optimizer's state. Here they are arguments, after the others."""
        placeholders = module.graph.find_nodes(op="placeholder")
        self.passed_count = len(placeholders)
        nodes = [*placeholders, *self.held]
        self.examples = [*map(private.example_of, placeholders), *self.held.values()]
        self.tensors = [i for i, example in enumerate(self.examples) if isinstance(example, Tensor)]
        freezes = options.freeze or options.quantize
        self.frozen = [i for i in self.tensors if freezes and _is_weight(nodes[i], self.examples[i])]
        """The positions of the arguments that may become constants. They get no gradient."""
        self.differentiable = [i for i in self.tensors if self.examples[i].requires_grad and i not in self.frozen]
        self.names = [node.name for node in nodes]

        graphs = [m.graph for m in module.modules() if isinstance(m, fx.GraphModule)]
        calls = [node for graph in graphs for node in graph.nodes if node.op.startswith("call")]
        self.source = source_of(calls)
        steering = [node.target for node in calls if private.steers_dispatch(node.target)]
        self.steers_dispatch = any(_control_flow(target) is None for target in steering)
        names = set(map(_name, calls))
        self.switches_inference_mode = "_enter_inference_mode" in names
        self.has_custom_gradients = "autograd_function_apply" in names
        self.may_split = (
            all(isinstance(target, private.HigherOrderOperator) for target in steering)
            and not self.switches_inference_mode
            and not any("c10d" in str(node.target) for node in calls)
        )
        """Whether it can stop at any node: not inside a transform or autocast, nor with a collective under way."""
        self.sees_storages = any(name.startswith(_SEE_STORAGES) for name in names)
        """Whether it may look at more of an input's storage than the input."""

        outputs = private.tree_leaves(module.graph.output_node().args)
        self.outputs = [private.example_of(x) if isinstance(x, fx.Node) else x for x in outputs]
        self.placement = Placement([*placeholders, *calls], self.outputs)
        written = (x for i in self.tensors if (x := self.examples[i]).grad_fn and private.version_of(x))
        self.needs_gradients = bool(self.differentiable) and (
            any(getattr(x, "grad_fn", None) for x in self.outputs) or any(x is not None for x in written)
        )
        self.passed = {node: private.example_of(node) for node in module.graph.nodes if _is_passed_number(node)}
        self._readers = _find_numbers(placeholders)
        self.takes_floats = bool(self.passed)
        self.has_warned = False
        self.split: Callable[[Sequence[Any]], Sequence[Any]] | None = None
        """What runs it, once one of its operators has turned out to need eager."""

    @property
    def options(self) -> CompileOptions:
        return replace(self._options, target=self.placement.target)

    def numbers(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The values that Dynamo's symbols have in a call."""
        return tuple([read(args) for read in self._readers.values()])

    def number(self, example: Any, numbers: Sequence[Any]) -> Any:
        """One of Dynamo's numbers, in terms of what stands for its symbols."""
        if not isinstance(example, SYMBOLIC):
            return example
        return private.evaluate_expression(private.expression_of(example), dict(zip(self._readers, numbers)))

    def geometry(self, position: int, seen: Geometry, tracer: Tracer) -> Geometry:
        """The geometry of an argument in every call, counted from its first element."""
        geometry = seen._replace(offset=0)
        if not tracer.symbols.has_sizes:
            return geometry
        example, symbols = self.examples[position], tracer.symbols
        geometry = geometry._replace(sizes=tuple(example.shape), strides=example.stride())
        return geometry.map(lambda size: symbols.dim(self.number(size, symbols.numbers)))

    def run(self, tracer: Tracer, fakes: Sequence[Any]) -> Any:
        items = {node: self.number(example, tracer.symbols.numbers) for node, example in self.passed.items()}
        known = items | dict(zip(self.held, fakes[self.passed_count :]))
        return _Interpreter(self.module, tracer, self.placement).run(
            *fakes, initial_env=known, enable_io_processing=False
        )


def _is_weight(node: fx.Node, example: Tensor) -> bool:
    """A parameter, or a buffer that a layer uses as one. Others are often state, and gain little as constants."""
    if example.layout is not torch.strided or not private.is_plain_example(example):
        return False
    layers = (user for user in node.users if _name(user).startswith(_LAYERS) and node not in user.args[:1])
    is_parameter = isinstance(example, nn.Parameter) or private.is_unwrapped_parameter(node)
    return is_parameter or (private.is_buffer(node) and any(layers))


def _name(call: fx.Node) -> str:
    return getattr(call.target, "__name__", str(call.target))


def _is_passed_number(node: fx.Node) -> bool:
    """Dynamo passes a float that changes as a tensor, and the graph starts by reading it."""
    source = node.args[0] if node.op == "call_method" and node.target == "item" else None
    return isinstance(source, fx.Node) and private.is_wrapped_number(source)


def _find_numbers(placeholders: Sequence[fx.Node]) -> dict[Any, Callable[[Sequence[Any]], Any]]:
    """For each symbol, how to read its value from the arguments."""
    places: list[tuple[Any, Callable[..., Any]]] = []
    for i, node in enumerate(placeholders):
        example = private.example_of(node)
        if isinstance(example, Tensor):
            places += [(private.example_of(x), lambda a, i=i: a[i].item()) for x in node.users if _is_passed_number(x)]
            places += [(size, lambda a, i=i, d=d: a[i].size(d)) for d, size in enumerate(example.shape)]
            places += [(stride, lambda a, i=i, d=d: a[i].stride(d)) for d, stride in enumerate(example.stride())]
        else:
            places.insert(0, (example, lambda a, i=i: a[i]))
    readers: dict[Any, Callable[..., Any]] = {}
    for number, read in places:
        if isinstance(number, SYMBOLIC) and private.expression_of(number).is_Symbol:
            readers.setdefault(private.expression_of(number), read)
    return readers


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, tracer: Tracer, placement: Placement) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.tracer, self.placement, self.extra_traceback = tracer, placement, False

    def run_node(self, node: fx.Node) -> Any:
        self.tracer.line = line_in(node.stack_trace) or self.tracer.line
        try:
            return super().run_node(node)
        except BaseException as error:
            if isinstance(error, Untraceable):
                error.node = node
            self._leave_modes(node)
            raise

    def _leave_modes(self, stopped: fx.Node) -> None:
        """A graph leaves transforms, autocast and the like by plain calls, which must still be made."""
        for node in islice(dropwhile(lambda x: x is not stopped, self.graph.nodes), 1, None):
            if only_switches(node) and all(x in self.env for x in node.all_input_nodes):
                self.env[node] = super().run_node(node)

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> Any:
        return self.placement.as_on_cpu(node, super().fetch_args_kwargs_from_env(node))

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        return (
            args[0]
            if target == "cuda" and not kwargs.get("memory_format")
            else super().call_method(target, args, kwargs)
        )

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if call := private.inlined_call(target, args):
            with self.tracer.checkpointing() if private.is_checkpoint(target) else nullcontext():
                return self._function(call[0])(*call[1])
        if build := _control_flow(target):
            functions = [self._function(x) if isinstance(x, fx.GraphModule) else x for x in args]
            return build(self.tracer, *functions, **kwargs)
        if private.is_flex_attention(target):
            return private.plain_flex_attention(*args)
        if target in _RECURRENT and not (kwargs or self.placement.casts or torch.is_autocast_enabled("cpu")):
            is_packed = isinstance(args[3], list | tuple)
            return target(*args) if is_packed else COMPOSITES[_RECURRENT[target]](target, *args)
        if target is nn.functional.one_hot:  # Autograd would split it up, and on fake tensors its parts check nothing.
            with private.below_autograd():
                return target(*args, **kwargs)
        if target is nn.functional.interpolate and self.tracer.symbols.has_sizes:
            return interpolate(*args, **kwargs)
        return target(*args, **kwargs)

    def _function(self, module: fx.GraphModule) -> Callable[..., Any]:
        return _Interpreter(module, self.tracer, self.placement).run


def only_switches(node: fx.Node) -> bool:
    """Whether it is a call that neither takes nor gives a tensor or a symbolic number."""
    examples = private.tree_leaves([private.example_of(x) for x in (node, *node.all_input_nodes)])
    is_plain_call = node.op == "call_function" and not isinstance(node.target, private.HigherOrderOperator)
    return is_plain_call and not any(isinstance(x, (Tensor, *SYMBOLIC)) for x in examples)


def _control_flow(target: Any) -> Callable[..., Any] | None:
    return CONTROL_FLOW.get(target.name()) if isinstance(target, private.HigherOrderOperator) else None

"""A graph that cannot be traced whole, as stretches that are compiled and operators between them that run in eager.

What those operators give may have any size or value. So each stretch goes back to Dynamo as a function of its own, to
get its guards, and symbols for what turns out to vary.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from hilo.errors import Location
from hilo.frontends.torch import private
from hilo.frontends.torch.dynamo.graph import Graph, only_switches, source_of
from hilo.frontends.torch.recording.symbols import SYMBOLIC
from hilo.frontends.torch.tracing.control_flow import CONTROL_FLOW
from hilo.runtime.observing.metrics import COUNTERS


class _Stretch(NamedTuple):
    run: Callable[..., Sequence[Any]]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    spent: list[fx.Node]
    """The inputs that nothing later reads."""
    fallbacks: list[tuple[str, Location | None]]


class SplitGraph:
    """`culprit` is the node at which a trace stopped. Those that would stop the next are left to eager with it."""

    def __init__(self, graph: Graph, culprit: fx.Node) -> None:
        self._graph, nodes = graph, graph.module.graph.nodes
        self._arguments = [*graph.module.graph.find_nodes(op="placeholder"), *graph.held]
        self._order = {node: i for i, node in enumerate(nodes)}
        self._returned = graph.module.graph.output_node().args[0]
        calls = [node for node in nodes if node.op.startswith("call")]
        self._left = {node for node in calls if node is culprit or _needs_eager(node)}.difference(graph.passed)
        groups: list[tuple[bool, list[fx.Node]]] = [(True, [])]
        for node in calls:
            is_eager = node in self._left or node in graph.passed or _changes_settings(node)
            is_eager |= groups[-1][0] and _is_arithmetic(node)
            if is_eager != groups[-1][0]:
                groups.append((is_eager, []))
            groups[-1][1].append(node)
        self._stretches = [self._stretch(members, is_eager) for is_eager, members in groups if members]

    def __call__(self, args: Sequence[Any]) -> Any:
        values = dict(zip(self._arguments, args))
        for stretch in self._stretches:
            values.update(zip(stretch.outputs, stretch.run(*[values[x] for x in stretch.inputs])))
            for x in stretch.spent:
                del values[x]
            for name, at in stretch.fallbacks:
                COUNTERS.record_fallback(name, at)
        return fx.node.map_arg(self._returned, values.__getitem__)

    def _stretch(self, members: Sequence[fx.Node], is_eager: bool) -> _Stretch:
        graph, part, end = self._graph, fx.Graph(), self._order[members[-1]]
        start = self._order[members[0]]
        read = (x for node in members for x in node.all_input_nodes)
        outside = dict.fromkeys(x for x in read if self._order[x] < start or not x.op.startswith("call"))
        inputs = [x for x in outside if x.op != "get_attr" or x in graph.held]
        made = {x: part.placeholder(x.name) for x in inputs}
        for node in [*(x for x in outside if x not in made), *members]:
            made[node] = part.node_copy(node, made.__getitem__)
        later = {x for x in made if any(self._order[user] > end for user in x.users)}
        outputs = [node for node in members if node in later]
        part.output(tuple(made[node] for node in outputs))
        module = fx.GraphModule(graph.module, part)
        _forget_examples(module)
        options: Any = {"freeze": graph.options.freeze, "quantize": graph.options.quantize}
        run = module.forward if is_eager else torch.compile(module, backend="hilo", options=options)
        fallbacks = [(_title(node), source_of([node])) for node in members if node in self._left]
        return _Stretch(run, inputs, outputs, [x for x in inputs if x not in later], fallbacks)


def _forget_examples(module: fx.GraphModule) -> None:
    """They have the symbols of another compile. The bodies of control flow are shared with it, and so are copied."""
    for node in module.graph.nodes:
        node.meta, node.type = {"stack_trace": node.stack_trace}, None
    module.recompile()
    for name, body in module.named_children():
        if isinstance(body, fx.GraphModule):
            graph = fx.Graph()
            graph.output(graph.graph_copy(body.graph, {}))
            setattr(module, name, own := fx.GraphModule(body, graph))
            _forget_examples(own)


def _needs_eager(node: fx.Node) -> bool:
    """Dynamo does not take back every higher-order operator that it has made."""
    is_foreign = isinstance(node.target, private.HigherOrderOperator) and node.target.name() not in CONTROL_FLOW
    return is_foreign or private.depends_on_data(node)


def _changes_settings(node: fx.Node) -> bool:
    """A compiled stretch would make such a call only as it is traced. But it does keep track of grad mode."""
    return only_switches(node) and _title(node) != "_set_grad_enabled"


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether it only works out a number, or checks one."""
    examples = private.tree_leaves([private.example_of(x) for x in (node, *node.all_input_nodes)])
    return isinstance(private.example_of(node), SYMBOLIC) or not any(isinstance(x, Tensor) for x in examples)


def _title(node: fx.Node) -> str:
    if isinstance(node.target, private.OpOverload):
        return str(node.target)
    return f"Tensor.{node.target}" if node.op == "call_method" else getattr(node.target, "__name__", str(node.target))

"""Follows bounded sizes through a module, control flow included."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from hilo.errors import UnsupportedError
from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dtypes import DType
from hilo.hlo.formula import Formula
from hilo.hlo.module import Computation, Instruction, Module
from hilo.hlo.shape import Shape
from hilo.passes.expand.bounds.padded import Padded
from hilo.passes.expand.bounds.rules import RULES
from hilo.passes.expand.driver import RULES as EXPANSIONS
from hilo.passes.rewrite import flatten, laid_out_as, unflatten

Leaves: TypeAlias = list[Padded]
Dynamic: TypeAlias = list[frozenset[int]]
"""For each leaf of a value, the dimensions that have a run-time size."""

_SIZE = Shape(DType.S32)


def _is_bounded(shape: Shape) -> bool:
    return bool(shape.bounded) or any(map(_is_bounded, shape.elements))


class ResolveBounds:
    """Afterwards no size is bounded.

    The entry takes an s32 for each bounded dimension of its parameters, after them. Its result becomes a tuple: what
    it was, then the size of every dimension of each leaf.
    """

    name = "resolve-bounds"

    def __call__(self, module: Module) -> Module:
        if not module.has_bounds:
            return module
        b, entry = Builder(), module.entry
        parameters = [b.parameter(_unbounded(x.shape), x.name) for x in entry.parameters]
        sizes = (b.parameter(_SIZE) for _ in itertools.count())
        arguments = [_with_sizes(b, new, old.shape, sizes) for new, old in zip(parameters, entry.parameters)]
        results = _replay(b, entry, arguments)
        value = laid_out_as(b, _arrays(b, results, entry.root.shape), _unbounded(entry.root.shape))
        return replace(module, entry=b.build(entry.name, b.pack([value, *_every_size(results)])))


def _with_sizes(b: Builder, value: Instruction, shape: Shape, sizes: Iterator[Instruction]) -> Leaves:
    """A value from outside, which comes with a size for each bounded dimension of `shape`."""
    return [
        Padded(Formula(b, x)).resized({d: Formula(b, next(sizes)) for d in sorted(leaf.bounded)})
        for x, leaf in zip(flatten(b, value), shape.leaves())
    ]


def _every_size(leaves: Leaves) -> list[Instruction]:
    return [x.size(d).node for x in leaves for d in range(len(x.array.dims))]


def _unbounded(shape: Shape) -> Shape:
    return shape.map_leaves(lambda leaf: replace(leaf, bounded=frozenset()))


def _arrays(b: Builder, leaves: Leaves, shape: Shape) -> Instruction:
    return unflatten(b, (x.array.node for x in leaves), shape)


def _replay(b: Builder, computation: Computation, arguments: Sequence[Leaves]) -> Leaves:
    values, outer_source = dict(zip(computation.parameters, arguments)), b.source
    for node in computation.instructions[len(values) :]:
        b.source = node.source or outer_source
        values[node] = _instruction(b, node, [values[x] for x in node.operands])
    return values[computation.root]


def _instruction(b: Builder, node: Instruction, operands: list[Leaves]) -> Leaves:
    leaves = [x for operand in operands for x in operand]
    match op := node.op:
        case ops.Tuple():
            return leaves
        case ops.GetTupleElement(index):
            start = len(list(Shape.tuple_of(node.operands[0].shape.elements[:index]).leaves()))
            return leaves[start : start + len(list(node.shape.leaves()))]
        case ops.Call() | ops.Fusion():
            return _replay(b, op.computations[0], operands)
        case ops.While():
            return _loop(b, op, leaves)
        case ops.Conditional():
            return _conditional(b, op, leaves[0], operands[1:])
    is_dynamic = any(x.sizes for x in leaves)
    if is_dynamic and isinstance(op, ops.Copy | ops.OptimizationBarrier):
        return leaves
    if is_dynamic and isinstance(op, ops.Outfeed | ops.Send) and not op.attributes.get("source_target_pairs"):
        return _send(b, node, *operands)
    if isinstance(op, ops.Infeed | ops.RecvDone) and _is_bounded(node.shape) and not _is_from_replica(node):
        return _receive(b, node, leaves[-1].array.node)
    if is_dynamic and isinstance(op, ops.BatchNorm):
        return _replay(b, _expanded(b, node), operands)
    if is_dynamic or isinstance(op, ops.SetDimensionSize | ops.DynamicReshape):
        for op_types, rule in RULES:
            if isinstance(op, op_types):
                return list(rule(op, node.shape, *leaves))
    if is_dynamic or (_is_bounded(node.shape) and isinstance(op, ops.CustomCall | ops.HostCall)):
        raise UnsupportedError(f"hilo does not support {op.name} on arrays with bounded sizes.", at=node.source)
    arrays = tuple(_arrays(b, value, x.shape) for value, x in zip(operands, node.operands))
    if isinstance(op, ops.Bitcast):
        arrays = (laid_out_as(b, arrays[0], _unbounded(node.operands[0].shape)),)
    new = Instruction(op, arrays, _unbounded(node.shape), node.source, node.name)
    b.effects += [new] * op.has_effect
    return [Padded(Formula(b, x)) for x in flatten(b, new)]


def _send(b: Builder, node: Instruction, value: Leaves, token: Leaves) -> Leaves:
    shape = node.operands[0].shape
    op = node.op.clone(bounded_shape=shape)
    op = op.clone(outfeed_shape=None) if isinstance(op, ops.Outfeed) else op
    sent = b.emit(op, b.pack([_arrays(b, value, shape), *_every_size(value)]), token[0].array.node)
    parts = [*(x.array.node for x in value), *b.unpack(sent)[1:]] if isinstance(op, ops.Send) else [sent]
    return [Padded(Formula(b, x)) for x in parts]


def _is_from_replica(node: Instruction) -> bool:
    return bool(node.operands[0].op.attributes.get("source_target_pairs"))


def _receive(b: Builder, node: Instruction, token: Instruction) -> Leaves:
    shape = node.shape.elements[0]
    whole = Shape.tuple_of([_unbounded(shape), *(_SIZE for leaf in shape.leaves() for _ in leaf.bounded)])
    if isinstance(node.op, ops.Infeed):
        received = b.emit(node.op.clone(shape=Shape.tuple_of([whole, token.shape]), bounded_shape=shape), token)
    else:
        zeros = unflatten(b, (b.full(x.dims, 0, x.dtype) for x in whole.leaves()), whole)
        received = b.emit(node.op.clone(bounded_shape=shape), b.pack([zeros, b.constant(0, DType.U32), token]))
    value, *sizes = b.unpack(b.element(received, 0))
    return [*_with_sizes(b, value, shape, iter(sizes)), Padded(Formula(b, b.element(received, 1)))]


def _expanded(b: Builder, node: Instruction) -> Computation:
    def body(inner: Builder, *operands: Instruction) -> Instruction:
        return EXPANSIONS[type(node.op)](inner, node.with_operands(operands)) or node

    return b.computation(node.op.name, [_unbounded(x.shape) for x in node.operands], body)


def _dynamic(*values: Leaves) -> Dynamic:
    return [frozenset().union(*(x.sizes for x in alternatives)) for alternatives in zip(*values)]


def _pack(b: Builder, leaves: Leaves, dynamic: Dynamic) -> Instruction:
    """A flat tuple of each array, followed by its sizes."""
    return b.pack(y.node for x, dims in zip(leaves, dynamic) for y in (x.array, *map(x.size, sorted(dims))))


def _unpack(b: Builder, packed: Instruction, dynamic: Dynamic) -> Leaves:
    rest: Iterator[Any] = (Formula(b, x) for x in b.unpack(packed))
    return [Padded(next(rest), {d: next(rest) for d in sorted(dims)}) for dims in dynamic]


def _enter(callee: Computation, packed: Instruction, dynamic: Dynamic) -> tuple[Builder, Leaves]:
    """A builder that holds `callee` on a packed parameter, and what it gives."""
    b = Builder()
    return b, _replay(b, callee, [_unpack(b, b.parameter(packed.shape.without_layout()), dynamic)])


def _loop(b: Builder, op: ops.While, state: Leaves) -> Leaves:
    """A dimension is dynamic throughout if it is so at the start, or after any number of rounds."""
    dynamic, wider = None, _dynamic(state)
    while wider != dynamic:
        dynamic, start = wider, _pack(b, state, wider)
        body, results = _enter(op.body, start, dynamic)
        wider = list(map(frozenset.union, dynamic, _dynamic(results)))
    condition, [goes_on] = _enter(op.condition, start, wider)
    loop = ops.While(
        condition.build(op.condition.name, goes_on.array.node), body.build(op.body.name, _pack(body, results, wider))
    )
    return _unpack(b, b.emit(loop, start), wider)


def _conditional(b: Builder, op: ops.Conditional, selector: Padded, operands: Sequence[Leaves]) -> Leaves:
    packed = [_pack(b, x, _dynamic(x)) for x in operands]
    entered = list(map(_enter, op.branch_computations, packed, map(_dynamic, operands)))
    dynamic = _dynamic(*(results for _, results in entered))
    branches = tuple(
        inner.build(branch.name, _pack(inner, results, dynamic))
        for branch, (inner, results) in zip(op.branch_computations, entered)
    )
    return _unpack(b, b.emit(ops.Conditional(branches), selector.array.node, *packed), dynamic)

"""Reads calls and control flow. MLIR's regions see the values around them; HLO's computations must be handed them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxlib.mlir import ir

from hilo.frontends.mlir.attributes import TEXT
from hilo.frontends.mlir.read_chlo import FUNCTIONS
from hilo.frontends.mlir.scope import Reader, Scope, Site, is_constant
from hilo.frontends.mlir.table import ROWS_BY_STEM, stem_of
from hilo.hlo import ops
from hilo.hlo.module import Instruction


def _free_values(block: ir.Block) -> Iterator[ir.Value]:
    defined = set(block.arguments)
    for op in block.operations:
        inner = (value for region in op.regions for nested in region.blocks for value in _free_values(nested))
        yield from (value for value in (*op.operands, *inner) if value not in defined)
        defined.update(op.results)


def _captures(scope: Scope, *blocks: ir.Block) -> list[ir.Value]:
    free = dict.fromkeys(value for block in blocks for value in _free_values(block))
    return [value for value in free if not is_constant(scope[value])]


def _enter(scope: Scope, state: Instruction, captures: Sequence[ir.Value]) -> tuple[Scope, list[Instruction]]:
    """A scope whose one parameter is like `state`, a tuple that ends with the captures; and its elements."""
    inner = scope.inner()
    elements = inner.b.unpack(inner.b.parameter(state.shape))
    inner.values.update(zip(captures, elements[len(elements) - len(captures) :]))
    return inner, elements


def _while(scope: Scope, site: Site) -> Sequence[Instruction]:
    count, captures = len(site.operands), _captures(scope, site.block(0), site.block(1))
    state = scope.b.pack([*site.operands, *(scope[value] for value in captures)])
    inner, elements = _enter(scope, state, captures)
    condition = inner.build("condition", *inner.run(site.block(0), elements[:count]))
    inner, elements = _enter(scope, state, captures)
    body = inner.build("body", inner.b.pack([*inner.run(site.block(1), elements[:count]), *elements[count:]]))
    return scope.b.unpack(scope.b.emit(ops.While(condition, body), state))[:count]


def _conditional(scope: Scope, site: Site) -> Sequence[Instruction]:
    branches, operands = [], []
    for block in map(site.block, range(len(site.operation.regions))):
        captures = _captures(scope, block)
        operands.append(scope.b.pack(scope[value] for value in captures))
        inner, _ = _enter(scope, operands[-1], captures)
        branches.append(inner.build("branch", inner.b.pack(inner.run(block, []))))
    return scope.b.unpack(scope.b.emit(ops.Conditional(tuple(branches)), site.operands[0], *operands))


def _call(scope: Scope, site: Site) -> Sequence[Instruction]:
    return scope.emit(ops.Call(scope.function(site.attributes["callee"].value)), site)


def _composite(scope: Scope, site: Site) -> Sequence[Instruction]:
    """Portable artifacts wrap CHLO's ops in composites. hilo's own form of those is better than the decomposition."""
    name, attributes = TEXT.read(site.attributes["name"]), site.attributes.get("composite_attributes", {})
    if name.startswith("chlo.") and stem_of(name) in (*ROWS_BY_STEM, *FUNCTIONS):
        return scope.read(name, replace(site, attributes=attributes))
    version = site.attributes["version"].value if "version" in site.attributes else 0
    decomposition = scope.function(site.attributes["decomposition"].value)
    return scope.emit(ops.Call(decomposition, ops.Composite(name, str(attributes), version)), site)


def _inlined(scope: Scope, site: Site) -> Sequence[Instruction]:
    return scope.run(site.block(0), site.operands)


READERS: dict[str, Reader] = {
    "while": _while,
    "case": _conditional,
    "if": _conditional,
    "func.call": _call,
    "composite": _composite,
    "fusion": _inlined,
    "sdy.named_computation": _inlined,
}

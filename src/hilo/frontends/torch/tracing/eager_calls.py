"""An operator that cannot be lowered becomes a custom call, which runs it in eager in the middle of the program.

The operator works on the program's own memory. A slice arrives as its whole storage and is cut out by torch, and what
the operator writes is a result that aliases its operand.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import count, zip_longest
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hilo.errors import ArgumentError, Location
from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings import Context
from hilo.frontends.torch.lowerings.array import Array, branch
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.frontends.torch.recording.memory import as_array, borrowing, view_of
from hilo.frontends.torch.recording.operators import Operator, operator_of, tensors_in
from hilo.frontends.torch.recording.tape import Storage
from hilo.hlo import ops
from hilo.hlo.dims import Expr, hint
from hilo.hlo.dtypes import DType
from hilo.hlo.module import Instruction
from hilo.hlo.op import inverse
from hilo.hlo.registry import register_custom_call
from hilo.hlo.shape import Shape
from hilo.runtime.observing.metrics import COUNTERS
from hilo.runtime.running.eager import EAGER_TARGET

_LOOKS_AT_STATUS = "aten._linalg_check_errors.default"
"""It does nothing unless its operand, LAPACK's status, has an element that is not zero."""


class Loan(NamedTuple):
    """How a tensor reaches the operator: as the part of its storage that is `passed`, or as a `view` of that."""

    storage: Storage
    passed: Geometry
    view: Geometry | None = None


def lend(tensors: Sequence[tuple[Storage, Geometry]], device: torch.device) -> list[Loan]:
    if device != private.CPU:  # Operands are fetched to the host, so the less the better.
        return [Loan(*tensor) for tensor in tensors]
    views = defaultdict[Storage, list[Geometry]](list)
    for storage, view in tensors:
        views[storage].append(view)

    def loan(storage: Storage, view: Geometry) -> Loan:
        widest = max(storage.geometry, *views[storage], key=lambda x: hint(x.byte_end))  # It may have been resized.
        fills = view.is_dense and view.offset == 0 and (view.dtype, view.end) == (widest.dtype, widest.end)
        is_plain = fills and not (view.conjugated or view.negated) and len(set(views[storage])) == 1
        return Loan(storage, view) if is_plain else Loan(storage, widest.in_memory, view)

    return [loan(*tensor) for tensor in tensors]


def eager_call(
    operator: Operator,
    loans: Sequence[Loan],
    results: Sequence[Geometry],
    source: Location | None,
    device: torch.device,
) -> Callable[..., list[Instruction]]:
    """Builds the call from what the `loans` pass. It gives the operator's new `results`, and then what it writes.

    Each operand has its dimensions in the order of its memory, so that none is transposed on the way.
    """

    def build(c: Context, *arguments: Any) -> list[Instruction]:
        encoder = _Encoder(c, loans)
        config = {"operator": operator.name, "arguments": encoder.encode(list(arguments))}
        # A user's operator may have no kernel for the CPU; ATen's were chosen for it.
        config["runs_on"] = "cpu" if operator.namespace == "aten" else str(device)
        config["source"] = source and [source.file, source.line]
        config["orders"] = orders = [x.order for x in results]
        written = [encoder.places[x] for x in private.tree_leaves([arguments[i] for i in operator.written]) if x]
        outputs = dict(zip(dict.fromkeys(x.operand for x in written), count(len(results))))
        operands = encoder.operands
        shape = Shape.tuple_of([*(x.in_order.shape for x in results), *(operands[i].shape for i in outputs)])
        call = ops.CustomCall(
            EAGER_TARGET,
            shape,
            json.dumps(config),
            output_to_operand_aliasing=tuple(ops.OutputAlias((output,), i) for i, output in outputs.items()),
            custom_call_has_side_effect=not (shape.elements and _is_pure(operator)),
        )
        if operator.name == _LOOKS_AT_STATUS:
            status, *sizes = (Array(c, x) for x in operands)
            is_bad = status.any(range(status.rank))
            branch(is_bad, lambda x, *others: x.emit(call, *others).unpack(), lambda *_: [], status, *sizes)
            return []
        values = c.unpack(c.emit(call, *operands))
        fresh = (c.transpose(x, inverse(order)) for x, order in zip(values, orders))
        return [*fresh, *(c.transpose(values[outputs[x.operand]], x.order) for x in written)]

    return build


def _is_pure(operator: Operator) -> bool:
    """A user's operator may draw numbers or count its calls without saying so."""
    return operator.namespace == "aten" and torch.Tag.nondeterministic_seeded not in operator.overload.tags


class _Permuted(NamedTuple):
    operand: int
    order: Sequence[int]


class _View(NamedTuple):
    operand: int
    geometry: list[Any]


class _Size(NamedTuple):
    operand: int


class _Encoder:
    """Turns arguments into JSON, in which tensors and symbolic sizes refer to `operands`."""

    def __init__(self, c: Context, loans: Sequence[Loan]) -> None:
        self._c, self._loans = c, iter(loans)
        self._numbers: dict[tuple[Storage, Geometry] | Expr, int] = {}
        self.operands: list[Instruction] = []
        self.places: dict[Instruction, _Permuted] = {}
        """How to get each argument back from its operand."""

    def encode(self, argument: Any) -> Any:
        match argument:
            case Instruction():
                storage, passed, view = next(self._loans)
                operand = self._number((storage, passed), self._c.transpose(argument, passed.order))
                self.places[argument] = place = _Permuted(operand, inverse(passed.order))
                return {"operand": operand} | ({"view": self.encode(view)} if view else {"tensor": place.order})
            case list() | tuple():
                return list(map(self.encode, argument))
            case Expr():
                return {"size": self._number(argument, self._c.array(argument, DType.S64).node)}
            case complex():
                return {"complex": repr(argument)}
            case torch.device():
                return {"device": str(argument)}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"constant": str(argument).removeprefix("torch.")}
        return argument

    def _number(self, key: tuple[Storage, Geometry] | Expr, value: Instruction) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.operands)
            self.operands.append(value)
        return self._numbers[key]


def _decode(in_turn: Iterator[int], encoded: dict[str, Any]) -> Any:
    match encoded:
        case {"tensor": order}:
            return _Permuted(encoded.get("operand", next(in_turn)), order)
        case {"view": geometry, "operand": operand}:
            return _View(operand, geometry)
        case {"size": operand}:
            return _Size(operand)
        case {"complex": text}:
            return complex(text)
        case {"device": name}:
            return torch.device(name)
        case {"constant": name}:
            return getattr(torch, name)
    return encoded


def _filled(argument: Any, operands: Sequence[Tensor]) -> Any:
    match argument:
        case list():
            return [_filled(x, operands) for x in argument]
        case _Permuted(operand, order):
            return _permuted(operands[operand], order)
        case _View(operand, geometry):
            return view_of(operands[operand], Geometry(*_filled(geometry, operands)))
        case _Size(operand):
            return operands[operand].item()
    return argument


def _permuted(x: Tensor, order: Sequence[int] | None) -> Tensor:
    return x.permute(*order) if order and order != sorted(order) else x


@lru_cache(1 << 10)
class _Call:
    """Calls saved by the first release have no `orders`, no numbers on their operands, and no aliases."""

    def __init__(self, text: str) -> None:
        config = json.loads(text, object_hook=partial(_decode, count()))
        self._find = attrgetter(config["operator"])  # At each call, since a notebook may define it again.
        self._arguments, self._orders = config["arguments"], config.get("orders", [])
        self._device, self._source = torch.device(config["runs_on"]), config["source"] and Location(*config["source"])

    def __call__(self, operands: Sequence[Tensor], aliased: Sequence[int]) -> list[Any]:
        """The results that are not `aliased` to operands."""
        operator, device, is_elsewhere = operator_of(self._find(torch.ops)), self._device, self._device != private.CPU
        moved = [x.to(device) for x in operands] if is_elsewhere else operands
        values = _filled(self._arguments, moved)
        if is_elsewhere:
            values = private.tree_map_only(torch.device, lambda _: device, values)
        copied = () if aliased else operator.written
        for i in copied:
            values[i] = private.tree_map_only(Tensor, torch.clone, values[i])
        COUNTERS.record_fallback(operator.name, self._source)
        places = [(x, x.detach()) for x in operator.destinations(values)] if aliased else []
        results = tensors_in([operator.fresh(operator(values)), operator.destinations(values, copied)])
        for written, place in places:
            if written.shape != place.shape:
                problem = f"{operator} resized an argument to {list(written.shape)}, which its fake kernel does not do."
                raise ArgumentError(problem, at=self._source)
            if (written.data_ptr(), written.stride()) != (place.data_ptr(), place.stride()):  # As `set_` leaves it.
                place.copy_(written.clone())
        for i in aliased if is_elsewhere else ():
            operands[i].copy_(moved[i])
        return [as_array(_permuted(x, order)) for x, order in zip_longest(results, self._orders)]


def _run(op: ops.CustomCall, *operands: Any) -> Sequence[Any]:
    aliased = [alias.operand for alias in op.output_to_operand_aliasing]
    with private.without_modes(), torch.no_grad(), borrowing() as borrow:
        return [*_Call(op.backend_config)(list(map(borrow, operands)), aliased), *(operands[i] for i in aliased)]


register_custom_call(EAGER_TARGET, _run)

"""An operator that cannot be lowered becomes a custom call, which runs it in eager in the middle of the program."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from hilo.errors import Location
from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings import Context
from hilo.frontends.torch.lowerings.array import Array, branch
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.frontends.torch.recording.memory import as_array, borrowing
from hilo.frontends.torch.recording.operators import Operator, operator_of, tensors_in
from hilo.hlo import ops
from hilo.hlo.dims import Expr, concrete
from hilo.hlo.module import Instruction
from hilo.hlo.op import inverse
from hilo.hlo.registry import register_custom_call
from hilo.hlo.shape import Shape
from hilo.runtime.observing.metrics import COUNTERS
from hilo.runtime.running.eager import EAGER_TARGET

_LOOKS_AT_STATUS = "aten._linalg_check_errors.default"
"""It does nothing unless its operand, LAPACK's status, has an element that is not zero."""


def eager_call(
    operator: Operator,
    geometries: Sequence[Geometry],
    results: Sequence[Geometry],
    source: Location | None,
    device: torch.device,
) -> Callable[..., list[Instruction]]:
    """Builds the call. It gives the operator's new `results`, and then the arguments that it writes.

    Each tensor is passed with its dimensions in the order of its memory, so that none is transposed on the way.
    """

    def build(c: Context, *arguments: Any) -> list[Instruction]:
        operands: list[Instruction] = []

        def add_operand(x: Instruction) -> Sequence[int]:
            order = geometries[len(operands)].order
            operands.append(c.transpose(x, order))
            return inverse(order)

        config = {"operator": operator.name, "arguments": _encode(list(arguments), add_operand)}
        # A user's operator may have no kernel for the CPU; ATen's were chosen for it.
        config["runs_on"] = "cpu" if operator.namespace == "aten" else str(device)
        config["source"] = source and [source.file, source.line]
        config["orders"] = orders = [x.order for x in results]
        written = [x.shape for x in private.tree_leaves([arguments[i] for i in operator.written]) if x]
        shape = Shape.tuple_of([*(x.in_order.shape for x in results), *written])
        has_effect = not shape.elements or torch.Tag.nondeterministic_seeded in operator.overload.tags
        call = ops.CustomCall(EAGER_TARGET, shape, json.dumps(config), custom_call_has_side_effect=has_effect)
        if operator.name == _LOOKS_AT_STATUS:
            status = Array(c, operands[0])
            branch(status.any(range(status.rank)), lambda x: x.emit(call).unpack(), lambda x: [], status)
            return []
        values = c.unpack(c.emit(call, *operands))
        return [*(c.transpose(x, inverse(order)) for x, order in zip(values, orders)), *values[len(orders) :]]

    return build


def _encode(argument: Any, add_operand: Callable[[Instruction], Sequence[int]]) -> Any:
    match argument:
        case Instruction():
            return {"tensor": add_operand(argument)}
        case list():
            return [_encode(element, add_operand) for element in argument]
        case Expr():
            return concrete(argument)
        case complex():
            return {"complex": repr(argument)}
        case torch.device():
            return {"device": str(argument)}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"constant": str(argument).removeprefix("torch.")}
    return argument


class _Operand(NamedTuple):
    order: list[int]


def _decode(encoded: dict[str, Any]) -> Any:
    match encoded:
        case {"tensor": order}:
            return _Operand(order)
        case {"complex": text}:
            return complex(text)
        case {"device": name}:
            return torch.device(name)
        case {"constant": name}:
            return getattr(torch, name)
    return encoded


def _filled(argument: Any, operands: Iterator[torch.Tensor]) -> Any:
    if isinstance(argument, _Operand):
        return _permuted(next(operands), argument.order)
    return [_filled(x, operands) for x in argument] if isinstance(argument, list) else argument


def _permuted(x: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    return x.permute(order) if order and order != sorted(order) else x


@lru_cache(1 << 10)
class _Call:
    def __init__(self, text: str) -> None:
        config = json.loads(text, object_hook=_decode)
        self._operator = operator_of(reduce(getattr, config["operator"].split("."), torch.ops))
        self._arguments, self._orders = config["arguments"], config.get("orders", [])  # The first release had none.
        self._device, self._source = torch.device(config["runs_on"]), config["source"] and Location(*config["source"])

    def __call__(self, operands: Iterator[torch.Tensor]) -> Sequence[Any]:
        operator, device, values = self._operator, self._device, _filled(self._arguments, operands)
        for i in operator.written:
            values[i] = private.tree_map_only(torch.Tensor, torch.clone, values[i])
        if device != private.CPU:
            values = private.tree_map_only(torch.Tensor, lambda x: x.to(device), values)
            values = private.tree_map_only(torch.device, lambda _: device, values)
        COUNTERS.record_fallback(operator.name, self._source)
        results = tensors_in([operator.fresh(operator(values)), operator.destinations(values)])
        return tuple(as_array(_permuted(x, order)) for x, order in zip_longest(results, self._orders))


def _run(op: ops.CustomCall, *operands: Any) -> Sequence[Any]:
    with private.without_modes(), torch.no_grad(), borrowing() as borrow:
        return _Call(op.backend_config)(map(borrow, operands))


register_custom_call(EAGER_TARGET, _run)

"""Makes plans from descriptions of calls, asking torch's meta kernels what eager's results would look like."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hilo import settings
from hilo.errors import ShapeError
from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings import META_KERNELS, Declined
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.frontends.torch.recording.operators import Operator, tensors_in
from hilo.frontends.torch.recording.plans import Exact, Plan, Varying, is_supported
from hilo.frontends.torch.recording.symbols import Symbols
from hilo.hlo.dims import Expr, NeedsConcreteSize


class Planner:
    """`scalars` are typical values for the numbers that a description leaves `Varying`."""

    def __init__(self, symbols: Symbols, device: torch.device = private.CPU) -> None:
        self.is_sharded = False
        self.may_fix_sizes = True
        """Whether the caller can start again with a size fixed. If not, a call that needs that gets no plan."""
        self.symbols, self.device = symbols, device
        self.fake_mode = private.fake_mode(symbols.shape_env)

    def geometry_of(self, tensor: Tensor) -> Geometry:
        return Geometry.of(tensor).map(self.symbols.dim) if self.symbols.has_sizes else Geometry.of(tensor)

    def fake(self, geometry: Geometry) -> Tensor:
        return private.fake_tensor(self.fake_mode, geometry.map(self.symbols.number))

    def example(self, operator: Operator, description: Sequence[Any], scalars: Sequence[Any]) -> tuple[list[Any], Any]:
        """The arguments as fake CPU tensors, and the operator's result on those."""
        with private.without_modes():
            fakes = self._argument(tuple(description), iter(scalars))
            with private.faking(self.fake_mode), private.quiet_fakes():
                return fakes, META_KERNELS.get(operator.overload, operator)(fakes)

    def plan(self, operator: Operator, description: Sequence[Any], scalars: Sequence[Any]) -> Plan | None:
        """None if the table does not cover this call, or the call is wrong, which eager will then say."""
        lowered = operator.lowered
        assert lowered
        try:
            fakes, example = self.example(lowered, description, scalars)
        except Exception:
            return None
        operands, results = list(tensors_in(fakes)), list(tensors_in([example]))
        usable = (
            not share_memory(results, operands) if lowered is operator else fit(results, operator.destinations(fakes))
        )
        if not (usable and all(map(is_supported, operands))):
            return None
        setting = {"for_gpu": self.device.type == "cuda" or settings.target() == "cuda", "assume": self.symbols.assume}
        setting["is_sharded"] = self.is_sharded
        try:
            return Plan(operator, description, lowered.fresh(example), self.geometry_of, operator.lowering, **setting)
        except Declined:
            return None
        except NeedsConcreteSize:
            if self.may_fix_sizes:
                raise
            return None
        except ShapeError:
            if self.symbols.has_sizes:
                raise
            return None  # Meta kernels let some wrong calls through.

    def _argument(self, described: Any, scalars: Iterator[Any]) -> Any:
        match described:
            case Geometry():
                return self.fake(described)
            case Varying():
                return next(scalars)
            case Exact():
                return described.value
            case Expr():
                return self.symbols.number(described)
            case torch.device():
                return private.CPU
            case tuple():
                return [self._argument(element, scalars) for element in described]
        return described


def fit(results: Sequence[Tensor], destinations: Sequence[Tensor], resizing: bool = False) -> bool:
    """Whether eager would write these results to these destinations."""
    return len(results) == len(destinations) and all(
        (resizing or x.shape == to.shape) and torch.can_cast(x.dtype, to.dtype) for x, to in zip(results, destinations)
    )


def share_memory(some: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    storages = {id(x.untyped_storage()) for x in others}
    return any(id(x.untyped_storage()) in storages for x in some)

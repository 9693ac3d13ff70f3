"""Puts any call of any operator on the tape, as calls of the functional operators that the table lowers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hilo import settings
from hilo.errors import HiloError, Location, UnsupportedError
from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings import Declined, decomposition
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.frontends.torch.recording.operators import Operator, tensors_in
from hilo.frontends.torch.recording.planner import Planner, fit, share_memory
from hilo.frontends.torch.recording.plans import Exact, Plan
from hilo.frontends.torch.recording.programs import is_from_program
from hilo.frontends.torch.recording.refusals import is_refusal, may_clash, raise_as_eager
from hilo.frontends.torch.recording.symbols import Symbols
from hilo.frontends.torch.recording.tape import OFF_TAPE, Storage, Tape
from hilo.runtime.storing.cache import BoundedCache

_PLANS_KEPT = 1 << 15
_LISTS = (list, tuple, torch.Size)
_NUMBERS = frozenset([int, float, bool, complex, torch.SymInt, torch.SymFloat, torch.SymBool])
_UNPLANNED: Any = object()
_exact = lru_cache(1 << 10)(Exact)


class Untraceable(UnsupportedError):
    """The function's operators are not the same from call to call, or cannot be told from fake tensors."""

    def __init__(self, culprit: str, why: str, at: Location | None) -> None:
        super().__init__(f"hilo cannot compile {culprit}: {why}.", at=at)
        self.culprit = culprit
        self.node: torch.fx.Node | None = None
        """The call in Dynamo's graph that was being traced."""


class Recorder(ABC):
    """Subclasses say what their tensors are made of, and what becomes of an operator that cannot be lowered."""

    def __init__(self, symbols: Symbols, device: torch.device = private.CPU) -> None:
        self.tape = Tape()
        self.planner = Planner(symbols, device)
        self.geometry_of = self.planner.geometry_of
        self._plans = BoundedCache[Hashable, Plan | None](_PLANS_KEPT)
        self._vetted = BoundedCache[Hashable, None](_PLANS_KEPT)
        self._deriving: set[Operator] = set()

    @abstractmethod
    def locate(self, tensor: Tensor, operator: Operator) -> tuple[Storage, Geometry]:
        """Where an operand lies."""

    @abstractmethod
    def new_tensor(self, storage: Storage) -> Tensor:
        """A tensor of the storage's geometry."""

    @abstractmethod
    def view(self, operator: Operator, values: Sequence[Any]) -> Any:
        """Run an operator that changes only sizes, strides and offsets."""

    @abstractmethod
    def fall_back(self, operator: Operator, values: Sequence[Any]) -> Any:
        """Leave an operator to eager PyTorch."""

    @abstractmethod
    def recording(self) -> AbstractContextManager[Any]:
        """A context in which calls of operators come back to `call`."""

    @abstractmethod
    def random_key(self) -> Any:
        """The run-time scalar from which one call draws its random bits."""

    @abstractmethod
    def source(self) -> Location | None:
        """The user's line that is being recorded."""

    @abstractmethod
    def describe_number(self, number: Any, may_vary: bool, scalars: list[Any]) -> Hashable:
        """`Varying`, with the number added to `scalars`; or else `exactly(number)`."""

    def may_open(self, operator: Operator) -> bool:
        """Whether the calls that its kernel makes may be recorded in its place."""
        return True

    def call(self, operator: Operator, values: Sequence[Any]) -> Any:
        if operator.lowered is not None:
            storages: list[Storage] = []
            scalars: list[Any] = []
            description = self.describe(operator, values, operator.lowering.runtime_scalars, storages, scalars)
            if (plan := self.plan(operator, description, scalars)) is not None:
                return self.record(plan, values, storages, scalars)
        if operator.is_view and not operator.implicit_kernel:
            return self.view(operator, values)
        return self._derive(operator, values)

    def plan(self, operator: Operator, description: tuple[Any, ...], scalars: Sequence[Any]) -> Plan | None:
        key = operator, description, torch.get_default_dtype(), self.planner.is_sharded
        plan = self._plans.get(key, _UNPLANNED)
        if plan is _UNPLANNED:
            plan = self._plans.keep(key, self.planner.plan(operator, description, scalars))
        return plan

    def describe(
        self, operator: Operator, values: Sequence[Any], varying: Any, storages: list[Storage], scalars: list[Any]
    ) -> tuple[Any, ...]:
        """All that decides a call's HLO. `varying` holds the positions at which a number need not."""
        description: list[Any] = []
        for position, value in enumerate(values):
            if isinstance(value, Tensor):
                storage, value = self.locate(value, operator)
                storages.append(storage)
            elif type(value) in _NUMBERS:
                value = self.describe_number(value, position in varying, scalars)
            elif value is not None and isinstance(value, _LISTS):
                inner = range(len(value)) if position in varying else ()
                value = self.describe(operator, value, inner, storages, scalars)
            description.append(value)
        return tuple(description)

    def record(self, plan: Plan, values: Sequence[Any], storages: list[Storage], scalars: list[Any]) -> Any:
        tape = self.tape
        step = plan, *[tape.admit(storage) if storage.slot == OFF_TAPE else storage.slot for storage in storages]
        if plan.writes and len(set(step)) < len(step):
            self._vet(plan.operator, values)
        tape.steps.append(step)
        tape.sources.append(self.source())
        tape.scalars += scalars
        if plan.checks:
            tape.may_raise = True
        for _ in range(plan.random_keys):
            tape.scalars.append(self.random_key())
        for i in plan.writes:
            storages[i].slot = tape.slots
            tape.slots += 1
        results: list[Tensor | None] = []
        for geometry in plan.results:
            results.append(geometry and self.new_tensor(Storage(geometry, None, tape.slots)))
            tape.slots += geometry is not None
        if plan.is_single and not plan.operator.written:
            return results[0]
        return plan.operator.result(values, plan.pack(results))

    def _derive(self, operator: Operator, values: Sequence[Any]) -> Any:
        """Compute an operator from others. One that leads back to itself cannot be."""
        if operator.implicit_kernel and (operator.is_view or not decomposition(operator.overload)):
            with self.recording():
                return self._run(operator.implicit_kernel, operator, values)
        if operator not in self._deriving:
            try:
                self._deriving.add(operator)
                for derivation in self._derivations(operator):
                    if (result := self._attempt(derivation, operator, values)) is not NotImplemented:
                        return result
            finally:
                self._deriving.discard(operator)
        return self.fall_back(operator, values)

    def _derivations(self, operator: Operator) -> Iterator[Callable[[Operator, Sequence[Any]], Any]]:
        if operator.functional and operator.functional not in self._deriving:
            yield self._write_back
        if decomposition(operator.overload):
            yield self._decompose
        if self.may_open(operator) and (
            kernel := operator.implicit_kernel or private.explicit_kernel(operator.overload)
        ):
            yield lambda operator, values: self._run(kernel, operator, values)

    def _attempt(self, derivation: Callable[..., Any], operator: Operator, values: Sequence[Any]) -> Any:
        try:
            with self.recording():
                return derivation(operator, values)
        except Exception as error:
            if isinstance(error, Untraceable) and not operator.written:
                return NotImplemented  # Its parts read a value, but as a whole it may not need to.
            if isinstance(error, HiloError | MemoryError) or is_from_program(error) or is_refusal(error):
                raise
            return NotImplemented  # Eager will say what is wrong with the call, if anything is.

    def _run(self, function: Callable[..., Any], operator: Operator, values: Sequence[Any]) -> Any:
        args, kwargs = operator.unbind(values)
        return function(*args, **kwargs)

    def _decompose(self, operator: Operator, values: Sequence[Any]) -> Any:
        """Decompositions give eager's values, but may differ in types, strides and what shares memory."""
        function = decomposition(operator.overload)
        assert function
        if operator.written:
            return self._run(function, operator, values)
        _, example = self.planner.example(operator, self.describe(operator, values, (), [], []), ())
        result = self._run(function, operator, values)
        if result is NotImplemented:
            return result
        taken = list(tensors_in(values))

        def conform(x: Any, like: Any) -> Any:
            if isinstance(like, list | tuple):
                return type(like)(map(conform, x, like)) if type(like) in _LISTS else tuple(map(conform, x, like))
            if not isinstance(x, Tensor) or not isinstance(like, Tensor):
                return x
            if self.geometry_of(x) != self.geometry_of(like) or share_memory([x], taken):
                fresh = self.new_tensor(Storage(self.geometry_of(like)))
                x = fresh.copy_(x) if fresh.numel() else fresh
            taken.append(x)
            return x

        return conform(result, example)

    def _write_back(self, operator: Operator, values: Sequence[Any]) -> Any:
        """Call the functional form, and copy its last results into the arguments that this form writes."""
        twin = operator.functional
        assert twin
        returned = twin(operator.functional_arguments(values))
        results = list(returned) if len(twin.returns) > 1 else [returned]
        positions = operator.outs or operator.written
        fresh, written = results[: -len(positions)], list(tensors_in(results[-len(positions) :]))
        destinations = operator.destinations(values, positions)
        if not fit(written, destinations, resizing=bool(operator.outs)):
            raise Declined
        natural = tensors_in(values) if "dtype" in twin.names else written  # The twin is told the type of `out`.
        converts = any(x.dtype != to.dtype for x, to in zip(natural, destinations))
        self._vet(operator, values, converts)
        for destination, value in zip(destinations, written):
            assign_out(destination, value, self.geometry_of(value))
        return operator.result(values, fresh)

    def _vet(self, operator: Operator, values: Sequence[Any], converts: bool = False) -> None:
        """Raise eager's error if a call may not write where it does."""
        operands = [self.locate(x, operator) for x in tensors_in(values)]
        numbers: dict[Storage, int] = {}
        key = operator, converts, *[(numbers.setdefault(storage, len(numbers)), where) for storage, where in operands]
        if key not in self._vetted:
            if converts or may_clash(operator, values, operands):
                raise_as_eager(operator, values, operands)
            self._vetted.keep(key, None)


def assign_out(out: Tensor, value: Tensor, geometry: Geometry) -> None:
    """An `out` tensor of the wrong shape takes the value's, and its strides."""
    if out.shape != value.shape:
        out.resize_(value.shape)
        if geometry.is_dense:
            out.as_strided_(value.shape, value.stride())
    out.copy_(value)


def refuse_if_strict(cause: str, at: Location | None) -> None:
    if settings.strict():
        advice = "HILO_STRICT is set; without it, this runs in eager PyTorch and is counted in hilo.metrics()."
        raise UnsupportedError(cause, at=at, hint=advice)


def exactly(number: complex) -> Hashable:
    return number if type(number) is int else _exact(type(number), repr(number))  # type: ignore[arg-type]

"""Records the operators that a function calls on fake CPU tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hilo.errors import Location
from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings import Declined, Lowering
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.frontends.torch.recording.memory import as_array, view_of, whole_storage
from hilo.frontends.torch.recording.operators import Operator, operator_of, tensors_in
from hilo.frontends.torch.recording.plans import Plan, Varying, is_supported
from hilo.frontends.torch.recording.programs import needed, substitute
from hilo.frontends.torch.recording.recorder import Recorder, Untraceable, exactly, refuse_if_strict
from hilo.frontends.torch.recording.sources import calling_line
from hilo.frontends.torch.recording.strided import Content
from hilo.frontends.torch.recording.symbols import Symbols
from hilo.frontends.torch.recording.tape import OFF_TAPE, Replay, Storage, storage_of
from hilo.frontends.torch.tracing.eager_calls import eager_call, lend
from hilo.hlo import ops
from hilo.hlo.builder import Builder
from hilo.hlo.dims import Dim
from hilo.hlo.dtypes import DType
from hilo.hlo.indexing import operations_in
from hilo.hlo.literal import Literal
from hilo.hlo.module import Instruction, post_order
from hilo.reference.interpreter import evaluate

aten: Any = torch.ops.aten
_LARGEST_SIZE = 2**31 - 1
_COLLECTIVES = ("c10d", "_c10d_functional", "_dtensor")
RANDOM_KEY = object()
"""Among the tape's scalars, stands for a number to be drawn at each call."""


class _Mode(private.PlainDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return private.CPU
        if any(kind is not private.FakeTensor and hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # The subclass goes first, and calls operators on the tensors that it wraps.
        return self.tracer.dispatch(func, args, kwargs or {})


class Tracer(Recorder):
    """With `may_capture`, real tensors that the function uses become constants that share their memory.

    `native_calls` are rules to try for an operator before it is left to eager.
    """

    def __init__(
        self,
        symbols: Symbols | None = None,
        may_capture: bool = True,
        device: torch.device = private.CPU,
        native_calls: Mapping[Any, Lowering] = {},
    ) -> None:
        self._may_capture, self._native_calls = may_capture, native_calls
        self.symbols = symbols or Symbols()
        super().__init__(self.symbols, device)
        self._protected: set[int] = set()
        self.replay = Replay(self.tape, self.symbols.assume, self._protected)
        self.line: Location | None = None
        self.device = device
        """Where the tensors are that the fake ones stand for."""
        self._fake_mode, self._mode = self.planner.fake_mode, _Mode(self)
        self._captured: dict[int, tuple[Tensor, Tensor]] = {}
        self._constant_storages: dict[torch.UntypedStorage, Tensor] = {}
        self.checkpoints: list[set[Instruction]] = []
        """The instructions of each checkpointed call. One that encloses others comes after them."""

    @contextmanager
    def tracing(self, whole_composites: bool = False) -> Iterator[None]:
        """With `whole_composites` autograd is left out, and with it the splitting up of operators such as `linear`."""
        with (
            private.below_autograd() if whole_composites else nullcontext(),
            private.faking(self._fake_mode),
            self._mode,
        ):
            yield

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        self.replay.catch_up()
        outside = self.replay.values()
        yield
        self.replay.catch_up()
        self.checkpoints.append(set(post_order(self.replay.values()[len(outside) :], known=outside)))

    def input(self, geometry: Geometry, is_protected: bool = False) -> Tensor:
        """A tensor on a new storage, whose memory is given when the program runs.

        If it `is_protected`, writes to it are skipped once a check has failed.
        """
        if is_protected:
            self._protected.add(self.tape.slots)
        return self._admitted(geometry, torch.empty(0))

    def holding(self, value: Instruction, like: Geometry) -> Tensor:
        """A new tensor with this value. It has the strides of `like`, if those are dense."""
        plain = Geometry(like.dtype, like.sizes, like.strides)
        storage = Storage(plain if plain.is_dense else Geometry.contiguous(like.dtype, like.sizes))
        self.replay.assign(self.tape.admit(storage), Content(value, storage.geometry))
        return self.new_tensor(storage)

    def alias(self, owner: Tensor, geometry: Geometry) -> Tensor:
        """Another tensor on the storage of `owner`."""
        with self._fake_mode:
            return view_of(owner, geometry.map(self.symbols.number))

    def value_of(self, fake: Tensor, view: Geometry | None = None) -> Instruction:
        """What a tensor holds now, or what another view of its storage does."""
        storage = storage_of(fake)
        slot = self.tape.admit(storage) if storage.slot == OFF_TAPE else storage.slot
        self.replay.catch_up()
        return self.replay.read(slot, view or self.geometry_of(fake))

    def constants(self, named: Iterable[tuple[str, Tensor]] = ()) -> dict[Instruction, Instruction]:
        """The values of the placeholders that stand for real tensors, some of which may be `named`."""
        names = {
            tensor.data_ptr(): name
            for name, tensor in named
            if is_supported(tensor) and not private.wraps_tensors(tensor)
        }
        self.replay.catch_up()
        steps = ((self.replay.inputs[slot], memory) for slot, memory in self.tape.inputs.items() if memory.numel())
        return {x: constant(memory, x, names.get(memory.data_ptr(), "")) for x, memory in steps}

    def dispatch(self, overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(overload, private.HigherOrderOperator):
            if factors := private.integer_product_in(overload, args):
                return self.dispatch(aten._int_mm.default, factors, {})
            raise Untraceable(overload.name(), "it is a higher-order operator", self.source())
        if overload is aten.lift_fresh.default:  # The data of `torch.tensor(...)`.
            return args[0] if isinstance(args[0], private.FakeTensor) else self._constant(args[0])
        operator = operator_of(overload)
        values = operator.bind(args, kwargs)
        if not all(isinstance(x, private.FakeTensor) for x in tensors_in(values)):
            values = private.tree_map_only(Tensor, self.capture, values)
        if elsewhere := [x for x in values if isinstance(x, torch.device) and x.type != "cpu"]:
            if any(x not in (self.device, torch.device(self.device.type)) for x in elsewhere):
                raise Untraceable(operator.name, "its result is not on the CPU", self.source())
            values = [private.CPU if isinstance(x, torch.device) else x for x in values]
        if overload is aten._local_scalar_dense.default:
            return self._known_value(values[0])
        if operator.namespace == "c10d":  # Their schemas do not say what they write.
            return self.fall_back(operator, values)
        if operator.is_query and not operator.implicit_kernel:
            return self._on_fakes(operator, values)
        return self.call(operator, values)

    def capture(self, tensor: Tensor) -> Tensor:
        """The fake tensor that stands for a real one."""
        if isinstance(tensor, private.FakeTensor):
            return tensor
        if not self._may_capture:
            raise Untraceable("a tensor that is not an input of its graph", "it may change unseen", self.source())
        if id(tensor) not in self._captured:
            self.stand_in_for(tensor, self._constant(tensor))
        return self._captured[id(tensor)][1]

    def stand_in_for(self, real: Tensor, fake: Tensor) -> None:
        self._captured[id(real)] = real, fake

    def locate(self, tensor: Tensor, operator: Operator) -> tuple[Storage, Geometry]:
        return storage_of(tensor), self.geometry_of(tensor)

    def new_tensor(self, storage: Storage) -> Tensor:
        tensor = self.planner.fake(storage.geometry)
        tensor.untyped_storage().hilo = storage  # type: ignore[attr-defined]
        return tensor

    def view(self, operator: Operator, values: Sequence[Any]) -> Any:
        if operator.namespace == "aten" and not (operator.written or self.symbols.shape_env):
            result = private.fake_views(self._fake_mode, lambda: operator(values))
        else:
            result = self._on_fakes(operator, values)
        if not all(hasattr(x.untyped_storage(), "hilo") for x in tensors_in([result])):
            raise Untraceable(operator.name, "its result lies in memory that hilo has not seen", self.source())
        return result

    def may_open(self, operator: Operator) -> bool:
        """Dynamo guards nothing that a custom operator reads."""
        return self._may_capture or not private.is_custom_op(operator.overload)

    def fall_back(self, operator: Operator, values: Sequence[Any]) -> Any:
        if operator.namespace.startswith(_COLLECTIVES):  # Its result would be read before it had arrived.
            raise Untraceable(operator.name, "HLO has no such collective", self.source())
        example = operator.fresh(self._on_fakes(operator, values))
        results = private.tree_leaves(example)
        if not all(x is None or (isinstance(x, Tensor) and is_supported(x)) for x in [*results, *tensors_in(values)]):
            raise Untraceable(operator.name, "HLO has no type for one of its values", self.source())

        def record(build: Callable[..., Any], arguments: Sequence[Any]) -> Any:
            storages: list[Storage] = []
            description = self.describe(operator, arguments, (), storages, [])
            return self.record(Plan(operator, description, example, self.geometry_of, build), values, storages, [])

        if call := self._native_calls.get(operator.overload):
            with suppress(Declined):
                return record(call, values)
        refuse_if_strict(f"hilo cannot compile {operator}.", self.source())
        loans = lend([self.locate(x, operator) for x in tensors_in(values)], self.device)
        build = eager_call(
            operator, loans, list(map(self.geometry_of, tensors_in(results))), self.source(), self.device
        )
        passed = (loan.passed for loan in loans)
        return record(build, private.tree_map_only(Tensor, lambda x: self.alias(x, next(passed)), values))

    def recording(self) -> AbstractContextManager[Any]:
        return self._mode

    def random_key(self) -> Any:
        return RANDOM_KEY

    def source(self) -> Location | None:
        return self.line or calling_line()

    def describe_number(self, number: Any, may_vary: bool, scalars: list[Any]) -> Hashable:
        match number:
            case torch.SymInt() if self._may_capture or self._fits_a_size(self.symbols.dim(number)):
                return self.symbols.dim(number)
            case torch.SymInt() | torch.SymFloat() if may_vary:
                scalars.append(number)
                return Varying(DType.S64 if isinstance(number, torch.SymInt) else DType.F64)
            case torch.SymInt():
                return int(number)
            case torch.SymFloat():
                return exactly(float(number))
            case torch.SymBool():
                return exactly(bool(number))
        return exactly(number)

    def _fits_a_size(self, dim: Dim) -> bool:
        """HLO reads a size as an s32, but Dynamo's symbols also stand for any integer that changes, such as a hash."""
        parts = dim, *(operation.left for operation in operations_in(dim))
        return all(self.symbols.assume(_LARGEST_SIZE - x) for part in parts for x in (part, -part))

    def _constant(self, tensor: Tensor) -> Tensor:
        with private.without_modes():
            if not (tensor.device in (private.CPU, self.device) and is_supported(tensor)):
                raise Untraceable(f"a {tensor.type()}", "it takes dense CPU tensors", self.source())
            geometry, whole, storage = Geometry.of(tensor), whole_storage(tensor), tensor.untyped_storage()
            if storage not in self._constant_storages:
                base = geometry if geometry.is_dense and geometry.count == whole.count else whole
                self._constant_storages[storage] = self._admitted(base, view_of(tensor, base.in_memory))
            return self.alias(self._constant_storages[storage], geometry)

    def _admitted(self, geometry: Geometry, memory: Tensor) -> Tensor:
        storage = Storage(geometry, memory)
        self.tape.admit(storage)
        return self.new_tensor(storage)

    def _on_fakes(self, operator: Operator, values: Sequence[Any]) -> Any:
        try:
            return operator(values)
        except private.UNKNOWABLE as error:
            raise Untraceable(operator.name, "fake tensors cannot tell what it gives", self.source()) from error

    def _known_value(self, fake: Tensor) -> Any:
        """The value of a tensor that is computed from constants alone."""
        with private.without_modes():
            value = self.value_of(fake)
            value = substitute([value], self.constants())[value]
        if self.symbols.has_sizes or needed([value], self.replay.builder.parameters):
            raise Untraceable("Tensor.item", "its value depends on the inputs", self.source())
        return evaluate(Builder().build("item", value), []).item()


def constant(memory: Tensor, placeholder: Instruction, name: str = "") -> Instruction:
    """A constant to stand for `placeholder`, that shares the memory from the tensor's first element on."""
    whole: Any = Geometry.contiguous(memory.dtype, placeholder.shape.dims)
    array = as_array(view_of(memory, whole._replace(offset=memory.storage_offset())))
    return replace(Builder(placeholder.source).emit(ops.Constant(Literal(array))), name=name)

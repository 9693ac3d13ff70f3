"""Every private torch API that hilo uses, so that a new release of torch can break one file only."""

import ctypes
import logging
import math
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dispatch.python import no_python_dispatcher as no_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    in_kernel_invocation_manager,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

_C: Any = torch._C
_Key = _C.DispatchKey
CPU = torch.device("cpu")

# Profiling


def profiler_span() -> Callable[[str], Any] | None:
    """While `torch.profiler` is recording, what makes a named range in its trace."""
    return _named_range if _C._autograd._profiler_enabled() else None


def _named_range(title: str) -> Any:
    return _C._profiler._RecordFunctionFast(f"hilo::{title}")


# Operators


def schema_of(overload: OpOverload) -> Any:
    return overload._schema


def registered_decomposition(overload: OpOverload) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(overload)


def _composite_kernel(overload: OpOverload, key: Any) -> Callable[..., Any] | None:
    name = overload.name()
    if _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key):
        return lambda *args, **kwargs: overload._op_dk(key, *args, **kwargs)
    return None


def implicit_kernel(overload: OpOverload) -> Callable[..., Any] | None:
    """The kernel of an operator that is nothing but other operators, to autograd too."""
    return _composite_kernel(overload, _Key.CompositeImplicitAutograd)


def explicit_kernel(overload: OpOverload) -> Callable[..., Any] | None:
    """The kernel, written in terms of other operators, that torch offers to every backend."""
    is_copy = torch.Tag.view_copy in overload.tags
    key = _Key.CompositeExplicitAutogradNonFunctional if is_copy else _Key.CompositeExplicitAutograd
    return _composite_kernel(overload, key)


def is_custom_op(overload: OpOverload) -> bool:
    """Whether `torch.library.custom_op` made it from a function that is not torch's, which may do anything."""
    definition = torch._library.custom_ops.OPDEFS.get(overload.name())
    return definition is not None and not str(getattr(definition._init_fn, "__module__", "")).startswith("torch.")


# Tensors


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which autograd takes this to be a view, or itself."""
    return tensor if tensor._base is None else tensor._base


version_of: Callable[[torch.Tensor], int] = attrgetter("_version")


def set_lazy_bits(tensor: torch.Tensor, conjugated: bool, negated: bool) -> None:
    _C._set_conj(tensor, conjugated)
    _C._set_neg(tensor, negated)


def has_python_dispatch(tensor: torch.Tensor) -> bool:
    return _C._dispatch_keys(tensor).has(_Key.Python)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it belongs to a transform such as `vmap`, or is of a subclass that wraps other tensors."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor) or is_traceable_wrapper_subclass(tensor)


def has_memory(tensor: torch.Tensor) -> bool:
    """Not so for a transform's wrapper, or for the zeros that autograd gives without storing them."""
    return _C._has_storage(tensor) and not tensor._is_zerotensor()


EXTENSION_PATH: str = _C.__file__
"""The library through which all of torch's native functions can be found."""

CAN_SWAP_MEMORY = hasattr(_C.StorageBase, "_swap_data_ptr_")


def copy_if_in_use(storage: Any) -> None:
    """Move a storage to memory of its own, if any tensor lies on it."""
    if _C._storage_Use_Count(storage._cdata) > 1:
        storage._swap_data_ptr_(storage.clone())


# Autograd


def unpack_hook() -> Callable[[Any], torch.Tensor] | None:
    """What will give back the tensors that are saved for a backward pass now, if not autograd itself."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[1]


def is_checkpointing(hook: Callable[..., Any] | None) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    was_tracing = _C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        _C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


class Batching(NamedTuple):
    """One level of `vmap`. `remove` makes its dimension a tensor's first, of size 1 if it has none; `add` undoes it."""

    remove: Callable[[torch.Tensor], torch.Tensor]
    add: Callable[[torch.Tensor], torch.Tensor]


def innermost_batching(tensors: Collection[torch.Tensor]) -> Batching | None:
    """Of `torch.vmap`, or of the older one behind `is_grads_batched`."""
    functorch = _C._functorch
    if level := max(map(functorch.maybe_get_level, filter(functorch.is_batchedtensor, tensors)), default=0):
        return Batching(
            lambda x: functorch._remove_batch_dim(x, level, 1, 0), lambda x: functorch._add_batch_dim(x, 0, level)
        )
    while tensors := list(filter(functorch.is_legacy_batchedtensor, tensors)):
        level += 1
        tensors = [torch._remove_batch_dim(x, level, 1, 0) for x in tensors]
    if not level:
        return None
    return Batching(lambda x: torch._remove_batch_dim(x, level, 1, 0), lambda x: torch._add_batch_dim(x, 0, level))


# Dispatch


class PlainDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or else the first call would import Dynamo, which takes seconds.


below_modes = _C._DisableTorchDispatch
below_autograd = _C._AutoDispatchBelowAutograd
"""A context in which composite operators arrive whole."""


@contextmanager
def without_modes(autocast: bool = False) -> Iterator[None]:
    """Hide what hilo does for itself from the user's modes, and unless `autocast` from that too."""
    has_modes = _C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch()
    modes = _disable_current_modes() if has_modes else nullcontext()
    with modes, _C.DisableTorchFunction(), nullcontext() if autocast else _C._DisableAutocast():
        yield


@contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(mode)
        if mode.shape_env:
            stack.enter_context(enable_python_dispatcher())  # The Python kernels keep more sizes symbolic.
        yield


@contextmanager
def quiet_fakes() -> Iterator[None]:
    """Fake tensors log every error of a meta kernel, though the caller will handle it."""
    logger = logging.getLogger(FakeTensor.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def fake_mode(shape_env: Any = None) -> FakeTensorMode:
    """As with Dynamo's, an ATen operator that has no meta kernel is tried on zeros."""
    mode = FakeTensorMode(shape_env=shape_env, allow_fallback_kernels=True, allow_non_fake_inputs=True)
    mode.cache_enabled = False  # Plans are cached, so it would mostly miss, and it grows for ever.
    return mode


def fake_tensor(mode: FakeTensorMode, geometry: Any) -> torch.Tensor:
    """A fake CPU tensor of a `Geometry`, on a storage of its own."""
    dtype, sizes, strides, offset, conjugated, negated = geometry
    with below_modes():
        if type(offset) is int and not offset:
            meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
        else:
            length = offset + 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides) if size != 0)
            meta = torch.empty(length, dtype=dtype, device="meta").as_strided(sizes, strides, offset).detach()
        set_lazy_bits(meta, conjugated, negated)
        return FakeTensor(mode, meta, CPU)


def fake_views(mode: FakeTensorMode, make: Callable[[], Any]) -> Any:
    """The views that `make` takes of fake tensors of known sizes. Eager's kernels are far quicker than the mode's."""
    with in_kernel_invocation_manager(mode):
        made = make()
    with below_modes():
        return tree_map_only(torch.Tensor, lambda x: x if isinstance(x, FakeTensor) else FakeTensor(mode, x, CPU), made)


UNKNOWABLE = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
    NotImplementedError,
)
"""What an operator raises on fake tensors when it needs real ones."""


# Dynamo's graphs


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def depends_on_data(node: torch.fx.Node) -> bool:
    """Whether it gives a number, or a tensor with a size, that Dynamo could not know."""
    return bool(node.meta.get("unbacked_bindings"))


def is_plain_example(example: torch.Tensor) -> bool:
    """Whether it stands for a tensor with memory, rather than for a subclass that wraps others."""
    return (isinstance(example, FakeTensor) or not has_python_dispatch(example)) and not example.is_meta


def is_buffer(node: torch.fx.Node) -> bool:
    """Whether an input of the graph is a registered buffer of a module."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    return getattr(getattr(source, "base", None), "member", None) == "_buffers"


def code_being_compiled() -> CodeType | None:
    context = torch._guards.TracingContext.try_get()
    return context.traced_code[0] if context and context.traced_code else None


RECOMPILE_LOG = logging.getLogger("torch._dynamo.convert_frame")


def name_in_log(code: CodeType) -> str:
    return f"'{code.co_name}' ({code.co_filename}:{code.co_firstlineno})"


def function_at_recompile_limit(record: Any) -> str:
    """Its `name_in_log`, if that is what the record is about."""
    return record.args[2] if str(record.msg).startswith("torch._dynamo hit config.") and len(record.args) > 2 else ""


def guard_signs_of_zeros() -> None:
    """Dynamo builds a float argument into its graph and guards on equality, which takes -0.0 for 0.0."""

    def same_signs(builder: Any, guard: Any) -> None:
        value = builder.get(guard)
        if any(type(x) is complex or (type(x) is float and x == 0) for x in tree_leaves(value)):
            text = repr(value)
            words = [f"repr({guard.name}) == {text!r}"]
            builder.get_guard_manager(guard).add_lambda_guard(lambda x: repr(x) == text, words, guard.user_stack)

    context = torch._guards.TracingContext.try_get()
    guards: Any = context.guards_context.dynamo_guards if context else []
    for guard in list(guards):
        if guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH") and guard.source.name in ("LOCAL", "GLOBAL"):
            guards.add(guard.originating_source.make_guard(same_signs))


def is_wrapped_number(node: torch.fx.Node) -> bool:
    """Whether an input of the graph is a Python number that Dynamo passes as a tensor."""
    return node.op == "placeholder" and getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which Dynamo will not try to compile, nor anything that it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_checkpoint(target: HigherOrderOperator) -> bool:
    return target.name() in ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def inlined_call(target: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]] | None:
    """The subgraph and its arguments, if `target` is a higher-order operator that only calls one."""
    if not isinstance(target, HigherOrderOperator):
        return None
    if target.name() == "wrap" or is_checkpoint(target):
        return args[0], args[1:]
    return (args[0], args[2:]) if target.name() == "invoke_subgraph" else None


def is_flex_attention(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) and target.name() == "flex_attention"


def plain_flex_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> Any:
    """Eager's definition of that operator, in terms of ordinary ones. Autocast applies to its operands alone."""
    from torch._higher_order_ops.flex_attention import sdpa_dense

    if torch.is_autocast_enabled("cpu") and query.dtype is not torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype("cpu")) for x in (query, key, value))
    with _C._DisableAutocast():
        return sdpa_dense(query, key, value, *rest)


def steers_dispatch(target: Any) -> bool:
    """Whether a function in a graph starts autocast, a backward pass or a transform such as vmap."""
    module = getattr(target, "__module__", None) or ""
    steering = ("torch.amp", "torch.autograd", "torch._functorch", "torch._C._functorch")
    return module.startswith(steering) or isinstance(target, HigherOrderOperator) or "autocast" in str(target)


# Symbolic numbers. Importing their machinery is slow, so only programs that have some do.


def new_shape_env() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)


def new_symbol(shape_env: Any, name: str, value: float) -> Any:
    """A SymInt for a size of at least 2, or a SymFloat."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    if isinstance(value, float):
        symbol = shape_env.create_unspecified_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
        return shape_env.create_symfloatnode(symbol, hint=value)
    symbol = shape_env.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=value)


def expression_of(number: Any) -> Any:
    """The SymPy expression of a SymInt, SymFloat or SymBool. A float stays a symbol: 0.0 would stand for -0.0 too."""
    return number.node._expr if isinstance(number, torch.SymFloat) else number.node.expr


def hint_of(number: Any) -> Any:
    """Its value in the call that is being traced."""
    return number.node.hint


def evaluate_expression(expression: Any, values: dict[Any, Any]) -> Any:
    """Evaluate on Python numbers or symbolic ones."""
    from torch.utils._sympy.interp import sympy_interp

    return sympy_interp(_arithmetic(), values, expression)


@cache
def _arithmetic() -> Any:
    """Torch's own gives SymPy's numbers for some operations, which its others refuse. And kernels may divide by 0."""
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    def divide(x: Any, y: Any) -> Any:
        return x * math.copysign(math.inf, y) if isinstance(y, int | float) and y == 0 else x / y

    class Arithmetic(PythonReferenceAnalysis):
        truediv = int_truediv = staticmethod(divide)
        reciprocal = staticmethod(lambda x: divide(1.0, x))
        square = staticmethod(lambda x: x * x)
        trunc_to_int = staticmethod(lambda x, dtype: math.trunc(x))

    return Arithmetic


def guards_of(shape_env: Any) -> list[Any]:
    asserted = (check for checks in shape_env.deferred_runtime_asserts.values() for check in checks)
    return [guard.expr for guard in (*shape_env.guards, *asserted)]


def replaced_symbols(shape_env: Any) -> set[Any]:
    """The symbols that turned out to equal something else."""
    return set(shape_env.replacements)


# Export


def tree_children(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """One level of a pytree, and what builds its like from other children. None for a leaf."""
    pytree = torch.utils._pytree
    if not (node := pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))):
        return None
    children, context = node.flatten_fn(value)
    return list(children), lambda others: node.unflatten_fn(others, context)


@contextmanager
def exporting() -> Iterator[None]:
    """Libraries take the paths that suit a trace, compiled functions run as written, and autocast keeps no casts."""
    compiler: Any = torch.compiler
    flags, had_cache = (compiler._is_compiling_flag, compiler._is_exporting_flag), torch.is_autocast_cache_enabled()
    with compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        compiler._is_compiling_flag = compiler._is_exporting_flag = True
        torch.set_autocast_cache_enabled(False)
        try:
            yield
        finally:
            compiler._is_compiling_flag, compiler._is_exporting_flag = flags
            torch.set_autocast_cache_enabled(had_cache)


class DynamicDimension(NamedTuple):
    """`factor * name + offset`, with the range of `name`. A hint such as `Dim.AUTO` has a `kind` but no name."""

    kind: str
    name: str
    least: int
    most: int | None
    factor: int = 1
    offset: int = 0


def dynamic_dimension(spec: Any) -> DynamicDimension | None:
    from torch.export.dynamic_shapes import Dim, _DimHint

    if not isinstance(spec, Dim | _DimHint):
        return None
    root: Any = getattr(spec, "root", spec)
    least, most = root.min or 0, root.max if isinstance(root.max, int) else None
    if isinstance(spec, _DimHint):
        return DynamicDimension(spec.type.name, "", least, most)
    size = getattr(spec, "fn", lambda n: n)
    return DynamicDimension("DYNAMIC", root.__name__, least, most, size(1) - size(0), size(0))


def check(condition: Any) -> None:
    """Take a symbolic condition to hold, and keep it among the guards."""
    torch._check(condition)


def assertion_kind(overload: Any) -> str | None:
    """Whether an operator asserts a "tensor" or a "number", or is a "hint" to compilers."""
    name = overload.name().removeprefix("aten::").partition(".")[0]
    if name in ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size"):
        return "hint"
    return {"_assert_async": "tensor", "_assert_scalar": "number"}.get(name)


def new_unknown(shape_env: Any, dtype: torch.dtype) -> Any:
    """A symbolic number with no example."""
    with shape_env.ignore_fresh_unbacked_symbols():
        if dtype is torch.bool:
            return shape_env.create_unbacked_symbool()
        return shape_env.create_unbacked_symfloat() if dtype.is_floating_point else shape_env.create_unbacked_symint()


def unknown_value_error() -> type[Exception]:
    """What asking about one raises."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode


def keywords_of(program: Any) -> list[str]:
    """The names of an exported program's keyword arguments, in the order of its inputs."""
    return program.call_spec.in_spec.child(1).context


def module_of(program: Any) -> Any:
    """An exported program as a module that does not check its inputs, which would fix their sizes."""
    module = program.module(check_guards=False)
    module.validate_inputs = False
    return module


# Collectives

FUNCTIONAL_COLLECTIVES = torch.ops._c10d_functional


def ranks_of(group: Any) -> list[int]:
    """The global ranks of a process group, which may be given by its name or as the dispatcher holds it."""
    if isinstance(group, str):
        group = _C._distributed_c10d._resolve_process_group(group)
    elif isinstance(group, torch.ScriptObject):
        group = _C._distributed_c10d.ProcessGroup.unbox(group)
    return torch.distributed.get_process_group_ranks(group)


def finished_work(result: Any) -> Any:
    """A `Work`, as the dispatcher holds one, whose future has this result."""
    future = torch.futures.Future[Any]()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def wait_for(work: Any) -> None:
    """One that the dispatcher holds."""
    _C._distributed_c10d.Work.unbox(work).wait()


def past_backend_select(overload: OpOverload, keys: Any, args: Sequence[Any]) -> Any:
    return overload.redispatch(keys & _C._dispatch_keyset_full_after(_Key.BackendSelect), *args)


def before_group_shutdown(hook: Callable[[], None]) -> None:
    group_class = _C._distributed_c10d.ProcessGroup
    shutdown = group_class.shutdown

    def hooked(group: Any) -> None:
        hook()
        shutdown(group)

    group_class.shutdown = hooked


def default_backend_for(device: str) -> None:
    """Gloo serves it. Given no backend, torch would serve the accelerator alone, and so no longer the CPU or a GPU."""
    c10d: Any = torch.distributed.distributed_c10d
    c10d.Backend.default_device_backend_map[device] = "gloo"
    c10d.Backend.backend_capability["gloo"].append(device)
    configure = c10d.BackendConfig.__init__

    def as_without_it(config: Any, backend: str) -> None:
        if backend == c10d.Backend.UNDEFINED:
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and c10d.is_nccl_available() else "gloo"
        configure(config, backend)

    c10d.BackendConfig.__init__ = as_without_it


def wraps_tensors(x: Any) -> bool:
    """Whether it is of a subclass that says which dense tensors it is made of, as torchao's weights do."""
    return getattr(x, "layout", None) is torch.strided and is_traceable_wrapper_subclass(x)


def is_unwrapped_parameter(node: torch.fx.Node) -> bool:
    """Whether an input of a graph from `through_aot_autograd` is a parameter, or a part of one."""
    return node.meta.get("hilo_is_parameter", False)


def through_aot_autograd(
    module: Any, inputs: Sequence[Any], compile_forward: Callable[[Any], Any], compile_backward: Callable[[Any], Any]
) -> Any:
    """Have AOTAutograd unwrap tensor subclasses, and compile its graphs as if they were Dynamo's."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    parameters = {i for i, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)}

    def is_parameter(origin: Any) -> bool:
        return is_parameter(origin.base) if hasattr(origin, "attr") else getattr(origin, "idx", None) in parameters

    def compiler(compile_plain: Callable[[Any], Any], plain: Any, _: Any) -> Any:
        for node in plain.graph.nodes:
            node.meta["example_value"] = node.meta.get("val")
            node.meta["hilo_is_parameter"] = is_parameter(node.meta.get("desc"))
        return make_boxed_func(torch.no_grad()(compile_plain(plain)))

    forward, backward = partial(compiler, compile_forward), partial(compiler, compile_backward)
    return aot_autograd(fw_compiler=forward, bw_compiler=backward)(module, inputs)


def integer_product_in(overload: Any, args: Sequence[Any]) -> Sequence[Any] | None:
    """The factors, if this is the higher-order operator `out_dtype` standing for `_int_mm`."""
    is_product = overload.name() == "out_dtype" and tuple(args[:2]) == (torch.ops.aten.mm.default, torch.int32)
    return args[2:] if is_product and all(x.dtype is torch.int8 for x in args[2:]) else None


# The device

DEVICE_KEY, AUTOGRAD_KEY, AUTOCAST_KEY = "PrivateUse1", "AutogradPrivateUse1", "AutocastPrivateUse1"
SPARSE_KEY = "SparsePrivateUse1"
SPARE_AUTOCAST_KEY = "AutocastHPU"
"""For fake tensors that stand for a GPU's. torch itself registers nothing under it."""
SPARE_DEVICE_TYPE = int(_C._autograd.DeviceType.PrivateUse1)
_CPU_KEYS = _C.DispatchKeySet(_Key.CPU)
new_storage = _C._construct_storage_from_data_pointer


def claim_spare_device(name: str, module: Any) -> None:
    class Guard(_C._acc.DeviceGuard):
        type_ = repeat(_C._autograd.DeviceType.PrivateUse1).__next__  # A lambda could be interrupted by Ctrl-C.

    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, module, device_guard=Guard())
    # `torch.accelerator` would put these to an allocator in C++, and raise or crash for want of one.
    _C._accelerator_isAllocatorInitialized = module.is_initialized
    _C._accelerator_emptyCache = module.empty_cache
    _C._accelerator_emptyHostCache = lambda: None
    _C._accelerator_getDeviceStats = module.memory_stats
    _C._accelerator_resetPeakStats = module.reset_peak_memory_stats
    _C._accelerator_resetAccumulatedStats = module.reset_accumulated_memory_stats
    _C._accelerator_getMemoryInfo = module.mem_get_info
    _C._accelerator_getDeviceCapability = module.get_device_capability
    _C._accelerator_synchronizeDevice = module.synchronize


def hide_from_data_parallel(name: str) -> None:
    """`nn.DataParallel` would move a CPU model to the accelerator, and then scatter by CUDA's means."""
    module: Any = sys.modules[torch.nn.DataParallel.__module__]
    choose = module._get_available_device_type
    module._get_available_device_type = lambda: None if (kind := choose()) == name else kind


class NativeObject(NamedTuple):
    """A C++ object, at 0 if it cannot be found, and its virtual methods in the order of their table."""

    address: int
    methods: list[str]


def spare_guard() -> NativeObject:
    registry = _native_symbol("_ZN3c104impl26device_guard_impl_registryE")
    address = registry and (ctypes.c_size_t * (SPARE_DEVICE_TYPE + 1)).from_address(registry)[-1]
    return NativeObject(address, _virtual_methods("c10/core/impl/DeviceGuardImplInterface.h"))


def spare_hooks() -> NativeObject:
    getter = _native_symbol("_ZN2at6detail19getPrivateUse1HooksEv")
    address = getter and ctypes.CFUNCTYPE(ctypes.c_size_t)(getter)()
    return NativeObject(address, _virtual_methods("ATen/detail/AcceleratorHooksInterface.h"))


def cpu_allocator_getter() -> int:
    """The address of a function that gives the CPU's allocator, or 0."""
    return _native_symbol("_ZN3c1015GetCPUAllocatorEv")


def cpu_generator_maker() -> int:
    """The address of a function from a seed to a new generator, or 0."""
    return _native_symbol("_ZN2at6detail18createCPUGeneratorEm") or _native_symbol(
        "_ZN2at6detail18createCPUGeneratorEy"
    )


def _native_symbol(name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(_C.__file__), name, 0), ctypes.c_void_p).value or 0


def _virtual_methods(header: str) -> list[str]:
    """From torch's own header. A destructor has two places in the table."""
    file = Path(torch.__file__).parent / "include" / header
    text = file.read_text(encoding="utf-8") if file.exists() else ""
    names = re.findall(r"^\s*virtual [^(]*?(~?\w+)\(", text, re.MULTILINE)
    return [place for name in names for place in [name] * (2 if name.startswith("~") else 1)]


def spare_device_name() -> str | None:
    name = _C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def device_tensor(storage: torch.UntypedStorage, geometry: Any) -> torch.Tensor:
    dtype, sizes, strides, offset, conjugated, negated = geometry
    tensor = _C._acc.create_empty_tensor((), dtype)
    set_storage(tensor, storage, offset, sizes, strides)
    if conjugated or negated:
        set_lazy_bits(tensor, conjugated, negated)
    return tensor


def _row_major_by_swapping(storage: torch.UntypedStorage, geometry: Any) -> torch.Tensor:
    tensor = _C._acc.create_empty_tensor(geometry.sizes, geometry.dtype)
    tensor.untyped_storage()._swap_data_ptr_(storage)
    return tensor


row_major_device_tensor = _row_major_by_swapping if CAN_SWAP_MEMORY else device_tensor
"""A tensor that takes over a storage's address and size. Swapping them is three times quicker, but new in torch."""


def cpu_kernel(overload: OpOverload) -> Callable[..., Any]:
    """It runs whatever the tensors' device, which is safe if it never touches an element."""
    return partial(overload._handle.redispatch_boxed, _CPU_KEYS)


def sparse_cpu_kernel(overload: OpOverload) -> Callable[..., Any]:
    return partial(overload._handle.redispatch_boxed, _C.DispatchKeySet(_Key.SparseCPU))


set_storage = cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)


def aten_operators_with(*keys: str) -> list[str]:
    """The names, such as `add.Tensor`, of the operators that have a kernel of their own for one of these keys."""
    names = {name for key in keys for name in _C._dispatch_get_registrations_for_dispatch_key(key)}
    return sorted(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


def aten_operator(name: str) -> OpOverload:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def returns_view(name: str) -> bool:
    """Read from the schema alone, which is far quicker than making the operator's Python object."""
    packet, _, overload = name.partition(".")
    infos = (argument.alias_info for argument in _C._get_schema(f"aten::{packet}", overload).arguments[:1])
    return any(info and not info.is_write for info in infos)


_PLAIN_KEYS = (
    _C.DispatchKeySet(_Key.PrivateUse1).add(_Key.AutogradPrivateUse1).add(_Key.ADInplaceOrView).add(_Key.BackendSelect)
).raw_repr()


def is_plain_call(keys: Any) -> bool:
    """Whether nothing lies between autograd and the device: no mode, subclass, transform or lazy conjugation."""
    return not keys.raw_repr() & ~_PLAIN_KEYS


backward_pass_number: Callable[[], int] = _C._current_graph_task_id
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
"""Whether the backward pass that is running may be run again."""


def will_run(node: Any) -> bool:
    """Whether the current backward pass needs this node of autograd's."""
    return _C._will_engine_execute_node(node)


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_recomputing() -> bool:
    """Whether a backward pass is repeating part of the forward one, as either kind of checkpointing does."""
    if not torch.is_grad_enabled():
        return False
    is_custom = isinstance(_C._current_autograd_node(), torch.autograd.function.BackwardCFunction)
    return is_custom or is_checkpointing(unpack_hook())


def attention_backends() -> list[Any]:
    """Those that `sdpa_kernel` has left enabled."""
    return torch.nn.attention._cur_sdpa_kernel_backends()


def is_forward_mode_on() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def without_key(name: str) -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(getattr(_Key, name)))


@contextmanager
def with_key(name: str) -> Iterator[None]:
    """Operators on any tensor go through that dispatch key."""
    key = getattr(_Key, name)
    with _C._IncludeDispatchKeyGuard(key), _C._SetExcludeDispatchKeyGuard(key, False):
        yield


@contextmanager
def only_autocast_of(device: str, dtype: torch.dtype) -> Iterator[None]:
    """Unlike `torch.autocast`, it needs no such device, and it works inside a kernel."""
    before, nothing = torch.get_autocast_dtype(device), _C.DispatchKeySet(_Key.Undefined)
    with _C._ForceDispatchKeyGuard(_C.DispatchKeySet(_Key.BackendSelect), nothing), _C._DisableAutocast():
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, dtype)
        try:
            yield
        finally:
            torch.set_autocast_dtype(device, before)


def allow_storage_subclasses() -> None:
    """Copying a tensor deeply insists, for no reason that holds here, on the exact class of its storage."""
    typed: Any = torch.storage.TypedStorage
    wrap = typed._new_wrapped_storage

    def wrap_any(self: Any, storage: torch.UntypedStorage) -> Any:
        is_exact = type(storage) is torch.UntypedStorage
        return wrap(self, storage) if is_exact else typed(wrap_storage=storage, dtype=self.dtype, _internal=True)

    typed._new_wrapped_storage = wrap_any


def construct_storages_with(make: Callable[..., torch.UntypedStorage | None]) -> None:
    """Let `make` answer `torch.UntypedStorage(...)` first. torch would crash on a device that has no allocator."""
    storage_class: Any = torch.UntypedStorage

    def construct(cls: Any, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
        made = make(cls, *args, **kwargs)
        return _C.StorageBase.__new__(cls, *args, **kwargs) if made is None else made

    storage_class.__new__ = construct


def print_through(change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Have the elements of every tensor formatted from `change(tensor)`."""
    formatted = torch._tensor_str._tensor_str
    torch._tensor_str._tensor_str = lambda self, indent: formatted(change(self), indent)

"""Calls a custom-call target, native or Python, on logical values."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from hilo.errors import ArgumentError, HiloError, UnsupportedError
from hilo.hlo import ops
from hilo.hlo.module import Instruction
from hilo.hlo.registry import NATIVE_SIGNATURE, NativeTarget, Target, find_target, fitted_to
from hilo.hlo.shape import Shape
from hilo.reference.memory import address_of, from_memory, to_memory
from hilo.reference.values import TOKEN_VALUE, Array, Value, flatten, sizes_of, unflatten


def registered_host(node: Instruction, operands: Sequence[Value]) -> Value:
    """The host of a program that has no executable around it: it knows the registry and nothing else."""
    if not isinstance(node.op, ops.CustomCall):
        raise UnsupportedError(f"{node.op.name} needs a host, which only an executable has.", at=node.source)
    return call_target(find_target(node.op.custom_call_target, node.source), node, operands)


def call_target(target: Target, node: Instruction, operands: Sequence[Value], copy: bool = True) -> Value:
    """The target may write the operands that its results alias. With `copy` it gets copies, and so does the caller."""
    assert isinstance(node.op, ops.CustomCall)
    target = fitted_to(node, target)
    if isinstance(target, NativeTarget):
        return _call_native(target, node, node.op, operands)
    lent = tuple(map(_lend, operands))
    if node.op.output_to_operand_aliasing:
        shapes, given, leaves = Shape.tuple_of(x.shape for x in node.operands), flatten(tuple(operands)), flatten(lent)
        for _, donor in node.op.aliased_leaves(shapes):
            if leaves[donor] is not None:
                leaves[donor] = np.array(given[donor]) if copy else given[donor]
        lent = unflatten(shapes, iter(leaves))
    returned = target(node.op, *lent)
    return accept_value(returned, node.shape, f"the result of {node.op.custom_call_target!r}", node, copy)


def _lend(value: Value) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_lend, value))
    if value.dtype == TOKEN_VALUE.dtype:
        return None
    lent = np.asarray(value).view()
    lent.flags.writeable = False
    return lent


def accept_value(value: Any, shape: Shape, what: str, node: Instruction, copy: bool = True) -> Value:
    """A value from the user's code, having checked that it has `shape`."""
    if shape.is_tuple:
        elements = () if value is None else value
        if isinstance(elements, tuple | list) and len(elements) == len(shape.elements):
            return tuple(accept_value(x, element, what, node, copy) for x, element in zip(elements, shape.elements))
        raise ArgumentError(f"Expected {what} to be a tuple of {len(shape.elements)}: {shape}.", at=node.source)
    if not shape.is_array:
        return TOKEN_VALUE
    array = np.array(value) if copy else np.asarray(value)
    fits = all(size == dim or not isinstance(dim, int) for size, dim in zip(array.shape, shape.dims))
    if not fits or array.ndim != shape.rank or array.dtype != shape.dtype.numpy:
        found = f"{array.dtype}{list(array.shape)}" if value is not None else "None"
        raise ArgumentError(f"Expected {what} to be {shape.without_layout()}, not {found}.", at=node.source)
    return array


def _call_native(target: NativeTarget, node: Instruction, op: ops.CustomCall, operands: Sequence[Value]) -> Value:
    shapes = op.operand_layout_constraints or [x.shape.without_layout() for x in node.operands]
    inputs = list(map(to_memory, flatten(tuple(operands)), Shape.tuple_of(shapes).leaves()))
    outputs = [np.zeros(sizes_of(leaf.physical_dims), leaf.dtype.numpy) for leaf in op.shape.leaves()]
    for result, donor in op.aliased_leaves(Shape.tuple_of(shapes)):
        outputs[result] = inputs[donor] = inputs[donor].copy()
    config = op.backend_config.encode(errors="surrogateescape")
    if status := NATIVE_SIGNATURE(target.address)(_pointers(inputs), _pointers(outputs), config, len(config)):
        raise HiloError(f"The custom call {op.custom_call_target!r} failed with status {status}.", at=node.source)
    return unflatten(op.shape, map(from_memory, outputs, op.shape.leaves()))


def _pointers(arrays: Sequence[Array]) -> Any:
    return (ctypes.c_void_p * len(arrays))(*map(address_of, arrays))

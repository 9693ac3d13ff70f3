"""The memory of tensors: allocating it, and seeing it as other tensors and as NumPy arrays."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings.dtypes import HLO_DTYPES, TORCH_DTYPES
from hilo.frontends.torch.recording.geometry import Geometry
from hilo.hlo.dtypes import DType
from hilo.reference.memory import address_of
from hilo.runtime.running import pool
from hilo.targets.cuda.launch.addresses import DeviceAddress

_POOLED_BYTES = 1 << 20
"""Smaller tensors take their memory from torch, which is quicker and lets them be resized."""
_BORROWED_BYTES = 1 << 16
"""Smaller arrays are as quick to copy. They are the ones that get logged, and a NumPy view of a copy stays valid."""
_BYTE = np.dtype(np.uint8)
_NUMPY_DTYPES = {kind: x.numpy for kind, x in HLO_DTYPES.items() if not (x is DType.BF16 or x.is_narrow)}
"""Those that torch and NumPy both have."""


def allocator(geometry: Any, device: torch.device = private.CPU) -> Callable[[], Tensor]:
    """Makes uninitialised tensors of a `Geometry` that has no symbols."""
    size, is_unusual = geometry.byte_end, geometry.offset or geometry.conjugated or geometry.negated
    if size >= _POOLED_BYTES and device == private.CPU:
        if is_unusual or not (dtype := _NUMPY_DTYPES.get(geometry.dtype)):
            return lambda: view_of(torch.from_numpy(pool.empty((size,), _BYTE)), geometry)
        sizes, strides = geometry.sizes, [stride * dtype.itemsize for stride in geometry.strides]
        return lambda: torch.from_numpy(np.ndarray(sizes, dtype, pool.take(size), 0, strides))
    if is_unusual:
        return lambda: view_of(torch.empty(size, dtype=torch.uint8, device=device), geometry)
    return partial(torch.empty_strided, geometry.sizes, geometry.strides, dtype=geometry.dtype, device=device)


def addresses_for(device: torch.device) -> Callable[[Iterable[Tensor]], list[int]]:
    """How a program whose memory is on that device is told where tensors are. On a GPU, some may be the CPU's."""
    if device == private.CPU:
        return lambda tensors: list(map(Tensor.data_ptr, tensors))
    return lambda tensors: [DeviceAddress(x.data_ptr()) if x.is_cuda else x.data_ptr() for x in tensors]


def view_of(owner: Tensor, geometry: Any) -> Tensor:
    """A tensor on the storage of `owner`, of which autograd knows nothing."""
    tensor = torch.empty(0, dtype=geometry.dtype, device=owner.device)
    tensor.set_(owner.untyped_storage(), geometry.offset, geometry.sizes, geometry.strides)
    if geometry.conjugated or geometry.negated:
        private.set_lazy_bits(tensor, geometry.conjugated, geometry.negated)
    return tensor


def as_array(tensor: Tensor) -> NDArray[Any]:
    """An array that shares the tensor's memory, or copies it from a GPU."""
    if tensor.is_cpu and tensor.dtype in _NUMPY_DTYPES:
        return tensor.numpy(force=True)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = HLO_DTYPES[tensor.dtype]
    bits = tensor.view(torch.int16 if dtype is DType.BF16 else TORCH_DTYPES[dtype.carrier])
    return bits.numpy().view(dtype.numpy)


def as_tensor(array: NDArray[Any]) -> Tensor:
    """A copy of an array."""
    tensor = torch.empty(array.shape, dtype=TORCH_DTYPES[DType.of(array.dtype)], device=private.CPU)
    as_array(tensor)[...] = array
    return tensor


@contextmanager
def borrowing() -> Iterator[Callable[[NDArray[Any]], Tensor]]:
    """Gives a function that sees an array as a tensor. One that outlives the context gets a copy then."""
    storages: list[torch.UntypedStorage] = []
    stand_ins: list[tuple[NDArray[Any], Tensor]] = []

    def borrow(array: NDArray[Any]) -> Tensor:
        if array.nbytes < _BORROWED_BYTES or not (array.flags.c_contiguous and private.CAN_SWAP_MEMORY):
            stand_ins.append((array, as_tensor(array)))
            return stand_ins[-1][1].detach()
        storages.append(private.new_storage(address_of(array), private.CPU, array.nbytes))
        dtype = TORCH_DTYPES[DType.of(array.dtype)]
        return torch.empty(0, dtype=dtype, device=private.CPU).set_(storages[-1]).view(array.shape)

    try:
        yield borrow
    finally:
        for storage in storages:
            private.copy_if_in_use(storage)
        for array, tensor in stand_ins:
            if array.flags.writeable:
                array[...] = as_array(tensor)


def whole_storage(tensor: Tensor) -> Geometry:
    """The vector of all the elements that a tensor's storage has room for."""
    return Geometry.contiguous(tensor.dtype, [tensor.untyped_storage().nbytes() // tensor.element_size()])

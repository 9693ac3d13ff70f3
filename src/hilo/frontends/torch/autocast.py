"""Autocast for tensors that torch's own does not reach. It learns what another device's does by watching that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hilo.frontends.torch import private
from hilo.frontends.torch.recording.operators import tensors_in

_MODELS_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


class _Arrived(Exception):
    """Carries the types in which the watched operator was to work, one for each tensor."""


class _Watcher(private.PlainDispatchMode):
    def __init__(self, overload: Any, names_type: bool) -> None:
        super().__init__()
        self.packet, self.names_type = overload.overloadpacket, names_type

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket is not self.packet:
            return func(*args, **kwargs or {})
        values = [*args, *(kwargs or {}).values()]
        added = None if self.names_type else _type_among(values)  # As in `softmax(x, dtype=torch.float32)`.
        raise _Arrived(*(added if added and x.is_floating_point() else x.dtype for x in tensors_in(values)))


def _type_among(values: list[Any]) -> torch.dtype | None:
    return next((x for x in values if isinstance(x, torch.dtype)), None)


@dataclass(frozen=True)
class Imitation:
    """Kernels under `key` that cast `eligible` tensors as `model`'s autocast would, by `device`'s settings."""

    key: str
    device: str
    model: str
    eligible: Callable[[Tensor], bool]

    def register(self, aten: torch.library.Library, everything: torch.library.Library) -> None:
        everything.fallback(torch.library.fallthrough_kernel, self.key)
        for name in private.aten_operators_with(_MODELS_KEYS[self.model]):
            aten.impl(name, self._kernel(name), self.key)

    def _kernel(self, name: str) -> Callable[..., Any]:
        find = cache(lambda: private.aten_operator(name))
        casts: dict[tuple[Any, ...], tuple[torch.dtype, ...]] = {}

        @private.hidden_from_dynamo
        def kernel(*args: Any, **kwargs: Any) -> Any:
            values, fast = [*args, *kwargs.values()], torch.get_autocast_dtype(self.device)
            key = fast, _type_among(values), *(x.dtype for x in tensors_in(values))
            is_on = torch.is_autocast_enabled(self.device)
            if is_on and key not in casts:
                casts[key] = self._types_on_model(find(), args, kwargs, fast)
            dtypes = iter(casts[key] if is_on else key[2:])

            def cast(value: Any) -> Any:
                if isinstance(value, Tensor):
                    dtype = next(dtypes)
                    return value.to(dtype) if self.eligible(value) else value
                return list(map(cast, value)) if isinstance(value, list) else value

            with private.without_key(self.key):
                return find()(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})

        return kernel

    def _types_on_model(self, overload: Any, args: Any, kwargs: Any, fast: torch.dtype) -> tuple[torch.dtype, ...]:
        watcher = _Watcher(overload, names_type=bool(_type_among([*args, *kwargs.values()])))
        with private.without_modes(), private.only_autocast_of(self.model, fast), private.FakeTensorMode():
            args, kwargs = private.tree_map_only(
                Tensor, lambda x: torch.empty(0, dtype=x.dtype, device=self.model), (args, kwargs)
            )
            try:
                with private.below_autograd(), watcher:
                    overload(*args, **kwargs)
            except _Arrived as arrived:
                return arrived.args
        raise AssertionError(f"{overload} did not get past autocast")

"""The settings of torch that decide which operators a graph calls, kept for tracing it again in a backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hilo.frontends.torch import private


class Modes(NamedTuple):
    grad: bool
    default_dtype: torch.dtype
    attention: list[SDPBackend]
    autocasts: list[tuple[str, torch.dtype, bool]]

    @staticmethod
    def current(device: torch.device) -> Modes:
        casts = [(x, torch.get_autocast_dtype(x), torch.is_autocast_enabled(x)) for x in {"cpu", device.type}]
        return Modes(torch.is_grad_enabled(), torch.get_default_dtype(), private.attention_backends(), casts)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack, torch.set_grad_enabled(self.grad), sdpa_kernel(self.attention):
            for setting in self.autocasts:
                stack.enter_context(torch.autocast(*setting))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            yield

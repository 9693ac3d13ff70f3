"""Where a graph's tensors are. A graph on a GPU is traced as if on the CPU, and then runs on the cuda target."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from hilo import settings
from hilo.frontends.torch import private
from hilo.frontends.torch.autocast import Imitation

_CUDA_AUTOCAST = Imitation(private.SPARE_AUTOCAST_KEY, "cuda", "cuda", eligible=lambda tensor: True)


class Placement:
    """`obstacle` is what keeps a graph that uses a GPU from being compiled, if anything does."""

    def __init__(self, nodes: Sequence[fx.Node], outputs: Sequence[Any]) -> None:
        examples = private.tree_leaves([node.meta.get("example_value") for node in nodes])
        tensors = [x for x in examples if isinstance(x, Tensor)]
        self.device = next((x.device for x in tensors if x.is_cuda), private.CPU)
        self.is_gpu = self.device.type == "cuda"
        # The target copies over what it reads from the CPU, but all that it returns is on the GPU.
        placed = [x for x in tensors if x.is_cuda or x.requires_grad] + [x for x in outputs if isinstance(x, Tensor)]
        self._is_mixed = any(x.device != self.device for x in placed)
        self.casts = self.is_gpu and (torch.is_autocast_enabled("cuda") or any(map(_switches_autocast, nodes)))
        """Whether CUDA's autocast is on for some of the graph."""

    @property
    def target(self) -> str:
        return "cuda" if self.is_gpu else settings.target()

    @property
    def obstacle(self) -> str | None:
        is_elsewhere = self.is_gpu and (self._is_mixed or self.device.index != torch.cuda.current_device())
        return "tensors that are not on the current GPU" if is_elsewhere else None

    def autocast(self) -> AbstractContextManager[Any]:
        """Within it, tensors on the CPU are cast as they would be on the GPU."""
        if not self.casts:
            return nullcontext()
        _autocast_libraries()
        return private.with_key(_CUDA_AUTOCAST.key)

    def as_on_cpu(self, node: fx.Node, arguments: Any) -> Any:
        def moved(argument: Any) -> Any:
            names_gpu = isinstance(argument, torch.device | str) and str(argument).partition(":")[0] == "cuda"
            return private.CPU if names_gpu else argument

        return fx.node.map_aggregate(arguments, moved) if self.is_gpu and not _switches_autocast(node) else arguments


def _switches_autocast(node: fx.Node) -> bool:
    return node.op == "call_function" and "autocast" in str(node.target)


@cache
def _autocast_libraries() -> tuple[torch.library.Library, ...]:
    libraries = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _CUDA_AUTOCAST.register(*libraries)
    return libraries

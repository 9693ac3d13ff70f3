"""`interpolate` as one operator that autograd sees whole.

With symbolic sizes, torch would write it as indexing, whose gradient scatters every element once for each tap.
"""

from typing import Any

import torch
from torch import Tensor

from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings.table import aten


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    arguments = input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    rank, is_exact = input.dim() - 2, mode == "nearest-exact"
    name = f"{'_' * (antialias or is_exact)}upsample_{mode.replace('-', '_')}{rank}d{'_aa' * antialias}"
    if not (input.requires_grad and torch.is_grad_enabled() and hasattr(aten, name)):
        return torch.nn.functional.interpolate(*arguments)
    with private.below_autograd():  # This checks the arguments, and finds the sizes.
        sizes = torch.nn.functional.interpolate(*arguments).shape[2:]
    factors = None if recompute_scale_factor else scale_factor
    scales = factors if isinstance(factors, list | tuple) else [factors] * rank
    with private.no_python_dispatcher():
        return getattr(aten, name).default(input, sizes, *[bool(align_corners)] * ("nearest" not in mode), *scales)

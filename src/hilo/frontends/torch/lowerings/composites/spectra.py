"""Singular values and eigenvalues alone. Given fake tensors, torch would compute the vectors too, at twice the cost."""

import torch
from torch import Tensor

from hilo.frontends.torch.lowerings.composites.table import Kernel, are_plain, composite
from hilo.frontends.torch.lowerings.table import aten


def _needs_no_vectors(a: Tensor) -> bool:
    return are_plain([a]) and not (a.requires_grad and torch.is_grad_enabled())


@composite(aten.linalg_svdvals.default)
def singular_values(torchs: Kernel, a: Tensor, *, driver: str | None = None) -> Tensor:
    return aten._linalg_svd(a, False, False, driver=driver)[1] if _needs_no_vectors(a) else torchs(a, driver=driver)


@composite(aten.linalg_eigvalsh.default)
def eigenvalues(torchs: Kernel, a: Tensor, triangle: str = "L") -> Tensor:
    return aten._linalg_eigh(a, triangle, False)[0] if _needs_no_vectors(a) else torchs(a, triangle)

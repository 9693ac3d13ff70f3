"""Which of torch's decompositions stand in for operators that have no lowering.

They are listed one by one because many of torch's end in `prims`, which lead straight back to the same operator.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings.operators.tiny_systems import factors_the_transpose
from hilo.frontends.torch.lowerings.table import aten

_DECOMPOSED = frozenset(
    [
        aten._addmm_activation,
        aten._batch_norm_no_update,
        aten._batch_norm_with_update,
        aten._batch_norm_with_update_functional,
        aten._fused_rms_norm_backward,
        aten._prelu_kernel_backward,
        aten._unsafe_masked_index,
        aten._unsafe_masked_index_put_accumulate,
        aten.glu_backward,
        aten.linalg_cross,
        aten.multilabel_margin_loss_forward,
        aten.renorm,
        aten.trace,
    ]
)


def _grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return aten._grouped_mm(x, weights, ends.int())


def _grouped_gradients(x: Tensor, weights: Tensor, ends: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    is_transposed = weights.stride(1) == 1  # The gradient lies as the weights do.
    of_weights = _grouped_product(grad.mT, x, ends).mT if is_transposed else _grouped_product(x.mT, grad, ends)
    return _grouped_product(grad, weights.mT, ends), of_weights


def _determinant(packet: Any, a: Tensor) -> Any:
    """From the diagonal of LU's factors, which the gradient reads too."""
    if a.dtype not in (torch.float32, torch.float64) or a.numel() == 0:
        return NotImplemented
    factors, pivots, _ = aten.linalg_lu_factor_ex(a.mT if a.is_contiguous() and factors_the_transpose(packet) else a)
    swaps = (pivots != torch.ones_like(pivots).cumsum(-1)).sum(-1)
    sign, diagonal = 1 - 2 * (swaps % 2), factors.diagonal(0, -2, -1)
    if packet is aten._linalg_det:
        return sign * diagonal.prod(-1), factors, pivots
    return sign * diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), factors, pivots


_STAND_INS: dict[str, Callable[..., Any]] = {
    "aten::_linalg_det": partial(_determinant, aten._linalg_det),
    "aten::_linalg_slogdet": partial(_determinant, aten._linalg_slogdet),
    "transformers::grouped_mm_fallback": _grouped_product,
    "transformers::grouped_mm_fallback_backward": _grouped_gradients,
}
"""hilo's own: where torch has none, and for operators that a library calls in place of ATen's while it is compiled."""


def decomposition(overload: Any) -> Callable[..., Any] | None:
    """A function of tensors that computes `overload` from other operators, or returns `NotImplemented`."""
    return (
        private.registered_decomposition(overload)
        if overload.overloadpacket in _DECOMPOSED
        else _STAND_INS.get(overload.name())
    )

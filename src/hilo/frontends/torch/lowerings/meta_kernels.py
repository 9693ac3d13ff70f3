"""Meta kernels, given the arguments as one list, where torch's is missing, narrow, slow or pins sizes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from hilo.frontends.torch import private
from hilo.frontends.torch.lowerings.table import LOWERINGS, aten


def _like_the_input(arguments: Sequence[Any]) -> torch.Tensor:
    return arguments[1].new_empty(arguments[1].shape)


def _like_the_lists(count: int, arguments: Sequence[Any]) -> tuple[list[torch.Tensor], ...]:
    return tuple([torch.empty_like(x) for x in tensors] for tensors in arguments[:count])


def _like_nearest(nearest: Any, arguments: Sequence[Any]) -> torch.Tensor:
    x, size, _align_corners, *scales = arguments
    return nearest(x, size, *scales)


def _resized_back(overload: Any, arguments: Sequence[Any]) -> torch.Tensor:
    grad, resized, sizes, *_ = arguments
    is_symbolic = any(isinstance(n, torch.SymInt) for n in (*grad.shape, *resized, *sizes))
    return grad.new_empty(sizes) if is_symbolic else overload(*arguments)


def _histogram(arguments: Sequence[Any]) -> torch.Tensor:
    x, *rest = arguments
    return aten.histc.default(x.new_empty(x.shape, dtype=torch.float32), *rest).to(x.dtype)


def _grouped_product(arguments: Sequence[Any]) -> torch.Tensor:
    x, y, ends, _bias, dtype = arguments
    groups = [matrices.shape[0] for matrices in (x, y) if matrices.dim() == 3] + ([] if ends is None else [len(ends)])
    if x.shape[-1] != y.shape[-2] or any(n != groups[0] for n in groups) or {x.dim(), y.dim()} - {2, 3}:
        raise ValueError("The shapes do not fit.")
    return x.new_empty([*groups[: x.dim() == y.dim()], x.shape[-2], y.shape[-1]], dtype=dtype)


def _attention(arguments: Sequence[Any]) -> torch.Tensor:
    """Torch's own does not say that keys and values are as many, so their lengths would stay two symbols."""
    *positional, scale, enable_gqa = arguments
    if positional[1].shape[-2] != positional[2].shape[-2]:
        raise ValueError("The shapes do not fit.")
    return aten.scaled_dot_product_attention.default(*positional, scale=scale, enable_gqa=enable_gqa)


def _is_plain_batch(x: torch.Tensor, *channelwise: torch.Tensor | None) -> bool:
    """Whether batch norm is sure to take these. torch's meta kernel works the whole formula through, slowly."""
    is_plain = x.dtype is torch.float32 and x.dim() > 1 and x.is_contiguous() and x.numel() > 0
    return is_plain and all(y is not None and (y.dtype, y.shape) == (x.dtype, x.shape[1:2]) for y in channelwise)


def _native_batch_norm(arguments: Sequence[Any]) -> Any:
    x, *channelwise, training, _momentum, _eps = arguments
    if not _is_plain_batch(x, *channelwise):
        return aten.native_batch_norm.default(*arguments)
    return x.new_empty(x.shape), *(x.new_empty(x.shape[1] if training else 0) for _ in range(2))


def _batch_norm(arguments: Sequence[Any]) -> Any:
    x = arguments[0]
    return x.new_empty(x.shape) if _is_plain_batch(*arguments[:5]) else aten.batch_norm.default(*arguments)


def _native_batch_norm_backward(arguments: Sequence[Any]) -> Any:
    grad, x, weight, *_, wanted = arguments
    if not (_is_plain_batch(x, weight) and _is_plain_batch(grad) and all(wanted)):
        return aten.native_batch_norm_backward.default(*arguments)
    return tuple(y.new_empty(y.shape) for y in (x, weight, weight))


def _laid_out_by(model: Callable[..., torch.Tensor], overload: Any, arguments: Sequence[Any]) -> torch.Tensor:
    """torch's result, with the strides of `model` of the tensors among the arguments."""
    schema = private.schema_of(overload).arguments
    named = {parameter.name: x for parameter, x in zip(schema, arguments) if parameter.kwarg_only}
    result = overload(*arguments[: len(arguments) - len(named)], **named)
    like = model(*(x for x in arguments if isinstance(x, torch.Tensor)))
    return result.new_empty_strided(result.shape, like.stride()) if like.shape == result.shape else result


def _elementwise(first: torch.Tensor, second: torch.Tensor | float = 0) -> torch.Tensor:
    return torch.eq(first, second)


_LAYOUTS: dict[Callable[..., torch.Tensor], str] = {
    _elementwise: """
        copysign.Tensor div.Tensor_mode floor_divide heaviside logaddexp logaddexp2 logical_and logical_or logical_xor
        special_xlog1py xlogy.Tensor elu_backward hardsigmoid_backward hardswish_backward hardtanh_backward
        logit_backward native_dropout_backward softplus_backward
    """,
    lambda x, *_: x.contiguous(): "pow.Scalar _log_softmax_backward_data",
    lambda x, exponent: _elementwise(x, exponent.contiguous()): "ldexp.Tensor",
    lambda grad, x, *_: x.contiguous(): "huber_loss_backward mse_loss_backward smooth_l1_loss_backward",
    lambda grad, x, *_: torch.empty_like(x): "binary_cross_entropy_backward",
}
"""How eager lays out the results of operators whose meta kernels, being formulas of others, give other strides."""

META_KERNELS: dict[Any, Callable[[Sequence[Any]], Any]] = {
    aten.histc.default: _histogram,
    aten._grouped_mm.default: _grouped_product,
    aten.scaled_dot_product_attention.default: _attention,
    aten.batch_norm.default: _batch_norm,
    aten.native_batch_norm.default: _native_batch_norm,
    aten.native_batch_norm_backward.default: _native_batch_norm_backward,
    aten.fractional_max_pool3d_backward.default: _like_the_input,
    aten.multi_margin_loss_backward.default: _like_the_input,
    aten._fused_sgd.default: partial(_like_the_lists, 3),
    aten._fused_sgd.tensor_lr: partial(_like_the_lists, 3),
    aten._fused_adagrad.default: partial(_like_the_lists, 4),
    aten._fused_adagrad.tensor_lr: partial(_like_the_lists, 3),
}

for model, names in _LAYOUTS.items():
    for overload in map(private.aten_operator, names.split()):
        META_KERNELS[overload] = partial(_laid_out_by, model, overload)

for name, rank in ("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3):
    smooth, nearest = getattr(aten, f"upsample_{name}{rank}d"), getattr(aten, f"upsample_nearest{rank}d")
    META_KERNELS[smooth.default] = partial(_like_nearest, nearest.default)
    META_KERNELS[smooth.vec] = partial(_like_nearest, nearest.vec)

for overload in LOWERINGS:
    if "upsample" in overload.name() and overload.name().endswith("_backward"):
        META_KERNELS[overload] = partial(_resized_back, overload)

"""Scaled dot-product attention as dot, softmax and dot, which a target fuses."""

import math
from collections.abc import Sequence

from hilo.frontends.torch.lowerings.array import Array, where
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.operators.arithmetic import scaled
from hilo.frontends.torch.lowerings.operators.products import batched_product
from hilo.frontends.torch.lowerings.operators.softmax import masked_softmax
from hilo.frontends.torch.lowerings.operators.tiled_attention import FEWEST_SCORES, Tiling
from hilo.frontends.torch.lowerings.table import aten, decline_if, lowering
from hilo.hlo import ops
from hilo.hlo.dims import concrete, hint
from hilo.hlo.dtypes import DType

_HEADS = -3


def _for_each_query_head(x: Array, query: Array) -> Array:
    """Keys or values, each head repeated for the group of query heads that shares it."""
    if x.dims[_HEADS] == query.dims[_HEADS]:
        return x
    *batch, heads, length, width = x.dims
    repeated = x.unsqueeze(_HEADS).broadcast_to([*batch, heads, query.dims[_HEADS] // heads, length, width])
    return repeated.reshape([*batch, query.dims[_HEADS], length, width])


def _summed_over_groups(grad: Array, x: Array) -> Array:
    if grad.dims == x.dims:
        return grad
    heads = x.dims[_HEADS]
    return grad.resize_axis(grad.axis(_HEADS), heads, grad.dims[_HEADS] // heads).sum([_HEADS])


def _scale(query: Array, scale: float | None) -> float:
    return 1 / math.sqrt(concrete(query.dims[-1]) or 1) if scale is None else scale


def _scores(query: Array, key: Array, mask: Array | None, is_causal: bool, scale: float | None) -> Array:
    scores = scaled(batched_product(query, key, "qd,kd->qk"), _scale(query, scale))
    if is_causal:
        scores = where(scores.positions(-1) <= scores.positions(-2), scores, -math.inf)
    if mask is None:
        return scores
    return scores + (where(mask, scores.like(0), -math.inf) if mask.dtype is DType.PRED else mask)


@lowering(aten.scaled_dot_product_attention)
def attention(
    c: Context,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Array:
    decline_if(dropout_p)
    if enable_gqa:
        key, value = _for_each_query_head(key, query), _for_each_query_head(value, query)
    weights, _ = masked_softmax(_scores(query, key, mask, is_causal, scale), -1)
    return batched_product(weights.to(value.dtype), value, "qk,kd->qd")


@lowering(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    c: Context,
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float,
    is_causal: bool,
    mask: Array | None,
    scale: float | None,
) -> list[Array]:
    decline_if(dropout_p)
    keys, values = _for_each_query_head(key, query), _for_each_query_head(value, query)
    weights, logsumexp = masked_softmax(_scores(query, keys, mask, is_causal, scale), -1)
    results = [batched_product(weights.to(value.dtype), values, "qk,kd->qd"), logsumexp]
    if hint(query.dims[-2] * key.dims[-2]) < FEWEST_SCORES:
        return results
    # One kernel can give both only if nothing reads the statistics before the result is made.
    return Array(c, c.pack(x.node for x in results)).emit(ops.OptimizationBarrier()).unpack()


@lowering(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def flash_attention_backward(
    c: Context,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    result: Array,
    logsumexp: Array,
    dropout_p: float,
    is_causal: bool,
    mask: Array | None,
    scale: float | None,
) -> Sequence[Array]:
    decline_if(dropout_p)
    expected = (grad.widened() * result).sum([-1])
    if not c.for_gpu and c.assume(query.dims[-2] * key.dims[-2] - FEWEST_SCORES):
        tiling = Tiling.of(query, key, mask, is_causal, _scale(query, scale), c.is_sharded)
        return tiling.gradients(grad, value, logsumexp, expected)
    keys, values = _for_each_query_head(key, query), _for_each_query_head(value, query)
    weights = (_scores(query, keys, mask, is_causal, scale) - logsumexp.unsqueeze(-1)).exp()
    grad_scores = weights * (batched_product(grad, values, "qd,kd->qk") - expected.unsqueeze(-1))
    grad_scores = scaled(grad_scores, _scale(query, scale)).to(query.dtype)
    return (
        batched_product(grad_scores, keys, "qk,kd->qd"),
        _summed_over_groups(batched_product(grad_scores, query, "qk,qd->kd"), key),
        _summed_over_groups(batched_product(weights.to(value.dtype), grad, "qk,qd->kd"), value),
    )

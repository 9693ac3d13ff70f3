"""Layer, RMS, group, batch and weight normalisation, and their gradients."""

from collections.abc import Sequence

from hilo.frontends.torch.lowerings.array import Array, Scalar, Size
from hilo.frontends.torch.lowerings.context import Context
from hilo.frontends.torch.lowerings.table import Declined, aten, decline_if, lowering
from hilo.hlo.op import other_dimensions

Three = tuple[Array, Array, Array]


def _moments(x: Array, axes: Sequence[int]) -> Three:
    """The centred input, the mean and the variance."""
    mean = x.mean(axes)
    centred = x - mean.unsqueeze(*axes)
    return centred, mean, (centred * centred).mean(axes)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x * weight if weight else x
    return x + bias if bias else x


def _input_gradient(grad: Array, normalized: Array, rstd: Array, axes: Sequence[int]) -> Array:
    """Given the gradient of `normalized`."""
    along = (grad * normalized).mean(axes).unsqueeze(*axes)
    return (grad - grad.mean(axes).unsqueeze(*axes) - normalized * along) * rstd


@lowering(aten.native_layer_norm, aten.layer_norm)
def layer_norm(c: Context, x: Array, shape: list[Size], weight: Array | None, bias: Array | None, eps: float) -> Three:
    axes = range(x.rank - len(shape), x.rank)
    centred, mean, variance = _moments(x.widened(), axes)
    if x.count(axes) == 0:
        mean = mean.like(0)
    rstd = (variance + eps).rsqrt()
    return _affine(centred * rstd.unsqueeze(*axes), weight, bias), mean, rstd


@lowering(aten.native_layer_norm_backward)
def layer_norm_backward(
    c: Context, grad: Array, x: Array, shape: list[Size], mean: Array, rstd: Array, weight: Array | None
) -> Three:
    rows, axes = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    mean, rstd = (statistic.reshape(x.dims[: len(rows)]).unsqueeze(*axes) for statistic in (mean, rstd))
    grad, normalized = grad.widened(), (x.widened() - mean) * rstd
    grad_x = _input_gradient(_affine(grad, weight, None), normalized, rstd, axes)
    return grad_x, (grad * normalized).sum(rows), grad.sum(rows)


@lowering(aten.rms_norm, aten._fused_rms_norm)
def rms_norm(c: Context, x: Array, shape: list[Size], weight: Array | None, eps: float | None) -> tuple[Array, Array]:
    decline_if(not x.dtype.is_float)
    x, axes = x.widened(), range(x.rank - len(shape), x.rank)
    rstd = ((x * x).mean(axes) + (float(x.dtype.finfo.eps) if eps is None else eps)).rsqrt()
    return _affine(x * rstd.unsqueeze(*axes), weight, None), rstd


def _per_channel(values: Array, x: Array) -> Array:
    return values.to(x.dtype.accumulator).spread(x.dims, [1])


def _grouped(x: Array, groups: Size) -> Array:
    return x.widened().resize_axis(1, groups, x.dims[1] // groups)


@lowering(aten.native_group_norm)
def group_norm(
    c: Context, x: Array, weight: Array | None, bias: Array | None, n: Size, k: Size, hw: Size, groups: int, eps: float
) -> Three:
    axes = range(2, x.rank + 1)
    centred, mean, variance = _moments(_grouped(x, groups), axes)
    rstd = (variance + eps).rsqrt()
    normalized = (centred * rstd.unsqueeze(*axes)).reshape(x.dims)
    return _affine(normalized, weight and _per_channel(weight, x), bias and _per_channel(bias, x)), mean, rstd


@lowering(aten.native_group_norm_backward)
def group_norm_backward(c: Context, grad: Array, x: Array, mean: Array, rstd: Array, weight: Array | None) -> Three:
    """Two sums over each channel's pixels give all that the three gradients need."""
    groups, axes, pixels = mean.dims[1], range(2, x.rank + 1), range(3, x.rank + 1)
    grad, rstd = _grouped(grad, groups), rstd.unsqueeze(*axes)
    normalized = (_grouped(x, groups) - mean.unsqueeze(*axes)) * rstd
    sums, weight = [(grad * normalized).sum(pixels), grad.sum(pixels)], weight and weight.reshape(grad.dims[1:3])
    along, shift = ((_affine(y, weight, None).sum([2]) / grad.count(axes)).unsqueeze(*axes) for y in sums)
    grad_x = (_affine(grad, weight and weight.spread(grad.dims, [1, 2]), None) - shift - normalized * along) * rstd
    return grad_x, sums[0].sum([0]), sums[1].sum([0])


@lowering(aten._native_batch_norm_legit_no_training)
def frozen_batch_norm(
    c: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    var: Array,
    momentum: Scalar,
    eps: float,
) -> Three:
    """One scale and one shift for each channel."""
    rstd = (var.to(x.dtype.accumulator) + eps).rsqrt()
    scale = _affine(rstd, weight, None)
    shift = _affine(-scale, mean, bias)
    return x.widened() * _per_channel(scale, x) + _per_channel(shift, x), mean, rstd


@lowering(aten._native_batch_norm_legit_functional)
def functional_batch_norm(
    c: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: Scalar,
    eps: float,
) -> tuple[Array, Array, Array, Array | None, Array | None]:
    if not training:
        if running_mean is None or running_var is None:
            raise Declined
        results = frozen_batch_norm(c, x, weight, bias, running_mean, running_var, momentum, eps)
        return *results, running_mean, running_var
    axes = other_dimensions(x.rank, [1])
    centred, mean, variance = _moments(x.widened(), axes)
    rstd = (variance + eps).rsqrt()
    result = _affine(centred, _per_channel(_affine(rstd, weight, None), x), bias and _per_channel(bias, x))

    def updated(running: Array | None, seen: Array) -> Array | None:
        return running and (seen * momentum + (1 - seen.like(momentum)) * running).to(running.dtype)

    count = variance.like(x.count(axes))
    return result, mean, rstd, updated(running_mean, mean), updated(running_var, variance * (count / (count - 1)))


@lowering(aten.native_batch_norm, aten._native_batch_norm_legit, aten.batch_norm)
def batch_norm(
    c: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: Scalar,
    eps: float,
) -> Three:
    results = functional_batch_norm(c, x, weight, bias, running_mean, running_var, training, momentum, eps)
    if training:
        c.writes |= {name: new.node for name, new in zip(("running_mean", "running_var"), results[3:]) if new}
    return results[:3]


@lowering(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    c: Context, x: Array, weight: Array | None, bias: Array | None, training: bool, momentum: Scalar, eps: float
) -> Three:
    return batch_norm(c, x, weight, bias, None, None, training, momentum, eps)


@lowering(aten.native_batch_norm_backward, aten.batch_norm_backward)
def batch_norm_backward(
    c: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array,
    running_var: Array,
    mean: Array,
    rstd: Array,
    training: bool,
    eps: float,
) -> Three:
    if not training:
        mean, rstd = running_mean, (running_var.widened() + eps).rsqrt()
    grad, axes = grad.widened(), other_dimensions(x.rank, [1])
    normalized = (x.widened() - _per_channel(mean, x)) * _per_channel(rstd, x)
    scale = _per_channel(_affine(rstd.widened(), weight, None), x)
    grad_x = _input_gradient(grad, normalized, scale, axes) if training else grad * scale
    return grad_x, (grad * normalized).sum(axes), grad.sum(axes)


@lowering(aten._weight_norm_interface)
def weight_norm(c: Context, v: Array, gain: Array, dim: int) -> tuple[Array, Array]:
    v, axes = v.widened(), other_dimensions(v.rank, [dim])
    norms = (v * v).sum(axes).sqrt().unsqueeze(*axes)
    return v * (norms.like(gain) / norms), norms


@lowering(aten._weight_norm_interface_backward)
def weight_norm_backward(c: Context, grad: Array, v: Array, gain: Array, norms: Array, dim: int) -> tuple[Array, Array]:
    grad, axes = grad.widened(), other_dimensions(v.rank, [dim])
    direction = v.widened() / norms
    along = (grad * direction).sum(axes).unsqueeze(*axes)
    return (grad - direction * along) * (grad.like(gain) / norms), along

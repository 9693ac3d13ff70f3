"""Everyday layers and operators, at real sizes. Each builder gives a function and its arguments."""

import torch
import torch.nn.functional as F
from torch import nn, randint
from torch import randn as r


def channels_last(x):
    return x.to(memory_format=torch.channels_last)


def first(layer):
    """A layer that returns a tuple, as one that returns its first element."""
    layer.register_forward_hook(lambda layer, args, output: output[0])
    return layer


def well_conditioned(*dims):
    return r(dims) + 2 * dims[-1] ** 0.5 * torch.eye(dims[-1])


def positive_definite(*dims):
    x = well_conditioned(*dims)
    return x @ x.mT


CONVOLUTIONS = {
    "conv-stem": lambda: (nn.Conv2d(3, 64, 7, 2, 3), r(8, 3, 112, 112)),
    "conv-3x3": lambda: (nn.Conv2d(64, 64, 3, 1, 1), r(8, 64, 28, 28)),
    "conv-3x3-small-image": lambda: (nn.Conv2d(256, 256, 3, 1, 1), r(8, 256, 7, 7)),
    "conv-3x3-stride-2": lambda: (nn.Conv2d(64, 128, 3, 2, 1), r(8, 64, 28, 28)),
    "conv-1x1": lambda: (nn.Conv2d(128, 256, 1), r(8, 128, 28, 28)),
    "conv-dilated": lambda: (nn.Conv2d(32, 32, 3, 1, 4, 4), r(4, 32, 64, 64)),
    "conv-grouped": lambda: (nn.Conv2d(128, 128, 3, 1, 1, groups=8), r(8, 128, 28, 28)),
    "conv-depthwise": lambda: (nn.Conv2d(96, 96, 7, 1, 3, groups=96), r(4, 96, 28, 28)),
    "conv-depthwise-stride-2": lambda: (nn.Conv2d(96, 96, 3, 2, 1, groups=96), r(4, 96, 56, 56)),
    "conv-patches": lambda: (nn.Conv2d(3, 192, 16, 16), r(4, 3, 224, 224)),
    "conv-transposed": lambda: (nn.ConvTranspose2d(64, 32, 4, 2, 1), r(8, 64, 16, 16)),
    "conv-transposed-1d": lambda: (nn.ConvTranspose1d(128, 64, 16, 8, 4), r(2, 128, 200)),
    "conv-1d-audio": lambda: (nn.Conv1d(64, 64, 10, 5), r(2, 64, 4000)),
    "conv-3d": lambda: (nn.Conv3d(16, 32, 3, 1, 1), r(2, 16, 12, 24, 24)),
    "conv-channels-last": lambda: (channels_last(nn.Conv2d(64, 64, 3, 1, 1)), channels_last(r(8, 64, 28, 28))),
    "conv-1x1-channels-last": lambda: (channels_last(nn.Conv2d(128, 256, 1)), channels_last(r(8, 128, 28, 28))),
    "conv-depthwise-channels-last": lambda: (
        channels_last(nn.Conv2d(96, 96, 3, 1, 1, groups=96)),
        channels_last(r(4, 96, 56, 56)),
    ),
    "conv-5x5-few-channels": lambda: (nn.Conv2d(6, 16, 5), r(64, 6, 28, 28)),
    "conv-to-rgb": lambda: (nn.Conv2d(64, 3, 3, 1, 1), r(4, 64, 64, 64)),
    "conv-1d-causal-depthwise": lambda: (nn.Conv1d(512, 512, 4, padding=3, groups=512), r(4, 512, 512)),
    "conv-transposed-3d": lambda: (nn.ConvTranspose3d(32, 16, 2, 2), r(2, 32, 8, 16, 16)),
    "conv-float64": lambda: (nn.Conv2d(32, 32, 3, 1, 1).double(), r(4, 32, 28, 28).double()),
    "conv-as-wide-as-input": lambda: (nn.Conv2d(1, 100, (4, 128)), r(50, 1, 60, 128)),
    "conv-whole-image": lambda: (nn.Conv2d(128, 256, 7), r(16, 128, 7, 7)),
    "conv-2x2-image": lambda: (nn.Conv2d(256, 256, 3, 1, 1), r(128, 256, 2, 2)),
    "conv-transposed-one-pixel": lambda: (nn.ConvTranspose2d(100, 512, 4), r(64, 100, 1, 1)),
    "conv-transposed-small-image": lambda: (nn.ConvTranspose2d(256, 128, 4, 2, 1), r(32, 256, 4, 4)),
    "conv-transposed-odd": lambda: (nn.ConvTranspose2d(32, 32, 3, 2, 1), r(8, 32, 32, 32)),
}
IMAGES = {
    "max-pool": lambda: (nn.MaxPool2d(3, 2, 1), r(8, 64, 56, 56)),
    "average-pool": lambda: (nn.AvgPool2d(2), r(8, 64, 56, 56)),
    "adaptive-pool": lambda: (nn.AdaptiveAvgPool2d(7), r(8, 64, 30, 30)),
    "global-pool": lambda: (nn.AdaptiveAvgPool2d(1), r(32, 512, 7, 7)),
    "reflection-pad": lambda: (nn.ReflectionPad2d(3), r(8, 32, 64, 64)),
    "replication-pad": lambda: (nn.ReplicationPad2d(2), r(8, 32, 64, 64)),
    "nearest-resize": lambda: (nn.Upsample(scale_factor=2), r(4, 32, 56, 56)),
    "bilinear-resize": lambda: (nn.Upsample(scale_factor=2, mode="bilinear"), r(4, 32, 56, 56)),
    "bicubic-resize": lambda: (nn.Upsample(size=(100, 100), mode="bicubic"), r(4, 16, 64, 64)),
    "pixel-shuffle": lambda: (nn.PixelShuffle(2), r(4, 128, 56, 56)),
    "unfold": lambda: (nn.Unfold(3, padding=1), r(4, 16, 56, 56)),
    "grid-sample": lambda: (
        lambda x, g: F.grid_sample(x, g, align_corners=False),
        r(4, 16, 64, 64),
        r(4, 64, 64, 2) / 2,
    ),
    "max-pool-1d": lambda: (nn.MaxPool1d(4), r(16, 64, 2000)),
    "max-pool-3d": lambda: (nn.MaxPool3d(2), r(2, 16, 24, 48, 48)),
    "max-pool-channels-last": lambda: (nn.MaxPool2d(3, 2, 1), channels_last(r(8, 64, 56, 56))),
    "average-pool-3x3": lambda: (nn.AvgPool2d(3, 1, 1), r(8, 64, 35, 35)),
    "adaptive-max-pool": lambda: (nn.AdaptiveMaxPool2d(7), r(8, 64, 30, 30)),
    "circular-pad": lambda: (nn.CircularPad2d(2), r(8, 32, 64, 64)),
    "zero-pad": lambda: (nn.ZeroPad2d(2), r(8, 32, 64, 64)),
    "antialiased-resize": lambda: (
        lambda x: F.interpolate(x, (96, 96), mode="bilinear", antialias=True),
        r(4, 3, 256, 256),
    ),
    "trilinear-resize": lambda: (nn.Upsample(scale_factor=2, mode="trilinear"), r(1, 16, 16, 24, 24)),
    "linear-resize": lambda: (nn.Upsample(scale_factor=4, mode="linear"), r(4, 64, 1000)),
    "fold": lambda: (nn.Fold((56, 56), 3, padding=1), r(4, 144, 3136)),
}
NORMS = {
    "batch-norm": lambda: (nn.BatchNorm2d(64), r(16, 64, 28, 28)),
    "batch-norm-1d": lambda: (nn.BatchNorm1d(512), r(2048, 512)),
    "group-norm": lambda: (nn.GroupNorm(32, 128), r(4, 128, 32, 32)),
    "instance-norm": lambda: (nn.InstanceNorm2d(64, affine=True), r(4, 64, 56, 56)),
    "layer-norm": lambda: (nn.LayerNorm(768), r(1024, 768)),
    "rms-norm": lambda: (nn.RMSNorm(1024), r(1024, 1024)),
    "softmax": lambda: (nn.Softmax(-1), r(2048, 500)),
    "softmax-channels": lambda: (nn.Softmax(1), r(8, 21, 64, 64)),
    "gelu": lambda: (nn.GELU(), r(1024, 1024)),
    "prelu": lambda: (nn.PReLU(64), r(8, 64, 48, 48)),
    "group-norm-channels-last": lambda: (nn.GroupNorm(32, 128), channels_last(r(4, 128, 48, 48))),
    "batch-norm-channels-last": lambda: (nn.BatchNorm2d(64), channels_last(r(16, 64, 28, 28))),
    "batch-norm-eval": lambda: (nn.BatchNorm2d(64).eval(), r(16, 64, 56, 56)),
    "local-response-norm": lambda: (nn.LocalResponseNorm(5), r(8, 64, 28, 28)),
    "normalize": lambda: (F.normalize, r(4096, 256)),
    "log-softmax": lambda: (nn.LogSoftmax(-1), r(256, 10000)),
    "glu": lambda: (nn.GLU(), r(1024, 2048)),
    "mish": lambda: (nn.Mish(), r(1024, 1024)),
}
SEQUENCES = {
    "linear": lambda: (nn.Linear(768, 768), r(512, 768)),
    "linear-float64": lambda: (nn.Linear(512, 512).double(), r(256, 512).double()),
    "embedding": lambda: (nn.Embedding(30000, 256), randint(30000, (32, 128))),
    "embedding-bag": lambda: (nn.EmbeddingBag(30000, 64), randint(30000, (1024, 32))),
    "cross-entropy": lambda: (F.cross_entropy, r(512, 8000), randint(8000, (512,))),
    "binary-cross-entropy": lambda: (F.binary_cross_entropy_with_logits, r(512, 1000), torch.rand(512, 1000)),
    "attention-long": lambda: (F.scaled_dot_product_attention, *r(3, 1, 4, 1024, 64).unbind()),
    "attention-short": lambda: (F.scaled_dot_product_attention, *r(3, 32, 8, 49, 32).unbind()),
    "multi-head-attention": lambda: (first(nn.MultiheadAttention(256, 4)), *r(3, 128, 8, 256).unbind()),
    "encoder-layer": lambda: (nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0), r(128, 8, 256)),
    "lstm-cell": lambda: (first(nn.LSTMCell(256, 256)), r(64, 256)),
    "bilinear": lambda: (nn.Bilinear(64, 64, 32), r(256, 64), r(256, 64)),
    "ragged-embedding-bag": lambda: (
        nn.EmbeddingBag(30000, 64),
        randint(30000, (32768,)),
        F.pad(randint(32768, (1023,)).sort().values, (1, 0)),
    ),
    "ctc-loss": lambda: (
        lambda x, t: F.ctc_loss(x.log_softmax(2), t, [200] * 16, [30] * 16),
        r(200, 16, 40),
        randint(1, 40, (16, 30)),
    ),
    "kl-divergence": lambda: (
        lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"),
        r(256, 4000),
        r(256, 4000),
    ),
    "segmentation-loss": lambda: (F.cross_entropy, r(4, 21, 96, 96), randint(21, (4, 96, 96))),
    "cosine-similarity": lambda: (F.cosine_similarity, r(4096, 256), r(4096, 256)),
    "gru-cell": lambda: (nn.GRUCell(256, 256), r(64, 256)),
}
OPERATORS = {
    "short-sums": lambda: (lambda x: x.sum(1), r(300000, 3)),
    "column-sums": lambda: (lambda x: x.sum(0), r(20000, 100)),
    "variance": lambda: (torch.var, r(2000, 1000)),
    "row-maxima": lambda: (lambda x: x.max(1).values, r(2000, 1000)),
    "running-sum": lambda: (lambda x: x.cumsum(1), r(64, 512, 64)),
    "top-k": lambda: (lambda x: x.topk(50).values, r(8, 50000)),
    "sort": lambda: (lambda x: x.sort(stable=True).values, r(256, 1000)),
    "gather": lambda: (lambda x, i: x.gather(1, i), r(1000, 1000), randint(1000, (1000, 500))),
    "index-select": lambda: (lambda x, i: x[i], r(20000, 64), randint(20000, (20000,))),
    "index-add": lambda: (lambda x, i: x.new_zeros(5000, 64).index_add(0, i, x), r(50000, 64), randint(5000, (50000,))),
    "scatter-add": lambda: (
        lambda x, i: torch.zeros_like(x).scatter_add(1, i, x),
        r(500, 1000),
        randint(1000, (500, 1000)),
    ),
    "concatenate": lambda: (lambda *x: torch.cat(x, 1), *r(3, 8, 64, 32, 32).unbind()),
    "transpose": lambda: (lambda x: x.permute(0, 2, 3, 1).contiguous(), r(8, 64, 56, 56)),
    "tiny-matrices": lambda: (torch.bmm, r(20000, 4, 4), r(20000, 4, 4)),
    "matrix-vector": lambda: (torch.mv, r(2000, 2000), r(2000)),
    "distances": lambda: (torch.cdist, r(1000, 32), r(1000, 32)),
    "solve": lambda: (torch.linalg.solve, well_conditioned(256, 256), r(256, 32)),
    "cholesky": lambda: (torch.linalg.cholesky, positive_definite(256, 256)),
    "small-inverses": lambda: (torch.linalg.inv, well_conditioned(2000, 4, 4)),
    "spectrogram": lambda: (lambda x: torch.fft.rfft(x.unfold(-1, 400, 160)).abs(), r(4, 48000)),
    "exp-float64": lambda: (lambda x: (x.exp() * x.sin()).sum(1), r(1000, 500).double()),
    "running-sum-rows": lambda: (lambda x: x.cumsum(1), r(1000, 2000)),
    "running-sum-long": lambda: (lambda x: torch.where(x > 0, x.cumsum(0) - 1, 0), r(40000)),
    "running-product": lambda: (lambda x: x.cumprod(1), 1 + r(4096, 128) / 100),
    "product": lambda: (lambda x: x.prod(1), 1 + r(2000, 500) / 100),
    "logsumexp": lambda: (lambda x: x.logsumexp(0), r(2000, 1000)),
    "median": lambda: (lambda x: x.median(1).values, r(500, 1001)),
    "sort-long": lambda: (lambda x: x.sort(stable=True).values, r(200000)),
    "top-k-short": lambda: (lambda x: x.topk(2).values, r(16384, 64)),
    "roll": lambda: (lambda x: x.roll((3, 3), (1, 2)), r(8, 56, 56, 96)),
    "flip": lambda: (lambda x: x.flip(-1), r(8, 32, 64, 64)),
    "repeat-interleave": lambda: (lambda x: x.repeat_interleave(4, 1), r(4, 4, 512, 64)),
    "scatter-max": lambda: (
        lambda x, i: x.new_zeros(5000, 64).scatter_reduce(0, i[:, None].expand_as(x), x, "amax", include_self=False),
        r(30000, 64),
        randint(5000, (30000,)),
    ),
    "pairwise-distances": lambda: (F.pdist, r(500, 64)),
    "manhattan-distances": lambda: (lambda x, y: torch.cdist(x, y, p=1), r(500, 64), r(500, 64)),
    "batched-matmul": lambda: (torch.bmm, r(64, 128, 64), r(64, 64, 128)),
    "outer": lambda: (torch.outer, r(2000), r(1000)),
    "triangular-solve": lambda: (
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=True),
        well_conditioned(256, 256),
        r(256, 128),
    ),
    "small-solves": lambda: (torch.linalg.solve, well_conditioned(5000, 3, 3), r(5000, 3)),
    "small-cholesky": lambda: (torch.linalg.cholesky, positive_definite(1000, 8, 8)),
    "log-determinant": lambda: (lambda x: torch.linalg.slogdet(x)[1], well_conditioned(256, 256)),
    "determinant": lambda: (torch.linalg.det, r(5000, 3, 3)),
    "qr": lambda: (lambda x: torch.linalg.qr(x)[1], r(512, 128)),
    "eigenvalues": lambda: (torch.linalg.eigvalsh, positive_definite(128, 128)),
    "singular-values": lambda: (torch.linalg.svdvals, r(256, 128)),
    "matrix-exp": lambda: (torch.linalg.matrix_exp, r(16, 64, 64) / 8),
    "fft-2d": lambda: (lambda x: torch.fft.irfft2(torch.fft.rfft2(x)), r(16, 8, 64, 64)),
    "lgamma": lambda: (torch.lgamma, torch.rand(512, 1000) * 10 + 0.1),
}
LAYERS = CONVOLUTIONS | IMAGES | NORMS | SEQUENCES | OPERATORS

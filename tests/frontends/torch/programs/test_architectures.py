"""Small models of many kinds: run, trained on batches of changing size, and run again, against eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn

import hilo
from tests.support.torch_device import assert_same, compiled, counting, to_device


class Model(nn.Module):
    """`batch(n)` gives the arguments of `forward`. `fallbacks` are the operators that may run in eager."""

    fallbacks = ()

    def batch(self, n):
        return [torch.randn(n, 6)]


class PackedLstm(Model):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(9, 4, padding_idx=0), nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3)

    def batch(self, n):
        return [torch.randint(9, (4, n)), torch.randint(1, 5, (n,)).tolist()]

    def forward(self, ids, lengths):
        packed = rnn.pack_padded_sequence(self.embed(ids), lengths, enforce_sorted=False)
        states, (last, _) = self.lstm(packed)
        return rnn.pad_packed_sequence(states)[0], last


class Decoder(Model):
    def __init__(self):
        super().__init__()
        self.encode, self.cell = nn.GRU(6, 4, batch_first=True), nn.LSTMCell(4, 4)
        self.score, self.plain = nn.Bilinear(4, 4, 1), nn.RNNCell(4, 4, nonlinearity="relu")

    def batch(self, n):
        return [torch.randn(n, 3, 6)]

    def forward(self, x):
        memory, [h] = self.encode(x)
        c, outputs = torch.zeros_like(h), x.new_zeros(len(x), 2, 4)
        for t in range(2):
            weights = self.score(memory, h[:, None].expand_as(memory)).softmax(1)
            h, c = self.cell((weights * memory).sum(1), (h, c))
            outputs[:, t] = self.plain(h)
        return outputs


class SparseExperts(Model):
    fallbacks = ("nonzero",)

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(6, 3), nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        weights /= weights.sum(-1, keepdim=True)
        y = torch.zeros_like(x)
        for expert, mask in zip(self.experts, F.one_hot(chosen, 3).permute(2, 1, 0)):
            slot, token = torch.where(mask)
            y.index_add_(0, token, F.silu(expert(x[token])) * weights[token, slot, None])
        return y


class ExpertsWithCapacity(Model):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(6, 3), nn.Parameter(torch.randn(3, 6, 6))

    def forward(self, x):
        logits = self.gate(x)
        weight, chosen = logits.softmax(-1).max(-1)
        mask = F.one_hot(chosen, 3)
        place = (mask.cumsum(0) * mask).sum(-1) - 1
        dispatch = mask[..., None] * F.one_hot(place.clamp(max=1), 2)[:, None] * (place < 2)[:, None, None]
        y = torch.einsum("tec,td,edh->ech", dispatch.float(), x, self.experts).relu()
        return torch.einsum("tec,ech->th", dispatch * weight[:, None, None], y), logits.logsumexp(-1)


class GraphAttention(Model):
    def __init__(self):
        super().__init__()
        self.project, self.attend = nn.Linear(6, 4), nn.Linear(8, 1)

    def batch(self, n):
        return [torch.randn(n, 6), torch.randint(n, (2, 3 * n + 1))]

    def forward(self, x, edges):
        x, (start, end) = self.project(x), edges
        score = F.leaky_relu(self.attend(torch.cat([x[start], x.index_select(0, end)], 1)), 0.2).squeeze(1)
        top = score.new_zeros(len(x)).scatter_reduce(0, end, score.detach(), "amax", include_self=False)
        weight = (score - top[end]).exp()
        weight = weight / torch.zeros_like(top).scatter_add_(0, end, weight)[end]
        messages, index = x[start] * weight[:, None], end[:, None].expand(-1, 4)
        return [torch.zeros_like(x).scatter_reduce_(0, index, messages, how) for how in ("sum", "mean", "amax")]


class Diffusion(Model):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 8, 3, 2, 1, padding_mode="circular"), nn.ConvTranspose2d(8, 4, 4, 2, 1)
        self.time, self.norm, self.out = nn.Linear(8, 16), nn.GroupNorm(2, 8), nn.Conv2d(14, 2, 3, padding="same")
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.register_buffer("alphas", torch.linspace(0.99, 0.9, 10).cumprod(0))

    def batch(self, n):
        return [torch.randn(n, 2, 6, 6), torch.randint(10, (n,))]

    def forward(self, x, t):
        angles = t[:, None] * torch.exp(-torch.arange(4, device=x.device) / 2)
        scale, shift = self.time(torch.cat([angles.sin(), angles.cos()], -1))[..., None, None].chunk(2, 1)
        h = F.mish(self.norm(self.down(x * self.alphas.gather(0, t).view(-1, 1, 1, 1).sqrt())) * (1 + scale) + shift)
        tokens = h.flatten(2).mT
        h = h + self.attention(tokens, tokens, tokens)[0].mT.view_as(h)
        return self.out(torch.cat([x, self.up(h), F.interpolate(h, scale_factor=2, mode="bilinear")], 1))


class Detector(Model):
    fallbacks = ("nonzero", "index")

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(2, 6, 1)

    def batch(self, n):
        corner = torch.rand(n, 2) * 3
        return [torch.randn(1, 2, 4, 4), torch.cat([corner, corner + 1 + torch.rand(n, 2)], 1)]

    def forward(self, image, truth):
        y = self.head(image).permute(0, 2, 3, 1).contiguous().view(-1, 6)
        grid = torch.stack(torch.meshgrid([torch.arange(4, device=y.device)] * 2, indexing="ij"), -1).view(-1, 2)
        boxes = y.new_empty(16, 4)
        boxes[:, :2], boxes[:, 2:] = grid - y[:, :2].sigmoid(), grid + y[:, 2:4].exp()
        boxes[:, 0::2].clamp_(0, 4)
        sides = (boxes[:, None, 2:].minimum(truth[:, 2:]) - boxes[:, None, :2].maximum(truth[:, :2])).clamp(min=0)
        overlap, match = sides.prod(-1).max(1)
        good = overlap > 0.3
        labels = torch.full_like(match, -100)
        labels[good] = match[good] % 2
        order = y[:, 4].argsort(descending=True)[:5]
        return F.smooth_l1_loss(boxes[good], truth[match[good]]), F.cross_entropy(y[:, 4:], labels), boxes[order]


class ShiftedWindows(Model):
    def __init__(self):
        super().__init__()
        self.patches, self.bias = nn.Conv2d(2, 12, 2, 2), nn.Parameter(torch.randn(9, 2))
        self.register_buffer("relative", torch.randint(9, (4, 4)))

    def batch(self, n):
        return [torch.randn(n, 2, 7, 8).to(memory_format=torch.channels_last)]

    def forward(self, x):
        x = self.patches(F.pad(x, (0, 0, 0, 1), "reflect")).permute(0, 2, 3, 1).roll((-1, -1), (1, 2))
        q, k, v = x.view(-1, 2, 2, 2, 2, 12).transpose(2, 3).reshape(-1, 4, 3, 2, 2).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, self.bias[self.relative].permute(2, 0, 1))
        return F.pixel_shuffle(y.reshape(-1, 4, 4, 4), 2)


class RotaryGroupedQueries(Model):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(6), nn.Linear(6, 16, bias=False)

    def batch(self, n):
        return [torch.randn(2, n, 6)]

    def forward(self, x):
        angles = torch.outer(*(torch.arange(n, device=x.device).float() for n in (x.shape[1], 2)))
        turns = torch.polar(torch.ones_like(angles), angles)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (4, 4)).transpose(1, 2).split([2, 1, 1], 1)
        q, k = (torch.view_as_real(torch.view_as_complex(z.unflatten(-1, (2, 2))) * turns).flatten(3) for z in (q, k))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class Translator(Model):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(4, 2, 1, 1, 8, dropout=0, batch_first=True)

    def batch(self, n):
        return [torch.randn(2, n, 4), torch.randn(2, 3, 4), torch.arange(n) >= torch.tensor([[n], [2]])]

    def forward(self, source, target, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(3, source.device)
        masks = {"tgt_mask": causal, "src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return self.transformer(source, target, **masks)


class StateSpace(Model):
    def __init__(self):
        super().__init__()
        self.mix, self.decay = nn.Conv1d(3, 3, 3, padding=2, groups=3), nn.Parameter(torch.randn(3, 1))

    def batch(self, n):
        return [torch.randn(2, 3, n)]

    def forward(self, x):
        n = x.shape[-1]
        x = self.mix(x)[..., :n]
        logs = (-F.softplus(x) * self.decay.exp()).cumsum(-1)
        later = torch.ones(n, n, dtype=torch.bool, device=x.device).triu(1)
        scanned = (logs[..., None] - logs[..., None, :]).masked_fill(later, -torch.inf).exp() @ x[..., None]
        return scanned, torch.fft.irfft(torch.fft.rfft(x, 2 * n) * torch.fft.rfft(logs.exp(), 2 * n))[..., :n]


class Quantiser(Model):
    def __init__(self):
        super().__init__()
        self.encode = parametrizations.weight_norm(nn.Linear(6, 3))
        self.register_buffer("codes", torch.randn(4, 3))

    def forward(self, x):
        z = self.encode(x)
        nearest = torch.cdist(z, self.codes).argmin(1)
        codes = F.embedding(nearest, self.codes)
        if self.training:
            self.codes.data.mul_(0.9).add_(F.one_hot(nearest, 4).type_as(z).t() @ z.detach(), alpha=0.1)
        return z + (codes - z).detach(), F.mse_loss(z, codes)


class Critic(Model):
    def __init__(self):
        super().__init__()
        first = parametrizations.spectral_norm(nn.Conv3d(1, 4, 2))
        norm = nn.InstanceNorm3d(4, affine=True, track_running_stats=True)
        self.layers = nn.Sequential(first, norm, nn.PReLU(4), nn.MaxPool3d(2, ceil_mode=True), nn.AdaptiveAvgPool3d(1))

    def batch(self, n):
        return [torch.randn(n, 1, 4, 4, 4)]

    def forward(self, x):
        return self.layers(x)


class MobileBlock(Model):
    def __init__(self):
        super().__init__()
        depthwise = nn.Conv2d(4, 8, 3, 2, 2, dilation=2, groups=4, bias=False)
        self.layers = nn.Sequential(depthwise, nn.BatchNorm2d(8, momentum=None), nn.Hardswish(True), nn.ReLU6(True))
        self.excite = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid(True))

    def batch(self, n):
        return [torch.randn(n, 4, 7, 5)]

    def forward(self, x):
        x = self.layers(x)
        return F.local_response_norm(F.channel_shuffle(x * self.excite(x), 2), 3)


class Recommender(Model):
    def __init__(self):
        super().__init__()
        self.bags, self.items = nn.EmbeddingBag(9, 4), nn.Embedding(9, 4, max_norm=1.0)

    def batch(self, n):
        return [torch.randint(9, (2 * n + 1,)), torch.arange(n) * 2, torch.randint(9, (n, 2))]

    def forward(self, ids, offsets, items):
        features = torch.cat([self.bags(ids, offsets)[:, None], self.items(items)], 1)
        rows, columns = torch.triu_indices(3, 3, 1, device=ids.device)
        pairs = torch.bmm(features, features.mT)[:, rows, columns]
        return F.binary_cross_entropy_with_logits(pairs, (pairs > 0).float(), reduction="none")


class SpatialTransformer(Model):
    def __init__(self):
        super().__init__()
        self.locate = nn.Linear(25, 6)

    def batch(self, n):
        return [torch.randn(n, 1, 5, 5)]

    def forward(self, x):
        grid = F.affine_grid(self.locate(x.flatten(1)).view(-1, 2, 3), x.size(), align_corners=False)
        return F.fold(F.unfold(F.grid_sample(x, grid, align_corners=False), 2).tanh(), 5, 2)


class Policy(Model):
    def __init__(self):
        super().__init__()
        self.head, self.spread = nn.Linear(6, 3), nn.Parameter(torch.zeros(3))

    def batch(self, n):
        return [torch.randn(n, 6), torch.randint(3, (n,))]

    def forward(self, x, action):
        y, families = self.head(x), torch.distributions
        choice, normal = families.Categorical(logits=y), families.Normal(y, self.spread.exp())
        ratio = choice.log_prob(action).exp()
        divergence = families.kl_divergence(normal, families.Normal(0.0, torch.ones_like(y)))
        beta = families.Beta(F.softplus(y) + 1, 2.0).entropy()
        return torch.min(ratio, ratio.clamp(0.2, 0.4)), choice.entropy(), divergence, beta


class Speech(Model):
    fallbacks = ("_ctc_loss",)

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(5, 8, 1), nn.GLU(1), nn.BatchNorm1d(4))

    def batch(self, n):
        return [torch.randn(n, 24), torch.randint(1, 4, (n, 2))]

    def forward(self, wave, text):
        spectrum = torch.stft(wave, 8, 4, window=torch.hann_window(8, device=wave.device), return_complex=True)
        logits = self.layers(spectrum.abs().log1p()).permute(2, 0, 1).log_softmax(-1)
        return F.ctc_loss(logits, text, [7] * len(text), [2] * len(text))


class Renderer(Model):
    def __init__(self):
        super().__init__()
        self.field = nn.Linear(6, 5)

    def forward(self, x):
        opacity = self.field(x).sigmoid()
        weights = opacity * torch.cumprod(F.pad(1 - opacity, (1, 0), value=1.0), -1)[:, :-1]
        spread = weights.cumsum(-1)
        at = torch.linspace(0, 0.9, 3, device=x.device).expand(len(x), 3).contiguous()
        above = torch.searchsorted(spread.detach(), at, right=True).clamp_max(4)
        return spread.take_along_dim(above, 1).sort(-1).values.diff(), F.normalize(weights).std(0)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, width):
        ctx.save_for_backward(x)
        ctx.width = width
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > ctx.width] = 0
        return gradient, None


class Spiking(Model):
    def __init__(self):
        super().__init__()
        self.synapses = nn.Linear(6, 6)

    def forward(self, x):
        potential, count = torch.zeros_like(x), 0
        for _ in range(3):
            potential = 0.9 * potential + self.synapses(x)
            x = Spike.apply(potential - 0.3, 0.7)
            potential, count = potential * (1 - x), count + x
        return count


class EarlyExit(Model):
    def __init__(self):
        super().__init__()
        self.layer, self.exits = nn.Linear(6, 6), []

    def forward(self, x):
        for depth in range(3):
            x = self.layer(x).relu_()
            if x.mean() < 0.2:
                self.exits.append(depth)
                break
            x = x / x.max().item()
        return x


class GaussianProcess(Model):
    fallbacks = ("linalg_cholesky_ex", "_linalg_check_errors")

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full([6], 0.3))

    def forward(self, x):
        kernel = torch.exp(-((x[:, None] - x) * self.scale).pow(2).sum(-1))
        kernel = kernel + 0.5 * torch.eye(len(x), device=x.device)
        factor = torch.linalg.cholesky(kernel)
        return torch.cholesky_solve(x[:, :1], factor), factor.diagonal().log()


def use(model, run, batches):
    """Everything that a user would see."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5), []
    for batch in batches:
        optimizer.zero_grad()
        seen.append(run(*batch))
        sum(y.sin().mean() for y in torch.utils._pytree.tree_leaves(seen[-1])).backward()
        optimizer.step()
    model.eval()
    with torch.inference_mode():
        return seen, [run(*batch) for batch in batches[:2]], model.state_dict()


QUICK = [Spiking]
BREAK_IN_A_LOOP = [PackedLstm, Decoder, SparseExperts, EarlyExit]
"""Dynamo may capture nothing of these."""


@pytest.mark.parametrize("route", ["device", "compile", pytest.param("dynamic", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.sweep) for kind in Model.__subclasses__()]
)
def test_matches_eager(kind, route):
    torch.manual_seed(0)
    model = kind()
    batches, eager = [model.batch(n) for n in (5, 7, 3)], copy.deepcopy(model)
    expected = use(eager, eager, batches)
    with counting() as counts:
        if route == "device":
            assert_same(use(model.to(hilo.device()), model, to_device(batches)), expected)
        else:
            assert_same(use(model, compiled(model, dynamic=route == "dynamic" or None), batches), expected)
    assert counts.executions or (route != "device" and kind in BREAK_IN_A_LOOP)
    assert not [name for name in counts.fallbacks if not any(allowed in name for allowed in kind.fallbacks)]

"""ECAPA-TDNN from samples to scores, as one graph. Channels come last, and each convolution is a
projection of gathered frames. Every clip of a batch is reflected at its own end, and every
statistic is over its own frames, so padding changes nothing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrt_exporters.attention import hiding
from voxrt_exporters.layers import Linear, frozen, length_mask

SAMPLE_RATE, N_FFT, HOP = 16000, 400, 160
TOP_DB, LEAST_POWER = 80.0, 1e-10
LEAST_VARIANCE = 1e-12


class FrontEnd(nn.Module):
    """SpeechBrain's Fbank. The STFT is a convolution, which every execution provider has."""

    def __init__(self, mels: int) -> None:
        super().__init__()
        bins = torch.arange(N_FFT // 2 + 1, dtype=torch.float64)
        angles = 2 * math.pi / N_FFT * bins[:, None] * torch.arange(N_FFT)
        waves = torch.cat([angles.cos(), angles.sin()]) * torch.hamming_window(N_FFT)
        self.waves = frozen(waves.float()[:, None, None])
        top = 2595 * math.log10(1 + SAMPLE_RATE / 2 / 700)
        points = 700 * (10 ** (torch.linspace(0, top, mels + 2) / 2595) - 1)
        distance = (bins.float() * SAMPLE_RATE / N_FFT - points[1:-1, None]).abs()
        filters = (1 - distance / points.diff()[:-1, None]).clamp(min=0)
        self.mel = Linear(torch.cat([filters, filters], dim=1), None, exact=True)

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Decibels [B, F, M] less their mean, and which frames [B, F, 1] are the clip's."""
        audio = audio * length_mask(lengths, audio.shape[1])
        parts = functional.conv2d(audio[:, None, None], self.waves, None, (1, HOP), (0, N_FFT // 2))
        power = self.mel((parts * parts)[:, :, 0].transpose(1, 2))
        decibels = power.clamp(min=LEAST_POWER).log() * (10 / math.log(10))
        mask = length_mask(lengths + 1, decibels.shape[1], HOP)[..., None]
        peak = (decibels + hiding(mask)).amax(dim=(1, 2), keepdim=True)
        decibels = torch.maximum(decibels, peak - TOP_DB)
        return decibels - _mean(decibels, mask / mask.sum(1, keepdim=True)), mask


def _mean(x: Tensor, shares: Tensor) -> Tensor:
    """shares: [B, F, 1], which sum to 1."""
    return shares.transpose(1, 2) @ x


def _projection(layer: Any, *, exact: bool = False) -> Linear:
    weight = layer.weight if layer.weight.ndim == 2 else layer.weight.transpose(1, 2).flatten(1)
    return Linear(weight, layer.bias, exact=exact)


class Affine(nn.Module):
    """A batch norm. Each follows an activation, so none folds into the projection before it."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.scale = frozen(norm.weight / (norm.running_var + norm.eps).sqrt())
        self.shift = frozen(norm.bias - norm.running_mean * self.scale)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class Unit(nn.Module):
    def __init__(self, source: Any, *, exact: bool = False) -> None:
        super().__init__()
        self.width = source.conv.conv.kernel_size[0]
        self.project, self.norm = (
            _projection(source.conv.conv, exact=exact),
            Affine(source.norm.norm),
        )

    def forward(self, x: Tensor, taps: Tensor | None = None) -> Tensor:
        if taps is not None:
            x = functional.embedding(taps, x.flatten(0, 1)).flatten(2)
        result: Tensor = self.norm(self.project(x).relu())
        return result


def _taps(mask: Tensor, last: Tensor, width: int, dilation: int) -> Tensor:
    """[B, F, width] the frames that a convolution reads, among all of the batch's."""
    rows, frames, _ = mask.shape
    offsets = (torch.arange(width) - width // 2) * dilation
    places = (torch.arange(frames)[:, None] + offsets).int()
    places = torch.maximum(places, -places)
    # Far past a clip's end any frame will do, as long as it exists.
    reflected = torch.maximum(torch.minimum(places, 2 * last - places), 0 * last)
    return reflected + (torch.arange(rows)[:, None, None] * frames).int()


class Block(nn.Module):
    def __init__(self, source: Any, dilation: int) -> None:
        super().__init__()
        self.first, self.last, self.dilation = Unit(source.tdnn1), Unit(source.tdnn2), dilation
        self.scales = nn.ModuleList(map(Unit, source.res2net_block.blocks.children()))
        self.width = source.res2net_block.blocks.get_submodule("0").conv.conv.kernel_size[0]
        squeeze, excite = (_projection(x.conv, exact=True) for x in source.se_block.children())
        self.gate = nn.Sequential(squeeze, nn.ReLU(), excite, nn.Sigmoid())

    def forward(self, x: Tensor, shares: Tensor, last: Tensor) -> Tensor:
        taps = _taps(shares, last, self.width, self.dilation)
        parts = list(self.first(x).chunk(len(self.scales) + 1, dim=-1))
        for index, unit in enumerate(self.scales, 1):
            parts[index] = unit(
                parts[index] + parts[index - 1] if index > 1 else parts[index], taps
            )
        mixed = self.last(torch.cat(parts, dim=-1))
        return torch.add(x, mixed * self.gate(_mean(mixed, shares)))


class Pooling(nn.Module):
    """Attentive statistics. What the attention knows of the whole clip is projected only once."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        context = source.tdnn.conv.conv
        own, whole = context.weight[..., 0].tensor_split([context.in_channels // 3], dim=1)
        self.own, self.whole = (
            Linear(own.clone(), None),
            Linear(whole.clone(), context.bias, exact=True),
        )
        self.score = nn.Sequential(nn.ReLU(), Affine(source.tdnn.norm.norm), nn.Tanh())
        # A bias would shift all of a channel's scores alike.
        self.channels = Linear(source.conv.conv.weight[..., 0], None)

    def forward(self, x: Tensor, mask: Tensor, shares: Tensor) -> Tensor:
        mean = _mean(x, shares)
        centred = x - mean
        squares = centred * centred
        whole = torch.cat([mean, _mean(squares, shares).clamp(min=LEAST_VARIANCE).sqrt()], dim=-1)
        scores = self.channels(self.score(self.own(x) + self.whole(whole))) + hiding(mask)
        weights = (scores - scores.amax(1, keepdim=True)).exp()
        total = _mean(weights, shares)
        shift = _mean(weights * centred, shares) / total
        variance = _mean(weights * squares, shares) / total - shift * shift
        return torch.cat([mean + shift, variance.clamp(min=LEAST_VARIANCE).sqrt()], dim=-1)


class Classifier(nn.Module):
    def __init__(self, source: Any, head: Any, dilations: Sequence[int]) -> None:
        super().__init__()
        first, *blocks = source.blocks.children()
        self.front_end = FrontEnd(first.conv.conv.in_channels)
        self.first, self.dilation = Unit(first, exact=True), dilations[0]
        self.blocks = nn.ModuleList(
            Block(*own) for own in zip(blocks, dilations[1:-1], strict=True)
        )
        self.mix, self.pooling = Unit(source.mfa), Pooling(source.asp)
        self.embed = nn.Sequential(
            Affine(source.asp_bn.norm), _projection(source.fc.conv, exact=True)
        )
        hidden = head.DNN.block_0
        self.head = nn.Sequential(
            *(nn.LeakyReLU(), Affine(head.norm.norm), _projection(hidden.linear.w, exact=True)),
            *(nn.LeakyReLU(), Affine(hidden.norm.norm), _projection(head.out.w, exact=True)),
        )

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, mask = self.front_end(audio, lengths)
        shares, last = (
            mask / mask.sum(1, keepdim=True),
            mask.int().sum(1, keepdim=True).int() - 1,
        )
        found = [self.first(x, _taps(mask, last, self.first.width, self.dilation))]
        for block in self.blocks:
            found.append(block(found[-1], shares, last))
        pooled = self.pooling(self.mix(torch.cat(found[1:], dim=-1)), mask, shares)
        embedding = self.embed(pooled)
        return self.head(embedding)[:, 0].log_softmax(dim=-1), embedding[:, 0]

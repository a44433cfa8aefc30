"""Calibrated int8 forms of the shared layers, computed in torch as an engine would compute them."""

import copy
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrt_exporters.layers import Linear, MemoryAttention, TiedVocabulary, frozen, replace_layers
from voxrt_exporters.spec import Graphs

MEMORY_HEADROOM = 1.25  # real speech reaches a little past the calibration set
RESCORED_TOKENS = 32
VOCABULARY_BLOCK = 128


class Range:
    """What calibration saw in each channel of an activation."""

    def __init__(self) -> None:
        self.low, self.high = torch.tensor(torch.inf), torch.tensor(-torch.inf)
        self._sum, self._count = torch.tensor(0.0), 0

    def add(self, x: Tensor) -> None:
        rows = x.flatten(0, -2)
        self.low = torch.minimum(self.low, rows.amin(0))
        self.high = torch.maximum(self.high, rows.amax(0))
        self._sum, self._count = self._sum + rows.sum(0), self._count + len(rows)

    @property
    def mean(self) -> Tensor:
        return self._sum / self._count

    def reach(self, centre: Tensor | float = 0.0) -> Tensor:
        return torch.maximum(self.high - centre, centre - self.low).clamp(min=1e-6)


def round_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 weights [out, in] and a scale for each output.

    x86 without VNNI adds two neighbouring uint8 x int8 products in 16 bits, and saturates. It
    cannot if each pair of weights sums to at most 128, which costs well under one bit.
    """
    pairs = functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(-1)
    # 127 leaves room for both of a pair to round up.
    scale = torch.maximum(weight.abs().amax(1), pairs.abs().amax(1)).clamp(min=1e-12) / 127
    return (weight / scale[:, None]).round().to(torch.int8), scale


class Int8Linear(nn.Module):
    """int8 weights, and activations rounded to 8 bits as they come.

    A few input channels are far larger than the rest and would take all the resolution. They are
    scaled down, and their weights up (SmoothQuant). After a norm, that is free, as is centring.

    per_row: each token gets its own scale, so that it does not depend on the others.
    """

    def __init__(self, source: Linear, seen: Range, *, per_row: bool) -> None:
        super().__init__()
        self.per_row = per_row
        self.norm = copy.deepcopy(source.norm)
        centre = seen.mean if isinstance(self.norm, nn.LayerNorm) else torch.zeros_like(seen.mean)
        reach = seen.reach(centre)
        # Channels below the median are left alone: raising them would raise their noise too.
        smoothing = (reach / reach.median()).clamp(min=1).sqrt()
        self.input_scale: Tensor | None = None
        if isinstance(self.norm, nn.LayerNorm):
            self.norm.weight = frozen(self.norm.weight / smoothing)
            self.norm.bias = frozen((self.norm.bias - centre) / smoothing)
        else:
            self.input_scale = frozen(1 / smoothing)
        weight, scale = round_weights(source.weight * smoothing)
        self.weight, self.scale = frozen(weight.T.contiguous()), frozen(scale)  # [in, out]
        # On average, the bias can make up for the rounding of the weights.
        rounded = (weight * scale[:, None]) @ ((seen.mean - centre) / smoothing)
        self.bias = frozen(source.bias + source.weight @ seen.mean - rounded)

    def prepare(self, x: Tensor) -> Tensor:
        normed: Tensor = self.norm(x)
        return normed if self.input_scale is None else normed * self.input_scale

    def forward(self, x: Tensor) -> Tensor:
        x = self.prepare(x)
        if self.per_row:
            step = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
            levels = (x / step).round()
        else:
            low, high = x.min().clamp(max=0), x.max().clamp(min=0)
            step = (high - low).clamp(min=1e-12) / 255
            zero = (-low / step).round()
            levels = ((x / step).round() + zero).clamp(0, 255) - zero
        return torch.addcmul(self.bias, levels @ self.weight.float(), step * self.scale)


class Int8MemoryAttention(MemoryAttention):
    """Keys and values kept in int8: a decoder step is bound by how many bytes it reads."""

    def __init__(self, source: MemoryAttention, seen: Range) -> None:
        nn.Module.__init__(self)
        self.keys, self.values, self.heads = source.keys, source.values, source.heads
        for state in (self.keys, self.values):
            state.info = msgspec.structs.replace(state.info, dtype="int8")
        self.projection = source.projection
        step = seen.reach() * MEMORY_HEADROOM / 127
        self.step = frozen(step)
        self.key_step, self.value_step = (
            frozen(part.reshape(1, self.heads, 1, -1).clone()) for part in step.chunk(2)
        )

    def round(self, projected: Tensor) -> Tensor:
        return (projected / self.step).round().clamp(-128, 127).to(torch.int8)

    def fill(self, encoded: Tensor) -> None:
        self.store(self.round(self.projection(encoded)))

    def stored(self, frames: int) -> tuple[Tensor, Tensor]:
        keys, values = super().stored(frames)
        return keys * self.key_step, values * self.value_step


class Int8Vocabulary(nn.Module):
    """Scores every token from a 4-bit table, then the best few again from the 8-bit one.

    The table is half of what a small decoder reads at each step, and only the top of the
    distribution needs to be precise.
    """

    def __init__(self, source: TiedVocabulary) -> None:
        super().__init__()
        # Every row leans the same way. That part is kept in float, and leaves less to round.
        self.centre = frozen(source.table.mean(0))
        table = source.table - self.centre
        self.row_scale = frozen(table.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127)
        self.rows = frozen((table / self.row_scale).round().to(torch.int8))
        blocks = _blocks(table)
        # The largest value of a block takes the one level, -8, that has no positive twin.
        scale = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
        levels = torch.nan_to_num(blocks / scale).round().clamp(-8, 7)
        self.coarse, self.coarse_scale = frozen(levels.to(torch.int8)), frozen(scale[..., 0])

    def embed(self, tokens: Tensor) -> Tensor:
        return self._centred_rows(tokens) + self.centre

    def forward(self, x: Tensor) -> Tensor:
        """Logits less a constant for each position, which no softmax notices."""
        logits = self.coarse_logits(x)
        best = logits.topk(min(RESCORED_TOKENS, len(self.rows)), sorted=False).indices
        return logits.scatter(-1, best, (self._centred_rows(best) @ x[..., None])[..., 0])

    def coarse_logits(self, x: Tensor) -> Tensor:
        blocks = _blocks(x)
        step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        rounded = ((blocks / step).round() * step).flatten(-2)
        return functional.linear(rounded, (self.coarse * self.coarse_scale[..., None]).flatten(1))

    def _centred_rows(self, tokens: Tensor) -> Tensor:
        rows = functional.embedding(tokens, self.rows).float()
        return rows * functional.embedding(tokens, self.row_scale)


def _blocks(x: Tensor) -> Tensor:
    padded = functional.pad(x, (0, -x.shape[-1] % VOCABULARY_BLOCK))
    return torch.unflatten(padded, -1, (-1, VOCABULARY_BLOCK))


def quantize_int8(graphs: Graphs, calibrate: Callable[[], None]) -> None:
    """Watch the layers while `calibrate` runs the graphs, then swap in their int8 forms."""
    seen = _observe(graphs, calibrate)
    done: dict[nn.Module, nn.Module] = {}
    # A layer that several graphs hold takes its form from the first: the one that runs it.
    for graph in graphs.values():

        def form(layer: nn.Module, per_row: bool = graph.batch is not None) -> nn.Module | None:
            if isinstance(layer, Linear) and not layer.exact:
                return Int8Linear(layer, seen[layer], per_row=per_row)
            if isinstance(layer, MemoryAttention):
                return Int8MemoryAttention(layer, seen[layer])
            return Int8Vocabulary(layer) if isinstance(layer, TiedVocabulary) else None

        replace_layers(graph.module, form, done)


def _observe(graphs: Graphs, calibrate: Callable[[], None]) -> dict[nn.Module, Range]:
    """The range of each Linear's input, and of each MemoryAttention's keys and values."""
    seen: dict[nn.Module, Range] = {}
    hooks = []
    for layer in {layer for graph in graphs.values() for layer in graph.module.modules()}:
        if isinstance(layer, Linear | MemoryAttention):
            watched = layer.norm if isinstance(layer, Linear) else layer.projection
            seen[layer] = Range()
            hooks.append(watched.register_forward_hook(lambda _, __, x, r=seen[layer]: r.add(x)))
    calibrate()
    for hook in hooks:
        hook.remove()
    return seen

"""Quantized forms of the shared layers, computed in torch as an engine would compute them."""

import copy
from dataclasses import replace

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrt_exporters.attention import MemoryAttention
from voxrt_exporters.layers import Linear, RMSNorm, TiedVocabulary, frozen
from voxrt_exporters.rounding import (
    Scheme,
    grid,
    in_blocks,
    restore,
    round_activations,
    round_to_grid,
    round_weights,
)

MEMORY_HEADROOM = 1.25  # real speech reaches a little past the calibration set
RESCORED_TOKENS = 32
COARSE_BLOCK = 128


class Seen:
    """What calibration saw in each channel of an activation."""

    def __init__(self, correlated: bool) -> None:
        self.low, self.high = torch.tensor(torch.inf), torch.tensor(-torch.inf)
        self._sum, self.count = torch.tensor(0.0), 0
        self._products = torch.tensor(0.0) if correlated else None
        self.result: Seen | None = None
        """Of the layer that takes it, where that is needed."""

    def add(self, x: Tensor) -> None:
        rows = x.reshape(-1, x.shape[-1])
        self.low = torch.minimum(self.low, rows.amin(0))
        self.high = torch.maximum(self.high, rows.amax(0))
        self._sum, self.count = self._sum + rows.sum(0), self.count + len(rows)
        if self._products is not None:
            self._products = torch.addmm(self._products, rows.T, rows)

    @property
    def mean(self) -> Tensor:
        return self._sum / self.count

    def reach(self, centre: Tensor | float = 0.0) -> Tensor:
        return torch.maximum(self.high - centre, centre - self.low).clamp(min=1e-6)

    def correlation(self, centre: Tensor, smoothing: Tensor) -> Tensor | None:
        """Of (x - centre) / smoothing, for a centre that is 0 or the mean."""
        if self._products is None:
            return None
        return (self._products / self.count - centre.outer(centre)) / smoothing.outer(smoothing)


class QuantizedLinear(nn.Module):
    """Weights as integer levels, and activations rounded as they come.

    Where a whole row of activations shares a step, a few channels far larger than the rest would
    take all the resolution. They are scaled down, and their weights up (SmoothQuant). After a
    norm, that is free, as is centring after one that has a bias.
    """

    def __init__(self, source: Linear, seen: Seen, scheme: Scheme) -> None:
        super().__init__()
        self.scheme, self.inputs, self.outputs = scheme, source.inputs, source.outputs
        self.norm = copy.deepcopy(source.norm)
        centre, smoothing = torch.zeros(self.inputs), torch.ones(self.inputs)
        self.input_scale: Tensor | None = None
        if scheme.smoothed:
            if isinstance(self.norm, nn.LayerNorm):
                centre = seen.mean
            reach = seen.reach(centre)
            # Channels below the median are left alone: raising them would raise their noise too.
            smoothing = (reach / reach.median()).clamp(min=1).sqrt()
            self._divide_inputs(centre, smoothing)
        self._smoothing = smoothing
        weight = self._weight_of(source)
        correlation = seen.correlation(centre, smoothing)
        levels, scale = round_weights(weight * smoothing, scheme, correlation)
        self.levels, self.scale = frozen(levels), frozen(scale)
        self.bias: Tensor | None = None
        if source.bias is not None or isinstance(self.norm, nn.LayerNorm):
            # On average, a bias can make up for the rounding of the weights.
            error = weight @ seen.mean - restore(levels, scale) @ ((seen.mean - centre) / smoothing)
            self.bias = frozen(error if source.bias is None else source.bias + error)
        self.grids: tuple[tuple[float, int], ...] = ()
        if result := seen.result:
            # One range serves all outputs, so each is first brought to the same size.
            reach = result.reach(0 if self.bias is None else self.bias)
            self.output_scale = frozen(reach.clamp(min=reach.median()))
            taken = ((end - centre) / smoothing for end in (seen.low, seen.high))
            self.grids = grid(*taken), grid(-torch.ones(1), torch.ones(1))

    def _weight_of(self, source: Linear) -> Tensor:
        return source.matrix()

    def _divide_inputs(self, centre: Tensor, smoothing: Tensor) -> None:
        if isinstance(self.norm, nn.LayerNorm):
            self.norm.bias = frozen((self.norm.bias - centre) / smoothing)
        if isinstance(self.norm, nn.LayerNorm | RMSNorm):
            self.norm.weight = frozen(self.norm.weight / smoothing)
        else:
            self.input_scale = frozen(1 / smoothing)

    def prepare(self, x: Tensor) -> Tensor:
        normed: Tensor = self.norm(x)
        return normed if self.input_scale is None else normed * self.input_scale

    def forward(self, x: Tensor) -> Tensor:
        x, how = self.prepare(x), (self.scheme.activations, self.scheme.activation_block)
        rounded = round_to_grid(x, *self.grids[0]) if self.grids else round_activations(x, *how)
        # A few rows at a time, so that a large layer is never whole in float.
        parts = zip(self.levels.split(512), self.scale.split(512), strict=True)
        product = torch.cat([functional.linear(rounded, restore(*part)) for part in parts], dim=-1)
        if self.grids:
            product = round_to_grid(product / self.output_scale, *self.grids[1]) * self.output_scale
        return product if self.bias is None else product + self.bias


class QuantizedVocabulary(QuantizedLinear):
    """Always in 8 bits, which an embedding needs. Gives logits less a constant for each position,
    which no softmax notices."""

    def __init__(self, source: TiedVocabulary, seen: Seen, scheme: Scheme) -> None:
        # Only engines that round activations by block take 8-bit weights by block.
        blocks = scheme.blocks and scheme.activations == "block"
        floats = scheme.floats if blocks or scheme.activations == "float" else torch.float32
        super().__init__(source, seen, replace(scheme, bits=8, blocks=blocks, floats=floats))
        self.unsmoothing = frozen(1 / self._smoothing)

    def _weight_of(self, source: Linear) -> Tensor:
        # Every row leans the same way. That part is kept in float, and leaves less to round.
        table = source.matrix()
        self.centre = frozen(table.mean(0))
        return table - self.centre

    def embed(self, tokens: Tensor) -> Tensor:
        return self.rows(tokens) * self.unsmoothing + self.centre

    def rows(self, tokens: Tensor) -> Tensor:
        return restore(*(functional.embedding(tokens, x) for x in (self.levels, self.scale)))


class RescoredVocabulary(nn.Module):
    """Scores every token from a 4-bit table, then the best few again from the 8-bit one.

    The table is half of what a small decoder reads at each step, and only the top of the
    distribution needs to be precise.
    """

    def __init__(self, source: TiedVocabulary) -> None:
        super().__init__()
        self.norm, self.bias, self.inputs = source.norm, source.bias, source.inputs
        table = source.matrix()
        self.centre = frozen(table.mean(0))
        table = table - self.centre
        self.rows, self.row_scale = map(frozen, round_weights(table, Scheme(bits=8)))
        blocks = in_blocks(table, COARSE_BLOCK)
        # The largest value of a block takes the one level, -8, that has no positive twin.
        scale = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
        levels = torch.nan_to_num(blocks / scale).round().clamp(-8, 7).flatten(1)
        self.coarse, self.coarse_scale = frozen(levels.to(torch.int8)), frozen(scale[..., 0])

    def embed(self, tokens: Tensor) -> Tensor:
        return self._centred_rows(tokens) + self.centre

    def forward(self, x: Tensor) -> Tensor:
        """Logits less a constant for each position."""
        x = self.norm(x)
        logits = self.coarse_logits(x)
        ranked = logits if self.bias is None else logits + self.bias
        best = ranked.topk(min(RESCORED_TOKENS, len(self.rows)), sorted=False).indices
        logits = logits.scatter(-1, best, (self._centred_rows(best) @ x[..., None])[..., 0])
        return logits if self.bias is None else logits + self.bias

    def coarse_logits(self, x: Tensor) -> Tensor:
        rounded = round_activations(in_blocks(x, COARSE_BLOCK), "row").flatten(-2)
        return functional.linear(rounded, restore(self.coarse, self.coarse_scale))

    def _centred_rows(self, tokens: Tensor) -> Tensor:
        rows = functional.embedding(tokens, self.rows).float()
        return rows * functional.embedding(tokens, self.row_scale)


class Int8MemoryAttention(MemoryAttention):
    """Keys and values kept in int8: a decoder step is bound by how many bytes it reads."""

    def __init__(self, source: MemoryAttention, seen: Seen) -> None:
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

    def fill(self, encoded: Tensor) -> None:
        levels = (self.projection(encoded) / self.step).round().clamp(-128, 127)
        self.store(levels.to(torch.int8))

    def stored(self, frames: int) -> tuple[Tensor, Tensor]:
        keys, values = super().stored(frames)
        return keys * self.key_step, values * self.value_step

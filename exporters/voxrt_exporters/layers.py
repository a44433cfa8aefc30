"""The layers that families are built from. Each target supplies its own form of them.

The code here is their meaning: plain torch, which calibration and the parity check run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrt_exporters.weights import derived, value


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


class Linear(nn.Module):
    """A projection.

    weight: [out, in]. It may still be on disk.
    norm: a norm or an activation that feeds only it, so that a target can fold that in.
    exact: keep it in float, because it is small or sensitive.
    spiky: its input has outliers that calibration may never see.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        *,
        norm: nn.Module | None = None,
        exact: bool = False,
        spiky: bool = False,
    ) -> None:
        super().__init__()
        self.outputs, self.inputs = weight.shape
        self.weight = None if weight.is_meta else frozen(weight)
        self._read = partial(value, weight) if weight.is_meta else None
        self.bias = None if bias is None else frozen(bias)
        self.norm = norm or nn.Identity()
        self.exact, self.spiky = exact, spiky

    def matrix(self) -> Tensor:
        weight = self._read() if self._read else self.weight
        assert weight is not None
        return weight

    def pack(self) -> None:
        """Called before tracing, which needs the weight in memory."""
        self.weight, self._read = frozen(self.matrix()), None

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(self.norm(x), self.matrix(), self.bias)


def linear(*parts: Any, norm: nn.Module | None = None, times: float = 1) -> Linear:
    """A source model's projections of one input, side by side. A convolution of width 1 will do."""

    def join(*tensors: Tensor) -> Tensor:
        whole = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        return whole if times == 1 else whole * times

    weight = derived(lambda *weights: join(*weights).flatten(1), *(part.weight for part in parts))
    if all(part.bias is None for part in parts):
        return Linear(weight, None, norm=norm)
    biases = (torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts)
    return Linear(weight, join(*biases), norm=norm)


class RMSNorm(nn.Module):
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = frozen(weight), epsilon

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


class Gate(nn.Module):
    """SwiGLU: [..., 2 * W] to [..., W]."""

    def forward(self, x: Tensor) -> Tensor:
        gate, passed = x.chunk(2, dim=-1)
        return functional.silu(gate) * passed


class TiedVocabulary(Linear):
    """One table [V, W] that scores tokens and embeds them."""

    def embed(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.matrix())


class Conv3(nn.Module):
    """A convolution of width 3 over time, [B, F, in] to [B, F / stride, out], as a projection."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int, *, exact: bool = False) -> None:
        super().__init__()
        self.projection = Linear(weight.transpose(1, 2).flatten(1), bias, exact=exact)
        self.stride = stride

    def forward(self, x: Tensor, before: Tensor | None = None) -> Tensor:
        """before: [B, 3 - stride, in] the frames before x, for a causal convolution. Without
        them it is centred, with zeros on both sides."""
        step, frames = self.stride, x.shape[1]
        padded = functional.pad(x, (0, 0, 1, 1)) if before is None else torch.cat([before, x], 1)
        taps = [padded[:, tap : tap + frames - step + 1 : step] for tap in range(3)]
        projected: Tensor = self.projection(torch.cat(taps, dim=-1))
        return projected


def length_mask(lengths: Tensor, size: int, step: int = 1) -> Tensor:
    """[B, size] ones where `step` times the index is below each length, and then zeros."""
    return (torch.arange(size) * step < lengths[:, None]).float()


def replace_layers(
    root: nn.Module, form: Callable[[nn.Module], nn.Module | None], done: dict[nn.Module, nn.Module]
) -> None:
    """Swap in `form(layer)` wherever that is not None, innermost first.

    done: the swaps so far. Pass the same dict for graphs that share layers.
    """
    for name, layer in root.named_children():
        if layer not in done:
            replace_layers(layer, form, done)
            done[layer] = form(layer) or layer
        setattr(root, name, done[layer])

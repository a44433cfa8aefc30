"""Rounds weights to integer levels, and activations as an engine does at run time."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

Activations: TypeAlias = Literal["float", "tensor", "row", "row range", "block", "calibrated"]
"""Left alone, or rounded to 8 bits: over the range of the whole tensor; by the peak or the range
of each row; or by the peak of each block. Or to 16 bits, in and out, over calibrated ranges."""

BLOCK = 32
_SHRINKS = (1.0, 0.93, 0.86)  # a smaller step clips the peak, and rounds the rest more finely
_DAMPING = 0.1  # calibration is short, so its correlations are only partly trusted
_HEADROOM = 2
_ROWS_AT_ONCE = 128  # so that the temporaries stay in the processor's cache


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How a target computes at one precision."""

    bits: Literal[4, 8] | None = None
    """Of the weights' levels. None leaves them in float."""
    blocks: bool = False
    """A scale for each BLOCK inputs, and not just for each output."""
    floats: torch.dtype = torch.float32
    """The type of the scales, or of the weights if they have no levels."""
    activations: Activations = "float"
    activation_block: int = BLOCK
    paired: bool = False
    """x86 without VNNI adds two neighbouring uint8 x int8 products in 16 bits, and saturates. It
    cannot if each pair of weights sums to at most 128, which costs well under one bit."""
    int8_memory: bool = False
    """Keep cross-attention's keys and values in int8."""
    rescoring: bool = False
    """Score a vocabulary in 4 bits, and its best few tokens again in 8."""
    finer: "Scheme | None" = None
    """What takes its place for a sensitive graph."""
    for_spiky: "Scheme | None" = None
    """For a spiky layer, if this one smooths or has 4 bits. None leaves the layer in float."""

    @property
    def smoothed(self) -> bool:
        """Whether enough channels share a step for an outlier among them to matter."""
        return self.activation_block > BLOCK or self.activations not in ("float", "block")


def round_weights(
    weight: Tensor, scheme: Scheme, correlation: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """int8 levels [out, in], and their scales [out, blocks].

    correlation: [in, in] of the inputs, with which each error is made up for by other weights.
    """
    importance = None if correlation is None else correlation.diagonal()
    parts = weight.split(_ROWS_AT_ONCE)
    scale = torch.cat([_scales(rows, scheme, importance) for rows in parts])
    if correlation is not None:
        return _with_feedback(weight, scale, scheme, correlation), scale
    levels = torch.empty_like(weight, dtype=torch.int8)
    for rows, steps, out in zip(
        parts, scale.split(_ROWS_AT_ONCE), levels.split(_ROWS_AT_ONCE), strict=True
    ):
        out.copy_(
            _levels(rows.unflatten(1, (steps.shape[1], -1)), steps[..., None], scheme).flatten(1)
        )
    return levels, scale


def restore(levels: Tensor, scale: Tensor) -> Tensor:
    """The weights that `levels` [..., in] and `scale` [..., blocks] stand for."""
    blocks = torch.unflatten(levels.float(), -1, (scale.shape[-1], -1))
    return (blocks * scale[..., None]).flatten(-2)


def _levels(x: Tensor, step: Tensor, scheme: Scheme) -> Tensor:
    return (x / step).round_().clamp_(*((-8, 7) if scheme.bits == 4 else (-127, 127)))


def _scales(weight: Tensor, scheme: Scheme, importance: Tensor | None) -> Tensor:
    blocks = weight.unflatten(1, (-1, BLOCK if scheme.blocks else weight.shape[1]))

    def storable(scale: Tensor) -> Tensor:
        least = max(torch.finfo(scheme.floats).tiny / 64, 1e-12)
        return scale.clamp(min=least).to(scheme.floats).float()

    if scheme.bits == 8:
        peak = blocks.abs().amax(-1)
        if scheme.paired:
            pairs = functional.pad(blocks, (0, blocks.shape[2] % 2)).unflatten(2, (-1, 2)).sum(-1)
            peak = torch.maximum(peak, pairs.abs().amax(-1))
        return storable(peak / 127)  # which leaves room for both of a pair to round up
    widest = torch.maximum(blocks.amax(-1) / 7, blocks.amin(-1) / -8)
    tried = torch.stack([storable(widest * shrink) for shrink in _SHRINKS])[..., None]
    errors = _levels(blocks, tried, scheme).mul_(tried).sub_(blocks).square_()
    if importance is not None:
        errors *= importance.view(blocks.shape[1:])
    return tried[..., 0].gather(0, errors.sum(-1).min(0, keepdim=True).indices)[0]


def _with_feedback(weight: Tensor, scale: Tensor, scheme: Scheme, correlation: Tensor) -> Tensor:
    """Round one input at a time, the loudest first, and move the weights still to come so as to
    undo its error on typical input (GPTQ: Frantar et al., 2022)."""
    power = correlation.diagonal()
    order = power.argsort(descending=True)
    damped = correlation + torch.diag(_DAMPING * (power + power.median()) + 1e-12)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped[order][:, order].double()))
    spread = torch.linalg.cholesky(inverse, upper=True).float()
    left = weight.T[order]  # [in, out]
    steps = scale.T[order // (len(order) // scale.shape[1])]
    levels = torch.empty_like(left, dtype=torch.int8)
    for start in range(0, len(order), BLOCK):
        stop = min(start + BLOCK, len(order))
        for i in range(start, stop):
            levels[order[i]] = level = _levels(left[i], steps[i], scheme)
            left[i] = (left[i] - level * steps[i]) / spread[i, i]  # its error, from here on
            left[i + 1 : stop].addr_(spread[i, i + 1 : stop], left[i], alpha=-1)
        left[stop:].addmm_(spread[start:stop, stop:].T, left[start:stop], alpha=-1)
    return levels.T.contiguous()


def grid(low: Tensor, high: Tensor) -> tuple[float, int]:
    """The step and the zero of 16-bit levels for a calibrated range, with room to spare."""
    least, most = min(float(low.min()), 0), max(float(high.max()), 1e-6)
    step = _HEADROOM * (most - least) / 65535
    return step, round(-_HEADROOM * least / step)


def round_to_grid(x: Tensor, step: float, zero: int) -> Tensor:
    return (x / step).round().clamp(-zero, 65535 - zero) * step


def in_blocks(x: Tensor, block: int) -> Tensor:
    """[..., blocks, block], with zeros to fill the last."""
    missing = -x.shape[-1] % block
    return torch.unflatten(functional.pad(x, (0, missing)) if missing else x, -1, (-1, block))


def round_activations(x: Tensor, how: Activations, block: int = BLOCK) -> Tensor:
    if how == "float":
        return x
    if how == "block":
        return round_activations(in_blocks(x, block), "row").flatten(-2)[..., : x.shape[-1]]
    if how == "row":
        step = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return (x / step).round() * step
    axes = tuple(range(x.ndim)) if how == "tensor" else -1
    low, high = x.amin(axes, keepdim=True).clamp(max=0), x.amax(axes, keepdim=True).clamp(min=0)
    step = (high - low).clamp(min=1e-12) / 255
    zero = (-low / step).round()
    return (((x / step).round() + zero).clamp(0, 255) - zero) * step

"""Summarises the silence that pads Whisper's window, so that the runtime need not encode it.

The model was trained with silence filling each window to 30 s. It attends to that silence, some
positions far more than others, and loops or stops early without it. But what a silent frame holds
depends on its position much more than on the speech before it. So it is computed once, here, and
positions with similar keys are merged into a few groups. At run time each group is one extra key,
weighted by how many of its positions lie past the audio.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

GROUPS = 64
LEAD_FRAMES = 40  # the speech that the silence follows here; the runtime always encodes these


@dataclass(frozen=True)
class Padding:
    groups: Tensor
    """[frames] each position's group; -1 for the lead."""
    keys: list[Tensor]
    """[groups, W] for each encoder layer."""
    values: list[Tensor]
    encoded: Tensor
    """[groups, W] the encoder's output."""


@torch.no_grad()
def summarise_padding(model: Any, features: Sequence[Tensor]) -> Padding:
    """features: a few whole windows [1, M, F], silent after their lead."""
    encoder, decoder = model.model.encoder, model.model.decoder
    frames = model.config.max_source_positions
    lead = min(LEAD_FRAMES, frames // 2)

    # What each layer's attention sees, and then the output, averaged over the windows.
    norms = [*(layer.self_attn_layer_norm for layer in encoder.layers), encoder.layer_norm]
    seen = {norm: torch.zeros(frames - lead, model.config.d_model) for norm in norms}

    def add(norm: torch.nn.Module, _: object, output: Tensor) -> None:
        seen[norm] += output[0, lead:] / len(features)

    hooks = [norm.register_forward_hook(add) for norm in norms]
    for window in features:
        encoder(window)
    for hook in hooks:
        hook.remove()
    *inputs, encoded = seen.values()

    own = list(zip((layer.self_attn for layer in encoder.layers), inputs, strict=True))
    distances = torch.zeros(frames - lead, frames - lead)
    for attention, x in (*own, *((layer.encoder_attn, encoded) for layer in decoder.layers)):
        keys = attention.k_proj(x)
        distances += torch.cdist(keys, keys).square()
    groups = _cluster(distances, min(GROUPS, frames - lead))
    members = torch.nn.functional.one_hot(groups).T.float()
    mean = members / members.sum(1, keepdim=True)
    return Padding(
        torch.cat([torch.full((lead,), -1), groups]),
        [attention.k_proj(mean @ x) for attention, x in own],
        [attention.v_proj(mean @ x) for attention, x in own],
        mean @ encoded,
    )


def _cluster(distances: Tensor, count: int) -> Tensor:
    """Greedy k-medoids: each new centre is the point that most reduces the total distance."""
    nearest = torch.full((len(distances),), torch.inf)
    centres = []
    for _ in range(count):
        centres.append(int(torch.minimum(distances, nearest).sum(1).argmin()))
        nearest = torch.minimum(nearest, distances[centres[-1]])
    groups: Tensor = distances[centres].argmin(0).unique(return_inverse=True)[1]
    return groups

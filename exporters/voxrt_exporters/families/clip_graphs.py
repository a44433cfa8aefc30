"""CLIP's two towers, built from the shared layers over a transformers CLIPModel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrt.errors import ExportError
from voxrt.manifest import BATCH_AXIS, TensorInfo
from voxrt.pipelines.embedding import MAX_BATCH
from voxrt_exporters.attention import Attention
from voxrt_exporters.layers import Linear, frozen, length_mask, linear
from voxrt_exporters.spec import Axis, GraphSpec, Input
from voxrt_exporters.weights import derived, value

QUICK = 1.702  # QuickGELU is silu(1.702 x) / 1.702, and both factors fold into projections
ROWS = Axis(BATCH_AXIS, 2, MAX_BATCH)


class Block(nn.Module):
    def __init__(self, source: Any, config: Any, *, causal: bool) -> None:
        super().__init__()
        if config.hidden_act not in ("gelu", "quick_gelu"):
            raise ExportError(f"CLIP with {config.hidden_act} is not supported")
        own, quick = source.self_attn, config.hidden_act == "quick_gelu"
        self.qkv = linear(own.q_proj, own.k_proj, own.v_proj, norm=source.layer_norm1)
        self.attention = Attention(config.num_attention_heads, causal=causal)
        self.out = linear(own.out_proj)
        times, last = QUICK if quick else 1, source.mlp.fc2
        self.feed_forward = nn.Sequential(
            linear(source.mlp.fc1, norm=source.layer_norm2, times=times),
            nn.SiLU() if quick else nn.GELU(),
            # Photographs set off outliers here that drawn images do not. Smoothed on those, a real
            # ViT's embeddings fall to a cosine of 0.93, and parity would not show it.
            Linear(derived(lambda weight: weight / times, last.weight), last.bias, spiky=True),
        )

    def forward(self, x: Tensor, pooling: Tensor | None) -> Tensor:
        """pooling: [B or 1, 1, T] picks the one position that the last block need finish."""
        mixed = self.attention(self.qkv(x))
        if pooling is not None:
            x, mixed = pooling @ x, pooling @ mixed
        x = x + self.out(mixed)
        return torch.add(x, self.feed_forward(x))


class Tower(nn.Module):
    def __init__(self, source: Any, norm: nn.Module, projection: Any, *, causal: bool) -> None:
        super().__init__()
        layers = source.encoder.layers
        self.blocks = nn.ModuleList(Block(x, source.config, causal=causal) for x in layers)
        self.project = linear(projection, norm=norm)
        self.project.exact = True

    def finish(self, x: Tensor, pooling: Tensor) -> tuple[Tensor]:
        for block in self.blocks:
            x = block(x, pooling if block is self.blocks[-1] else None)
        return (self.project(x)[:, 0],)


class ImageTower(Tower):
    def __init__(self, model: Any) -> None:
        source = model.vision_model
        super().__init__(source, source.post_layernorm, model.visual_projection, causal=False)
        self.patches, self.norm = source.embeddings.patch_embedding, source.pre_layrnorm
        positions = value(source.embeddings.position_embedding.weight).clone()
        positions[0] += source.embeddings.class_embedding
        self.positions, self.first = frozen(positions), frozen(torch.eye(1, len(positions))[None])

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        x = functional.pad(self.patches(pixels).flatten(2).transpose(1, 2), (0, 0, 1, 0))
        return self.finish(self.norm(x + self.positions), self.first)


class TextTower(Tower):
    def __init__(self, model: Any) -> None:
        source = model.text_model
        super().__init__(source, source.final_layer_norm, model.text_projection, causal=True)
        self.table = frozen(value(source.embeddings.token_embedding.weight))
        self.positions = frozen(value(source.embeddings.position_embedding.weight))

    def forward(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor]:
        count = tokens.shape[1]
        x = functional.embedding(tokens, self.table) + self.positions[:count]
        last = length_mask(lengths, count) - length_mask(lengths - 1, count)
        return self.finish(x, last[:, None])


def _outputs(model: Any) -> dict[str, TensorInfo]:
    return {"embedding": TensorInfo("float32", [BATCH_AXIS, model.config.projection_dim])}


def image_graph(model: Any) -> GraphSpec:
    size = model.config.vision_config.image_size
    inputs = {"pixels": Input.of(torch.float32, ROWS, 3, size, size)}
    return GraphSpec(ImageTower(model), inputs, _outputs(model), sizes={"one": {}})


def text_graph(model: Any) -> GraphSpec:
    config = model.config.text_config
    context = config.max_position_embeddings
    inputs = {
        "tokens": Input.of(torch.int64, ROWS, Axis("T", 5, context), below=config.vocab_size),
        "lengths": Input.of(torch.int64, ROWS, below=context + 1),
    }
    sizes = {"short": {"T": min(16, context)}, "long": {"T": context}}
    return GraphSpec(TextTower(model), inputs, _outputs(model), sizes=sizes, sensitive=True)

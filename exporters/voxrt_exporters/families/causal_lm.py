"""Llama-style language models with grouped-query attention, and Mixtral's mixtures of experts."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from voxrt.arrays import Floats
from voxrt.backends import Backend
from voxrt.decoding.text import NO_MEMORY, TextCursor
from voxrt.errors import ExportError
from voxrt.manifest import STEP_AXIS, WANTED_AXIS, TensorInfo, TextGeneration
from voxrt_exporters.attention import state_of
from voxrt_exporters.families import language
from voxrt_exporters.families.rotary_blocks import (
    RotaryBlock,
    cached_attention,
    gated_feed_forward,
    rms_norm,
)
from voxrt_exporters.layers import Gate, Linear, TiedVocabulary, frozen, linear
from voxrt_exporters.spec import Axis, ExportOptions, Family, GraphSpec, Input, step_sizes
from voxrt_exporters.weights import Stored, TensorFiles, load_model, value

LONGEST_STEP, FIXED_STEP, FIXED_WANTED = 256, 64, 8
PREFILL, SINGLE_STEPS = 12, 6  # of the parity check
_STATIC_ROTATIONS = ("default", "linear", "llama3")


class Experts(nn.Module):
    """Every expert runs, as one wide feed-forward, and the router weights each token's best few.
    So the routing depends on the input on every target, and no shape depends on the routing."""

    def __init__(self, source: Any, norm: nn.Module) -> None:
        super().__init__()
        self.norm, self.chosen, experts = norm, source.top_k, source.experts
        self.router = Linear(source.gate.weight, None, exact=True)
        gates, ups = experts.gate_up_proj.chunk(2, dim=1)
        self.widen = nn.Sequential(Linear(torch.cat([gates, ups]).flatten(0, 1), None), Gate())
        self.narrow = Linear(experts.down_proj.transpose(0, 1).flatten(1), None)
        self.ones = frozen(torch.ones(len(gates), 1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        scores = self.router(x)
        rank = (scores[..., None] < scores[..., None, :]).float() @ self.ones
        shares = scores.softmax(dim=-1) * (rank[..., 0] < self.chosen - 0.5).float()
        shares = shares / (shares @ self.ones)
        hidden = self.widen(x)
        each = torch.unflatten(hidden, -1, (len(self.ones), hidden.shape[2] // len(self.ones)))
        mixed: Tensor = self.narrow((each * shares[..., None]).flatten(2))
        return mixed


class Decoder(nn.Module):
    def __init__(self, model: Any, capacity: int) -> None:
        super().__init__()
        source, blocks = model.model, []
        for index, layer in enumerate(source.layers):
            feed = Experts if hasattr(layer.mlp, "experts") else gated_feed_forward
            blocks.append(
                RotaryBlock.of(
                    layer.self_attn,
                    layer.input_layernorm,
                    cached_attention(f"cache{index}", layer.self_attn, capacity),
                    feed(layer.mlp, rms_norm(layer.post_attention_layernorm)),
                )
            )
        self.blocks, norm = nn.ModuleList(blocks), rms_norm(source.norm)
        if model.lm_head.weight is source.embed_tokens.weight:
            self.head: Any = TiedVocabulary(source.embed_tokens.weight, None, norm=norm)
            self.table = None
        else:
            self.head = linear(model.lm_head, norm=norm)
            self.table = frozen(value(source.embed_tokens.weight))

    def forward(
        self, tokens: Tensor, positions: Tensor, wanted: Tensor, rotation: Tensor
    ) -> tuple[Tensor]:
        x = (
            self.head.embed(tokens)
            if self.table is None
            else nn.functional.embedding(tokens, self.table)
        )
        for block in self.blocks:
            x = block(x, slots=positions, rotation=rotation)
        return (self.head(x.index_select(1, wanted)),)


class CausalLM(Family):
    options = ("context", "calibration")
    parity_method = (
        f"next-token distributions on forced text: a prefill, {SINGLE_STEPS} cached steps, then "
        "several tokens at once"
    )

    def __init__(self, checkpoint: Path, bundle: Path, options: ExportOptions) -> None:
        self._model = model = _load_model(checkpoint)
        config, frequencies = model.config, model.model.rotary_emb.inv_freq
        # Within a sliding window, attention is the same as without one.
        most = min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 2**20)
        context = (
            min(most, language.DEFAULT_CONTEXT) if options.context is None else options.context
        )
        if not 2 * (PREFILL + SINGLE_STEPS) <= context <= most:
            raise ExportError(
                f"the context must be {2 * (PREFILL + SINGLE_STEPS)} to {most}, not {context}"
            )
        self._tokenizer, self._calibration = (
            language.read_tokenizer(checkpoint),
            options.calibration,
        )
        text = language.write_tokenizer(self._tokenizer, bundle, context, _ends(checkpoint))
        self.pipeline = self._info = TextGeneration(text, frequencies.tolist())
        decoder = Decoder(model, context)
        q = Axis(STEP_AXIS, 3, min(LONGEST_STEP, context))
        inputs = {
            "tokens": Input.of(torch.int64, 1, q, below=config.vocab_size),
            "positions": Input.of(torch.int64, 1, q, below=context),
            "wanted": Input.of(torch.int64, Axis(WANTED_AXIS, 4, q.longest), below=q),
            "rotation": Input.of(torch.float32, 1, q, 2 * len(frequencies)),
        }
        outputs = {"logits": TensorInfo("float32", [1, WANTED_AXIS, config.vocab_size])}
        sizes = step_sizes(min(FIXED_STEP, context), FIXED_WANTED)
        self.graphs = {
            "decoder": GraphSpec(
                decoder, inputs, outputs, state_of(decoder), sizes=sizes, sensitive=True
            )
        }

    def calibrate(self, backend: Backend) -> None:
        cursor = self._cursor(backend)
        for text in language.calibration_texts(self._calibration):
            tokens = self._tokenizer.encode(text)
            for start in range(0, len(tokens), cursor.capacity):
                part = tokens[start : start + cursor.capacity]
                cursor.start(0, NO_MEMORY)
                cursor.step(0, [part], range(0, len(part), 4))

    def probe(self, backend: Backend) -> Floats:
        cursor, tokens, last = self._cursor(backend), self._parity_tokens(), PREFILL + SINGLE_STEPS
        runs = [tokens[:PREFILL], *([token] for token in tokens[PREFILL:last]), tokens[last:]]
        return np.concatenate([cursor.step(0, [run], range(len(run))).logits[0] for run in runs])

    def reference(self) -> Floats:
        logits: Floats = self._model(torch.tensor([self._parity_tokens()])).logits[0].numpy()
        del self._model  # the graphs keep what they need of it
        return logits

    def _parity_tokens(self) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(language.parity_text())
        return tokens[: min(self._info.text.context, 64)]

    def _cursor(self, backend: Backend) -> TextCursor:
        longest = self.graphs["decoder"].axes[STEP_AXIS].longest
        frequencies = np.array(self._info.frequencies)
        return TextCursor(backend.new_state(1), self._info.text.context, longest, frequencies)


def _load_model(checkpoint: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    rotation = config.rope_parameters["rope_type"]
    if config.hidden_act != "silu" or rotation not in _STATIC_ROTATIONS:
        raise ExportError(f"{config.hidden_act} with {rotation} rotary positions is not supported")

    def experts_apart(name: str) -> str | Stored:
        name = name.replace(".mlp.", ".block_sparse_moe.")
        stem, _, last = name.rpartition(".")
        each = [f"{stem}.{index}" for index in range(getattr(config, "num_local_experts", 0))]
        if last == "down_proj":
            return Stored([f"{x}.w2.weight" for x in each], lambda *parts: torch.stack(parts))
        if last == "gate_up_proj":
            names = [f"{x}.{part}.weight" for x in each for part in ("w1", "w3")]
            return Stored(names, lambda *parts: torch.cat(parts).unflatten(0, (len(each), -1)))
        return name

    make: Any = transformers.AutoModelForCausalLM.from_config
    files = TensorFiles.find(checkpoint)
    return load_model(lambda: make(config, dtype=torch.float32), files, str, experts_apart)


def _ends(checkpoint: Path) -> list[int]:
    path = checkpoint / "generation_config.json"
    ends = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
    return [ends] if isinstance(ends, int) else ends or []

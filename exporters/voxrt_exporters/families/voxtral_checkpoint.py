"""Reads Voxtral Realtime in Mistral's layout or transformers', and its tekken tokenizer."""

import base64
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from voxrt.errors import ExportError
from voxrt_exporters.families.files import required_file
from voxrt_exporters.weights import SAFETENSORS, Layout, Stored, TensorFiles, load_model, renaming

MISTRAL_WEIGHTS = "consolidated.safetensors"
_EMBEDDING = "mm_streams_embeddings.embedding_module"
_MISTRAL_NAMES = renaming(
    (r"^lm_head", "output"),
    (r"^model\.language_model\.embed_tokens", f"{_EMBEDDING}.tok_embeddings"),
    (r"^model\.language_model\.", ""),
    (r"^model\.multi_modal_projector\.linear_1", f"{_EMBEDDING}.audio_language_projection.0"),
    (r"^model\.multi_modal_projector\.linear_2", f"{_EMBEDDING}.audio_language_projection.2"),
    (r"embedder\.conv1", "conv_layers.0.conv"),
    (r"embedder\.conv2", "conv_layers.1.conv"),
    (r"audio_tower\.(layers|norm)", r"audio_tower.transformer.\1"),
    (r"^model\.audio_tower", f"{_EMBEDDING}.whisper_encoder"),
    (r"self_attn_layer_norm|input_layernorm", "attention_norm"),
    (r"final_layer_norm|post_attention_layernorm", "ffn_norm"),
    (r"self_attn\.([qkvo])_proj", r"attention.w\1"),
    (r"mlp\.gate_proj", "feed_forward.w1"),
    (r"mlp\.down_proj", "feed_forward.w2"),
    (r"mlp\.up_proj", "feed_forward.w3"),
    (r"ada_rms_norm\.linear1", "ada_rms_norm_t_cond.0"),
    (r"ada_rms_norm\.linear2", "ada_rms_norm_t_cond.2"),
)
# Releases of transformers have saved the model under each of these.
_UNWRAPPED = (r"^lm_head", "language_model.lm_head"), (r"^model\.", "")
_TRANSFORMERS_LAYOUTS = (
    str,
    renaming(*_UNWRAPPED),
    renaming((r"^model\.language_model", "language_model.model"), *_UNWRAPPED),
)


def load_source(checkpoint: Path) -> Any:
    if (checkpoint / MISTRAL_WEIGHTS).is_file() and (checkpoint / "params.json").is_file():
        config, files = mistral_config(checkpoint), TensorFiles([checkpoint / MISTRAL_WEIGHTS])
        layouts: tuple[Layout, ...] = (mistral_layout(config),)
    else:
        files = TensorFiles.find(checkpoint, SAFETENSORS)
        config = transformers.VoxtralRealtimeConfig.from_pretrained(checkpoint)
        layouts = _TRANSFORMERS_LAYOUTS
    source: Any = transformers.VoxtralRealtimeForConditionalGeneration
    return load_model(lambda: source(config), files, *layouts)


def mistral_config(checkpoint: Path) -> Any:
    text = json.loads((checkpoint / "params.json").read_bytes())
    whisper = text["multimodal"]["whisper_model_args"]

    def stack(own: dict[str, Any], window: int) -> dict[str, Any]:
        return {
            "hidden_size": own["dim"],
            "num_hidden_layers": own["n_layers"],
            "intermediate_size": own["hidden_dim"],
            "num_attention_heads": own["n_heads"],
            "head_dim": own["head_dim"],
            "rms_norm_eps": own.get("norm_eps", 1e-5),
            "sliding_window": int(own.get("sliding_window") or window),
            "rope_parameters": {"rope_type": "default", "rope_theta": own.get("rope_theta", 1e6)},
        }

    decoder = {"num_key_value_heads": text["n_kv_heads"], "vocab_size": text["vocab_size"]}
    return transformers.VoxtralRealtimeConfig(
        audio_config=stack(whisper["encoder_args"], 750), text_config=stack(text, 8192) | decoder
    )


def mistral_layout(config: Any) -> Layout:
    def place(name: str) -> str | Stored:
        if ".q_proj." not in name and ".k_proj." not in name:
            return _MISTRAL_NAMES(name)
        half = (config.audio_config if "audio_tower" in name else config.text_config).head_dim // 2
        # Mistral turns neighbouring channels together, and transformers those half a head apart.
        return Stored(
            [_MISTRAL_NAMES(name)],
            lambda x: torch.unflatten(x, 0, (-1, half, 2)).transpose(1, 2).flatten(0, 2),
        )

    return place


class Tekken:
    def __init__(self, checkpoint: Path, vocabulary_size: int) -> None:
        file = json.loads(required_file(checkpoint, "tekken.json").read_bytes())
        first_text = file["config"]["default_num_special_tokens"]
        ranked = file["vocab"][: vocabulary_size - first_text]
        self.pieces = [b""] * first_text + [base64.b64decode(x["token_bytes"]) for x in ranked]
        self._controls = {token["token_str"]: token["rank"] for token in file["special_tokens"]}
        self._ids = {piece: token for token, piece in enumerate(self.pieces)}
        self.audio: dict[str, Any] = file.get("audio") or {}

    def control(self, name: str) -> int:
        if name not in self._controls:
            raise ExportError(f"tekken.json has no {name}; give the one of Voxtral Realtime")
        return int(self._controls[name])

    def spell(self, word: str) -> list[int]:
        """In the longest pieces. The model might spell it otherwise, but this will do as input."""
        tokens, rest = [], word.encode()
        while rest:
            count = next(n for n in range(len(rest), 0, -1) if rest[:n] in self._ids)
            tokens.append(self._ids[rest[:count]])
            rest = rest[count:]
        return tokens

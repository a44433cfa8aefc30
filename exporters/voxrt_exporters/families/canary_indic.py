"""Bodhan's Indic Canary: Canary under NeMo's names, with its own front end and tokenizer.

The vendor's port is not a package, so the reference is transformers' Canary with the checkpoint's
table of positions, on features computed as the port computes them.
"""

import json
from pathlib import Path
from typing import Any

import msgspec
import sentencepiece
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from voxrt.arrays import Floats
from voxrt.errors import ExportError
from voxrt.manifest import FrontEndInfo, TokensInfo
from voxrt_exporters.families import canary
from voxrt_exporters.families.files import required_file
from voxrt_exporters.weights import Stored, TensorFiles, load_model, renaming

LANGUAGES = {
    "as": "Assamese",
    "bgc": "Haryanvi",
    "bhb": "Bhili",
    "bho": "Bhojpuri",
    "bn": "Bengali",
    "brx": "Bodo",
    "doi": "Dogri",
    "en": "English",
    "gu": "Gujarati",
    "hi": "Hindi",
    "hne": "Chhattisgarhi",
    "kn": "Kannada",
    "kok": "Konkani",
    "ks": "Kashmiri",
    "mai": "Maithili",
    "ml": "Malayalam",
    "mni": "Manipuri",
    "mr": "Marathi",
    "ne": "Nepali",
    "or": "Odia",
    "pa": "Punjabi",
    "sa": "Sanskrit",
    "sat": "Santali",
    "sd": "Sindhi",
    "ta": "Tamil",
    "te": "Telugu",
    "ur": "Urdu",
}
SCRIPTS = {
    "native": ("noitn", "noromanized"),
    "mixed": ("itn", "noromanized"),
    "romanised": ("noitn", "romanized"),
}
POSITIONS = "model.decoder.embedding.position_embedding.pos_enc"
NEMO_NAMES = renaming(
    (r"subsampling\.layers", "pre_encode.conv"),
    (r"subsampling\.linear", "pre_encode.out"),
    (r"(encoder\.layers\.\d+\.self_attn)\.([qkv])_proj", r"\1.linear_\2"),
    (r"(encoder\.layers\.\d+\.self_attn)\.o_proj", r"\1.linear_out"),
    (r"relative_k_proj", "linear_pos"),
    (r"\.bias_([uv])$", r".pos_bias_\1"),
    (r"conv\.norm", "conv.batch_norm"),
    (r"decoder\.embed_tokens", "decoder.embedding.token_embedding"),
    (r"decoder\.embedding_layernorm", "decoder.embedding.layer_norm"),
    (r"decoder\.norm", "decoder.final_layer_norm"),
    (r"input_layernorm", "layer_norm_1"),
    (r"post_attention_layernorm", "layer_norm_2"),
    (r"final_layernorm", "layer_norm_3"),
    (r"(decoder\.layers\.\d+)\.self_attn", r"\1.first_sub_layer"),
    (r"encoder_attn", "second_sub_layer"),
    (r"mlp\.fc1", "third_sub_layer.dense_in"),
    (r"mlp\.fc2", "third_sub_layer.dense_out"),
    (r"q_proj", "query_net"),
    (r"k_proj", "key_net"),
    (r"v_proj", "value_net"),
    (r"o_proj", "out_projection"),
    (r"^proj_out", "lm_head"),
)


class _Config(msgspec.Struct):
    """With the vendor's defaults."""

    vocab_size: int = 7152
    d_model: int = 1024
    num_mel_bins: int = 128
    encoder_layers: int = 32
    encoder_attention_heads: int = 8
    encoder_ffn_dim: int = 4096
    conv_kernel_size: int = 9
    subsampling_factor: int = 8
    subsampling_conv_channels: int = 256
    decoder_layers: int = 24
    decoder_attention_heads: int = 8
    decoder_ffn_dim: int = 4096
    max_target_positions: int = 1024


def read_config(checkpoint: Path) -> Any:
    own = msgspec.json.decode((checkpoint / "config.json").read_bytes(), type=_Config)
    encoder = {
        "model_type": "parakeet_encoder",
        "hidden_size": own.d_model,
        "num_hidden_layers": own.encoder_layers,
        "num_attention_heads": own.encoder_attention_heads,
        "intermediate_size": own.encoder_ffn_dim,
        "num_mel_bins": own.num_mel_bins,
        "conv_kernel_size": own.conv_kernel_size,
        "subsampling_factor": own.subsampling_factor,
        "subsampling_conv_channels": own.subsampling_conv_channels,
        "scale_input": False,
    }
    decoder = {
        "vocab_size": own.vocab_size,
        "hidden_size": own.d_model,
        "num_hidden_layers": own.decoder_layers,
        "num_attention_heads": own.decoder_attention_heads,
        "num_key_value_heads": own.decoder_attention_heads,
        "head_dim": own.d_model // own.decoder_attention_heads,
        "intermediate_size": own.decoder_ffn_dim,
        "max_position_embeddings": own.max_target_positions,
    }
    return transformers.CanaryConfig(
        encoder_config=encoder, decoder_config=decoder, vocab_size=own.vocab_size
    )


def load_source(checkpoint: Path) -> Any:
    config, files = read_config(checkpoint), TensorFiles.find(checkpoint)
    source: Any = transformers.CanaryForConditionalGeneration
    model = load_model(lambda: source(config), files, NEMO_NAMES, extra=[POSITIONS])
    # The file's table has sines and cosines interleaved, and is already divided by this.
    table = files.read(Stored([POSITIONS])) * config.decoder_config.hidden_size**0.5
    model.model.decoder.pos_emb.positional_embedding = table
    return model


class IndicCanary(canary.Canary):
    def _load(self, checkpoint: Path) -> Any:
        return load_source(checkpoint)

    def _write_front_end(self, checkpoint: Path) -> FrontEndInfo:
        files = TensorFiles([required_file(checkpoint, "feature_extractor.safetensors")])
        self._window, self._filters = files.read(Stored(["window"])), files.read(Stored(["fb"]))[0]
        info = canary.front_end(self._bundle, self._window, self._filters, 160)
        return msgspec.structs.replace(info, edges="reflected", shortest_samples=info.sample_rate)

    def _write_tokens(self, checkpoint: Path) -> TokensInfo:
        parts = [
            sentencepiece.SentencePieceProcessor(
                model_proto=required_file(checkpoint, name).read_bytes()
            )
            for name in ("tokenizer_spl_tokens.model", "tokenizer_multilingual.model")
        ]
        self._text, self._first_text = parts[1], len(parts[0])
        pieces = [part.id_to_piece(index) for part in parts for index in range(len(part))]
        if len(pieces) != self._model.config.vocab_size:
            raise ExportError(
                f"the tokenizer has {len(pieces)} tokens and the model "
                f"{self._model.config.vocab_size}; give the checkpoint's own"
            )
        settings = json.loads(required_file(checkpoint, "tokenizer_config.json").read_bytes())
        names = {
            code: LANGUAGES.get(code, code) for code in settings.get("prompt_langs", LANGUAGES)
        }
        modes = ("pnc", "script", "notimestamp", "nodiarize")
        return canary.tokens(self._bundle, pieces, self._first_text, names, modes, SCRIPTS)

    def _tokenize(self, text: str) -> list[int]:
        return [self._first_text + token for token in self._text.encode(text)]

    def _source_logits(self, samples: Floats, tokens: Tensor) -> Tensor:
        features = source_features(torch.from_numpy(samples), self._window, self._filters)
        logits: Tensor = self._model(features[None], decoder_input_ids=tokens).logits
        return logits


def source_features(samples: Tensor, window: Tensor, filters: Tensor) -> Tensor:
    """[F, M], apart from the runtime's front end so that each checks the other."""
    missing = max(16000 - len(samples), 0)
    samples = functional.pad(samples, (missing // 2, missing - missing // 2))
    emphasised = samples - 0.97 * functional.pad(samples[:-1], (1, 0))
    spectrum = torch.stft(emphasised, 512, 160, len(window), window, return_complex=True)
    log_mel = (filters @ spectrum.abs().square() + canary.LOG_GUARD).log().T
    return (log_mel - log_mel.mean(0)) / (log_mel.std(0) + canary.DEVIATION_GUARD)

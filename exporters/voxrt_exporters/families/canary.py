"""Canary, as NVIDIA publishes it in the transformers layout."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers
import torch
import transformers
from torch import Tensor, nn
from transformers.models.canary.processing_canary import LANGUAGE_CODE_TO_NAME

from voxrt.arrays import Floats
from voxrt.errors import ExportError
from voxrt.manifest import EncoderDecoderSpeech, FrontEndInfo, TokensInfo, WindowInfo
from voxrt_exporters.eager import EagerBackend
from voxrt_exporters.families.conformer import Conformer
from voxrt_exporters.families.files import sentence_piece, write_front_end, write_vocabulary
from voxrt_exporters.families.seq2seq import Decoder, DecoderBlock, Seq2Seq, Sizes, encoder_graph
from voxrt_exporters.layers import TiedVocabulary, linear
from voxrt_exporters.spec import ExportOptions
from voxrt_exporters.vad import write_vad
from voxrt_exporters.weights import TensorFiles, load_model

WINDOW_FRAMES = 376  # the 30 s that it was trained on
MAX_TOKENS = 512  # which is more than it writes for them
ALIGNMENT_HEADS = 8
LOG_GUARD, DEVIATION_GUARD = 2.0**-24, 1e-5


class Canary(Seq2Seq):
    def __init__(self, checkpoint: Path, bundle: Path, options: ExportOptions) -> None:
        self._bundle, self._model = bundle, self._load(checkpoint)
        config, self._calibration = self._model.config.encoder_config, options.calibration
        activations = config.hidden_act, self._model.config.decoder_config.hidden_act
        if activations != ("silu", "relu"):
            raise ExportError(f"Canary with {' and '.join(activations)} is not supported")
        self.pipeline = EncoderDecoderSpeech(
            self._write_front_end(checkpoint),
            write_vad(bundle),
            WindowInfo(WINDOW_FRAMES, config.subsampling_factor),
            self._write_tokens(checkpoint),
        )
        encoder = encoder_graph(
            Conformer(self._model.model.encoder, WINDOW_FRAMES),
            WINDOW_FRAMES,
            config.subsampling_factor,
            config.num_mel_bins,
            config.hidden_size,
        )
        decoder = _decoder(self._model)
        self.graphs = {"encoder": encoder, **decoder.graphs()}
        decoder.alignment_heads = self._best_aligned(decoder.alignment_heads)
        self.graphs |= decoder.graphs()

    def _load(self, checkpoint: Path) -> Any:
        config = transformers.CanaryConfig.from_pretrained(checkpoint)
        source: Any = transformers.CanaryForConditionalGeneration
        return load_model(lambda: source(config), TensorFiles.find(checkpoint))

    def _write_front_end(self, checkpoint: Path) -> FrontEndInfo:
        extractor: Any = transformers.ParakeetFeatureExtractor.from_pretrained(checkpoint)
        self._extractor, window = extractor, torch.hann_window(extractor.win_length, periodic=False)
        info = front_end(self._bundle, window, extractor.mel_filters, extractor.hop_length)
        return msgspec.structs.replace(info, preemphasis=extractor.preemphasis or 0.0)

    def _write_tokens(self, checkpoint: Path) -> TokensInfo:
        if not (path := checkpoint / "tokenizer.json").is_file():
            raise ExportError("the checkpoint has no tokenizer; add its tokenizer.json")
        self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        ids = self._tokenizer.get_vocab()
        first_text = 1 + max(token["id"] for token in json.loads(path.read_bytes())["added_tokens"])
        pieces = sorted(ids, key=ids.__getitem__)
        modes = ("pnc", "noitn", "notimestamp", "nodiarize")
        info = tokens(self._bundle, pieces, first_text, LANGUAGE_CODE_TO_NAME, modes)
        return msgspec.structs.replace(info, tasks={"transcribe": None, "translate": None})

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _source_logits(self, samples: Floats, tokens: Tensor) -> Tensor:
        batch = self._extractor(samples, sampling_rate=16000, return_tensors="pt")
        logits: Tensor = self._model(**batch, decoder_input_ids=tokens).logits
        return logits

    def _best_aligned(self, heads: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """No checkpoint names its alignment heads. They are those that move through the audio
        with the text, at an even pace."""
        recognizer, clips = self._clips(EagerBackend(self.graphs), "calibration")
        cursor, scores = recognizer.new_cursor(1), np.zeros(len(heads))
        for clip in clips[:3]:
            memory = recognizer.encode(recognizer.front_end.log_mel(clip.samples))
            cursor.start(0, memory)
            weights = cursor.step(0, [clip.tokens]).attention[0, :, clip.prompt_length - 1 : -1]
            weights = weights[..., : memory.audio_frames]
            at_token, at_frame = (np.linspace(0, 1, count) for count in weights.shape[1:])
            near = np.abs(at_token[:, None] - at_frame) < 0.15
            scores += (np.square(weights) * near).sum(axis=2).mean(axis=1)
        return sorted(heads[index] for index in np.argsort(-scores)[:ALIGNMENT_HEADS])


def _decoder(model: Any) -> Decoder:
    source, config = model.model.decoder, model.config.decoder_config
    capacity = min(config.max_position_embeddings, MAX_TOKENS)
    sizes = Sizes(config.num_attention_heads, config.head_dim, capacity, WINDOW_FRAMES)
    blocks = []
    for index, layer in enumerate(source.layers):
        widening = linear(layer.mlp.fc1, norm=layer.final_layernorm)
        feed_forward = nn.Sequential(widening, nn.ReLU(), linear(layer.mlp.fc2))
        norms = layer.input_layernorm, layer.post_attention_layernorm
        blocks.append(DecoderBlock(index, sizes, layer, norms, feed_forward))
    return Decoder(
        TiedVocabulary(source.embed_tokens.weight, model.proj_out.bias, norm=source.norm),
        source.pos_emb(torch.arange(capacity)),
        blocks,
        [(layer, head) for layer in range(len(blocks)) for head in range(sizes.heads)],
        source.embedding_layernorm,
    )


def front_end(bundle: Path, window: Tensor, filters: Tensor, hop_samples: int) -> FrontEndInfo:
    """NeMo's. It takes natural logarithms, but normalising leaves only the guard to convert."""
    spare = 2 * (filters.shape[1] - 1) - len(window)
    centred = nn.functional.pad(window, (spare // 2, spare - spare // 2))
    return FrontEndInfo(
        write_front_end(bundle, centred.numpy(), filters.numpy()),
        16000,
        hop_samples,
        floor=LOG_GUARD,
        guard=LOG_GUARD,
        preemphasis=0.97,
        edges="zeros",
        bin_epsilon=DEVIATION_GUARD / math.log(10),
    )


def tokens(
    bundle: Path,
    pieces: Sequence[str],
    first_text: int,
    names: Mapping[str, str],
    modes: Sequence[str],
    scripts: Mapping[str, Sequence[str]] = {},
) -> TokensInfo:
    """names: of the languages, by code. modes: the prompt's control tokens after the languages."""
    ids = {piece: index for index, piece in enumerate(pieces[:first_text])}

    def control(name: str) -> int:
        if f"<|{name}|>" not in ids:
            raise ExportError(f"the tokenizer has no <|{name}|>; give the checkpoint's own")
        return ids[f"<|{name}|>"]

    known = {code: name for code, name in sorted(names.items()) if f"<|{code}|>" in ids}
    if not known:
        raise ExportError("the tokenizer has no languages; give the checkpoint's own")
    text = [b"" if piece == "<unk>" else sentence_piece(piece) for piece in pieces[first_text:]]
    return TokensInfo(
        vocabulary_file=write_vocabulary(bundle, [b""] * first_text + text),
        text=(first_text, len(pieces)),
        end=control("endoftext"),
        other_ends=[ids["<pad>"]],
        prompt=[
            *map(control, ("startofcontext", "startoftranscript", "emo:undefined")),
            "language",
            "text_language",
            *("script" if mode == "script" else control(mode) for mode in modes),
        ],
        languages={code: control(code) for code in known},
        language_names={name.lower(): code for code, name in known.items()},
        tasks={"transcribe": None},
        scripts={script: list(map(control, own)) for script, own in scripts.items()},
    )

"""Whisper, in the transformers layout: every size, English-only models and fine-tunes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from voxrt.arrays import Floats
from voxrt.errors import ExportError
from voxrt.manifest import (
    ContextInfo,
    EncoderDecoderSpeech,
    FrontEndInfo,
    PaddingInfo,
    PeakInfo,
    TimestampsInfo,
    TokensInfo,
    WindowInfo,
)
from voxrt.text.vocabulary import Vocabulary
from voxrt_exporters.families.files import byte_level_piece, write_front_end, write_vocabulary
from voxrt_exporters.families.seq2seq import Seq2Seq
from voxrt_exporters.families.whisper_graphs import MEL_FRAMES_PER_FRAME, build_graphs
from voxrt_exporters.families.whisper_padding import LEAD_FRAMES, summarise_padding
from voxrt_exporters.spec import ExportOptions
from voxrt_exporters.speech import forced
from voxrt_exporters.vad import write_vad
from voxrt_exporters.weights import TensorFiles, load_model, renaming

TOKENIZER_FILE = "tokenizer.json"
ENGLISH_ONLY_VOCABULARY = 51864
MAX_GUESSED_HEADS = 32
MARGIN_FRAMES, MIN_FRAMES = 24, 128  # the silence soon after speech does depend on it


class Whisper(Seq2Seq):
    def __init__(self, checkpoint: Path, bundle: Path, options: ExportOptions) -> None:
        self._model = _load_model(checkpoint)
        config = self._model.config
        settings = _generation_settings(checkpoint)
        self._bundle, self._calibration = bundle, options.calibration
        # Everything else about Whisper's front end is the same for all checkpoints.
        self._extractor: Any = transformers.WhisperFeatureExtractor(config.num_mel_bins)
        self._window_frames = config.max_source_positions
        lead_samples = (LEAD_FRAMES - 10) * MEL_FRAMES_PER_FRAME * self._extractor.hop_length
        leads = [self._features(samples) for samples in forced.openings(lead_samples)]
        padding = summarise_padding(self._model, leads)
        summary = PaddingInfo("padding.npz", MARGIN_FRAMES, MIN_FRAMES)
        np.savez(bundle / summary.file, groups=padding.groups, encoded=padding.encoded)
        self.graphs = build_graphs(self._model, padding, _alignment_heads(config, settings))
        self.pipeline = EncoderDecoderSpeech(
            _write_front_end(self._extractor, bundle),
            write_vad(bundle),
            WindowInfo(self._window_frames, MEL_FRAMES_PER_FRAME, summary),
            _write_tokens(checkpoint, config, settings, bundle),
        )
        table = bundle / self.pipeline.tokens.vocabulary_file
        self._vocabulary = Vocabulary(table, bundle / TOKENIZER_FILE)

    def _tokenize(self, text: str) -> list[int]:
        return self._vocabulary.encode(" " + text)

    def _source_logits(self, samples: Floats, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._model(self._features(samples), decoder_input_ids=tokens).logits
        return logits

    def _features(self, samples: Floats) -> torch.Tensor:
        """A whole window [1, M, F], from the reference front end."""
        extractor = self._extractor
        n_samples = self._window_frames * MEL_FRAMES_PER_FRAME * extractor.hop_length
        batch = extractor(samples, sampling_rate=extractor.sampling_rate, max_length=n_samples)
        return torch.from_numpy(np.asarray(batch.input_features))


def _load_model(checkpoint: Path) -> Any:
    config = transformers.WhisperConfig.from_pretrained(checkpoint)
    if config.activation_function != "gelu":
        raise ExportError(f"Whisper with {config.activation_function} is not supported")
    if not config.tie_word_embeddings:
        raise ExportError("Whisper with an output projection of its own is not supported")
    source: Any = transformers.WhisperForConditionalGeneration
    headless = renaming((r"^model\.", ""))
    return load_model(lambda: source(config), TensorFiles.find(checkpoint), str, headless)


def _generation_settings(checkpoint: Path) -> dict[str, Any]:
    """Older checkpoints keep these in config.json, where transformers no longer looks."""
    settings: dict[str, Any] = {}
    for name in ("config.json", "generation_config.json"):
        if (path := checkpoint / name).is_file():
            settings |= {k: v for k, v in json.loads(path.read_bytes()).items() if v is not None}
    return settings


def _alignment_heads(config: Any, settings: dict[str, Any]) -> list[tuple[int, int]]:
    layers, heads = config.decoder_layers, config.decoder_attention_heads
    named = [(layer, head) for layer, head in settings.get("alignment_heads", [])]
    # A distilled model often keeps its teacher's list, which names layers that it lacks.
    if named and all(layer < layers and head < heads for layer, head in named):
        return sorted(named)
    upper_half = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
    return upper_half[:: -(-len(upper_half) // MAX_GUESSED_HEADS)]


def _write_front_end(extractor: Any, bundle: Path) -> FrontEndInfo:
    return FrontEndInfo(
        write_front_end(bundle, torch.hann_window(extractor.n_fft), extractor.mel_filters.T),
        extractor.sampling_rate,
        extractor.hop_length,
        floor=1e-10,
        # The usual peak runs from about 55 dB below full-scale speech to 15 dB above.
        peak=PeakInfo(dynamic_range=8.0, usual=(-4.0, 3.0)),
        offset=4.0,
        scale=0.25,
    )


def _write_tokens(
    checkpoint: Path, config: Any, settings: dict[str, Any], bundle: Path
) -> TokensInfo:
    if not any((checkpoint / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        raise ExportError(
            "the checkpoint has no tokenizer; add tokenizer.json from the model it was tuned from"
        )
    tokenizer: Any = transformers.WhisperTokenizer.from_pretrained(checkpoint)
    ids: dict[str, int] = tokenizer.get_vocab()

    def control(*names: str) -> int:
        for name in names:
            if ids.get(f"<|{name}|>", config.vocab_size) < config.vocab_size:
                return ids[f"<|{name}|>"]
        raise ExportError(f"the tokenizer has no <|{names[0]}|> within the model's vocabulary")

    start, end = control("startoftranscript"), control("endoftext")
    if settings.get("is_multilingual", config.vocab_size != ENGLISH_ONLY_VOCABULARY):
        # A fine-tune may have added languages of its own.
        marks = [f"<|{code}|>" for code in LANGUAGES] + list(settings.get("lang_to_id", ()))
        languages: dict[str, int | None] = {m[2:-2]: control(m[2:-2]) for m in marks if m in ids}
        tasks: dict[str, int | None] = {task: control(task) for task in ("transcribe", "translate")}
    else:
        languages, tasks = {"en": None}, {"transcribe": None}
    # Without the control tokens, no text can be taken for one.
    plain = json.loads(tokenizer.backend_tokenizer.to_str())
    plain |= {"added_tokens": [], "post_processor": None, "padding": None, "truncation": None}
    (bundle / TOKENIZER_FILE).write_text(json.dumps(plain, separators=(",", ":")))
    text_of = {token: text for text, token in ids.items()}
    untimed = control("notimestamps")
    return TokensInfo(
        vocabulary_file=write_vocabulary(
            bundle, [byte_level_piece(text_of[i]) for i in range(end)]
        ),
        text=(0, end),
        end=end,
        prompt=[start, "language", "task", "no_timestamps"],
        languages=dict(sorted(languages.items())),
        language_names={name: code for name, code in TO_LANGUAGE_CODE.items() if code in languages},
        tasks=tasks,
        suppress=[token for token in settings.get("suppress_tokens", []) if 0 <= token < end],
        suppress_first=[t for t in settings.get("begin_suppress_tokens", []) if 0 <= t <= end],
        no_speech=control("nospeech", "nocaptions"),
        timestamps=TimestampsInfo(
            untimed, untimed + 1, settings.get("max_initial_timestamp_index", 50)
        ),
        context=ContextInfo(control("startofprev"), TOKENIZER_FILE),
    )

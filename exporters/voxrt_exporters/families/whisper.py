"""Whisper, in the transformers layout: every size, English-only models and fine-tunes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from voxrt.arrays import Floats
from voxrt.backends import Backend
from voxrt.errors import ExportError
from voxrt.manifest import EncoderDecoderSpeech, FrontEndInfo, TokensInfo, WindowInfo
from voxrt.pipelines.recognizer import Recognizer
from voxrt_exporters.eager import EagerBackend
from voxrt_exporters.families.whisper_graphs import MEL_FRAMES_PER_FRAME, build_graphs
from voxrt_exporters.families.whisper_padding import LEAD_FRAMES, summarise_padding
from voxrt_exporters.speech import forced
from voxrt_exporters.vad import write_vad

ENGLISH_ONLY_VOCABULARY = 51864
MAX_GUESSED_HEADS = 32
MARGIN_FRAMES, MIN_FRAMES = 24, 128  # the silence soon after speech does depend on it


class Whisper:
    parity_method = forced.PARITY_METHOD

    def __init__(self, checkpoint: Path, bundle: Path) -> None:
        self._model = _load_model(checkpoint)
        config = self._model.config
        settings = _generation_settings(checkpoint)
        self._bundle = bundle
        self._capacity = config.max_target_positions
        # Everything else about Whisper's front end is the same for all checkpoints.
        self._extractor: Any = transformers.WhisperFeatureExtractor(config.num_mel_bins)
        self._window_frames = config.max_source_positions
        lead_samples = (LEAD_FRAMES - 10) * MEL_FRAMES_PER_FRAME * self._extractor.hop_length
        leads = [self._features(samples) for samples in forced.openings(lead_samples)]
        padding = summarise_padding(self._model, leads)
        window = WindowInfo(
            self._window_frames, MEL_FRAMES_PER_FRAME, MARGIN_FRAMES, MIN_FRAMES, "padding.npz"
        )
        np.savez(bundle / window.padding_file, groups=padding.groups, encoded=padding.encoded)
        self.graphs = build_graphs(self._model, padding, _alignment_heads(config, settings))
        self.pipeline = EncoderDecoderSpeech(
            _write_front_end(self._extractor, bundle),
            write_vad(bundle),
            window,
            _write_tokens(checkpoint, config, settings, bundle),
        )

    def calibrate(self, backend: Backend) -> None:
        forced.calibrate(self._recognizer(backend))

    def probe(self, backend: Backend) -> Floats:
        return forced.probe(self._recognizer(backend))

    def reference(self) -> Floats:
        recognizer = self._recognizer(EagerBackend(self.graphs))
        logits = []
        for clip in forced.clips(recognizer, "parity"):
            tokens = torch.tensor([clip.tokens])
            output = self._model(self._features(clip.samples), decoder_input_ids=tokens)
            logits.append(output.logits[0, clip.prompt_length - 1 :].numpy())
        del self._model  # the graphs keep what they need of it
        return np.concatenate(logits)

    def _features(self, samples: Floats) -> torch.Tensor:
        """A whole window [1, M, F], from the reference front end."""
        extractor = self._extractor
        n_samples = self._window_frames * MEL_FRAMES_PER_FRAME * extractor.hop_length
        batch = extractor(samples, sampling_rate=extractor.sampling_rate, max_length=n_samples)
        return torch.from_numpy(np.asarray(batch.input_features))

    def _recognizer(self, backend: Backend) -> Recognizer:
        return Recognizer(self.pipeline, backend, self._capacity, self._bundle.joinpath)


def _load_model(checkpoint: Path) -> Any:
    # Its bar for loading weights flashes by in a moment, and tells a user nothing.
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, kw: bar(*args, **kw | {"disable": True})
    )
    whisper: Any = transformers.WhisperForConditionalGeneration
    try:
        model, report = whisper.from_pretrained(
            checkpoint, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
    finally:
        transformers.logging.set_tqdm_hook(hook)
    problems = {
        "lacks": report["missing_keys"],
        "has the unknown": report["unexpected_keys"],
        "has the wrong shape for": [entry[0] for entry in report["mismatched_keys"]],
    }
    for problem, names in problems.items():
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ExportError(
                f"the checkpoint {problem} tensor {min(names)}{more}; "
                "give a whole Whisper model, with any adapter merged in"
            )
    if model.config.activation_function != "gelu":
        raise ExportError(f"Whisper with {model.config.activation_function} is not supported")
    if not torch.equal(model.proj_out.weight, model.model.decoder.embed_tokens.weight):
        raise ExportError("Whisper with an output projection of its own is not supported")
    return model.eval().requires_grad_(False)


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
    info = FrontEndInfo(
        "front_end.npz",
        extractor.sampling_rate,
        extractor.hop_length,
        floor=1e-10,
        dynamic_range=8.0,
        offset=4.0,
        scale=0.25,
        usual_peak=(-4.0, 3.0),  # from about 55 dB below full-scale speech to 15 dB above
    )
    np.savez(
        bundle / info.file,
        window=torch.hann_window(extractor.n_fft).numpy(),
        filters=np.ascontiguousarray(extractor.mel_filters.T, np.float32),
    )
    return info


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
    info = TokensInfo(
        tokenizer_file="tokenizer.json",
        vocabulary_file="vocabulary.npz",
        prompt=[start, "language", "task", "no_timestamps"],
        languages=dict(sorted(languages.items())),
        language_names={name: code for name, code in TO_LANGUAGE_CODE.items() if code in languages},
        tasks=tasks,
        end=end,
        context_start=control("startofprev"),
        no_speech=control("nospeech", "nocaptions"),
        no_timestamps=control("notimestamps"),
        first_timestamp=control("notimestamps") + 1,
        max_initial_timestamp=settings.get("max_initial_timestamp_index", 50),
        suppress=[token for token in settings.get("suppress_tokens", []) if 0 <= token < end],
        suppress_first=[t for t in settings.get("begin_suppress_tokens", []) if 0 <= t <= end],
    )
    # Without the control tokens, no text can be taken for one.
    plain = json.loads(tokenizer.backend_tokenizer.to_str())
    plain |= {"added_tokens": [], "post_processor": None, "padding": None, "truncation": None}
    (bundle / info.tokenizer_file).write_text(json.dumps(plain, separators=(",", ":")))

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    text_of = {token: text for text, token in ids.items()}
    pieces = [bytes(map(byte_of.__getitem__, text_of[token])) for token in range(end)]
    np.savez(
        bundle / info.vocabulary_file,
        data=np.frombuffer(b"".join(pieces), np.uint8),
        offsets=np.cumsum([0, *map(len, pieces)], dtype=np.int32),
    )
    return info

"""Encoder-decoder speech recognition of one window: the steps that files and streams share."""

import copy
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from voxrt.arrays import Array, Floats, Tensors, log_softmax
from voxrt.audio.mel import FrontEnd
from voxrt.audio.windows import Window
from voxrt.backends import Backend
from voxrt.decoding.cursor import MASKED, Cursor, Memory
from voxrt.decoding.rules import SpeechRules, repeated_tail
from voxrt.decoding.search import Hypothesis, Search
from voxrt.errors import OptionError
from voxrt.manifest import EncoderDecoderSpeech, PaddingInfo
from voxrt.pipelines.language import LanguageEvidence, allowed_languages, iso_code
from voxrt.pipelines.options import SpeechOptions
from voxrt.text.vocabulary import Vocabulary
from voxrt.timing import stage

# Fast speech in a script that takes several tokens a letter stays under this.
MAX_TOKENS_PER_S = 45
MAX_REPEATED_TOKENS_PER_S = 8  # and "no, no, no" under this
# Whisper's own test for a window with no speech.
NO_SPEECH_PROBABILITY, NO_SPEECH_LOGPROB = 0.6, -1.0
HESITANT_LOGPROB = -0.5
_ALWAYS_OFFERED = (
    *("language", "language_model", "task", "beam_size", "temperature", "seed"),
    *("word_times", "vad"),
)
_USUAL = SpeechOptions()


class Recognizer:
    """Shared by every stream of a model."""

    def __init__(
        self,
        info: EncoderDecoderSpeech,
        backend: Backend,
        capacity: int,
        path_of: Callable[[str], Path],
    ) -> None:
        self.info = info
        self.ids = info.tokens
        self.capacity = capacity
        self.front_end = FrontEnd(info.front_end, path_of(info.front_end.file))
        context, padding = self.ids.context, info.window.padding
        self.vocabulary = Vocabulary(
            path_of(self.ids.vocabulary_file), path_of(context.tokenizer_file) if context else None
        )
        self.text_tokens = range(*self.ids.text)
        if padding:
            with np.load(path_of(padding.file)) as summary:
                self._padding_groups, self._padding = summary["groups"], summary["encoded"]
            if len(self._padding_groups) != info.window.frames or (
                self._padding_groups[padding.min_frames :].min(initial=0) < 0
            ):
                raise ValueError(f"{padding.file} does not fit the window")
        self._backend = backend
        self._spare: dict[int, Cursor] = {}  # by their rows
        hop_s = info.front_end.hop_samples / info.front_end.sample_rate
        self.frame_s = hop_s * info.window.mel_frames_per_frame
        self.window_s = self.frame_s * info.window.frames

    def on(self, backend: Backend) -> "Recognizer":
        """The same, on another backend for its graphs."""
        twin = copy.copy(self)
        twin._backend, twin._spare = backend, {}
        return twin

    def new_cursor(self, rows: int) -> Cursor:
        return Cursor(self._backend.new_state(rows), rows, self.capacity)

    @contextmanager
    def lent_cursor(self, rows: int) -> Iterator[Cursor]:
        """Fresh memory would cost a short clip 4% of its time. So a cursor is kept for the next,
        unless it has used enough rows to be large, or a failure may have left NaN in it."""
        cursor = self._spare.pop(rows, None) or self.new_cursor(rows)
        try:
            yield cursor
        finally:
            if cursor.rows_used <= 1 and not isinstance(sys.exception(), Exception):
                self._spare[rows] = cursor

    def check(self, options: SpeechOptions) -> LanguageEvidence:
        """Refuse options that this model cannot follow. Returns the languages still open."""
        if options.task not in self.ids.tasks:
            raise OptionError(
                f"this model cannot {options.task}; it can {' and '.join(self.ids.tasks)}"
            )
        ids = self.ids
        offered = {
            "prompt": ids.context,
            "script": ids.scripts,
            "timestamp_tokens": ids.timestamps,
            "full_window": self.info.window.padding,
        }
        options.refuse_all_but([*_ALWAYS_OFFERED, *filter(offered.get, offered)])
        if options.script is not None and options.script not in ids.scripts:
            raise OptionError(
                f"there is no script {options.script!r}; choose from {', '.join(ids.scripts)}"
            )
        self.context(options.prompt)
        codes = allowed_languages(ids.languages, ids.language_names, options.language)
        if (judge := options.language_model) and len(codes) > 1:
            codes = [code for code in codes if iso_code(code) in judge.languages]
            if not codes or judge.sample_rate != self.info.front_end.sample_rate:
                raise OptionError(
                    "the language model knows none of these languages, or hears at another rate"
                )
        return LanguageEvidence(codes)

    def encode(self, log_mel: Floats, *, full: bool = False) -> Memory:
        """Encode up to a window of log-mel frames [F, M]."""
        window = self.info.window
        log_mel = log_mel[: window.frames * window.mel_frames_per_frame]
        frames = max(-(-len(log_mel) // window.mel_frames_per_frame), 1)
        with stage("encode"):
            if window.padding:
                return self._encode_padded(log_mel, frames, window.padding, full=full)
            encoded = self._run_encoder(log_mel, frames, len(log_mel))
            return Memory(encoded, np.zeros(frames, np.float32), frames)

    def _encode_padded(
        self, log_mel: Floats, audio_frames: int, padding: PaddingInfo, *, full: bool
    ) -> Memory:
        """Unless `full`, the silence that would fill the window is not encoded. The bundle's
        summary of it takes its place, each group weighted by the frames that it stands for."""
        frames = max(audio_frames + padding.margin_frames, padding.min_frames)
        frames = self.info.window.frames if full else min(frames, self.info.window.frames)
        counts = np.bincount(self._padding_groups[frames:], minlength=len(self._padding))
        used = counts > 0
        bias = np.full(len(counts), MASKED, np.float32)
        bias[used] = np.log(counts[used])
        whole = frames * self.info.window.mel_frames_per_frame
        encoded = self._run_encoder(log_mel, frames, whole, padding_bias=bias)
        return Memory(
            np.concatenate([encoded, self._padding[None, used]], axis=1),
            np.concatenate([np.zeros(frames, np.float32), bias[used]]),
            audio_frames,
        )

    def _run_encoder(self, log_mel: Floats, frames: int, length: int, **more: Array) -> Floats:
        features = self.front_end.features(log_mel, frames * self.info.window.mel_frames_per_frame)
        inputs: Tensors = {
            "features": features[None],
            "lengths": np.array([length], np.int64),
            **more,
        }
        return self._backend.run("encoder", inputs)["encoded"]

    def language_logits(self, cursor: Cursor, memory: Memory, row: int = 0) -> Floats:
        """[V] for the place of the language in the prompt. Uses one row of the cursor."""
        start = self.ids.prompt[: self.ids.prompt.index("language")]
        cursor.start(row, memory)
        with stage("language"):
            tokens = [token for token in start if isinstance(token, int)]
            logits: Floats = cursor.step(row, [tokens], [len(tokens) - 1]).logits[0, 0]
            return logits

    def weigh_language(
        self,
        cursor: Cursor,
        memory: Memory,
        window: Window,
        evidence: LanguageEvidence,
        options: SpeechOptions,
        *,
        row: int = 0,
    ) -> LanguageEvidence:
        """Add an opinion of one window to the evidence: this model's, or the `language_model`'s."""
        if judge := options.language_model:
            places = [judge.languages.index(iso_code(code)) for code in evidence.codes]
            return evidence.plus(judge.logits(window.samples)[places], window.speech_s)
        tokens = np.array([self.ids.languages[code] for code in evidence.codes])
        return evidence.plus(self.language_logits(cursor, memory, row)[tokens], window.speech_s)

    def context(self, text: str) -> list[int]:
        """The tokens of a caller's prompt."""
        tokens = self.vocabulary.encode(" " + text.strip()) if text.strip() else []
        if len(tokens) > (room := self.capacity // 2 - 1):
            raise OptionError(f"the prompt has {len(tokens)} tokens; shorten it to at most {room}")
        return tokens

    def prompt(self, language: str, options: SpeechOptions = _USUAL) -> list[int]:
        ids = self.ids
        untimed = not options.timestamp_tokens
        slots: dict[str, Sequence[int | None]] = {
            "language": [ids.languages[language]],
            "text_language": [ids.languages.get("en" if options.task == "translate" else language)],
            "task": [ids.tasks[options.task]],
            "script": ids.scripts[options.script or next(iter(ids.scripts))] if ids.scripts else [],
            "no_timestamps": [ids.timestamps.off] if ids.timestamps and untimed else [],
        }
        parts = (slots[item] if isinstance(item, str) else [item] for item in ids.prompt)
        return [token for part in parts for token in part if token is not None]

    def search(
        self,
        memory: Memory,
        language: str,
        options: SpeechOptions,
        *,
        context: Sequence[int] = (),
        prefix: Sequence[int] = (),
        draft: Sequence[int] = (),
        allow_repeats: bool = False,
    ) -> Search:
        """
        context: text that came before the window.
        prefix: text at the start of the window, which the search continues.
        allow_repeats: stop at more repetition than the audio has time for, not at the first.
        """
        before = [self.ids.context.start, *context] if context and self.ids.context else []
        start = self.prompt(language, options)
        prompt = [*before, *start, *prefix]
        duration_s = memory.audio_frames * self.frame_s
        repeats = 10 + int(MAX_REPEATED_TOKENS_PER_S * duration_s * allow_repeats)

        def loops(hypothesis: Hypothesis) -> bool:
            text = [token for token in hypothesis.tokens if token in self.text_tokens]
            return repeated_tail(text, times=3, length=repeats) is not None

        return Search(
            memory=memory,
            prompt=prompt,
            end=self.ids.end,
            max_tokens=min(self.capacity - len(prompt), 16 + int(MAX_TOKENS_PER_S * duration_s)),
            rules=SpeechRules(
                self.ids,
                timestamp_frames=memory.audio_frames if options.timestamp_tokens else None,
                continuing=bool(prefix),
            ),
            guard=loops,
            beam_size=options.beam_size,
            temperature=options.temperature,
            seed=options.seed,
            draft=draft,
            probe=None if self.ids.no_speech is None else len(before),
        )

    def doubts_speech(self, search: Search) -> bool:
        if self.ids.no_speech is None:  # a model that cannot say so shows it by hesitating
            return search.best.mean_logprob < HESITANT_LOGPROB
        probability = math.exp(log_softmax(search.probed)[self.ids.no_speech])
        return probability > NO_SPEECH_PROBABILITY

    def heard_no_speech(self, search: Search, window: Window) -> bool:
        """Whether the text is invented. It takes the model's doubt and one more sign."""
        unsure = search.best.mean_logprob < NO_SPEECH_LOGPROB
        return (unsure or not window.surely_speech) and self.doubts_speech(search)

"""Encoder-decoder speech recognition of one window: the steps that files and streams share."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from voxrt.arrays import Floats, log_softmax
from voxrt.audio.mel import FrontEnd
from voxrt.audio.windows import Window
from voxrt.backends import Backend
from voxrt.decoding.cursor import MASKED, Cursor, Memory
from voxrt.decoding.rules import SpeechRules, repeated_tail
from voxrt.decoding.search import Hypothesis, Search
from voxrt.errors import OptionError
from voxrt.manifest import EncoderDecoderSpeech
from voxrt.pipelines.language import LanguageEvidence, allowed_languages
from voxrt.pipelines.options import SpeechOptions, Task
from voxrt.text.vocabulary import Vocabulary
from voxrt.timing import stage

# Fast speech in a script that takes several tokens a letter stays under this.
MAX_TOKENS_PER_S = 45
MAX_REPEATED_TOKENS_PER_S = 8  # and "no, no, no" under this
# Whisper's own test for a window with no speech.
NO_SPEECH_PROBABILITY, NO_SPEECH_LOGPROB = 0.6, -1.0


class Recognizer:
    """Immutable, and shared by every stream of a model."""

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
        self.vocabulary = Vocabulary(
            path_of(self.ids.vocabulary_file), path_of(self.ids.tokenizer_file)
        )
        with np.load(path_of(info.window.padding_file)) as padding:
            self._padding_groups, self._padding = padding["groups"], padding["encoded"]
        self._backend = backend
        hop_s = info.front_end.hop_samples / info.front_end.sample_rate
        self.frame_s = hop_s * info.window.mel_frames_per_frame
        self.window_s = self.frame_s * info.window.frames

    def new_cursor(self, rows: int) -> Cursor:
        return Cursor(self._backend.new_state(rows), rows, self.capacity)

    def check(self, options: SpeechOptions) -> LanguageEvidence:
        """Refuse options that this model cannot follow. Returns the languages still open."""
        if options.task not in self.ids.tasks:
            raise OptionError(
                f"this model cannot {options.task}; it can {' and '.join(self.ids.tasks)}"
            )
        self.context(options.prompt)
        return LanguageEvidence(allowed_languages(self.ids, options.language))

    def encode(self, log_mel: Floats, *, full: bool = False) -> Memory:
        """Encode up to a window of log-mel frames [F, M].

        Unless `full`, the silence that would fill the window is not encoded. The bundle's summary
        of it takes its place, each group weighted in attention by the frames it stands for.
        """
        window, groups = self.info.window, self._padding_groups
        audio_frames = min(-(-len(log_mel) // window.mel_frames_per_frame), window.frames)
        frames = max(audio_frames + window.margin_frames, window.min_frames)
        frames = window.frames if full else min(frames, window.frames)
        with stage("encode"):
            counts = np.bincount(groups[frames:], minlength=len(self._padding))
            used = counts > 0
            bias = np.full(len(counts), MASKED, np.float32)
            bias[used] = np.log(counts[used])
            features = self.front_end.features(log_mel, frames * window.mel_frames_per_frame)
            outputs = self._backend.run(
                "encoder", {"features": features[None], "padding_bias": bias}
            )
            return Memory(
                np.concatenate([outputs["encoded"], self._padding[None, used]], axis=1),
                np.concatenate([np.zeros(frames, np.float32), bias[used]]),
                audio_frames,
            )

    def weigh_language(
        self, cursor: Cursor, memory: Memory, evidence: LanguageEvidence, speech_s: float
    ) -> LanguageEvidence:
        """Add the model's opinion of one window to the evidence. Uses the cursor's row 0."""
        start = self.ids.prompt[: self.ids.prompt.index("language")]
        cursor.start(0, memory)
        with stage("language"):
            tokens = [token for token in start if isinstance(token, int)]
            logits = cursor.step(0, [tokens], [len(tokens) - 1]).logits[0, 0]
        candidates = np.array([self.ids.languages[code] for code in evidence.codes])
        return evidence.plus(logits[candidates], speech_s)

    def context(self, text: str) -> list[int]:
        """The tokens of a caller's prompt."""
        tokens = self.vocabulary.encode(" " + text.strip()) if text.strip() else []
        if len(tokens) > (room := self.capacity // 2 - 1):
            raise OptionError(f"the prompt has {len(tokens)} tokens; shorten it to at most {room}")
        return tokens

    def prompt(self, language: str, task: Task, *, timestamps: bool = False) -> list[int]:
        slots = {
            "language": self.ids.languages[language],
            "task": self.ids.tasks[task],
            "no_timestamps": None if timestamps else self.ids.no_timestamps,
        }
        tokens = [slots[item] if isinstance(item, str) else item for item in self.ids.prompt]
        return [token for token in tokens if token is not None]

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
        before = [self.ids.context_start, *context] if context else []
        start = self.prompt(language, options.task, timestamps=options.timestamp_tokens)
        prompt = [*before, *start, *prefix]
        duration_s = memory.audio_frames * self.frame_s
        repeats = 10 + int(MAX_REPEATED_TOKENS_PER_S * duration_s * allow_repeats)

        def loops(hypothesis: Hypothesis) -> bool:
            text = [token for token in hypothesis.tokens if token < self.ids.end]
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
            probe=len(before),
        )

    def doubts_speech(self, search: Search) -> bool:
        probability = math.exp(log_softmax(search.probed)[self.ids.no_speech])
        return probability > NO_SPEECH_PROBABILITY

    def heard_no_speech(self, search: Search, window: Window) -> bool:
        """Whether the text is invented. It takes the model's doubt and one more sign."""
        unsure = search.best.mean_logprob < NO_SPEECH_LOGPROB
        return (unsure or not window.surely_speech) and self.doubts_speech(search)

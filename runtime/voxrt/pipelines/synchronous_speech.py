"""The frame-synchronous speech pipeline: its tokens as text, for streams and for recordings."""

import codecs
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import fmean

from voxrt.arrays import Floats
from voxrt.pipelines.language import allowed_languages
from voxrt.pipelines.options import SpeechOptions
from voxrt.pipelines.stream import FINAL_PAUSE_S, Stream
from voxrt.pipelines.synchronous import FrameModel, Tokens
from voxrt.pipelines.transcription import SpeechPipeline
from voxrt.results import Segment, Update, Word
from voxrt.text.words import Sentences, is_punctuation, spaced, starts_word

# The model marks only where each word ends. Its start is put this much earlier, or later if the
# word before had not ended.
WORD_S, LETTER_S = 0.1, 0.06


class SynchronousSpeech(SpeechPipeline):
    def __init__(self, model: FrameModel) -> None:
        self.model = model
        self.languages = list(model.info.languages)
        self.sample_rate = model.info.front_end.sample_rate

    def check(self, options: SpeechOptions) -> str | None:
        """Returns the language, if one was given. The model neither takes nor names one."""
        options.refuse_all_but(("language", "delay_ms", "word_times", "vad"))
        self.model.delay_steps(options.delay_ms)
        names = {name.lower(): code for code, name in self.model.info.languages.items()}
        codes = allowed_languages(self.languages, names, options.language)
        return codes[0] if len(codes) == 1 else None

    def stream(self, rate: int, options: SpeechOptions) -> "SynchronousStream":
        language, delay = self.check(options), self.model.delay_steps(options.delay_ms)
        return SynchronousStream(self.model, delay, rate, language)

    def transcribers(
        self, recordings: Iterable[Iterable[Floats]], options: SpeechOptions
    ) -> Iterator["_Recording"]:
        for samples in recordings:
            yield _Recording(self.stream(self.sample_rate, options), samples, options.word_times)


class SynchronousStream(Stream):
    """Its text is committed as it comes, and none is tentative."""

    def __init__(self, model: FrameModel, delay: int, rate: int, language: str | None) -> None:
        super().__init__(rate, model.info.front_end.sample_rate)
        self._model, self._language = model, language
        self._tokens = Tokens(model, delay)
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._heard_s = 0.0
        self._read_s = 0.0  # how far into the audio the tokens have come
        self._marked_s: float | None = None  # where the model has said that a word ends
        self._word: Word | None = None  # still open to more letters and punctuation
        self._logprobs: list[float] = []
        self._spoken_s = self._words_to_s = 0.0
        self._started = False

    @property
    def language(self) -> str | None:
        return self._language

    @property
    def speaking(self) -> bool:
        return self._word is not None

    def _hear(self, samples: Floats) -> list[Update]:
        self._heard_s += len(samples) / self._model.info.front_end.sample_rate
        return [self._read(*chosen) for chosen in self._tokens.push(samples)]

    def _end(self) -> list[Update]:
        updates = [self._read(*chosen) for chosen in self._tokens.finish()]
        return [*updates, Update("", "", self._close_word(), final=True)]

    def _read(self, token: int, logprob: float) -> Update:
        self._read_s += self._model.step_s
        if token == self._model.info.word:
            self._marked_s = self._read_s
        piece = self._model.vocabulary.piece(token)
        text = self._characters.decode(piece)
        if not text:
            paused = not piece and self._read_s - self._spoken_s >= FINAL_PAUSE_S
            return Update("", "", self._close_word() if paused else (), final=paused)
        text, self._started = text if self._started else spaced(text), True
        closed = self._close_word() if starts_word(text) else ()
        if self._word is None:
            end_s = min(self._marked_s or self._read_s, self._heard_s)
            self._word, self._marked_s = Word("", end_s, end_s, 0), None
        self._word = replace(self._word, text=self._word.text + text)
        if not (self._logprobs and is_punctuation(piece)):
            self._logprobs.append(logprob)
        self._spoken_s = self._read_s
        return Update(text, "", closed)

    def _close_word(self) -> tuple[Word, ...]:
        """A space on its own stays open, to lead the next word."""
        if self._word is None or self._word.text.isspace():
            return ()
        text, end_s = self._word.text, max(self._word.end, self._words_to_s)
        start_s = max(end_s - WORD_S - LETTER_S * sum(map(str.isalnum, text)), self._words_to_s)
        confidence = round(math.exp(fmean(self._logprobs)), 4)
        self._word, self._logprobs, self._words_to_s = None, [], end_s
        return (Word(text, round(start_s, 3), round(end_s, 3), confidence),)


class _Recording:
    def __init__(self, stream: SynchronousStream, samples: Iterable[Floats], timed: bool) -> None:
        self._stream, self._samples, self._timed = stream, samples, timed
        self.language = stream.language

    def __iter__(self) -> Iterator[tuple[list[Segment], float]]:
        sentences = Sentences(keep_words=self._timed)
        for update in self._updates():
            if segments := sentences.add(update):
                yield segments, segments[-1].end

    def _updates(self) -> Iterator[Update]:
        for block in self._samples:
            yield from self._stream.feed(block)
        yield from self._stream.finish()
        yield Update("", "", final=True)

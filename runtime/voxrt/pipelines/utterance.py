"""The text side of a live stream: what is committed of the audio it holds, and what is guessed."""

from dataclasses import replace
from functools import cached_property

from voxrt.arrays import Floats
from voxrt.audio.windows import Window
from voxrt.decoding.cursor import Cursor, Memory
from voxrt.decoding.loop import decode_one
from voxrt.decoding.search import Hypothesis
from voxrt.pipelines.commit import Guess, count_safe, weigh_guesses
from voxrt.pipelines.options import SpeechOptions
from voxrt.pipelines.reading import Reading, read
from voxrt.pipelines.recognizer import Recognizer
from voxrt.pipelines.recorded import transcribers
from voxrt.results import Update, Word, join_text
from voxrt.text.words import ends_sentence, is_spoken, spaced

SHORTEN_PAST_S = 8.0  # held audio beyond this is let go, as far as it is committed
KEEP_S = 3.0  # but this much committed audio stays, to read the next words by
UNREAD_TAIL_S = 0.8  # this much speech after the last word means that the model has stopped short
LANGUAGE_S = (1.0, 3.0)  # the least and most speech heard before committing to a language


class Utterance:
    """Reused from one utterance to the next, carrying only the language across.

    Not the text: given earlier text and a moment of audio, Whisper writes what it expects.
    """

    def __init__(self, recognizer: Recognizer, options: SpeechOptions) -> None:
        self._recognizer = recognizer
        self._options = options
        self._prior = recognizer.check(options)
        self._prompt = recognizer.context(options.prompt)
        self._words_to_s = 0.0
        self._reset()

    def _reset(self) -> None:
        self._evidence = self._prior
        self._prefix = Hypothesis()  # committed, and spoken in the audio still held
        self._given = 0  # how many of its tokens have gone out as timed words
        self._reading: Reading | None = None
        self._draft: tuple[int, ...] = ()
        self._guesses: list[Guess] = []
        self._last_word: Word | None = None  # committed, but still open to punctuation
        self.read_well = False
        """Whether the last pass accounted for all the speech."""

    @cached_property
    def _cursor(self) -> Cursor:
        return self._recognizer.new_cursor(1)

    def release(self) -> None:
        """Free the caches. They hold nothing that the next pass needs."""
        self.__dict__.pop("_cursor", None)

    @property
    def started(self) -> bool:
        return bool(self._prefix.tokens or self._draft)

    @property
    def committed_to_s(self) -> float:
        return self._last_word.end if self._last_word else 0.0

    @property
    def language(self) -> str | None:
        return self._evidence.result

    def read(self, window: Window, log_mel: Floats, *, paused: bool) -> Update:
        """Read audio that will go on, and commit what is safe."""
        reading = self._pass(window, log_mel)
        first = sum(span.start < len(self._prefix.tokens) for span in reading.spans)
        self._guesses = weigh_guesses(reading, first, self._guesses)
        # A breath or a knock can start an utterance, and the model's text for it can be steady.
        may_commit = bool(self._prefix.tokens) or (
            self._language_known() and not self._recognizer.doubts_speech(reading.search)
        )
        safe = 0
        if may_commit:
            now_s = window.start_s + window.duration_s
            safe = count_safe(
                reading, first, self._guesses, now_s, paused=paused and self.read_well
            )
        self._guesses = self._guesses[safe:]
        # A word's punctuation depends on the next word, and is committed with it.
        stop = reading.spans[first + safe - 1].stop if safe else len(self._prefix.tokens)
        return self._commit(reading, stop)

    def close(self, window: Window, log_mel: Floats) -> Update:
        """Read audio that has ended, and commit all of it."""
        self._pass(window, log_mel)
        if self.read_well:
            return self.close_as_read()
        # What is not committed yet gets all the retries that a recording would.
        rest = window.part(max(window.count(self.committed_to_s - window.start_s), 0))
        options = replace(self._options, language=self._evidence.best, word_times=True)
        evidence = self._evidence
        given = self.abandon().words
        (found,) = transcribers(self._recognizer, [iter([rest] if rest.speech_s else [])], options)
        words = [self._in_order(w) for segments, _ in found for s in segments for w in s.words]
        if words:
            self._prior = self._evidence = evidence.faded()
        return Update(join_text(words), "", (*given, *words), final=True)

    @property
    def stalled(self) -> bool:
        """Whether the committed text has led the model astray, as a wrong word can."""
        reading = self._reading
        return bool(self._prefix.tokens and reading and reading.skipped(self._options.task))

    def abandon(self) -> Update:
        """Drop the guess, and stop forcing the committed text on the model."""
        words = (self._in_order(self._last_word),) if self._last_word else ()
        if words:
            self._prior = self._evidence.faded()
        self._reset()
        return Update("", "", words)

    def close_as_read(self) -> Update:
        """Commit the rest of the last pass."""
        update = Update("", "", final=True)
        if reading := self._reading:
            update = self._commit(reading, len(reading.tokens), final=True)
            if reading.tokens:
                if len(self._prior.codes) > 1:
                    self._weigh_language(reading.search.memory)
                self._prior = self._evidence.faded()
        self._reset()
        return update

    def shorten(self, window: Window) -> float | None:
        """Let go of committed words, if it is time to. Returns where their audio ends."""
        reading = self._reading
        if reading is None or window.duration_s <= SHORTEN_PAST_S:
            return None
        words = reading.words
        cuts = [i for i, span in enumerate(reading.spans) if i and span.start <= self._given]
        cuts = [i for i in cuts if self.committed_to_s - words[i].start >= KEEP_S]
        if not cuts:
            return None

        def merit(index: int) -> float:
            pause_s = words[index].start - words[index - 1].end
            return (
                min(pause_s, 0.3)
                + 0.2 * ends_sentence(words[index - 1].text)
                + 0.1 * words[index].start
            )

        cut = max(cuts, key=merit)
        count = reading.spans[cut].start
        self._prefix = Hypothesis(self._prefix.tokens[count:], self._prefix.logprobs[count:])
        self._given -= count
        spans = [range(span.start - count, span.stop - count) for span in reading.spans[cut:]]
        self._reading = replace(
            reading,
            tokens=reading.tokens[count:],
            logprobs=reading.logprobs[count:],
            words=words[cut:],
            spans=spans,
        )
        return max((words[cut - 1].end + words[cut].start) / 2, words[cut].start - 0.3)

    def _pass(self, window: Window, log_mel: Floats) -> Reading:
        recognizer = self._recognizer
        memory = recognizer.encode(log_mel)
        self._window = window
        if not self._prefix.tokens and len(self._prior.codes) > 1:
            self._weigh_language(memory)
        search = recognizer.search(
            memory,
            self._evidence.best,
            self._options,
            context=self._prompt,
            prefix=self._prefix.tokens,
            draft=self._draft,
        )
        reading = read(recognizer, decode_one(self._cursor, search), window, self._prefix)
        heard_to_s = reading.words[-1].end if reading.words else window.start_s
        tail_s = window.part(window.count(heard_to_s - window.start_s)).speech_s
        skipped = reading.skipped(self._options.task) or tail_s >= UNREAD_TAIL_S
        self.read_well = reading.ended and not skipped
        if not self._prefix.tokens and (
            recognizer.heard_no_speech(search, window) or not is_spoken(join_text(reading.words))
        ):
            reading = replace(reading, tokens=(), logprobs=(), words=[], spans=[])
        self._reading = reading
        return reading

    def _weigh_language(self, memory: Memory) -> None:
        self._evidence = self._recognizer.weigh_language(
            self._cursor, memory, self._window, self._prior, self._options
        )

    def _language_known(self) -> bool:
        evidence = self._evidence
        least_s, most_s = LANGUAGE_S
        return (
            len(evidence.codes) == 1
            or (evidence.settled and evidence.speech_s >= least_s)
            or evidence.speech_s - self._prior.speech_s >= most_s
        )

    def _commit(self, reading: Reading, stop: int, *, final: bool = False) -> Update:
        """Commit the reading's tokens up to `stop`."""
        decode, start = self._recognizer.vocabulary.decode, len(self._prefix.tokens)
        committed, tentative = decode(reading.tokens[start:stop]), decode(reading.tokens[stop:])
        self._prefix = Hypothesis(reading.tokens[:stop], reading.logprobs[:stop])
        self._draft = reading.tokens[stop:]

        count = sum(span.start < stop for span in reading.spans)
        if count and stop > start:
            first = reading.spans[count - 1].start
            text = decode(reading.tokens[first:stop])
            self._last_word = replace(
                reading.words[count - 1], text=text if first else spaced(text)
            )
        complete = count if final else max(count - 1, 0)
        words = [
            self._in_order(word)
            for word, span in zip(reading.words[:complete], reading.spans, strict=False)
            if span.start >= self._given
        ]
        if words:
            self._given = stop if final else reading.spans[complete].start
        return Update(
            spaced(committed) if start == 0 else committed,
            spaced(tentative) if stop == 0 else tentative,
            tuple(words),
            final,
        )

    def _in_order(self, word: Word) -> Word:
        """Two passes can disagree on where one word ends and the next starts."""
        start = max(word.start, self._words_to_s)
        self._words_to_s = max(word.end, start)
        return replace(word, start=start, end=self._words_to_s)

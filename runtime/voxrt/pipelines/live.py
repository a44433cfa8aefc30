"""Live recognition: the same few seconds are read again and again as they grow.

Each pass is forced through the committed text, and checks the last guess as a draft, so it
takes only a step or two more than the new words need.
"""

from dataclasses import replace
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from voxrt.arrays import Floats
from voxrt.audio.files import open_array
from voxrt.audio.samples import Converter
from voxrt.audio.vad import Frames, VoiceDetector
from voxrt.audio.windows import PAD_S, Window
from voxrt.errors import OptionError
from voxrt.pipelines.options import SpeechOptions
from voxrt.pipelines.recognizer import Recognizer
from voxrt.pipelines.utterance import Utterance
from voxrt.results import Update
from voxrt.timing import stage

PASS_EVERY_S = 0.19  # of new audio, at the least
FIRST_GUESS_S = 0.3  # of speech; on less, the model tends to invent a phrase
BREATH_S = 0.35  # a pause this long commits the likely words before it
FINAL_PAUSE_S = 1.0  # and this long, all of them and their punctuation
LONGEST_S = 15.0  # the most audio that one pass reads


class Stream:
    """One live stream. Feed it from one thread at a time.

    A call to `feed` makes at most one guess, however long its chunk. So a caller that falls
    behind and feeds all that is waiting catches up by skipping guesses, and loses no audio.
    """

    def __init__(
        self, recognizer: Recognizer, detector: VoiceDetector, rate: int, options: SpeechOptions
    ) -> None:
        front_end = recognizer.info.front_end
        self._rate = rate
        self._converter = Converter(rate, front_end.sample_rate)
        self._detector = detector
        self._mel = recognizer.front_end.stream()
        self._hop_s = front_end.hop_samples / front_end.sample_rate
        self._longest_s = min(LONGEST_S, recognizer.window_s)
        self._utterance = Utterance(recognizer, options)
        frame_s = recognizer.info.vad.frame_samples / front_end.sample_rate
        self._held = Window(detector.no_frames(), 0.0, frame_s)
        self._log_mel = np.zeros((0, recognizer.front_end.n_mels), np.float32)
        self._first_mel = 0  # the index in the whole stream of self._log_mel[0]
        self._read_to_s = 0.0
        self._settled_to_s = 0.0  # speech that ends before this has been read to its end
        self._tentative = ""
        self._finished = False

    @property
    def language(self) -> str | None:
        """The language given, or the one heard most recently."""
        return self._utterance.language

    @property
    def speaking(self) -> bool:
        """Whether speech has begun that no pause has ended yet."""
        return bool(self._held.frames.speech.any())

    def feed(self, chunk: ArrayLike, *, guess: bool = True) -> list[Update]:
        """Add audio, and return what that changed.

        chunk: any number of samples, [N] or [N, channels], float (-1..1) or integer PCM.
        guess: False saves time by reading only where the speaker pauses.
        """
        if self._finished:
            raise OptionError("this stream has finished; start another with model.stream()")
        updates = []
        for block, _ in open_array(chunk, self._rate).blocks:
            self._hear(self._converter.push(block))
            updates += self._close_utterances(last=False)
        updates += self._read_open_utterance(guess=guess)
        return self._changes(updates)

    def finish(self) -> list[Update]:
        """End the audio, and commit the last words."""
        if self._finished:
            return []
        self._finished = True
        self._hear(self._converter.finish())
        self._hold(self._detector.finish(), self._mel.finish())
        return self._changes(self._close_utterances(last=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._utterance.release()

    def _hear(self, samples: Floats) -> None:
        with stage("mel"):
            log_mel = self._mel.push(samples)
        self._hold(self._detector.push(samples), log_mel)

    def _hold(self, frames: Frames, log_mel: Floats) -> None:
        if len(frames):
            self._held = self._held.extended(frames)
        if len(log_mel):
            self._log_mel = np.concatenate([self._log_mel, log_mel])

    def _drop(self, frames: int) -> None:
        self._held = self._held.part(frames)
        gone = min(round(self._held.start_s / self._hop_s) - self._first_mel, len(self._log_mel))
        self._log_mel, self._first_mel = self._log_mel[gone:], self._first_mel + gone

    def _audio(self, stop: int | None = None) -> tuple[Window, Floats]:
        window = self._held.part(0, stop)
        return window, self._log_mel[: round(window.duration_s / self._hop_s)]

    def _close_utterances(self, *, last: bool) -> list[Update]:
        """Commit everything that a long pause has ended, or that is too long to keep open."""
        updates: list[Update] = []
        while True:
            held = self._held
            runs = held.speech_runs(FINAL_PAUSE_S)
            onset = int(runs[0, 0]) if len(runs) else len(held.frames)
            if onset > held.count(PAD_S) and not self._utterance.started:
                self._drop(onset - held.count(PAD_S))
                continue
            if not len(runs) and not self._utterance.started:
                return updates
            end = int(runs[0, 1]) if len(runs) else 0
            longest = held.count(self._longest_s)
            paused = last or len(held.frames) - end >= held.count(FINAL_PAUSE_S)
            if min(end + held.count(PAD_S), len(held.frames)) > longest:
                committed = held.count(self._utterance.committed_to_s - held.start_s)
                stop = held.best_cut(min(max(committed, longest // 2), longest), longest)
                updates.append(replace(self._utterance.close(*self._audio(stop)), final=False))
            elif paused:
                stop = min(end + held.count(PAD_S), len(held.frames))
                heard_all = self._settled_to_s > held.start_s + end * held.frame_s
                if heard_all and self._utterance.read_well:
                    updates.append(self._utterance.close_as_read())
                else:
                    updates.append(self._utterance.close(*self._audio(stop)))
            else:
                return updates
            self._drop(stop)

    def _read_open_utterance(self, *, guess: bool) -> list[Update]:
        held = self._held
        spoken = np.flatnonzero(held.frames.speech)
        if not len(spoken):
            return []
        now_s = held.start_s + held.duration_s
        speech_end_s = held.start_s + (spoken[-1] + 1) * held.frame_s
        breath = now_s - speech_end_s >= BREATH_S
        due = (
            now_s - self._read_to_s >= PASS_EVERY_S
            and now_s - (held.start_s + spoken[0] * held.frame_s) >= FIRST_GUESS_S
        )
        if self._settled_to_s > speech_end_s or not (breath or (guess and due)):
            return []
        self._read_to_s = now_s
        update = self._utterance.read(*self._audio(), paused=breath)
        if self._utterance.stalled:
            self._drop(max(held.count(self._utterance.committed_to_s - held.start_s), 0))
            return [update, self._utterance.abandon()]
        if breath:
            self._settled_to_s = now_s
        if (cut_s := self._utterance.shorten(held)) is not None:
            self._drop(held.count(cut_s - held.start_s))
        return [update]

    def _changes(self, updates: list[Update]) -> list[Update]:
        changes = []
        for update in updates:
            if update.committed or update.words or update.tentative != self._tentative:
                changes.append(update)
            self._tentative = update.tentative
        return changes

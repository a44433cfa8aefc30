"""Live recognition: the same few seconds are read again and again as they grow.

Each pass is forced through the committed text, and checks the last guess as a draft, so it
takes only a step or two more than the new words need.
"""

from dataclasses import replace

import numpy as np

from voxrt.arrays import Floats
from voxrt.audio.vad import Frames, VoiceDetector
from voxrt.audio.windows import PAD_S, Window
from voxrt.pipelines.options import SpeechOptions
from voxrt.pipelines.recognizer import Recognizer
from voxrt.pipelines.stream import FINAL_PAUSE_S, Stream
from voxrt.pipelines.utterance import Utterance
from voxrt.results import Update
from voxrt.timing import stage

PASS_EVERY_S = 0.19  # of new audio, at the least
FIRST_GUESS_S = 0.3  # of speech; on less, the model tends to invent a phrase
BREATH_S = 0.35  # a pause this long commits the likely words before it
LONGEST_S = 15.0  # the most audio that one pass reads


class RereadingStream(Stream):
    def __init__(
        self, recognizer: Recognizer, detector: VoiceDetector, rate: int, options: SpeechOptions
    ) -> None:
        front_end = recognizer.info.front_end
        super().__init__(rate, front_end.sample_rate)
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

    @property
    def language(self) -> str | None:
        return self._utterance.language

    @property
    def speaking(self) -> bool:
        return bool(self._held.frames.speech.any())

    def _hear(self, samples: Floats) -> list[Update]:
        with stage("mel"):
            log_mel = self._mel.push(samples)
        self._hold(self._detector.push(samples), log_mel)
        return self._close_utterances(last=False)

    def _end(self) -> list[Update]:
        self._hold(self._detector.finish(), self._mel.finish())
        return self._close_utterances(last=True)

    def _release(self) -> None:
        self._utterance.release()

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

    def _catch_up(self, *, guess: bool) -> list[Update]:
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

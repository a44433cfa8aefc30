"""The encoder-decoder speech pipeline: audio is cut into windows where the speaker pauses."""

from collections.abc import Iterator

from voxrt.arrays import Floats
from voxrt.audio.vad import VadGraph, VoiceDetector
from voxrt.audio.windows import Window, WindowCutter
from voxrt.pipelines.live import RereadingStream
from voxrt.pipelines.options import SpeechOptions
from voxrt.pipelines.recognizer import Recognizer
from voxrt.pipelines.recorded import RecordedTranscriber


class WindowedSpeech:
    def __init__(self, recognizer: Recognizer, vad: VadGraph) -> None:
        self.recognizer, self._vad = recognizer, vad
        self.languages = list(recognizer.ids.languages)
        self.sample_rate = recognizer.info.front_end.sample_rate

    def check(self, options: SpeechOptions) -> None:
        self.recognizer.check(options)

    def transcriber(self, samples: Iterator[Floats], options: SpeechOptions) -> RecordedTranscriber:
        return RecordedTranscriber(self.recognizer, self._windows(samples, options.vad), options)

    def stream(self, rate: int, options: SpeechOptions) -> RereadingStream:
        return RereadingStream(self.recognizer, self._detector(True), rate, options)

    def _windows(self, samples: Iterator[Floats], vad: bool) -> Iterator[Window]:
        detector = self._detector(vad)
        frame_s = self.recognizer.info.vad.frame_samples / self.sample_rate
        cutter = WindowCutter(Window(detector.no_frames(), 0.0, frame_s), self.recognizer.window_s)
        for block in samples:
            yield from cutter.push(detector.push(block))
        yield from cutter.push(detector.finish(), last=True)

    def _detector(self, enabled: bool) -> VoiceDetector:
        return VoiceDetector(self.recognizer.info.vad, self._vad if enabled else None)

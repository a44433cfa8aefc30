"""The speech model that `voxrt.load` returns."""

import os
from collections.abc import Sequence
from typing import Any, BinaryIO, TypeAlias, TypedDict, Unpack, cast

from numpy.typing import NDArray

from voxrt.audio import files
from voxrt.audio.files import AudioSource
from voxrt.audio.vad import VadGraph, VoiceDetector
from voxrt.backends import Backend, EngineOptions
from voxrt.bundle import Bundle
from voxrt.errors import AudioError, OptionError
from voxrt.pipelines.live import Stream
from voxrt.pipelines.options import SpeechOptions, Task
from voxrt.pipelines.recognizer import Recognizer
from voxrt.pipelines.transcription import Transcription, named
from voxrt.results import Transcript

Audio: TypeAlias = str | os.PathLike[str] | BinaryIO | NDArray[Any] | AudioSource


class StreamArguments(TypedDict, total=False):
    language: str | Sequence[str] | None
    task: Task
    prompt: str


class TranscribeArguments(StreamArguments, total=False):
    beam_size: int
    temperature: float
    seed: int
    word_times: bool
    timestamp_tokens: bool
    full_window: bool
    vad: bool


class SpeechModel:
    """Immutable: any number of threads and streams can share one."""

    def __init__(
        self, bundle: Bundle, backend: Backend, vad: VadGraph, engine: EngineOptions
    ) -> None:
        self.bundle = bundle
        self.backend = backend
        self.threads, self.provider = engine.threads, engine.provider
        manifest = bundle.manifest
        capacity = min(info.capacity for info in manifest.state.values() if info.kind == "cache")
        self._recognizer = Recognizer(manifest.pipeline, backend, capacity, bundle.path)
        self._vad = vad

    @property
    def languages(self) -> list[str]:
        return list(self._recognizer.ids.languages)

    @property
    def sample_rate(self) -> int:
        """The model's own rate. Audio at any other is resampled."""
        return self._recognizer.info.front_end.sample_rate

    def transcribe(
        self,
        audio: Audio,
        *,
        sample_rate: int | None = None,
        **options: Unpack[TranscribeArguments],
    ) -> Transcript:
        """Transcribe a path, an open binary file, or samples.

        audio: samples are [N] or [N, channels], float (-1..1) or integer PCM.
        sample_rate: of samples; 16000 if not given. A file states its own.
        language: a code or English name, or a list to choose from. Detected if not given.
        task: "translate" gives English text.
        prompt: text in the style wanted, or names and terms to spell right.
        beam_size: above 1, search that many alternatives.
        temperature, seed: above 0, sample tokens at random.
        word_times: give each segment its words, with times and confidences.
        timestamp_tokens: let the model mark the segments, in place of the word alignment.
        full_window: pad each window to the model's 30 s, as the reference does. Slower.
        vad: False sends all the audio to the model, which may then invent text for non-speech.
        """
        return self.segments(audio, sample_rate=sample_rate, **options).result()

    def segments(
        self,
        audio: Audio,
        *,
        sample_rate: int | None = None,
        **options: Unpack[TranscribeArguments],
    ) -> Transcription:
        """Like `transcribe`, but yields each segment when it is ready, and keeps none."""
        settings = SpeechOptions(**options)
        self._recognizer.check(settings)
        name = os.fspath(audio) if isinstance(audio, str | os.PathLike) else ""
        try:
            source = self._open(audio, sample_rate)
        except AudioError as error:
            raise named(error, name) from error.__cause__
        return Transcription(self._recognizer, self._detector(settings.vad), source, settings, name)

    def stream(
        self, *, sample_rate: int | None = None, **options: Unpack[StreamArguments]
    ) -> Stream:
        """Start a live stream, to `feed` with samples. Arguments are as for `transcribe`."""
        if extra := options.keys() - StreamArguments.__annotations__.keys():
            raise OptionError(f"a live stream does not take {', '.join(sorted(extra))}")
        rate = self.sample_rate if sample_rate is None else sample_rate
        return Stream(self._recognizer, self._detector(True), rate, SpeechOptions(**options))

    def _detector(self, enabled: bool) -> VoiceDetector:
        return VoiceDetector(self._recognizer.info.vad, self._vad if enabled else None)

    def _open(self, audio: Audio, sample_rate: int | None) -> AudioSource:
        if isinstance(audio, AudioSource):
            return audio
        if isinstance(audio, bytes | bytearray):
            raise AudioError(
                "bytes could be a file or raw samples; wrap them in io.BytesIO or np.frombuffer"
            )
        if not isinstance(audio, str | os.PathLike) and not hasattr(audio, "read"):
            rate = self.sample_rate if sample_rate is None else sample_rate
            return files.open_array(audio, rate)
        if sample_rate is not None:
            raise OptionError("sample_rate is for arrays; a file states its own")
        if isinstance(audio, str | os.PathLike):
            return files.open_path(audio)
        return files.open_stream(cast(BinaryIO, audio))

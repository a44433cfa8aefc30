"""The speech model that `voxrt.load` returns."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, Protocol, TypeAlias, TypedDict, Unpack, cast

from numpy.typing import NDArray

from voxrt.arrays import Floats
from voxrt.audio import files
from voxrt.audio.files import AudioSource
from voxrt.backends import Backend, EngineOptions
from voxrt.bundle import Bundle
from voxrt.errors import AudioError, OptionError
from voxrt.pipelines.options import SpeechOptions, Task
from voxrt.pipelines.stream import Stream
from voxrt.pipelines.transcription import Transcriber, Transcription, named
from voxrt.results import Transcript

Audio: TypeAlias = str | os.PathLike[str] | BinaryIO | NDArray[Any] | AudioSource


class StreamArguments(TypedDict, total=False):
    language: str | Sequence[str] | None
    task: Task
    prompt: str
    script: str | None
    delay_ms: int | None


class TranscribeArguments(StreamArguments, total=False):
    beam_size: int
    temperature: float
    seed: int
    word_times: bool
    timestamp_tokens: bool
    full_window: bool
    vad: bool


class SpeechPipeline(Protocol):
    languages: list[str]
    sample_rate: int

    def check(self, options: SpeechOptions) -> object:
        """Refuse options that the model cannot follow."""

    def transcriber(self, samples: Iterator[Floats], options: SpeechOptions) -> Transcriber: ...

    def stream(self, rate: int, options: SpeechOptions) -> Stream: ...


class SpeechModel:
    """Immutable: any number of threads and streams can share one."""

    def __init__(
        self, bundle: Bundle, backend: Backend, pipeline: SpeechPipeline, engine: EngineOptions
    ) -> None:
        self.bundle = bundle
        self.backend = backend
        self.threads, self.provider = engine.threads, engine.provider
        self._pipeline = pipeline

    @property
    def languages(self) -> list[str]:
        return list(self._pipeline.languages)

    @property
    def sample_rate(self) -> int:
        """The model's own rate. Audio at any other is resampled."""
        return self._pipeline.sample_rate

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
        script: for Indic Canary, "native", "mixed" or "romanised".
        delay_ms: for Voxtral, how far its text follows the audio. Longer is more accurate.
        beam_size: above 1, search that many alternatives.
        temperature, seed: above 0, sample tokens at random.
        word_times: give each segment its words, with times and confidences.
        timestamp_tokens: let the model mark the segments, in place of the word alignment.
        full_window: pad each window to the model's 30 s, as the reference does. Slower.
        vad: False sends all the audio to the model, which may then invent text for non-speech.

        An option that the model has no use for is an OptionError.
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
        self._pipeline.check(settings)
        name = os.fspath(audio) if isinstance(audio, str | os.PathLike) else ""
        try:
            source = self._open(audio, sample_rate)
        except AudioError as error:
            raise named(error, name) from error.__cause__
        return Transcription(
            source,
            self.sample_rate,
            lambda heard: self._pipeline.transcriber(heard, settings),
            name,
        )

    def stream(
        self, *, sample_rate: int | None = None, **options: Unpack[StreamArguments]
    ) -> Stream:
        """Start a live stream, to `feed` with samples. Arguments are as for `transcribe`."""
        if extra := options.keys() - StreamArguments.__annotations__.keys():
            raise OptionError(f"a live stream does not take {', '.join(sorted(extra))}")
        rate = self.sample_rate if sample_rate is None else sample_rate
        return self._pipeline.stream(rate, SpeechOptions(**options))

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

"""The model that `voxrt.load` returns. Each method hands its work to the bundle's pipeline."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import tee
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike

from voxrt.arrays import Floats, Tensors
from voxrt.audio.sources import Audio, Recording
from voxrt.backends import Backend, EngineOptions
from voxrt.bundle import Bundle
from voxrt.cancelling import Cancel
from voxrt.errors import OptionError
from voxrt.images import ImageSource
from voxrt.pipelines.embedding import DEFAULT_TEMPLATE, Embedder
from voxrt.pipelines.generation import GenerateArguments, Generation, Generator, Sampling
from voxrt.pipelines.identification import LanguageScorer, LanguageStream, identify
from voxrt.pipelines.options import SpeechOptions, StreamArguments, TranscribeArguments
from voxrt.pipelines.own_graph import OwnGraph
from voxrt.pipelines.stream import Stream
from voxrt.pipelines.transcription import Progress, SpeechPipeline, Transcription
from voxrt.results import Label, SpokenLanguage, Transcript
from voxrt.text.chat import Message

Pipeline = TypeVar("Pipeline")
_ABILITIES: dict[type, str] = {
    SpeechPipeline: "transcribe",
    LanguageScorer: "identify languages",
    Embedder: "embed and classify",
    Generator: "generate text",
    OwnGraph: "run on tensors",
}


class Model:
    """Immutable: any number of threads and streams can share one. A method that its bundle has
    nothing for raises OptionError."""

    def __init__(
        self, bundle: Bundle, backend: Backend, pipelines: Sequence[object], engine: EngineOptions
    ) -> None:
        self.bundle = bundle
        self.threads, self.provider = engine.threads, engine.provider
        self._held: tuple[Backend, Sequence[object]] | None = backend, pipelines

    @property
    def backend(self) -> Backend:
        return self._open()[0]

    @property
    def abilities(self) -> list[str]:
        held = self._open()[1]
        return [name for kind, name in _ABILITIES.items() if any(isinstance(p, kind) for p in held)]

    @property
    def languages(self) -> list[str]:
        return list(self._listener().languages)

    @property
    def sample_rate(self) -> int:
        """The model's own rate. Audio at any other is resampled."""
        return self._listener().sample_rate

    def transcribe(
        self,
        audio: Audio,
        *,
        sample_rate: int | None = None,
        progress: Progress | None = None,
        cancel: Cancel | None = None,
        **options: Unpack[TranscribeArguments],
    ) -> Transcript:
        """Transcribe a path, an open binary file, or samples.

        audio: samples are [N] or [N, channels], float (-1..1) or integer PCM.
        sample_rate: of samples; 16000 if not given. A file states its own.
        progress: called with the seconds done, and the whole length if it is known.
        cancel: once it is set, the text so far is returned, marked as `cancelled`.
        language: a code or English name, or a list to choose from. Detected if not given.
        language_model: another model to detect it with.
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
        job = self.segments(
            audio, sample_rate=sample_rate, progress=progress, cancel=cancel, **options
        )
        return job.result()

    def segments(
        self,
        audio: Audio,
        *,
        sample_rate: int | None = None,
        progress: Progress | None = None,
        cancel: Cancel | None = None,
        **options: Unpack[TranscribeArguments],
    ) -> Transcription:
        """Like `transcribe`, but yields each segment when it is ready, and keeps none."""
        speech, settings = self._speech(), _settings(options)
        speech.check(settings)
        recording = Recording(audio, sample_rate, speech.sample_rate).opened()
        (transcriber,) = speech.transcribers([recording], settings)
        return Transcription(recording, transcriber, progress, cancel)

    def transcribe_each(
        self,
        recordings: Iterable[Audio],
        *,
        sample_rate: int | None = None,
        cancel: Cancel | None = None,
        **options: Unpack[TranscribeArguments],
    ) -> Iterator[Transcription]:
        """What `segments` gives, for each recording in turn. They share the work, so it is faster.

        One that cannot be read raises when its own result is taken, and the others go on.
        """
        if isinstance(recordings, str | os.PathLike | np.ndarray) or hasattr(recordings, "read"):
            raise OptionError("this takes a list of recordings; use transcribe for one")
        speech, settings = self._speech(), _settings(options)
        speech.check(settings)
        given, read = tee(Recording(audio, sample_rate, speech.sample_rate) for audio in recordings)
        pairs = zip(given, speech.transcribers(read, settings), strict=True)
        return (Transcription(*pair, None, cancel) for pair in pairs)

    def stream(
        self, *, sample_rate: int | None = None, **options: Unpack[StreamArguments]
    ) -> Stream:
        """Start a live stream, to `feed` with samples. Arguments are as for `transcribe`."""
        if extra := options.keys() - StreamArguments.__annotations__.keys():
            raise OptionError(f"a live stream does not take {', '.join(sorted(extra))}")
        speech = self._speech()
        return speech.stream(
            speech.sample_rate if sample_rate is None else sample_rate, _settings(options)
        )

    def identify_language(
        self,
        audio: Audio,
        *,
        sample_rate: int | None = None,
        allowed: str | Sequence[str] | None = None,
        top: int = 5,
        timeline: bool = False,
        progress: Progress | None = None,
        cancel: Cancel | None = None,
    ) -> SpokenLanguage:
        """Which language is spoken, judged on speech alone. See `transcribe` for the audio.

        allowed: the codes or English names to choose from.
        top: how many candidates to give.
        timeline: judge all of the speech, a few seconds at a time, and say where each language is.
        """
        stream = LanguageStream(self._scorer(), allowed, top, timeline=timeline)
        recording = Recording(audio, sample_rate, self.sample_rate).opened()
        return identify(stream, recording, progress, cancel)

    def embed_image(self, images: ImageSource | Iterable[ImageSource]) -> Floats:
        """A unit vector [E] for a path, an open file or a Pillow image, or [N, E] for several."""
        return self._pipeline(Embedder).embed_image(images)

    def embed_text(self, texts: str | Iterable[str]) -> Floats:
        """A unit vector [E] for a text, or [N, E] for several. Only its first 75 tokens count."""
        return self._pipeline(Embedder).embed_text(texts)

    def classifier(
        self, labels: Sequence[str], *, template: str = DEFAULT_TEMPLATE
    ) -> Callable[[ImageSource], list[Label]]:
        """A function that gives an image's labels, the likeliest first.

        template: the caption that each label is put into, at the {}.
        """
        return self._pipeline(Embedder).classifier(labels, template)

    def generate(
        self,
        prompt: str | Sequence[Message],
        *,
        chat: bool = False,
        cancel: Cancel | None = None,
        **options: Unpack[GenerateArguments],
    ) -> Generation:
        """Iterate over the result for the text as it comes, or take its `text`.

        prompt: text to continue, or a list of {"role": ..., "content": ...} to answer.
        chat: answer the text as a user's message.
        max_tokens: 256 if not given.
        temperature: 0, the default, takes the likeliest token each time.
        top_k, top_p, seed: for sampling. The same seed gives the same text.
        stop: strings that end the text, and are left out of it.
        """
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        return self._pipeline(Generator).generate(prompt, Sampling(**options), cancel)

    def run(self, *inputs: ArrayLike, **named: ArrayLike) -> Tensors:
        """Run a module of your own, on its inputs in order or by name."""
        return self._pipeline(OwnGraph).run(inputs, named)

    def close(self) -> None:
        """Free the model's memory and threads, once any calls and streams have ended."""
        self._held = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """As the path of its bundle, which another process then loads."""
        from voxrt.loading import load

        return partial(load, threads=self.threads, provider=self.provider), (self.bundle.folder,)

    def _open(self) -> tuple[Backend, Sequence[object]]:
        if (held := self._held) is None:
            raise OptionError("this model is closed; load it again")
        return held

    def _pipeline(self, kind: type[Pipeline]) -> Pipeline:
        for pipeline in self._open()[1]:
            if isinstance(pipeline, kind):
                return pipeline
        raise OptionError(
            f"{self.bundle.manifest.source.name} cannot {_ABILITIES[kind]}; "
            f"it can {' and '.join(self.abilities)}"
        )

    def _speech(self) -> SpeechPipeline:
        return self._pipeline(SpeechPipeline)  # type: ignore[type-abstract]

    def _scorer(self) -> LanguageScorer:
        return self._pipeline(LanguageScorer)  # type: ignore[type-abstract]

    def _listener(self) -> SpeechPipeline | LanguageScorer:
        return self._scorer() if self.abilities == [_ABILITIES[LanguageScorer]] else self._speech()


def _settings(options: Mapping[str, Any]) -> SpeechOptions:
    judge = options.get("language_model")
    if judge is not None and not isinstance(judge, Model):
        raise OptionError("language_model takes a loaded model; call voxrt.load on it first")
    return SpeechOptions(**{**options, "language_model": judge and judge._scorer()})

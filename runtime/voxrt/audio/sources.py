"""Whatever a caller gives as a recording, as blocks of mono samples at a model's rate."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO, Self, TypeAlias, cast

from numpy.typing import NDArray

import voxrt.cancelling as cancelling
from voxrt.arrays import Floats
from voxrt.audio import files
from voxrt.audio.files import AudioSource
from voxrt.audio.samples import Converter
from voxrt.errors import AudioError, OptionError
from voxrt.timing import stage

_Unopened: TypeAlias = str | os.PathLike[str] | BinaryIO | NDArray[Any]
Audio: TypeAlias = _Unopened | AudioSource


class Recording:
    """Iterate once. It opens when first used. Damage, or a failure to open, ends the blocks, and is
    kept for when they have been used."""

    def __init__(self, audio: Audio, given_rate: int | None, rate: int) -> None:
        self._audio, self._given_rate, self._rate = audio, given_rate, rate
        self._name = os.fspath(audio) if isinstance(audio, str | os.PathLike) else ""
        self.read_s = 0.0
        self.damage: AudioError | None = None

    @property
    def _source(self) -> AudioSource:
        if not isinstance(self._audio, AudioSource):
            try:
                self._audio = _open(self._audio, self._given_rate, self._rate)
            except AudioError as error:
                self._audio, self.damage = (
                    files.open_array([], self._rate),
                    named(error, self._name),
                )
        return self._audio

    @property
    def expected_s(self) -> float | None:
        return self._source.duration_s

    def opened(self) -> Self:
        """Raises now, if it cannot be opened."""
        if self._source and self.damage:
            raise self.damage
        return self

    def __iter__(self) -> Iterator[Floats]:
        converter, current_rate = Converter(self._rate, self._rate), self._rate
        try:
            while True:
                cancelling.check()
                with stage("read"):
                    if (item := next(self._source.blocks, None)) is None:
                        break
                block, rate = item
                if rate != current_rate:  # joined files can change rate midway
                    yield converter.finish()
                    converter, current_rate = Converter(rate, self._rate), rate
                samples = converter.push(block)
                self.read_s += len(block) / rate
                yield samples
        except AudioError as error:
            self.damage = named(error, self._name or self._source.name)
        yield converter.finish()

    def closing(self) -> closing[Any]:
        return closing(self._source.blocks)


def _open(audio: _Unopened, given_rate: int | None, model_rate: int) -> AudioSource:
    if isinstance(audio, bytes | bytearray):
        raise AudioError(
            "bytes could be a file or raw samples; wrap them in io.BytesIO or np.frombuffer"
        )
    if not isinstance(audio, str | os.PathLike) and not hasattr(audio, "read"):
        return files.open_array(audio, model_rate if given_rate is None else given_rate)
    if given_rate is not None:
        raise OptionError("sample_rate is for arrays; a file states its own")
    if isinstance(audio, str | os.PathLike):
        return files.open_path(audio)
    return files.open_stream(cast(BinaryIO, audio))


def named(error: AudioError, name: str) -> AudioError:
    """The same error, starting with the name of the file."""
    if name:
        error.args = (f"{name}: {error}",)
    return error

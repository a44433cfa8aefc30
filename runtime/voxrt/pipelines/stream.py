"""A live stream, as its caller sees it. Each pipeline has its own way to fill it."""

from abc import ABC, abstractmethod
from types import TracebackType
from typing import Self

from numpy.typing import ArrayLike

from voxrt.arrays import Floats
from voxrt.audio.files import open_array
from voxrt.audio.samples import Converter
from voxrt.errors import OptionError
from voxrt.results import Update

FINAL_PAUSE_S = 1.0  # a pause this long commits all the words before it, and their punctuation


class Stream(ABC):
    """One live stream. Feed it from one thread at a time.

    A call to `feed` makes at most one guess, however long its chunk. So a caller that falls
    behind and feeds all that is waiting catches up by skipping guesses, and loses no audio.
    """

    def __init__(self, rate: int, model_rate: int) -> None:
        self._rate = rate
        self._converter = Converter(rate, model_rate)
        self._tentative = ""
        self._finished = False

    @property
    @abstractmethod
    def language(self) -> str | None:
        """The language given, or the one heard most recently."""

    @property
    @abstractmethod
    def speaking(self) -> bool:
        """Whether speech has begun that no pause has ended yet."""

    def feed(self, chunk: ArrayLike, *, guess: bool = True) -> list[Update]:
        """Add audio, and return what that changed.

        chunk: any number of samples, [N] or [N, channels], float (-1..1) or integer PCM.
        guess: False saves time by reading only where the speaker pauses.
        """
        if self._finished:
            raise OptionError("this stream has finished; start another with model.stream()")
        updates = []
        for block, _ in open_array(chunk, self._rate).blocks:
            updates += self._hear(self._converter.push(block))
        return self._changes(updates + self._catch_up(guess=guess))

    def finish(self) -> list[Update]:
        """End the audio, and commit the last words."""
        if self._finished:
            return []
        self._finished = True
        return self._changes(self._hear(self._converter.finish()) + self._end())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._release()

    @abstractmethod
    def _hear(self, samples: Floats) -> list[Update]:
        """Take mono samples at the model's rate."""

    def _catch_up(self, *, guess: bool) -> list[Update]:
        """Called once all of a chunk has been heard."""
        return []

    @abstractmethod
    def _end(self) -> list[Update]: ...

    def _release(self) -> None:  # noqa: B027 (optional)
        """Free whatever memory the stream can do without."""

    def _changes(self, updates: list[Update]) -> list[Update]:
        changes = []
        for update in updates:
            if update.committed or update.words or update.tentative != self._tentative:
                changes.append(update)
            self._tentative = update.tentative
        return changes

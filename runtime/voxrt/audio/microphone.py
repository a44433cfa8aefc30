"""Microphones, through miniaudio."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from voxrt.arrays import Floats
from voxrt.errors import MicrophoneError
from voxrt.muting import muted

_BLOCK_MS = 20
_NONE_FOUND = "no microphone was found; plug one in, and check that this program may use it"


class Capture(Protocol):
    """Audio that arrives at its own pace."""

    name: str
    sample_rate: int
    channels: int

    def start(self, deliver: Callable[[Floats], None]) -> None:
        """Call `deliver`, from any thread, with each block of interleaved samples."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Device:
    index: int
    name: str


def devices() -> list[Device]:
    """The microphones and other inputs. Empty if there is no sound system."""
    return [Device(index, found["name"]) for index, found in enumerate(_inputs())]


class Microphone:
    # What most hardware has, so that little is converted before our own resampler. Two channels,
    # since a plain mix down would cancel a pair that is wired in opposite phase.
    sample_rate = 48_000
    channels = 2

    def __init__(self, device: int | str | None = None) -> None:
        """device: an index from `devices()`, or part of a name. None is the system's default."""
        inputs = _inputs()
        if not inputs:
            raise MicrophoneError(_NONE_FOUND)
        chosen = {"name": "the default microphone", "id": None}
        if device is not None:
            chosen = _choose(inputs, device)
        self.name, self._id = str(chosen["name"]), chosen["id"]
        self._device: Any = None

    def start(self, deliver: Callable[[Floats], None]) -> None:
        import miniaudio

        def receive() -> Generator[None, Any, None]:
            while True:
                deliver(np.frombuffer((yield), np.float32))

        receiver = receive()
        next(receiver)
        try:
            self._device = miniaudio.CaptureDevice(
                miniaudio.SampleFormat.FLOAT32,
                self.channels,
                self.sample_rate,
                _BLOCK_MS,
                self._id,
                backends=_real_backends(),
                app_name="voxrt",
            )
            self._device.start(receiver)
        except miniaudio.MiniaudioError as error:
            self.close()
            raise MicrophoneError(
                f"cannot open {self.name} ({error.args[0]}); check that it is plugged in, "
                "not in use, and that this program may use it"
            ) from error

    def close(self) -> None:
        device, self._device = self._device, None
        if device is not None:
            device.close()


def _real_backends() -> list[Any]:
    """Left to choose, miniaudio falls back on a null device that records silence."""
    import miniaudio

    return [b for b in miniaudio.Backend if b.name not in ("NULL", "CUSTOM")]


def _inputs() -> list[dict[str, Any]]:
    import miniaudio

    try:
        with muted():  # ALSA writes of every device that it tries and does not find
            return list(miniaudio.Devices(_real_backends()).get_captures())
    except miniaudio.MiniaudioError:
        return []


def _choose(inputs: list[dict[str, Any]], device: int | str) -> dict[str, Any]:
    if isinstance(device, int) or device.isdecimal():
        matches = [found for index, found in enumerate(inputs) if index == int(device)]
    else:
        matches = [found for found in inputs if device == found["name"]] or [
            found for found in inputs if device.casefold() in found["name"].casefold()
        ]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(f"{index} ({found['name']})" for index, found in enumerate(inputs))
    problem = "more than one microphone matches" if matches else "no microphone matches"
    raise MicrophoneError(f"{problem} {device!r}; choose from {listed}")

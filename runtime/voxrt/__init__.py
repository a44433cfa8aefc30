"""voxrt: fast on-device speech recognition. Start with `voxrt.load`."""

from voxrt.audio.microphone import Device, devices
from voxrt.catalog import SAMPLE
from voxrt.errors import (
    AudioError,
    BackendError,
    BundleError,
    ContextFullError,
    ExportError,
    MicrophoneError,
    OptionError,
    VoxrtError,
)
from voxrt.listener import DeviceLost, Event, Level, Listener, Overload, Ready
from voxrt.loading import load
from voxrt.pipelines.speech import SpeechModel
from voxrt.pipelines.stream import Stream
from voxrt.pipelines.transcription import Transcription
from voxrt.results import Segment, Transcript, Update, Word
from voxrt.text.formats import format_transcript

__all__ = [
    "SAMPLE",
    "AudioError",
    "BackendError",
    "BundleError",
    "ContextFullError",
    "Device",
    "DeviceLost",
    "Event",
    "ExportError",
    "Level",
    "Listener",
    "MicrophoneError",
    "OptionError",
    "Overload",
    "Ready",
    "Segment",
    "SpeechModel",
    "Stream",
    "Transcript",
    "Transcription",
    "Update",
    "VoxrtError",
    "Word",
    "devices",
    "format_transcript",
    "load",
]

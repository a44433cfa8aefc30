"""voxrt: fast on-device speech recognition, and more. Start with `voxrt.load`."""

from voxrt.audio.microphone import Device, devices
from voxrt.cancelling import Cancel
from voxrt.catalog import SAMPLE
from voxrt.errors import (
    AudioError,
    BackendError,
    BundleError,
    ContextFullError,
    ExportError,
    ImageError,
    MicrophoneError,
    OptionError,
    VoxrtError,
)
from voxrt.events import (
    DeviceBack,
    DeviceLost,
    Event,
    Level,
    Overload,
    Ready,
    SpeechEnd,
    SpeechStart,
)
from voxrt.listener import Listener
from voxrt.loading import load
from voxrt.model import Model
from voxrt.pipelines.generation import Generation
from voxrt.pipelines.stream import Stream
from voxrt.pipelines.transcription import Transcription
from voxrt.results import (
    Label,
    LanguageGuess,
    LanguageSpan,
    Segment,
    SpokenLanguage,
    Transcript,
    Update,
    Word,
)
from voxrt.text.formats import format_transcript

__all__ = [
    "SAMPLE",
    "AudioError",
    "BackendError",
    "BundleError",
    "Cancel",
    "ContextFullError",
    "Device",
    "DeviceBack",
    "DeviceLost",
    "Event",
    "ExportError",
    "Generation",
    "ImageError",
    "Label",
    "LanguageGuess",
    "LanguageSpan",
    "Level",
    "Listener",
    "MicrophoneError",
    "Model",
    "OptionError",
    "Overload",
    "Ready",
    "Segment",
    "SpeechEnd",
    "SpeechStart",
    "SpokenLanguage",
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

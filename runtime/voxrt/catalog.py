"""What voxrt knows by name: models, the cache folder of their bundles, and a sample."""

import contextlib
import os
from pathlib import Path

import platformdirs

from voxrt.bundle import Bundle
from voxrt.errors import BundleError
from voxrt.manifest import MANIFEST_FILE, EncoderDecoderSpeech, FrameSynchronousSpeech

DEFAULT_MODEL = "whisper-base"

SAMPLE = Path(__file__).parent / "data" / "sample.flac"
"""Five seconds of English in a text-to-speech voice."""

CHECKPOINTS = {
    f"whisper-{size}": f"openai/whisper-{size}"
    for size in (
        *("tiny", "tiny.en", "base", "base.en", "small", "small.en", "medium", "medium.en"),
        *("large-v2", "large-v3", "large-v3-turbo"),
    )
} | {
    "canary-1b-v2": "nvidia/canary-1b-v2",
    "indic-transcribe-flex": "bodhan-ai/indic-transcribe-flex",
    "indic-transcribe-core": "bodhan-ai/indic-transcribe-core",
    "voxtral-mini-realtime": "mistralai/Voxtral-Mini-4B-Realtime-2602",
    "voxlingua107": "speechbrain/lang-id-voxlingua107-ecapa",
    "clip-vit-l-14": "apple/DFN2B-CLIP-ViT-L-14",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
"""Each name's checkpoint on the Hugging Face Hub."""


def cache_folder() -> Path:
    return Path(os.environ.get("VOXRT_CACHE") or platformdirs.user_cache_path("voxrt", False))


def short_name(model: str) -> str:
    """`whisper-base` for `openai/whisper-base`. Other names stay as they are."""
    return next((name for name, source in CHECKPOINTS.items() if source == model), model)


def cached_bundles() -> dict[str, Path]:
    return {
        path.parent.name: path.parent
        for path in sorted(cache_folder().glob(f"[!.]*/{MANIFEST_FILE}"))
    }


def speech_bundles() -> list[str]:
    """The names in the cache that can transcribe."""
    names = []
    for name, folder in cached_bundles().items():
        with contextlib.suppress(BundleError):
            pipeline = Bundle.open(folder).manifest.pipeline
            names += [name] * isinstance(pipeline, EncoderDecoderSpeech | FrameSynchronousSpeech)
    return names


def find_bundle(model: str | os.PathLike[str]) -> Path | None:
    """The folder for a path or a cached name, or None for a known name not yet exported."""
    path = Path(model).expanduser()
    if (path / MANIFEST_FILE).is_file():
        return path
    if isinstance(model, str):
        name = short_name(model)
        if cached := cached_bundles().get(name):
            return cached
        if name in CHECKPOINTS:
            return None
    if path.exists():
        return path
    raise BundleError(
        f"unknown model {os.fspath(model)!r}: give a bundle folder made by `voxrt export`, "
        f"or one of {', '.join({**CHECKPOINTS, **cached_bundles()})}"
    )


def locate_bundle(model: str | os.PathLike[str]) -> Path:
    """Like `find_bundle`, but the bundle must exist."""
    if folder := find_bundle(model):
        return folder
    raise BundleError(f"{model} is not in the cache yet; run `voxrt export {model}` once")

"""What a profile runs, for each kind of model."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

import voxrt
from voxrt.manifest import Embedding, OwnModule, TextGeneration
from voxrt.pipelines.options import SpeechOptions, TranscribeArguments

Given = str | os.PathLike[str] | NDArray[Any] | None
PROMPT, NEW_TOKENS = "Here is a short story about a lighthouse keeper and his daughter. Once", 64
CAPTION = "a photo of a cat."


@dataclass(frozen=True)
class Workload:
    name: str
    call: Callable[[voxrt.Model], object]


def workload(
    model: voxrt.Model,
    given: Given = None,
    sample_rate: int | None = None,
    **options: Unpack[TranscribeArguments],
) -> Workload:
    """given: audio, an image, a prompt or an .npz of inputs, or None for the usual one."""
    is_path = isinstance(given, str | os.PathLike)
    name = Path(str(given)).name.encode(errors="replace").decode() if is_path else "samples"
    audio = voxrt.SAMPLE if given is None else given
    audio_name = voxrt.SAMPLE.name if given is None else name
    if "transcribe" in model.abilities:
        return Workload(
            audio_name, lambda m: m.transcribe(audio, sample_rate=sample_rate, **options)
        )
    settings: dict[str, Any] = dict(options)
    SpeechOptions(**settings).refuse_all_but(())
    match info := model.bundle.manifest.pipeline:
        case TextGeneration():
            prompt = PROMPT if given is None else str(given)
            return Workload(prompt[:40], lambda m: m.generate(prompt, max_tokens=NEW_TOKENS).text)
        case OwnModule():
            inputs = _read_inputs(str(given) if is_path else model.bundle.path(info.example_file))
            return Workload(name if is_path else "its example", lambda m: m.run(**inputs))
        case Embedding():
            from PIL import Image

            image = str(given) if is_path else Image.effect_noise((640, 480), 60)
            towers = info.image, info.text
            return Workload(
                name if is_path else "an image and a caption",
                lambda m: (towers[0] and m.embed_image(image), towers[1] and m.embed_text(CAPTION)),
            )
    return Workload(audio_name, lambda m: m.identify_language(audio, sample_rate=sample_rate))


def _read_inputs(path: str | Path) -> dict[str, NDArray[Any]]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (ValueError, TypeError, EOFError) as error:
        raise voxrt.OptionError(
            f"{path} is not an .npz of named inputs; save one with numpy.savez"
        ) from error

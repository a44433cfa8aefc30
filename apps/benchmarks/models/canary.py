"""Canary beside transformers on English clips."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import voxrt
from benchmarks.models.jobs import THREADS, apart, elapsed_ms, use_torch
from benchmarks.speech import Recording, error_rate, recordings
from voxrt.bundle import Bundle

HEADER = ["engine", "ms a clip", "transformers / this", "WER %"]


def _timed(transcribe: Any, spoken: list[Recording]) -> tuple[float, float]:
    clips = [recording.samples() for recording in spoken]
    texts: list[str] = []
    transcribe(clips[0])
    total_ms = elapsed_ms(lambda: texts.extend(map(transcribe, clips)))
    return total_ms / len(clips), error_rate(spoken, texts)


def _own(bundle: Path, spoken: list[Recording]) -> tuple[float, float]:
    model = voxrt.load(bundle, threads=THREADS)
    return _timed(lambda samples: model.transcribe(samples, language="en").text, spoken)


def _transformers(checkpoint: Path, dtype: str, spoken: list[Recording]) -> tuple[float, float]:
    import transformers

    library: Any = transformers
    torch = use_torch()
    model = library.CanaryForConditionalGeneration.from_pretrained(checkpoint, dtype=dtype)
    extractor = library.ParakeetFeatureExtractor.from_pretrained(checkpoint)
    tokenizer = library.AutoTokenizer.from_pretrained(checkpoint)
    controls = (
        "startofcontext startoftranscript emo:undefined en en pnc noitn notimestamp nodiarize"
    )
    prompt = torch.tensor([tokenizer.convert_tokens_to_ids([f"<|{x}|>" for x in controls.split()])])

    def transcribe(samples: Any) -> Any:
        batch = extractor(samples, sampling_rate=16000, return_tensors="pt").to(model.dtype)
        found = model.generate(**batch, decoder_input_ids=prompt, max_new_tokens=200)
        return tokenizer.decode(found[0], skip_special_tokens=True)

    return _timed(transcribe, spoken)


def run(checkpoint: Path, bundles: Sequence[Path], speech: Path) -> Iterator[list[str]]:
    spoken = recordings(speech, "en")[::5]
    rows = {
        f"transformers {x}": apart(_transformers, checkpoint, x, spoken)
        for x in ("float32", "bfloat16")
    }
    best_ms = min(ms for ms, _ in rows.values())
    for bundle in bundles:
        manifest = Bundle.open(bundle).manifest
        rows[f"{manifest.target} {manifest.precision}"] = apart(_own, bundle, spoken)
    for name, (ms, errors) in rows.items():
        yield [name, f"{ms:.0f}", f"{best_ms / ms:.1f}", f"{errors:.1f}"]

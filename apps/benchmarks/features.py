"""Times each feature of some bundles through the command and through Python, on a usual input
and on ten times as much, to show what starting costs and whether anything grows too fast.

python -m benchmarks.features BUNDLE... --data FOLDER
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

import voxrt
from benchmarks.models.jobs import THREADS, apart, elapsed_ms
from benchmarks.speech import SAMPLE_RATE, recordings
from benchmarks.tables import print_table

HEADER = ["feature", "command s", "10x", "Python s", "10x", "peak MB", "10x"]
LANGUAGE = "es"
_COMMAND = (
    "import sys; from voxrt_apps.cli import main; status = main();"
    "from voxrt_apps.profiler.machine import peak_memory_mb;"
    "print(peak_memory_mb(), file=sys.stderr); sys.exit(status)"
)


@dataclass(frozen=True)
class Inputs:
    recording: Path
    """Half a minute, or five."""
    clips: list[Path]
    images: list[Path]
    texts: list[str]
    tokens: int

    @classmethod
    def make(cls, data: Path, work: Path, scale: int) -> "Inputs":
        spoken = recordings(data / "speech", "multi")
        speech = np.concatenate([r.samples() for r in spoken if r.language == LANGUAGE])
        recording = work / f"{scale}.wav"
        soundfile.write(recording, np.resize(speech, scale * 30 * SAMPLE_RATE), SAMPLE_RATE)
        photographs = itertools.cycle(sorted((data / "images").glob("*.jpg")))
        return cls(
            recording,
            [r.path for r in spoken[:: 10 // scale][: 10 * scale]],
            list(itertools.islice(photographs, 3 * scale)),
            [r.text[:40] for r in recordings(data / "speech", "en")[: 10 * scale]],
            100 * scale,
        )


def _stream(model: voxrt.Model, given: Inputs) -> None:
    with model.stream(language=LANGUAGE) as stream:
        for block in soundfile.blocks(given.recording, SAMPLE_RATE // 2):
            stream.feed(block)
        stream.finish()


Feature = tuple[list[object], Callable[[voxrt.Model], object]]


def _features(x: Inputs) -> dict[str, dict[str, Feature]]:
    """By ability. The recording is also on the command's standard input."""
    file, known, labels = x.recording, ["transcribe", "-l", LANGUAGE], ["cat", "rocket", "cup"]
    story = "Once upon a time"
    return {
        "transcribe": {
            "file": ([*known, file], lambda m: m.transcribe(file, language=LANGUAGE)),
            "any language": (["transcribe", file], lambda m: m.transcribe(file)),
            "five beams": (
                [*known, file, "--beam-size", 5],
                lambda m: m.transcribe(file, language=LANGUAGE, beam_size=5),
            ),
            "word times": (
                [*known, file, "--word-times"],
                lambda m: m.transcribe(file, language=LANGUAGE, word_times=True),
            ),
            "standard input": (
                [*known, "-"],
                lambda m: m.transcribe(file.open("rb"), language=LANGUAGE),
            ),
            "live, unpaced": ([*known, "-", "--live"], lambda m: _stream(m, x)),
            "many clips": (
                ["transcribe", *x.clips],
                lambda m: [job.result() for job in m.transcribe_each(x.clips)],
            ),
        },
        "identify languages": {
            "langid": (["langid", file], lambda m: m.identify_language(file)),
            "langid timeline": (
                ["langid", file, "--timeline"],
                lambda m: m.identify_language(file, timeline=True),
            ),
        },
        "embed and classify": {
            "embed images": (["embed", *x.images], lambda m: m.embed_image(x.images)),
            "embed texts": (
                ["embed", *(f"--text={text}" for text in x.texts)],
                lambda m: m.embed_text(x.texts),
            ),
            "classify": (
                ["classify", *x.images, "--labels", *labels],
                lambda m: list(map(m.classifier(labels), x.images)),
            ),
        },
        "generate text": {
            "generate": (
                ["generate", story, "--max-tokens", x.tokens],
                lambda m: m.generate(story, max_tokens=x.tokens).text,
            ),
        },
    }


def _by_command(arguments: list[object], bundle: Path, given: Inputs) -> tuple[float, float]:
    command = [sys.executable, "-c", _COMMAND, *arguments, "-m", bundle, "--threads", THREADS]
    audio, started = given.recording.read_bytes(), time.perf_counter()
    done = subprocess.run(list(map(str, command)), input=audio, capture_output=True, check=True)
    return time.perf_counter() - started, float(done.stderr.split()[-1])


def _by_python(bundle: Path, ability: str, name: str, sizes: list[Inputs]) -> list[float]:
    """With the model loaded and warm."""
    model = voxrt.load(bundle, threads=THREADS)
    calls = [_features(given)[ability][name][1] for given in sizes]
    calls[0](model)
    return [elapsed_ms(lambda call=call: call(model)) / 1e3 for call in calls]  # type: ignore[misc]


def _rows(bundle: Path, sizes: list[Inputs], only: list[str] | None) -> Iterator[list[str]]:
    with voxrt.load(bundle) as model:
        abilities = model.abilities
    for ability in abilities:
        for name in _features(sizes[0]).get(ability, ()):
            if only is None or name in only:
                runs = [_by_command(_features(x)[ability][name][0], bundle, x) for x in sizes]
                seconds = [*(s for s, _ in runs), *apart(_by_python, bundle, ability, name, sizes)]
                yield [name, *(f"{s:.2f}" for s in seconds), *(f"{mb:.0f}" for _, mb in runs)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--data", type=Path, required=True, help="with speech/ and images/")
    parser.add_argument("--only", nargs="+", metavar="FEATURE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        sizes = [Inputs.make(arguments.data, Path(work), scale) for scale in (1, 10)]
        for bundle in arguments.bundles:
            print_table(bundle.name, HEADER, _rows(bundle, sizes, arguments.only))


if __name__ == "__main__":
    main()

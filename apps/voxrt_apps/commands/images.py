"""voxrt embed and voxrt classify"""

import argparse
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from voxrt import ImageError, Label, OptionError
from voxrt.arrays import Floats
from voxrt.images import SUFFIXES
from voxrt.pipelines.embedding import DEFAULT_TEMPLATE
from voxrt.text.formats import printable, to_json
from voxrt_apps.commands import AddCommand
from voxrt_apps.commands.model_options import add_engine_options, load_model
from voxrt_apps.output import Output
from voxrt_apps.terminal import DONE, FAILED, describe, progress_bar, report

DEFAULT_MODEL = "clip-vit-l-14"
Result = TypeVar("Result")


def register(add_command: AddCommand) -> None:
    summary = "turn images and text into vectors"
    parser = add_command("embed", help=summary, description=summary)
    add = parser.add_argument
    add("inputs", nargs="*", metavar="IMAGE", help="files, or folders of them")
    add("-t", "--text", action="append", default=[], help="a text; give it once for each")
    add("-o", "--output", type=Path, metavar="FILE", help=".npy or .jsonl (jsonl, printed)")
    add_engine_options(parser, DEFAULT_MODEL)
    parser.set_defaults(run=embed)

    summary = "label images, or rank them against a phrase"
    parser = add_command("classify", help=summary, description=summary)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="IMAGE", help="files, or folders of them")
    choice = parser.add_mutually_exclusive_group(required=True).add_argument
    choice("--labels", nargs="+", metavar="LABEL", help="as separate words, or as cat,dog")
    choice("--query", metavar="PHRASE", help="list the images, the best match first")
    add("--template", default=DEFAULT_TEMPLATE, help="the caption for a label (%(default)s)")
    add("--top", type=int, metavar="N", help="how many labels (3), or images (all), to give")
    add("-f", "--format", choices=["text", "jsonl"], default="text", help="(%(default)s)")
    add_engine_options(parser, DEFAULT_MODEL)
    parser.set_defaults(run=classify)


class _EachImage(Generic[Result]):
    """A bad file is reported, and the others go on."""

    def __init__(self, inputs: Sequence[str]) -> None:
        self.status = DONE
        self.files = [file for name in inputs for file in _files(name, self._fail)]
        warnings.filterwarnings("ignore", module="PIL")  # of large images, and of odd metadata

    def map(self, job: Callable[[str], Result]) -> Iterator[tuple[str, Result]]:
        with progress_bar("Images", len(self.files), wanted=len(self.files) > 5) as show:
            for done, file in enumerate(self.files):
                show(done)
                try:
                    yield file, job(file)
                except ImageError as error:
                    self._fail(error)

    def _fail(self, error: ImageError | OSError) -> None:
        report(describe(error) if isinstance(error, OSError) else str(error))
        self.status = FAILED


def _files(name: str, fail: Callable[[OSError], None]) -> list[str]:
    """In a folder and those inside it: whatever is named as an image, and is not hidden."""
    if not Path(name).is_dir():
        return [name]
    found = []
    for folder, inner, files in os.walk(name, onerror=fail):
        inner[:] = sorted(x for x in inner if not x.startswith("."))
        paths = (Path(folder, file) for file in sorted(files) if not file.startswith("."))
        found += [str(path) for path in paths if path.suffix.lower() in SUFFIXES]
    if not found:
        raise ImageError(f"{name} holds no images; give a folder that does")
    return found


def embed(arguments: argparse.Namespace) -> int:
    path = arguments.output
    if not (arguments.inputs or arguments.text):
        raise OptionError("name images or folders, or give --text")
    if path and path.suffix.lower() not in (".npy", ".jsonl"):
        raise OptionError(f"cannot tell what to write to {path}; end its name in .npy or .jsonl")
    images: _EachImage[Floats] = _EachImage(arguments.inputs)
    model = load_model(arguments)

    texts = zip(
        arguments.text, model.embed_text(arguments.text) if arguments.text else (), strict=True
    )
    results = itertools.chain(
        (("file", *pair) for pair in images.map(model.embed_image)),
        (("text", *pair) for pair in texts),
    )
    with Output(path) as output:
        rows = []
        try:
            for kind, name, vector in results:
                output.has_results = True
                if path and path.suffix.lower() == ".npy":
                    rows.append(vector)
                    print(printable(name), flush=True)  # which says what each row is
                else:
                    numbers = [float(f"{x:.7g}") for x in vector]
                    output.write(to_json({kind: name, "embedding": numbers}) + "\n")
        finally:  # so that an interrupt leaves the rows so far in a partial file
            if rows:
                np.save(output.binary, np.stack(rows))
        output.complete = output.has_results
    return images.status


def classify(arguments: argparse.Namespace) -> int:
    if arguments.top is not None and arguments.top < 1:
        raise OptionError(f"--top must be at least 1, not {arguments.top}")
    return _label(arguments) if arguments.query is None else _rank(arguments)


def _label(arguments: argparse.Namespace) -> int:
    given = arguments.labels
    names = [name.strip(" ,") for name in (given[0].split(",") if len(given) == 1 else given)]
    images: _EachImage[list[Label]] = _EachImage(arguments.inputs)
    for file, found in images.map(
        load_model(arguments).classifier(names, template=arguments.template)
    ):
        best = found[: arguments.top or 3]
        if arguments.format == "jsonl":
            line = to_json(
                {"file": file, "label": best[0].label, "labels": list(map(asdict, best))}
            )
        else:
            line = printable(
                f"{file}: " + ", ".join(f"{x.label} {x.probability:.1%}" for x in best)
            )
        print(line, flush=True)
    return images.status


def _rank(arguments: argparse.Namespace) -> int:
    images: _EachImage[float] = _EachImage(arguments.inputs)
    model = load_model(arguments)
    phrase = model.embed_text(arguments.query)
    scored = images.map(lambda file: round(float(model.embed_image(file) @ phrase), 4))
    for file, similarity in sorted(scored, key=lambda pair: -pair[1])[: arguments.top]:
        if arguments.format == "jsonl":
            print(to_json({"file": file, "similarity": similarity}))
        else:
            print(f"{similarity:.4f}\t{printable(file)}")
    return images.status

"""matrix.py: prints the family-by-target table of docs/exporting.md, by exporting a small seeded
model of each family to each target at its default precision."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import seeded
import seeded_speech
import seeded_text
import voxrt_exporters
from benchmarks.tables import print_table
from references import run_reference
from voxrt import ExportError
from voxrt.backends.engines import ENGINES
from voxrt.bundle import Bundle

_MAKE = "import {0}, pathlib; {0}.save(pathlib.Path(sys.argv[1]), {1})"
FAMILIES = {
    "Whisper": seeded.save_checkpoint,
    "Canary": seeded_speech.save_indic_canary,
    "Voxtral": seeded_speech.save_voxtral,
    "ECAPA": lambda to: run_reference("speechbrain", _MAKE.format("make_ecapa", 128), to),
    "CLIP": lambda to: run_reference("open_clip", _MAKE.format("make_clip", False), to),
    "language models": seeded_text.save_language_model,
}
CELLS = {"ran": "ran", "evaluated": "evaluated only", "not run": "converts only"}


def cell(source, target):
    torch.set_num_threads(1)
    try:
        out = voxrt_exporters.export(source, f"{source}-{target}", target=target)
    except ExportError as error:
        return f"unsupported: {str(error).partition(';')[0]}"
    return CELLS[Bundle.open(out).manifest.parity.status]


def rows(work, pool):
    for name, save in FAMILIES.items():
        save(work / name)
        yield [name, *pool.map(cell, [work / name] * len(ENGINES), ENGINES)]


if __name__ == "__main__":
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, spawning) as workers:
        print_table("Families and targets", ["", *ENGINES], rows(Path(folder), workers))

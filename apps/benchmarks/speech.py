"""The benchmark's recordings, and how text is scored against them."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jiwer
import soundfile
from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer

from voxrt import Word
from voxrt.arrays import Floats

SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class Recording:
    path: Path
    language: str
    text: str

    def samples(self) -> Floats:
        samples: Floats
        samples, rate = soundfile.read(self.path, dtype="float32")
        if rate != SAMPLE_RATE or samples.ndim != 1:
            raise ValueError(f"{self.path} must be 16 kHz mono")
        return samples

    def words(self) -> list[Word]:
        """From words.tsv beside the file: path, start, end, word."""
        return [
            Word(row["word"], float(row["start"]), float(row["end"]), 1.0)
            for row in _rows(self.path.with_name("words.tsv"))
            if Path(row["path"]).name == self.path.name
        ]


def recordings(folder: Path, group: str) -> list[Recording]:
    """Those in the subfolder `group` that manifest.tsv lists: path, language, text."""
    return [
        Recording(folder / row["path"], row["language"], row["text"])
        for row in _rows(folder / "manifest.tsv")
        if row["path"].startswith(f"{group}/")
    ]


def error_rate(spoken: Sequence[Recording], texts: Sequence[str]) -> float:
    """In percent, after Whisper's normalisers: of words if all is English, else of characters."""
    references = [recording.text for recording in spoken]
    if all(recording.language == "en" for recording in spoken):
        english = EnglishTextNormalizer()
        return 100 * float(jiwer.wer(list(map(english, references)), list(map(english, texts))))
    basic = BasicTextNormalizer()
    expected, found = ([basic(t).replace(" ", "") for t in side] for side in (references, texts))
    return 100 * float(jiwer.cer(expected, found))


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))

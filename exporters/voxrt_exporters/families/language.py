"""What a language model's bundle holds of its tokenizer, and the text that it is tried on."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from voxrt.errors import ExportError
from voxrt.manifest import TextInfo

DEFAULT_CONTEXT = 2048
MAX_CALIBRATION_CHARACTERS = 200_000
_FOLDER = Path(__file__).parent.parent / "text"


def read_tokenizer(folder: Path) -> Any:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    if not any((folder / name).is_file() for name in names):
        raise ExportError(f"{folder.name} has no tokenizer; add its tokenizer.json")
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def write_tokenizer(
    tokenizer: Any, bundle: Path, context: int, more_ends: Sequence[int] = ()
) -> TextInfo:
    """tokenizer: transformers'."""
    plain = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    (bundle / "tokenizer.json").write_text(json.dumps(plain, separators=(",", ":")))
    template = tokenizer.chat_template
    ends = [token for token in (tokenizer.eos_token_id, *more_ends) if token is not None]
    return TextInfo(
        "tokenizer.json",
        context,
        list(dict.fromkeys(ends)),
        template.get("default") if isinstance(template, dict) else template,
        {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)},
    )


def parity_text() -> str:
    return (_FOLDER / "parity.txt").read_text("utf-8").strip()


def calibration_texts(paths: Sequence[Path] | None) -> list[str]:
    """Paragraphs of the user's files, or of voxrt's own."""
    texts = []
    for path in paths or [_FOLDER / "calibration.txt"]:
        try:
            with path.open(encoding="utf-8-sig") as file:
                texts.append(file.read(MAX_CALIBRATION_CHARACTERS // len(paths or [path])))
        except UnicodeDecodeError as error:
            raise ExportError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if not (
        paragraphs := [
            part.strip() for text in texts for part in text.split("\n\n") if part.strip()
        ]
    ):
        raise ExportError("the calibration files hold no text")
    return paragraphs

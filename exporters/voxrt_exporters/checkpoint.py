"""Finds a checkpoint: a folder, or a name on the Hugging Face Hub."""

import gc
import json
import re
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from voxrt.catalog import CHECKPOINTS
from voxrt.errors import ExportError
from voxrt_exporters.weights import PICKLED, SAFETENSORS

_SETTINGS = [
    *("*.json", "*.model", "*.jinja", "merges.txt", "feature_extractor.safetensors"),
    *("hyperparams.yaml", "label_encoder.txt"),
]
# In order of preference. Repositories often hold the same weights in several formats.
_WEIGHTS = (
    SAFETENSORS,
    ["consolidated.safetensors"],
    ["open_clip_model.safetensors"],
    ["open_clip_pytorch_model.bin"],
    PICKLED,
    ["embedding_model.ckpt", "classifier.ckpt"],
)
_MARKS = {
    "hyperparams.yaml": "ecapa",
    "open_clip_config.json": "clip",
    "params.json": "voxtral_realtime",
}
"""The file that tells the model type of a checkpoint whose config.json, if any, does not."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    name: str
    """The hub name, or the folder's own name without the path to it."""
    revision: str | None

    @property
    def model_type(self) -> str:
        path = self.folder / "config.json"
        try:
            named = json.loads(path.read_bytes()).get("model_type") if path.is_file() else None
        except (ValueError, AttributeError) as error:
            raise ExportError(f"{path} is damaged; restore it") from error
        marked = (kind for mark, kind in _MARKS.items() if (self.folder / mark).is_file())
        if (found := named or next(marked, None)) is None:
            raise ExportError(
                f"{self.name} has no config.json with a model_type; give a whole checkpoint"
            )
        return str(found)


def find_checkpoint(source: str | Path, revision: str | None) -> Checkpoint:
    path = Path(source).expanduser()
    name = CHECKPOINTS.get(str(source), str(source))
    if path.is_dir() and (name == str(source) or (path / "config.json").is_file()):
        return Checkpoint(path, path.resolve().name, None)
    # A mistyped path must not be sent to the hub as if it were a name.
    if path.is_file() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise ExportError(
            f"{source} is not a checkpoint folder, a hub name such as openai/whisper-base, "
            f"or one of {', '.join(CHECKPOINTS)}"
        )
    folder = _download(name, revision)
    # huggingface_hub 2.9 leaves its byte counters open, to be drawn over whatever is printed
    # next, until they are collected.
    gc.collect()
    return Checkpoint(folder, name, folder.name)


def _download(name: str, revision: str | None) -> Path:
    try:
        for weights in _WEIGHTS:
            patterns = [*_SETTINGS, *weights]
            folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
            if any(any(folder.glob(pattern)) for pattern in weights):
                return folder
    except hub_errors.GatedRepoError as error:
        raise ExportError(
            f"{name} is gated; ask for access at https://huggingface.co/{name}, "
            "then run `hf auth login`"
        ) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError) as error:
        raise ExportError(
            f"the Hugging Face Hub has no {name}{f' at {revision}' if revision else ''}; "
            "check the name, or run `hf auth login` if it is private"
        ) from error
    except Exception as error:  # the hub's HTTP client raises its own types
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ExportError(
            f"could not download {name} from the Hugging Face Hub ({cause}); check the name and "
            "the network, or give a folder that holds the checkpoint"
        ) from error
    raise ExportError(f"{name} has no PyTorch weights, or they could not be downloaded")

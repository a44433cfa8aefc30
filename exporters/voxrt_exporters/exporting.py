"""From checkpoint to bundle: family, target, parity check, and into place."""

import errno
import importlib
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import msgspec

from voxrt.backends import EngineOptions
from voxrt.bundle import Bundle, describe_file
from voxrt.errors import ExportError, VoxrtError
from voxrt.loading import default_threads, open_backend
from voxrt.manifest import MANIFEST_FILE, Manifest, Parity, Source
from voxrt_exporters import parity
from voxrt_exporters.checkpoint import Checkpoint, find_checkpoint
from voxrt_exporters.eager import EagerBackend
from voxrt_exporters.families.whisper import Whisper
from voxrt_exporters.publish import check_replaceable, staging
from voxrt_exporters.spec import Family, Target, state_layout

FAMILIES: dict[str, Callable[[Path, Path], Family]] = {"whisper": Whisper}
"""By the `model_type` of a checkpoint's config.json."""
TARGETS = ("onnx",)
"""Modules of voxrt_exporters.targets, imported only when asked for."""


def export(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    target: str = "onnx",
    precision: str | None = None,
    revision: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Path:
    """Export a checkpoint as a bundle in the folder `out`, and return that folder.

    source: a checkpoint's folder, its name on the Hugging Face Hub, or a name such as
        "whisper-base".
    precision: "int8" (the default) or "fp32".
    revision: a hub branch, tag or commit.
    progress: called with a few words as each step begins.
    """
    if target not in TARGETS:
        raise ExportError(f"unknown target {target!r}; choose from {', '.join(TARGETS)}")
    lowering = cast(Target, importlib.import_module(f"voxrt_exporters.targets.{target}"))
    precision = precision or lowering.PRECISIONS[0]
    if precision not in lowering.PRECISIONS:
        raise ExportError(
            f"{target} has no {precision!r}; choose from {', '.join(lowering.PRECISIONS)}"
        )
    destination = Path(out).expanduser().resolve()
    try:
        check_replaceable(destination)
        with staging(destination) as folder, _quiet():
            progress("Fetching the checkpoint")
            checkpoint = find_checkpoint(os.fspath(source), revision)
            _build(checkpoint, folder, target, lowering, precision, progress)
    except VoxrtError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "free some space, or choose another folder"
        else:
            remedy = f"check {error.filename or destination}"
        raise ExportError(f"cannot export to {out}: {error.strerror or error}; {remedy}") from error
    return destination


def _build(
    checkpoint: Checkpoint,
    folder: Path,
    target: str,
    lowering: Target,
    precision: str,
    progress: Callable[[str], None],
) -> None:
    progress("Reading the checkpoint")
    family = _read(checkpoint, folder)
    eager = EagerBackend(family.graphs)
    reference = family.reference()

    progress(f"Preparing {precision} weights")
    lowering.quantize(family.graphs, precision, lambda: family.calibrate(eager))
    in_torch = family.probe(eager)

    progress(f"Writing the {target} graphs")
    files = lowering.lower(family.graphs, folder)
    manifest = Manifest(
        source=Source(checkpoint.name, checkpoint.revision, checkpoint.model_type),
        target=target,
        precision=precision,
        pipeline=family.pipeline,
        graphs={name: graph.info(files[name]) for name, graph in family.graphs.items()},
        state=state_layout(family.graphs),
        files={path.name: describe_file(path) for path in sorted(folder.iterdir())},
        parity=Parity("not run", "the export has not finished"),
    )

    progress("Checking parity")
    backend = open_backend(Bundle(folder, manifest), EngineOptions(threads=default_threads()))
    found = family.probe(backend)
    lowering_limit, loss_limit = parity.LIMITS[precision]
    result = Parity(
        "ran",
        f"{family.parity_method}; on {backend.description}",
        parity.compare(
            found, in_torch, against=f"the {precision} model in torch", limit=lowering_limit
        ),
        parity.compare(found, reference, against="the source model", limit=loss_limit),
    )
    (folder / MANIFEST_FILE).write_bytes(msgspec.structs.replace(manifest, parity=result).to_json())


def _read(checkpoint: Checkpoint, folder: Path) -> Family:
    if (family := FAMILIES.get(checkpoint.model_type)) is None:
        raise ExportError(
            f"{checkpoint.name} is a {checkpoint.model_type} model; "
            f"voxrt exports {', '.join(FAMILIES)}"
        )
    try:
        return family(checkpoint.folder, folder)
    except Exception as error:  # each file format's reader raises its own types
        if isinstance(error, VoxrtError) or getattr(error, "errno", None):
            raise
        cause = " ".join(str(error).split())
        raise ExportError(
            f"cannot read {checkpoint.name}: {cause}; check that its files are whole"
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the converters' notices: none is anything a user can act on, and what matters
    in them the parity check catches."""
    names = (
        "torch.onnx",
        "torch.export",
        "onnxscript",
        "onnx_ir",
        "transformers",
        "huggingface_hub",
    )
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)

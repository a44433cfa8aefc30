"""From checkpoint to bundle: family, target, parity check, and into place."""

import importlib
import io
import os
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from typing import TypedDict, Unpack

import msgspec

from voxrt.backends.engines import DEFAULT_TARGET, ENGINES, install_advice
from voxrt.bundle import Bundle, describe_file
from voxrt.errors import DISK_FULL, ExportError, VoxrtError, one_line
from voxrt.manifest import MANIFEST_FILE, Manifest, Parity, Source
from voxrt_exporters import parity
from voxrt_exporters.calibration import quantize
from voxrt_exporters.checkpoint import Checkpoint, find_checkpoint
from voxrt_exporters.eager import EagerBackend
from voxrt_exporters.families import find_family
from voxrt_exporters.publish import check_replaceable, staging
from voxrt_exporters.quiet import quiet
from voxrt_exporters.spec import ExportOptions, Family, Target, state_layout
from voxrt_exporters.targets.tracing import brisk_tracing


class ExportArguments(TypedDict, total=False):
    context: int | None
    audio_context: int | None


def export(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    target: str = DEFAULT_TARGET,
    precision: str | None = None,
    revision: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
    **options: Unpack[ExportArguments],
) -> Path:
    """Export a checkpoint as a bundle in the folder `out`, and return that folder.

    source: a checkpoint's folder, its name on the Hugging Face Hub, or a name such as
        "whisper-base".
    target, precision: docs/exporting.md lists them, and each target's default precision.
    revision: a hub branch, tag or commit.
    progress: called with a few words as each step begins.
    context: how many tokens a Voxtral decoder keeps; at most its own window.
    audio_context: the same for its encoder, in frames of 20 ms.
    """
    lowering = _find_target(target)
    precision = precision or next(iter(lowering.schemes))
    if precision not in lowering.schemes:
        raise ExportError(
            f"{target} has no {precision!r}; choose from {', '.join(lowering.schemes)}"
        )
    destination = Path(out).expanduser().resolve()
    try:
        check_replaceable(destination)
        with staging(destination) as folder, quiet():
            progress("Fetching the checkpoint")
            checkpoint = find_checkpoint(os.fspath(source), revision)
            _build(
                checkpoint, folder, target, lowering, precision, ExportOptions(**options), progress
            )
    except VoxrtError:
        raise
    except OSError as error:
        if error.errno in DISK_FULL:
            remedy = "free some space, or choose another folder"
        else:
            remedy = f"check {error.filename or destination}"
        raise ExportError(f"cannot export to {out}: {error.strerror or error}; {remedy}") from error
    return destination


def _find_target(name: str) -> Target:
    if (engine := ENGINES.get(name)) is None:
        raise ExportError(f"unknown target {name!r}; choose from {', '.join(ENGINES)}")
    try:
        with quiet():
            module = importlib.import_module(f"voxrt_exporters.targets.{name.replace('-', '_')}")
    except ModuleNotFoundError as error:
        raise ExportError(
            f"exporting to {name} needs the {engine.module} extra ({error.name} is missing); "
            + install_advice("export", engine.module)
        ) from error
    target: Target = module.TARGET
    return target


def _build(
    checkpoint: Checkpoint,
    folder: Path,
    target: str,
    lowering: Target,
    precision: str,
    options: ExportOptions,
    progress: Callable[[str], None],
) -> None:
    progress("Reading the checkpoint")
    family = _read(checkpoint, folder, options)
    eager = EagerBackend(family.graphs)
    reference = family.reference()

    progress(f"Preparing {precision} weights")
    scheme = lowering.schemes[precision]
    quantize(family.graphs, scheme, lambda: family.calibrate(eager))
    in_torch = family.probe(eager)

    progress(f"Writing the {target} graphs")
    with brisk_tracing(), redirect_stderr(io.StringIO()):  # converters draw bars for their passes
        lowered = lowering.lower(family.graphs, folder, scheme)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest = Manifest(
        source=Source(checkpoint.name, checkpoint.revision, checkpoint.model_type),
        target=target,
        precision=precision,
        pipeline=family.pipeline,
        graphs={name: graph.info(lowered[name]) for name, graph in family.graphs.items()},
        state=state_layout(family.graphs),
        files={path.relative_to(folder).as_posix(): describe_file(path) for path in files},
        parity=Parity("not run", "the export has not finished"),
    )

    progress("Checking parity")
    result = parity.check(Bundle(folder, manifest), family, lowering, in_torch, reference)
    (folder / MANIFEST_FILE).write_bytes(msgspec.structs.replace(manifest, parity=result).to_json())


def _read(checkpoint: Checkpoint, folder: Path, options: ExportOptions) -> Family:
    family = find_family(checkpoint.name, checkpoint.model_type)
    for name, given in vars(options).items():
        if given is not None and name not in family.options:
            raise ExportError(f"a {checkpoint.model_type} model takes no {name}; leave it out")
    try:
        return family(checkpoint.folder, folder, options)
    except Exception as error:  # each file format's reader raises its own types
        if isinstance(error, VoxrtError) or getattr(error, "errno", None):
            raise
        raise ExportError(
            f"cannot read {checkpoint.name}: {one_line(error)}; check that its files are whole"
        ) from error

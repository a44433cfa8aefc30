"""From source model to bundle: family, target, parity check, and into place."""

import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict, Unpack

import msgspec
from torch import nn

from voxrt.backends.engines import DEFAULT_TARGET, ENGINES, install_advice
from voxrt.bundle import Bundle, describe_file
from voxrt.errors import DISK_FULL, ExportError, VoxrtError, one_line
from voxrt.manifest import MANIFEST_FILE, Manifest, Parity, Source
from voxrt_exporters import parity
from voxrt_exporters.calibration import quantize
from voxrt_exporters.checkpoint import find_checkpoint
from voxrt_exporters.eager import EagerBackend
from voxrt_exporters.families import find_family
from voxrt_exporters.families.own_module import ExampleInputs, OwnFamily
from voxrt_exporters.publish import check_replaceable, staging
from voxrt_exporters.quiet import quiet, silenced
from voxrt_exporters.spec import ExportOptions, Family, Target, state_layout
from voxrt_exporters.targets.tracing import brisk_tracing

_MAX_CAUSE_CHARACTERS = 400


class ExportArguments(TypedDict, total=False):
    context: int | None
    audio_context: int | None
    tower: str | None
    calibration: Sequence[str | os.PathLike[str]] | None
    soc: str | None
    qnn_back_end: str | None
    example_inputs: ExampleInputs
    dynamic_axes: Mapping[str, Mapping[int, int]]
    tokenizer: Any


def export(
    source: str | os.PathLike[str] | nn.Module,
    out: str | os.PathLike[str],
    *,
    target: str = DEFAULT_TARGET,
    precision: str | None = None,
    revision: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
    **options: Unpack[ExportArguments],
) -> Path:
    """Export a model as a bundle in the folder `out`, and return that folder.

    source: a checkpoint's folder, its name on the Hugging Face Hub, a name such as
        "whisper-base", or a module of your own.
    target, precision: docs/exporting.md lists them, and the default precisions.
    revision: a hub branch, tag or commit.
    progress: called with a few words as each step begins.
    context: how many tokens a language model holds, or Voxtral's decoder keeps.
    audio_context: how many frames of 20 ms Voxtral's encoder keeps.
    tower: "image" or "text", for one of CLIP's encoders alone.
    calibration: files of typical input for quantization: audio, text or images.
    soc, qnn_back_end: for QNN, the Snapdragon to compile for, and "htp" or "gpu".
    example_inputs: for your own module, a tensor, or a tuple or dict of them.
    dynamic_axes: for it, {input: {axis: greatest length}}.
    tokenizer: for it, a transformers tokenizer or its folder, so that it can generate text.
    """
    given: dict[str, Any] = dict(options)
    if files := given.get("calibration"):
        given["calibration"] = list(map(Path, [files] if isinstance(files, str | Path) else files))
    settings = ExportOptions(**given)
    lowering = _find_target(target)
    lowering = lowering.configured(settings) if lowering.configured else lowering
    if precision and precision not in lowering.schemes:
        raise ExportError(
            f"{target} has no {precision!r}; choose from {', '.join(lowering.schemes)}"
        )
    destination = Path(out).expanduser().resolve()
    try:
        check_replaceable(destination)
        with staging(destination) as folder, quiet():
            origin, kind, model = _find_source(source, revision, progress)
            for name, value in vars(settings).items():
                if value is not None and name not in (*kind.options, *lowering.options):
                    raise ExportError(f"{origin.family} to {target} takes no {name}; leave it out")
            usual = (p for p in lowering.schemes if p.startswith("fp") or not kind.float_by_default)
            with _blaming(f"cannot read {origin.name}", "check that its files are whole"):
                family = kind(model, folder, settings)
            _build(family, origin, folder, target, lowering, precision or next(usual), progress)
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
        with quiet(), silenced():
            module = importlib.import_module(f"voxrt_exporters.targets.{name.replace('-', '_')}")
    except ModuleNotFoundError as error:
        extra = engine.export_extra or engine.module
        raise ExportError(
            f"exporting to {name} needs the {extra} extra ({error.name} is missing); "
            + install_advice("export", extra)
        ) from error
    target: Target = module.TARGET
    return target


def _find_source(
    source: str | os.PathLike[str] | nn.Module,
    revision: str | None,
    progress: Callable[[str], None],
) -> tuple[Source, type[Family], object]:
    if isinstance(source, nn.Module):
        return Source(type(source).__name__, None, "module"), OwnFamily, source
    progress("Fetching the checkpoint")
    found = find_checkpoint(os.fspath(source), revision)
    progress("Reading the checkpoint")
    origin = Source(found.name, found.revision, found.model_type)
    return origin, find_family(found.name, found.model_type), found.folder


def _build(
    family: Family,
    origin: Source,
    folder: Path,
    target: str,
    lowering: Target,
    precision: str,
    progress: Callable[[str], None],
) -> None:
    for name, graph in family.graphs.items():
        if reason := lowering.objection(graph):
            raise ExportError(
                f"{target} cannot take the {name} graph: {reason}; choose another target"
            )
    progress(f"Preparing {precision} weights")
    eager, scheme = EagerBackend(family.graphs), lowering.schemes[precision]
    family.accept(scheme)
    with _blaming(f"cannot run {origin.name} in torch", "check that its parts belong together"):
        reference = family.reference()
        quantize(family.graphs, scheme, lambda: family.calibrate(eager))
        in_torch = family.probe(eager)

    progress(f"Writing the {target} graphs")
    with _blaming(f"cannot convert to {target}", "try another target"), brisk_tracing(), silenced():
        lowered = lowering.lower(family.graphs, folder, scheme)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest = Manifest(
        source=origin,
        target=target,
        precision=precision,
        target_settings=lowering.settings,
        pipeline=family.pipeline,
        graphs={name: graph.info(lowered[name]) for name, graph in family.graphs.items()},
        state=state_layout(family.graphs),
        files={path.relative_to(folder).as_posix(): describe_file(path) for path in files},
        parity=Parity("not run", "the export has not finished"),
    )

    progress("Checking parity")
    with silenced():
        result = parity.check(Bundle(folder, manifest), family, lowering, in_torch, reference)
    (folder / MANIFEST_FILE).write_bytes(msgspec.structs.replace(manifest, parity=result).to_json())


@contextmanager
def _blaming(failure: str, remedy: str) -> Iterator[None]:
    """Readers and converters raise their own types, and bury the cause under pages of advice."""
    try:
        yield
    except Exception as error:
        if isinstance(error, VoxrtError) or getattr(error, "errno", None):
            raise
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        told = one_line(cause)[:_MAX_CAUSE_CHARACTERS]
        raise ExportError(f"{failure}: {told}; {remedy}") from error

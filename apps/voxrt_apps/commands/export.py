"""voxrt export"""

import argparse
import hashlib
import importlib.util
import multiprocessing
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

from voxrt import ExportError, OptionError, VoxrtError
from voxrt.backends.engines import DEFAULT_TARGET, ENGINES, install_advice
from voxrt.bundle import Bundle
from voxrt.catalog import cache_folder, short_name
from voxrt_apps.commands import AddCommand
from voxrt_apps.commands.bundles import describe_delegates, describe_parity
from voxrt_apps.terminal import DONE, FAILED, megabytes, note, print_table

_EXPORT_EXTRA = ("torch", "transformers", "huggingface_hub", "onnx", "onnxscript", "silero_vad")
_NAMED = ("context", "audio_context", "tower", "soc", "qnn_back_end")
_QNN_ONLY = ("soc", "qnn_back_end")


def register(add_command: AddCommand) -> None:
    summary = "turn a checkpoint into a bundle"
    parser = add_command("export", help=summary, description=summary)
    add = parser.add_argument
    add("source", help="a checkpoint folder, a Hugging Face name, or a name from `voxrt models`")
    add("-o", "--output", type=Path, metavar="BUNDLE", help="the folder to write (in the cache)")
    add("--target", default=DEFAULT_TARGET, help=f"{', '.join(ENGINES)}; several, as a,b; or all")
    add("--precision", help="int8, int4, fp16, bf16 or fp32, as the target allows (its usual one)")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--calibration", nargs="+", metavar="FILE", help="your own audio, text or images for int8")
    add("--context", type=int, metavar="N", help="tokens: of a language model (2048), or Voxtral")
    add("--audio-context", type=int, metavar="N", help="the frames that Voxtral's encoder keeps")
    add("--tower", choices=["image", "text"], help="only one of CLIP's encoders")
    add("--soc", help="for qnn: the Snapdragon to compile for (SM8650)")
    add("--qnn-back-end", metavar="NAME", help="for qnn: htp, or another that is installed")
    parser.set_defaults(run=run)


def require_export_extra(what: str) -> None:
    if missing := [name for name in _EXPORT_EXTRA if importlib.util.find_spec(name) is None]:
        raise ExportError(
            f"{what} needs the export extra ({missing[0]} is missing); " + install_advice("export")
        )


def run(arguments: argparse.Namespace) -> int:
    targets = list(
        ENGINES if arguments.target == "all" else dict.fromkeys(arguments.target.split(","))
    )
    if unknown := [target for target in targets if target not in ENGINES]:
        raise OptionError(
            f"unknown target {unknown[0]!r}; choose from {', '.join(ENGINES)}, or all"
        )
    require_export_extra("exporting")
    note("Loading the exporter...")
    if len(targets) > 1:
        return _export_each(arguments, targets)
    bundle = _export(arguments, targets[0], arguments.output)
    for name, graph in bundle.manifest.graphs.items():
        if graph.delegates:
            note(f"The operators of {name}: {describe_delegates(graph)}")
    status, *results = describe_parity(bundle.manifest.parity)
    for line in (f"Parity {status}", *(f"  {result}" for result in results)):
        note(line)
    note(f"Wrote {megabytes(bundle.size)}.")
    print(bundle.folder)
    return DONE


def _export_each(arguments: argparse.Namespace, targets: list[str]) -> int:
    """Each in a process of its own, since a converter that crashes must not stop the others."""
    rows, status = [("TARGET", "PRECISION", "SIZE", "PARITY", "TIME", "BUNDLE")], DONE
    for target in targets:
        own = argparse.Namespace(
            **vars(arguments) | dict.fromkeys(_QNN_ONLY if target != "qnn" else ())
        )
        started, out = time.monotonic(), arguments.output and arguments.output / target
        note(f"Exporting to {target}:")
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                bundle = pool.submit(_export, own, target, out).result()
        except (VoxrtError, BrokenProcessPool) as error:
            cause = (
                error
                if isinstance(error, VoxrtError)
                else "its converter crashed, or ran out of memory"
            )
            rows.append(
                (target, "", "", "failed", f"{time.monotonic() - started:.0f} s", str(cause))
            )
            status = FAILED
            continue
        manifest, loss = bundle.manifest, bundle.manifest.parity.loss
        parity = manifest.parity.status + (
            f", loss {loss.divergence:.2g} {loss.unit}" if loss else ""
        )
        took = f"{time.monotonic() - started:.0f} s"
        rows.append(
            (target, manifest.precision, megabytes(bundle.size), parity, took, str(bundle.folder))
        )
    print_table(rows)
    return status


def _export(arguments: argparse.Namespace, target: str, out: Path | None) -> Bundle:
    import voxrt_exporters

    folder = voxrt_exporters.export(
        arguments.source,
        out or cache_folder() / _cache_name(arguments, target),
        target=target,
        progress=lambda step: note(f"{step}..."),
        **{
            name: getattr(arguments, name)
            for name in ("precision", "revision", "calibration", *_NAMED)
        },
    )
    return Bundle.open(folder)


def _cache_name(arguments: argparse.Namespace, target: str) -> str:
    """A name that says how the bundle differs from the default, so it never stands in for it."""
    source = Path(arguments.source)
    name = f"local-{source.resolve().name}" if source.is_dir() else short_name(arguments.source)
    parts = [
        name,
        arguments.revision,
        None if target == DEFAULT_TARGET else target,
        arguments.precision,
    ]
    parts += [f"{key}-{value}" for key in _NAMED if (value := getattr(arguments, key))]
    if local := [*([source] if source.is_dir() else []), *(arguments.calibration or ())]:
        paths = b"\0".join(bytes(Path(path).resolve()) for path in local)
        parts.append(hashlib.sha256(paths).hexdigest()[:6])
    return "-".join(filter(None, parts)).replace("/", "--")

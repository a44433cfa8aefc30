"""voxrt export"""

import argparse
import importlib.util
from pathlib import Path

from voxrt import ExportError
from voxrt.bundle import Bundle
from voxrt.catalog import cache_folder, short_name
from voxrt_apps.commands import AddCommand
from voxrt_apps.commands.bundles import describe_parity
from voxrt_apps.terminal import DONE, megabytes, note

_EXPORT_EXTRA = ("torch", "transformers", "huggingface_hub", "onnx", "onnxscript", "silero_vad")


def register(add_command: AddCommand) -> None:
    summary = "turn a checkpoint into a bundle"
    parser = add_command("export", help=summary, description=summary)
    add = parser.add_argument
    add("source", help="a checkpoint folder, a Hugging Face name, or a name from `voxrt models`")
    add("-o", "--output", type=Path, metavar="BUNDLE", help="the folder to write (in the cache)")
    add("--target", help="the format: onnx (the default)")
    add("--precision", help="int8 (the default) or fp32")
    add("--revision", help="a branch, tag or commit on the hub")
    parser.set_defaults(run=run)


def require_export_extra(what: str) -> None:
    if missing := [name for name in _EXPORT_EXTRA if importlib.util.find_spec(name) is None]:
        raise ExportError(
            f"{what} needs the export extra ({missing[0]} is missing); "
            'run pip install ".[export]" in the voxrt source folder'
        )


def run(arguments: argparse.Namespace) -> int:
    require_export_extra("exporting")
    note("Loading the exporter...")
    import voxrt_exporters

    folder = voxrt_exporters.export(
        arguments.source,
        arguments.output or cache_folder() / _cache_name(arguments),
        target=arguments.target or "onnx",
        precision=arguments.precision,
        revision=arguments.revision,
        progress=lambda step: note(f"{step}..."),
    )
    bundle = Bundle.open(folder)
    note(f"Parity {'; '.join(describe_parity(bundle.manifest.parity))}")
    note(f"Wrote {megabytes(bundle.size)}:")
    print(folder)
    return DONE


def _cache_name(arguments: argparse.Namespace) -> str:
    """A name that says how the bundle differs from the default, so it never stands in for it."""
    source = Path(arguments.source)
    name = f"local-{source.resolve().name}" if source.is_dir() else short_name(arguments.source)
    parts = [name, arguments.revision, arguments.target, arguments.precision]
    return "-".join(p for p in parts if p not in (None, "onnx", "int8")).replace("/", "--")

"""voxrt export"""

import argparse
import importlib.util
from pathlib import Path

from voxrt import ExportError
from voxrt.backends.engines import DEFAULT_TARGET, ENGINES, install_advice
from voxrt.bundle import Bundle
from voxrt.catalog import cache_folder, short_name
from voxrt_apps.commands import AddCommand
from voxrt_apps.commands.bundles import describe_delegates, describe_parity
from voxrt_apps.terminal import DONE, megabytes, note

_EXPORT_EXTRA = ("torch", "transformers", "huggingface_hub", "onnx", "onnxscript", "silero_vad")
_NAMED = ("context", "audio_context")


def register(add_command: AddCommand) -> None:
    summary = "turn a checkpoint into a bundle"
    parser = add_command("export", help=summary, description=summary)
    add = parser.add_argument
    add("source", help="a checkpoint folder, a Hugging Face name, or a name from `voxrt models`")
    add("-o", "--output", type=Path, metavar="BUNDLE", help="the folder to write (in the cache)")
    add("--target", default=DEFAULT_TARGET, help=f"the format: {', '.join(ENGINES)} (%(default)s)")
    add("--precision", help="int8, int4, fp16, bf16 or fp32, as the target allows (its usual one)")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--context", type=int, metavar="N", help="the tokens that Voxtral's decoder keeps (8192)")
    add("--audio-context", type=int, metavar="N", help="the frames that its encoder keeps (750)")
    parser.set_defaults(run=run)


def require_export_extra(what: str) -> None:
    if missing := [name for name in _EXPORT_EXTRA if importlib.util.find_spec(name) is None]:
        raise ExportError(
            f"{what} needs the export extra ({missing[0]} is missing); " + install_advice("export")
        )


def run(arguments: argparse.Namespace) -> int:
    require_export_extra("exporting")
    note("Loading the exporter...")
    import voxrt_exporters

    folder = voxrt_exporters.export(
        arguments.source,
        arguments.output or cache_folder() / _cache_name(arguments),
        target=arguments.target,
        precision=arguments.precision,
        revision=arguments.revision,
        context=arguments.context,
        audio_context=arguments.audio_context,
        progress=lambda step: note(f"{step}..."),
    )
    bundle = Bundle.open(folder)
    for name, graph in bundle.manifest.graphs.items():
        if graph.delegates:
            note(f"The operators of {name}: {describe_delegates(graph)}")
    status, *results = describe_parity(bundle.manifest.parity)
    for line in (f"Parity {status}", *(f"  {result}" for result in results)):
        note(line)
    note(f"Wrote {megabytes(bundle.size)}:")
    print(folder)
    return DONE


def _cache_name(arguments: argparse.Namespace) -> str:
    """A name that says how the bundle differs from the default, so it never stands in for it."""
    source = Path(arguments.source)
    name = f"local-{source.resolve().name}" if source.is_dir() else short_name(arguments.source)
    parts = [name, arguments.revision, arguments.target, arguments.precision]
    parts += [f"{key}{value}" for key in _NAMED if (value := getattr(arguments, key))]
    usual = (DEFAULT_TARGET, "int8") if arguments.target == DEFAULT_TARGET else ()
    return "-".join(p for p in parts if p and p not in usual).replace("/", "--")

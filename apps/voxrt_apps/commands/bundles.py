"""voxrt inspect and voxrt models"""

import argparse

import voxrt.manifest as schema
from voxrt import BundleError
from voxrt.bundle import Bundle
from voxrt.catalog import CHECKPOINTS, DEFAULT_MODEL, cache_folder, cached_bundles, locate_bundle
from voxrt.manifest import GraphInfo, Parity, TensorInfo
from voxrt_apps.commands import AddCommand
from voxrt_apps.terminal import DONE, megabytes, note, print_table


def register(add_command: AddCommand) -> None:
    summary = "check a bundle's files and show what it holds"
    parser = add_command("inspect", help=summary, description=summary)
    parser.add_argument("bundle", help="a bundle folder, or a name in the cache")
    parser.add_argument("--json", action="store_true", help="print the whole manifest")
    parser.set_defaults(run=inspect)

    summary = "list the models known by name, and those in the cache"
    add_command("models", help=summary, description=summary).set_defaults(run=models)


def describe_parity(parity: Parity) -> list[str]:
    results = [
        f"against {c.against}, {c.divergence:.2g} {c.unit} (limit {c.limit:g})"
        + ("" if c.agreement is None else f", same top choice {c.agreement:.0%}")
        for c in (parity.lowering, parity.loss)
        if c
    ]
    return [f"{parity.status}: {parity.method}", *results]


def describe_delegates(graph: GraphInfo) -> str:
    total = sum(graph.delegates.values())
    return ", ".join(f"{name} {n} ({n / total:.0%})" for name, n in graph.delegates.items())


def inspect(arguments: argparse.Namespace) -> int:
    bundle = Bundle.open(locate_bundle(arguments.bundle))
    bundle.verify()
    manifest = bundle.manifest
    if arguments.json:
        print(manifest.to_json().decode(), end="")
        return DONE
    source = manifest.source
    status, *results = describe_parity(manifest.parity)
    rows = [
        ("bundle", str(bundle.folder)),
        ("source", f"{source.name} ({source.family}) {source.revision or ''}"),
        ("target", f"{manifest.target}, {manifest.precision}, format {manifest.format_version}"),
        ("size", f"{megabytes(bundle.size)} in {len(manifest.files)} files, all checksums right"),
        *_abilities(manifest.pipeline),
        ("parity", status),
        *(("", result) for result in results),
    ]
    for name, graph in manifest.graphs.items():
        state = f"; {len(graph.uses) + len(graph.fills)} state tensors" * bool(
            graph.uses or graph.fills
        )
        rows += [
            (name, f"in:  {_tensors(graph.inputs)}"),
            ("", f"out: {_tensors(graph.outputs)}{state}"),
        ]
        if graph.delegates:
            rows.append(("", f"operators: {describe_delegates(graph)}"))
    print_table(rows)
    return DONE


def _abilities(pipeline: schema.Pipeline) -> list[tuple[str, str]]:
    match pipeline:
        case schema.EncoderDecoderSpeech(tokens=tokens):
            rows = {
                "tasks": [*tokens.tasks],
                "languages": [*tokens.languages],
                "scripts": [*tokens.scripts],
            }
            return [(name, " ".join(listed)) for name, listed in rows.items() if listed]
        case schema.FrameSynchronousSpeech() | schema.LanguageIdentification():
            return [("languages", " ".join(pipeline.languages))]
        case schema.TextGeneration(text=text) | schema.OwnModule(text=text) if text:
            chat = "with" if text.chat_template else "without"
            return [("context", f"{text.context} tokens, {chat} a chat template")]
    return []


def _tensors(tensors: dict[str, TensorInfo]) -> str:
    shown = (f"{name} [{', '.join(map(str, info.shape))}]" for name, info in tensors.items())
    return ", ".join(shown) or "none"


def models(arguments: argparse.Namespace) -> int:
    cached = cached_bundles()
    rows = [("NAME", "SOURCE", "IN THE CACHE")]
    for name in {**CHECKPOINTS, **cached}:
        source, state = CHECKPOINTS.get(name, ""), "no"
        if name in cached:
            try:
                bundle = Bundle.open(cached[name])
                manifest = bundle.manifest
                source = manifest.source.name
                state = f"{manifest.target} {manifest.precision}, {megabytes(bundle.size)}"
            except BundleError:
                state = f"unreadable; see `voxrt inspect {name}`"
        rows.append((name + " (default)" * (name == DEFAULT_MODEL), source, state))
    print_table(rows)
    note(f"A model is downloaded and exported on first use, into {cache_folder()}")
    return DONE

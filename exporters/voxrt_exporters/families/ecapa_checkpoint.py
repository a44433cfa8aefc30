"""Reads SpeechBrain's ECAPA language identifier without SpeechBrain. Nothing in its files is run:
the YAML is only parsed, and its tags are only compared."""

import ast
import re
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from voxrt.errors import ExportError
from voxrt.pipelines.language import iso_code
from voxrt_exporters.families.files import required_file
from voxrt_exporters.weights import TensorFiles, load_model

_CLASSES = {
    "compute_features": "features.Fbank",
    "mean_var_norm": "features.InputNormalization",
    "embedding_model": "ECAPA_TDNN.ECAPA_TDNN",
    "classifier": "Xvector.Classifier",
}
_USUAL = {
    "compute_features": {"left_frames": "0", "right_frames": "0", "deltas": "false"},
    "mean_var_norm": {"norm_type": "sentence", "std_norm": "false"},
}


def read_dilations(checkpoint: Path) -> list[int]:
    """All else about the architecture shows in the tensors, once it is known to be this one."""
    root: Any = yaml.compose(
        required_file(checkpoint, "hyperparams.yaml").read_bytes(), yaml.BaseLoader
    )
    parts = {key.value: node for key, node in root.value}
    settings = {}
    for name, kind in _CLASSES.items():
        if name not in parts or not parts[name].tag.endswith(kind):
            raise ExportError(
                f"hyperparams.yaml has no {kind} as {name}; give a language identifier"
            )
        settings[name] = {key.value: node.value for key, node in parts[name].value}
    for name, usual in _USUAL.items():
        for key, given in settings[name].items():
            if key != "n_mels" and usual.get(key) != str(given).lower():
                raise ExportError(f"ECAPA with {key}: {given} is not supported")
    given = settings["embedding_model"].get("dilations")
    return [1, 2, 3, 4, 1] if given is None else [int(node.value) for node in given]


def read_languages(checkpoint: Path) -> dict[str, str]:
    """Each ISO code's English name, in the order of the scores."""
    text = (
        required_file(checkpoint, "label_encoder.txt").read_text("utf-8-sig").partition("\n====")[0]
    )
    labels = {int(i): ast.literal_eval(label) for label, i in re.findall(r"(.+) => (\d+)", text)}
    parts = (labels[index].partition(": ") for index in range(len(labels)))
    return {iso_code(code): name or code for code, _, name in parts}


def _skeleton(files: TensorFiles) -> nn.Module:
    """Layers under SpeechBrain's names. Each takes its sizes from its weight in the file."""

    def shape(name: str) -> Any:
        if f"{name}.weight" not in files.shapes:
            raise ExportError(f"the checkpoint lacks tensor {name}.weight; give a whole model")
        return files.shapes[f"{name}.weight"]

    root = nn.Module()

    def put(name: str, layer: nn.Module) -> None:
        *path, last = name.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.add_module(last, layer)

    def weighted(name: str) -> None:
        outputs, inputs, *width = shape(name)
        put(name, nn.Conv1d(inputs, outputs, *width) if width else nn.Linear(inputs, outputs))

    def normed(name: str) -> None:
        put(name, nn.BatchNorm1d(*shape(name)))

    def unit(name: str) -> None:
        weighted(f"{name}.conv.conv")
        normed(f"{name}.norm.norm")

    if "out.w.weight" in files.shapes or "norm.norm.weight" in files.shapes:
        for make, name in ((normed, "norm.norm"), (weighted, "DNN.block_0.linear.w")):
            make(name)
        normed("DNN.block_0.norm.norm")
        weighted("out.w")
        return root
    for name in ("blocks.0", "mfa", "asp.tdnn"):
        unit(name)
    for index in range(1, shape("mfa.conv.conv")[1] // shape("blocks.0.conv.conv")[0] + 1):
        block = f"blocks.{index}"
        parts = (
            shape(f"{block}.tdnn1.conv.conv")[0]
            // shape(f"{block}.res2net_block.blocks.0.conv.conv")[0]
        )
        for name in ("tdnn1", "tdnn2", *(f"res2net_block.blocks.{i}" for i in range(parts - 1))):
            unit(f"{block}.{name}")
        for name in ("conv1", "conv2"):
            weighted(f"{block}.se_block.{name}.conv")
    weighted("asp.conv.conv")
    normed("asp_bn.norm")
    weighted("fc.conv")
    return root


def load_part(checkpoint: Path, name: str) -> Any:
    """embedding_model.ckpt or classifier.ckpt."""
    files = TensorFiles([required_file(checkpoint, name)])
    return load_model(lambda: _skeleton(files), files)

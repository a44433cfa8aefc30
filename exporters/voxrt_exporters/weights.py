"""Puts a checkpoint's tensors into the source model, whatever the files call them.

The matrices of a large model stay on disk. Each is then a tensor on the meta device, which `value`
reads whenever it is needed, so that the model is never whole in memory.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import safetensors
import torch
from torch import Tensor, nn

from voxrt.errors import ExportError

MAX_RESIDENT_BYTES = 6 * 2**30
"""A model that takes more than this in float32 is left on disk."""
SAFETENSORS = ["model.safetensors", "model-*-of-*.safetensors"]
PICKLED = ["pytorch_model.bin", "pytorch_model-*-of-*.bin"]
# Not weights, but many files have them.
_IGNORED = re.compile(r"\.(num_batches_tracked|position_ids|inv_freq)$")


@dataclass(frozen=True)
class Stored:
    """How a file holds one of the model's tensors: under these names, to be converted so."""

    names: Sequence[str]
    convert: Callable[..., Tensor] = lambda tensor: tensor


Layout: TypeAlias = Callable[[str], str | Stored]
"""From the model's name for a tensor, to the file's."""


def renaming(*rules: tuple[str, str]) -> Callable[[str], str]:
    """Applies each (pattern, replacement) in turn."""
    return lambda name: functools.reduce(
        lambda text, rule: re.sub(rule[0], rule[1], text), rules, name
    )


class TensorFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.shapes: dict[str, Sequence[int]] = {}
        self._readers: dict[str, Callable[[str], Tensor]] = {}
        for path in paths:
            if path.suffix == ".safetensors":
                # Not mapped, or every page once read would count as this process's memory.
                file: Any = safetensors.safe_open(path, "pt", backend="pread")
                names, read = file.keys(), file.get_tensor
                shapes = {name: file.get_slice(name).get_shape() for name in names}
            else:
                tensors = torch.load(path, map_location="cpu", weights_only=True)
                shapes, read = {name: x.shape for name, x in tensors.items()}, tensors.__getitem__
            self.shapes |= shapes
            self._readers |= dict.fromkeys(shapes, read)

    @classmethod
    def find(cls, folder: Path, *choices: Sequence[str]) -> "TensorFiles":
        """The first choice that the folder has. Each is a file's name, and its shards' pattern."""
        for whole, *_ in choices or (SAFETENSORS, PICKLED):
            if (folder / whole).is_file():
                return cls([folder / whole])
            if (index := folder / f"{whole}.index.json").is_file():
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
                return cls([folder / Path(shard).name for shard in sorted(shards)])
        names = " or ".join(whole for whole, *_ in choices or (SAFETENSORS, PICKLED))
        raise ExportError(f"the checkpoint has no weights: it needs {names}")

    def read(self, stored: Stored) -> Tensor:
        tensors = [self._readers[name](name) for name in stored.names]
        if odd := next((x.dtype for x in tensors if x.element_size() < 2), None):
            raise ExportError(f"tensor {stored.names[0]} is {odd}; give an unquantized checkpoint")
        return stored.convert(*(tensor.float() for tensor in tensors))

    def fits(self, stored: Stored, shape: torch.Size) -> bool:
        try:
            blanks = (torch.empty(tuple(self.shapes[name]), device="meta") for name in stored.names)
            return stored.convert(*blanks).shape == shape
        except RuntimeError:
            return False


def value(tensor: Tensor) -> Tensor:
    result: Tensor = tensor.read() if tensor.is_meta else tensor  # type: ignore[attr-defined]
    return result


def derived(function: Callable[..., Tensor], *weights: Tensor) -> Tensor:
    """`function(*weights)`, which is put off if any of them is on disk."""
    if not any(weight.is_meta for weight in weights):
        return function(*weights)
    result = function(*(weight.to("meta", copy=True) for weight in weights))
    result.read = lambda: function(*map(value, weights))  # type: ignore[attr-defined]
    return result


def load_model(
    make: Callable[[], Any], files: TensorFiles, *layouts: Layout, extra: Sequence[str] = ()
) -> Any:
    """The module that `make` gives, with its tensors from whichever layout the files follow.

    extra: names in the files that the caller reads itself.
    """
    with torch.nn.modules.module.register_module_parameter_registration_hook(_without_data):
        model = make()
    owners: dict[Tensor, list[str]] = {}  # a tied tensor has several names
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not _IGNORED.search(name):
            owners.setdefault(tensor, []).append(name)
    places = max(
        (_places(owners, files, layout) for layout in layouts or (str,)),
        key=lambda places: sum(map(bool, places.found.values())),
    )
    places.check(files, extra)

    on_disk = 4 * sum(tensor.numel() for tensor in owners) > MAX_RESIDENT_BYTES
    for tensor, names in owners.items():
        first, *copies = places.found[tensor]
        for copy in copies:
            if not torch.equal(files.read(first), files.read(copy)):
                raise ExportError(
                    f"tensor {copy.names[0]} differs from {first.names[0]}, which the checkpoint's "
                    "configuration ties it to; give the configuration that it was saved with"
                )
        for name in names:
            path, _, own = name.rpartition(".")
            module, read = model.get_submodule(path), functools.partial(files.read, first)
            if on_disk and isinstance(module, nn.Linear | nn.Embedding) and own == "weight":
                tensor.read = read  # type: ignore[attr-defined]
                _lend_weight(module)
            elif name == names[0]:
                setattr(module, own, loaded := nn.Parameter(read(), requires_grad=False))
            else:
                setattr(module, own, loaded)
    return model.eval().requires_grad_(False)


def _without_data(module: nn.Module, name: str, given: nn.Parameter) -> Any:
    """Unlike the meta device as a context, this leaves buffers that the model computes itself."""
    return None if given.is_meta else nn.Parameter(given.to("meta"), requires_grad=False)


def _lend_weight(module: nn.Module) -> None:
    """So that the source model's own code can run."""
    blank: Any = module.weight

    def lend(*_: object) -> None:
        module.weight = nn.Parameter(value(blank), requires_grad=False)

    module.register_forward_pre_hook(lend)
    module.register_forward_hook(lambda *_: setattr(module, "weight", blank))


@dataclass(frozen=True)
class _Places:
    found: dict[Tensor, list[Stored]]
    missing: list[str]

    def check(self, files: TensorFiles, extra: Sequence[str]) -> None:
        every = [(tensor, stored) for tensor, own in self.found.items() for stored in own]
        known = {*extra, *(name for _, stored in every for name in stored.names)}
        problems = {
            "lacks": self.missing + [name for name in extra if name not in files.shapes],
            "has the unknown": [n for n in files.shapes.keys() - known if not _IGNORED.search(n)],
            "has the wrong shape for": [
                stored.names[0] for tensor, stored in every if not files.fits(stored, tensor.shape)
            ],
        }
        for problem, names in problems.items():
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise ExportError(
                    f"the checkpoint {problem} tensor {min(names)}{more}; "
                    "give a whole model, with any adapter merged in"
                )


def _places(owners: Mapping[Tensor, list[str]], files: TensorFiles, layout: Layout) -> _Places:
    places = _Places({}, [])
    for tensor, names in owners.items():
        tried = [Stored([s]) if isinstance(s, str) else s for s in map(layout, names)]
        places.found[tensor] = [s for s in tried if files.shapes.keys() >= set(s.names)]
        if not places.found[tensor]:
            places.missing.extend(name for name in tried[0].names if name not in files.shapes)
    return places

"""Any module of the user's own. Its nn.Linear layers become shared layers, so that targets can
quantize them; the rest lowers as it is written."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from voxrt.arrays import Floats, Tensors
from voxrt.backends import Backend
from voxrt.errors import ExportError, one_line
from voxrt.manifest import OwnModule, TensorInfo
from voxrt.pipelines.own_graph import GRAPH
from voxrt_exporters.distances import LOGITS, RELATIVE
from voxrt_exporters.families import language
from voxrt_exporters.layers import Linear
from voxrt_exporters.spec import Axis, ExportOptions, Family, GraphSpec, Input, type_name

ExampleInputs: TypeAlias = Tensor | Sequence[Tensor] | Mapping[str, Tensor]
VARIATIONS = 3
# These read their projections' weights directly.
_LEFT_WHOLE = nn.MultiheadAttention | nn.TransformerEncoderLayer


class _Flat(nn.Module):
    """Takes inputs by name, and returns a tuple of tensors."""

    def __init__(self, inner: nn.Module, by_name: bool) -> None:
        super().__init__()
        self.inner, self._by_name = inner, by_name

    def named(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        result = self.inner(**inputs) if self._by_name else self.inner(*inputs.values())
        return dict(_leaves(result, ""))

    def forward(self, **inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(inputs).values())


def _leaves(result: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping):
        for key, part in result.items():
            yield from _leaves(part, f"{name}_{key}" if name else str(key))
    elif isinstance(result, tuple | list):
        for index, part in enumerate(result):
            yield from _leaves(part, f"{name or 'output'}_{index}")
    elif result is not None:
        raise ExportError(
            f"{name or 'the result'} is a {type(result).__name__}; return only tensors"
        )


class OwnFamily(Family):
    options = ("example_inputs", "dynamic_axes", "tokenizer", "context", "calibration")
    float_by_default = True
    parity_method = "the outputs for the example, and for other inputs like it"

    def __init__(self, module: nn.Module, bundle: Path, options: ExportOptions) -> None:
        examples = _named(module, options.example_inputs)
        by_name = isinstance(options.example_inputs, Mapping)
        self._module = _Flat(
            copy.deepcopy(module).cpu().float().eval().requires_grad_(False), by_name
        )
        varying, text = dict(options.dynamic_axes or {}), None
        tokenizer: Any = options.tokenizer
        if tokenizer is None:
            if options.context or options.calibration:
                raise ExportError("context and calibration are for a module with a tokenizer")
            self.distance = RELATIVE
        else:
            if [x.ndim for x in examples.values() if not x.is_floating_point()] != [2] or len(
                examples
            ) > 1:
                raise ExportError(
                    "with a tokenizer, the module must take only token ids [1, length]"
                )
            if isinstance(tokenizer, str | Path):
                tokenizer = language.read_tokenizer(Path(tokenizer))
            ((name, ids),) = examples.items()
            if options.context:
                varying[name] = {1: options.context}
            text = language.write_tokenizer(
                tokenizer, bundle, varying.get(name, {}).get(1, ids.shape[1])
            )
            self.distance = LOGITS
        if unknown := varying.keys() - examples.keys():
            raise ExportError(
                f"dynamic_axes names {min(unknown)}; the inputs are {', '.join(examples)}"
            )
        inputs = {name: _input(name, x, varying.get(name, {})) for name, x in examples.items()}
        self._calibration = [*_variations(inputs, seed=1)]
        self._parity = [
            {name: x.numpy() for name, x in examples.items()},
            *_variations(inputs, seed=2),
        ]
        if text:
            self._parity.append(
                _as_input(inputs, tokenizer.encode(language.parity_text()), text.context)
            )
            texts = language.calibration_texts(options.calibration)
            self._calibration = [
                _as_input(inputs, tokenizer.encode(x), text.context) for x in texts
            ]
        self.pipeline = OwnModule("example.npz", text)
        np.savez(bundle / self.pipeline.example_file, **self._parity[0])  # type: ignore[arg-type]
        self._expected = [self._run_source(given) for given in self._parity]
        axes = {axis.name: axis for x in inputs.values() for axis in x.axes.values()}
        # Only for a causal model is it known that padding changes nothing.
        sizes = (
            {"whole": {name: axis.longest for name, axis in axes.items()}}
            if text or not axes
            else {}
        )
        self.graphs = {GRAPH: GraphSpec(self._module, inputs, self._outputs(axes), sizes=sizes)}
        _share_linears(self._module)

    def calibrate(self, backend: Backend) -> None:
        for inputs in self._calibration:
            backend.run(GRAPH, inputs)

    def probe(self, backend: Backend) -> Floats:
        return self._compared([backend.run(GRAPH, inputs) for inputs in self._parity])

    def reference(self) -> Floats:
        return self._compared(self._expected)

    def _run_source(self, inputs: Tensors) -> Tensors:
        try:
            outputs = self._module.named({name: torch.tensor(x) for name, x in inputs.items()})
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(
                f"the module fails on inputs like its example: {one_line(error)}"
            ) from error
        if not outputs:
            raise ExportError("the module must return a tensor, or a tuple or dict of them")
        return {name: x.numpy() for name, x in outputs.items()}

    def _outputs(self, axes: Mapping[str, Axis]) -> dict[str, TensorInfo]:
        """An axis that differed between the inputs tried is named for the one that it follows."""
        found = {}
        for name, first in self._expected[0].items():
            lengths = zip(*(outputs[name].shape for outputs in self._expected), strict=True)
            varied = next(iter(axes), "") if self.distance is LOGITS else "any"
            shape = [own[0] if len(set(own)) == 1 else varied for own in lengths]
            found[name] = TensorInfo(type_name(torch.from_numpy(first)), shape)
        return found

    def _compared(self, results: list[Tensors]) -> Floats:
        if self.distance is LOGITS:
            return np.concatenate([next(iter(outputs.values()))[0] for outputs in results])
        parts = [
            outputs[name].astype(np.float32).ravel()
            / max(np.sqrt(np.square(x, dtype=float).mean()), 1e-9)
            for outputs, expected in zip(results, self._expected, strict=True)
            for name, x in expected.items()
        ]
        return np.concatenate(parts).astype(np.float32)


def _named(module: nn.Module, examples: Any) -> dict[str, Tensor]:
    if examples is None:
        raise ExportError("a module needs example_inputs: a tensor, or a tuple or dict of them")
    if not isinstance(examples, Mapping):
        given = [examples] if isinstance(examples, Tensor) else examples
        parameters = inspect.signature(module.forward).parameters.values()
        names = [
            p.name
            for p in parameters
            if p.kind is not p.VAR_POSITIONAL and p.kind is not p.VAR_KEYWORD
        ]
        examples = {names[i] if i < len(names) else f"input_{i}": x for i, x in enumerate(given)}
    for name, x in examples.items():
        if not isinstance(x, Tensor) or not x.numel():
            raise ExportError(f"the example for {name} must be a tensor with something in it")
    return {
        name: x.detach().cpu().float() if x.is_floating_point() else x.cpu()
        for name, x in examples.items()
    }


def _input(name: str, example: Tensor, varying: Mapping[int, int]) -> Input:
    """Axes with the same example length and the same limit are taken to vary together."""
    axes = {}
    for given, longest in varying.items():
        if not isinstance(longest, int):
            raise ExportError(f"dynamic_axes takes an axis's greatest length, not {longest!r}")
        index = given + example.ndim * (given < 0)
        if not (0 <= index < example.ndim and 2 <= example.shape[index] <= longest):
            raise ExportError(
                f"for axis {index} of {name} to vary, its example needs a length of 2 to {longest}"
            )
        axes[index] = Axis(
            f"length_{example.shape[index]}_to_{longest}", example.shape[index], longest
        )
    return Input(example, axes)


def _variations(inputs: Mapping[str, Input], seed: int) -> Iterator[Tensors]:
    """Other values in each example's range, at other lengths, so that a branch or a route that
    was frozen into the graph shows."""
    random = np.random.default_rng(seed)
    for turn in range(VARIATIONS):
        varied = {}
        for name, x in inputs.items():
            example, shape = x.example.numpy(), list(x.example.shape)
            for index, axis in x.axes.items():
                shape[index] = min(max(axis.example + (3, -1, 0)[turn], 2), axis.longest)
            low, high = example.min(), example.max()
            if example.dtype.kind == "f":
                values = random.normal(example.mean(), example.std(), shape).clip(low, high)
            else:
                values = random.integers(int(low), int(high) + 1, shape)
            varied[name] = np.asarray(values, example.dtype)
        yield varied


def _as_input(inputs: Mapping[str, Input], tokens: list[int], context: int) -> Tensors:
    ((name, x),) = inputs.items()
    length = min(len(tokens), context) if x.axes else context
    return {name: np.resize(np.array(tokens, x.info.dtype), (1, length))}


def _share_linears(module: nn.Module) -> None:
    for name, layer in module.named_children():
        if type(layer) is nn.Linear:
            setattr(module, name, Linear(layer.weight, layer.bias))
        elif not isinstance(layer, _LEFT_WHOLE):
            _share_linears(layer)

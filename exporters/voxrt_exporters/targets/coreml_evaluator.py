"""Evaluates a saved .mlpackage in NumPy, where there is no Core ML to run it.

It reads the package's own program and weights, and rounds every result to the type that the
program declares. So it checks the graph, the weights, the states and what fp16 can hold. It says
nothing of Apple's compiler, or of the order in which a GPU or the Neural Engine adds things up.
"""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import torch
from coremltools.converters.mil import Builder
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Function, types

from voxrt.arrays import Array, Tensors, log_softmax
from voxrt.backends import Backend
from voxrt.backends.checked import CheckedBackend
from voxrt.backends.coreml import PackagesBackend
from voxrt.bundle import Bundle
from voxrt_exporters.quiet import quiet

DESCRIPTION = "a NumPy evaluator of the saved packages, not Apple's runtime"


def evaluate_bundle(bundle: Bundle) -> Backend:
    packages = PackagesBackend(bundle, lambda name: Package(bundle.path(name)), DESCRIPTION)
    return CheckedBackend(packages, bundle.manifest.graphs)


def _stored(value: Any, kind: Any) -> Any:
    """A value as a tensor of the MIL type `kind` holds it. Halves are kept in float32, since NumPy
    is very slow at arithmetic on them, and even at rounding to them."""
    if kind == types.str:
        return value
    if kind != types.fp16:
        return np.asarray(value, types.nptype_from_builtin(kind))
    return torch.from_numpy(np.array(value, copy=None, order="C")).half().float().numpy()


def _attention(query: Array, key: Array, value: Array, attn_mask: Array | None = None) -> Array:
    scores = query @ key.swapaxes(-1, -2) / np.sqrt(query.shape[-1], dtype=np.float32)
    if attn_mask is not None:
        scores += np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask
    mixed: Array = np.exp(log_softmax(scores)) @ value
    return mixed


def _product(x: Array, y: Array, transpose_x: bool, transpose_y: bool) -> Array:
    return (x.swapaxes(-1, -2) if transpose_x else x) @ (y.swapaxes(-1, -2) if transpose_y else y)


def _gelu(x: Array, mode: str) -> Array:
    if mode == "SIGMOID_APPROXIMATION":
        return _silu(1.702 * x) / 1.702
    form = "none" if mode == "EXACT" else "tanh"
    return torch.nn.functional.gelu(
        torch.from_numpy(x), approximate=form
    ).numpy()  # NumPy has no erf


def _silu(x: Array) -> Array:
    result: Array = x / 2 * (1 + np.tanh(x / 2))
    return result


def _convolve(
    x: Array,
    weight: Array,
    strides: Array,
    pad_type: str,
    dilations: Array,
    groups: int,
    **more: Array,
) -> Array:
    if pad_type not in ("custom", "valid"):
        raise NotImplementedError(f"a convolution with {pad_type} padding cannot be evaluated")
    pad = more["pad"].reshape(-1, 2) * (pad_type == "custom")
    operands = (np.pad(x, [(0, 0), (0, 0), *pad]), weight, more.get("bias"))
    tensors = [None if array is None else torch.from_numpy(array) for array in operands]
    convolve = torch.conv1d if x.ndim == 3 else torch.conv2d
    return convolve(*tensors, strides.tolist(), 0, dilations.tolist(), int(groups)).numpy()  # type: ignore[call-overload,no-any-return]


# coremltools computes the other operators. It lacks some of these, and is slow at the rest.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "cast": lambda x, dtype: x,
    "conv": _convolve,
    "gather": lambda x, indices, axis, batch_dims=0, **_: (
        np.take(x, indices, int(axis)) if not batch_dims else None
    ),
    "gelu": _gelu,
    "linear": lambda x, weight, bias=0: x @ weight.T + bias,
    "matmul": _product,
    "mul": lambda x, y: x * y,
    "range_1d": lambda end, start, step: np.arange(start, end, step),
    "scaled_dot_product_attention": _attention,
    "shape": lambda x: np.shape(x),
    "silu": _silu,
}


class PackageState:
    def __init__(self, variables: dict[str, Any]) -> None:
        self._types = {name: variable.dtype for name, variable in variables.items()}
        self.values = {name: np.zeros(v.shape, np.float32) for name, v in variables.items()}

    def read_state(self, name: str) -> Array:
        return self.values[name].copy()

    def write_state(self, name: str, value: Array) -> None:
        if _accepted(name, value).shape != self.values[name].shape:
            raise ValueError(f"the state {name} cannot take the shape {value.shape}")
        self.values[name] = _stored(value, self._types[name])


def _accepted(name: str, array: Array) -> Array:
    """What coremltools' bridge to Core ML takes (CoreMLPythonArray.mm)."""
    if array.dtype not in (np.int32, np.float32, np.float64) or not array.flags.writeable:
        raise TypeError(f"{name} must be a writable array of int32, float32 or float64")
    return array


class Package:
    """Stands in for coremltools' CompiledMLModel."""

    def __init__(self, path: Path) -> None:
        model = ct.models.MLModel(str(path), skip_model_load=True)
        spec = model.get_spec()
        self._function = load(spec, spec.specificationVersion, model.weights_dir).functions["main"]
        self._inputs = {item.name: item.type.multiArrayType for item in spec.description.input}
        self._constants: dict[str, Any] = {}
        self._steps = []
        for op in self._function.operations:
            (first, *_) = op.outputs
            if op.op_type == "const":
                self._constants[first.name] = _stored(first.val, first.dtype)
            elif op.op_type.startswith("constexpr_"):
                self._constants[first.name] = _stored(op.materialized_val_inference(), first.dtype)
            else:
                self._steps.append(op)

    def make_state(self) -> PackageState:
        inputs = self._function.inputs.items()
        return PackageState({name: v for name, v in inputs if types.is_state(v.sym_type)})

    def predict(self, data: Tensors, state: PackageState | None = None) -> Tensors:
        values = self._constants | self._read_inputs(data)
        held = state.values if state else {}
        for op in self._steps:
            if op.op_type == "read_state":
                results = [held[op.input.name]]
            elif op.op_type == "coreml_update_state":
                results = [values[op.value.name]]
                held[op.state.name] = results[0]
            else:
                results = self._compute(op, values)
            for output, result in zip(op.outputs, results, strict=True):
                values[output.name] = result
        return {output.name: values[output.name].copy() for output in self._function.outputs}

    def _read_inputs(self, data: Tensors) -> dict[str, Any]:
        for name, declared in self._inputs.items():
            ranges = [(r.lowerBound, r.upperBound) for r in declared.shapeRange.sizeRanges]
            allowed = zip(data[name].shape, ranges or [(n, n) for n in declared.shape], strict=True)
            if not all(low <= size <= high for size, (low, high) in allowed):
                raise ValueError(f"the package does not allow {name} the shape {data[name].shape}")
        variables = self._function.inputs
        return {n: _stored(_accepted(n, array), variables[n].dtype) for n, array in data.items()}

    def _compute(self, op: Any, values: dict[str, Any]) -> list[Any]:
        def value_of(variable: Any) -> Any:
            if isinstance(variable, list | tuple):
                return [value_of(item) for item in variable]
            value = values[variable.name]
            scalar = isinstance(value, np.ndarray) and value.ndim == 0
            return (bool(value) if value.dtype == bool else value[()]) if scalar else value

        arguments = {name: value_of(variable) for name, variable in op.inputs.items()}
        results = [_OPERATORS[op.op_type](**arguments) if op.op_type in _OPERATORS else None]
        if results[0] is None:
            with quiet(), Function({}, opset_version=self._function.opset_version):
                # A copy, since a slice works out its bounds in the arrays that it is given.
                built = getattr(Builder, op.op_type)(**copy.deepcopy(arguments))
            results = [v.val for v in (built if isinstance(built, list | tuple) else [built])]
        if any(result is None for result in results):
            raise NotImplementedError(f"the operator {op.op_type} cannot be evaluated off macOS")
        return [_stored(r, output.dtype) for r, output in zip(results, op.outputs, strict=True)]

"""Torch's operators as nodes of a ggml graph. Whatever is not here is decomposed first, and then
refused by name."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from voxrt_exporters.targets.ggml_nodes import Nodes, Value

_RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "unsqueeze", "squeeze")
_COPIES = ("alias", "clone", "contiguous", "detach", "detach_", "lift_fresh_copy", "dropout")
_CASTS = ("to", "_to_copy", "type_as")
_UNARY = ("relu", "silu", "sigmoid", "tanh", "exp", "sqrt", "neg")


class Operators:
    """Each public method is the ATen operator of its name. `shape` is that of its result."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes, self._add = nodes, nodes.add
        self.result: Any = None

    @property
    def shape(self) -> Sequence[Any]:
        return tuple(self.result.shape)

    def find(self, name: str) -> Callable[..., Any] | None:
        if name in _RESHAPES:
            return lambda x, *_, **__: self._reshape(x, *self.shape)
        if name in _COPIES:
            return lambda x, *_, **__: x
        if name in _CASTS:
            return self._cast
        if name in _UNARY:
            return lambda x: self._unary(x, name)
        own = not name.startswith("_") and name not in ("find", "shape")
        return getattr(self, name, None) if own else None

    def _reshape(self, x: Value, *shape: Any) -> Value:
        return replace(self._add("reshape", x, sizes=shape), shape=shape)

    def _cast(self, x: Value, *_: Any, **__: Any) -> Value:
        if not self.result.is_floating_point():
            raise NotImplementedError("a cast to integers")
        return self._float(x)

    def _float(self, x: Value) -> Value:
        """Only a graph's inputs are ever integers."""
        return replace(self._add("to_float", x), shape=x.shape)

    def _unary(self, x: Value, name: str) -> Value:
        return self._add("unary", x, names=[name])

    def _binary(self, a: Value, b: Value | None, name: str) -> Value:
        if b is None:
            return a
        return self._add("binary", self._float(a), self._float(b), names=[name])

    def _scale(self, x: Value, times: float, plus: float = 0) -> Value:
        if not all(isinstance(number, int | float) for number in (times, plus)):
            raise NotImplementedError("arithmetic with a size")
        return self._add("scale", self._float(x), numbers=[times, plus])

    def add(self, a: Value, b: Any) -> Value:
        return self._binary(a, b, "add") if isinstance(b, Value) else self._scale(a, 1, b)

    def sub(self, a: Value, b: Any) -> Value:
        return self._binary(a, b, "sub") if isinstance(b, Value) else self._scale(a, 1, -b)

    def rsub(self, a: Value, b: Any) -> Value:
        return self._binary(b, a, "sub") if isinstance(b, Value) else self._scale(a, -1, b)

    def mul(self, a: Value, b: Any) -> Value:
        return self._binary(a, b, "mul") if isinstance(b, Value) else self._scale(a, b)

    def div(self, a: Value, b: Any) -> Value:
        return self._binary(a, b, "div") if isinstance(b, Value) else self._scale(a, 1 / b)

    def lt(self, a: Value, b: Any) -> Value:
        return self._unary(self.rsub(a, b), "step")

    def gt(self, a: Value, b: Any) -> Value:
        return self._unary(self.sub(a, b), "step")

    def gelu(self, x: Value, approximate: str = "none") -> Value:
        return self._unary(x, "gelu_erf" if approximate == "none" else "gelu")

    def softmax(self, x: Value, dim: int, dtype: Any = None) -> Value:
        last = len(x.shape) - 1
        return self.transpose(self._add("softmax", self.transpose(x, dim, last)), dim, last)

    def layer_norm(
        self,
        x: Value,
        size: list[int],
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *_: Any,
    ) -> Value:
        return self._binary(self._norm(x, size, weight, eps, "norm"), bias, "add")

    def rms_norm(self, x: Value, size: list[int], weight: Any = None, eps: Any = None) -> Value:
        return self._norm(x, size, weight, eps or torch.finfo().eps, "rms_norm")

    def _norm(self, x: Value, size: list[int], weight: Any, eps: float, name: str) -> Value:
        if len(size) > 1:
            raise NotImplementedError("a norm over several axes")
        return self._binary(self._add("norm", x, numbers=[eps], names=[name]), weight, "mul")

    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        return self._binary(self._add("project", x, weight), bias, "add")

    def matmul(self, a: Value, b: Value) -> Value:
        return self._add("matmul", a, b)

    mm = bmm = matmul

    def embedding(self, table: Value, indices: Value, *_: Any) -> Value:
        flat = self._reshape(indices, math.prod(indices.shape))
        return self._reshape(self._add("rows", table, flat), *self.shape)

    def index_select(self, x: Value, dim: int, indices: Value) -> Value:
        dim %= len(x.shape)
        rows = self._reshape(
            x, math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :])
        )
        return self._reshape(self._add("rows", rows, indices), *self.shape)

    def conv2d(
        self,
        x: Value,
        kernel: Value,
        bias: Value | None = None,
        stride: Sequence[int] = (1, 1),
        padding: Sequence[int] = (0, 0),
        dilation: Sequence[int] = (1, 1),
        groups: int = 1,
    ) -> Value:
        if max(dilation) > 1 or groups not in (1, kernel.shape[0]):
            raise NotImplementedError("a convolution with dilation or groups")
        result = self._add("convolve", x, kernel, sizes=[*stride, *padding, groups])
        return self._binary(result, bias and self._reshape(bias, kernel.shape[0], 1, 1), "add")

    def conv1d(self, x: Value, kernel: Value, bias: Value | None = None, *settings: Any) -> Value:
        x, kernel = (self._reshape(v, *v.shape[:2], 1, v.shape[2]) for v in (x, kernel))
        given = zip((1, 0, 1), settings, strict=False)
        planar: list[Any] = [(neutral, *own) for neutral, own in given]
        return self._reshape(self.conv2d(x, kernel, bias, *planar, *settings[3:]), *self.shape)

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        moved = self._add("permute", x, sizes=[axis % len(order) for axis in order])
        return replace(moved, shape=[x.shape[axis] for axis in order])

    def transpose(self, x: Value, first: int, second: int) -> Value:
        if (rank := len(x.shape) or len(self.shape)) == 0 or (first - second) % rank == 0:
            return x
        order = list(range(rank))
        order[first], order[second] = order[second], order[first]
        return self._add("permute", x, sizes=order)

    def expand(self, x: Value, *_: Any) -> Value:
        return self._add("expand", x, sizes=self.shape)

    def _part(self, x: Value, dim: int, start: Any, count: Any, step: int = 1) -> Value:
        start = start + x.shape[dim] if statically_known_true(start < 0) else start
        return self._add("slice", x, sizes=[dim % len(x.shape), start, count, step])

    def slice(
        self, x: Value, dim: int = 0, start: Any = 0, end: Any = None, step: int = 1
    ) -> Value:
        return self._part(x, dim, 0 if start is None else start, self.shape[dim], step)

    def narrow(self, x: Value, dim: int, start: Any, count: Any) -> Value:
        return self._part(x, dim, start, count)

    def select(self, x: Value, dim: int, index: int) -> Value:
        return self._reshape(self._part(x, dim, index, 1), *self.shape)

    def split(self, x: Value, _: Any, dim: int = 0) -> list[Value]:
        counts = [part.shape[dim] for part in self.result]
        return [self._part(x, dim, sum(counts[:i]), count) for i, count in enumerate(counts)]

    chunk = split_with_sizes = split

    def cat(self, parts: Sequence[Value], dim: int = 0) -> Value:
        whole, *rest = parts
        for part in rest:
            whole = self._add("concat", whole, part, sizes=[dim % len(self.shape)])
        return whole

    def pad(
        self, x: Value, amounts: Sequence[int], mode: str = "constant", value: Any = 0
    ) -> Value:
        if mode != "constant" or value:
            raise NotImplementedError("padding that is not zeros")
        return self._add("pad", x, sizes=amounts)

    def arange(self, end: Any, **_: Any) -> Value:
        return self._add("arange", sizes=[end])

    def zeros(self, *_: Any, **__: Any) -> Value:
        return self._add("expand", self._nodes.constant(torch.zeros(1)), sizes=self.shape)

    new_zeros = zeros_like = zeros

    getitem = staticmethod(operator.getitem)

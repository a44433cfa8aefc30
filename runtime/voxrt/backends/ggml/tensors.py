"""ggml tensors with NumPy's shapes, and the changes of layout that operators need.

ggml aborts the process on a bad shape, so everything is checked here before ggml sees it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import ggml

MAX_RANK, MAX_ELEMENTS = 4, 2**31 - 1
F32, F16, I32 = ggml.GGML_TYPE_F32, ggml.GGML_TYPE_F16, ggml.GGML_TYPE_I32


def require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(what)


def extents(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape as ggml has it: four axes, the innermost first."""
    require(len(shape) <= MAX_RANK and min(shape, default=1) > 0, f"a tensor of shape {shape}")
    require(math.prod(shape) <= MAX_ELEMENTS, f"a tensor of shape {shape} is too large")
    return (*reversed(shape), 1, 1, 1, 1)[:MAX_RANK]


@dataclass(frozen=True, slots=True)
class Tensor:
    handle: Any
    shape: tuple[int, ...]
    type: int = F32
    source: str = ""
    """The name of the input that it is, if it is one."""


class Layouts:
    def __init__(self, context: Any) -> None:
        self.context = context

    def call(self, function: str, shape: tuple[int, ...], *arguments: Any) -> Tensor:
        """A float result of this shape."""
        extents(shape)
        handles = (a.handle if isinstance(a, Tensor) else a for a in arguments)
        return Tensor(getattr(ggml, f"ggml_{function}")(self.context, *handles), shape)

    def new(self, shape: tuple[int, ...], type: int) -> Tensor:
        return Tensor(ggml.ggml_new_tensor_4d(self.context, type, *extents(shape)), shape, type)

    def dense(self, x: Tensor) -> Tensor:
        require(x.type == F32, "an operator needs floats")
        return x if ggml.ggml_is_contiguous(x.handle) else self.call("cont", x.shape, x)

    def dense_rows(self, x: Tensor) -> Tensor:
        """Contiguous along the last axis at least."""
        strides = x.handle.contents.nb
        return x if x.type == F32 and strides[0] == 4 <= strides[1] else self.dense(x)

    def slots(self, state: Tensor, count: int) -> Tensor:
        """The first slots of keys or values [B, H, C, D]."""
        require(len(state.shape) == 4, "misfit keys")
        return self.sliced(state, 2, 0, count)

    def reshaped(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        require(math.prod(shape) == math.prod(x.shape), f"{x.shape} reshaped to {shape}")
        if extents(shape) == extents(x.shape):
            return replace(x, shape=shape)
        whole = x if x.source else self.dense(x)
        return replace(
            x, handle=self.call("reshape_4d", shape, whole, *extents(shape)).handle, shape=shape
        )

    def permuted(self, x: Tensor, order: tuple[int, ...]) -> Tensor:
        rank = len(x.shape)
        require(sorted(order) == list(range(rank)) and x.type == F32, f"axes ordered {order}")
        places = [rank - 1 - order.index(axis) for axis in reversed(range(rank))]
        shape = tuple(x.shape[axis] for axis in order)
        return self.call("permute", shape, x, *places, *range(rank, MAX_RANK))

    def swapped(self, x: Tensor) -> Tensor:
        """With its last two axes exchanged."""
        rank = len(x.shape)
        require(rank >= 2, "a vector has no axes to swap")
        return self.permuted(x, (*range(rank - 2), rank - 1, rank - 2))

    def sliced(self, x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        require(0 <= axis < len(x.shape) and start >= 0 and step > 0, "a slice that runs backwards")
        require(start + (count - 1) * step < x.shape[axis], f"a slice beyond {x.shape}")
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        if step > 1 and axis == len(x.shape) - 1:  # ggml's views have no step along a row
            column = self.reshaped(x, (*x.shape, 1))
            return self.reshaped(self.sliced(column, axis, start, count, step), shape)
        x = self.dense_rows(x)
        strides, own = list(x.handle.contents.nb), len(shape) - 1 - axis
        offset = start * strides[own]
        strides[own] *= step if count > 1 else 1
        return self.call("view_4d", shape, x, *extents(shape), *strides[1:], offset)

    def repeated(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        require(broadcasts(x.shape, shape), f"{x.shape} broadcast to {shape}")
        if extents(shape) == extents(x.shape):
            return replace(x, shape=shape)
        return self.call("repeat_4d", shape, self.dense(x), *extents(shape))


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return all(n in (1, m) for n, m in zip(extents(shape), extents(to), strict=True))

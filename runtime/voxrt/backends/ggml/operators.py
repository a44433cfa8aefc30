"""What each node of a graph means in ggml. A method takes the node's inputs, sizes, numbers and
names, in that order."""

import math
from dataclasses import replace

import ggml
import numpy as np

from voxrt.backends.ggml.tensors import F16, F32, I32, Layouts, Tensor, broadcasts, extents, require

_UNARY = {"gelu_erf", "gelu", "relu", "silu", "sigmoid", "tanh", "exp", "step", "sqrt", "neg"}


class Operators:
    def __init__(self, layouts: Layouts) -> None:
        self._to = layouts
        self.index_limits: dict[str, int] = {}
        """What the values of each input that is used as indices must stay below."""

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return self._to.reshaped(x, shape)

    def permute(self, x: Tensor, *order: int) -> Tensor:
        return self._to.permuted(x, order)

    def slice(self, x: Tensor, axis: int, start: int, count: int, step: int) -> Tensor:
        return self._to.sliced(x, axis, start, count, step)

    def expand(self, x: Tensor, *shape: int) -> Tensor:
        return self._to.repeated(x, shape)

    def concat(self, a: Tensor, b: Tensor, axis: int) -> Tensor:
        require(0 <= axis < len(a.shape) == len(b.shape), "joined along no axis")
        before, after = a.shape[:axis], a.shape[axis + 1 :]
        require(b.shape == (*before, b.shape[axis], *after), f"{a.shape} joined to {b.shape}")
        shape = (*before, a.shape[axis] + b.shape[axis], *after)
        return self._to.call("concat", shape, *map(self._to.dense_rows, (a, b)), len(after))

    def pad(self, x: Tensor, *amounts: int) -> Tensor:
        """With zeros: before and after the last axis, then the one before it, and so on."""
        require(len(amounts) <= 2 * len(x.shape) and min(amounts, default=0) >= 0, "bad padding")
        every = (*amounts, *[0] * (8 - len(amounts)))
        grown = [n + sum(every[2 * i : 2 * i + 2]) for i, n in enumerate(reversed(x.shape))]
        return self._to.call("pad_ext", tuple(reversed(grown)), self._to.dense(x), *every)

    def arange(self, count: int) -> Tensor:
        require(count <= 2**24, "a range too long for floats")
        return self._to.call("arange", (count,), 0.0, float(count), 1.0)

    def to_float(self, x: Tensor) -> Tensor:
        require(x.type in (F32, I32), "weights cannot be cast")
        return x if x.type == F32 else self._to.call("cast", x.shape, x, F32)

    def unary(self, x: Tensor, name: str) -> Tensor:
        require(name in _UNARY, f"there is no function {name}")
        return self._to.call(name, x.shape, self._to.dense(x))

    def binary(self, a: Tensor, b: Tensor, name: str) -> Tensor:
        require(name in ("add", "sub", "mul", "div"), f"there is no operator {name}")
        shape = np.broadcast_shapes(a.shape, b.shape)
        if extents(b.shape) == extents(shape) != extents(a.shape) and name in ("add", "mul"):
            a, b = b, a
        whole = self._to.repeated(a, shape)
        return self._to.call(name, shape, *map(self._to.dense_rows, (whole, b)))

    def scale(self, x: Tensor, times: float, plus: float) -> Tensor:
        return self._to.call("scale_bias", x.shape, self._to.dense(x), times, plus)

    def norm(self, x: Tensor, epsilon: float, name: str) -> Tensor:
        require(name in ("norm", "rms_norm") and epsilon >= 0, f"there is no {name}")
        return self._to.call(name, x.shape, self._to.dense(x), epsilon)

    def softmax(self, x: Tensor) -> Tensor:
        return self._to.call("soft_max", x.shape, self._to.dense(x))

    def project(self, x: Tensor, weight: Tensor) -> Tensor:
        """x [..., in] by weights [out, in] of any type."""
        require(len(weight.shape) == 2 and x.shape[-1:] == weight.shape[1:], "a misfit weight")
        weight = self._to.dense(weight) if weight.type in (F32, I32) else weight
        rows = self._to.reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))
        shape = (rows.shape[0], weight.shape[0])
        product = self._to.call("mul_mat", shape, weight, self._to.dense(rows))
        return self._to.reshaped(product, (*x.shape[:-1], weight.shape[0]))

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        columns = self._to.dense_rows(self._to.swapped(b))
        require(len(a.shape) >= 2 and a.shape[-1] == b.shape[-2], f"{a.shape} times {b.shape}")
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        whole = self._to.dense(self._to.repeated(a, (*batch, *a.shape[-2:])))
        return self._to.call("mul_mat", (*batch, a.shape[-2], b.shape[-1]), columns, whole)

    def rows(self, table: Tensor, indices: Tensor) -> Tensor:
        """table [..., N, W] at indices [K], as [..., K, W]."""
        require(len(table.shape) >= 2 and len(indices.shape) == 1, "a misfit index")
        self._limit(indices, table.shape[-2])
        if len(table.shape) == 2:
            table = self._to.dense(table) if table.type in (F32, I32) else table
            return self._to.call("get_rows", (*indices.shape, table.shape[1]), table, indices)
        # ggml would want the indices again for each batch, so the batch goes into the rows.
        *batch, count, width = table.shape
        split = self._to.reshaped(table, (math.prod(batch), count, width))
        wide = self._to.reshaped(
            self._to.permuted(split, (1, 0, 2)), (count, width * split.shape[0])
        )
        taken = self._to.reshaped(self.rows(wide, indices), (*indices.shape, split.shape[0], width))
        return self._to.reshaped(
            self._to.permuted(taken, (1, 0, 2)), (*batch, *indices.shape, width)
        )

    def convolve(self, x: Tensor, kernel: Tensor, *settings: int) -> Tensor:
        """x [B, C, H, W]; settings: the stride and the padding of H and W, then the groups."""
        down, across, top, left, groups = settings
        (batch, channels, height, width), (outs, ins, tall, wide) = x.shape, kernel.shape
        depthwise = groups > 1
        require(
            (ins, outs, groups) == ((1, channels, channels) if depthwise else (channels, outs, 1)),
            "a misfit kernel",
        )
        require(
            0 < min(down, across) <= max(down, across) < 64
            and 0 <= top < tall
            and 0 <= left < wide,
            "a bad stride or padding",
        )
        shape = (
            batch,
            outs,
            (height + 2 * top - tall) // down + 1,
            (width + 2 * left - wide) // across + 1,
        )
        function = "conv_2d_dw_direct" if depthwise else "conv_2d_direct"
        operands = map(self._to.dense, (kernel, x))
        return self._to.call(function, shape, *operands, across, down, left, top, 1, 1)

    def mask(self, bias: Tensor, *shape: int) -> Tensor:
        """A bias [B or 1, H or 1, Q, T] as `attend` takes it."""
        whole = self._to.dense(self._to.repeated(bias, shape))
        return replace(self._to.call("cast", shape, whole, F16), type=F16)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, *mask: Tensor) -> Tensor:
        """query [B, H, Q, D]; keys and values [B, H / group, T, D], of which the mask covers the
        first. Returns [B, Q, H, D]."""
        (batch, heads, count, size), (_, shared, slots, _) = query.shape, keys.shape
        require(keys.shape == values.shape == (batch, shared, slots, size), "misfit keys")
        require(heads % shared == 0 and len(mask) <= 1, "misfit heads")
        for bias in mask:
            require(bias.type == F16 and ggml.ggml_is_contiguous(bias.handle), "not a mask")
            require(len(bias.shape) == 4 and bias.shape[2] == count, "a misfit mask")
            require(broadcasts(bias.shape[:2], (batch, heads)), "a misfit mask")
            slots = bias.shape[3]
        held = (self._to.slots(x, slots) for x in (keys, values))
        operands = self._to.dense_rows(query), *held, mask[0] if mask else None
        shape = (batch, count, heads, size)
        mixed = self._to.call("flash_attn_ext", shape, *operands, size**-0.5, 0.0, 0.0)
        ggml.ggml_flash_attn_ext_set_prec(mixed.handle, ggml.GGML_PREC_F32)
        return mixed

    def write(self, state: Tensor, new: Tensor, slots: Tensor) -> Tensor:
        """Put new [B, H, Q, D] into the slots [B, Q] of state [B, H, C, D], and return that."""
        batch, heads, capacity, size = state.shape
        require(
            slots.shape[:1] == (batch,) and new.shape == (batch, heads, *slots.shape[1:], size),
            "misfit keys",
        )
        require(state.type == F32 and ggml.ggml_is_contiguous(state.handle), "not a state")
        self._limit(slots, capacity)
        indices = self._to.reshaped(slots, (batch, 1, new.shape[2]))
        return self._to.call("set_rows", state.shape, state, self._to.dense_rows(new), indices)

    def fill(self, state: Tensor, new: Tensor) -> Tensor:
        """Put new [B, H, T, D] into the first slots of state."""
        require(len(new.shape) == 4, "misfit keys")
        start = self._to.slots(state, new.shape[2])
        require(start.shape == new.shape, "misfit keys")
        return self._to.call("cpy", new.shape, self._to.dense_rows(new), start)

    def scores(self, query: Tensor, keys: Tensor, slots: int) -> Tensor:
        """query [B, H, Q, D] times the first keys [B, H, C, D], as [B, H, Q, slots]."""
        batch, heads, count, size = query.shape
        held = self._to.slots(keys, slots)
        require(held.shape == (batch, heads, slots, size), "misfit keys")
        return self._to.call("mul_mat", (batch, heads, count, slots), held, self._to.dense(query))

    def gate(self, x: Tensor) -> Tensor:
        require(x.shape and x.shape[-1] % 2 == 0, "an odd width has no halves")
        return self._to.call("swiglu", (*x.shape[:-1], x.shape[-1] // 2), self._to.dense(x))

    def _limit(self, indices: Tensor, stop: int) -> None:
        require(indices.type == I32 and indices.source, "indices must be an input of the graph")
        self.index_limits[indices.source] = min(self.index_limits.get(indices.source, stop), stop)

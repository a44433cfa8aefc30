"""A module of the user's own: named tensors in, named tensors out."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from voxrt.arrays import Array, Floats, Ints, Tensors
from voxrt.backends import Backend
from voxrt.errors import OptionError
from voxrt.manifest import GraphInfo
from voxrt.timing import stage

GRAPH = "forward"


class OwnGraph:
    def __init__(self, info: GraphInfo, backend: Backend) -> None:
        self._info, self._backend = info, backend

    def run(self, in_order: Sequence[ArrayLike], named: Mapping[str, ArrayLike]) -> Tensors:
        given = dict(zip(self._info.inputs, in_order, strict=False)) | dict(named)
        if given.keys() != self._info.inputs.keys() or len(in_order) + len(named) != len(given):
            raise OptionError(f"this model takes {', '.join(self._info.inputs)}, once each")
        inputs = {name: self._typed(name, values) for name, values in given.items()}
        with stage("run"):
            return self._backend.run(GRAPH, inputs)

    def logits(self, tokens: Ints) -> Floats:
        """Of a language model: [Q] to [Q, V]. It is causal, so padding is inert."""
        (length,) = (info.shape[1] for info in self._info.inputs.values())
        padding = length - len(tokens) if isinstance(length, int) else 0
        logits: Floats = next(iter(self.run([np.pad(tokens, (0, padding))[None]], {}).values()))[0]
        return logits

    def _typed(self, name: str, values: ArrayLike) -> Array:
        array, wanted = np.asarray(values), self._info.inputs[name].dtype
        if not np.can_cast(array.dtype, wanted, "same_kind"):
            raise OptionError(f"{name} is {array.dtype}, and this model takes {wanted}")
        return array.astype(wanted, copy=False)

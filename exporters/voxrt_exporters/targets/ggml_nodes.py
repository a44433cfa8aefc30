"""Builds the list of nodes that a GGUF file holds, with sizes in terms of the graph's axes."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import sympy
import torch

from voxrt.arrays import Array
from voxrt.backends.ggml.graph import Graph, Node, Size
from voxrt.errors import ExportError


@dataclass(frozen=True)
class Value:
    """The result of a node."""

    index: int
    shape: Sequence[Any] = ()


class Nodes:
    def __init__(self, axes: Mapping[Any, str], constants: dict[str, Array]) -> None:
        """axes: the name for each of the tracer's symbols. constants: gains the small weights."""
        self._axes, self._constants = axes, constants
        self._nodes: list[Node] = []
        self._known: dict[bytes, int] = {}

    def add(
        self,
        op: str,
        *inputs: Value,
        sizes: Sequence[Any] = (),
        numbers: Sequence[float] = (),
        names: Sequence[str] = (),
    ) -> Value:
        """A node that the graph has already is not added again."""
        indices, own = [x.index for x in inputs], [self._size(size) for size in sizes]
        node = Node(op, indices, own, list(map(float, numbers)), list(names))
        index = self._known.setdefault(msgspec.json.encode(node), len(self._nodes))
        if index == len(self._nodes):
            self._nodes.append(node)
        return Value(index)

    def constant(self, tensor: torch.Tensor) -> Value:
        array = tensor.detach().float().contiguous().numpy()
        name = "constant" + hashlib.sha256(array.tobytes()).hexdigest()[:32]
        self._constants[name] = array.reshape(-1)
        return Value(self.add("weight", sizes=array.shape, names=[name]).index, array.shape)

    def input_name(self, value: Value) -> str:
        node = self._nodes[value.index]
        if node.op != "input":
            raise ExportError("ggml needs a cache's slots and bias to be inputs of the graph")
        return node.names[0]

    def graph(self, outputs: Mapping[str, Value], writes: Sequence[Value]) -> Graph:
        """Without the nodes that no result depends on."""
        needed = {value.index for value in (*outputs.values(), *writes)}
        for index in reversed(range(len(self._nodes))):
            if index in needed:
                needed.update(self._nodes[index].inputs)
        place = {old: new for new, old in enumerate(sorted(needed))}
        nodes = [self._nodes[old] for old in place]
        return Graph(
            [msgspec.structs.replace(n, inputs=[place[i] for i in n.inputs]) for n in nodes],
            {name: place[value.index] for name, value in outputs.items()},
            [place[value.index] for value in writes],
        )

    def _size(self, size: Any) -> Size:
        terms: Size = []
        for term in sympy.Add.make_args(sympy.expand(expression(size))):
            times, rest = term.as_coeff_Mul()
            powers = {} if rest == 1 else rest.as_powers_dict()
            if not times.is_integer or not powers.keys() <= self._axes.keys():
                raise ExportError(f"ggml cannot have a size of {size}; choose another target")
            terms.append((int(times), [self._axes[s] for s, n in powers.items() for _ in range(n)]))
        return terms


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)

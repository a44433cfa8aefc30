"""The graphs that a voxrt GGUF file holds beside its weights. Axes are in NumPy's order."""

import math
from collections.abc import Mapping
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

GRAPHS_KEY = "voxrt.graphs"
"""The GGUF metadata that holds them by name, as JSON."""
MAX_NODES = 50_000

Size: TypeAlias = list[tuple[int, Annotated[list[str], Meta(max_length=4)]]]
"""A sum of terms, each a number times the lengths of some named axes."""


class Node(Struct, frozen=True, array_like=True, omit_defaults=True):
    op: str
    """A method of `operators.Operators`, or a source: "input", "visible", "weight" or "state"."""
    inputs: list[Annotated[int, Meta(ge=0)]] = []
    """Earlier nodes."""
    sizes: list[Size] = []
    numbers: list[float] = []
    names: list[str] = []


class Graph(Struct, frozen=True):
    nodes: Annotated[list[Node], Meta(max_length=MAX_NODES)]
    outputs: dict[str, Annotated[int, Meta(ge=0)]]
    writes: list[Annotated[int, Meta(ge=0)]] = []
    """Nodes that must run because they change state."""


def evaluate(size: Size, lengths: Mapping[str, int]) -> int:
    return sum(times * math.prod(lengths[axis] for axis in axes) for times, axes in size)

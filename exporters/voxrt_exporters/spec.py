"""What a family hands to a target: graphs that know no format."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from voxrt.arrays import Floats
from voxrt.backends import Backend
from voxrt.bundle import Bundle
from voxrt.manifest import BATCH_AXIS, GraphInfo, Pipeline, StateInfo, TensorInfo
from voxrt_exporters.attention import StateTensor
from voxrt_exporters.rounding import Scheme


@dataclass(frozen=True)
class Axis:
    """An axis whose length varies from run to run."""

    name: str
    example: int
    longest: int
    multiple: int = 1
    """The tensor's length along it is this many times the axis."""

    def __str__(self) -> str:
        return self.name if self.multiple == 1 else f"{self.multiple}*{self.name}"


@dataclass(frozen=True)
class Input:
    example: Tensor
    axes: dict[int, Axis]
    below: int | Axis | None = None
    """For indices, what they must stay below."""

    @classmethod
    def of(cls, dtype: torch.dtype, *shape: int | Axis, below: int | Axis | None = None) -> "Input":
        sizes = [n.example * n.multiple if isinstance(n, Axis) else n for n in shape]
        axes = {index: n for index, n in enumerate(shape) if isinstance(n, Axis)}
        return cls(torch.zeros(sizes, dtype=dtype), axes, below)

    @property
    def info(self) -> TensorInfo:
        shape = [
            str(self.axes[i]) if i in self.axes else n for i, n in enumerate(self.example.shape)
        ]
        below = str(self.below) if isinstance(self.below, Axis) else self.below
        return TensorInfo("float32" if self.example.is_floating_point() else "int64", shape, below)


@dataclass(frozen=True)
class Lowered:
    """Where a target wrote a graph."""

    file: str
    delegates: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class GraphSpec:
    module: nn.Module
    """Takes the inputs by name, and returns a tuple in the order of `outputs`."""
    inputs: dict[str, Input]
    outputs: dict[str, TensorInfo]
    uses: Sequence[StateTensor] = ()
    fills: Sequence[StateTensor] = ()

    @property
    def axes(self) -> dict[str, Axis]:
        return {axis.name: axis for x in self.inputs.values() for axis in x.axes.values()}

    @property
    def batch(self) -> Axis | None:
        """The axis of rows, if the graph takes several. Each row, and each token of a row, must
        then come out the same whatever runs with it."""
        return self.axes.get(BATCH_AXIS)

    def info(self, lowered: Lowered) -> GraphInfo:
        return GraphInfo(
            lowered.file,
            {name: tensor.info for name, tensor in self.inputs.items()},
            self.outputs,
            {name: axis.longest for name, axis in self.axes.items()},
            [state.name for state in self.uses],
            [state.name for state in self.fills],
            lowered.delegates,
        )


Graphs = dict[str, GraphSpec]


def state_layout(graphs: Graphs) -> dict[str, StateInfo]:
    return {s.name: s.info for graph in graphs.values() for s in (*graph.uses, *graph.fills)}


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """What only some families or targets take. `voxrt_exporters.export` documents the fields."""

    context: int | None = None
    audio_context: int | None = None


class Family(Protocol):
    """A checkpoint, read."""

    options: ClassVar[Collection[str]]
    """Which of the ExportOptions it takes."""
    pipeline: Pipeline
    graphs: Graphs
    parity_method: str

    def __init__(self, checkpoint: Path, bundle: Path, options: ExportOptions) -> None:
        """Writes into the bundle's folder all the files that are not graphs."""

    def calibrate(self, backend: Backend) -> None:
        """Run the graphs on typical input, as the pipeline would."""

    def probe(self, backend: Backend) -> Floats:
        """Logits [positions, V] for fixed input that calibration has not seen."""

    def reference(self) -> Floats:
        """What `probe` should give, from the source model's own code. Call it first, once."""


@dataclass(frozen=True)
class Target:
    """The TARGET of a module in voxrt_exporters.targets."""

    schemes: dict[str, Scheme]
    """By precision. The first is the default."""
    lower: Callable[[Graphs, Path, Scheme], dict[str, Lowered]]
    """Writes the graphs into a folder. They no longer run in torch afterwards."""
    evaluator: Callable[[Bundle], Backend] | None = None
    """Computes what the saved graphs would, on a machine that their engine does not exist for."""

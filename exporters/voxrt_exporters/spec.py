"""What a family hands to a target: graphs that know no format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from voxrt.arrays import Floats
from voxrt.backends import Backend
from voxrt.bundle import Bundle
from voxrt.errors import ExportError
from voxrt.manifest import (
    BATCH_AXIS,
    STEP_AXIS,
    WANTED_AXIS,
    GraphInfo,
    Pipeline,
    StateInfo,
    TensorInfo,
)
from voxrt_exporters.attention import StateTensor
from voxrt_exporters.distances import LOGITS, Distance
from voxrt_exporters.rounding import Scheme


def type_name(tensor: Tensor) -> Any:
    if (name := str(tensor.dtype).removeprefix("torch.")) not in (
        "float32",
        "int32",
        "int64",
        "bool",
    ):
        raise ExportError(f"inputs and outputs must be float32, int32, int64 or bool, not {name}")
    return name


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
    padding: float = 0

    @classmethod
    def of(
        cls,
        dtype: torch.dtype,
        *shape: int | Axis,
        below: int | Axis | None = None,
        padding: float = 0,
    ) -> "Input":
        sizes = [n.example * n.multiple if isinstance(n, Axis) else n for n in shape]
        axes = {index: n for index, n in enumerate(shape) if isinstance(n, Axis)}
        return cls(torch.zeros(sizes, dtype=dtype), axes, below, padding)

    @property
    def info(self) -> TensorInfo:
        shape = [
            str(self.axes[i]) if i in self.axes else n for i, n in enumerate(self.example.shape)
        ]
        below = str(self.below) if isinstance(self.below, Axis) else self.below
        return TensorInfo(type_name(self.example), shape, below, self.padding)


@dataclass(frozen=True)
class Lowered:
    """Where a target wrote a graph."""

    file: str
    delegates: dict[str, int] = field(default_factory=dict)
    sized: bool = False
    """Whether it is there in each of its fixed sizes."""


@dataclass(frozen=True)
class GraphSpec:
    module: nn.Module
    """Takes the inputs by name, and returns a tuple in the order of `outputs`."""
    inputs: dict[str, Input]
    outputs: dict[str, TensorInfo]
    uses: Sequence[StateTensor] = ()
    fills: Sequence[StateTensor] = ()
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)
    """For targets with fixed shapes: the axes' lengths in each form, the smallest first, for one
    row. Empty if padding its inputs would change its result."""
    sensitive: bool = False
    """Like a language model: a few activations are thousands of times the rest, and
    unlikely tokens matter too."""
    spectral: bool = False
    """It starts with a power spectrum, which has more range than fp16 until its first logarithm."""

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
            self.sizes if lowered.sized else {},
        )


Graphs = dict[str, GraphSpec]


def step_sizes(tokens: int, wanted: int, **more: int) -> dict[str, dict[str, int]]:
    """A decoder's fixed sizes. More tokens than these take several runs."""
    return {
        "decode": {STEP_AXIS: 1, WANTED_AXIS: 1, **more},
        "prefill": {STEP_AXIS: tokens, WANTED_AXIS: wanted, **more},
    }


def state_layout(graphs: Graphs) -> dict[str, StateInfo]:
    return {s.name: s.info for graph in graphs.values() for s in (*graph.uses, *graph.fills)}


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """What only some families or targets take. `voxrt_exporters.export` documents the fields."""

    context: int | None = None
    audio_context: int | None = None
    tower: str | None = None
    calibration: Sequence[Path] | None = None
    soc: str | None = None
    qnn_back_end: str | None = None
    example_inputs: Any = None
    dynamic_axes: Mapping[str, Mapping[int, int]] | None = None
    tokenizer: Any = None


class Family(ABC):
    """A source model, read. A constructor takes the source, the bundle's folder and the options,
    and writes into that folder all the files that are not graphs."""

    options: ClassVar[Collection[str]] = ()
    """Which of the ExportOptions it takes."""
    float_by_default: ClassVar[bool] = False
    """Where quantization is no safe default, because it has not been tried on real weights."""
    distance: Distance = LOGITS
    parity_method: str
    pipeline: Pipeline
    graphs: Graphs

    @abstractmethod
    def __init__(self, source: Any, bundle: Path, options: ExportOptions) -> None: ...

    def accept(self, scheme: Scheme) -> None:  # noqa: B027 (optional)
        """Refuse a way of computing whose loss the parity check could not see."""

    @abstractmethod
    def calibrate(self, backend: Backend) -> None:
        """Run the graphs on typical input, as the pipeline would."""

    @abstractmethod
    def probe(self, backend: Backend) -> Floats:
        """Results, for `distance` to measure, of fixed input that calibration has not seen."""

    @abstractmethod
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
    options: Collection[str] = ()
    """Which of the ExportOptions it takes."""
    configured: Callable[[ExportOptions], "Target"] | None = None
    """The target as those options make it."""
    settings: dict[str, str] = field(default_factory=dict)
    """For the manifest, and from there for the backend."""
    fixed_shapes: bool = False
    only_half: bool = False
    """It cannot keep a part of a graph in fp32."""

    def objection(self, graph: GraphSpec) -> str | None:
        """Why it cannot take a graph, as far as that is known before any work."""
        if self.fixed_shapes and not graph.sizes:
            return "it needs fixed shapes, and padding would change the result"
        if self.only_half and graph.spectral:
            return "it computes in fp16, which cannot hold a power spectrum"
        return None

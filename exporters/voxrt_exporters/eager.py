"""A backend that runs graph specs in torch, so the runtime's own pipeline code can drive
calibration and the parity check."""

import torch

from voxrt.arrays import Tensors
from voxrt.backends import OpTime
from voxrt.backends.host_state import HostState
from voxrt_exporters.spec import Graphs, Lowered, state_layout


class EagerBackend:
    description = f"torch {torch.__version__}"

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs

    def run(self, graph: str, inputs: Tensors) -> Tensors:
        spec = self.graphs[graph]
        with torch.no_grad():
            outputs = spec.module(**{name: torch.from_numpy(x) for name, x in inputs.items()})
        return {name: x.numpy() for name, x in zip(spec.outputs, outputs, strict=True)}

    def new_state(self, rows: int) -> "EagerState":
        return EagerState(self, rows)

    def op_times(self) -> list[OpTime]:
        return []


class EagerState(HostState):
    def __init__(self, backend: EagerBackend, rows: int) -> None:
        infos = {name: graph.info(Lowered("")) for name, graph in backend.graphs.items()}
        super().__init__(state_layout(backend.graphs), infos, rows)
        self._backend = backend

    def run(self, graph: str, inputs: Tensors, rows: range) -> Tensors:
        spec = self._backend.graphs[graph]
        for state in spec.uses:
            state.value = torch.from_numpy(self.arrays[state.name][rows.start : rows.stop])
        outputs = self._backend.run(graph, inputs)
        for state in spec.fills:
            self.fill(state.name, rows, state.value.numpy())
        return outputs

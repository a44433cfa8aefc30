"""For engines whose graphs take one row at a time."""

from collections.abc import Callable

import numpy as np

from voxrt.arrays import Tensors
from voxrt.manifest import BATCH_AXIS, GraphInfo


def row_by_row(
    graph: GraphInfo, inputs: Tensors, run: Callable[[int, Tensors], Tensors]
) -> Tensors:
    """Call `run` with each row's index and inputs, and join the results."""
    batched = [name for name, info in graph.inputs.items() if info.shape[:1] == [BATCH_AXIS]]
    if not batched or len(inputs[batched[0]]) == 1:
        return run(0, inputs)
    results = [
        run(row, inputs | {name: inputs[name][row : row + 1] for name in batched})
        for row in range(len(inputs[batched[0]]))
    ]
    return {name: np.concatenate([result[name] for result in results]) for name in graph.outputs}

from collections.abc import Sequence

from voxrt.arrays import Array

class Method:
    def __init__(
        self,
        path: str,
        data_paths: Sequence[str],
        name: str,
        state: Sequence[str],
        threads: int,
        time_ops: bool,
    ) -> None: ...
    def run(self, inputs: Sequence[Array], state: Sequence[Array]) -> list[Array]: ...
    def op_times(self) -> dict[str, tuple[int, float]]: ...

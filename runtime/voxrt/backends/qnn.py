"""The QNN backend: context binaries, through ONNX Runtime's QNN execution provider. No operator
may fall back on the CPU. On x86, Qualcomm's library emulates the processor, slowly."""

import functools
import platform
import threading
from importlib import metadata
from pathlib import Path
from typing import Any

from voxrt.arrays import Tensors
from voxrt.backends import EngineOptions, choose_provider, reporting
from voxrt.backends.fixed import FixedBackend, Row
from voxrt.backends.onnx import FATAL_ONLY, ort
from voxrt.bundle import Bundle
from voxrt.errors import BackendError
from voxrt.muting import muted

import onnxruntime_qnn as qnn  # isort: skip (only once telemetry is off)


def file_of(graph: str, size: str) -> str:
    return f"{graph}_{size}.onnx"


def back_ends() -> dict[str, str]:
    """The libraries that the package has for this machine, the Hexagon processor's first."""
    paths = {
        "htp": qnn.get_qnn_htp_path(),
        "gpu": qnn.get_qnn_gpu_path(),
        "cpu": qnn.get_qnn_cpu_path(),
    }
    return {name: path for name, path in paths.items() if Path(path).is_file()}


@functools.cache
def _devices() -> list[Any]:
    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]


def open_session(path: Path, provider: dict[str, str], config: dict[str, str]) -> Any:
    if not _devices():
        raise BackendError("QNN found no device here")
    settings = ort.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = FATAL_ONLY, 1
    for key, value in {"session.disable_cpu_ep_fallback": "1", **config}.items():
        settings.add_session_config_entry(key, value)
    settings.add_provider_for_devices(_devices(), provider)
    with muted(1, 2):  # the emulator announces itself
        return ort.InferenceSession(path, settings, enable_fallback=False)


class QnnBackend(FixedBackend):
    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        super().__init__(bundle.manifest)
        self._bundle, self._settings = bundle, dict(bundle.manifest.target_settings)
        built_for = self._settings.pop("back_end", "htp")
        choose_provider("this qnn bundle", options.provider, {built_for: built_for})
        self._settings["backend_path"] = choose_provider("onnxruntime-qnn", built_for, back_ends())
        self._sessions: dict[str, Any] = {}
        self._turn = threading.Lock()
        emulated = ", emulated on x86" * (platform.machine().lower() in ("x86_64", "amd64"))
        self.description = (
            f"onnxruntime-qnn {metadata.version('onnxruntime-qnn')}, {built_for}{emulated}"
        )

    def run_size(self, graph: str, size: str, inputs: Tensors, state: Row) -> Tensors:
        file = file_of(graph, size)
        with self._turn, reporting(f"QNN could not run {file}"):
            # Each size has its own copy of the weights, so it is loaded only if it is used.
            if (session := self._sessions.get(file)) is None:
                session = self._sessions[file] = open_session(
                    self._bundle.path(file), self._settings, {}
                )
            given = {x.name: (inputs | state.whole)[x.name] for x in session.get_inputs()}
            names = [output.name for output in session.get_outputs()]
            return dict(zip(names, session.run(names, given), strict=True))

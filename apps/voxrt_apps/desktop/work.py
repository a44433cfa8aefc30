"""All of the window's use of voxrt. Work runs on other threads, and comes back as Qt signals."""

import threading
from collections.abc import Callable

from PySide6.QtCore import QObject, Signal

import voxrt


class Work(QObject):
    heard = Signal(object)
    """An event of the listener's, or a Segment of a file."""
    advanced = Signal(float)
    """The share of a file that is done."""
    failed = Signal(str)
    """Why the text falls short."""
    finished = Signal()

    def __init__(self, load: Callable[[str], voxrt.Model]) -> None:
        super().__init__()
        self._load = load
        self._loaded: dict[str, voxrt.Model] = {}
        self._thread: threading.Thread | None = None
        self.stop: Callable[[], None] = lambda: None
        """Ends the job that is running, which keeps its text so far."""

    def listen(self, model: str, device: str | None) -> None:
        try:
            listener = voxrt.Listener(lambda: self._model(model), device=device)
            listener.start()
        except voxrt.MicrophoneError as error:
            self.failed.emit(str(error))
            self.finished.emit()
            return

        def job() -> None:
            for event in listener:
                self.heard.emit(event)

        self._start(job, listener.stop)

    def transcribe(self, model: str, path: str) -> None:
        cancel = voxrt.Cancel()

        def progress(done_s: float, whole_s: float | None) -> None:
            self.advanced.emit(done_s / whole_s if whole_s else 0.0)

        def job() -> None:
            for segment in self._model(model).segments(path, progress=progress, cancel=cancel):
                self.heard.emit(segment)
            if cancel.is_set():
                self.failed.emit("Cancelled; this is the text so far")

        self._start(job, cancel.set)

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _model(self, name: str) -> voxrt.Model:
        if name not in self._loaded:
            self._loaded.clear()  # only one is kept in memory
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def _start(self, job: Callable[[], None], stop: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except Exception as error:
                self.failed.emit(str(error) or type(error).__name__)
            finally:
                self.finished.emit()

        self.stop, self._thread = stop, threading.Thread(target=run, daemon=True)
        self._thread.start()

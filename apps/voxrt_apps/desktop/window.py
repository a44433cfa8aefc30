"""The window: its controls, and what they do."""

import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6 import QtWidgets as Widgets
from PySide6.QtCore import QSaveFile, Qt
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent

import voxrt
from voxrt.catalog import speech_bundles
from voxrt_apps.captions import meter_share
from voxrt_apps.desktop.text_view import TextView
from voxrt_apps.desktop.work import Work

_FORMATS = {"Text (*.txt)": "text", "Subtitles (*.srt)": "srt", "Web subtitles (*.vtt)": "vtt"}
_Answer = Widgets.QMessageBox.StandardButton


class Window(Widgets.QWidget):
    def __init__(self, model: str, load: Callable[[str], voxrt.Model]) -> None:
        super().__init__(windowTitle="voxrt captions", acceptDrops=True)
        self.models, self.devices = Widgets.QComboBox(), Widgets.QComboBox()
        self.models.addItems(list(dict.fromkeys([model, *speech_bundles()])))
        self.devices.addItem("Default microphone")
        for device in voxrt.devices():
            self.devices.addItem(device.name, device.name)
        self.text, self.status = (
            TextView(),
            Widgets.QLabel(textFormat=Qt.TextFormat.PlainText, wordWrap=True),
        )
        self.meter, self.progress = Widgets.QProgressBar(textVisible=False), Widgets.QProgressBar()
        self.meter.setMaximumHeight(8)
        self.listen_button = _button("Listen", self.listen)
        self.open_button = _button("Open…", self._choose_file)
        self.stop_button = _button("Stop", lambda: self.work.stop())
        self.copy_button = _button("Copy", self.copy)

        top, bottom = Widgets.QHBoxLayout(), Widgets.QHBoxLayout()
        top.addWidget(self.models, 1)
        top.addWidget(self.devices, 2)
        for button in (self.listen_button, self.open_button, self.stop_button):
            top.addWidget(button)
        bottom.addWidget(self.status, 1)
        for widget in (self.progress, self.copy_button, _button("Save…", self._choose_output)):
            bottom.addWidget(widget)
        layout = Widgets.QVBoxLayout(self)
        layout.addLayout(top)
        layout.addWidget(self.meter)
        layout.addWidget(self.text)
        layout.addLayout(bottom)
        self.resize(760, 380)

        self.work, self.busy, self._unsaved, self._outcome = Work(load), False, False, ""
        self.work.heard.connect(self._show)
        self.work.advanced.connect(self._advance)
        self.work.failed.connect(self._fail)
        self.work.finished.connect(self._finish)
        self._finish()

    def listen(self) -> None:
        if self._begin("Loading the model; go ahead and speak", "Stop"):
            self.work.listen(self.models.currentText(), self.devices.currentData())

    def transcribe(self, path: str) -> None:
        if self._begin(f"Transcribing {Path(path).name}", "Cancel"):
            self.progress.show()
            self.work.transcribe(self.models.currentText(), path)

    def copy(self) -> None:
        Widgets.QApplication.clipboard().setText(self.text.committed())
        self._unsaved = False

    def save(self, path: str, form: str) -> None:
        file = QSaveFile(path)  # which replaces an old file only once the new one is whole
        file.open(QSaveFile.OpenModeFlag.WriteOnly)
        file.write(voxrt.format_transcript(self.text.transcript(), form).encode())
        self._unsaved = not file.commit()
        self.status.setText(
            f"Could not save: {file.errorString()}" if self._unsaved else f"Saved {path}"
        )

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        urls = event.mimeData().urls()
        if len(urls) == 1 and urls[0].isLocalFile() and not self.busy:
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent) -> None:
        self.transcribe(event.mimeData().urls()[0].toLocalFile())

    def closeEvent(self, event: QCloseEvent) -> None:
        event.setAccepted(self._may_discard())
        if event.isAccepted():
            self.work.stop()
            self.work.wait()

    def _may_discard(self) -> bool:
        if not self._unsaved:
            return True
        question = "This text has not been saved or copied. Discard it?"
        choices = _Answer.Discard | _Answer.Cancel
        return Widgets.QMessageBox.question(self, "voxrt", question, choices) == _Answer.Discard

    def _begin(self, status: str, stop_label: str) -> bool:
        if not self._may_discard():
            return False
        self.text.reset()
        self._unsaved, self._outcome = False, ""
        self.status.setText(status)
        self.stop_button.setText(stop_label)
        self._set_busy(True)
        return True

    def _finish(self) -> None:
        self.status.setText(self._outcome)
        self._set_busy(False)
        self.progress.hide()
        self.progress.setValue(0)
        self.meter.setValue(0)

    def _set_busy(self, busy: bool) -> None:
        self.busy = busy
        self.stop_button.setEnabled(busy)
        for widget in (self.models, self.devices, self.listen_button, self.open_button):
            widget.setEnabled(not busy)

    def _show(self, event: voxrt.Event | voxrt.Segment) -> None:
        match event:
            case voxrt.Update() | voxrt.Segment():
                self.text.add(event)
                self._unsaved |= isinstance(event, voxrt.Segment) or bool(event.committed)
            case voxrt.Level(peak):
                self.meter.setValue(round(100 * meter_share(peak)))
            case voxrt.Ready() | voxrt.DeviceBack() | voxrt.SpeechEnd():
                self.status.setText(self._outcome or "Listening")
            case voxrt.DeviceLost(message):
                self.status.setText(message)
            case voxrt.Overload(lag_s, dropped_s):
                if dropped_s:
                    self._outcome = "Some audio was lost; try a smaller model"
                self.status.setText(self._outcome or f"{lag_s:.0f} s behind; try a smaller model")

    def _advance(self, share: float) -> None:
        self.progress.setValue(round(100 * share))

    def _fail(self, message: str) -> None:
        self._outcome = message

    def _choose_file(self) -> None:
        if path := Widgets.QFileDialog.getOpenFileName(self, "Transcribe a recording")[0]:
            self.transcribe(path)

    def _choose_output(self) -> None:
        path, kind = Widgets.QFileDialog.getSaveFileName(self, "Save", filter=";;".join(_FORMATS))
        if path:
            by_name = _FORMATS.get(
                next((k for k in _FORMATS if k.endswith(f"*{Path(path).suffix})")), "")
            )
            self.save(path, by_name or _FORMATS[kind])


def _button(label: str, action: Callable[[], None]) -> Widgets.QPushButton:
    button = Widgets.QPushButton(label)
    button.clicked.connect(action)
    return button


def main(model: str, file: str | None, threads: int | None, provider: str | None) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Qt's loop would sit on a KeyboardInterrupt
    application = Widgets.QApplication(["voxrt"])
    window = Window(model, partial(voxrt.load, threads=threads, provider=provider))
    window.show()
    if file:
        window.transcribe(file)
    return application.exec()

"""The captions window, on a real X server with the virtual microphone."""

import os
import shutil
import subprocess
import time

import pytest
import soundfile

import voxrt
from material import (
    LIGHTS,
    LIGHTS_WORDS,
    RIVER,
    SAMPLE_WORDS,
    assert_refused,
    join,
    run,
    silence,
    words,
)

pytest.importorskip("PySide6")


@pytest.fixture(scope="module")
def application():
    if not shutil.which("Xvfb"):
        pytest.skip("needs Xvfb")
    from PySide6.QtWidgets import QApplication

    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-terminate"]
    screen = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    # It ends by itself when this process does. Qt would exit if it went first.
    return QApplication(
        ["test", "-platform", "xcb", "-display", f":{screen.stdout.readline().strip()}"]
    )


@pytest.fixture
def window(server, application, model):
    from voxrt_apps.desktop.window import Window

    shown = Window("whisper-base", lambda _: model)
    shown.show()
    yield shown
    shown.copy()
    assert shown.close()


def wait(application, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        application.processEvents()
        time.sleep(0.005)


def drop(application, window, path):
    from PySide6.QtCore import QMimeData, QPoint, QPointF, Qt, QUrl
    from PySide6.QtGui import QDragEnterEvent, QDropEvent

    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(str(path))])
    rest = Qt.DropAction.CopyAction, data, Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
    application.sendEvent(window, QDragEnterEvent(QPoint(9, 9), *rest))
    application.sendEvent(window, QDropEvent(QPointF(9, 9), *rest))


def test_live_captions_are_shown_copied_and_saved(application, window, server, tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    window.devices.setCurrentIndex(window.devices.findText("Monitor of Virtual"))
    window.listen_button.click()
    levels, guesses = [], []
    with ThreadPoolExecutor(1) as pool:
        speaking = pool.submit(server.say, LIGHTS)

        def watch():
            levels.append(window.meter.value())
            guesses.append(window.text.toPlainText().strip() != window.text.committed())
            return speaking.done()

        wait(application, watch)
    window.stop_button.click()
    wait(application, lambda: not window.busy)
    assert max(levels) > 60 and any(guesses) and words(window.text.toPlainText()) == LIGHTS_WORDS
    window.copy_button.click()
    assert words(application.clipboard().text()) == LIGHTS_WORDS
    window.save(str(tmp_path / "a.srt"), "srt")
    assert words((tmp_path / "a.srt").read_text().split("\n", 2)[2]) == LIGHTS_WORDS
    window.save(str(tmp_path / "no" / "a.txt"), "text")
    assert "Could not save" in window.status.text()


def test_dropped_files_are_transcribed_cancelled_or_explained(
    application, window, tmp_path, monkeypatch
):
    (bad := tmp_path / "<b>bad.wav").write_text("no")
    drop(application, window, bad)
    wait(application, lambda: not window.busy)
    assert "<b>bad.wav: this is not audio" in window.status.text()
    drop(application, window, voxrt.SAMPLE)
    wait(application, lambda: not window.busy)
    assert words(window.text.committed()) == SAMPLE_WORDS

    from PySide6.QtWidgets import QMessageBox

    soundfile.write(long := tmp_path / "long.wav", join(*[RIVER, silence(3)] * 100), 16000)
    for answer in (QMessageBox.StandardButton.Cancel, QMessageBox.StandardButton.Discard):
        assert words(window.text.committed()) == SAMPLE_WORDS  # unsaved, so it asks first
        monkeypatch.setattr(QMessageBox, "question", lambda *_, answer=answer: answer)
        drop(application, window, long)
    wait(application, lambda: window.progress.value() > 0 and window.text.committed())
    window.stop_button.click()
    wait(application, lambda: not window.busy)
    assert (
        1 <= window.text.committed().count("old mill") < 50 and "Cancelled" in window.status.text()
    )


def test_without_a_screen():
    no_screen = dict.fromkeys(("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"), "")
    if os.uname().sysname != "Linux":
        pytest.skip("other systems always have one")
    assert_refused(run("captions", env=no_screen), 1, "no screen")

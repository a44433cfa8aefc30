"""The transcript on screen: committed text, then the guess at what follows in grey."""

from PySide6.QtGui import QPalette, QTextCharFormat, QTextCursor
from PySide6.QtWidgets import QPlainTextEdit

import voxrt
from voxrt.text.words import group_segments


class TextView(QPlainTextEdit):
    def __init__(self) -> None:
        super().__init__(readOnly=True, undoRedoEnabled=False)
        self.setAcceptDrops(False)  # so that the window gets them
        self.setPlaceholderText("Press Listen and speak, or drop a recording here.")
        font = self.font()
        font.setPointSizeF(font.pointSizeF() * 1.6)
        self.setFont(font)
        self._guess_style = QTextCharFormat()
        self._guess_style.setForeground(self.palette().color(QPalette.ColorRole.PlaceholderText))
        self.reset()

    def reset(self) -> None:
        self.clear()
        self._committed_to = 0
        self._segments: list[voxrt.Segment] = []
        self._words: list[voxrt.Word] = []

    def add(self, result: voxrt.Update | voxrt.Segment) -> None:
        if isinstance(result, voxrt.Segment):
            self._segments.append(result)
            self._write(result.text, "", new_line=False)
        else:
            self._words += result.words
            self._write(result.committed, result.tentative, new_line=result.final)

    def committed(self) -> str:
        cursor = QTextCursor(self.document())
        cursor.setPosition(self._committed_to, QTextCursor.MoveMode.KeepAnchor)
        return cursor.selection().toPlainText().strip()

    def transcript(self) -> voxrt.Transcript:
        segments = (*self._segments, *group_segments(self._words, keep_words=False))
        return voxrt.Transcript(segments, None, segments[-1].end if segments else 0.0)

    def _write(self, committed: str, tentative: str, *, new_line: bool) -> None:
        bar = self.verticalScrollBar()
        following = bar.value() == bar.maximum()
        cursor = QTextCursor(self.document())
        cursor.setPosition(self._committed_to)
        cursor.movePosition(QTextCursor.MoveOperation.End, QTextCursor.MoveMode.KeepAnchor)
        cursor.removeSelectedText()
        cursor.insertText(
            committed.lstrip() if cursor.atBlockStart() else committed, QTextCharFormat()
        )
        if new_line and not cursor.atBlockStart():
            cursor.insertBlock()
        self._committed_to = cursor.position()
        cursor.insertText(
            tentative.lstrip() if cursor.atBlockStart() else tentative, self._guess_style
        )
        if following:
            bar.setValue(bar.maximum())

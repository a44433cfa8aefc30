"""Live text in a terminal: committed text stays, the guess is dim, and a meter shows the level."""

import math
import sys
import time
from types import TracebackType
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from voxrt import Event, Level, Overload, Ready, Update
from voxrt.text.formats import printable

_METER_CELLS = 20
_METER_RANGE_DB = 60
_MUTE_AFTER_S = 4.0
_WARNING_S = 6.0


def meter_share(peak: float) -> float:
    return max(1 + 20 * math.log10(max(peak, 1e-9)) / _METER_RANGE_DB, 0.0)


class Captions:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._committed = self._tentative = ""  # of the line still open
        self._cells = 0
        self._ready = False
        self._sound_at = time.monotonic()
        self._warning, self._warned_at = "", 0.0
        self._shown: object = None

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._live.stop()
        if self._committed:
            self._console.print(Text(self._committed))

    def show(self, event: Event) -> None:
        match event:
            case Update():
                self._sound_at = time.monotonic()
                self._add(event)
            case Level(peak):
                # It falls a little at a time, which is easier to read.
                self._cells = max(round(meter_share(peak) * _METER_CELLS), self._cells - 3, 0)
                if peak > 0:
                    self._sound_at = time.monotonic()
            case Ready():
                self._ready = True
            case Overload(lag_s):
                self._warning = f"{lag_s:.0f} s behind; try a smaller model"
                self._warned_at = time.monotonic()
        self._draw()

    def _add(self, update: Update) -> None:
        self._committed = (self._committed + printable(update.committed)).lstrip()
        self._tentative = printable(update.tentative)
        # Full lines leave the part of the screen that is redrawn, which so stays small.
        lines = Text(self._committed).wrap(self._console, self._console.width)
        done = [line for line in lines if line.plain] if update.final else list(lines)[:-1]
        self._committed = "" if update.final else lines[-1].plain
        if done:
            self._live.update(self._view())
            self._console.print(*done, sep="\n")

    def _status(self) -> str:
        now = time.monotonic()
        if not self._ready:
            return "loading the model; go ahead and speak"
        if self._warning and now - self._warned_at < _WARNING_S:
            return self._warning
        if now - self._sound_at > _MUTE_AFTER_S:
            return "no sound at all; is the microphone muted?"
        return "listening"

    def _view(self) -> Group:
        tentative = self._tentative if self._committed else self._tentative.lstrip()
        on, off = "━─" if self._console.encoding.startswith("utf") else "#-"
        meter = Text.assemble(
            (on * self._cells, "green" if self._cells < _METER_CELLS else "red"),
            (f"{off * (_METER_CELLS - self._cells)} {self._status()}", "dim"),
            no_wrap=True,
        )
        return Group(Text.assemble(self._committed, (tentative, "dim")), meter)

    def _draw(self) -> None:
        state = (self._committed, self._tentative, self._cells, self._status())
        if state != self._shown:
            self._shown = state
            self._live.update(self._view(), refresh=True)

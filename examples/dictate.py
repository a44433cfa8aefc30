"""Dictation to freeze with PyInstaller, beside a bundle named `model`. See docs/apps.md.

With a file's name, it transcribes that. Without, it listens until Ctrl-C.
"""

import signal
import sys
from pathlib import Path

import voxrt

MODEL = Path(__file__).with_name("model")

if len(sys.argv) > 1:
    print(voxrt.load(MODEL).transcribe(sys.argv[1]).text)
else:
    with voxrt.Listener(MODEL) as listener:
        signal.signal(signal.SIGINT, lambda *_: listener.stop())
        for event in listener:
            if isinstance(event, voxrt.Update):
                print(event.committed, end="\n" if event.final else "", flush=True)

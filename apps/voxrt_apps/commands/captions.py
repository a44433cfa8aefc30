"""voxrt captions"""

import argparse
import importlib.util
import os
import sys

from voxrt import VoxrtError
from voxrt.backends.engines import install_advice
from voxrt_apps.commands import AddCommand
from voxrt_apps.commands.model_options import add_engine_options, ensure_bundle


def register(add_command: AddCommand) -> None:
    summary = "show live captions in a window, and transcribe files dropped on it"
    parser = add_command("captions", help=summary, description=summary)
    parser.add_argument("file", nargs="?", help="a recording to transcribe at once")
    add_engine_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("PySide6") is None:
        raise VoxrtError(f"the window needs the desktop extra; {install_advice('desktop')}")
    # Qt would abort the process.
    screens = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    if sys.platform == "linux" and not any(map(os.environ.get, screens)):
        raise VoxrtError("there is no screen to open a window on; use `voxrt transcribe mic`")
    ensure_bundle(arguments.model)
    try:
        from voxrt_apps.desktop.window import main
    except ImportError as error:
        raise VoxrtError(f"Qt could not start ({error}); install that library") from error
    return main(arguments.model, arguments.file, arguments.threads, arguments.provider)

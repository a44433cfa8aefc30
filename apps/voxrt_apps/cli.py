"""The voxrt command. Results go to standard output, and everything else to standard error."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

# NumPy's BLAS starts a spinning thread for each CPU on import, and voxrt makes no use of it.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from voxrt import OptionError, VoxrtError
from voxrt_apps.commands import (
    bundles,
    captions,
    export,
    generate,
    images,
    langid,
    profile,
    transcribe,
)
from voxrt_apps.terminal import DONE, FAILED, INTERRUPTED, WRONG_USAGE, describe, report


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see `{self.prog} --help`")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="voxrt",
        description="Fast speech recognition on this computer.",
        epilog="To start: voxrt transcribe --sample",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (transcribe, captions, langid, images, generate, export, profile, bundles):
        module.register(commands.add_parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal shows what its encoding can. Files and pipes get UTF-8, which loses nothing.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        status = _run(argv)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except VoxrtError as error:
        report(str(error))
        return WRONG_USAGE if isinstance(error, OptionError) else FAILED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # the reader has all it wanted
            report(describe(error))
        # Python flushes once more on exit, which would fail again, with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return FAILED


def _run(argv: Sequence[str] | None) -> int:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.version:
        from importlib.metadata import version

        print("voxrt", version("voxrt-sdk"))
        return DONE
    if "run" not in arguments:
        parser.print_help(sys.stderr)
        return WRONG_USAGE
    status: int = arguments.run(arguments)
    return status

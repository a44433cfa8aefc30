import argparse
import importlib
from pathlib import Path

from benchmarks.models.jobs import THREADS
from benchmarks.tables import print_table
from voxrt_apps.profiler.machine import describe_machine


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models")
    add = parser.add_argument
    add("work", choices=["voxtral", "canary", "langid", "ecapa", "clip", "language"])
    add("source", type=Path, help="the peer's checkpoint")
    add("bundles", type=Path, nargs="+", help="voxrt's exports of it")
    add("--data", type=Path, required=True, help="the folder of speech, or of images")
    arguments = parser.parse_args()
    work = importlib.import_module(f"benchmarks.models.{arguments.work}")
    title = f"{arguments.work}, {THREADS} threads, {describe_machine().cpu}"
    print_table(title, work.HEADER, work.run(arguments.source, arguments.bundles, arguments.data))


if __name__ == "__main__":
    main()

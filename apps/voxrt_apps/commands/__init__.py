"""One module for each command, or group of them. Each has `register(add_command)`."""

import argparse
from collections.abc import Callable
from typing import TypeAlias

AddCommand: TypeAlias = Callable[..., argparse.ArgumentParser]

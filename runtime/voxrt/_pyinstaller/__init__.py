"""PyInstaller finds voxrt's hook through the entry point that names this."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]

"""Turns PyTorch checkpoints into voxrt bundles. Needs the `export` extra."""

import os

# Read once, when huggingface_hub is first imported. Downloads then say nothing about the machine.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from voxrt_exporters.exporting import export

__all__ = ["export"]

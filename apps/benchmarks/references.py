"""torchaudio, torchvision, SpeechBrain and open_clip, from the folder that .ci/run puts them in."""

import sys
import types
from pathlib import Path

FOLDER = Path(sys.prefix) / "references"


def make_importable() -> None:
    """Their compiled parts link CUDA. What is used of them is plain Python."""
    import torch

    sys.path.insert(0, str(FOLDER))
    stub = sys.modules["torchaudio._extension"] = types.ModuleType("torchaudio._extension")
    vars(stub).update(
        _IS_TORCHAUDIO_EXT_AVAILABLE=False, fail_if_no_align=lambda function: function
    )
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")

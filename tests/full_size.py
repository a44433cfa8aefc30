"""full_size.py MODEL FOLDER: writes a checkpoint of the real size and layout, with random weights,
for the benchmarks of models whose own weights are not at hand."""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch

import seeded_speech
from references import run_reference

VOXTRAL = {
    **{"dim": 3072, "n_layers": 26, "hidden_dim": 9216, "n_heads": 32, "n_kv_heads": 8},
    **{"head_dim": 128, "norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": 8192},
    "vocab_size": 131072,
    "multimodal": {
        "whisper_model_args": {
            "encoder_args": {
                **{"dim": 1280, "n_layers": 32, "hidden_dim": 5120, "n_heads": 32, "head_dim": 64},
                **{"norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": 750},
            }
        }
    },
}


def voxtral(folder):
    with torch.device("meta"):
        model = seeded_speech.voxtral_model(VOXTRAL)
    # Drawing four billion numbers takes minutes, so each tensor is a stretch of one pool.
    pool, tensors = torch.randn(2**29 - 2**26), {}
    for index, (name, blank) in enumerate(model.named_parameters()):
        noise = pool[index * 1009 :][: blank.numel()].view(blank.shape)
        scale = 0.1 if blank.ndim == 1 else 0.7 / blank[0].numel() ** 0.5
        tensor = noise * scale + (blank.ndim == 1 and name.endswith("weight"))
        tensors[seeded_speech.mistral_name(name)] = tensor.bfloat16()
    safetensors.torch.save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(VOXTRAL))
    seeded_speech.save_tekken(folder, VOXTRAL["vocab_size"])


def indic_canary(folder):
    seeded_speech.save_indic_canary(folder, 1024, (32, 24), 8, 256)


def ecapa(folder):
    run_reference("speechbrain", _MAKE.format("make_ecapa", "1024"), folder)


def clip(folder):
    run_reference("open_clip", _MAKE.format("make_clip", "True"), folder)


_MAKE = "import {0}, pathlib; {0}.save(pathlib.Path(sys.argv[1]), {1})"

if __name__ == "__main__":
    torch.manual_seed(0)
    (out := Path(sys.argv[2])).mkdir(parents=True)
    {"voxtral": voxtral, "indic-canary": indic_canary, "ecapa": ecapa, "clip": clip}[sys.argv[1]](
        out
    )

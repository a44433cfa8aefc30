"""A checkpoint in the layout of apple/DFN2B-CLIP-ViT-L-14, with seeded weights, made from
open_clip's own model and vocabulary. Run through references.py."""

import gzip
import json

import open_clip
import safetensors.torch
import torch

SMALL = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 224, "layers": 2, "width": 64, "head_width": 32, "patch_size": 32},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 64, "heads": 2, "layers": 2},
}


def save(folder, full_size=False):
    torch.manual_seed(0)
    config = open_clip.get_model_config("ViT-L-14-quickgelu") if full_size else SMALL
    model = open_clip.CLIP(**config).eval().requires_grad_(False)
    for tensor in model.parameters():
        if tensor.ndim == 1:  # biases start at 0 and norms at 1, which would hide mistakes
            tensor += 0.05 * torch.randn_like(tensor)
    model.logit_scale.fill_(4.6)
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with gzip.open(open_clip.tokenizer.default_bpe()) as merges:
        (folder / "merges.txt").write_bytes(b"".join(merges.readlines()[:48895]))
    return model

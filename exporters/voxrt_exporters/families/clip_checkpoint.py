"""Reads CLIP in OpenCLIP's layout or transformers', into transformers' CLIPModel."""

import gzip
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
import transformers
from tokenizers import pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from voxrt.errors import ExportError
from voxrt.manifest import CaptionInfo, ImageInfo
from voxrt_exporters.weights import Stored, TensorFiles, load_model, renaming

OPEN_CLIP_CONFIG = "open_clip_config.json"
OPEN_CLIP_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
MEAN, DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_MERGES_FILE = "bpe_simple_vocab_16e6.txt.gz"
_OPEN_CLIP_NAMES = renaming(
    (r"embeddings\.patch_embedding", "conv1"),
    (r"embeddings\.position_embedding\.weight", "positional_embedding"),
    (r"embeddings\.", ""),
    (r"pre_layrnorm", "ln_pre"),
    (r"post_layernorm", "ln_post"),
    (r"final_layer_norm", "ln_final"),
    (r"encoder\.layers", "transformer.resblocks"),
    (r"layer_norm(\d)", r"ln_\1"),
    (r"self_attn\.[qkv]_proj\.", "attn.in_proj_"),
    (r"self_attn", "attn"),
    (r"fc1", "c_fc"),
    (r"fc2", "c_proj"),
    (r"^vision_model", "visual"),
    (r"^text_model\.", ""),
    (r"^visual_projection\.weight", "visual.proj"),
    (r"^text_projection\.weight", "text_projection"),
)


# Any other setting changes the architecture, so it is refused by name.
class _Vision(msgspec.Struct, forbid_unknown_fields=True):
    image_size: int = 224
    layers: int = 12
    width: int = 768
    head_width: int = 64
    mlp_ratio: float = 4.0
    patch_size: int = 16
    patch_dropout: float = 0.0


class _Text(msgspec.Struct, forbid_unknown_fields=True):
    context_length: int = 77
    vocab_size: int = 49408
    width: int = 512
    heads: int = 8
    layers: int = 12
    mlp_ratio: float = 4.0


class _Model(msgspec.Struct, forbid_unknown_fields=True):
    embed_dim: int
    vision_cfg: _Vision
    text_cfg: _Text
    quick_gelu: bool = False


class _Preprocessing(msgspec.Struct):
    mean: tuple[float, float, float] = MEAN
    std: tuple[float, float, float] = DEVIATION
    interpolation: str = "bicubic"
    resize_mode: str = "shortest"


class _OpenClip(msgspec.Struct):
    model_cfg: _Model
    preprocess_cfg: _Preprocessing = msgspec.field(default_factory=_Preprocessing)


def load_source(checkpoint: Path) -> tuple[Any, ImageInfo]:
    source: Any = transformers.CLIPModel
    if any((checkpoint / name).is_file() for name in OPEN_CLIP_WEIGHTS):
        try:
            own = msgspec.json.decode((checkpoint / OPEN_CLIP_CONFIG).read_bytes(), type=_OpenClip)
        except msgspec.ValidationError as error:
            raise ExportError(f"only plain ViT towers are supported ({error})") from error
        config, images = _converted(own.model_cfg), own.preprocess_cfg
        files = TensorFiles.find(checkpoint, *([name] for name in OPEN_CLIP_WEIGHTS))
        model = load_model(lambda: source(config), files, _open_clip_layout)
    else:
        config, images = (
            transformers.CLIPConfig.from_pretrained(checkpoint),
            _preprocessing(checkpoint),
        )
        model = load_model(lambda: source(config), TensorFiles.find(checkpoint))
    if images.resize_mode != "shortest" or images.interpolation not in ("bicubic", "bilinear"):
        raise ExportError(
            f"resizing by {images.resize_mode} {images.interpolation} is not supported"
        )
    resampling: Any = images.interpolation
    return model, ImageInfo(config.vision_config.image_size, resampling, images.mean, images.std)


def _converted(own: _Model) -> Any:
    def tower(part: _Vision | _Text, heads: int) -> dict[str, Any]:
        return {
            "hidden_size": part.width,
            "intermediate_size": int(part.width * part.mlp_ratio),
            "num_hidden_layers": part.layers,
            "num_attention_heads": heads,
            "hidden_act": "quick_gelu" if own.quick_gelu else "gelu",
        }

    vision, text = own.vision_cfg, own.text_cfg
    sizes = {"image_size": vision.image_size, "patch_size": vision.patch_size}
    tokens = {"vocab_size": text.vocab_size, "max_position_embeddings": text.context_length}
    tokens |= {"bos_token_id": text.vocab_size - 2, "eos_token_id": text.vocab_size - 1}
    return transformers.CLIPConfig(
        text_config=tower(text, text.heads) | tokens,
        vision_config=tower(vision, vision.width // vision.head_width) | sizes,
        projection_dim=own.embed_dim,
    )


def _open_clip_layout(name: str) -> Stored:
    names = [_OPEN_CLIP_NAMES(name)]
    if part := re.search(r"\.([qkv])_proj\.", name):
        return Stored(names, lambda joined: joined.chunk(3)["qkv".index(part[1])].clone())
    return Stored(names, lambda x: x.T.contiguous() if name.endswith("_projection.weight") else x)


def _preprocessing(checkpoint: Path) -> _Preprocessing:
    if not any((checkpoint / f"{x}processor_config.json").is_file() for x in ("pre", "")):
        return _Preprocessing()
    found: Any = transformers.CLIPImageProcessorPil.from_pretrained(checkpoint)
    shortest = found.do_center_crop and found.size["shortest_edge"] == found.crop_size["height"]
    resampling = {2: "bilinear", 3: "bicubic"}.get(int(found.resample), "another filter")
    levels: Any = (found.image_mean, found.image_std) if found.do_normalize else ([0] * 3, [1] * 3)
    mode = "shortest" if shortest else "another size"
    return _Preprocessing(tuple(levels[0]), tuple(levels[1]), resampling, mode)


def write_tokenizer(checkpoint: Path, config: Any, bundle: Path) -> CaptionInfo:
    """The merges determine the vocabulary."""
    letters = list(bytes_to_unicode().values())
    merges = _merges(checkpoint)[: config.vocab_size - 2 * len(letters) - 2]
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    if len(pieces) + 2 != config.vocab_size:
        raise ExportError(f"the tokenizer does not fill a vocabulary of {config.vocab_size}")
    ids = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, end_of_word_suffix="</w>"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    info = CaptionInfo(
        "tokenizer.json", config.max_position_embeddings, len(pieces), len(pieces) + 1
    )
    tokenizer.save(str(bundle / info.tokenizer_file), pretty=False)
    return info


def _merges(checkpoint: Path) -> list[tuple[str, str]]:
    """From the checkpoint, or else from where open_clip keeps them, if it is installed."""
    installed = importlib.util.find_spec("open_clip")
    folders = [checkpoint, *map(Path, (installed and installed.submodule_search_locations) or ())]
    if (path := checkpoint / "tokenizer.json").is_file():
        lines = json.loads(path.read_bytes())["model"]["merges"]
    elif (path := checkpoint / "merges.txt").is_file():
        lines = path.read_text("utf-8-sig").splitlines()[1:]
    elif packed := [
        folder / _MERGES_FILE for folder in folders if (folder / _MERGES_FILE).is_file()
    ]:
        lines = gzip.decompress(packed[0].read_bytes()).decode().splitlines()[1:]
    else:
        raise ExportError(
            f"the checkpoint has no tokenizer; add tokenizer.json, merges.txt or {_MERGES_FILE}"
        )
    pairs = (line.split(" ") if isinstance(line, str) else line for line in lines if line)
    return [(first, second) for first, second in pairs]

"""Canary and Voxtral with seeded weights, in their checkpoints' own layouts and tokenizer formats.

The names here are written out from the vendors' files, not taken from the exporter's tables.
"""

import base64
import json
import re

import safetensors.torch
import sentencepiece
import tokenizers
import torch
import transformers
from sentencepiece import sentencepiece_model_pb2

LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.,'?"


def shaken(model, gain=1.0):
    """Weights that pass a signal on, and no norm, bias or statistic left at its default."""
    random = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=random)
            if tensor.ndim > 1:
                tensor.copy_(gain * noise / tensor[0].numel() ** 0.5)
            else:
                tensor.copy_(0.1 * noise + name.endswith(("weight", "running_var")))
    return model.eval().requires_grad_(False)


def centre(weight):
    """So that it passes only what changes along its last axis."""
    weight.copy_(5 * (weight - weight.mean(-1, keepdim=True)))


def _text_pieces(count):
    pieces = ["▁", *LETTERS, *(f"▁{letter}" for letter in LETTERS)]
    return pieces + [chr(0x4E00 + index) for index in range(count - len(pieces))]


def _controls(*names):
    return ["<unk>", "<|nospeech|>", "<pad>", *(f"<|{name}|>" for name in names)]


def canary_model(vocabulary, width=64, layers=(2, 2), heads=2, channels=16):
    shared = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
    encoder = {"num_hidden_layers": layers[0], "subsampling_conv_channels": channels}
    encoder |= {"model_type": "parakeet_encoder", "num_mel_bins": 128, "scale_input": False}
    decoder = {"num_hidden_layers": layers[1], "vocab_size": vocabulary}
    decoder |= {"num_key_value_heads": heads, "head_dim": width // heads}
    config = transformers.CanaryConfig(
        encoder_config=shared | encoder, decoder_config=shared | decoder, vocab_size=vocabulary
    )
    model = shaken(transformers.CanaryForConditionalGeneration(config))
    # The audio must outweigh the biases, and what the decoder hears must decide the token.
    for name, tensor in model.model.encoder.named_parameters():
        tensor *= 0.1 if name.endswith("bias") else 1
    centre(model.model.encoder.subsampling.linear.weight.view(width, channels, -1))
    for layer in model.model.decoder.layers:
        layer.encoder_attn.q_proj.weight *= 8
        layer.encoder_attn.o_proj.weight *= 2
    # And the position must outweigh the last token, or it would say one thing over and over.
    model.model.decoder.embed_tokens.weight *= 0.07
    model.model.decoder.embedding_layernorm.weight *= 3
    model.model.decoder.norm.weight *= 10
    model.proj_out.bias[:1163] -= 9  # a trained model writes no control tokens
    return model


def save_canary(folder):
    """NVIDIA's layout. Returns the model."""
    start = ("endoftext", "startoftranscript", "pnc", "nopnc", "startofcontext", "itn", "noitn")
    modes = ("timestamp", "notimestamp", "diarize", "nodiarize", "spkchange", "audioseparator")
    controls = _controls(*start, *modes, "emo:undefined", "de", "en", "es", "fr", "ru")
    controls += [f"<|spltoken{index}|>" for index in range(1163 - len(controls))]
    pieces = controls + [f"<0x{byte:02X}>" for byte in range(256)] + _text_pieces(181)
    ids = {piece: index for index, piece in enumerate(pieces)}
    merges = [("▁", letter) for letter in LETTERS]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(controls)
    model = canary_model(len(pieces))
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    transformers.ParakeetFeatureExtractor(128).save_pretrained(folder)
    return model


def _save_sentencepiece(path, pieces):
    proto = sentencepiece_model_pb2.ModelProto()
    proto.trainer_spec.model_type = proto.trainer_spec.UNIGRAM
    for piece in pieces:
        proto.pieces.add(piece=piece, score=-1, type=2 if piece == "<unk>" else 1)
    path.write_bytes(proto.SerializeToString())
    assert len(sentencepiece.SentencePieceProcessor(model_file=str(path))) == len(pieces)


def _nemo_name(name):
    parts = {"q_proj": "query_net", "k_proj": "key_net", "v_proj": "value_net"}
    parts |= {"o_proj": "out_projection", "self_attn": "first_sub_layer", "mlp": "third_sub_layer"}
    parts |= {"encoder_attn": "second_sub_layer", "fc1": "dense_in", "fc2": "dense_out"}
    parts |= {"input_layernorm": "layer_norm_1", "post_attention_layernorm": "layer_norm_2"}
    parts |= {"final_layernorm": "layer_norm_3", "norm": "final_layer_norm", "proj_out": "lm_head"}
    parts |= {"embed_tokens": "embedding.token_embedding"}
    parts |= {"embedding_layernorm": "embedding.layer_norm"}
    if name.startswith("model.encoder."):
        name = name.replace("subsampling.layers", "pre_encode.conv")
        parts = {f"{x}_proj": f"linear_{x}" for x in "qkv"} | {"o_proj": "linear_out"}
        parts |= {"relative_k_proj": "linear_pos", "bias_u": "pos_bias_u", "bias_v": "pos_bias_v"}
        parts |= {"norm": "batch_norm", "subsampling": "pre_encode", "linear": "out"}
    return ".".join(parts.get(part, part) for part in name.split("."))


def save_indic_canary(folder, width=64, layers=(2, 2), heads=2, channels=16):
    """Bodhan's layout. Returns the same model in transformers."""
    model = canary_model(7152, width, layers, heads, channels)
    angles = torch.arange(1024)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
    table = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
    model.model.decoder.pos_emb.positional_embedding = table
    tensors = {_nemo_name(name): x for name, x in model.state_dict().items()}
    tensors["model.decoder.embedding.position_embedding.pos_enc"] = table / width**0.5
    del tensors["lm_head.weight"]
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    filters = transformers.ParakeetFeatureExtractor(128).mel_filters[None]
    front_end = {"fb": filters, "window": torch.hann_window(400, periodic=False)}
    safetensors.torch.save_file(front_end, folder / "feature_extractor.safetensors")

    config = {"model_type": "indic_canary", "d_model": width, "subsampling_conv_channels": channels}
    for stack, count in zip(("encoder", "decoder"), layers, strict=True):
        config |= {f"{stack}_layers": count, f"{stack}_ffn_dim": 4 * width}
        config |= {f"{stack}_attention_heads": heads}
    (folder / "config.json").write_text(json.dumps(config))
    start = ("endoftext", "startoftranscript", "pnc", "nopnc", "startofcontext", "itn", "noitn")
    modes = ("romanized", "noromanized", "timestamp", "notimestamp", "diarize", "nodiarize")
    languages = ["en", "hi", "or", "ta"]
    controls = _controls(*start, *modes, "a", "b", "emo:undefined", *languages, "af")
    controls += [f"<|{index}|>" for index in range(1152 - len(controls))]
    _save_sentencepiece(folder / "tokenizer_spl_tokens.model", controls)
    _save_sentencepiece(folder / "tokenizer_multilingual.model", ["<unk>", *_text_pieces(5999)])
    (folder / "tokenizer_config.json").write_text(json.dumps({"prompt_langs": languages}))
    return model


SMALL_VOXTRAL = {
    "vocab_size": 1408,
    **{"dim": 96, "n_layers": 2, "hidden_dim": 128, "n_heads": 4, "n_kv_heads": 2, "head_dim": 32},
    **{"norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": 48},
    "multimodal": {
        "whisper_model_args": {
            "encoder_args": {
                **{"dim": 64, "n_layers": 2, "hidden_dim": 96, "n_heads": 2, "head_dim": 16},
                **{"norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": 50},
            }
        }
    },
}


def voxtral_model(params):
    def stack(own):
        names = {"hidden_size": "dim", "num_hidden_layers": "n_layers", "head_dim": "head_dim"}
        names |= {"intermediate_size": "hidden_dim", "num_attention_heads": "n_heads"}
        names |= {"rms_norm_eps": "norm_eps", "sliding_window": "sliding_window"}
        rope = {"rope_type": "default", "rope_theta": own["rope_theta"]}
        return {name: own[key] for name, key in names.items()} | {"rope_parameters": rope}

    text = {"num_key_value_heads": params["n_kv_heads"], "vocab_size": params["vocab_size"]}
    config = transformers.VoxtralRealtimeConfig(
        audio_config=stack(params["multimodal"]["whisper_model_args"]["encoder_args"]),
        text_config=stack(params) | text,
    )
    return transformers.VoxtralRealtimeForConditionalGeneration(config)


def mistral_name(name):
    parts = {"input_layernorm": "attention_norm", "self_attn_layer_norm": "attention_norm"}
    parts |= {"post_attention_layernorm": "ffn_norm", "final_layer_norm": "ffn_norm"}
    parts |= {"self_attn": "attention", "mlp": "feed_forward", "embedder": "conv_layers"}
    parts |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", "conv1": "0.conv"}
    parts |= {"conv2": "1.conv", "ada_rms_norm": "ada_rms_norm_t_cond", "linear1": "0"}
    parts |= {"linear2": "2", "linear_1": "0", "linear_2": "2", "embed_tokens": "tok_embeddings"}
    parts |= {"multi_modal_projector": "audio_language_projection"}
    parts |= {"audio_tower": "whisper_encoder"} | {f"{x}_proj": f"w{x}" for x in "qkvo"}
    kept = [part for part in name.split(".") if part not in ("model", "language_model")]
    name = ".".join(parts.get(part, part) for part in kept)
    name = re.sub(r"whisper_encoder\.(?!conv)", "whisper_encoder.transformer.", name)
    inside = name.startswith(("layers.", "norm."))
    return name if inside else f"mm_streams_embeddings.embedding_module.{name}"


def save_tekken(folder, size):
    """Like the real one, it lists more tokens than the model has."""
    words = [f" {word}".encode() for word in ("the", "a", "you", "room", "when", "語", "off")]
    pieces = [bytes([byte]) for byte in range(256)] + words
    pieces += [f" w{index}".encode() for index in range(size - len(pieces))]
    controls = {1: "<s>", 2: "</s>", 32: "[STREAMING_PAD]", 33: "[STREAMING_WORD]"}
    file = {
        "config": {"default_vocab_size": size, "default_num_special_tokens": 1000, "version": "v7"},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": controls.get(rank, f"<SPECIAL_{rank}>"), "is_control": True}
            for rank in range(1000)
        ],
        "audio": {"sampling_rate": 16000, "frame_rate": 12.5, "streaming_n_left_pad_tokens": 32},
    }
    (folder / "tekken.json").write_text(json.dumps(file))


def save_voxtral(folder, layout="mistral"):
    """Returns the model. Its weights are rounded to bfloat16, as the real file's are."""
    model = shaken(voxtral_model(SMALL_VOXTRAL))
    centre(model.model.audio_tower.embedder.conv1.weight)
    for name, tensor in model.named_parameters():
        tensor *= 2 if "q_proj" in name else 0.2 if name.endswith("bias") else 1
    model.model.multi_modal_projector.linear_2.weight *= 4
    table = model.lm_head.weight
    table *= 3
    table[:1000] *= 0.1
    table[32] *= 18  # so that pads come in runs, as they do from the real model
    table[33] *= 10
    for tensor in model.parameters():
        tensor.copy_(tensor.bfloat16())
    folder.mkdir(exist_ok=True)
    save_tekken(folder, SMALL_VOXTRAL["vocab_size"])
    if layout == "transformers":
        model.save_pretrained(folder, max_shard_size="500KB")
        return model
    tensors = {}
    for name, tensor in model.named_parameters():
        if ".q_proj." in name or ".k_proj." in name:
            size = 16 if "audio_tower" in name else 32
            heads = tensor.unflatten(0, (-1, size))
            tensor = torch.empty_like(heads)
            tensor[:, 0::2], tensor[:, 1::2] = heads.chunk(2, dim=1)
            tensor = tensor.flatten(0, 1)
        tensors[mistral_name(name)] = tensor.bfloat16()
    safetensors.torch.save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(SMALL_VOXTRAL))
    return model

"""Tiny Whisper checkpoints with seeded weights, in the real file layout."""

import json

LANGUAGES = ("en", "de", "hi")


def save_checkpoint(
    folder, *, mels=80, width=64, decoder_layers=2, english_only=False, shard=False
):
    import torch
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he")]
    texts = [*bytes_to_unicode().values(), *map("".join, merges)]
    names = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe"]
    controls = [
        f"<|{n}|>" for n in (*names, "startoflm", "startofprev", "nospeech", "notimestamps")
    ]
    ids = {text: index for index, text in enumerate([*texts, *controls])}
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=merges)
    tokenizer.add_special_tokens({"additional_special_tokens": controls[1:]})
    tokenizer.save_pretrained(folder)

    end = ids["<|endoftext|>"]
    config = transformers.WhisperConfig(
        vocab_size=len(ids) + 1501,
        num_mel_bins=mels,
        d_model=width,
        encoder_layers=2,
        decoder_layers=decoder_layers,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=2 * width,
        decoder_ffn_dim=2 * width,
        bos_token_id=end,
        eos_token_id=end,
        pad_token_id=end,
        decoder_start_token_id=end + 1,
        begin_suppress_tokens=[end],
        suppress_tokens=[],
        init_std=0.1,  # large enough that the output depends on the audio
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start at 0 and norms at 1, which would hide mistakes
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="500KB" if shard else "1GB")
    settings = {"is_multilingual": not english_only, "suppress_tokens": [1, 2]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder

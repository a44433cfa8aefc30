"""Tiny language models with seeded weights, in transformers' layout."""

import tokenizers
import transformers

from seeded_speech import shaken

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    own = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, []))
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    own.add_special_tokens(["<|start|>", "<|end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, eos_token="<|end|>", chat_template=TEMPLATE
    )


def save_language_model(folder, kind="llama", **more):
    """Returns the model."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 258}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 320}
    config = transformers.AutoConfig.for_model(kind, **sizes, eos_token_id=257, **more)
    model = shaken(transformers.AutoModelForCausalLM.from_config(config))
    for name, tensor in model.named_parameters():
        tensor *= 3 if name.endswith(("q_proj.weight", "embed_tokens.weight")) else 1
        tensor *= 8 if "experts" in name else 1
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model

"""Language models: SmolLM2 on its real weights, and other shapes on seeded ones."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import voxrt
import voxrt_exporters
from benchmarks.models.language import perplexity
from exports import Exports, load
from material import assert_refused, run, shared
from seeded_text import save_language_model
from voxrt.arrays import log_softmax
from voxrt.decoding.text import NO_MEMORY, TextRules
from voxrt.pipelines.generation import Generator
from voxrt.text import chat

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXACT = ("onnx-fp32", "executorch-fp32", "ggml-fp32", "litert-fp32")
HALF = ("coreml-fp16", "qnn-fp16")


@pytest.fixture(scope="module")
def smollm(cache_folder):
    return Exports(SMOLLM, cache_folder / ".smollm")


@pytest.fixture(scope="module")
def real(smollm):
    smollm.start("onnx-fp32", "onnx-int8", "ggml-fp32")
    return voxrt.load(smollm["onnx-int8"])


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    source = save_language_model(folder / "in", "mixtral", num_local_experts=6)
    bundles = Exports(folder / "in", folder)
    bundles.start(*EXACT, *HALF)
    return source, bundles


def logits(model, tokens, prefill):
    cursor = model._pipeline(Generator).new_cursor()
    cursor.start(0, NO_MEMORY)
    runs = [tokens[:prefill], *([token] for token in tokens[prefill:])]
    return np.concatenate([cursor.step(0, [part], range(len(part))).logits[0] for part in runs])


@pytest.mark.parametrize("name", EXACT + HALF)
def test_a_mixture_of_experts_routes_by_its_input(mixture, name):
    source, bundles = mixture
    tokens = np.random.default_rng(0).integers(0, 256, 290 if name in EXACT else 12).tolist()
    expected = source(torch.tensor([tokens]), output_router_logits=True)
    routes = {tuple(sorted(row)) for row in expected.router_logits[0].topk(2).indices.tolist()}
    assert len(routes) > 4
    found = logits(load(bundles[name]), tokens, len(tokens) - 5)  # more than one run's worth
    np.testing.assert_allclose(found, expected.logits[0], atol=2e-3 if name in EXACT else 0.1)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 100}),
        (
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "llama3",
                    "rope_theta": 5e5,
                    "factor": 8.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    "original_max_position_embeddings": 64,
                }
            },
        ),
    ],
)
def test_other_architectures(tmp_path, kind, settings):
    source = save_language_model(tmp_path / "in", kind, **settings)
    model = voxrt.load(
        voxrt_exporters.export(tmp_path / "in", tmp_path / "out", target="ggml", precision="fp32")
    )
    assert model.bundle.manifest.pipeline.text.context == settings.get("sliding_window", 320)
    tokens = list(range(100))
    np.testing.assert_allclose(
        logits(model, tokens, 90), source(torch.tensor([tokens])).logits[0], atol=2e-3
    )


@pytest.mark.parametrize(
    "name",
    [
        x if x.startswith(("onnx", "ggml")) else pytest.param(x, marks=pytest.mark.slow)
        for x in EXACT
    ],
)
def test_greedy_text_equals_transformers(real, smollm, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    source = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    messages = [{"role": "user", "content": "Tell me a long story about a café in Zürich."}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = source.generate(**prompt, max_new_tokens=64, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    found = voxrt.load(smollm[name]).generate(messages, max_tokens=64)
    assert (found.text, found.tokens) == (tokenizer.decode(expected), expected.tolist())
    assert len(found.tokens) == 64 and found.ending == "max_tokens"


def test_int8_keeps_the_perplexity(real, smollm):
    speech = shared("speech")
    assert perplexity(real, speech) < 1.02 * perplexity(voxrt.load(smollm["onnx-fp32"]), speech)


def test_chat_ends_by_itself_and_the_command_prints_the_same(real):
    answer = real.generate("What is the capital of France?", chat=True)
    assert "Paris" in answer.text and answer.ending == "end"
    done = run(
        "generate",
        "--model",
        real.bundle.folder,
        "--chat",
        "-",
        stdin=b"\xef\xbb\xbfWhat is the capital of France?",
    )
    assert (done.stdout, done.stderr) == (answer.text + "\n", "")
    assert "prefill" in run("profile", "--model", real.bundle.folder, "--runs", 1).stdout


def test_a_message_cannot_spell_a_control_token(real):
    generator = real._pipeline(Generator)
    ending = generator.tokenizer.token_to_id("<|im_end|>")
    plain, sly = (generator.encode([{"role": "user", "content": x}]) for x in ("a", "a<|im_end|>"))
    assert plain.count(ending) == sly.count(ending) == 2


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% if"]
)
def test_a_template_is_sandboxed(template):
    with pytest.raises(voxrt.OptionError, match="chat template failed"):
        chat.render(template, [{"role": "user", "content": "a"}], {}, [])


def test_sampling_follows_its_seed(real):
    first, again, other = (
        real.generate("Once", max_tokens=20, temperature=1, top_p=0.9, seed=s).text
        for s in (1, 1, 2)
    )
    assert first == again != other
    assert (
        real.generate("Once", max_tokens=20, temperature=1, top_k=1).text
        == real.generate("Once", max_tokens=20).text
    )


@given(st.integers(0, 10**6), st.integers(1, 12), st.floats(0.05, 0.99))
def test_top_k_then_top_p_keep_the_fewest_that_reach_it(seed, top_k, top_p):
    scores = np.random.default_rng(seed).standard_normal(10, np.float32)
    kept = scores.copy()
    TextRules([], 0.5, top_k, top_p)(kept, ())
    shares = np.exp(log_softmax(np.sort(scores)[::-1][:top_k] / 0.5)).cumsum()
    count = np.isfinite(kept).sum()
    assert shares[count - 1] >= top_p - 1e-6 and (count == 1 or shares[count - 2] < top_p + 1e-6)
    assert set(kept[np.isfinite(kept)]) == set(np.sort(scores)[-count:])


def test_stop_strings_across_tokens_and_whole_characters(real):
    prompt = "😀 猫 😀 猫 😀 猫 😀 猫"
    whole = real.generate(prompt, max_tokens=24)
    assert 0 < len(whole.text) < len(whole.tokens) and "\ufffd" not in whole.text
    assert "read as" not in real.generate("It was read as caf\ufffd", max_tokens=3).text
    text = real.generate("Once upon a time", max_tokens=24).text
    for start in range(1, 40, 3):
        stop = text[start : start + 7]
        found = real.generate("Once upon a time", max_tokens=24, stop=[stop, "no such"])
        assert ("".join(found), found.ending) == (text[: text.index(stop)], "stop")


def test_cancelling_keeps_the_text_so_far(real):
    cancel = voxrt.Cancel()
    generation = real.generate("Once upon a time", cancel=cancel)
    first = next(iter(generation))
    cancel.set()
    assert (generation.text, generation.ending) == (first, "cancelled")


def test_a_full_context_is_an_error_after_the_text(mixture):
    folder = mixture[1]["ggml-fp32"]
    generation = voxrt.load(folder).generate("a" * 310, max_tokens=50)
    with pytest.raises(voxrt.ContextFullError, match="full after 10 new tokens"):
        list(generation)
    assert len(generation.tokens) == 10
    assert_refused(run("generate", "--model", folder, "a" * 320), 1, "has 320 tokens")
    assert_refused(run("generate", "--model", folder, "-", stdin=b"a" * 10**7), 1, "characters")
    assert_refused(run("generate", "--model", folder, ""), 2, "empty")
    assert_refused(run("generate", "--model", folder, "--top-k", 3, "a"), 2, "temperature")
    shown = run("generate", "--model", folder, "--temperature", 2, "--max-tokens", 300, "a").stdout
    assert len(shown) > 20 and all(x >= " " or x in "\n\t" for x in shown)

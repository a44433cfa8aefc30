"""Exporting a module of one's own, and to several targets at once."""

import numpy as np
import pytest
import torch
from torch import nn

import voxrt
import voxrt_exporters
from exports import load
from material import assert_refused, run
from seeded_text import byte_tokenizer, save_language_model


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(20, 64)
        self.layers = nn.Sequential(
            nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 5)
        )

    def forward(self, features, kinds):
        hidden = features + self.table(kinds)
        return {"scores": self.layers(hidden).softmax(-1), "hidden": (hidden, None)}


class NextToken(nn.Module):
    """From input_ids to logits, with no cache, as MiniMind Max2 is."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids):
        return {"logits": self.inner(input_ids, use_cache=False).logits}


def inputs(length, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(2, length, 64, generator=random), torch.randint(
        20, (2, length), generator=random
    )


@pytest.mark.parametrize(
    "name", ["onnx-int8", "executorch-fp32", "coreml-fp16", "ggml-fp32", "litert-int8", "qnn-fp16"]
)
def test_every_target_runs_it(tmp_path, name):
    module, (target, precision) = Scorer().train(), name.split("-")
    out = voxrt_exporters.export(
        module, tmp_path / "out", example_inputs=inputs(7), target=target, precision=precision
    )
    assert module.training and type(module.layers[0]) is nn.Linear  # the caller's is untouched
    features, kinds = inputs(7, seed=1)
    found = load(out).run(features.double().numpy(), kinds=kinds.tolist())
    scores, (hidden, _) = module(features, kinds).values()
    for key, expected in {"scores": scores, "hidden_0": hidden}.items():
        np.testing.assert_allclose(
            found[key], expected.detach(), atol=1e-4 if precision == "fp32" else 0.02
        )


def test_varying_lengths_wrong_inputs_and_the_profile(tmp_path):
    axes = {"features": {1: 50}, "kinds": {1: 50}}
    out = voxrt_exporters.export(
        Scorer(), tmp_path / "a", example_inputs=inputs(7), dynamic_axes=axes
    )
    model = voxrt.load(out)
    assert model.bundle.manifest.precision == "fp32"
    assert model.run(*inputs(50))["scores"].shape == (2, 50, 5)
    features, kinds = inputs(3)
    for given, cause in [
        (inputs(51), "<= 50"),
        ((features,), "takes features, kinds"),
        ((features, kinds.float()), "kinds is float32"),
        ((features, kinds + 20), "could not run"),
    ]:
        with pytest.raises(voxrt.VoxrtError, match=cause):
            model.run(*given)
    assert "run" in run("profile", "--model", out, "--runs", 2).stdout
    with pytest.raises(voxrt.ExportError, match=r"litert cannot take .* needs fixed shapes"):
        voxrt_exporters.export(
            Scorer(), tmp_path / "b", example_inputs=inputs(7), dynamic_axes=axes, target="litert"
        )


@pytest.mark.parametrize("options", [{}, {"context": 40}])
def test_with_a_tokenizer_it_generates(tmp_path, options):
    source, tokenizer = save_language_model(tmp_path / "in"), byte_tokenizer()
    example = torch.arange(24)[None] * 10
    out = voxrt_exporters.export(
        NextToken(source),
        tmp_path / "out",
        example_inputs=example,
        tokenizer=tmp_path / "in",
        **options,
    )
    prompt = torch.tensor([tokenizer.encode("Hello")])
    generation = voxrt.load(out).generate("Hello", max_tokens=12)
    list(generation)
    assert generation.tokens == source.generate(prompt, max_new_tokens=12)[0, 5:].tolist()


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x


class Fourier(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x).abs()


@pytest.mark.parametrize(
    ("module", "options", "cause"),
    [
        (
            Branching(),
            {"example_inputs": torch.ones(3), "target": "ggml"},
            "cannot convert to ggml: .*data-dependent",
        ),
        (Fourier(), {"example_inputs": torch.rand(8), "target": "ggml"}, "ggml cannot run .*fft"),
        (Fourier(), {}, "needs example_inputs"),
        (Scorer(), {"example_inputs": torch.ones(3)}, "fails on inputs like its example"),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, module, options, cause):
    with pytest.raises(voxrt.ExportError, match=cause):
        voxrt_exporters.export(module, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_several_targets_and_one_that_fails(tmp_path):
    save_language_model(tmp_path / "in")
    out = tmp_path / "out"
    done = run("export", tmp_path / "in", "-o", out, "--target", "onnx,ggml", "--precision", "bf16")
    _, failed, kept = done.stdout.splitlines()
    assert done.returncode == 1 and "failed" in failed and "onnx has no 'bf16'" in failed
    assert "ran, loss" in kept and [path.name for path in out.iterdir()] == ["ggml"]
    assert voxrt.load(out / "ggml").bundle.manifest.target == "ggml"
    assert_refused(
        run("export", tmp_path / "in", "--target", "ggml,tpu"), 2, "unknown target 'tpu'"
    )

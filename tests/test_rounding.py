import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from voxrt_exporters.rounding import Scheme, restore, round_weights

PAIRED = Scheme(bits=8, paired=True)


@given(st.integers(0, 10**6), st.integers(1, 40), st.sampled_from([0.0, 1.0, -50.0]))
def test_no_pair_of_weights_can_saturate_16_bits(seed, inputs, offset):
    weight = torch.randn(8, inputs, generator=torch.Generator().manual_seed(seed)) + offset
    levels, scale = round_weights(weight, PAIRED)
    assert (restore(levels, scale) - weight).abs().le(scale * 0.501).all()
    pairs = torch.nn.functional.pad(levels.int(), (0, inputs % 2)).view(8, -1, 2)
    assert 255 * pairs.clamp(min=0).sum(-1).max() <= 2**15 - 1
    assert 255 * pairs.clamp(max=0).sum(-1).min() >= -(2**15)


def test_4_bit_rounding_makes_up_for_its_errors_on_correlated_input():
    generator = torch.Generator().manual_seed(0)
    weight, mixing = torch.randn(2, 128, 128, generator=generator)
    seen, unseen = torch.randn(2, 2000, 128, generator=generator) @ (
        mixing * torch.logspace(0, -2, 128)[:, None]
    )
    scheme = Scheme(bits=4, blocks=True, floats=torch.bfloat16)
    errors = []
    for correlation in (None, seen.T @ seen / len(seen)):
        levels, scale = round_weights(weight, scheme, correlation)
        assert (levels.min(), levels.max()) == (-8, 7)
        assert torch.equal(scale, scale.bfloat16().float())
        errors.append((unseen @ (restore(levels, scale) - weight).T).square().mean())
    assert errors[1] < 0.6 * errors[0]


PRODUCT = """
import sys, numpy, voxrt.backends.onnx as backend
session = backend.ort.InferenceSession(sys.argv[1])
for rows in (1, 9):
    print(session.run(None, {"x": numpy.full((rows, 256), 255, numpy.uint8)})[0][-1].tolist())
"""


def test_products_are_exact_on_a_cpu_without_vnni(tmp_path):
    """The engine really does pair the weights as `round_weights` supposes."""
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user on x86-64")
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    weight = torch.rand(15, 256, generator=torch.Generator().manual_seed(0)) ** 8
    # The last column is not protected, to show that this CPU does saturate.
    levels = np.vstack(
        [round_weights(weight, PAIRED)[0].numpy(), np.full((1, 256), 127, np.int8)]
    ).T
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, ["rows", 256])],
        [helper.make_tensor_value_info("y", TensorProto.INT32, ["rows", 16])],
        [numpy_helper.from_array(levels, "w")],
    )
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), tmp_path / "p.onnx")
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", PRODUCT, tmp_path / "p.onnx"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    exact = (255 * levels.astype(int).sum(0)).tolist()
    assert len(lines) == 2
    for line in lines:
        found = [int(value) for value in line.strip("[]").split(",")]
        assert found[:-1] == exact[:-1]
    assert found[-1] != exact[-1]

"""The code in csrc/, driven by the programs in native/, under sanitizers."""

import shutil
import subprocess
import sys

import pytest

from material import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


def output_of(name, folder, sanitizers="address,undefined"):
    flags = ["-std=c++17", "-O1", "-w", "-pthread", "-fno-sanitize-recover=all"]
    flags += [f"-fsanitize={sanitizers}", "-I", ROOT / "csrc", "-o", folder / name]
    subprocess.run(["c++", *flags, ROOT / "tests" / "native" / f"{name}.cpp"], check=True)
    # ThreadSanitizer cannot place its shadow memory among the newest kernels' random addresses.
    fixed_addresses = ["setarch", "-R"] if sys.platform == "linux" else []
    done = subprocess.run([*fixed_addresses, folder / name], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_mel_stream_and_the_ring(tmp_path, sanitizers):
    assert output_of("streams", tmp_path, sanitizers) == ["ok"]


def test_attention_at_every_vector_width(tmp_path):
    errors = map(float, output_of("attention", tmp_path))
    in_floats, in_bytes, mean_in_bytes, sharp, mean_sharp = errors
    assert in_floats < 1e-5
    # A value's channel spans 4, in 254 levels. Rounded scores lose more where two keys nearly tie.
    assert mean_in_bytes < 4 / 254 and in_bytes < 8 * 4 / 254
    # Queries twice as large double the scores' error.
    assert mean_sharp < 2 * 4 / 254 and sharp < 16 * 4 / 254


def test_projections_with_every_instruction_set_of_this_cpu(tmp_path):
    kernels, error = map(float, output_of("projection", tmp_path))
    if not kernels:
        pytest.skip("the kernels need x86 with AVX2")
    assert error < 1e-4

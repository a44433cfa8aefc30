"""Exports that collide or die, damaged manifests, and input past the limits."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest

import voxrt
from material import COMMAND, SAMPLE, SAMPLE_WORDS, assert_refused, run, words
from voxrt_exporters.publish import staging


def test_two_first_uses_at_once_export_only_once(tiny, tmp_path):
    tiny["ggml-int8"]  # so that it is known to download
    env, pipe = os.environ | {"VOXRT_CACHE": str(tmp_path)}, subprocess.PIPE
    command = [*COMMAND, "transcribe", "--sample", "--model", "whisper-tiny"]
    both = [subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, text=True) for _ in "ab"]
    outputs = [process.communicate(timeout=600) for process in both]
    assert [words(out) for out, _ in outputs] == [SAMPLE_WORDS] * 2
    assert sorted("first time" in err for _, err in outputs) == [False, True]


HALFWAY = """
import pathlib, sys, time
from voxrt_exporters.publish import staging
with staging(pathlib.Path(sys.argv[1])) as folder:
    (folder / "half").touch()
    print(flush=True)
    time.sleep(600)
"""


def test_a_killed_export_harms_nothing_and_is_cleared_by_the_next(seeded_bundle, tmp_path):
    def export_again():
        with staging(out) as folder:
            shutil.copytree(seeded_bundle, folder, dirs_exist_ok=True)

    out = shutil.copytree(seeded_bundle, tmp_path / "out")
    with subprocess.Popen([sys.executable, "-c", HALFWAY, out], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        export_again()
        assert len(list(tmp_path.rglob("half"))) == 1  # a running one is left alone
        process.kill()
    voxrt.load(out)
    export_again()
    assert list(tmp_path.iterdir()) == [out]


def test_a_cache_that_cannot_be_written(seeded_bundle):
    env = {"VOXRT_CACHE": str(seeded_bundle / "manifest.json" / "cache")}  # not even by root
    assert_refused(run("transcribe", "--sample", env=env), 1, "set VOXRT_CACHE")
    assert run("transcribe", "--sample", "--model", seeded_bundle, env=env).returncode == 0


ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    10**5,
    2**31,
    2**70,
    0.5,
    1e308,
    "",
    "x",
    "../a",
    "/etc/passwd",
    "9*T",
    [],
    [0],
    {},
]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def test_an_edited_manifest_gives_an_error_or_a_result_and_never_a_crash(seeded, tmp_path):
    folder = shutil.copytree(seeded["ggml-int8"], tmp_path / "bundle")
    text, refused = (folder / "manifest.json").read_text(), 0
    for case in range(int(os.environ.get("VOXRT_FUZZ_CASES", 400))):
        manifest, chance = json.loads(text), random.Random(case)
        part = chance.choice([manifest, manifest["pipeline"], manifest["graphs"]])
        owner, key = chance.choice(list(places(part)))
        owner[key] = chance.choice(ODD)
        (folder / "manifest.json").write_text(json.dumps(manifest))
        try:
            voxrt.load(folder, threads=1).transcribe(
                SAMPLE[4000:9000], language="en", vad=case % 2 > 0
            )
        except voxrt.VoxrtError:
            refused += 1
        except Exception as error:
            pytest.fail(f"case {case}, {key} = {owner[key]!r}: {error!r}")
    assert 200 < refused < case


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_input_past_a_limit_is_refused_within_a_memory_cap(seeded_bundle, tmp_path):
    import resource

    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    folder = shutil.copytree(seeded_bundle, tmp_path / "bundle")
    os.truncate(folder / "manifest.json", 2**36)
    (huge := tmp_path / "huge.wav").touch()
    os.truncate(huge, 2**36)
    for arguments, status, cause in [
        (["inspect", folder], 1, "over 16777216 bytes"),
        (["transcribe", huge, "--model", seeded_bundle], 1, "not audio"),
        (["profile", "--reference", huge, "--model", seeded_bundle], 1, "over 4194304 bytes"),
        (["transcribe", "--sample", "--model", seeded_bundle, "--beam-size", 10**9], 2, "1 to 16"),
    ]:
        assert_refused(run(*arguments, preexec_fn=capped), status, cause)

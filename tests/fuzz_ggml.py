"""fuzz_ggml.py BUNDLE COUNT [SEED]: runs a Whisper bundle with one thing at a time changed in its
GGUF file. Prints how many were refused, and how many ran. Anything else is a fault."""

import json
import random
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np

from voxrt import BackendError
from voxrt.backends import EngineOptions
from voxrt.backends.engines import open_backend
from voxrt.backends.ggml.graph import GRAPHS_KEY
from voxrt.backends.ggml.operators import Operators
from voxrt.bundle import Bundle

OPS = [*vars(Operators), "input", "visible", "weight", "state"]
NUMBERS = [-(2**40), -1, 0, 1, 2, 3, 4, 5, 31, 32, 64, 1000, 2**31, 2**63]


def change(graphs, chance):
    graph = chance.choice(list(graphs.values()))
    index = chance.randrange(len(graph["nodes"]))
    node = graph["nodes"][index]
    node += [[] for _ in range(5 - len(node))]
    _, inputs, sizes, numbers, names = node
    kind = chance.randrange(7)
    if kind == 0:
        node[0] = chance.choice(OPS)
    elif kind <= 2 and inputs:
        inputs[chance.randrange(len(inputs))] = chance.randrange(index + 2)
    elif kind <= 4 and sizes:
        term = [chance.choice(NUMBERS), chance.choice([[], [], ["T"], ["Q"], ["?"]])]
        sizes[chance.randrange(len(sizes))] = [term]
    elif kind == 5:
        node[3], node[4] = (
            [chance.choice(NUMBERS) for _ in numbers],
            [chance.choice(["matrix3", "tokens", "add", "cache0_keys"]) for _ in names],
        )
    else:
        graph["outputs"] = dict.fromkeys(graph["outputs"], index)
        graph["writes"] = [chance.randrange(len(graph["nodes"]))]


def mutated(data, chance):
    start = data.index(GRAPHS_KEY.encode()) + len(GRAPHS_KEY) + 4
    stop = start + 8 + struct.unpack_from("<Q", data, start)[0]
    if chance.random() < 0.15:  # the header, or the list of tensors
        place = chance.choice([chance.randrange(start + 8), stop + chance.randrange(4000)])
        cut = data[:place] + bytes([chance.randrange(256)]) + data[place + 1 :]
        return cut[: chance.choice([len(data)] * 5 + [chance.randrange(len(data))])]
    graphs = json.loads(data[start + 8 : stop])
    change(graphs, chance)
    text = json.dumps(graphs, separators=(",", ":")).encode()
    text += b" " * ((stop - start - 8 - len(text)) % 32)  # so that the data stays aligned
    return data[:start] + struct.pack("<Q", len(text)) + text + data[stop:]


def exercise(bundle):
    backend = open_backend(bundle, EngineOptions(threads=1))
    features = {"features": np.ones((1, 16, 80), np.float32), "lengths": np.array([16])}
    encoded = backend.run("encoder", features | {"padding_bias": np.zeros(64, np.float32)})
    state = backend.new_state(1)
    state.run("cross_kv", encoded, range(1))
    step = {"tokens": np.array([[1, 2]]), "positions": np.array([[0, 1]]), "wanted": np.array([1])}
    memory = {"memory_bias": np.zeros((1, 8), np.float32), "memory_lengths": np.array([8])}
    state.run("decoder", step | memory, range(1))


def main(source, count, seed="0"):
    refused = 0
    with tempfile.TemporaryDirectory() as work:
        bundle = Bundle.open(shutil.copytree(source, Path(work) / "bundle"))
        data = bundle.path("model.gguf").read_bytes()
        for case in range(int(seed), int(seed) + int(count)):
            print("case", case, file=sys.stderr, flush=True)
            bundle.path("model.gguf").write_bytes(mutated(data, random.Random(case)))
            try:
                exercise(bundle)
            except BackendError:
                refused += 1
    print(refused, int(count) - refused)


main(*sys.argv[1:])

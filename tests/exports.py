"""Bundles that several tests share, exported two at a time: tracing keeps only one core busy."""

import functools
import importlib.util
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

import voxrt
from voxrt.backends.engines import ENGINES
from voxrt.bundle import Bundle


@functools.cache
def _pool():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


def _export(source, folder, target, precision, options):
    import torch

    import voxrt_exporters

    torch.set_num_threads(1)
    if folder.exists():
        return folder
    return voxrt_exporters.export(source, folder, target=target, precision=precision, **options)


def _installed(name):
    return importlib.util.find_spec(ENGINES[name.rpartition("-")[0]].package) is not None


class Exports:
    """One checkpoint's bundles, by target and precision: `exports["onnx-int8"]`."""

    def __init__(self, source, folder, **options):
        self.source, self._folder, self._options, self._jobs = source, folder, options, {}

    def start(self, *names):
        for name in filter(_installed, names):
            if name not in self._jobs:
                target, _, precision = name.rpartition("-")
                job = self.source, self._folder / name, target, precision, self._options
                self._jobs[name] = _pool().submit(_export, *job)

    def __getitem__(self, name):
        if not _installed(name):
            pytest.skip(f"the engine for {name} is not installed")
        self.start(name)
        # All of them, so that no test shares the cores with an export.
        for job in self._jobs.values():
            job.exception()
        if "could not download" in str(self._jobs[name].exception()):
            pytest.skip(f"{self.source} cannot be downloaded here")
        return self._jobs[name].result()


def load(folder, **options):
    """As voxrt.load, except that off macOS a Core ML bundle is evaluated."""
    if Bundle.open(folder).manifest.target != "coreml" or sys.platform == "darwin":
        return voxrt.load(folder, **options)
    from voxrt_exporters.targets.coreml_evaluator import evaluate_bundle

    with mock.patch("voxrt.loading.open_backend", lambda bundle, _: evaluate_bundle(bundle)):
        return voxrt.load(folder, **options)

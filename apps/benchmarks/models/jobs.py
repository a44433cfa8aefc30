"""Runs each measurement in a process of its own, so that its threads and memory are its alone."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

THREADS = 2
Result = TypeVar("Result")


def apart(job: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def elapsed_ms(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1e3


def median_ms(call: Callable[[], object], runs: int = 5) -> float:
    """After a warm-up."""
    call()
    return statistics.median(elapsed_ms(call) for _ in range(runs))


def use_torch() -> Any:
    import torch

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    return torch


def read_gb_per_s() -> float:
    """How fast the threads read memory that is far larger than the caches."""
    values = use_torch().ones(2**28)
    return max(float(values.nbytes / elapsed_ms(values.sum) / 1e6) for _ in range(10))

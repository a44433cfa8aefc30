"""Two batches side by side, each on a thread of its own.

One batch cannot keep two cores busy: a small model's operators are too short to share out well,
and the work between them is serial. A second batch fills those gaps.
"""

import contextvars
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import voxrt.cancelling as cancelling
from voxrt.pipelines.batch import BATCH_ROWS, Batch, Job

LANES = 2
FEWEST_JOBS = 6  # fewer are done sooner by one batch that has all the threads
LARGEST_BUNDLE_BYTES = (
    2**29
)  # a larger model has few gaps, and a second set of its buffers is costly


def run_in_lanes(new_batch: Callable[[], Batch], jobs: Iterator[Job]) -> Iterator[None]:
    """Yields whenever a job may have been finished. `jobs` is read on the caller's thread."""
    waiting: deque[Job] = deque()
    news: queue.SimpleQueue[Future[None] | None] = queue.SimpleQueue()
    stopped = threading.Event()

    def next_job() -> Job | None:
        try:
            job = waiting.popleft()
        except IndexError:
            return None
        news.put(None)
        return job

    def work() -> None:
        # Kept in the future, the exception would hold this batch until a garbage collection.
        with suppress(cancelling.Cancelled):
            for finished in new_batch().run(next_job) if waiting else ():
                if stopped.is_set():
                    return
                if finished:
                    news.put(None)

    # A lane ends once it has nothing to do, so none is left waiting if the caller walks away.
    lanes: set[Future[None]] = set()
    with ThreadPoolExecutor(LANES, "voxrt") as pool:
        try:
            while True:
                if job := next(jobs, None) if len(waiting) < BATCH_ROWS else None:
                    waiting.append(job)
                elif not (lanes or waiting):
                    return
                if waiting and len(lanes) < LANES:
                    lane = pool.submit(contextvars.copy_context().run, work)
                    lanes.add(lane)
                    lane.add_done_callback(news.put)
                elif (not job or not news.empty()) and (ended := news.get()):
                    lanes.remove(ended)
                    ended.result()
                    cancelling.check()
                yield
        finally:
            stopped.set()
            waiting.clear()

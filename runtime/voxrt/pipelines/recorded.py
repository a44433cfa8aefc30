"""Transcribes recordings. Their windows share batches, and the text comes out in order."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from voxrt.audio.windows import Window
from voxrt.errors import VoxrtError
from voxrt.pipelines.batch import Batch, Job, Language
from voxrt.pipelines.lanes import FEWEST_JOBS, run_in_lanes
from voxrt.pipelines.language import LanguageEvidence
from voxrt.pipelines.options import SpeechOptions
from voxrt.pipelines.recognizer import Recognizer
from voxrt.results import Segment

LANGUAGE_WINDOWS = 8  # at most this many are heard before a language is chosen


class _Jobs:
    """One recording's, from when they are cut until their text is given out."""

    def __init__(self, windows: Iterator[Window], evidence: LanguageEvidence) -> None:
        self._windows, self.language = windows, Language(evidence)
        self.held: deque[Job] = deque()
        self.all_cut = False

    def __iter__(self) -> Iterator[Job]:
        jobs = (Job(window, self.language) for window in self._windows)
        if not self.language.evidence.settled:
            self.language.unheard += itertools.islice(jobs, LANGUAGE_WINDOWS)
        for job in itertools.chain(list(self.language.unheard), jobs):
            self.held.append(job)
            yield job
        self.all_cut = True


class RecordedTranscriber:
    """Iterating yields each window's segments, in order, with the time reached."""

    def __init__(self, jobs: _Jobs, work: Iterator[object]) -> None:
        self._jobs, self._work = jobs, work

    @property
    def language(self) -> str | None:
        return self._jobs.language.evidence.result

    def __iter__(self) -> Iterator[tuple[list[Segment], float]]:
        held = self._jobs.held
        for _ in itertools.chain([None], self._work, [None]):
            while held and (segments := held[0].segments) is not None:
                window = held.popleft().window
                yield segments, window.start_s + window.duration_s
            if self._jobs.all_cut and not held:
                return
        raise VoxrtError("the work on these recordings was cut off by an earlier error")


def transcribers(
    recognizer: Recognizer,
    recordings: Iterable[Iterator[Window]],
    options: SpeechOptions,
    lane_recognizer: Callable[[], Recognizer] | None = None,
) -> Iterator[RecordedTranscriber]:
    """One for each recording. Iterating any of them advances them all.

    lane_recognizer: gives the same model with threads to spare, if lanes are worth having.
    """
    evidence = recognizer.check(options)
    given, worked = itertools.tee(_Jobs(windows, evidence) for windows in recordings)

    def work(jobs: Iterator[Job]) -> Iterator[object]:
        first = list(itertools.islice(jobs, FEWEST_JOBS))
        many, jobs = len(first) == FEWEST_JOBS, itertools.chain(iter(first), jobs)
        del first  # so that they are freed once they are done
        if many and lane_recognizer:
            yield from run_in_lanes(lambda: Batch(lane_recognizer(), options), jobs)
        else:
            yield from Batch(recognizer, options).run(lambda: next(jobs, None))

    shared = work(itertools.chain.from_iterable(worked))
    return (RecordedTranscriber(jobs, shared) for jobs in given)

"""WhisperLiveKit with its defaults, fed at the pace of speech. Runs in an environment of its own.

livekit_worker.py CHECKPOINT_FOLDER WARM_UP_FILE LANGUAGE FILE
Prints a JSON line for each update: seconds from the start, all committed text, and the guess.
"""

import asyncio
import json
import sys
import time
from typing import Any

import soundfile
from whisperlivekit.test_harness import TestHarness

BLOCK = 1600


async def main(checkpoint: str, warm_up: str, language: str, file: str) -> None:
    samples, rate = soundfile.read(file, dtype="int16")
    # Without a warm-up file of ours, it downloads one.
    async with TestHarness(model_path=checkpoint, warmup_file=warm_up, lan=language) as harness:
        started = time.perf_counter()

        def show(state: Any) -> None:
            now_s = time.perf_counter() - started
            print(json.dumps([now_s, state.committed_text, state.buffer_transcription]), flush=True)

        harness.on_update(show)
        for start in range(0, len(samples), BLOCK):
            await asyncio.sleep(started + (start + BLOCK) / rate - time.perf_counter())
            await harness.feed_pcm(samples[start : start + BLOCK].tobytes(), speed=0)
        show(await harness.finish(timeout=120))


asyncio.run(main(*sys.argv[1:]))

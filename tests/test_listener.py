"""The listener and `voxrt transcribe mic`, through a real virtual microphone."""

import asyncio
import itertools
import json
import os
import pty
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

import voxrt
from material import (
    COMMAND,
    LIGHTS,
    LIGHTS_WORDS,
    RATE,
    SAMPLE,
    assert_refused,
    join,
    run,
    silence,
    words,
)
from voxrt import (
    DeviceBack,
    DeviceLost,
    Level,
    Listener,
    Overload,
    Ready,
    SpeechEnd,
    SpeechStart,
    Update,
    listener,
    turn,
)


def committed(events):
    return words("".join(event.committed for event in events if isinstance(event, Update)))


def start_command(*arguments, stdout=subprocess.PIPE, **more):
    command = [*COMMAND, "transcribe", "mic", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True, **more)
    assert "Listening to" in process.stderr.readline()
    return process


def test_speech_during_the_load_and_just_before_the_stop_is_kept(server, model):
    loaded = threading.Event()
    with Listener(lambda: loaded.wait() and model, device="virtual") as ear:
        server.say(LIGHTS[: -RATE // 4])
        ear.stop()
        loaded.set()
        events = list(ear)
    assert committed(events) == LIGHTS_WORDS
    early = events[: events.index(Ready())]
    assert all(isinstance(event, Level) for event in early)
    assert max(event.peak for event in early) > 0.3
    assert "voxrt" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("fault", ["unplugged", "server dies", "callbacks stop"])
def test_a_lost_device_keeps_the_text_and_a_restart_works(server, model, fault):
    with Listener(model, device="virtual", language="en", reconnect=False) as ear:
        server.say(LIGHTS)
        if fault == "unplugged":
            server.control("unload-module", "2")
        else:
            server.process.send_signal(signal.SIGKILL if fault == "server dies" else signal.SIGSTOP)
        events = list(ear)
    server.stop()
    assert committed(events) == LIGHTS_WORDS
    assert isinstance(events[-1], DeviceLost) and "Virtual" in events[-1].message
    server.start()
    with ear:
        server.say(LIGHTS)
    assert committed(ear) == LIGHTS_WORDS


def test_ctrl_c_finishes_the_last_words_and_writes_the_file(server, model, tmp_path):
    process = start_command("-o", tmp_path / "notes.srt")
    server.say(LIGHTS[: -RATE // 4])
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, err, words(out)) == (0, "", LIGHTS_WORDS)
    assert "\x1b" not in out and out.endswith("\n")
    number, times, *lines = (tmp_path / "notes.srt").read_text().splitlines()
    assert (number, "-->" in times, words(" ".join(lines))) == ("1", True, LIGHTS_WORDS)


def test_jsonl_events_end_with_the_lost_device(server, model):
    process = start_command("--format", "jsonl", "--device", "Virtual")
    server.say(LIGHTS)
    server.stop()
    out, err = process.communicate(timeout=60)
    events = [json.loads(line) for line in out.splitlines()]
    assert (events[0]["event"], events[-1]["event"]) == ("ready", "device_lost")
    assert words("".join(event.get("committed", "") for event in events)) == LIGHTS_WORDS
    assert process.returncode == 1 and "reconnect" in err


def test_a_terminal_gets_dim_guesses_and_a_meter(server, model):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "PYTHONIOENCODING": "utf-8", "COLUMNS": "100"}
    env.pop("NO_COLOR", None)
    process, screen = start_command("-l", "en", stdout=theirs, env=env), bytearray()
    os.close(theirs)

    def read():
        try:
            while data := os.read(ours, 4096):
                screen.extend(data)
        except OSError:  # how a terminal says that its program has gone
            pass

    reader = threading.Thread(target=read)
    reader.start()
    while b"listening" not in screen and process.poll() is None:
        time.sleep(0.05)
    server.say(LIGHTS)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    reader.join()
    os.close(ours)
    shown = screen.decode()
    assert "\x1b[2m " in shown and "\x1b[32m━━━━━━" in shown
    assert "Please turn off the lights when you leave the room.\r\n" in shown


def test_devices_are_listed_and_chosen(server):
    assert "Monitor of Virtual" in run("devices").stdout
    assert_refused(run("transcribe", "mic", "--device", "99"), 1, "no microphone matches '99'")
    assert_refused(run("transcribe", "mic", "--device", "monitor"), 1, "more than one")


def test_no_microphone(monkeypatch, tmp_path):
    monkeypatch.setenv("PULSE_SERVER", f"unix:{tmp_path}/nothing")
    if voxrt.devices():
        pytest.skip("this machine has a microphone")
    assert_refused(run("transcribe", "mic"), 1, "no microphone")
    assert_refused(run("devices"), 1, "no microphone")


class Burst:
    """Delivers all its audio at once, in uneven blocks: far faster than any engine."""

    name, sample_rate, channels = "a burst", RATE, 1

    def __init__(self, audio):
        self.audio = audio

    def start(self, deliver):
        for block in np.array_split(self.audio, len(self.audio) // 777):
            deliver(block)

    def close(self):
        pass


def test_lost_audio_is_reported(model):
    audio = join(LIGHTS, silence(turn.BUFFER_S + 7 - len(LIGHTS) / RATE))
    with Listener(model, device=Burst(audio)) as ear:
        pass
    events = list(ear)
    assert committed(events) == LIGHTS_WORDS
    assert sum(e.dropped_s for e in events if isinstance(e, Overload)) == pytest.approx(7, abs=0.1)


def test_an_error_on_the_worker_reaches_the_caller(model):
    ear = Listener(model, device=Burst(LIGHTS), language="klingon")
    with ear, pytest.raises(voxrt.OptionError, match="klingon"):
        list(ear)


def kinds(events):
    """Their types in order, without levels, and with a run of updates as one."""
    types = (type(event) for event in events if not isinstance(event, Level))
    return [kind for kind, _ in itertools.groupby(types)]


def test_a_device_that_comes_back_is_heard_again_on_the_same_clock(server, model):
    events = []
    with Listener(model, device="virtual", language="en") as ear:
        server.say(LIGHTS)
        server.stop()
        events += itertools.takewhile(lambda event: not isinstance(event, DeviceLost), ear)
        server.start()
        events += itertools.takewhile(lambda event: not isinstance(event, DeviceBack), ear)
        server.say(LIGHTS)
    events += ear
    assert committed(events) == LIGHTS_WORDS * 2
    starts = [word.start for event in events if isinstance(event, Update) for word in event.words]
    assert starts == sorted(starts) and starts[10] - starts[9] > listener.LOST_AFTER_S


def test_push_to_talk_with_a_callback(server, model):
    events = []
    with Listener(
        model, device="virtual", language="en", paused=True, on_event=events.append
    ) as ear:
        server.say(SAMPLE[:32000])
        with ear.talking():
            server.say(LIGHTS)
        assert ear.paused
        time.sleep(0.3)
        server.say(SAMPLE[:32000])
    assert committed(events) == LIGHTS_WORDS
    assert kinds(events) == [Ready, SpeechStart, Update, SpeechEnd]
    assert next(e for e in events if isinstance(e, Update) and e.words).words[0].start > 2


def test_asyncio(model):
    async def dictate():
        events = []
        async with Listener(model, device=Burst(join(LIGHTS, silence(2), LIGHTS))) as ear:
            async for event in ear:
                events.append(event)
                ear.stop()
        return events

    events = asyncio.run(dictate())
    assert committed(events) == LIGHTS_WORDS * 2
    assert kinds(events) == [Ready, *[SpeechStart, Update, SpeechEnd] * 2]


def test_an_error_that_nobody_reads_is_not_lost(model):
    with pytest.raises(voxrt.BundleError, match="nope"), Listener("nope", device=Burst(LIGHTS)):
        pass
    errors, options = [], {"device": Burst(LIGHTS), "on_event": print, "language": "klingon"}
    with pytest.raises(voxrt.OptionError, match="klingon"), Listener(model, **options):
        pass
    with Listener(model, on_error=errors.append, **options):
        pass
    assert "klingon" in str(errors[0])

"""The listener and `voxrt transcribe mic`, through a real virtual microphone."""

import json
import os
import pty
import shutil
import signal
import subprocess
import tempfile
import threading
import time

import numpy as np
import pytest
import soundfile
import soxr

import voxrt
from material import COMMAND, LIGHTS, LIGHTS_WORDS, RATE, assert_refused, join, run, silence, words
from voxrt import DeviceLost, Level, Listener, Overload, Ready, Update, listener


class SoundServer:
    def __init__(self, folder):
        self.folder = folder
        self.start()

    def start(self):
        modules = [
            f"module-native-protocol-unix socket={self.folder}/socket auth-anonymous=1",
            "module-null-sink sink_name=spare norewinds=1",
            "module-null-sink sink_name=virtual rate=44100 channels=2 norewinds=1 "
            "sink_properties=device.description=Virtual",
        ]
        self.process = subprocess.Popen(
            ["pulseaudio", "-n", "--daemonize=no", "--exit-idle-time=-1"]
            + [f"--load={module}" for module in modules],
            env={**os.environ, "HOME": self.folder},
            stderr=subprocess.DEVNULL,
        )
        for _ in range(200):
            if self.control("set-default-source", "virtual.monitor") == 0:
                return
            time.sleep(0.05)
        pytest.fail("PulseAudio did not start")

    def control(self, *arguments):
        return subprocess.run(["pactl", *arguments], capture_output=True).returncode

    def say(self, audio):
        """Returns when it has been played. The right channel is wired backwards."""
        audio = soxr.resample(audio, RATE, 44100)
        soundfile.write(f"{self.folder}/say.wav", np.stack([audio, -audio], 1), 44100)
        subprocess.run(["paplay", "-d", "virtual", f"{self.folder}/say.wav"], check=True)

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def server(monkeypatch):
    if not (shutil.which("pulseaudio") and shutil.which("paplay")):
        pytest.skip("needs pulseaudio and pulseaudio-utils")
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        monkeypatch.setenv("PULSE_SERVER", f"unix:{folder}/socket")
        running = SoundServer(folder)
        yield running
        running.stop()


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
    with Listener(model, device="virtual", language="en") as ear:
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
    audio = join(LIGHTS, silence(listener.BUFFER_S + 7 - len(LIGHTS) / RATE))
    with Listener(model, device=Burst(audio)) as ear:
        pass
    events = list(ear)
    assert committed(events) == LIGHTS_WORDS
    assert sum(e.dropped_s for e in events if isinstance(e, Overload)) == pytest.approx(7, abs=0.1)


def test_an_error_on_the_worker_reaches_the_caller(model):
    ear = Listener(model, device=Burst(LIGHTS), language="klingon")
    with ear, pytest.raises(voxrt.OptionError, match="klingon"):
        list(ear)

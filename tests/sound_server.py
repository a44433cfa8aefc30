"""A real virtual microphone."""

import os
import shutil
import subprocess
import tempfile
import time

import numpy as np
import pytest
import soundfile
import soxr

from material import RATE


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

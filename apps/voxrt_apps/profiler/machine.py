"""What this computer is, and how much memory this process has used."""

import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from voxrt_apps.profiler.report import Machine


def describe_machine() -> Machine:
    versions = {name: metadata.version(name) for name in ("voxrt-sdk", "numpy")}
    return Machine(
        _cpu_name(),
        os.cpu_count() or 1,
        f"{platform.system()} {platform.machine()}",
        {"python": platform.python_version(), **versions},
    )


def _cpu_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(
            ["sysctl", "-n", "machdep.cpu.brand_string"], text=True
        ).strip()
    if sys.platform != "linux":
        return platform.processor()
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.+)", info, re.MULTILINE)
    # These decide how fast int8 runs.
    features = dict.fromkeys(
        re.findall(r"\b(avx2|avx512f|avx512_vnni|amx_int8|asimddp|i8mm)\b", info)
    )
    return f"{name[1] if name else platform.machine()} ({' '.join(features) or 'no int8 SIMD'})"


def peak_memory_mb(pid: int | str = "self") -> float | None:
    """Another process can be named on Linux only."""
    if sys.platform == "linux":
        # Not getrusage: on Linux it starts from the peak of the process that launched this one.
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        return round(int(peak[1]) * 1024 / 1e6, 1) if peak else None
    if sys.platform == "darwin":
        import resource

        return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 1)
    return None

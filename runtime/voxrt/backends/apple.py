"""What the backends that use Core ML need of the machine."""

import platform

from voxrt.errors import PlatformError

FIRST_MACOS = 15  # the first with MLState


def require_core_ml(target: str) -> None:
    release = platform.mac_ver()[0]
    if int(release.split(".")[0] or 0) < FIRST_MACOS:
        here = f"macOS {release}" if release else platform.system()
        raise PlatformError(
            f"{target} bundles run only on macOS {FIRST_MACOS} or later, and this is {here}; "
            "use an onnx or executorch bundle here"
        )

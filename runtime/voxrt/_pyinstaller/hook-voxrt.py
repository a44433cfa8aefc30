"""What PyInstaller cannot see that voxrt needs, for ONNX bundles."""

from voxrt.catalog import SAMPLE

datas = [(str(SAMPLE), "voxrt/data")]
hiddenimports = ["voxrt.backends.onnx", "_cffi_backend"]  # the second is miniaudio's

"""Finds and loads NVIDIA's libraries, which come from wheels or from a system toolkit."""

import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path

from tinyflux.backend.extras import require

DRIVER = "libcuda.so.1"

_NAMES = {"cublas": "cuBLAS", "cudnn": "cuDNN", "cudart": "the CUDA runtime", "nvrtc": "NVRTC"}


@functools.cache
def load(name: str) -> str:
    """Loads a library, with those that it needs, and gives its path."""
    pathfinder = require("cuda.pathfinder", "cuda", "Using a GPU")
    try:
        path = pathfinder.load_nvidia_dynamic_lib(name).abs_path
    except pathfinder.DynamicLibNotFoundError as error:
        if name == "cudnn" and (wheel := _cudnn_of_wheel()):  # Older pathfinders do not know it.
            ctypes.CDLL(wheel)
            return wheel
        raise RuntimeError(
            f"using a GPU needs {_NAMES[name]}, which was not found. Install the 'cuda' extra: "
            'run pip install ".[cuda]" in a checkout of tinyflux.'
        ) from error
    if name == "nvrtc":  # It looks for this by name, and so does not find the one beside it.
        for builtins in Path(path).parent.glob("libnvrtc-builtins.so.13.*"):
            ctypes.CDLL(str(builtins))
    return str(path)


def _cudnn_of_wheel() -> str | None:
    paths = (Path(root, "nvidia", "cudnn", "lib", "libcudnn.so.9") for root in sys.path)
    return next((str(path) for path in paths if path.exists()), None)


def locate(name: str) -> str:
    """The path of "cublas" or "cudnn". It is empty if cuDNN is turned off or missing."""
    if name != "cudnn":
        return load(name)
    if os.environ.get("TINYFLUX_CUDNN") == "0":
        return ""
    try:
        for needed in ("cudart", "cublas", "nvrtc"):
            load(needed)
        return load(name)
    except RuntimeError as error:
        warnings.warn(f"{error} Until then, slower kernels take its place.", stacklevel=2)
        return ""

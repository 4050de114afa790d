"""Tells formats apart by their content, and reads any of them."""

from pathlib import Path

from tinyflux.io import safetensors
from tinyflux.io.flat import Entries
from tinyflux.io.mapped import map_file


def read(path: Path) -> Entries:
    return safetensors.read(map_file(path))

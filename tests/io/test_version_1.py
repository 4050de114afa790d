"""version_1.safetensors is permanent: never write it again. Every release must read it."""

import io
import math
from pathlib import Path

import numpy as np

import tinyflux as fx
from tinyflux.io import formats, safetensors

FILE = Path(__file__).with_name("version_1.safetensors")
CONTENTS = {
    "model.0.weight": np.array([[1, 2, 3], [4, 5, 6]], np.float32),
    "model.0.bias": np.array([1.5, -2.5], fx.bfloat16),
    "half": np.array([0.25], np.float16),
    "mask": np.array([True, False, True]),
    "step": np.array(7, np.int64),
    "empty": np.zeros((0, 2), np.float64),
    "epoch": 3,
    "best": -math.inf,
    "losses.0": 0.1,
    "name": "naïve",
    "done": False,
    "note": None,
}


def test_it_reads():
    entries = formats.read(FILE)
    assert list(entries) == list(CONTENTS)
    for key, expected in CONTENTS.items():
        assert type(entries[key]) is type(expected)
        np.testing.assert_array_equal(entries[key], expected, strict=True)


def test_the_writer_cannot_change_without_a_new_version():
    file = io.BytesIO()
    safetensors.write(file, CONTENTS)
    assert (safetensors.VERSION, file.getvalue()) == (1, FILE.read_bytes())

"""Runs the tests of kernels again on each other instruction set that this machine has."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tinyflux.backend import cpu

ROOT = Path(__file__).parents[2]
PATTERNS = [
    "ops/test_table.py",
    "ops/test_semantics.py",
    "autodiff/test_programs.py",
    "kernels/test_*.py",
    "*/test_*kernel*.py",
    "sequences/test_attention.py",
    "sequences/test_recurrent.py",
]
# These vary what Python does, and reach no kernel that the others do not.
LEFT_OUT = [
    "ops/test_table.py::test_numpy_dispatches",
    "ops/test_table.py::test_each_input_alone",
    "ops/test_table.py::test_first_and_second_derivatives",
    "autodiff/test_programs.py::test_second_order",
    "autodiff/test_programs.py::test_checkpoint",
    "autodiff/test_programs.py::test_a_reusable_tape",
    "autodiff/test_programs.py::test_shadows",
    "autodiff/test_programs.py::test_gradient_into_shadows",
]


@pytest.mark.parametrize("name", sorted(cpu.instruction_sets().keys() - {cpu.instruction_set}))
def test_another_instruction_set(name):
    matches = [sorted(ROOT.glob(f"tests/{pattern}")) for pattern in PATTERNS]
    assert all(matches), "a pattern no longer matches any file"
    files = dict.fromkeys(str(p) for paths in matches for p in paths if p.parent.name != "cuda")
    options = [f"--deselect=tests/{name}" for name in LEFT_OUT]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *options, *files],
        cwd=ROOT,
        env=os.environ | {"TINYFLUX_CPU_ISA": name},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tinyflux as fx


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_killed_run_resumes_to_the_same_bits(tmp_path, mode):
    def run(name, *options):
        script = Path(__file__).with_name("resumable.py")
        return subprocess.call([sys.executable, script, tmp_path / name, mode, *options])

    assert run("unbroken") == 0
    assert run("broken", "step") == -signal.SIGKILL
    assert fx.load(tmp_path / "broken")["loader.position"] == 24
    assert run("broken", "save") == -signal.SIGKILL
    assert len(list(tmp_path.glob(".broken.*.tmp"))) == 1
    assert run("broken") == 0
    assert "losses.14" in fx.load(tmp_path / "broken")
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "unbroken").read_bytes()

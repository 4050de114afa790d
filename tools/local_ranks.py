"""Starts real ranks on this machine. They talk through shared memory and the loopback only."""

import os
import subprocess
import sys
from pathlib import Path

MPIEXEC = Path(sys.executable).with_name("mpiexec")
ROOT = Path(__file__).parents[1]


def launch(ranks: int, *arguments: object) -> subprocess.CompletedProcess[str]:
    """Runs Python with `arguments` on each rank, and returns the finished job."""
    local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")} | {
        "PYTHONPATH": str(ROOT),
        "MPIEXEC_TIMEOUT": "100",
        "OPENBLAS_NUM_THREADS": "1",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "UCX_TLS": "self,sm",
    }
    command = [MPIEXEC, *local, "-n", ranks, sys.executable, *arguments]
    return subprocess.run(
        list(map(str, command)),
        env=environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )

"""A training run that saves after every step, and can kill itself: FILE [step|save] [compiled]."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import tinyflux as fx
from tinyflux import losses, nn, optim
from tinyflux.core import host


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def train(path, options):
    fx.random.seed(1 if path.exists() else 0)  # Nothing of a resumed run may come from its seed.
    rng = np.random.default_rng(0)
    data = rng.normal(size=(40, 6)).astype(np.float32), rng.integers(3, size=40)
    model = nn.Chain(nn.Dense(6, 16), nn.BatchNorm(16, nn.relu), nn.Dropout(0.3), nn.Dense(16, 3))
    opt = fx.setup(optim.AdamW(optim.schedules.cosine(0.01, 15, warmup=2)), model)
    loader = fx.DataLoader(data, batch_size=8, shuffle=True)
    run = {"model": model, "opt": opt, "loader": loader, "rng": fx.random.state(), "losses": []}
    if path.exists():
        fx.loadmodel(run, path)

    def step(x, y):
        loss, (grad,) = fx.withgradient(lambda m: losses.cross_entropy(m(x), y), model)
        fx.update(opt, model, grad)
        return loss

    step = fx.compile(step, strict=True) if "compiled" in options else step
    while loader.epoch < 3:
        for batch in loader:
            run["losses"].append(step(*batch).item())
            if "step" in options and len(run["losses"]) == 4:
                die()
            if "save" in options and len(run["losses"]) == 11:
                host.download = die  # after the header has been written
            fx.save(path, run)


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2:])

"""Callbacks for `train`. They run in the order given, so put `Validate` before those that use it.

Under `distributed`, metrics are averaged over the ranks, and rank 0 alone writes files.
"""

import csv
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tinyflux import distributed
from tinyflux.backend.extras import require
from tinyflux.data import DataLoader
from tinyflux.io.checkpoints import loadmodel, save
from tinyflux.ops import random
from tinyflux.training.run import Averages, Callback, Run, arguments, check_batches, metrics_of
from tinyflux.tree.conversion import cpu
from tinyflux.tree.mapping import state

__all__ = ["CSVLog", "Callback", "Checkpoint", "EarlyStopping", "Run", "TensorBoardLog", "Validate"]


class Validate(Callback):
    """After each epoch, averages `metrics(model, *batch)` over `data`, as "val_loss" and so on.

    `metrics` is by default the training loss. It may also return just a dict.
    """

    def __init__(
        self, data: Iterable[Any], metrics: Callable[..., Any] | None = None, prefix: str = "val_"
    ) -> None:
        check_batches("Validate", data)
        self.data, self.metrics, self.prefix = data, metrics, prefix

    def on_epoch(self, run: Run) -> None:
        averages, measure = Averages(), self.metrics or run.loss
        for batch in self.data:
            averages.add(metrics_of(measure(run.model, *arguments(batch))), batch)
        if not averages:
            raise ValueError("Validate: the data has no batches. Pass a list or a DataLoader.")
        means = averages.means(over_ranks=True)
        run.metrics |= {self.prefix + name: value for name, value in means.items()}


class EarlyStopping(Callback):
    """Stops once `monitor` has gone `patience` epochs without improving by more than `min_delta`.

    `mode` says whether "min" or "max" is best. With `restore`, the model then goes back to its
    best epoch, as it does if training runs to the end.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str = "min",
        restore: bool = False,
    ) -> None:
        if mode not in ("min", "max") or patience < 1:
            raise ValueError(
                f"EarlyStopping needs mode 'min' or 'max' and patience of at least 1, but got "
                f"{mode!r} and {patience}."
            )
        self.monitor, self.patience, self.min_delta = monitor, patience, min_delta
        self.mode, self.restore = mode, restore

    def on_start(self, run: Run) -> None:
        self._best, self._waited, self._weights = math.inf, 0, None

    def on_epoch(self, run: Run) -> None:
        if self.monitor not in run.metrics:
            raise ValueError(
                f"EarlyStopping watches {self.monitor!r}, but the metrics are {list(run.metrics)}. "
                "Put Validate before it, or change monitor."
            )
        value = run.metrics[self.monitor] * (1 if self.mode == "min" else -1)
        if value < self._best - self.min_delta:
            self._best, self._waited = value, 0
            self._weights = cpu(state(run.model)) if self.restore else None
        else:
            self._waited += 1
            run.stop |= self._waited >= self.patience

    def on_end(self, run: Run) -> None:
        if self._weights is not None and (run.stop or run.epoch >= run.epochs):
            loadmodel(state(run.model), self._weights)


class Checkpoint(Callback):
    """Saves all that resuming takes, every `every` epochs and at the last, or every `steps` steps.

    The file holds "model", "opt", "rng", "epoch", "step" and, for a `DataLoader`, "data". `path`
    may contain `{epoch}` and `{step}`. With `resume`, training continues from the file if it
    exists, and `epochs` counts those already done.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        every: int = 1,
        *,
        steps: int | None = None,
        resume: bool = False,
    ) -> None:
        self.path, self.every, self.steps, self.resume = os.fspath(path), every, steps, resume
        if every < 1 or (steps is not None and steps < 1):
            raise ValueError(
                f"Checkpoint: intervals must be positive, but got {every} and {steps}."
            )
        if resume and self._file(0, 0) != self._file(1, 1):
            raise ValueError(f"Checkpoint resumes from one fixed file, but got {self.path!r}.")

    def on_start(self, run: Run) -> None:
        file = self._file(0, 0)
        exists = self.resume and file.exists()
        if self.resume and len(set(distributed.gather(exists))) > 1:
            raise FileNotFoundError(f"only some ranks see {file}. Put it on a shared file system.")
        if exists:
            loaded = loadmodel(self._contents(run, 0), file)
            run.epoch, run.step = loaded["epoch"], loaded["step"]

    def on_step(self, run: Run) -> None:
        if self.steps and run.step % self.steps == 0:
            was_last = isinstance(run.data, DataLoader) and not run.data.position
            self._save(run, run.epoch + was_last)

    def on_epoch(self, run: Run) -> None:
        if run.stop or run.epoch == run.epochs or (not self.steps and run.epoch % self.every == 0):
            self._save(run, run.epoch)

    def _file(self, epoch: int, step: int) -> Path:
        return Path(self.path.format(epoch=epoch, step=step)).expanduser()

    def _contents(self, run: Run, epoch: int) -> dict[str, Any]:
        device = next(iter(state(run.model).values())).device
        contents = {"model": run.model, "opt": run.opt, "rng": random.state(device)}
        if isinstance(run.data, DataLoader):
            contents["data"] = run.data
        return contents | {"epoch": epoch, "step": run.step}

    def _save(self, run: Run, epoch: int) -> None:
        if distributed.rank() == 0:
            file = self._file(epoch, run.step)
            file.parent.mkdir(parents=True, exist_ok=True)
            save(file, self._contents(run, epoch))


class CSVLog(Callback):
    """Writes a row for each epoch: "epoch", "step", then the metrics. A resumed run appends."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def on_epoch(self, run: Run) -> None:
        if distributed.rank() > 0:
            return
        rows: list[dict[str, Any]] = []
        if run.epoch > 1 and self.path.exists():
            with self.path.open(newline="") as file:
                rows = [row for row in csv.DictReader(file) if int(row["epoch"]) < run.epoch]
        rows.append({"epoch": run.epoch, "step": run.step, **run.metrics})
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("w", newline="") as file:  # All of it, as a column may be new.
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            writer.writeheader()
            writer.writerows(rows)


class TensorBoardLog(Callback):
    """Writes event files to `folder`: "step/loss" every `steps` steps, and "epoch/loss" and so on.

    It needs the `tensorboard` extra.
    """

    def __init__(self, folder: str | os.PathLike[str], steps: int = 10) -> None:
        if steps < 1:
            raise ValueError(f"TensorBoardLog: steps must be positive, but got {steps}.")
        self.folder, self.steps = os.fspath(folder), steps
        self._open = require("tensorboardX", "tensorboard", "TensorBoardLog").SummaryWriter

    def on_start(self, run: Run) -> None:
        self._writer = self._open(self.folder) if distributed.rank() == 0 else None

    def on_step(self, run: Run) -> None:
        if run.step % self.steps == 0:
            self._write("step", run.metrics, run.step)

    def on_epoch(self, run: Run) -> None:
        self._write("epoch", run.metrics, run.epoch)

    def on_end(self, run: Run) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write(self, group: str, metrics: dict[str, float], time: int) -> None:
        if self._writer is not None:
            for name, value in metrics.items():
                self._writer.add_scalar(f"{group}/{name}", value, time)

"""The cnn step under PyTorch's DistributedDataParallel, over Gloo on the loopback."""

import atexit
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, distributed

from benchmarks.entrants import with_torch
from benchmarks.workloads import Arrays


def join(rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    atexit.register(distributed.destroy_process_group)


def build(weights: Arrays, arrays: Arrays, parallel: bool) -> Callable[[], Tensor]:
    model, x = with_torch.prepared("cnn", weights, torch.tensor(arrays["x"]))
    if parallel:  # Neither side shares running statistics.
        model = torch.nn.parallel.DistributedDataParallel(
            model, broadcast_buffers=False, gradient_as_bucket_view=True
        )
    step = with_torch.train_step(model, x, torch.tensor(arrays["y"]))
    return lambda: step()[0]

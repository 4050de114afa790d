"""The GPU workloads in tinyflux. The large ones have bfloat16 weights with float32 masters."""

from collections.abc import Callable
from typing import Any

import tinyflux as fx
from benchmarks.entrants import with_tinyflux
from benchmarks.entrants.with_tinyflux import summarise as summarise
from benchmarks.gpu import queued
from benchmarks.workloads import LEARNING_RATE, Arrays
from tinyflux import models, nn, optim

LARGE: dict[str, Callable[[], nn.Layer]] = {
    "resnet50": lambda: models.ResNet((3, 4, 6, 3), bottleneck=True),
    "gpt2": models.GPT2,
}


def model(name: str) -> nn.Layer:
    fx.random.seed(0)
    return (with_tinyflux.MODELS | LARGE)[name]()


def weights(name: str) -> Arrays:
    return {key: x.numpy() for key, x in fx.state(model(name)).items()}


def build(
    name: str, arrays: Arrays, _: Arrays, compiled: bool, device: str, steps: int
) -> Callable[[], Any]:
    m = fx.fmap(lambda p: p.to(device), fx.bf16(model(name)) if name in LARGE else model(name))
    x = fx.tensor(arrays["x"], device=device)
    if x.ndim == 4:  # channels-last, as PyTorch's are
        x = fx.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    function: Callable[..., Any] = with_tinyflux.summed_gradient
    args: tuple[Any, ...] = (fx.Duplicated(m) if name == "tiny" else m, x)
    if "y" in arrays:
        opt, y = fx.setup(optim.Adam(LEARNING_RATE), m), fx.tensor(arrays["y"], device=device)
        function, args = with_tinyflux.train_step, (m, opt, x, y)
    step = fx.compile(function, strict=True) if compiled else function
    return queued(lambda: step(*args), steps, fx.synchronize)

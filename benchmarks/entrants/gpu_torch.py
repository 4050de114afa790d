"""The GPU workloads in PyTorch. The large ones run under bfloat16 autocast."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.entrants import with_torch
from benchmarks.entrants.with_torch import summarise as summarise
from benchmarks.gpu import queued
from benchmarks.workloads import Arrays


def _conv(size: int, inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(1, inputs, inner), nn.BatchNorm2d(inner)
        self.conv2, self.bn2 = _conv(3, inner, inner, stride), nn.BatchNorm2d(inner)
        self.conv3, self.bn3 = _conv(1, inner, 4 * inner), nn.BatchNorm2d(4 * inner)
        self.downsample = nn.Sequential()
        if inputs != 4 * inner:
            self.downsample.extend([_conv(1, inputs, 4 * inner, stride), nn.BatchNorm2d(4 * inner)])

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


def _resnet50() -> nn.Module:
    layers = OrderedDict[str, nn.Module](conv1=_conv(7, 3, 64, 2), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(inplace=True), pool=nn.MaxPool2d(3, 2, 1))
    for i, depth in enumerate((3, 4, 6, 3)):
        inner = 64 * 2**i
        first = Bottleneck(2 * inner, inner, 2) if i else Bottleneck(inner, inner, 1)
        rest = (Bottleneck(4 * inner, inner, 1) for _ in range(depth - 1))
        layers[f"layer{i + 1}"] = nn.Sequential(first, *rest)
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(2048, 1000))
    return nn.Sequential(layers)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(768), nn.LayerNorm(768)
        self.attention = with_torch.Attention(768, 12, causal=True)
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            setattr(self.attention, name, nn.Linear(768, 768))
        self.mlp = nn.ModuleList([nn.Linear(768, 3072), nn.Linear(3072, 768)])

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp[1](F.gelu(self.mlp[0](self.norm2(x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        self.blocks, self.norm = nn.Sequential(*(Block() for _ in range(12))), nn.LayerNorm(768)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids) + self.position.weight[: ids.shape[1]]
        return F.linear(self.norm(self.blocks(x)), self.embed.weight)


LARGE = {"resnet50": _resnet50, "gpt2": GPT2}


def build(
    name: str, arrays: Arrays, weights: Arrays, compiled: bool, device: str, steps: int
) -> Callable[[], Any]:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # Both sides compute float32 in full.
    with_torch.MODELS |= {
        key: functools.partial(_autocast, make, device) for key, make in LARGE.items()
    }
    with torch.device(device):
        step = with_torch.build(name, arrays, weights, compiled, 1)
    return queued(step, steps, torch.get_device_module(device).synchronize)


def _autocast(make: Callable[[], nn.Module], device: str) -> nn.Module:
    model = make()
    model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
    return model

"""Adam's update of many parameters in one launch."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tinyflux import _C
from tinyflux.core import dtypes
from tinyflux.core.copying import assign, cast
from tinyflux.core.launch import copy_into, kernel
from tinyflux.core.op import innermost
from tinyflux.core.tensor import Operand, Tensor
from tinyflux.ops.arithmetic import power
from tinyflux.ops.conversion import asarray
from tinyflux.ops.logic import where
from tinyflux.ops.transcendental import sqrt


class _Settings(NamedTuple):
    """In the order of csrc/cpu/adam.cpp."""

    step: Tensor | int
    lr: Operand
    skip: Tensor | None
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


@functools.lru_cache(maxsize=256)
def _kernel(count: int, decoupled: bool) -> _C.Kernel:
    access = "a" * (3 * count) + "r" * (count + len(_Settings._fields))
    return kernel("adam", access, decoupled=decoupled)


def adam_step(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    means: Sequence[Tensor],
    variances: Sequence[Tensor],
    step: Tensor | int,
    lr: Operand,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled: bool = False,
    skip: Tensor | None = None,
) -> None:
    """Updates `parameters`, `means` and `variances` in place, by PyTorch's formula.

    `step` is an int64 that counts this step, so it starts at 1; it is only read. `decoupled` makes
    it AdamW. Nothing changes if `skip`, one boolean, is set. Make the moments with `zeros_like`:
    float32 and float64 parameters whose moments share their layout all take one launch.
    """
    rate = lr if isinstance(lr, Tensor) else float(lr)
    settings = _Settings(step, rate, skip, *map(float, (*betas, eps, weight_decay)))  # type: ignore[call-arg]
    operands = (*parameters, *means, *variances, *gradients, *settings)
    level = innermost()
    fusable = level is None or not level.sees(operands)
    if not parameters or (fusable and _kernel(len(parameters), decoupled).run(*operands)):
        return

    groups = list(zip(parameters, means, variances, gradients, strict=True))
    for group in groups:
        if len(shapes := {x.shape for x in group}) > 1:
            raise ValueError(
                f"Adam: a parameter, its gradient and its state differ in shape: {sorted(shapes)}."
            )
    single, accepted = _kernel(1, decoupled), []
    for p, m, v, g in groups:
        if fusable and not single.accepts(p, m, v, g, *settings):
            g = copy_into(_C.empty_like(m), g)
        if fusable and single.accepts(p, m, v, g, *settings):
            accepted.append((p, m, v, g))
        else:
            _plain_step(p, m, v, g, settings, decoupled)
    if accepted:
        lists = [x for column in zip(*accepted, strict=True) for x in column]
        _kernel(len(accepted), decoupled).run(*lists, *settings)


def _plain_step(
    p: Tensor, m: Tensor, v: Tensor, g: Tensor, settings: _Settings, decoupled: bool
) -> None:
    step, lr, skip, beta1, beta2, eps, decay = settings
    dtype = dtypes.widened(m.dtype)
    steps, value, g = asarray(step, dtypes.float64, device=p.device), cast(p, dtype), cast(g, dtype)
    if decay and decoupled:
        value = value * (1 - lr * decay)
    elif decay:
        g = g + decay * value
    mean = m + (1 - beta1) * (g - m)
    variance = beta2 * v + (1 - beta2) * g * g
    step_size = cast(lr / (1 - power(beta1, steps)), dtype)
    deviation = sqrt(variance / cast(1 - power(beta2, steps), dtype))
    for old, new in ((p, value - step_size * mean / (deviation + eps)), (m, mean), (v, variance)):
        assign(old, new if skip is None else where(skip, old, new))

"""A CUDA kernel of your own as a differentiable op, compiled and launched by CuPy.

It fits the frequency of the Snake activation, x + sin(a x)^2 / a. It needs a GPU.
"""

import functools
from typing import Any

import cupy

import tinyflux as fx
from tinyflux import losses, optim

SOURCE = """
extern "C" __global__ void snake(float* y, const float* x, const float* a, long long size) {
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i >= size) return;
  const float wave = sinf(*a * x[i]);
  y[i] = x[i] + wave * wave / *a;
}
"""


@functools.cache
def kernel() -> Any:
    return cupy.RawKernel(SOURCE, "snake")


@fx.primitive
def snake(x: fx.Tensor, a: fx.Tensor) -> fx.Tensor:
    # from_dlpack shares the memory, and CuPy's default stream keeps in step with tinyflux's.
    values = cupy.ascontiguousarray(cupy.from_dlpack(x))
    y = cupy.empty_like(values)
    kernel()(((y.size + 255) // 256,), (256,), (y, values, cupy.from_dlpack(a), y.size))
    return fx.from_dlpack(y)


@snake.vjp
def _(dy: fx.Tensor, y: fx.Tensor, x: fx.Tensor, a: fx.Tensor) -> tuple[fx.Tensor, fx.Tensor]:
    slope = fx.sin(2 * a * x)
    return dy * (1 + slope), (dy * (x * slope - (y - x)) / a).sum()


def main() -> float:
    x = fx.random.uniform(4096, -1, 1, device="cuda")
    target = x + fx.sin(1.5 * x) ** 2 / 1.5
    model = {"a": fx.tensor(1.0, device="cuda")}
    opt = fx.setup(optim.Adam(0.02), model)
    for _ in range(200):
        (grad,) = fx.gradient(lambda m: losses.mse(snake(x, m["a"]), target), model)
        fx.update(opt, model, grad)
    print(f"a = {model['a']:.3f}, and should be 1.5")
    return model["a"].item()


if __name__ == "__main__":
    main()

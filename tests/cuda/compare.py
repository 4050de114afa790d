"""Holds a GPU to the CPU."""

import contextlib
import copy
import ctypes

import numpy as np
import pytest

import tinyflux as fx
from tests.ops.entry import FLOATS, assert_close, results
from tinyflux.backend import cuda, nvidia
from tinyflux.backend.discovery import resolve_device
from tinyflux.core.observers import Observer, observed_by


def _has_real_driver():
    try:
        return not hasattr(ctypes.CDLL(nvidia.DRIVER), "simulated")
    except OSError:
        return False


SIMULATED = not _has_real_driver()

needs_hardware = pytest.mark.skipif(SIMULATED, reason="only a GPU can run this")
needs_simulator = pytest.mark.skipif(not SIMULATED, reason="this is about the simulator")
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)

# For chains of ops, relative to the largest element.
TOLERANCE = {fx.float64: 1e-12, fx.float32: 2e-5, fx.float16: 8e-3, fx.bfloat16: 6e-2}


def normal(*shape, dtype=fx.float64, seed=0):
    return fx.tensor(np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype))


def channels_last(x):
    return fx.moveaxis(fx.ascontiguousarray(fx.moveaxis(x, 1, -1)), -1, 1)


def moved(tree, device):
    """A copy on `device`."""
    return fx.fmap(lambda x: fx.tensor(x, device=device), copy.deepcopy(tree))


@contextlib.contextmanager
def launches():
    """Collects the variant of each kernel that runs, by name."""
    seen = {}

    class Collector(Observer):
        def launched(self, kernel, operands, variant, seconds):
            seen[kernel.name] = variant

    with observed_by(Collector()):
        yield seen


def with_gradients(function):
    """A function that gives the results of `function`, the gradients of a random weighting of them,
    and what the arguments hold afterwards."""

    def run(*args):
        with fx.Tape(*args) as tape:
            outputs = results(function(*args))
            loss = sum((y * normal(*y.shape, dtype=y.dtype).to(y.device)).sum() for y in outputs)
        return [*outputs, *fx.state(list(tape.gradient(loss))).values(), *fx.state(args).values()]

    return run


@contextlib.contextmanager
def a_graph_runs(device):
    gpu = cuda.opened[resolve_device(device)]
    before = gpu.graph_launches
    yield {}
    assert gpu.graph_launches > before


def assert_agrees(function, *args, kernels=(), device="cuda", tolerance=None, as_graph=False):
    """`function` gives on `device` what it does on the CPU, by running `kernels`.

    Compiled functions run eagerly while launches are collected, so pass `as_graph` to test one.
    """
    fx.random.seed(0)
    expected = results(function(*moved(args, "cpu")))
    fx.random.seed(0)
    with a_graph_runs(device) if as_graph else launches() as seen:
        actual = results(function(*moved(args, device)))
    assert set(kernels) <= set(seen)
    assert [y.dtype for y in actual] == [y.dtype for y in expected]
    assert all(y.device.startswith(device) for y in actual)
    if tolerance is None:
        tolerance = max(TOLERANCE.get(y.dtype, 0) for y in expected)
    assert_close(actual, expected, tolerance)
    return seen


def assert_gradients_agree(function, *args, kernel=None, kernels=(), **options):
    kernels = [*kernels, *([kernel, f"{kernel}_backward"] if kernel else [])]
    return assert_agrees(with_gradients(function), *args, kernels=kernels, **options)


def in_dtype(layer, dtype):
    """With random parameters, since ones and zeros would hide mistakes."""
    for i, parameter in enumerate(fx.parameters(layer).values()):
        parameter += 0.1 * normal(*parameter.shape, dtype=parameter.dtype, seed=i)
    return {fx.float64: fx.f64, fx.float32: fx.f32, fx.float16: fx.f16, fx.bfloat16: fx.bf16}[
        dtype
    ](layer)


def call(layer, *args):
    return layer(*args)

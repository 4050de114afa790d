"""Long runs, threads, forks and running out of things."""

import gc
import multiprocessing
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinyflux as fx
from tinyflux import losses, nn, optim


@pytest.fixture
def no_garbage_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def three_threads():
    before = fx.get_num_threads()
    fx.set_num_threads(3)
    yield
    fx.set_num_threads(before)


def train_step(model, opt, x, y):
    loss, (grad,) = fx.withgradient(lambda m: losses.cross_entropy(m(x), y), model)
    fx.update(opt, model, grad)
    return loss


def problem(seed, batch, width):
    fx.random.seed(seed)
    model = nn.Chain(nn.Dense(8, width), nn.BatchNorm(width, nn.relu), nn.Dense(width, 3))
    return (
        model,
        fx.setup(optim.Adam(), model),
        fx.random.normal((batch, 8)),
        fx.random.randint(batch, 0, 3),
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_memory_is_flat_over_20000_steps(compiled, no_garbage_collector):
    step, args = fx.compile(train_step) if compiled else train_step, problem(0, 16, 8)
    first = step(*args).item()
    for _ in range(1999):
        step(*args)
    tensors, blocks = fx.memory_stats(), sys.getallocatedblocks()
    for _ in range(18_000):
        step(*args)
    assert fx.memory_stats().allocated == tensors.allocated
    assert fx.memory_stats().reserved == tensors.reserved
    assert sys.getallocatedblocks() - blocks < 500
    assert step(*args).item() < first / 100


@pytest.mark.parametrize("compiled", [False, True])
def test_four_threads_train_separate_models(compiled, three_threads):
    step = fx.compile(train_step) if compiled else train_step

    def train(args):
        for _ in range(30):
            step(*args)
        return args[0]

    alone = [train(problem(seed, 512, 256)) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(train, [problem(seed, 512, 256) for seed in range(4)]))
    assert fx.tree_equal(together, alone)


def test_four_threads_serve_and_differentiate_one_model(three_threads):
    model = fx.testmode(problem(0, 1, 256)[0])
    batches, compiled = [fx.random.normal((512, 8)) for _ in range(40)], fx.compile(model)

    def serve(x):
        return model(x), compiled(x), fx.gradient(lambda m: m(x).sum(), model)

    with ThreadPoolExecutor(4) as pool:
        assert fx.tree_equal(list(pool.map(serve, batches)), list(map(serve, batches)))


def _threaded_product(connection):
    fx.set_num_threads(3)
    connection.send((fx.ones((400, 400)) @ fx.ones((400, 400))).sum().item())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_after_the_pool_has_run(method, three_threads):
    stop = threading.Event()

    def keep_the_pool_busy():
        while not stop.is_set():
            fx.ones((300, 300)) @ fx.ones((300, 300))

    neighbour = threading.Thread(target=keep_the_pool_busy)
    neighbour.start()
    context = multiprocessing.get_context(method)
    receiver, sender = context.Pipe()
    child = context.Process(target=_threaded_product, args=(sender,), daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, on forking with threads
        child.start()
    stop.set()
    neighbour.join()
    assert receiver.poll(60) and receiver.recv() == 400**3
    child.join()


def test_an_interrupt_at_any_line_of_a_gradient_leaves_nothing_behind():
    model, _, x, y = problem(0, 16, 8)
    fx.testmode(model)

    def gradient():
        return fx.gradient(lambda m: losses.cross_entropy(m(x), y), model)

    expected, countdown = gradient(), 0

    def interrupt(frame, event, _):
        nonlocal countdown
        if event == "call" and (countdown := countdown - 1) == 0:
            raise KeyboardInterrupt

    for calls in range(1, 10_000):
        countdown = calls
        sys.settrace(interrupt)
        try:
            gradient()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert np.asarray(model[0].weight).shape == (
            8,
            8,
        )  # It would raise if it were still active.
        assert fx.tree_equal(gradient(), expected)
    assert calls > 20


def test_running_out_of_memory_and_carrying_on():
    args = problem(0, 16, 8)
    before = fx.memory_stats().allocated
    with pytest.raises(MemoryError, match="cannot allocate"):
        fx.gradient(lambda m: (m(args[2]).sum() + fx.zeros(1 << 45)).sum(), args[0])
    with pytest.raises(MemoryError, match="larger than any memory"):
        fx.empty((1 << 40, 1 << 40))
    assert fx.memory_stats().allocated <= before
    assert np.isfinite(train_step(*args).item())


def test_a_tape_of_a_million_ops(no_garbage_collector):
    def f(x):
        total = x
        for _ in range(1_000_000):
            total = total + x
        return total

    before = fx.memory_stats().allocated
    assert fx.gradient(f, 0.5)[0].item() == 1_000_001
    assert fx.memory_stats().allocated == before


@pytest.mark.skipif(
    os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") < 6 << 30,
    reason="needs 2 GiB to spare",
)
def test_a_tensor_of_more_than_2_to_the_31_elements():
    size = 2**31 + 1000
    x = fx.ones(size, fx.uint8)
    x[[-1, 2**31 + 1]] = 7
    x[2**31 :] *= 2
    assert x[[0, -1, -2]].tolist() == [1, 14, 2]
    assert x.sum().item() == size + 1000 + 24
    assert x.reshape(2, -1)[1, ::-1][0].item() == 14
    del x
    fx.empty_cache()

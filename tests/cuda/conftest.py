"""These tests run on a GPU if there is a driver, and otherwise on the simulator.

"cuda:0" gives each tensor an allocation of its own in the simulator, so that every overrun is
seen. The `pooled` fixture is a device with the caching allocator that users get.
"""

import pytest

import tinyflux as fx
from tests.cuda import simulator
from tests.cuda.compare import SIMULATED

if SIMULATED:
    simulator.install()
    simulator.open_unpooled("cuda:0")


def pytest_addoption(parser):
    parser.addoption("--share", default="1/1", help="I/N runs the Ith of N equal shares")


def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("share", "1/1").split("/"))
    items[:] = items[len(items) * (index - 1) // count : len(items) * index // count]


@pytest.fixture
def pooled():
    return "cuda:1" if SIMULATED else "cuda:0"


@pytest.fixture(autouse=True)
def no_fault_goes_unreported():
    yield
    fx.synchronize()

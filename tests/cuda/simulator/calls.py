"""Calls the simulated driver directly, as another library in the process would."""

import contextlib
from ctypes import byref, c_char_p, c_void_p

from tests.cuda import simulator
from tinyflux.backend import cuda
from tinyflux.backend.discovery import resolve_device


class DriverError(Exception):
    pass


def call(name, *args):
    if status := getattr(simulator.library(), name)(*args):
        reason = c_char_p()
        simulator.library().cuGetErrorString(status, byref(reason))
        raise DriverError(reason.value.decode())


@contextlib.contextmanager
def context_of(device):
    context, before = c_void_p(), c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), cuda.index_of(resolve_device(device)))
    call("cuCtxGetCurrent", byref(before))
    call("cuCtxSetCurrent", context)
    try:
        yield
    finally:
        call("cuCtxSetCurrent", before)

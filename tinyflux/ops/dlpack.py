"""Sharing CPU memory through DLPack.

NumPy makes and consumes the capsules. It has no bfloat16, so for that dtype it handles uint16,
and the type code in the capsule is changed on the way.
"""

import ctypes
from typing import Any

import numpy as np

from tinyflux.core import dtypes, host
from tinyflux.core.op import require_constant
from tinyflux.core.tensor import Tensor
from tinyflux.ops.conversion import asarray

_CPU, _CUDA = 1, 2  # DLDeviceType
_UINT, _BFLOAT = 1, 4  # DLDataTypeCode
_TYPE_CODE_AT = {b"dltensor": 20, b"dltensor_versioned": 52}  # in the struct that each name denotes

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_AT[name])


def dlpack_device(x: Tensor) -> tuple[int, int]:
    return (_CPU, 0) if x.device == "cpu" else (_CUDA, int(x.device.partition(":")[2] or 0))


def to_dlpack(
    x: Tensor,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    """A capsule over the tensor's memory, or over a copy on the CPU if one is asked for."""
    require_constant(x, "Exporting through DLPack")
    moves = x.device != "cpu"
    if tuple(dl_device or dlpack_device(x)) != (_CPU, 0) or (moves and copy is False):
        raise BufferError(f"DLPack shares only CPU memory here. Use .to('cpu') on {x.device}.")
    array: Any = host.download(x) if copy or moves else host.export(x)
    options = {} if max_version is None else {"max_version": max_version}
    if x.dtype != dtypes.bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


class _Relabelled:
    """Offers NumPy what `source` does, with bfloat16 as uint16."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat16 = source, False

    def __dlpack__(self, **options: Any) -> object:
        capsule = self.source.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == _BFLOAT:
            code.value, self.is_bfloat16 = _UINT, True
        return capsule


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor over the memory of another library's CPU array, such as PyTorch's or JAX's."""
    if not isinstance(x, Tensor | np.ndarray):
        if not hasattr(x, "__dlpack__"):
            raise TypeError(
                f"from_dlpack takes an array that has __dlpack__, but got {type(x).__name__}. "
                "Copy other data with fx.tensor."
            )
        if x.__dlpack_device__()[0] == _CUDA:
            raise BufferError("from_dlpack shares only CPU memory. Move the array there first.")
        source: Any = _Relabelled(x)
        x = np.from_dlpack(source)
        x = x.view(dtypes.bfloat16) if source.is_bfloat16 else x
    return asarray(x, device=device, copy=copy if x.size else None)

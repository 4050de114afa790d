"""Copies of trees in another precision or on another device. They keep ties, modes and freezing."""

from typing import Any

from tinyflux.backend.discovery import resolve_device
from tinyflux.core import dtypes
from tinyflux.core.dtypes import DType
from tinyflux.core.tensor import Tensor
from tinyflux.ops.conversion import astype
from tinyflux.tree.mapping import fmap, map_distinct
from tinyflux.tree.structure import Leaf, Node, Path, leaves


def _in_precision(tree: Any, dtype: DType) -> Any:
    nodes: list[tuple[Path, Node]] = []
    leaves(tree, nodes)
    full = [path for path, node in nodes if getattr(node, "_full_precision", False)]

    def convert(leaf: Leaf) -> Tensor:
        if not leaf.value._is_float:
            return astype(leaf.value, leaf.value.dtype)
        stays_wide = any(leaf.path[: len(path)] == path for path in full)
        return astype(leaf.value, dtypes.widened(dtype) if stays_wide else dtype)

    return map_distinct(convert, tree)


def f16(tree: Any) -> Any:
    """A copy whose floats are float16, except in norm layers, where they are float32."""
    return _in_precision(tree, dtypes.float16)


def bf16(tree: Any) -> Any:
    """A copy whose floats are bfloat16, except in norm layers, where they are float32."""
    return _in_precision(tree, dtypes.bfloat16)


def f32(tree: Any) -> Any:
    """A copy whose floats are float32."""
    return _in_precision(tree, dtypes.float32)


def f64(tree: Any) -> Any:
    """A copy whose floats are float64."""
    return _in_precision(tree, dtypes.float64)


def cpu(tree: Any) -> Any:
    """A copy on the CPU."""
    return fmap(lambda x: astype(x, x.dtype, device="cpu"), tree)


def gpu(tree: Any, device: str = "cuda") -> Any:
    """A copy on a GPU. If there is none, it raises."""
    device = resolve_device(device)
    return fmap(lambda x: astype(x, x.dtype, device=device), tree)

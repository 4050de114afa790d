"""Trees that the native walks must refuse or survive."""

import pytest

import tinyflux as fx
from tinyflux import nn


def test_a_layer_that_is_also_a_dict():
    class Table(nn.Layer, dict):
        pass

    with pytest.raises(TypeError, match="Table"):
        fx.fmap(fx.sin, Table())


def test_buffers_that_are_not_names():
    layer = nn.Dense(1, 1)
    layer.buffers = 3
    with pytest.raises(TypeError, match="tuple of attribute names"):
        fx.parameters(layer)


def test_a_very_deep_option():
    layer = nn.Dense(1, 1)
    layer.option = ()
    for _ in range(300_000):
        layer.option = (layer.option,)
    with pytest.raises(ValueError, match="nested too deeply"):
        fx.parameters(layer)

"""Weights go both ways between our layers and torch.nn's, and compute the same numbers."""

import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose
from torch import nn as tnn

import tinyflux as fx
from tinyflux import nn

IMAGES, SEQUENCES = [(2, 3, 6, 6)], [(2, 5, 4)]

PAIRS = {
    "cnn": (
        lambda: nn.Chain(nn.Conv((3, 3), 3, 2), nn.BatchNorm(2), nn.Flatten(), nn.Dense(32, 3)),
        lambda: tnn.Sequential(
            tnn.Conv2d(3, 2, 3), tnn.BatchNorm2d(2), tnn.Flatten(), tnn.Linear(32, 3)
        ),
        IMAGES,
    ),
    "transposed": (
        lambda: nn.Chain(nn.ConvTranspose((3, 2), 3, 4), nn.GroupNorm(4, 2), nn.LayerNorm(7)),
        lambda: tnn.Sequential(
            tnn.ConvTranspose2d(3, 4, (3, 2)), tnn.GroupNorm(2, 4), tnn.LayerNorm(7)
        ),
        IMAGES,
    ),
    "lstm": (
        lambda: nn.LSTM(4, 3, 2, True),
        lambda: tnn.LSTM(4, 3, 2, batch_first=True, bidirectional=True),
        SEQUENCES,
    ),
    "gru": (lambda: nn.GRU(4, 3), lambda: tnn.GRU(4, 3, batch_first=True), SEQUENCES),
    "cell": (lambda: nn.LSTMCell(4, 3), lambda: tnn.LSTMCell(4, 3), [(2, 4)]),
    "weight norm": (
        lambda: nn.Chain(nn.WeightNorm(nn.Conv((3, 3), 3, 2))),
        lambda: tnn.Sequential(tnn.utils.parametrizations.weight_norm(tnn.Conv2d(3, 2, 3))),
        IMAGES,
    ),
    "attention": (
        lambda: nn.MultiHeadAttention(4, 2, bias=True),
        lambda: tnn.MultiheadAttention(4, 2, batch_first=True),
        SEQUENCES * 3,
    ),
    "cross-attention": (
        lambda: nn.MultiHeadAttention(4, 2, bias=True, key_dims=3, value_dims=6),
        lambda: tnn.MultiheadAttention(4, 2, kdim=3, vdim=6, batch_first=True),
        [(2, 5, 4), (2, 7, 3), (2, 7, 6)],
    ),
}


def assert_same_outputs(ours, theirs, shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    expected = theirs.eval()(*inputs)
    expected = expected[0] if isinstance(expected, tuple) else expected
    actual = ours(*(x.numpy() for x in inputs))
    actual = actual[0] if isinstance(actual, tuple) else actual
    assert_allclose(actual.numpy(), expected.detach().numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", PAIRS)
def test_both_ways(tmp_path, name):
    make_ours, make_theirs, shapes = PAIRS[name]
    torch.manual_seed(0)
    theirs = make_theirs()
    for key, x in theirs.state_dict().items():
        if x.is_floating_point():
            x.uniform_(0.5 if "var" in key else -1, 1)
    wrapped = {f"module.{key}": x for key, x in theirs.state_dict().items()}
    torch.save({"epoch": 1, "state_dict": wrapped}, tmp_path / "a.pt")
    ours = fx.loadmodel(make_ours(), tmp_path / "a.pt")
    assert_same_outputs(ours, theirs, shapes)

    fx.save(tmp_path / "b", ours, for_torch=True)
    (theirs := make_theirs()).load_state_dict(safetensors.torch.load_file(tmp_path / "b"))
    assert_same_outputs(ours, theirs, shapes)
    assert fx.tree_equal(fx.loadmodel(make_ours(), tmp_path / "b"), ours)


def test_a_plain_save_loads_into_torch(tmp_path):
    make_ours, make_theirs, shapes = PAIRS["cnn"]
    fx.save(tmp_path / "a", ours := make_ours())
    (theirs := make_theirs()).load_state_dict(safetensors.torch.load_file(tmp_path / "a"))
    assert_same_outputs(ours, theirs, shapes)


def test_a_live_state_dict():
    make_ours, make_theirs, shapes = PAIRS["attention"]
    theirs = make_theirs()
    assert_same_outputs(fx.loadmodel(make_ours(), theirs.state_dict()), theirs, shapes)


def test_a_packed_weight_of_the_wrong_size():
    with pytest.raises(fx.CheckpointError, match=r"q_proj.weight: \(4, 4\) in the model, \(6, 6\)"):
        fx.loadmodel(PAIRS["attention"][0](), tnn.MultiheadAttention(6, 2).state_dict())

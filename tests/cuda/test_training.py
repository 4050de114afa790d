"""A few training steps of whole models, eager and compiled."""

import pytest

import tinyflux as fx
from tests.cuda.compare import assert_agrees, normal
from tests.ops.entry import assert_close
from tinyflux import losses, nn, optim


class Transformer(nn.Layer):
    def __init__(self):
        self.tokens, self.norm = nn.Embedding(4, 16), nn.LayerNorm(16)
        self.attention = nn.MultiHeadAttention(16, nheads=2, rope=100.0)
        self.mlp = nn.Chain(
            nn.RMSNorm(16), nn.Dense(16, 8, nn.gelu), nn.Dropout(0.1), nn.Dense(8, 16)
        )

    def __call__(self, ids):
        x = self.tokens(ids)
        x = x + self.attention(self.norm(x), causal=True)
        return (x + self.mlp(x))[:, -1] @ self.tokens.weight.T


def cnn():
    layers = (
        nn.Conv((3, 3), 1, 8, pad="same", bias=False),
        nn.BatchNorm(8, nn.relu),
        nn.MaxPool((2, 2)),
    )
    return nn.Chain(*layers, nn.Flatten(), nn.Dense(72, 4)), normal(6, 1, 6, 6)


def lstm():
    return nn.Chain(nn.LSTM(3, 8), lambda y: y[:, -1], nn.Dense(8, 4)), normal(6, 5, 3)


def transformer():
    return Transformer(), fx.arange(30).reshape(6, 5) ** 2 // 3 % 4


def step(model, opt, x, y):
    loss, (grad,) = fx.withgradient(lambda m: losses.cross_entropy(m(x), y), model)
    fx.update(opt, model, grad)
    return loss


def training(rule, step=step, steps=3):
    def train(model, x):
        opt, y = fx.setup(rule, model), fx.arange(6, device=x.device) % 4
        history = fx.empty(steps, fx.float32, device=x.device)
        for i in range(steps):
            history[i] = step(model, opt, x, y)
        return history, *fx.state(model).values()

    return train


MODELS = pytest.mark.parametrize("make", [cnn, lstm, transformer])
PRECISIONS = pytest.mark.parametrize("precision", [fx.f32, fx.bf16], ids=["float32", "bfloat16"])


@MODELS
@PRECISIONS
def test_steps_match_the_cpu(make, precision):
    fx.random.seed(1)
    model, x = make()
    rule = optim.Chain(optim.ClipNorm(1.0), optim.Adam(0.01, eps=1e-3))
    assert_agrees(training(rule), precision(model), x)


@MODELS
@PRECISIONS
def test_compiled_steps_match_the_cpu_and_learn(make, precision, pooled):
    fx.random.seed(1)
    model, x = make()

    def train(model, x):
        compiled = fx.compile(step, strict=True)
        history, *state = training(optim.Adam(0.01, eps=1e-3), compiled, steps=6)(model, x)
        assert history[-1] < history[0]
        return history, *state

    assert_agrees(train, precision(model), x, device=pooled, as_graph=True)


@MODELS
def test_steps_repeat_bit_for_bit(make):
    model, x = make()

    def run():
        fx.random.seed(1)
        return training(optim.SGD(0.1, momentum=0.9), steps=2)(fx.gpu(model), x.to("cuda"))

    assert_close(run(), run(), 0)

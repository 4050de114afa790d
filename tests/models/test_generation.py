import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinyflux as fx
from tinyflux.models import decoder

PROMPTS = [[1, 2, 3], [4, 5, 6]]


@pytest.fixture(params=["gpt2", "llama"])
def model(request):
    fx.random.seed(0)
    options = {"vocab": 12, "dims": 16, "depth": 2, "nheads": 2, "hidden": 8, "tied": False}
    kind = fx.models.GPT2 if request.param == "gpt2" else fx.models.Llama
    return kind(**options, init=lambda shape: fx.random.normal(shape, 0, 0.3))


def test_a_cache_continues_a_sequence(model):
    ids, cache = np.array(PROMPTS), model.make_cache(2, 8)
    model(ids[:, :2], cache=cache)
    assert_allclose(model(ids[:, 2:], cache=cache).numpy(), model(ids)[:, 2:].numpy(), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"temperature": 2, "top_k": 8, "top_p": 0.9}])
def test_one_recording_serves_every_position(model, options, monkeypatch):
    fx.random.seed(1)
    monkeypatch.setattr(decoder, "compile", lambda f: f)
    eager, steps = model.generate(PROMPTS, 40, **options), []
    fx.random.seed(1)
    monkeypatch.setattr(decoder, "compile", lambda f: steps.append(fx.compile(f, True)) or steps[0])
    assert model.generate(PROMPTS, 40, **options).tolist() == eager.tolist()
    assert (steps[0].recordings, steps[0].replays) == (1, 38)


def test_sampling_follows_the_distribution(model):
    chances = fx.nn.softmax(model([1, 2])[-1] / 0.7).numpy()
    order = np.argsort(-chances)

    def frequencies(**options):
        drawn = model.generate([[1, 2]] * 2000, 1, 0.7, **options)[:, -1].numpy()
        return np.bincount(drawn, minlength=12) / 2000

    assert_allclose(frequencies(), chances, atol=0.04)
    assert set(np.flatnonzero(frequencies(top_k=3))) == set(order[:3])
    assert set(np.flatnonzero(frequencies(top_p=chances.max() + 1e-3))) == set(order[:2])


def test_stopping(model):
    rows = model.generate(PROMPTS, 6).tolist()
    model.stop_tokens = (stop := rows[0][3],)
    assert model.generate(PROMPTS[0], 6).tolist() == rows[0][:4]
    assert set(model.generate(PROMPTS, 6)[0, 3:].tolist()) == {stop}
    assert model.generate(PROMPTS, 6, stop=()).tolist() == rows
    assert model.generate(PROMPTS, 0).tolist() == PROMPTS


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([], 1), {}, "at least one token"),
        (([1], -1), {}, "negative"),
        (([1], 1, -1), {}, "negative"),
        (([1], 1), {"top_p": 0}, "top_p"),
        (([1, 2], 1), {"mask": [1, 0]}, "on the left"),
        (([1], 8), {}, "exceed this model's 8 positions"),
        (([1.5], 1), {}, "integer"),
    ],
)
def test_bad_requests(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fx.models.GPT2(12, 4, 1, 1, max_len=8).generate(*arguments, **options)

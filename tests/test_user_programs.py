"""Four programs that use only what the manual says. Each learns, eager and compiled."""

import numpy as np
import pytest

import tinyflux as fx
from tinyflux import losses, nn, optim


@pytest.fixture(params=["eager", "compiled"])
def trainer(request):
    """Gives `step(*args)`, which descends `loss(model, *args)` and returns the loss."""
    fx.random.seed(0)
    compiled = []

    def make(loss, model, rule):
        opt = fx.setup(rule, model)

        def step(*args):
            value, (grad,) = fx.withgradient(lambda m: loss(m, *args), model)
            fx.update(opt, model, grad)
            return value

        if request.param == "eager":
            return step
        compiled.append(fx.compile(step, strict=True))
        return compiled[-1]

    yield make
    assert all(step.recordings == 1 for step in compiled)


def mlp(inputs, outputs):
    return nn.Chain(nn.Dense(inputs, 32, nn.leaky_relu), nn.Dense(32, outputs))


class VAE(nn.Layer):
    def __init__(self, pixels, latent):
        self.encoder, self.decoder = mlp(pixels, 2 * latent), mlp(latent, pixels)

    def __call__(self, x):
        mean, log_var = fx.split(self.encoder(x), 2, axis=-1)
        z = mean + fx.exp(log_var / 2) * fx.random.normal(mean.shape)
        error = losses.binary_cross_entropy(self.decoder(z), x, reduction="sum")
        return (error + (mean**2 + fx.exp(log_var) - 1 - log_var).sum() / 2) / len(x)


def test_a_vae_generates_its_training_patterns(trainer):
    model = VAE(16, 2)
    patterns = fx.repeat(fx.eye(4), 4, axis=1)
    step = trainer(lambda m, x: m(x), model, optim.Adam(1e-2))
    for _ in range(300):
        loss = step(patterns[fx.random.randint(32, 0, 4)])
    assert loss < 4  # Pixels taken as independent cost 9.
    samples = model.decoder(fx.random.normal((200, 2))) > 0
    assert ((samples[:, None] == patterns).all(-1).mean(0) > 0.1).all()


def test_a_wgan_with_gradient_penalty_moves_to_the_data(trainer):
    generator, critic, centre = mlp(4, 2), mlp(2, 1), fx.tensor([2.0, -1.0])

    def fake(generator, n=64):
        return generator(fx.random.normal((n, 4)))

    def slopes(critic, x):
        return fx.linalg.norm(fx.gradient(lambda x: critic(x).sum(), x)[0], axis=1)

    def critic_loss(critic, real):
        made = fake(generator)
        between = made + fx.random.uniform((64, 1)) * (real - made)
        penalty = (nn.relu(slopes(critic, between) - 1) ** 2).mean()
        return critic(made).mean() - critic(real).mean() + 10 * penalty

    rule = optim.Adam(optim.schedules.linear(1e-2, 600), betas=(0.5, 0.9))
    train_critic = trainer(critic_loss, critic, rule)
    rule = optim.Adam(optim.schedules.linear(3e-3, 200), betas=(0.5, 0.9))
    train_generator = trainer(lambda g: -critic(fake(g)).mean(), generator, rule)
    for _ in range(200):
        for _ in range(3):
            train_critic(centre + fx.random.normal((64, 2), std=0.3))
        train_generator()
    samples = fake(generator, 500)
    assert fx.linalg.norm(samples.mean(0) - centre) < 0.3
    assert slopes(critic, samples).max() < 1.5


PAD, START = 0, 1


class Seq2Seq(nn.Layer):
    def __init__(self, vocab, dims):
        self.embed = nn.Embedding(vocab, dims, padding_idx=PAD)
        self.encoder, self.decoder = nn.GRU(dims, dims), nn.GRU(dims, dims)
        self.attend, self.head = nn.MultiHeadAttention(dims, 2), nn.Dense(dims, vocab)

    def __call__(self, source, previous):
        real = source != PAD
        memory, state = self.encoder(self.embed(source), lengths=real.sum(1), return_state=True)
        y = self.decoder(self.embed(previous), state)
        return self.head(y + self.attend(y, memory, mask=real[:, None, None]))


def test_a_sequence_model_reverses_padded_batches(trainer):
    rng = np.random.default_rng(0)
    words = [rng.integers(2, 6, rng.integers(1, 5)) for _ in range(256)]

    def collate(words):
        source = np.stack([np.pad(w, (0, 4 - len(w))) for w in words])
        return source, np.stack([np.pad([START, *w[::-1]], (0, 4 - len(w))) for w in words])

    def loss(model, source, target):
        return losses.cross_entropy(model(source, target[:, :-1]), target[:, 1:], ignore_index=PAD)

    model = Seq2Seq(6, 24)
    step = trainer(loss, model, optim.Chain(optim.ClipNorm(1.0), optim.Adam(1e-2)))
    loader = fx.DataLoader(words, 32, shuffle=True, collate=collate)
    for _ in range(20):
        for batch in loader:
            step(*batch)

    source, target = map(fx.tensor, collate(words))
    decoded = fx.full((256, 5), START)
    for t in range(4):
        decoded[:, t + 1] = model(source, decoded[:, : t + 1])[:, -1].argmax(-1)
    assert ((decoded == target) | (target == PAD)).all(1).mean() > 0.9
    padded_further = fx.pad(source, ((0, 0), (0, 3)))
    assert fx.allclose(model(padded_further, target), model(source, target), atol=1e-4)


class GraphNetwork(nn.Layer):
    def __init__(self, features, classes):
        self.message, self.readout = nn.Dense(features, 16, nn.relu), mlp(16, classes)

    def __call__(self, x, senders, receivers):
        total = fx.scatter_add(fx.zeros((len(x), 16)), receivers, self.message(x)[senders])
        degree = fx.scatter_add(fx.zeros(len(x)), receivers, 1.0)
        return self.readout(total / fx.maximum(degree, 1)[:, None])


def test_a_graph_network_labels_unseen_nodes_by_their_neighbours(trainer):
    labels = fx.arange(120) % 3
    x = fx.one_hot(labels, 3) + fx.random.normal((120, 3))  # Alone, these give about 63%.
    senders = fx.random.randint(2400, 0, 120)
    receivers = (senders + 3 * fx.random.randint(2400, 1, 40)) % 120

    def loss(model):
        return losses.cross_entropy(model(x, senders, receivers)[:60], labels[:60])

    model = GraphNetwork(3, 3)
    step = trainer(loss, model, optim.Adam(1e-2))
    for _ in range(80):
        step()
    assert (model(x, senders, receivers).argmax(1) == labels)[60:].mean() > 0.9

"""Small runs with no target: a model with its own loss, and a step with two optimisers."""

import numpy as np

import nbtensor as nbt
from nbtensor import nn, optim

X = np.random.default_rng(0).normal(size=(48, 3)).astype(np.float32)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(3, 2), nn.Linear(2, 3)
        self.weight = lambda: 0.1

    def forward(self, x):
        code = self.encode(x)
        output = self.decode(code + 0.1 * nbt.random.normal(shape=code.shape))
        error, size = ((output - x) ** 2).mean(), (code**2).mean()
        return {"error": error, "loss": error + self.weight() * size, "output": output}


def autoencoder():
    """The arguments of `fit`, from seed 0. The penalty is annealed."""
    nbt.random.seed(0)
    model = Autoencoder()
    optimizer = optim.Adam(model.parameters(), 0.05)
    model.weight = lambda: nbt.minimum(optimizer.steps / 8, 1.0)
    return {"model": model, "optimizer": optimizer}


def gan():
    nbt.random.seed(0)
    generator = nn.Linear(2, 3)
    critic = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 1))
    average = nbt.zeros(3)
    for_g, for_d = optim.Adam(generator.parameters(), 0.02), optim.SGD(critic.parameters(), 0.1)

    def step(real):
        with nbt.record():
            fake = generator(nbt.random.normal(shape=(len(real), 2)))
            d_loss = nn.softplus(critic(fake.detach())).mean() + nn.softplus(-critic(real)).mean()
        d_loss.backward()
        for_d.step()
        with nbt.record():
            g_loss = nn.softplus(-critic(fake)).mean()
        g_loss.backward()
        for_g.step()
        average[...] = 0.9 * average + 0.1 * generator.bias
        return {"d_loss": d_loss, "g_loss": g_loss, "bias": average[0]}

    return {"model": {"G": generator, "D": critic}, "step": step, "optimizer": [for_g, for_d]}


def train(parts, data=X, **options):
    return nbt.fit(**{"data": data, "batch_size": 16, "live": False, **parts, **options})


def weights(parts):
    optimizers = parts["optimizer"]
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    return np.concatenate([p.numpy().ravel() for each in optimizers for p in each.params])

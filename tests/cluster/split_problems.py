"""Graphs that are split over two workers, and a look at what the workers keep of a session."""

import numpy as np

import nbtensor as nbt
from nbtensor import nn, optim

_rng = np.random.default_rng(0)
X = _rng.normal(size=(24, 5)).astype("float32")
LABELS = X[:, :3].argmax(1)
FEED = {"x": X, "y": LABELS}


def network(first=0, second=1, **settings):
    """Two layers with dropout and batch statistics, a loss and a step of Adam."""
    nbt.random.seed(0)
    front = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3))
    back = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 3))
    g = nbt.Graph()
    with g, nbt.train_mode():
        x, y = g.placeholder("x", (None, 5)), g.placeholder("y", (None,), nbt.int64)
        with g.worker(first), nbt.scope("front"):
            hidden = front(x)
        with g.worker(second), nbt.scope("back"):
            scores = back(hidden)
        g.output("hidden", hidden)
        loss = g.output("loss", nn.cross_entropy(scores, y))
    optimizer = optim.Adam([*front.parameters(), *back.parameters()], lr=0.05, **settings)
    optimizer.minimize(loss, name="step")
    return g, optimizer


def counters():
    """A variable on each worker and one on the client, and a node on worker 1 that can fail."""
    g = nbt.Graph()
    with g:
        row = g.placeholder("row", (), nbt.int64)
        c = g.variable("c", 100.0)
        with g.worker(0):
            a = g.variable("a", 1.0)
        with g.worker(1):
            b = g.variable("b", 10.0)
        steps = [g.assign_add(variable, 1.0) for variable in (a, b, c)]
        g.group(steps, name="step")
        with g.worker(1):
            g.output("risky", (g.const("table", [1.0, 2.0]) * steps[0])[row])
    return g


def values(session):
    return {name: x.item() for name, x in session.state_dict().items()}


def assert_same_state(session, other):
    ours, theirs = session.state_dict(), other.state_dict()
    assert list(ours) == list(theirs)
    for name, value in ours.items():
        assert value.dtype == theirs[name].dtype
        np.testing.assert_allclose(value.numpy(), theirs[name].numpy(), 1e-3, 1e-4, err_msg=name)


def stores(client):
    """For each worker by name, each store's numbers of variables and of compiled parts."""

    def look(dask_worker):
        from nbtensor.cluster.split.worker_store import STORES

        found = [(len({*s.variables, *s.pending}), len(s.parts)) for s in STORES.values()]
        return dask_worker.name, found

    return dict(client.run(look).values())

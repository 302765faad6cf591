"""A graph that is split over workers and devices. The workers share this process, and its CuPy."""

import sys
from pathlib import Path

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim

sys.path.append(str(Path(__file__).parents[1] / "cluster"))


def test_a_scope_on_the_gpu_of_a_worker(gpu):
    pytest.importorskip("distributed")
    from local_clusters import local_client

    front, back, g = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2)), nn.Linear(4, 1), nbt.Graph()
    with g, nbt.train_mode():
        x = g.placeholder("x", (None, 3))
        with g.worker(0), g.device(gpu), nbt.scope("front"):
            hidden = front(x)
        with g.worker(1), g.device(nbt.cpu()), nbt.scope("back"):
            loss = (back(hidden) ** 2).mean()
    step = optim.SGD([*front.parameters(), *back.parameters()], 0.1, momentum=0.5).minimize(loss)
    feed = {x: np.arange(15).reshape(5, 3) / 10}
    with (
        local_client(processes=False, protocol="tcp") as client,
        nbt.Session(g, seed=0, cluster=client) as split,
        nbt.Session(g, seed=0) as alone,
    ):
        for _ in range(3):
            there, here = (session.run([hidden, step], feed)[0] for session in (split, alone))
            assert there.device is here.device is gpu and split.backend == "cupy"
            np.testing.assert_allclose(there.numpy(), here.numpy(), 1e-4, 1e-6)
        ours, theirs = split.state_dict(), alone.state_dict()
    for name, value in ours.items():
        assert value.device is theirs[name].device
        np.testing.assert_allclose(value.numpy(), theirs[name].numpy(), 1e-4, 1e-6)

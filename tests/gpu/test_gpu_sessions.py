import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import nn, optim


def test_a_block_is_placed_on_its_device(gpu):
    pytest.importorskip("pygraphviz")
    with nbt.Graph() as g:
        x = g.placeholder("x", (None, 2))
        with g.device(gpu):
            w = g.variable("w", nbt.ones((2, 1)))
            fed = g.placeholder("fed", ())
            out = x @ w + g.const("c", [1.0]) + fed + np.ones(1) + g.size(x)
            grow = g.assign_add(w, nbt.ones((2, 1)))
        with pytest.raises(nbt.DeviceError):
            x @ w
        with g.device(nbt.cpu()):
            total = out.sum()
    session, feed = nbt.Session(g), {x: [[1, 2]], fed: 10}
    here, there, slope, _ = session.run([total, out, g.gradients(total, x), grow], feed)
    assert (here.device, there.device, slope.device) == (nbt.cpu(), gpu, nbt.cpu())
    assert (here.item(), slope.tolist(), session.backend) == (16, [[1, 1]], "cupy")
    assert session.state_dict()["w"].tolist() == [[2], [2]]
    assert f">{gpu}</text>" in nbt.show_graph(g).svg()
    with pytest.raises(nbt.CompileError, match="only for the CPU"):
        nbt.Session(g, compile=True).run(out, feed)


def test_training_gives_the_same_numbers_on_either_device(gpu):
    rng = np.random.default_rng(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.BatchNorm1d(4), nn.Linear(4, 2))
    feed, losses = {"x": rng.normal(size=(8, 3)), "y": rng.integers(2, size=8)}, []
    for device in (nbt.cpu(), gpu):
        with nbt.Graph() as g, g.device(device), nbt.train_mode():
            x, y = g.placeholder("x", (None, 3)), g.placeholder("y", (None,), nbt.int64)
            noise = g.variable("noise", nbt.random.normal(shape=3))
            loss = nn.cross_entropy(model(x + noise), y)
            params = [*model.parameters(), noise]
            step = optim.Adam(params, 0.1, clip_norm=1, schedule=optim.CosineDecay(9)).minimize(
                loss
            )
        session = nbt.Session(g, seed=1, compile=False)
        losses.append([session.run([loss, step], feed)[0].item() for _ in range(3)])
        assert session.run(model[0].weight).device == device
    assert_allclose(*losses, 1e-3)

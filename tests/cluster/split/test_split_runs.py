"""A graph that is split over workers gives what it gives in one process."""

import gc

import numpy as np
import pytest
from local_clusters import held, until
from split_problems import FEED, LABELS, X, assert_same_state, counters, network, stores, values

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.static import session as sessions


def both(g, client, **settings):
    return nbt.Session(g, seed=1, cluster=client, **settings), nbt.Session(g, seed=1, compile=False)


def assert_same_run(split, local, fetches, feed=None):
    for ours, theirs in zip(split.run(fetches, feed), local.run(fetches, feed), strict=True):
        if theirs is None:
            assert ours is None
        else:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-4, 1e-5)


def test_training_is_compiled_and_equals_a_local_run(client):
    g, optimizer = network(eps=1e-3, clip_norm=0.5)
    split, local = both(g, client, compile=True)
    with split:
        for step in range(4):
            optimizer.lr = 0.05 / (step + 1)
            assert_same_run(split, local, ["loss", "step", "hidden"], FEED)
        assert split.backend == "llvm"
        assert_same_state(split, local)
        kept = stores(client)
        placed = g._contents.placement.workers
        for worker in (0, 1):
            count = sum(placed.get(node) == worker for node in g._contents.variables)
            assert kept[worker][0][0] == count >= 6
    assert stores(client) == {0: [], 1: []} and not held(client)


def test_free_axes_gradients_and_a_fed_node(client):
    g, _ = network("1", 0)
    gradients = list(g.gradients("loss").values())
    split, local = both(g, client, compile=False)
    with split:
        for rows in (24, 7, 24):
            assert_same_run(split, local, gradients, {"x": X[:rows], "y": LABELS[:rows]})
        assert split.backend == "numpy"
        assert_same_run(split, local, ["loss", "hidden"], {"hidden": X[:, [0] * 8], "y": LABELS})
        assert_same_run(split, local, ["x", *g.trainable_variables], FEED)
        assert_same_state(split, local)


def test_reads_see_the_values_from_before_the_run(client):
    g = nbt.Graph()
    with g:
        with g.worker(0):
            a = g.variable("a", 1)
        with g.worker(1):
            b = g.variable("b", 2)
        swap = g.group(g.assign(a, b), g.assign(b, a))
        with g.control_dependencies(swap):
            difference = a - b
        first = g.assign(a, 7)
        with g.control_dependencies(first), g.worker(1):
            second = g.assign(a, first * b)
    with nbt.Session(g, cluster=client, compile=False) as session:
        assert [session.run(difference).item() for _ in range(3)] == [-1, 1, -1]
        assert [x.item() for x in session.run([second, a])] == [7, 2]
        with pytest.raises(nbt.GraphError, match="twice"):
            session.run([swap, first])
        assert values(session) == {"a": 7, "b": 1}


@pytest.mark.parametrize("compile", [False, True])
def test_a_run_that_fails_changes_nothing_anywhere(client, compile):
    with nbt.Session(counters(), cluster=client, compile=compile) as session:
        assert session.run(["step", "risky"], {"row": 1})[1].item() == 4
        with pytest.raises(IndexError, match=r"(?s)happened in the node.*split_problems") as caught:
            session.run(["step", "risky"], {"row": 5})
        assert caught.value.__notes__[-1] == "That was on worker 1."
        assert values(session) == {"c": 101, "a": 2, "b": 11}
        session.run(["step", "risky"], {"row": 0})
        assert values(session) == {"c": 102, "a": 3, "b": 12}


def test_a_control_dependency_runs_though_nothing_reads_it(client):
    g = counters()
    with g, g.control_dependencies("risky"), g.worker(0):
        after = g["a"] + 0
    with nbt.Session(g, cluster=client, compile=False) as session:
        with pytest.raises(IndexError):
            session.run(after, {"row": 2})
        assert [session.run(after, {"row": 0}).item() for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("seed", range(6))
def test_any_placement_gives_the_same(client, seed):
    rng, g = np.random.default_rng(seed), nbt.Graph()
    placement = g._contents.placement

    def somewhere():
        return placement.on([0, 1, "1", None, ...][rng.integers(5)])

    with g:
        nodes, weights = [g.placeholder("x", (3, 3))], []
        for number in range(3):
            with somewhere():
                weights.append(g.variable(f"w{number}", nbt.random.normal(0, 0.5, (3, 3))))
        nodes += weights
        ops = [nbt.matmul, nbt.add, lambda a, b: nbt.tanh(a.T) * b[::-1] * 2]
        for _ in range(10):
            with somewhere():
                a, b = (nodes[i] for i in rng.integers(len(nodes), size=2))
                nodes.append(ops[rng.integers(3)](a, b))
        loss = nbt.tanh(sum(nodes)).mean()
    step = optim.SGD(weights, lr=0.1, momentum=0.5).minimize(loss)
    split, local = both(g, client, compile=False)
    with split:
        for _ in range(2):
            assert_same_run(split, local, [step, *nodes[::3], loss], {"x": X[:3, :3]})
        assert_same_state(split, local)


def test_ops_with_several_results_and_a_function_of_the_user(client):
    class Pair(nbt.Function):
        def forward(self, x):
            return x * 2, x + 1

        def backward(self, g, out, x):
            return g[0] * 2 + g[1]

    g, lstm = nbt.Graph(), nn.LSTM(5, 4)
    with g:
        x = g.placeholder("x", ("steps", 2, 5))
        with g.worker(0):
            out, (_, cell) = lstm(x)
            double, more = Pair()(out)
        with g.worker(1):
            loss = (double * more).sum() + cell.sum()
    fetches = [loss, *g.gradients(loss).values()]
    split, local = both(g, client, compile=False)
    with split:
        assert_same_run(split, local, fetches, {x: X.reshape(12, 2, 5)})


def test_large_values_state_and_a_graph_that_grows(client, tmp_path):
    g, big = nbt.Graph(), np.arange(300_000, dtype="float32")
    with g, g.worker(1):
        w = g.variable("w", big)
        step = g.assign_add(w, g.placeholder("x", big.shape) + g.const("c", big))
    with nbt.Session(g, cluster=client, compile=False) as session:
        np.testing.assert_array_equal(session.run(step, {"x": big}).numpy(), 3 * big)
        with g, g.worker(0):
            later = g.variable("later", w[:3] + 1)
        assert session.run(later).tolist() == [1, 4, 7]
        session.load_state_dict({"later": [0, 0, 5]}, strict=False)
        g.save(tmp_path / "g.onnx", session=session)
    with nbt.Session(nbt.Graph.load(tmp_path / "g.onnx"), cluster=client) as session:
        assert session.state_dict()["later"].tolist() == [0, 0, 5]
        assert stores(client) == {0: [(1, 0)], 1: [(1, 0)]}
    assert not held(client)


def test_a_large_feed_is_sent_once_for_two_parts(client, monkeypatch):
    g, big, sent = nbt.Graph(), np.ones(300_000, "float32"), []
    with g:
        x = g.placeholder("x", big.shape)
        with g.worker(0):
            total = x.sum()
        with g.worker(1):
            total = total + 1
        with g.worker(0):
            total = (x + total).max()
    scatter = client.scatter
    monkeypatch.setattr(client, "scatter", lambda x, **how: sent.append(x) or scatter(x, **how))
    with nbt.Session(g, cluster=client, compile=False) as session:
        assert session.run(total, {x: big}).item() == 300_002 and len(sent) == 1
    until(lambda: not held(client))


def test_workers_forget_what_the_session_does(client, monkeypatch):
    monkeypatch.setattr(sessions, "_MOST_RUNS", 2)
    session = nbt.Session(network()[0], cluster=client, compile=False)
    for rows in range(2, 7):
        session.run("hidden", {"x": X[:rows]})
    assert stores(client)[0][0][1] == 2
    del session  # never closed
    gc.collect()
    until(lambda: not held(client) and stores(client) == {0: [], 1: []})


def test_a_worker_that_is_not_there_is_refused(client):
    with pytest.raises(nbt.ClusterError, match="on worker 2, but the cluster's workers are 0: '0'"):
        nbt.Session(network(0, 2)[0], cluster=client)
    with pytest.raises(nbt.ClusterError, match="on worker 'gpu-box'"):
        nbt.Session(network("gpu-box")[0], cluster=client)
    with pytest.raises(TypeError, match=r"not a dask\.distributed\.Client"):
        nbt.Session(counters(), cluster=2)
    assert not held(client)

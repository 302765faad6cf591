"""Training on a cluster gives what one process gives."""

import re
import sys
import threading
from functools import partial

import numpy as np
import pytest
from cluster_problems import LABELS, VALUES, X, assert_same, assert_same_weights, network, train
from local_clusters import held, local_client

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.cluster.fitting import model_sync
from nbtensor.cluster.fitting.reduction import study
from nbtensor.display.dashboard import DashboardState, ViewOptions, pieces
from nbtensor.training.evaluation.outputs import TRIAL_ROWS
from nbtensor.training.run import Worker

WEIGHTS = np.array([0.2, 1, 5], "float32")


def masked(scores, labels):
    mask = (labels > 0).astype(scores.dtype)
    return (nn.cross_entropy(scores, labels, reduction="none") * mask).sum() / mask.sum()


def neighbours(output, target):
    return nn.mse_loss(output[1:] - output[:-1], target[1:] - target[:-1])


def branching(output, target):
    loss = nn.mse_loss(output, target)
    return loss if loss > 0.3 else 2 * loss


LOSSES = {
    "mean": (nn.cross_entropy, LABELS, "mean"),
    "two means": (lambda p, y: nn.mse_loss(p, y) + 0.3 * nn.l1_loss(p, y), VALUES, "mean"),
    "by len": (lambda p, y: abs(p - y).sum() / len(y), VALUES, "mean"),
    "sum": (lambda p, y: nn.mse_loss(p, y, reduction="sum") / 50, VALUES, "sum"),
    "class weights": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), LABELS, "weighted"),
    "rare ignored": (partial(nn.cross_entropy, ignore_index=-1), LABELS, "weighted"),
    "mask": (masked, LABELS, "weighted"),
    "root": (lambda p, y: nn.mse_loss(p, y) ** 0.5, VALUES, "whole"),
    "clamp": (lambda p, y: nbt.maximum(nn.mse_loss(p, y), 0.01), VALUES, "whole"),
    "sum and more": (lambda p, y: nn.mse_loss(p, y, reduction="sum") + 1, VALUES, "whole"),
    "neighbours": (neighbours, VALUES, "whole"),
    "pairs": (lambda p, y: nn.mse_loss(p @ p.T, y @ y.T), VALUES, "whole"),
    "branching": (branching, VALUES, "whole"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_how_a_loss_adds_up_is_found(name):
    loss, y, rule = LOSSES[name]
    batch = nbt.tensor(X[:TRIAL_ROWS]), nbt.tensor(y[:TRIAL_ROWS])
    assert study(network(), loss, batch)[0] == rule


@pytest.mark.parametrize("name", ["mean", "sum", "class weights", "neighbours"])
def test_it_equals_one_process(client, name):
    loss, y, _ = LOSSES[name]
    shared = train((X, y), loss=loss, cluster=client, compile=True)
    assert_same(shared, train((X, y), loss=loss, compile=False))
    assert shared[0].backend == "llvm"
    assert [worker.rows for worker in shared[0].workers] == [104, 102]
    assert not held(client)


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_penalty_that_starts_at_zero_counts_once(client, by_rows):
    def ridge(**settings):
        model = nn.Linear(5, 3)
        model.load_state_dict({"weight": np.zeros((3, 5)), "bias": np.zeros(3)})

        def loss(output, target):
            total = ((output - target) ** 2).sum() + 5 * (model.weight**2).sum()
            return total / len(target) if by_rows else total

        rule = partial(optim.SGD, lr=0.01)
        return train((X, VALUES), lambda: model, rule, loss=loss, compile=False, **settings)

    assert_same(ridge(cluster=client), ridge())


def test_a_penalty_beside_a_mean_costs_no_second_exchange():
    model, batch = network(), (nbt.tensor(X[:TRIAL_ROWS]), nbt.tensor(VALUES[:TRIAL_ROWS]))
    weight, before = model[0].weight, model[0].weight.numpy()
    assert study(model, lambda p, y: nn.mse_loss(p, y) + (weight**2).sum(), batch)[0] == "mean"
    np.testing.assert_array_equal(weight.numpy(), before)


@pytest.mark.parametrize("compile", [False, True])
def test_a_view_of_a_weight_stays_one(client, compile):
    class Tied(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.turned = self.weight.T[:, ::-1]

        def forward(self, x):
            return super().forward(x) + nbt.tanh(x @ self.turned)

    shared = train(make=Tied, cluster=client, compile=compile)
    assert_same(shared, train(make=Tied, compile=False))


def test_a_frozen_weight_is_sent_again_only_when_it_changes(client, monkeypatch):
    def steered(**settings):
        nbt.random.seed(1)
        model = network()

        def batches():
            for step in range(6):
                if step == 3:
                    model[0].weight[...] = 0.1
                yield X[:32], LABELS[:32]

        def rule(params):
            return optim.Adam(list(params)[2:], lr=0.05, schedule=optim.CosineDecay(8))

        return train(batches(), lambda: model, rule, epochs=1, compile=False, **settings)

    sent, pack = [], model_sync._packed
    monkeypatch.setattr(model_sync, "_packed", lambda job: sent.append(job) or pack(job))
    assert_same(steered(cluster=client), steered())
    assert len(sent) == 2


def gated():
    class Gated(nn.Module):
        def __init__(self):
            self.gate = nn.Parameter(0.0)

        def forward(self, x):
            return x + self.gate * (x - x.mean(0))

    return [Gated()]


def annealed():
    class Annealed(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x / max(self.calls - 3, 1)

    return [Annealed()]


def own_generator():
    rng = np.random.default_rng(0)
    return [lambda x: x + rng.normal(size=x.shape).astype("f")]


def global_generator():
    np.random.seed(0)
    return [lambda x: x + np.random.normal(size=x.shape).astype("f")]


@pytest.mark.parametrize(
    ("middle", "why"),
    [
        (lambda: [lambda x: x - x.mean(0)], "the other rows"),
        (lambda: [nn.Dropout(0.5), partial(nn.softmax, axis=0)], "the other rows"),
        (lambda: [nn.BatchNorm1d(8), partial(nn.softmax, axis=0)], "the other rows"),
        (gated, "the other rows"),
        (annealed, "calls"),
        (own_generator, "rng"),
        (global_generator, "random state"),
    ],
)
def test_a_model_that_cannot_be_shared_trains_here(client, caplog, middle, why):
    settings = {"make": lambda: network(*middle()), "compile": False}
    assert_same(train(cluster=client, **settings), train(**settings), 0)
    assert caplog.text.count("not on the cluster") == 1 and why in caplog.text


def cached():
    table = {}
    return [lambda x: x * table.setdefault(x.shape, nbt.ones(x.shape))]


@pytest.mark.parametrize(
    "middle",
    [
        lambda: [nn.Dropout(0.5), lambda x: x + nbt.random.normal(shape=x.shape)],
        lambda: [nn.LayerNorm(8), nn.Dropout(0.5)],
        lambda: [nn.BatchNorm1d(8)],
        lambda: [nn.BatchNorm1d(8).train()],
        lambda: [nbt.jit(nn.Linear(8, 8))],
        lambda: [lambda x: x[:, None], nn.LSTM(8, 8, batch_first=True), lambda x: x[0][:, 0]],
        cached,
    ],
)
def test_other_models_are_shared(client, caplog, middle):
    run, _ = train(make=lambda: network(*middle()), steps=2, cluster=client, compile=False)
    assert [worker.rows for worker in run.workers] == [32, 32] and not caplog.text


def test_batch_statistics_never_come_from_a_few_rows_of_a_batch(client):
    settings = {"make": lambda: network(nn.BatchNorm1d(8)), "batch_size": 8, "compile": False}
    assert_same(train(cluster=client, **settings), train(**settings))


def test_a_share_whose_rows_all_weigh_nothing(client):
    labels = LABELS.copy()
    labels[:16], labels[32:64:2] = 0, 0
    settings = {"loss": masked, "shuffle": False, "compile": False}
    assert_same(train((X, labels), cluster=client, **settings), train((X, labels), **settings))


def test_schedules_clipping_groups_and_a_last_batch_of_one(client):
    def rule(params):
        first, *others = params
        groups = [{"params": [first], "lr": 0.003}, {"params": others}]
        return optim.AdamW(groups, lr=0.02, schedule=optim.CosineDecay(8), clip_norm=0.1)

    settings = {"rule": rule, "batch_size": 34, "validation": (X, LABELS), "metrics": "accuracy"}
    assert_same(train(cluster=client, **settings), train(compile=False, **settings))


@pytest.mark.parametrize("power", [1, 0.5])
def test_a_class_from_a_notebook_with_several_outputs_and_an_unused_weight(client, power):
    cell = {"__name__": "__main__", "nn": nn, "nbt": nbt, "SCALE": 0.5}
    source = """
class Net(nn.Module):
    def __init__(self):
        self.layer, self.unused = nn.Linear(5, 3), nn.Parameter(nbt.ones(2))

    def forward(self, x):
        out = self.layer(x) * SCALE
        return {"across": out.T, "size": (out * out).mean()}
"""
    exec(source, cell)
    settings = {
        "make": cell["Net"],
        "rule": lambda params: optim.SGD(params, lr=0.1, weight_decay=0.1),
        "loss": lambda out, y: nn.cross_entropy(out["across"].T, y) ** power + out["size"],
        "compile": False,
    }
    shared = train(cluster=client, **settings)
    assert_same(shared, train(**settings))
    assert shared[1].unused.tolist() == [1, 1]


def test_batches_from_an_iterable_and_from_a_file(client, tmp_path):
    np.save(tmp_path / "x.npy", X.astype("float64"))
    batches = [(X[:32], LABELS[:32]), (X[40:47], LABELS[40:47])]
    for data in (batches, (np.load(tmp_path / "x.npy", mmap_mode="r"), LABELS)):
        assert_same(train(data, cluster=client), train(data, compile=False))


def test_each_share_has_its_own_dropout_and_the_seed_repeats_it(client):
    def make():
        return nn.Sequential(nn.Linear(1, 50, bias=False), nn.Dropout(0.5))

    ones = np.ones((4, 1), "float32")
    settings = {"make": make, "loss": lambda p, y: p.sum(), "cluster": client, "compile": False}
    rule = partial(optim.SGD, lr=0.5)
    before = train((ones, ones), rule=partial(optim.SGD, lr=0), steps=1, **settings)[1]
    first, again = (train((ones, ones), rule=rule, steps=2, **settings) for _ in range(2))
    assert_same(first, again, 0)
    kept = (before[0].weight - first[1][0].weight).numpy().round()  # how often each unit was
    assert (kept % 2 == 1).any()  # equal masks, in two shares or two steps, would make it even


def test_running_statistics_are_the_mean_over_the_shares(client):
    def make():
        return nn.Sequential(nn.BatchNorm1d(5, momentum=1.0), nn.Linear(5, 3))

    _, model = train(make=make, steps=1, shuffle=False, cluster=client, compile=False)
    halves = X[:32].reshape(2, 16, 5)
    np.testing.assert_allclose(model[0].running_mean.numpy(), X[:32].mean(0), atol=1e-6)
    np.testing.assert_allclose(model[0].running_var.numpy(), halves.var(1, ddof=1).mean(0), 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_averaging_equals_two_models_that_are_averaged_by_hand(client, reduction):
    loss, rule = partial(nn.mse_loss, reduction=reduction), partial(optim.SGD, lr=0.002)
    settings = {"loss": loss, "rule": rule, "shuffle": False, "steps": 5, "batch_size": 16}
    run, model = train((X, VALUES), cluster=client, average_every=3, **settings)

    nbt.random.seed(1)
    expected, factor = network(), 2 if reduction == "sum" else 1
    for steps in (range(3), range(3, 5)):
        states = []
        for half in (0, 8):
            twin = network()
            twin.load_state_dict(expected.state_dict())
            batches = [(X[16 * s + half :][:8], VALUES[16 * s + half :][:8]) for s in steps]
            optimizer = optim.SGD(twin.parameters(), lr=0.002 * factor)
            nbt.fit(twin, batches, loss=loss, optimizer=optimizer, live=False, compile=False)
            states.append(twin.state_dict())
        expected.load_state_dict({n: (states[0][n] + states[1][n]) / 2 for n in states[0]})
    assert (run.steps, run.backend) == (5, "llvm")
    assert_same_weights(model, expected)


def test_averaging_keeps_the_optimisers_state_through_a_checkpoint(client, tmp_path):
    def rule(params):
        return optim.Adam(params, lr=0.01, schedule=optim.CosineDecay(8))

    settings = {"rule": rule, "cluster": client, "average_every": 2, "compile": False}
    train(steps=4, checkpoint=tmp_path / "run", **settings)
    assert nbt.load(tmp_path / "run")["optimizer"]["steps"].item() == 4
    resumed = train(steps=8, checkpoint=tmp_path / "run", **settings)
    assert_same(resumed, train(steps=8, **settings), 0)


def test_a_checkpoint_moves_between_a_cluster_and_one_process(client, tmp_path):
    train(steps=3, checkpoint=tmp_path / "run", cluster=client)
    assert_same(train(steps=8, checkpoint=tmp_path / "run"), train(steps=8))


def test_early_stopping(client):
    settings = {"validation": (X, (LABELS + 1) % 3), "early_stopping": 1, "epochs": 9}
    shared = train(cluster=client, **settings)
    assert shared[0].status == "stopped"
    assert_same(shared, train(**settings))


@pytest.mark.parametrize("average_every", [1, 4])
def test_a_run_that_diverges_keeps_finite_weights(client, average_every):
    settings = {"loss": nn.mse_loss, "rule": partial(optim.SGD, lr=1e9), "compile": False}
    run, model = train((X, VALUES), cluster=client, average_every=average_every, **settings)
    assert run.status == "diverged" and re.match(r"At step \d the loss is infinite", run.fault)
    assert all(np.isfinite(param.numpy()).all() for param in model.parameters())
    if average_every == 1:
        assert run.fault == train((X, VALUES), **settings)[0].fault
    assert not held(client)


def test_the_controls_and_an_edit_of_the_model_in_a_pause(client):
    def steered(**settings):
        gate = threading.Event()

        def batches():
            yield X[:32], LABELS[:32]
            gate.wait(60)
            yield from [(X[:32], LABELS[:32])] * 100

        make = partial(network, nn.LeakyReLU(0.1))
        run, model = train(batches(), make, epochs=1, background=True, compile=False, **settings)
        run.pause()
        gate.set()
        run.pause(wait=True)
        run.step(3 - run.steps, wait=True)
        run.set(lr=0.2)
        model[1].negative_slope = 0.7
        run.step(2, wait=True)
        run.stop(wait=True)
        return run.wait(), model

    shared = steered(cluster=client)
    assert (shared[0].status, shared[0].steps) == ("stopped", 5)
    assert_same(shared, steered())
    assert not held(client)


def test_workers_that_are_threads_reached_through_the_scheduler():
    with local_client(3, processes=False, protocol="tcp") as client:
        client.direct_to_workers = False
        assert_same(train(cluster=client, compile=False), train(compile=False))


def test_code_that_cannot_be_compiled_says_so_once(client, caplog):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() < 1e9 else -x)

    run, _ = train(make=lambda: Branching(5, 3), cluster=client)
    assert run.backend == "eager" and caplog.text.count("runs eagerly") == 1
    with pytest.raises(nbt.CompileError, match="cannot be compiled"):
        train(make=lambda: Branching(5, 3), cluster=client, compile=True)
    assert not held(client)


def test_a_loss_that_reads_the_count_of_steps_stays_in_this_process(client, caplog):
    model, data = nn.Linear(2, 1), (np.ones((16, 2)), np.ones((16, 1)))
    optimizer = optim.SGD(model.parameters(), 0)

    def loss(output, y):
        return output.mean() * 0 + optimizer.steps

    options = {"steps": 3, "cluster": client, "compile": False}
    assert nbt.fit(model, data, loss=loss, optimizer=optimizer, **options).history["loss"] == [
        0,
        1,
        2,
    ]
    assert "reads optimizer.steps" in caplog.text


def test_mistakes_are_named(client, monkeypatch):
    def locked():
        model = network()
        model.lock = threading.Lock()
        return model

    with pytest.raises(TypeError, match=r"Pass Client\(cluster\)"):
        train(cluster=client.cluster)
    with pytest.raises(ValueError, match="pass cluster=client"):
        train(average_every=2)
    with pytest.raises(ValueError, match="average_every is 0"):
        train(cluster=client, average_every=0)
    with pytest.raises(ValueError, match="needs the data as arrays"):
        train([(X, LABELS)], cluster=client, average_every=2)
    with pytest.raises(nbt.ClusterError, match="cannot be sent to the workers"):
        train(make=locked, cluster=client)
    with pytest.raises(nbt.LabelError, match=r"y\[102\] is 3"):
        train((X, np.append(LABELS[:-1], 3)), cluster=client)
    with pytest.raises(nbt.ShapeError, match="cannot be taken in parts"):
        train(make=lambda: network(lambda x: x[1:]), loss=lambda p, y: p.sum(), cluster=client)
    assert not held(client)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match=r"nbtensor\[cluster\]"):
        train(cluster=client)


def test_the_dashboard_has_a_row_for_each_worker(client):
    run, _ = train(cluster=client)
    assert all(worker.computing > 0 and worker.waiting > 0 for worker in run.workers)
    run.workers.append(Worker("<b>x", "tcp://<i>", "lost"))
    state = DashboardState()
    state.read(run)
    page = "".join(pieces(state, ViewOptions()))
    assert page.count('class="nbt-worker"') == 3 and "2 of 3" in page and ">lost<" in page
    assert "&lt;b&gt;x" in page and "<i>" not in page

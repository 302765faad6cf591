"""Sweeps on real worker processes. Each `train` is local to its test, so it is sent by value."""

import os
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress

import dask
import numpy as np
import pytest
from local_clusters import bare_cluster, held, local_client, until

import nbtensor as nbt
from nbtensor import hooks, nn, optim
from nbtensor.cluster import connection

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="They send POSIX signals.")


def trainer():
    x = np.linspace(-1, 1, 32, dtype="float32")[:, None]

    class Net(nn.Module):
        def __init__(self):
            self.layers = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2), nn.Linear(4, 1))

        def forward(self, x):
            return self.layers(x)

    def train(lr, steps=12, compile=False):
        model = Net()
        optimizer = optim.SGD(model.parameters(), lr=lr * np.random.uniform(0.9, 1))
        settings = {"steps": steps, "batch_size": 8, "compile": compile}
        nbt.fit(model, (x, x), loss=nn.mse_loss, optimizer=optimizer, **settings)
        return model

    return train


@contextmanager
def once(monkeypatch, condition, act):
    """Call `act(results)` on another thread, when the running sweep meets the condition."""
    running, find = [], hooks.find

    def spying(name):
        return running.append if name == "sweep_view" else find(name)

    def watch():
        try:
            until(lambda: running and condition(running[0].trials))
        finally:
            act(running[0])

    with monkeypatch.context() as patch:
        patch.setattr(hooks, "find", spying)
        (thread := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            thread.join()


def histories(results):
    return [trial.history for trial in results]


def test_workers_give_what_this_process_gives(client):
    train = trainer()
    grid = [{"lr": 0.1, "compile": True}, {"lr": 0.01}, {"lr": "fast"}, {"lr": 0.2}]
    there, here = nbt.sweep(train, grid, cluster=client), nbt.sweep(train, grid)
    assert histories(there) == histories(here) and there.best.number == here.best.number
    assert [trial.error for trial in there] == [trial.error for trial in here]
    assert there[2].status == "failed" and "in train" in there[2].traceback
    assert type(there[0].result) is type(here[0].result)
    for ours, theirs in zip(here[0].result.parameters(), there[0].result.parameters(), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    until(lambda: not held(client))


def test_captured_data_travels_once_and_no_trial_sees_the_writes_of_another(client):
    def sent(dask_worker):
        return dask_worker.transfer_outgoing_bytes_total

    def train(n):
        data[0] += 1
        return data[0]

    data, before = np.zeros(1_500_000), sum(client.run(sent).values())
    results = nbt.sweep(train, {"n": range(12)}, cluster=client)
    assert [trial.result for trial in results] == [1] * 12
    assert sum(client.run(sent).values()) - before < 1.5 * data.nbytes


def test_trials_that_share_a_checkpoint_all_fail(client, tmp_path):
    def train(name):
        model, x = nbt.nn.Linear(1, 1), np.ones((4, 1), "f")
        settings = {"optimizer": nbt.optim.SGD(model.parameters(), lr=0.1), "compile": False}
        nbt.fit(
            model, (x, x), loss=nbt.nn.mse_loss, steps=2, checkpoint=tmp_path / name, **settings
        )

    results = nbt.sweep(train, {"name": ["a", "b", "a", "a"]}, cluster=client)
    assert [trial.status for trial in results] == ["failed", "finished", "failed", "failed"]
    assert all("also uses the checkpoint" in trial.error for trial in results.where(name="a"))


def test_what_cannot_travel_is_named(client):
    lock = threading.Lock()
    with pytest.raises(nbt.ClusterError, match=r"cannot be sent to the workers.*lock"):
        nbt.sweep(lambda: lock, [{}], cluster=client)
    results = nbt.sweep(lambda n: n or threading.Lock(), {"n": [0, 1]}, cluster=client)
    assert "cannot be sent back" in results[0].error and results[1].result == 1


def test_the_trial_of_a_killed_worker_is_run_again(client, monkeypatch, tmp_path):
    inner, pid = trainer(), tmp_path / "pid"

    def train(lr):
        inner(lr)
        if lr == 0.2 and not pid.exists():
            pid.write_text(str(os.getpid()))
            time.sleep(60)

    def kill(_):
        os.kill(int(pid.read_text()), signal.SIGKILL)

    grid = {"lr": [0.1, 0.2, 0.3, 0.05]}
    with once(monkeypatch, lambda t: t[1].steps and pid.exists() and pid.read_text(), kill):
        results = nbt.sweep(train, grid, cluster=client)
    assert results[1].attempts == 2 and repr(results) == "Sweep(4 finished)"
    assert histories(results) == histories(nbt.sweep(inner, grid))


def test_trials_that_are_blamed_together_are_tried_alone(monkeypatch, tmp_path):
    def train(n):
        if n == 0:
            while not (tmp_path / "both are there").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        return n

    def both_are_there(_):
        return sum(len(worker.processing) for worker in list(scheduler.workers.values())) == 2

    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), local_client(1) as client:
        scheduler = client.cluster.scheduler
        with once(monkeypatch, both_are_there, lambda _: (tmp_path / "both are there").touch()):
            results = nbt.sweep(train, {"n": [0, 1]}, cluster=client)
        assert [trial.status for trial in results] == ["failed", "finished"]
        assert "Every worker that ran it died" in results[0].error and results[1].result == 1
        assert results[1].error is None
        deaths = [
            event for _, event in client.get_events("all") if event["action"] == "remove-worker"
        ]
        assert len(deaths) == 2  # once together, and once alone
        client.wait_for_workers(1, timeout=120)


@pytest.mark.parametrize("how", ["button", "interrupt"])
def test_stopping_keeps_results_and_leaves_no_task(client, monkeypatch, tmp_path, how):
    inner = trainer()
    kinds = ["quick", "quick", "fit", "deaf" if how == "button" else "fit"]

    def take_turn():
        """Dask may start the trials in any order, and the endless ones must come last."""
        for turn, kind in enumerate(kinds):
            with suppress(FileExistsError):
                (tmp_path / str(turn)).mkdir()
                return kind

    def train(n):
        kind = take_turn()
        inner(0.1, steps=10**9 if kind == "fit" else 3)
        while kind == "deaf":
            time.sleep(0.01)

    def stop(results):
        if how == "button":
            results.stopping = True
        else:
            os.kill(os.getpid(), signal.SIGINT)

    def under_way(trials):
        statuses = sorted(trial.status for trial in trials if trial.steps > 0)
        return statuses == ["finished", "finished", "running", "running"]

    with once(monkeypatch, under_way, stop):
        try:
            results = nbt.sweep(train, {"n": range(4)}, cluster=client)
        except KeyboardInterrupt:
            results = nbt.Sweep.recover()
    assert results.status == {"button": "stopped", "interrupt": "interrupted"}[how]
    statuses = sorted(trial.status for trial in results)
    assert statuses == ["finished", "finished", "stopped", "stopped"]
    assert results.best.steps == 3 and all(trial.history["loss"] for trial in results)
    until(lambda: not held(client), 20)


def test_trials_in_one_process_do_not_draw_each_others_numbers():
    def train(n):
        first = nbt.random.normal(shape=(1,)).item()
        time.sleep(0.02)
        return first, nbt.random.normal(shape=(1,)).item()

    with local_client(2, processes=False, protocol="tcp") as client:
        results = nbt.sweep(train, {"n": range(6)}, cluster=client)
    assert {trial.result for trial in results} == {nbt.sweep(train, {"n": [0]})[0].result}


def test_a_lost_scheduler_keeps_what_has_finished(monkeypatch, tmp_path):
    done, home = tmp_path / "done", os.getpid()

    def train(n):
        while done.exists() and os.getpid() != home:
            time.sleep(0.01)
        done.touch()
        return n

    def one_has_finished(trials):
        return any(trial.status == "finished" for trial in trials)

    with (
        bare_cluster(1) as (client, scheduler, _),
        once(monkeypatch, one_has_finished, lambda _: scheduler.kill()),
        pytest.raises(nbt.ClusterError, match=r"scheduler is lost.*1 of 3 trials had ended"),
    ):
        nbt.sweep(train, {"n": range(3)}, cluster=client, maximize=True)
    results = nbt.Sweep.recover()
    assert results.status == "failed" and len(results.ranked()) == 1
    assert [trial.result for trial in results.resume()] == [0, 1, 2]


def test_a_cluster_with_no_worker_gives_up(monkeypatch):
    monkeypatch.setattr(connection, "WORKER_SECONDS", 0.1)
    with local_client(0) as client, pytest.raises(nbt.ClusterError, match=r"no worker for 0.1 s"):
        nbt.sweep(lambda: 1, [{}], cluster=client)

"""Workers that die, a scheduler that is lost, and interrupts."""

import os
import signal
import sys
import threading
import time

import dask.array as da
import pytest
from cluster_problems import LABELS, X, assert_same, assert_same_weights, network, train
from local_clusters import bare_cluster, held, local_client, until

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.cluster import connection
from nbtensor.cluster.fitting import worker_pool

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="They send POSIX signals.")


def trapped(path, spring):
    """A network that calls `spring` in the middle of a step on one worker, once `path` exists."""
    home = os.getpid()

    def trap(x):
        if os.getpid() != home:
            try:
                os.remove(path)
            except FileNotFoundError:
                return x
            spring()
        return x

    return lambda: network(nn.BatchNorm1d(8), nn.Dropout(0.2), trap)


def paused(**settings):
    run, model = train(background=True, compile=False, pace=1e9, **settings)
    run.pause(wait=True)
    run.set(pace=0)
    return run, model


def test_a_worker_dies_in_a_step_and_its_nanny_restarts_it(client, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(worker_pool, "_LISTING_SECONDS", 0)
    data = da.from_array(X, (30, 5)), da.from_array(LABELS, 30)
    make = trapped(tmp_path / "trap", lambda: os.kill(os.getpid(), signal.SIGKILL))
    settings = {"data": data, "make": make, "steps": 12, "cluster": client}
    expected = train(compile=False, **settings)
    before = set(client.nthreads())

    run, model = paused(**settings)
    (tmp_path / "trap").touch()
    run.step(3, wait=True)
    assert "is lost. Training goes on from step 1." in caplog.text
    until(lambda: len(now := client.nthreads()) == 2 and set(now) != before)
    run.resume()
    assert_same((run.wait(120), model), expected, 0)
    assert sorted(worker.status for worker in run.workers) == ["replaced", "working"]
    events = [change.name for change in run.changes if change.name.startswith("worker")]
    assert events == ["worker lost", "worker joined"]
    until(lambda: not held(client))


def test_every_worker_dies_with_its_chunks(client):
    data = da.from_array(X, (30, 5)) + 0, da.from_array(LABELS, 30)
    expected = train(data, steps=6, cluster=client, compile=False)
    run, model = paused(data=data, steps=6, cluster=client)
    before = client.run(os.getpid)
    for process in before.values():
        os.kill(process, signal.SIGKILL)
    until(lambda: len(now := client.nthreads()) == 2 and now.keys().isdisjoint(before))
    run.resume()
    assert_same((run.wait(120), model), expected, 0)
    until(lambda: not held(client))


def test_a_worker_that_is_closing_but_still_answers_counts_as_lost(monkeypatch):
    monkeypatch.setattr(worker_pool, "_EXCLUDED_SECONDS", 1e9)
    with local_client(2, processes=False, protocol="tcp") as client:
        expected = train(steps=6, cluster=client, compile=False)
        run, model = paused(steps=6, cluster=client)
        client.cluster.workers[0].executors["actor"].shutdown()  # as `Worker.close` does
        run.resume()
        assert_same((run.wait(120), model), expected, 0)
        assert sorted(worker.status for worker in run.workers) == ["lost", "working"]


@pytest.mark.parametrize("kind", [RuntimeError, KeyError, OSError])
def test_a_model_that_raises_what_a_closing_worker_does_has_failed(client, tmp_path, kind):
    def spring():
        raise kind("cannot schedule new futures after shutdown")

    (tmp_path / "trap").touch()
    with pytest.raises(kind, match="cannot schedule new futures"):
        train(make=trapped(tmp_path / "trap", spring), cluster=client, compile=False)


def test_a_chunk_that_no_worker_may_compute(client, monkeypatch):
    stranded = client.persist(da.from_array(X, (60, 5)) + 1, resources={"missing": 1})
    monkeypatch.setattr(connection, "WORKER_SECONDS", 0.1)
    for settings in ({"data": (stranded, LABELS)}, {"validation": (stranded, LABELS)}):
        with pytest.raises(nbt.ClusterError, match="no worker that may compute a chunk"):
            train(cluster=client, compile=False, **settings)
    client.cancel(stranded)
    until(lambda: not held(client))


def test_a_worker_stays_dead_and_then_the_scheduler_is_lost(tmp_path, monkeypatch):
    with bare_cluster(2) as (client, scheduler, workers):

        def stall():
            while not (tmp_path / "go on").exists():
                time.sleep(0.01)

        settings = {"make": trapped(tmp_path / "trap", stall), "cluster": client}
        expected = train(steps=12, compile=False, **settings)
        run, model = paused(steps=12, **settings)
        run.step(4, wait=True)
        workers[0].kill()
        run.resume()
        assert_same((run.wait(120), model), expected, 0)
        assert [(w.status, w.steps) for w in run.workers] == [("lost", 5), ("working", 12)]
        assert not held(client)

        # A scheduler that falls silent, while the run waits for a step
        run, model = paused(steps=12, **settings)
        with monkeypatch.context() as patch:
            patch.setattr(connection, "SCHEDULER_SECONDS", 0.1)
            patch.setattr(connection, "_RELEASE_SECONDS", 0)
            os.kill(scheduler.pid, signal.SIGSTOP)
            (tmp_path / "trap").touch()
            run.resume()
            with pytest.raises(nbt.ClusterError, match=r"has not answered for 0\.1 s"):
                run.wait(120)
        os.kill(scheduler.pid, signal.SIGCONT)
        (tmp_path / "go on").touch()

        # One that dies
        run, model = paused(steps=10**6, checkpoint=tmp_path / "run", cluster=client)
        run.resume()
        until(lambda: run.steps > 3)
        scheduler.kill()
        with pytest.raises(nbt.ClusterError, match="scheduler is lost") as caught:
            run.wait(connection.SCHEDULER_SECONDS)
        assert run.status == "failed" and f"weights from step {run.steps:,}." in str(caught.value)
    assert_same_weights(model, train(steps=run.steps, compile=False)[1], 1e-4)
    resumed = train(steps=run.steps + 2, checkpoint=tmp_path / "run", compile=False)
    assert resumed[0].resumed_at == run.steps
    assert_same(resumed, train(steps=run.steps + 2, compile=False), 1e-4)


def test_stop_is_heard_while_a_worker_hangs_and_when_none_is_left(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(connection, "WORKER_SECONDS", 1e9)
    monkeypatch.setattr(connection, "_RELEASE_SECONDS", 0)
    with bare_cluster(1) as (client, _, (worker,)):
        # The step that each waits for would end its last epoch.
        settings = {"data": (X[:64], LABELS[:64]), "epochs": 1}
        stranded = paused(cluster=client, checkpoint=tmp_path / "run", **settings)
        make = trapped(tmp_path / "trap", lambda: time.sleep(1e6))
        hung, _ = paused(make=make, cluster=client, **settings)
        (tmp_path / "trap").touch()
        hung.resume()
        until(lambda: not (tmp_path / "trap").exists())
        hung.stop()
        assert (hung.wait(60).status, hung.steps) == ("stopped", 1)

        worker.kill()
        (run := stranded[0]).resume()
        until(lambda: "is lost" in caplog.text)
        run.stop()
        assert (run.wait(60).status, run.steps, run.changes[-1].name) == ("stopped", 1, "stop")
    resumed = train(checkpoint=tmp_path / "run", compile=False, **settings)
    assert resumed[0].resumed_at == 1
    assert_same(resumed, train(compile=False, **settings))


def test_a_cluster_with_no_workers(monkeypatch):
    monkeypatch.setattr(connection, "WORKER_SECONDS", 0.1)
    with local_client(0) as client, pytest.raises(nbt.ClusterError, match="has had no worker"):
        train(cluster=client)
    with pytest.raises(nbt.ClusterError, match="the client is closed"):
        train(cluster=client)


@pytest.mark.parametrize("average_every", [1, 10**4])
def test_an_interrupt_leaves_a_whole_step_and_idle_workers(client, tmp_path, average_every):
    assert threading.current_thread() is threading.main_thread()
    home, workers = os.getpid(), client.run(os.getpid)

    def interrupt():  # as Jupyter does it: the kernel, and the workers that it has started
        for process in (*workers.values(), home):
            os.kill(process, signal.SIGINT)

    model = trapped(tmp_path / "trap", interrupt)()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    before = model.state_dict()
    (tmp_path / "trap").touch()
    settings = {"cluster": client, "average_every": average_every, "compile": False, "live": False}
    with pytest.raises(KeyboardInterrupt):
        data = X[:8], LABELS[:8]
        nbt.fit(model, data, loss=nn.cross_entropy, optimizer=optimizer, steps=10**4, **settings)
    assert client.run(os.getpid) == workers and not held(client)
    assert not any(client.run(lambda dask_worker: len(dask_worker.active_threads)).values())
    changed = [bool((x != before[name]).any()) for name, x in model.state_dict().items()]
    assert any(changed) == bool(optimizer.steps)

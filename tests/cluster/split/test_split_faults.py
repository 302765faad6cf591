"""A split graph meets lost workers, a lost scheduler and interrupts."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from local_clusters import bare_cluster, held, local_client, until
from split_problems import FEED, assert_same_state, counters, network, stores, values

import nbtensor as nbt
from nbtensor.cluster import connection

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="They send POSIX signals.")


def address(client, name):
    return next(at for at, own in connection.worker_names(client).items() if own == name)


def trap(client, name, spring):
    """That worker calls `spring` once, when it has computed its next part."""

    def lay():
        from nbtensor.cluster.split.worker_store import LoadedPart

        call = LoadedPart.__call__

        def trapped(*arguments):
            LoadedPart.__call__ = call
            result = call(*arguments)
            spring()
            return result

        LoadedPart.__call__ = trapped

    client.run(lay, workers=[address(client, name)])


def test_a_worker_dies_in_a_run(client, caplog):
    settings = {"cluster": client, "compile": False}
    with nbt.Session(counters(), **settings) as used, nbt.Session(counters(), **settings) as new:
        used.run("step")
        saved = used.state_dict()
        trap(client, "1", lambda: os.kill(os.getpid(), signal.SIGKILL))

        # The graph still has the first values, so this run is made again, and counts once.
        new.run("step")
        assert "worker 1 is lost" in caplog.text
        assert values(new) == {"c": 101, "a": 2, "b": 11}

        for attempt in (lambda: used.run("step"), lambda: used.run("b"), used.state_dict):
            with pytest.raises(nbt.ClusterError, match=r"Worker 1 was lost.* values of b\. "):
                attempt()
        assert [x.item() for x in used.run(["a", "c"])] == [2, 101]
        used.load_state_dict(saved)
        used.run("step")
        assert values(used) == {"c": 102, "a": 3, "b": 12}
    until(lambda: not held(client))


def scale(client, count):
    client.cluster.scale(count)
    until(lambda: len(client.cluster.workers) == len(client.nthreads()) == count)


def test_workers_that_retire_hand_their_variables_over(caplog):
    with local_client() as client:
        graph, settings = network()[0], {"seed": 0, "compile": False}
        split, alone = (nbt.Session(graph, cluster=c, **settings) for c in (client, None))
        failed = nbt.Session(counters(), cluster=client, **settings)
        failed.run("step")
        with pytest.raises(IndexError):
            failed.run(["step", "risky"], {"row": 2})
        for count in (0, 1):  # with none left, the client alone has them
            for session in (split, alone):
                session.run("step", FEED)
            scale(client, count)
            assert_same_state(split, alone)
            assert values(failed) == {"c": 101, "a": 2, "b": 11}
            scale(client, 2)
        for session in (split, alone):
            session.run("step", FEED)
        assert_same_state(split, alone)
        assert "lost" not in caplog.text


def test_a_worker_retires_in_a_run_which_then_counts_once(tmp_path):
    begun, over = tmp_path / "begun", tmp_path / "over"

    def stall():
        begun.touch()
        while not over.exists():
            time.sleep(0.01)

    with local_client(3, processes=False, protocol="tcp") as client, ThreadPoolExecutor() as pool:
        client.direct_to_workers = False
        g = nbt.Graph()
        with g, g.worker(2):
            step = g.assign_add(g.variable("w", 0.0), 1.0)
        session = nbt.Session(g, cluster=client, compile=False)
        session.run(step)
        trap(client, "2", stall)
        try:
            result = pool.submit(session.run, step)
            until(begun.exists)
            client.cluster.scale(2)
            assert result.result(120).item() == 2 and values(session) == {"w": 2}
        finally:
            over.touch()


def test_an_interrupt_changes_nothing_and_leaves_no_task(client):
    assert threading.current_thread() is threading.main_thread()
    home, workers = os.getpid(), client.run(os.getpid)

    def interrupt():  # as Jupyter does it: the kernel, and the workers that it has started
        for process in (*workers.values(), home):
            os.kill(process, signal.SIGINT)
        time.sleep(0.2)

    with nbt.Session(counters(), cluster=client, compile=False) as session:
        trap(client, "0", interrupt)
        with pytest.raises(KeyboardInterrupt):
            session.run(["step", "risky"], {"row": 0})
        assert all(key.startswith("nbtensor-store") for key in held(client))
        assert not any(client.run(lambda dask_worker: len(dask_worker.active_threads)).values())
        assert values(session) == {"c": 100, "a": 1, "b": 10}
        session.run("step")
        assert values(session) == {"c": 101, "a": 2, "b": 11}
    assert client.run(os.getpid) == workers and stores(client) == {0: [], 1: []}


def test_a_worker_stays_dead_and_then_the_scheduler_is_lost(monkeypatch):
    def double(worker):
        g = nbt.Graph()
        with g, g.worker(worker):
            g.output("out", g.variable("w", 2.0) * g.placeholder("x", ()))
        return nbt.Session(g, cluster=client, compile=False)

    with bare_cluster(2) as (client, scheduler, workers):
        numbered, named = double(1), double("1")
        workers[1].kill()
        assert numbered.run("out", {"x": 3}).item() == 6  # on the worker that it did not use
        monkeypatch.setattr(connection, "WORKER_SECONDS", 0.1)
        with pytest.raises(nbt.ClusterError, match=r"none has taken its place in 0\.1 s"):
            named.run("out", {"x": 3})

        with monkeypatch.context() as patch:
            patch.setattr(connection, "SCHEDULER_SECONDS", 0.1)
            patch.setattr(connection, "_RELEASE_SECONDS", 0)
            os.kill(scheduler.pid, signal.SIGSTOP)
            with pytest.raises(nbt.ClusterError, match=r"has not answered for 0\.1 s"):
                numbered.run("out", {"x": 3})
        os.kill(scheduler.pid, signal.SIGCONT)
        assert numbered.run("out", {"x": 4}).item() == 8

        scheduler.kill()
        with pytest.raises(nbt.ClusterError, match="scheduler is lost"):
            numbered.run("out", {"x": 3})
        numbered.close()

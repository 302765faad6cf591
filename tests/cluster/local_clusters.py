"""Real Dask clusters on loopback, and a look at what their workers hold."""

import logging
import time
from contextlib import contextmanager

import dask
from distributed import Client, LocalCluster

# Dask always starts a web server, by default on a fixed port of every interface.
NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "logging": {"distributed": "critical"},
}
logging.getLogger("distributed").setLevel(logging.CRITICAL)


@contextmanager
def local_client(workers=2, **options):
    """A client of single-threaded worker processes. It is not Dask's default client."""
    with dask.config.set(QUIET):
        cluster = LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs=NO_DASHBOARD,
            silence_logs=False,  # it would silence the handlers of `caplog` too
            **options,
        )
    # On a busy machine a nanny may need longer to restart its worker than Dask would give it.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "300s"})
    with patient, cluster, Client(cluster, set_as_default=False) as client:
        cluster.loop.add_callback(cluster.scheduler.http_server.stop)
        yield client


def held(client):
    """The keys of every task, result and actor on the workers."""

    def keys(dask_worker):
        return [*dask_worker.state.tasks, *dask_worker.data, *dask_worker.state.actors]

    return {key for found in client.run(keys).values() for key in found}


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.01)

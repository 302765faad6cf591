"""Real Dask clusters on loopback, and a look at what their workers hold."""

import asyncio
import logging
import time
from contextlib import ExitStack, contextmanager, suppress

import dask
import fork_server
from distributed import Client, LocalCluster, Scheduler, Worker
from distributed.utils import get_mp_context

# Dask always starts a web server, by default on a fixed port of every interface.
NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "logging": {"distributed": "critical"},
}
FORKING = {"distributed.worker.multiprocessing-method": fork_server.METHOD}
# On a busy machine a nanny may need longer to restart its worker than Dask would give it.
PATIENT = {"distributed.deploy.lost-worker-timeout": "300s"}
logging.getLogger("distributed").setLevel(logging.CRITICAL)


@contextmanager
def local_client(workers=2, **options):
    """A client of single-threaded worker processes. It is not Dask's default client."""
    with dask.config.set(QUIET | FORKING):
        get_mp_context()  # Dask chooses the server's imports once, so ours come after
        fork_server.context()
        cluster = LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs=NO_DASHBOARD,
            silence_logs=False,  # it would silence the handlers of `caplog` too
            **options,
        )
    with (
        dask.config.set(PATIENT | FORKING),
        cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        cluster.loop.add_callback(cluster.scheduler.http_server.stop)
        yield client


@contextmanager
def bare_cluster(count):
    """A client, the process of its scheduler, and those of workers that have no nanny."""
    context = fork_server.context()
    with ExitStack() as stack:

        def start(*arguments):
            (process := context.Process(target=_serve, args=arguments)).start()
            stack.callback(process.join)
            stack.callback(process.kill)
            return process

        hearing, telling = context.Pipe(duplex=False)
        with hearing, telling:
            scheduler = start(_scheduler, telling)
            until(hearing.poll, 120)
            address = hearing.recv()
        workers = [start(_worker, address, str(name)) for name in range(count)]
        client = Client(address, set_as_default=False)
        try:
            client.wait_for_workers(count, timeout=120)
            yield client, scheduler, workers
        finally:
            with suppress(TimeoutError):  # it waits for a scheduler that a test has killed
                client.close(timeout=1)


def _serve(server, *arguments):
    logging.disable()
    with dask.config.set(QUIET):
        asyncio.run(server(*arguments))


async def _scheduler(telling):
    async with Scheduler(host="127.0.0.1", port=0, **NO_DASHBOARD) as scheduler:
        scheduler.http_server.stop()
        telling.send(scheduler.address)
        await scheduler.finished()


async def _worker(address, name):
    async with Worker(address, host="127.0.0.1", nthreads=1, name=name) as worker:
        await worker.finished()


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

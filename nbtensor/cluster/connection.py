"""What every use of a Dask client needs: checking it, waiting on it, sending code, and cleaning up.

Dask's own calls wait for ever on a scheduler that has fallen silent. These give up in time, and an
interrupt ends them.
"""

import asyncio
import concurrent.futures
import inspect
import io
import multiprocessing
import os
import pickle
import signal
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from nbtensor.graph.errors import ClusterError

Client = Any  # a distributed.Client: Dask is imported on first use

SCHEDULER_SECONDS = 20.0  # of silence, after which the scheduler counts as lost
WORKER_SECONDS = 30.0  # to wait for a worker, when there is none
_RELEASE_SECONDS = 5.0
_CONNECT_SECONDS = 2.0
LOOK_SECONDS = 0.5  # between looks at the cluster, during a long wait
_NAP = 0.005


def checked_client(cluster: Any, who: str) -> Client:
    """`cluster`, if it is a running, blocking Dask client. `who` names the caller in errors."""
    try:
        import distributed
    except ImportError:
        raise ImportError(
            f"{who}: cluster= needs Dask. Install it with: pip install 'nbtensor[cluster]'"
        ) from None
    if not isinstance(cluster, distributed.Client):
        known = isinstance(cluster, str) or hasattr(cluster, "scheduler_address")
        raise TypeError(
            f"{who}: cluster is {cluster!r:.200}, not a dask.distributed.Client. Pass "
            + ("Client(cluster)." if known else "Client(), which starts workers on this machine.")
        )
    if cluster.status != "running":
        raise ClusterError(f"{who}: the client is {cluster.status}. Make a new Client.")
    if cluster.asynchronous:
        raise TypeError(f"{who}: the client is asynchronous. Make it with asynchronous=False.")
    shield_workers(cluster)
    return cluster


def shield_workers(client: Client) -> None:
    """Have the workers that this process started ignore interrupts. They still end with it.

    Jupyter and terminals interrupt a whole group of processes, and no nanny restarts such a worker.
    """
    home = os.getpid()

    def shield() -> None:  # sent by value; it runs on the worker's main thread
        parent = multiprocessing.parent_process()
        if parent is not None and parent.pid == home:
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    if multiprocessing.active_children():
        briefly(client, lambda: client.run(shield, on_error="ignore"))


def check_scheduler(client: Client) -> None:
    """Raise if the client knows that its scheduler is gone. It costs no message."""
    if client.status != "running":
        raise _no_scheduler("the connection to it is closed")


def wait_for(
    client: Client, work: Callable[[], Awaitable[Any]], look: Callable[[], object] | None = None
) -> Any:
    """The result of `await work()` on the client's event loop, where its methods are coroutines.

    During a long wait `look` is called now and then, and may raise to end it. By default it
    makes sure that the scheduler still answers.
    """

    async def awaited() -> Any:
        return await work()

    check_scheduler(client)
    outcome = asyncio.run_coroutine_threadsafe(awaited(), client.loop.asyncio_loop)
    try:
        while not concurrent.futures.wait([outcome], LOOK_SECONDS).done:
            check_scheduler(client)
            look() if look else addresses(client)
        return outcome.result()
    finally:
        outcome.cancel()


def wait_until(
    client: Client, ready: Callable[[], object], look: Callable[[], object] | None = None
) -> None:
    """Return once `ready()`, such as `future.done`, is true. `look` is as for `wait_for`."""
    due = time.monotonic() + LOOK_SECONDS
    while not ready():
        check_scheduler(client)
        time.sleep(_NAP)
        if time.monotonic() > due:
            look() if look else addresses(client)
            due = time.monotonic() + LOOK_SECONDS
    check_scheduler(client)  # losing it cancels every future, which makes them done


def ask_scheduler(client: Client, question: Callable[[], Awaitable[Any]]) -> Any:
    """As `wait_for`, for what the scheduler answers at once."""
    deadline = time.monotonic() + SCHEDULER_SECONDS

    def look() -> None:
        if time.monotonic() > deadline:
            raise _no_scheduler(f"it has not answered for {SCHEDULER_SECONDS:g} s")

    try:
        return wait_for(client, question, look)
    except OSError as error:
        raise _no_scheduler("the connection to it broke") from error
    except Exception:
        check_scheduler(client)  # a client that is closing fails in many ways
        raise


def addresses(client: Client) -> set[str]:
    """Of the workers that the scheduler has now."""
    return set(ask_scheduler(client, lambda: client.scheduler.ncores()))


def worker_names(client: Client) -> dict[str, str]:
    """The name of each worker, by address, in the order of the names: "2" comes before "10"."""
    # Newer releases list only the first few workers, unless they are asked for all.
    limited = "n_workers" in inspect.signature(client.scheduler_info).parameters
    every = {"n_workers": -1} if limited else {}
    workers = ask_scheduler(client, lambda: client.scheduler.identity(**every))["workers"]
    names = {address: str(facts.get("name", address)) for address, facts in workers.items()}
    return dict(sorted(names.items(), key=lambda pair: (len(pair[1]), pair[1])))


def some_workers(
    client: Client,
    but: Callable[[str], bool] = lambda address: False,
    look: Callable[[], object] = lambda: None,
) -> dict[str, str]:
    """`worker_names`, once there is one. `but` picks addresses to leave out; `look` may raise."""
    since = time.monotonic()
    while not (names := {a: name for a, name in worker_names(client).items() if not but(a)}):
        look()
        check_worker_timeout(since)
        time.sleep(0.1)
    return names


def check_worker_timeout(since: float) -> None:
    """Raise if a cluster that has had no worker `since` then has been waited for long enough."""
    if time.monotonic() - since > WORKER_SECONDS:
        raise ClusterError(
            f"The cluster has had no worker for {WORKER_SECONDS:g} s. Start some, as with "
            "cluster.scale(2), and wait for them with client.wait_for_workers(2)."
        )


async def rpc_to(client: Client, address: str) -> Any:
    """Dask's connection to a worker. A direct one costs less, but a firewall may be in the way."""
    from distributed.actor import ProxyRPC

    if client.direct_to_workers is not False:
        with suppress(OSError):
            await asyncio.wait_for((rpc := client.rpc(address)).identity(), _CONNECT_SECONDS)
            return rpc
    return ProxyRPC(client.scheduler, address)


def cannot_start(client: Client, actor: Any, worker: str) -> ClusterError:
    """The error for the future of an actor that could not be made."""
    cause = ask_scheduler(client, actor.exception)
    error = ClusterError(
        f"Worker {worker} cannot start: {cause!r}. Install the same nbtensor on the scheduler and "
        "on every worker."
    )
    error.__cause__ = cause
    return error


def release(client: Client, futures: Iterable[Any]) -> None:
    """Give up these futures, and wait a little for the workers to drop them. It never fails.

    Pass only futures whose keys are your own: not those of a user's persisted collection.
    """
    keys = []
    for future in futures:
        keys.append(future.key)
        with suppress(Exception):
            future.release()

    def holds(dask_worker: Any) -> bool:  # sent by value, so that it needs no nbtensor there
        return any(key in dask_worker.state.tasks for key in keys)

    async def dropped() -> None:
        while any((await client.run(holds, on_error="ignore")).values()):
            await asyncio.sleep(_NAP)

    if keys:
        briefly(client, dropped)


def briefly(client: Client, work: Callable[[], Awaitable[Any]]) -> None:
    """Tidy up as far as a few seconds allow, whatever state the cluster is in."""
    deadline = time.monotonic() + _RELEASE_SECONDS

    def look() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    with suppress(Exception):
        wait_for(client, work, look)


def _no_scheduler(why: str) -> ClusterError:
    return ClusterError(
        f"The cluster's scheduler is lost: {why}. Start it again, and make a new Client."
    )


# Sending code and errors


def new_key(kind: str) -> str:
    """A name for a task that no other has. Dask's dashboard groups tasks by their `kind`."""
    return f"nbtensor-{kind}-{uuid.uuid4().hex}"


def pickled(thing: Any, what: str, reducer: Callable[[Any], Any] | None = None) -> bytes:
    """Classes and functions from a notebook or from `__main__` go along by value.

    `reducer` may say how an object is pickled, as `__reduce__` would, or else return None.
    """
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            return (reducer and reducer(part)) or super().reducer_override(part)

    try:
        Pickler(file := io.BytesIO()).dump(thing)
    except Exception as error:
        raise ClusterError(
            f"{what} cannot be sent to the workers: {error}. Keep open files, locks and the "
            "client out of them, and out of the globals that they use."
        ) from error
    return file.getvalue()


def unpickled(data: bytes, what: str) -> Any:
    """On a worker, what `pickled` made."""
    try:
        return pickle.loads(data)
    except Exception as error:
        raise ClusterError(
            f"A worker cannot load {what}: {type(error).__name__}: {error}. Install what it "
            "imports on every worker, or send a module with client.upload_file(path)."
        ) from None


def portable(error: Exception) -> Exception:
    """A copy that can travel, and that keeps no array alive through a traceback."""
    try:
        copy: Exception = pickle.loads(pickled(error, "An error"))
    except Exception:
        copy = ClusterError(f"{type(error).__name__}: {error}")
    return copy

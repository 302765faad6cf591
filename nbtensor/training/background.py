"""Runs on threads of their own, and keeping two runs from working on the same thing."""

import atexit
import contextvars
import threading
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

from nbtensor.core.tensor import Tensor
from nbtensor.graph.locks import fork_safe, in_forked_child
from nbtensor.training.monitor.controls import Controls
from nbtensor.training.run import Run, log

_claims: dict[Hashable, Run] = {}
_lock = fork_safe(threading.Lock())


def claim(run: Run, params: Iterable[Tensor], checkpoint: Path | None = None) -> None:
    """Reserve these for this run, until `release`."""
    things: dict[Hashable, str] = {id(param._storage): "these parameters" for param in params}
    if checkpoint:
        things[checkpoint.resolve()] = f"the checkpoint {checkpoint}"
    with _lock:
        for thing, words in things.items():
            if (other := _claims.get(thing)) is not None:
                raise RuntimeError(
                    f"Another run is still using {words}: {other!r}. End it first, with "
                    "run.stop(wait=True) or its dashboard's Stop."
                )
        _claims.update(dict.fromkeys(things, run))


def release(run: Run) -> None:
    with _lock:
        for thing in [thing for thing, owner in _claims.items() if owner is run]:
            del _claims[thing]


def is_any_going() -> bool:
    """Whether a run trains in the background, or on any other thread than this one."""
    here = None, threading.current_thread()
    with _lock:
        runs = [run for run in _claims.values() if not run.ended]
    return any(run.background or run._controls.thread not in here for run in runs)


def start(run: Run, work: Callable[[], None]) -> None:
    """Call `work` on a new thread, with this one's context variables as they are now."""

    def reporting() -> None:
        try:
            work()
        except BaseException:  # the run has kept it for `wait`, which nobody may ever call
            log.error("nbtensor: the run in the background failed. %s", run.fault)

    # A daemon, as a paused run would otherwise keep Python from ever exiting.
    thread = threading.Thread(
        target=contextvars.copy_context().run, args=(reporting,), name="nbtensor-fit", daemon=True
    )
    run._controls.thread = thread
    thread.start()


@in_forked_child
def _leave_to_parent() -> None:
    """The runs of other threads go on only there. Their files are still theirs."""
    for thing, run in list(_claims.items()):
        if run._controls.thread is not threading.current_thread():
            run.status, run._controls = "stopped", Controls(ended=True)
            if not isinstance(thing, Path):
                del _claims[thing]


@atexit.register
def _stop_all() -> None:
    """End each run at a whole step, with its checkpoint written, before its thread is cut off."""
    with _lock:
        runs = [run for run in set(_claims.values()) if run.background]
    for run in runs:
        run.stop()
    for run in runs:
        run._controls.wait_for_end(30)

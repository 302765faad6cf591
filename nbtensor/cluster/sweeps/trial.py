"""Running one trial. It is the same code in this process and on a worker."""

import contextvars
import ctypes
import math
import os
import random
import re
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nbtensor import random as own_random
from nbtensor.capture.undo import global_generators, restoring
from nbtensor.cluster.sweeps.grid import Config
from nbtensor.cluster.sweeps.recorder import Cancelled, Curve, TrialRecorder
from nbtensor.cluster.sweeps.weights import Found, weights_in, with_weights_put_back
from nbtensor.core.modes import Switch
from nbtensor.graph.scopes import LIBRARY
from nbtensor.training.monitor.watcher import RECORDER

_CELL_FILE = re.compile(r'File "[^"]*ipykernel_\d+[^"]*"')  # no such file is there to open
_FOLDER = os.path.dirname(__file__)
TrialStatus = Literal["waiting", "running", "finished", "diverged", "failed", "stopped"]

_BEAT_SECONDS = 0.15  # between messages
_GRACE_SECONDS = 1.0  # for a trial to stop by itself, at its next step


class Progress(NamedTuple):
    """A message from a running trial. It holds only what msgpack can write."""

    number: int
    attempt: str  # another one means that the trial has begun again
    worker: str | None
    seconds: float
    total_steps: int | None
    news: dict[str, tuple[list[int], list[float]]]


@dataclass
class Outcome:
    status: TrialStatus
    attempt: str = ""
    worker: str | None = None
    seconds: float = 0.0
    curves: dict[str, Curve] | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    returned: tuple[str, ...] = ()  # the names of the metrics that `train` returned
    checkpoints: tuple[Path, ...] = ()
    result: Any = None
    error: str | None = None
    traceback: str | None = None


class Attempt:
    """`send` and `is_unwanted` are called on a thread of its own, a few times a second."""

    def __init__(
        self,
        number: int,
        send: Callable[[Progress], None],
        is_unwanted: Callable[[], bool],
        worker: str | None = None,
        threads: int | None = None,
        checkpoints: Mapping[Path, int] | None = None,
    ) -> None:
        self._number, self._send, self._is_unwanted = number, send, is_unwanted
        self._recorder = TrialRecorder(threads)
        self._recorder.taken = {p: n for p, n in (checkpoints or {}).items() if n != number}
        self._over = threading.Event()
        self._inside: int | None = None  # the thread, for as long as it may be cut off
        self._cutting = threading.Lock()
        self.outcome = Outcome("stopped", uuid.uuid4().hex, worker)

    def run(
        self, train: Callable[..., Any], config: Config, seed: int, older: Found | None = None
    ) -> Outcome:
        """Only an interrupt is raised. Even then, `outcome` has the curves so far.

        `older` is the weights that there were before the first trial, if this process saw it.
        """
        outcome, self._began = self.outcome, time.perf_counter()
        self._tell()
        beat = threading.Thread(target=self._beat, name="nbtensor-trial", daemon=True)
        beat.start()
        try:
            with _seeded(seed):
                call = partial(contextvars.copy_context().run, self._call, train, config)
                outcome.result = with_weights_put_back(call, weights_in(train, config), older)
            outcome.status = "finished"
        except Cancelled:
            pass
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # even sys.exit() ends only its own trial
            outcome.status = "failed"
            outcome.error, outcome.traceback = describe(error)
        finally:
            self._over.set()
            beat.join()
            self._conclude()
        return outcome

    def _call(self, train: Callable[..., Any], config: Config) -> Any:
        RECORDER.set(self._recorder)
        with Switch(recording=False, training=False, keep=False, frame=None):
            try:
                self._inside = threading.get_ident()
                result = train(**config)
                if self._recorder.cut_short:
                    raise Cancelled
                return result
            finally:
                with self._cutting:
                    self._inside = None
                for run in list(self._recorder.runs):  # it would draw the next trial's numbers
                    run.stop(wait=run.background)

    def _tell(self) -> None:
        outcome, news = self.outcome, self._recorder.news()
        seconds, total = time.perf_counter() - self._began, self._recorder.total_steps
        self._send(Progress(self._number, outcome.attempt, outcome.worker, seconds, total, news))

    def _beat(self) -> None:
        recorder, deadline = self._recorder, math.inf
        while not self._over.wait(_BEAT_SECONDS):
            if not recorder.cancelled:
                self._tell()
                if self._is_unwanted():
                    recorder.cancelled, deadline = True, time.monotonic() + _GRACE_SECONDS
            elif time.monotonic() > deadline and not recorder.runs:  # `fit` stops at a whole step
                deadline = time.monotonic() + _GRACE_SECONDS
                self._cut_off()

    def _cut_off(self) -> None:
        """Raise in code that never looks, as an interrupt would: between two lines of Python."""
        with self._cutting:
            if self._inside is not None:
                thread, kind = ctypes.c_ulong(self._inside), ctypes.py_object(Cancelled)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, kind)

    def _conclude(self) -> None:
        outcome, recorder = self.outcome, self._recorder
        recorder.catch_up()
        outcome.seconds, outcome.curves = time.perf_counter() - self._began, recorder.curves
        returned = _numbers_in(outcome.result)
        last = {name: values[-1] for name, (_, values) in recorder.curves.items()}
        outcome.metrics = last | recorder.settled_loss() | recorder.restored | returned
        outcome.returned, outcome.checkpoints = tuple(returned), tuple(recorder.checkpoints)
        if outcome.status == "finished":
            fault = recorder.fault
            if not fault and not math.isfinite(loss := (last | returned).get("loss", 0)):
                fault = f"The last loss is {'NaN' if math.isnan(loss) else loss}."
            if fault:
                outcome.status, outcome.error = "diverged", fault


def describe(error: BaseException) -> tuple[str, str]:
    """An error in a line, and with its traceback from `train` down. Text can always be sent."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_FOLDER):
        frames = frames.tb_next
    report = traceback.TracebackException(type(error), error, frames)
    text = _CELL_FILE.sub("Cell", "".join(report.format())).replace(LIBRARY, f"nbtensor{os.sep}")
    return f"{type(error).__name__}: {report}".removesuffix(": "), text


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with restoring(global_generators()):
        own_random.seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        yield


def _numbers_in(result: Any) -> dict[str, float]:
    """A lone number is called "result". Those in a dict keep their names."""
    numbers = {}
    for name, value in result.items() if isinstance(result, Mapping) else [("result", result)]:
        if getattr(value, "shape", None) in ((), (1,)) and hasattr(value, "item"):
            value = value.item()
        if isinstance(name, str) and isinstance(value, Real):
            with suppress(OverflowError):
                numbers[name] = float(value)
    return numbers

"""The dashboard's budgets, measured in a real kernel: python -m benchmarks.dashboard

This process stands in for the browser: it says hello on the control channel, reads every message
and presses Stop. The slowing of `fit` is measured in two ways. Runs with and without the dashboard
take turns by the wall clock, which needs a quiet machine. And within each run, the processor time
of the watcher and of all other threads is set against that of the training.
"""

import argparse
import json
import os
import queue
import statistics
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

from jupyter_client.manager import start_new_kernel

Message = dict[str, Any]

SETUP = """
import json, time
import numpy as np
import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.jupyter.dashboard.fit import FitMonitor

rng = np.random.default_rng(0)
line = np.linspace(-3, 3, 1000, dtype="float32")[:, None]
table = rng.normal(size=(20_000, 112)).astype("float32")
labels = (table @ rng.normal(size=112) > 0).astype(int)
PROBLEMS = {
    "curve": ((1, 32, 32, 1), (line, np.sin(3 * line)), nn.mse_loss, True),
    "table": ((112, 30, 20, 15, 10, 5, 3, 2), (table, labels), nn.cross_entropy, True),
    "eager": ((1, 32, 32, 1), (line, np.sin(3 * line)), nn.mse_loss, False),
}

watching = 0.0

def counted(method):
    def call(*arguments):
        global watching
        began = time.thread_time()
        method(*arguments)
        watching += time.thread_time() - began
    return call

for name in ("start", "update", "finish"):
    setattr(FitMonitor, name, counted(getattr(FitMonitor, name)))

def clocks():
    return np.array([time.perf_counter(), time.process_time(), time.thread_time() - watching])

def fit(name, steps, live):
    sizes, data, loss, compile = PROBLEMS[name]
    nbt.random.seed(0)
    layers = [part for n, m in zip(sizes, sizes[1:]) for part in (nn.Linear(n, m), nn.Tanh())]
    model = nn.Sequential(*layers[:-1])
    optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    before = clocks()
    nbt.fit(model, data, loss=loss, optimizer=optimizer, steps=steps, live=live, compile=compile)
    print(json.dumps((clocks() - before).tolist()))

def log(count):
    values = rng.random(count).tolist()
    work = time.process_time()
    with nbt.live() as plot:
        for value in values:
            plot.log(loss=value)
    print(json.dumps([(time.process_time() - work) / count]))
"""
PROBLEMS = {
    "curve": "1-32-32-1, compiled",
    "table": "112-30-20-15-10-5-3-2, compiled",
    "eager": "1-32-32-1, eager",
}
FIT_SECONDS = 5


class FrontEnd:
    """Runs cells, and answers a dashboard as widgets/dashboard/channel.js does."""

    def __init__(self) -> None:
        self._manager, self._client = start_new_kernel()
        session = self._client.session
        self._client.control_channel.send(session.msg("create_subshell_request", {}))
        self._subshell = self._client.get_control_msg(timeout=60)["content"]["subshell_id"]
        self._comm = ""
        self.messages: list[Message] = []

    def close(self) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def run(self, code: str, meanwhile: Callable[[], None] = lambda: None) -> list[float]:
        """The numbers that the cell prints. `messages` has all that it sent."""
        request, printed, self.messages = self._client.execute(code), "", []
        while True:
            meanwhile()
            try:
                message = self._client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                continue
            self.messages.append(message)
            kind, content = message["msg_type"], message["content"]
            if kind == "error":
                raise SystemExit("\n".join(content["traceback"]))
            if kind == "stream" and content["name"] == "stdout":
                printed += content["text"]
            if kind == "comm_open" and (route := content["data"]["state"].get("route")):
                self._comm = uuid.uuid4().hex
                self._post("comm_open", target_name=route["target"], data={"name": route["name"]})
                self.press("hello")
            is_ours = message["parent_header"].get("msg_id") == request
            if is_ours and content.get("execution_state") == "idle":
                return json.loads(printed or "[]")

    def press(self, button: str) -> None:
        self._post("comm_msg", data={"do": button})

    def busiest_second(self) -> int:
        """The most messages that the last cell sent in any second, once it had opened its view."""
        kinds = ("comm_msg", "update_display_data")
        times = [m["header"]["date"].timestamp() for m in self.messages if m["msg_type"] in kinds]
        return max(sum(start <= other < start + 1 for other in times) for start in times)

    def saved_bytes(self) -> int:
        last = [m for m in self.messages if m["msg_type"] == "update_display_data"][-1]
        return len(json.dumps(last["content"]["data"], ensure_ascii=False).encode())

    def _post(self, kind: str, **content: Any) -> None:
        message = self._client.session.msg(kind, {"comm_id": self._comm, **content})
        message["header"]["subshell_id"] = self._subshell
        self._client.shell_channel.send(message)


def slowdown(front: FrontEnd, name: str, rounds: int) -> tuple[list[float], float, int, float]:
    """By the wall clock in each round, in processor time; the most messages a second; frames."""
    steps = 1000
    front.run(f"fit({name!r}, {steps}, True)")  # imports and compiling are paid for once
    while (work := front.run(f"fit({name!r}, {steps}, False)")[1]) < 1:
        steps *= 4
    steps = round(steps * FIT_SECONDS / work)
    walls, shares, frames, busiest = [], [], [], 0
    for number in range(rounds):
        seconds = {}
        for live in (False, True) if number % 2 else (True, False):
            seconds[live], work, training = front.run(f"fit({name!r}, {steps}, {live})")
            if live:
                shares.append(work / training - 1)
                frames.append(sum(m["msg_type"] == "comm_msg" for m in front.messages) / work)
                busiest = max(busiest, front.busiest_second())
        walls.append(seconds[True] / seconds[False] - 1)
    return walls, statistics.median(shares), busiest, statistics.median(frames)


def stop_delay(front: FrontEnd, name: str) -> float:
    """From the press to the end of the cell, its final picture included."""
    pressed: list[float] = []

    def press_once() -> None:
        if not pressed and sum(m["msg_type"] == "comm_msg" for m in front.messages) >= 6:
            pressed.append(time.perf_counter())
            front.press("stop")

    front.run(f"fit({name!r}, 10**9, True)", press_once)
    return time.perf_counter() - pressed[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if hasattr(os, "sched_setaffinity"):  # a browser does not share the kernel's core either
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    missed = []

    def row(what: str, value: float, budget: float, unit: str, note: str = "") -> None:
        print(f"| {what} | {value:.3g}{unit}{note} | {budget:g}{unit} |", flush=True)
        if value > budget:
            missed.append(what)

    front = FrontEnd()
    try:
        front.run(SETUP)
        print("| | Measured | Budget |\n|---|--:|--:|")
        front.run("log(1000)")
        each = min(front.run("log(1_000_000)")[0] for _ in range(3))
        row("`plot.log`, drawing included", each * 1e6, 5, " µs")
        busiest = front.busiest_second()
        for name, title in PROBLEMS.items():
            walls, share, messages, frames = slowdown(front, name, rounds)
            busiest = max(busiest, messages)
            low, middle, high = min(walls), statistics.median(walls), max(walls)
            note = f" (wall clock {middle:+.1%}, from {low:+.1%} to {high:+.1%}"
            note += f"; {frames:.1f} frames a second)"
            row(f"Slowing of a {FIT_SECONDS} s `fit`: {title}", 100 * share, 5, "%", note)
        front.run("with nbt.live(steps=900, pace=3) as p:\n for _ in range(900): p.log(loss=1.0)")
        row("Messages in the busiest second", max(busiest, front.busiest_second()), 20, "")
        front.run("fit('table', 1_000_000, True)")
        row("Saved output of a million steps", front.saved_bytes() / 1000, 150, " kB")
        row("Stop, at its slowest", max(stop_delay(front, name) for name in PROBLEMS), 0.5, " s")
    finally:
        front.close()
    if missed:
        sys.exit(f"Over budget: {'; '.join(missed)}")


if __name__ == "__main__":
    main()

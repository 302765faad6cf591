"""What steering and saving cost: python -m benchmarks.steering [controls saving kills memory]

controls  the longest that a control takes to have its effect
saving    a run with a checkpoint beside one without
kills     processes that are killed at random moments, beside one that is not
memory    shuffled training on a file, in a process that may use a fraction of its size (Linux)
"""

import logging
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor import nn, optim


def train(data: Any = None, **options: Any) -> nbt.Run:
    nbt.random.seed(0)
    X = np.random.default_rng(0).normal(size=(5000, 20)).astype(np.float32)
    data = data or (X, (X[:, 0] * X[:, 1] > 0).astype(np.int64))
    if options.pop("loader", False):
        data = nbt.data.Loader(data, 32)
    width = 20 if isinstance(data, nbt.data.Loader) else data[0].shape[1]
    model = nn.Sequential(nn.Linear(width, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 2))
    optimizer = optim.Adam(model.parameters())
    return nbt.fit(model, data, loss=nn.cross_entropy, optimizer=optimizer, live=False, **options)


def controls(folder: Path) -> None:
    held_out = np.zeros((3_000_000, 20), np.float32), np.zeros(3_000_000, np.int64)
    cases: dict[str, dict[str, Any]] = {
        "compiled": {},
        "eager": {"compile": False},
        "paced": {},
        "evaluating 3 million rows": {"validation": held_out},
    }
    for name, options in cases.items():
        run, longest = train(epochs=10**6, background=True, **options), 0.0
        run.set(pace=1e9 if name == "paced" else 0)
        for control in (*(run.pause, run.resume, run.set) * 5, run.stop):
            time.sleep(0.1)
            start = time.perf_counter()
            control(wait=True, **{"lr": random.random() / 100} if control == run.set else {})
            longest = max(longest, time.perf_counter() - start)
        print(f"Slowest control, {name}: {longest * 1e3:.0f} ms")


def saving(folder: Path) -> None:
    train()
    for path in (None, folder / "saving"):
        start = time.perf_counter()
        train(steps=2_000_000, checkpoint=path)
        print(f"2 million steps, {'with' if path else 'no'} checkpoint: ", end="")
        print(f"{time.perf_counter() - start:.1f} s")


def kills(folder: Path) -> None:
    for number, options in enumerate(
        [
            {"steps": 200_000, "checkpoint_every": 500},
            {"steps": 2000, "checkpoint_every": 7, "compile": False},
            {"steps": 2000, "checkpoint_every": 7, "loader": True},
        ]
    ):
        path, killed = folder / f"kills{number}", 0
        child = _command(f"train(checkpoint={str(path)!r}, **{options})")
        for _ in range(8):
            before = _version(path)
            with subprocess.Popen(child) as process:
                while _version(path) == before and process.poll() is None:
                    time.sleep(0.005)
                time.sleep(random.uniform(0, 0.1))
                process.kill()
            killed += process.returncode != 0
        resumed = train(checkpoint=path, **options)
        whole = train(**options | {"checkpoint_every": None})
        same = "the same" if resumed.history == whole.history else "DIFFERENT"
        print(f"{options}: killed {killed} times, and every loss is {same}")


def _version(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def memory(folder: Path) -> None:
    rows, path, limit = 2_000_000, folder / "X.npy", 600 * 10**6
    X = np.lib.format.open_memmap(path, "w+", np.float64, (rows, 250))
    X[:, 0] = np.arange(rows) / rows - 0.5  # sorted by class, so only shuffled training learns both
    X.flush()
    code = f"""
import resource, tracemalloc
resource.setrlimit(resource.RLIMIT_DATA, ({limit}, {limit}))
X = np.load({str(path)!r}, mmap_mode="r")
y = np.arange(len(X)) >= len(X) // 2
train((X[:512], y[:512].astype(int)), batch_size=256)
tracemalloc.start()
run = train((X, y.astype(int)), batch_size=256, metrics="accuracy")
print(f"An epoch on {{X.nbytes / 1e9:.0f}} GB, held to {limit // 10**6} MB: {{run.seconds:.1f}} s,",
      f"{{tracemalloc.get_traced_memory()[1] / 1e6:.0f}} MB of arrays at most,",
      f"accuracy {{run.history['accuracy'][-1]:.2f}}")
"""
    subprocess.run(_command(code), check=True)


def _command(code: str) -> list[str]:
    return [sys.executable, "-c", f"from benchmarks.steering import np, train\n{code}"]


if __name__ == "__main__":
    logging.getLogger("nbtensor").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (controls, saving, kills, memory)}
    if set(sys.argv[1:]) - set(parts):
        raise SystemExit(__doc__)
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))

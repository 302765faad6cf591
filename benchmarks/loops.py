"""`nbt.scan` against `jax.lax.scan`: python -m benchmarks.loops

Each program is compiled from nothing, tracing included, and then the contenders take turns. Times
are the process's, so they add up all threads, and each is the shortest of the rounds.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import nbtensor as nbt
from benchmarks.timing import best_times

STEPS = 200
ROUND = 2e-3  # seconds, at least: one short call would time the caches that the other has emptied
RNG = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return (RNG.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)


def pendulum(xp: Any, weights: Any, y: Any) -> Any:
    gravity, damping = weights[0]
    return xp.stack([y[..., 1], -gravity * xp.sin(y[..., 0]) - damping * y[..., 1]], axis=-1)


def network(xp: Any, weights: Any, y: Any) -> Any:
    for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        y = xp.tanh(y @ w + b)
    return y @ weights[-2] + weights[-1]


def layers(*sizes: int) -> list[Any]:
    return [x for n, m in pairwise(sizes) for x in (normal(n, m), normal(m))]


def solver_loss(xp: Any, scan: Any, field: Callable[..., Any], weights: Any, start: Any) -> Any:
    f, dt = partial(field, xp, weights), 0.01

    def rk4(y: Any, _: None) -> tuple[Any, Any]:
        k1 = f(y)
        k2 = f(y + dt / 2 * k1)
        k3 = f(y + dt / 2 * k2)
        k4 = f(y + dt * k3)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    return (scan(rk4, start, None, length=STEPS)[1] ** 2).mean()


def lstm_loss(weights: Any, x: Any) -> Any:
    """What `nn.LSTM` computes, with the inputs' product outside the loop as it is there."""
    w_ih, w_hh, b_ih, b_hh = weights

    def step(state: Any, drive: Any) -> tuple[Any, Any]:
        write, keep, candidate, read = jnp.split(drive + state[0] @ w_hh.T, 4, axis=1)
        c = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        h = jax.nn.sigmoid(read) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((x.shape[1], w_hh.shape[1]))
    return (jax.lax.scan(step, (zeros, zeros), x @ w_ih.T + b_ih + b_hh)[1] ** 2).mean()


def compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
    first, results = [], []
    for job in (ours, theirs):
        start = time.process_time()
        results.append(job())
        first.append(time.process_time() - start)
    for a, b in zip(*results, strict=True):
        np.testing.assert_allclose(a.numpy(), b, rtol=0, atol=2e-3 * np.abs(b).max())
    calls = math.ceil(ROUND / max(best_times(ours, theirs, rounds=2)))
    jobs = (lambda job=job: [job() for _ in range(calls)] for job in (ours, theirs))
    a, b = (seconds / calls for seconds in best_times(*jobs, rounds=20))
    times = f"{first[0]:.2f} | {first[1]:.2f} | {a * 1e3:.3f} | {b * 1e3:.3f}"
    print(f"| {name} | {times} | {b / a:.1f} |")


def solver(name: str, field: Callable[..., Any], weights: list[Any], start: Any) -> None:
    ours = nbt.jit(nbt.grad(lambda w, y: solver_loss(nbt, nbt.scan, field, w, y)), strict=True)
    theirs = jax.jit(jax.grad(partial(solver_loss, jnp, jax.lax.scan, field)))
    tensors = [nbt.tensor(w) for w in weights], nbt.tensor(start)
    arrays = [jnp.asarray(w) for w in weights], jnp.asarray(start)
    compare(f"RK4, {name}", lambda: ours(*tensors), lambda: jax.block_until_ready(theirs(*arrays)))


def lstm(steps: int) -> None:
    layer, x = nbt.nn.LSTM(8, 32), RNG.standard_normal((steps, 4, 8), np.float32)
    weights = list(layer.parameters())

    @nbt.jit(strict=True)
    def ours(x: nbt.Tensor) -> list[Any]:
        with nbt.record():
            loss = (layer(x)[0] ** 2).mean()
        loss.backward()
        return [w.grad for w in weights]

    theirs, tensor = jax.jit(jax.grad(lstm_loss)), nbt.tensor(x)
    arrays = [jnp.asarray(w.numpy()) for w in weights], jnp.asarray(x)
    name = f"LSTM of 32 units, {steps:,} steps, 4 rows"
    compare(name, lambda: ours(tensor), lambda: jax.block_until_ready(theirs(*arrays)))


def main() -> None:
    nbt.jit(nbt.tanh)(nbt.ones(1)), jax.jit(jnp.tanh)(jnp.ones(1))  # which loads the compilers
    print("| Gradient of | First call, s | JAX | Later calls, ms | JAX | Times as fast |")
    print("|---|--:|--:|--:|--:|--:|")
    solver("a pendulum", pendulum, [np.float32([9.8, 0.1])], np.float32([1, 0]))
    solver("a 2-32-2 network, 1 row", network, layers(2, 32, 2), normal(1, 2))
    solver("a 2-64-2 network, 32 rows", network, layers(2, 64, 2), normal(32, 2))
    solver("a 2-64-64-2 network, 16 rows", network, layers(2, 64, 64, 2), normal(16, 2))
    lstm(100)
    lstm(10_000)


if __name__ == "__main__":
    main()

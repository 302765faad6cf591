"""Time per-sample gradients, and an ensemble that trains as one vmap, beside PyTorch and JAX.

Usage: python -m benchmarks.transforms [--rounds N]

All start from the same weights, and their results are compared before anything is timed. It fails
if compiled per-sample gradients are slower than torch.func's, or the ensemble slower than JAX's.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import nbtensor as nbt
from benchmarks import THREADS
from benchmarks.timing import best_times
from nbtensor import nn, optim

BATCH, MEMBERS, RATE = 64, 32, 0.1
Jobs = dict[str, Callable[[], Any]]


def mlp(nn: Any) -> Any:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn(nn: Any) -> Any:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(400, 10)),
    )


def member(nn: Any) -> Any:
    return nn.Sequential(
        nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)
    )


def jax_model(p: dict[str, Any], x: Any) -> Any:
    """Any of the three, which the shapes of their weights tell apart."""
    layers = sorted({name.partition(".")[0] for name in p})
    for layer in layers:
        weight, bias = p[f"{layer}.weight"], p[f"{layer}.bias"]
        if weight.ndim == 4:
            x = jax.nn.relu(jax.lax.conv(x, weight, (1, 1), "VALID") + bias[:, None, None])
            x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        else:
            x = x.reshape(len(x), -1) @ weight.T + bias
            x = x if layer == layers[-1] else jax.nn.relu(x)
    return x


def jax_loss(p: dict[str, Any], x: Any, y: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(jax_model(p, x)), y[:, None], 1).mean()


def losses(build: Callable[[Any], Any]) -> tuple[Any, Any]:
    """(weights, x, y) -> the loss, in nbtensor and in PyTorch."""
    ours, theirs = build(nn), build(torch.nn)
    return (
        lambda p, x, y: nn.cross_entropy(nn.functional_call(ours, p, x), y),
        lambda p, x, y: torch.nn.functional.cross_entropy(
            torch.func.functional_call(theirs, p, x), y
        ),
    )


def converted(convert: Callable[[Any], Any], p: dict[str, Any], *data: Any) -> tuple[Any, ...]:
    return {name: convert(value) for name, value in p.items()}, *map(convert, data)


def per_sample(build: Callable[[Any], Any], rng: np.random.Generator) -> Jobs:
    weights = {name: x.numpy() for name, x in build(nn).state_dict().items()}
    data = rng.normal(size=(BATCH, 1, 1, 28, 28)).astype("float32"), rng.integers(0, 10, (BATCH, 1))
    ours, theirs, jaxs = (
        converted(f, weights, *data) for f in (nbt.tensor, torch.tensor, jnp.array)
    )
    our_loss, their_loss = losses(build)
    eager = nbt.vmap(nbt.grad(our_loss), (None, 0, 0))
    compiled = nbt.jit(eager, strict=True, threads=THREADS)
    by_torch = torch.func.vmap(torch.func.grad(their_loss), (None, 0, 0))
    by_jax = jax.jit(jax.vmap(jax.grad(jax_loss), (None, 0, 0)))
    return {
        "compiled": lambda: compiled(*ours),
        "eager": lambda: eager(*ours),
        "torch.func": lambda: by_torch(*theirs),
        "JAX": lambda: jax.block_until_ready(by_jax(*jaxs)),
    }


def ensemble(rng: np.random.Generator) -> Jobs:
    """Each job takes one step of SGD for all the members, and returns their weights."""
    states = [member(nn).state_dict() for _ in range(MEMBERS)]
    weights = {name: np.stack([state[name].numpy() for state in states]) for name in states[0]}
    data = rng.normal(size=(BATCH, 16)).astype("float32"), rng.integers(0, 10, BATCH)
    our_loss, their_loss = losses(member)

    def ours(wrap: Callable[[Any], Any]) -> Callable[[], Any]:
        p, x, y = converted(nn.Parameter, weights)[0], *map(nbt.tensor, data)
        optimizer, each = optim.SGD(p.values(), RATE), nbt.vmap(our_loss, (0, None, None))

        @wrap
        def step(x: nbt.Tensor, y: nbt.Tensor) -> None:
            with nbt.record():
                loss = each(p, x, y).sum()
            loss.backward()
            optimizer.step()

        return lambda: step(x, y) or p

    theirs, their_x, their_y = converted(torch.tensor, weights, *data)
    slopes = torch.func.vmap(torch.func.grad(their_loss), (0, None, None))

    def by_torch() -> Any:
        for name, slope in slopes(theirs, their_x, their_y).items():
            theirs[name].sub_(slope, alpha=RATE)
        return theirs

    def jax_step(p: Any, x: Any, y: Any) -> Any:
        return jax.tree.map(lambda w, g: w - RATE * g, p, jax.grad(jax_loss)(p, x, y))

    jaxs, jax_x, jax_y = converted(jnp.array, weights, *data)
    stepped = jax.jit(jax.vmap(jax_step, (0, None, None)), donate_argnums=0)

    def by_jax() -> Any:
        nonlocal jaxs
        return (jaxs := jax.block_until_ready(stepped(jaxs, jax_x, jax_y)))

    return {
        "compiled": ours(nbt.jit(strict=True, threads=THREADS)),
        "eager": ours(lambda step: step),
        "torch.func": by_torch,
        "JAX": by_jax,
    }


def milliseconds(jobs: Jobs, calls: int, rounds: int) -> dict[str, float]:
    results = [{name: np.asarray(x) for name, x in job().items()} for job in jobs.values()]
    for result in results[1:]:
        for name, value in result.items():
            np.testing.assert_allclose(value, results[0][name], 1e-3, 1e-4, err_msg=name)

    def repeated(job: Callable[[], Any]) -> Callable[[], None]:
        def run() -> None:
            for _ in range(calls):
                job()

        return run

    times = best_times(*map(repeated, jobs.values()), rounds=rounds)
    return {name: 1000 * seconds / calls for name, seconds in zip(jobs, times, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    rounds, rng, missed = parser.parse_args().rounds, np.random.default_rng(0), []
    nbt.random.seed(0)
    print("| Milliseconds | Compiled | Eager | `torch.func` | JAX |\n|---|--:|--:|--:|--:|")
    for title, jobs, calls, rival in [
        (f"{BATCH} per-sample gradients of an MLP", per_sample(mlp, rng), 4, "torch.func"),
        (f"{BATCH} per-sample gradients of a CNN", per_sample(cnn, rng), 4, "torch.func"),
        (f"One step of {MEMBERS} networks", ensemble(rng), 20, "JAX"),
    ]:
        times = milliseconds(jobs, calls, rounds)
        print(f"| {title} | {' | '.join(f'{time:.2f}' for time in times.values())} |")
        if times["compiled"] > times[rival]:
            missed.append(f"{title}: slower than {rival}.")
    if missed:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()

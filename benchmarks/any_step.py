"""Time steps that are not loss(model(x), y) beside PyTorch and JAX, and `jit` on changing shapes.

Usage: python -m benchmarks.any_step

The steps are those of notebooks 43 to 46, in plain form. Each loss is written once, as a function
of `lib`, which holds the few things that the three libraries spell differently.
"""

import logging
import math
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import nbtensor as nbt
from benchmarks import THREADS
from benchmarks.timing import best_times
from nbtensor import nn, optim

torch.set_num_threads(THREADS)
jax.config.update("jax_cpu_enable_async_dispatch", False)

STEPS, ROWS, RATE = 400, 2048, 1e-3
MOST_SLOWDOWN = 2.0  # of jit beside eager code, when the shapes keep changing

Loss = Callable[[Any, list[Any], Any], Any]  # of lib, the networks and a batch
Train = Callable[[], float]  # takes STEPS steps, and returns the last loss


class Problem(NamedTuple):
    name: str
    batch: int
    features: int
    activation: str
    networks: list[list[int]]  # the sizes of each one's layers
    updates: list[tuple[Loss, list[int]]]  # each loss, with the networks that it trains


def physics(lib: Any, nets: list[Any], t: Any) -> Any:
    u, velocity, acceleration = lib.derivatives(nets[0], t)
    return (((acceleration + 1.2 * velocity) / 40 + u) ** 2).mean() + (
        nets[0](t[:1] * 0) - 1
    ).sum() ** 2


def evidence(lib: Any, nets: list[Any], x: Any) -> Any:
    both = nets[0](x)
    mean, log_variance = both[:, :6], both[:, 6:]
    logits = nets[1](mean + lib.exp(log_variance / 2) * lib.normal(mean.shape))
    kl = (mean**2 + lib.exp(log_variance) - log_variance - 1).mean() * 3
    return 64 * (lib.softplus(logits) - logits * x).mean() + 0.3 * kl


def critic(lib: Any, nets: list[Any], x: Any) -> Any:
    fake = lib.detach(nets[0](lib.normal((x.shape[0], 4))))
    return lib.softplus(-nets[1](x)).mean() + lib.softplus(nets[1](fake)).mean()


def generator(lib: Any, nets: list[Any], x: Any) -> Any:
    return lib.softplus(-nets[1](nets[0](lib.normal((x.shape[0], 4))))).mean()


def denoising(lib: Any, nets: list[Any], x: Any) -> Any:
    a, noise = lib.uniform((x.shape[0], 1)) * (math.pi / 2), lib.normal(x.shape)
    cos, sin = lib.cos(a), lib.sin(a)
    direction = nets[0](lib.concat([cos * x + sin * noise, a], axis=1))
    return ((direction - (cos * noise - sin * x)) ** 2).mean()


PROBLEMS = [
    Problem("Physics-informed", 50, 1, "tanh", [[1, 32, 32, 1]], [(physics, [0])]),
    Problem("VAE", 64, 64, "relu", [[64, 96, 12], [6, 96, 64]], [(evidence, [0, 1])]),
    Problem(
        "GAN", 128, 2, "relu", [[4, 64, 64, 2], [2, 64, 64, 1]], [(critic, [1]), (generator, [0])]
    ),
    Problem("Diffusion", 256, 2, "relu", [[3, 64, 64, 64, 2]], [(denoising, [0])]),
]


def data_of(problem: Problem) -> np.ndarray:
    return np.random.default_rng(0).random((ROWS, problem.features), np.float32)


def batches_of(problem: Problem) -> np.ndarray:
    """The peers get theirs ready made. `fit` shuffles and gathers its own."""
    return data_of(problem)[np.random.default_rng(0).integers(ROWS, size=(STEPS, problem.batch))]


def library(module: Any, **own: Any) -> SimpleNamespace:
    shared = {name: getattr(module, name) for name in ("exp", "sin", "cos", "concat")}
    return SimpleNamespace(**shared, **own)


def network(layers: Any, sizes: list[int], activation: str) -> Any:
    """Of `nbtensor.nn` or `torch.nn`."""
    bend = {"tanh": layers.Tanh, "relu": layers.ReLU}[activation]
    parts = [part for n, m in pairwise(sizes) for part in (layers.Linear(n, m), bend())]
    return layers.Sequential(*parts[:-1])


def ours(problem: Problem) -> Train:
    lib = library(
        nbt,
        softplus=nn.softplus,
        detach=nbt.Tensor.detach,
        normal=lambda shape: nbt.random.normal(shape=shape),
        uniform=lambda shape: nbt.random.uniform(shape=shape),
        derivatives=lambda f, t: (f(t), nbt.grad(f)(t), nbt.grad(nbt.grad(f))(t)),
    )
    nbt.random.seed(0)
    nets = [network(nn, sizes, problem.activation) for sizes in problem.networks]
    losses = [loss for loss, _ in problem.updates]
    optimizers = [
        optim.Adam([p for n in trained for p in nets[n].parameters()], RATE)
        for _, trained in problem.updates
    ]

    def step(x: nbt.Tensor) -> nbt.Tensor:
        for function, optimizer in zip(losses, optimizers, strict=True):
            with nbt.record():
                loss = function(lib, nets, x)
            loss.backward()
            optimizer.step()
        return loss

    data, options = data_of(problem), {"batch_size": problem.batch, "replacement": True}

    def train() -> float:
        # Each call of fit traces the step again, so it takes more steps, and is scaled back.
        run = nbt.fit(
            nets, data, step=step, optimizer=optimizers, steps=10 * STEPS, compile=True,
            live=False, **options,
        )  # fmt: skip
        return run.history["loss"][-1]

    return train


def in_torch(problem: Problem) -> Train:
    def derivatives(f: Any, t: Any) -> tuple[Any, ...]:
        u = f(t := t.detach().requires_grad_())
        (velocity,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return u, velocity, *torch.autograd.grad(velocity.sum(), t, create_graph=True)

    lib = library(
        torch,
        softplus=torch.nn.functional.softplus,
        detach=torch.Tensor.detach,
        normal=torch.randn,
        uniform=torch.rand,
        derivatives=derivatives,
    )
    torch.manual_seed(0)
    nets = [network(torch.nn, sizes, problem.activation) for sizes in problem.networks]
    updates = []
    for function, trained in problem.updates:
        params = [p for n in trained for p in nets[n].parameters()]
        updates.append((function, params, torch.optim.Adam(params, RATE, fused=True)))
    batches = torch.from_numpy(batches_of(problem))

    def train() -> float:
        for x in batches:
            for function, params, optimizer in updates:
                optimizer.zero_grad()
                (loss := function(lib, nets, x)).backward(inputs=params)
                optimizer.step()
        return loss.item()

    return train


def in_jax(problem: Problem) -> Train:
    """All the steps are one compiled `lax.scan`."""
    bend, rng = getattr(jax.nn, problem.activation), np.random.default_rng(0)

    def apply(layers: Any, x: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = bend(x @ weight + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def derivatives(f: Any, t: Any) -> tuple[Any, ...]:
        def slope(t: Any) -> Any:
            return jax.jvp(f, (t,), (jnp.ones_like(t),))

        (u, velocity), (_, acceleration) = jax.jvp(slope, (t,), (jnp.ones_like(t),))
        return u, velocity, acceleration

    def loss_of(own: Any, weights: Any, function: Loss, x: Any, key: Any) -> Any:
        keys = iter(jax.random.split(key))
        lib = library(
            jnp,
            softplus=jax.nn.softplus,
            detach=jax.lax.stop_gradient,
            normal=lambda shape: jax.random.normal(next(keys), shape),
            uniform=lambda shape: jax.random.uniform(next(keys), shape),
            derivatives=derivatives,
        )
        nets = [jax.tree_util.Partial(apply, layers) for layers in (weights | own).values()]
        return function(lib, nets, x)

    def step(state: Any, x: Any) -> tuple[Any, Any]:
        weights, means, squares, count, key = state
        count += 1
        for function, trained in problem.updates:
            key, own_key = jax.random.split(key)
            own, mean, square = (
                {n: tree[n] for n in trained} for tree in (weights, means, squares)
            )
            loss, grads = jax.value_and_grad(loss_of)(own, weights, function, x, own_key)
            mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
            square = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, square, grads)
            rate = RATE * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
            own = jax.tree.map(
                lambda w, m, s, rate=rate: w - rate * m / (jnp.sqrt(s) + 1e-8), own, mean, square
            )
            weights, means, squares = weights | own, means | mean, squares | square
        return (weights, means, squares, count, key), loss

    def layer(n: int, m: int) -> list[Any]:
        return [jnp.asarray(rng.uniform(-1, 1, s) / n**0.5, jnp.float32) for s in ((n, m), m)]

    weights = {n: [layer(*p) for p in pairwise(sizes)] for n, sizes in enumerate(problem.networks)}
    zeros = jax.tree.map(jnp.zeros_like, weights)
    state = weights, zeros, zeros, jnp.float32(0), jax.random.key(0, impl="rbg")
    batches, run = jnp.asarray(batches_of(problem)), jax.jit(lambda s, x: jax.lax.scan(step, s, x))

    def train() -> float:
        nonlocal state
        state, losses = run(state, batches)
        return float(losses[-1])

    return train


def time_steps() -> None:
    print("| Step | nbtensor, µs | PyTorch, µs | JAX, µs | Compiling, s: nbtensor, JAX |")
    print("|---|--:|--:|--:|--:|")
    for problem in PROBLEMS:
        jobs = [make(problem) for make in (ours, in_torch, in_jax)]
        first = best_times(*jobs, rounds=1)
        times = best_times(*jobs, rounds=2)
        if not all(math.isfinite(job()) for job in jobs):
            sys.exit(f"{problem.name}: a loss is not finite.")
        each = (1e6 * time / STEPS / share for time, share in zip(times, (10, 1, 1), strict=True))
        compiling = ", ".join(f"{first[n] - times[n]:.2f}" for n in (0, 2))
        print(f"| {problem.name} | {' | '.join(f'{x:,.0f}' for x in each)} | {compiling} |")


def episodes(count: int, lengths: int, width: int, wrap: Callable[..., Any]) -> float:
    """The CPU time of a policy gradient on so many episodes, of so many different lengths."""
    policy = network(nn, [4, width, 2], "tanh")
    optimizer, rng = optim.Adam(policy.parameters(), RATE), np.random.default_rng(0)

    @wrap
    def step(states: nbt.Tensor, actions: nbt.Tensor, returns: nbt.Tensor) -> nbt.Tensor:
        with nbt.record():
            loss = (nn.cross_entropy(policy(states), actions, reduction="none") * returns).mean()
        loss.backward()
        optimizer.step()
        return loss

    data = [
        (nbt.random.normal(shape=(n, 4)), nbt.tensor(rng.integers(2, size=n)), nbt.ones(n))
        for n in rng.integers(10, 10 + lengths, count).tolist()
    ]
    start = time.process_time()
    for episode in data:
        step(*episode)
    seconds = time.process_time() - start
    step(*data[0])
    if wrap is nbt.jit and step.backend == "eager":
        sys.exit(f"jit has compiled nothing: {nbt.explain(step).reason}.")
    return seconds


def time_changing_shapes() -> None:
    logging.disable()  # jit says that the shapes keep changing
    print("\n| Episodes | Lengths | Eager, s | `jit`, s |")
    print("|--:|--:|--:|--:|")
    cases = [(200, 100), (5_000, 200), (5_000, 30), (5_000, 4)]
    for width, (count, lengths) in enumerate(cases, 32):  # a new width shares no compiled code
        eager, jitted = (episodes(count, lengths, width, wrap) for wrap in (lambda f: f, nbt.jit))
        print(f"| {count:,} | {lengths} | {eager:.2f} | {jitted:.2f} |")
        if count > 200 and jitted > MOST_SLOWDOWN * eager:
            sys.exit(f"jit takes over {MOST_SLOWDOWN:g} times as long as eager code.")


if __name__ == "__main__":
    time_steps()
    time_changing_shapes()

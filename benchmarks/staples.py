"""A Fourier neural operator, a VAE and L-BFGS, beside PyTorch in the same run.

Usage: python -m benchmarks.staples

Both libraries run the same code from the same weights. Times are process time on one core: the best
of several rounds, in which the contenders take turns.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import nbtensor as nbt
from benchmarks.timing import Job, best_times

WIDTH, MODES, POINTS = 32, 16, 256
ROUNDS = 7
Loss = Callable[..., Any]  # (library, weights, *data) -> the loss


def functional(lib: Any) -> Any:
    return getattr(lib.nn, "functional", lib.nn)


def neural_operator(lib: Any, weights: list[Any], x: Any, y: Any) -> Any:
    """Four Fourier layers, each beside a pointwise one."""
    for real, imag, pointwise in zip(*[iter(weights)] * 3, strict=True):
        low = lib.einsum("bim,iom->bom", lib.fft.rfft(x)[..., :MODES], real + 1j * imag)
        x = functional(lib).gelu(lib.fft.irfft(low, POINTS) + pointwise @ x)
    return ((x - y) ** 2).mean()


def autoencoder(lib: Any, weights: list[Any], x: Any) -> Any:
    first, mean, scale, back, last = weights
    d, hidden = lib.distributions, lib.tanh(x @ first)
    code = d.Normal(hidden @ mean, lib.exp(hidden @ scale))
    likelihood = d.Bernoulli(logits=lib.tanh(code.rsample() @ back) @ last).log_prob(x)
    return (d.kl_divergence(code, d.Normal(0.0, 1.0)).sum(-1) - likelihood.sum(-1)).mean()


def curve(lib: Any, weights: list[Any], x: Any) -> Any:
    first, bias, second, last = weights
    return ((lib.tanh(lib.tanh(x @ first + bias) @ second) @ last - lib.sin(4 * x)) ** 2).mean()


def torch_steps(kind: str, loss: Loss, start: list[Any], data: list[Any], **settings: Any) -> Job:
    weights, batch = [torch.tensor(w, requires_grad=True) for w in start], map(torch.tensor, data)
    optimizer, tensors = getattr(torch.optim, kind)(weights, **settings), list(batch)

    def closure() -> Any:
        optimizer.zero_grad()
        value = loss(torch, weights, *tensors)
        value.backward()
        return value

    return lambda: optimizer.step(closure)


def our_steps(
    kind: str, loss: Loss, start: list[Any], data: list[Any], compiled: bool, **settings: Any
) -> Job:
    weights, tensors = list(map(nbt.nn.Parameter, start)), list(map(nbt.tensor, data))
    optimizer = getattr(nbt.optim, kind)(weights, **settings)

    def gradient() -> Any:
        with nbt.record():
            value = loss(nbt, weights, *tensors)
        value.backward()
        return value

    def step() -> Any:
        value = gradient()
        optimizer.step()
        return value

    job = gradient if kind == "LBFGS" else step
    job = nbt.jit(job, threads=1, strict=True) if compiled else job
    return (lambda: optimizer.step(job)) if kind == "LBFGS" else job


def main() -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)

    def drawn(scale: float, *shapes: tuple[int, ...]) -> list[Any]:
        return [rng.normal(0, scale, shape).astype("float32") for shape in shapes]

    layer = [(WIDTH, WIDTH, MODES)] * 2 + [(WIDTH, WIDTH)]
    vae = drawn(0.05, (64, 128), (128, 8), (128, 8), (8, 128), (128, 64))
    mlp = [w.astype("float64") for w in drawn(0.5, (1, 32), (32,), (32, 32), (32, 1))]
    search = {"line_search_fn": "strong_wolfe", "max_eval": 100, "tolerance_change": 0.0}
    cases = {
        "Fourier neural operator": (
            ("Adam", neural_operator, drawn(0.1, *layer * 4), drawn(1, *[(16, WIDTH, POINTS)] * 2)),
            {},
        ),
        "VAE": (("Adam", autoencoder, vae, [(rng.random((64, 64)) < 0.3).astype("float32")]), {}),
        "L-BFGS, 20 iterations": (
            ("LBFGS", curve, mlp, [np.linspace(-1, 1, 256)[:, None]]),
            search,
        ),
    }
    print(f"{'ms a step':<26}{'compiled':>10}{'eager':>10}{'PyTorch':>10}   first losses")
    for name, (case, settings) in cases.items():
        jobs = [our_steps(*case, compiled, **settings) for compiled in (True, False)]
        jobs.append(torch_steps(*case, **settings))
        losses = " ".join(f"{job().item():.4g}" for job in jobs)  # type: ignore[attr-defined]
        for job in jobs * 5:  # L-BFGS fills its history
            job()
        times = "".join(f"{1000 * each:>10.2f}" for each in best_times(*jobs, rounds=ROUNDS))
        print(f"{name:<26}{times}   {losses}")


if __name__ == "__main__":
    main()

"""The workloads in PyTorch and JAX, each at the fastest settings that we know."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import THREADS
from benchmarks.torch_models import batches_for_peers, build
from benchmarks.workloads import LSTM, SGD, Adam, Convolutions, Transformer, Workload

torch.set_num_threads(THREADS)
jax.config.update("jax_cpu_enable_async_dispatch", False)


@dataclass(frozen=True)
class Contender:
    """A model that is ready to train."""

    run: Callable[[], float]  # trains on for one pass over the batches; returns the last loss
    compile_seconds: float = 0.0  # CPU time


def torch_eager(workload: Workload) -> Contender:
    model, loss_of, optimizer = build(workload)
    batches = list(zip(*map(torch.from_numpy, batches_for_peers(workload)), strict=True))

    def run() -> float:
        torch.set_flush_denormal(True)  # as XLA does
        for x, y in batches:
            optimizer.zero_grad()
            loss = loss_of(model(x), y)
            loss.backward()
            optimizer.step()
        torch.set_flush_denormal(False)  # it would hold for the next contender too
        return float(loss.item())

    return Contender(run)


Layers = list[tuple[jax.Array, ...]]  # the weights and the bias of each; the dense ones come last


class State(NamedTuple):
    """All that a JAX step changes."""

    layers: Layers
    mean: Layers | None  # momentum, or Adam's first moment
    mean_square: Layers | None  # Adam's second moment
    steps: jax.Array


def jax_jit(workload: Workload) -> Contender:
    """One compiled call for each step."""

    def advance(state: State, x: jax.Array, y: jax.Array) -> tuple[State, jax.Array]:
        return _step(workload, state, x, y, _dropout_mask(workload, state))

    return _compile(workload, advance, list(zip(*batches_for_peers(workload), strict=True)))


def jax_scan(workload: Workload) -> Contender:
    """One compiled call for the whole pass."""

    def advance(state: State, xs: jax.Array, ys: jax.Array) -> tuple[State, jax.Array]:
        masks = _dropout_mask(workload, state, len(xs))  # one big draw beats a draw at each step
        state, losses = jax.lax.scan(
            lambda state, batch: _step(workload, state, *batch), state, (xs, ys, masks)
        )
        return state, losses[-1]

    return _compile(workload, advance, [batches_for_peers(workload)])


# XLA's options, for the workloads on which they beat its defaults.
_XLA_OPTIONS: dict[str, Any] = {"W2": {"xla_cpu_experimental_ynn_fusion_type": ""}}


def _compile(
    workload: Workload, advance: Callable[..., tuple[State, jax.Array]], calls: list[Any]
) -> Contender:
    """A pass is `advance(state, x, y)` for each `(x, y)` in `calls`."""
    state, calls = _initial_state(workload), jax.device_put(calls)
    start = time.process_time()
    lowered = jax.jit(advance, donate_argnums=0).lower(state, *calls[0])
    compiled = lowered.compile(_XLA_OPTIONS.get(workload.name))
    compile_seconds = time.process_time() - start

    def run() -> float:
        nonlocal state
        for x, y in calls:
            state, loss = compiled(state, x, y)
        return float(loss)  # dispatch is synchronous, so the work is done by now

    return Contender(run, compile_seconds)


def _initial_state(workload: Workload) -> State:
    rng = np.random.default_rng(1)

    def uniform(fan_in: int, *shape: int) -> jax.Array:
        return jnp.asarray(rng.uniform(-1, 1, shape) / np.sqrt(fan_in), jnp.float32)

    layers: Layers = []
    match workload.front:
        case Convolutions(_, channels, k):
            for m, n in pairwise(channels):
                layers.append((uniform(k * k * m, k, k, m, n), uniform(k * k * m, n)))
        case LSTM(m, n):
            layers.append((uniform(n, m, 4 * n), uniform(n, n, 4 * n), uniform(n, 4 * n)))
        case Transformer(tokens, n, _, hidden, blocks, length):
            layers.append((uniform(1, tokens, n), uniform(1, length, n), jnp.ones(n), jnp.zeros(n)))
            for _ in range(blocks):
                for m, k in ((n, 3 * n), (n, n), (n, hidden), (hidden, n)):
                    layers.append((uniform(m, m, k), uniform(m, k)))
                layers += [(jnp.ones(n), jnp.zeros(n)) for _ in range(2)]
    layers += [(uniform(m, m, n), uniform(m, n)) for m, n in pairwise(workload.sizes)]
    mean, mean_square = (jax.tree.map(jnp.zeros_like, layers) for _ in range(2))
    if isinstance(workload.optimizer, SGD):  # carry nothing that the step does not use
        return State(layers, mean if workload.optimizer.momentum else None, None, jnp.int32(0))
    return State(layers, mean, mean_square, jnp.int32(0))


def _dropout_mask(workload: Workload, state: State, *leading: int) -> jax.Array | None:
    if not workload.dropout:
        return None
    key = jax.random.fold_in(jax.random.key(0), state.steps)
    shape = (*leading, workload.batch, workload.sizes[1])
    return jax.random.bernoulli(key, 1 - workload.dropout, shape)


def _convolve(layers: Layers, paddings: tuple[int, ...], x: jax.Array) -> jax.Array:
    x = x.transpose(0, 2, 3, 1)
    for (weight, bias), padding in zip(layers, paddings, strict=True):
        x = jax.lax.conv_general_dilated(
            x, weight, (1, 1), [(padding, padding)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        batch, side, _, channels = x.shape
        x = jax.nn.relu(x + bias).reshape(batch, side // 2, 2, side // 2, 2, channels).max((2, 4))
    return x.reshape(len(x), -1)


def _read(layer: tuple[jax.Array, ...], x: jax.Array) -> jax.Array:
    from_input, from_state, bias = layer

    def step(state: Any, drive: jax.Array) -> tuple[Any, jax.Array]:
        h, c = state
        write, keep, candidate, read = jnp.split(drive + h @ from_state, 4, axis=1)
        c = jax.nn.sigmoid(keep) * c + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        h = jax.nn.sigmoid(read) * jnp.tanh(c)
        return (h, c), h

    zero = jnp.zeros((x.shape[1], len(from_state)))
    return jax.lax.scan(step, (zero, zero), x @ from_input + bias)[1].reshape(-1, len(from_state))


def _normalised(x: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * gain + bias


def _transform(layers: Layers, front: Transformer, ids: jax.Array) -> jax.Array:
    (tokens, places, *last_norm), *rest = layers
    x = (tokens[ids] + places).reshape(-1, front.width)
    allowed = jnp.tri(front.length, dtype=bool)
    for start in range(0, len(rest), 6):
        joint, out, up, down, norm1, norm2 = rest[start : start + 6]
        projected = _normalised(x, *norm1) @ joint[0] + joint[1]
        q, k, v = projected.reshape(*ids.shape, 3, front.heads, -1).transpose(2, 0, 3, 1, 4)
        scores = jnp.where(allowed, (q / q.shape[-1] ** 0.5) @ k.swapaxes(2, 3), -jnp.inf)
        x += (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape) @ out[0] + out[1]
        hidden = jax.nn.gelu(_normalised(x, *norm2) @ up[0] + up[1], approximate=False)
        x += hidden @ down[0] + down[1]
    return _normalised(x, *last_norm)


def _loss(
    layers: Layers, workload: Workload, x: jax.Array, y: jax.Array, mask: jax.Array | None
) -> jax.Array:
    dense = len(workload.sizes) - 1
    match workload.front:
        case Convolutions(paddings=paddings):
            x = _convolve(layers[:-dense], paddings, x)
        case LSTM():
            x = _read(layers[0], x)
        case Transformer():
            x = _transform(layers[:-dense], workload.front, x)
    for i, (weight, bias) in enumerate(layers[-dense:]):
        x = x @ weight + bias
        if i < len(workload.activations):
            x = getattr(jax.nn, workload.activations[i])(x)
        if i == 0 and mask is not None:
            x = x * mask / (1 - workload.dropout)
    if workload.loss == "mse_loss":
        return jnp.mean((x - y) ** 2)
    return -jnp.sum(jax.nn.log_softmax(x) * jax.nn.one_hot(y, x.shape[1])) / len(x)


def _step(
    workload: Workload, state: State, x: jax.Array, y: jax.Array, mask: jax.Array | None
) -> tuple[State, jax.Array]:
    each = jax.tree.map
    layers, mean, mean_square, steps = state
    loss, grads = jax.value_and_grad(_loss)(layers, workload, x, y, mask)
    steps += 1
    match workload.optimizer:
        case SGD(lr, momentum):
            if momentum:
                grads = mean = each(lambda m, g: momentum * m + g, mean, grads)
            layers = each(lambda p, g: p - lr * g, layers, grads)
        case Adam(lr, (beta1, beta2), eps, decay):
            mean = each(lambda m, g: beta1 * m + (1 - beta1) * g, mean, grads)
            mean_square = each(lambda v, g: beta2 * v + (1 - beta2) * g * g, mean_square, grads)
            rate, scale = lr / (1 - beta1**steps), 1 / (1 - beta2**steps)
            moves = each(lambda m, v: rate * m / (jnp.sqrt(v * scale) + eps), mean, mean_square)
            layers = each(lambda p, move: p * (1 - lr * decay) - move, layers, moves)
    return State(layers, mean, mean_square, steps), loss

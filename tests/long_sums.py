"""Functions that add up many terms, for every back end to get right. float64 gives the answers.

Terms that are all alike are the hardest case, as every addition rounds the same way.
"""

import numpy as np
from op_cases import as_tuple

import nbtensor as nbt
from nbtensor import nn

RNG = np.random.default_rng(0)


def tenths(*shape):
    return np.full(shape, 0.1, np.float32)


def years(*shape):
    return RNG.integers(2000, 2025, shape).astype(np.float32)


def with_gradients(function):
    """The result, and the gradients of a tenth of its total."""

    def both(*tensors):
        count = sum(x.dtype.kind == "f" for x in tensors)
        slopes = nbt.grad(lambda *xs: 0.1 * function(*xs).sum(), tuple(range(count)))(*tensors)
        return function(*tensors), *slopes

    return both


def statistics(axis):
    return lambda x: (x.sum(axis), x.mean(axis), x.var(axis), x.std(axis), x.cumsum(0))


def batch_statistics(x):
    mean, variance = nbt.zeros_like(x[0]), nbt.zeros_like(x[0])
    nn.batch_norm(x, mean, variance, training=True, momentum=1.0)
    return mean, variance


def few_ids(count, rows):
    return np.where(np.arange(count) % 10, rows - 1, np.arange(count) % 7)


CASES = {
    "everything": (lambda x: (x.sum(), x.mean()), [tenths(400_003)]),
    "columns": (statistics(0), [years(50_001, 3)]),
    "wide columns": (lambda x: x.sum(0), [tenths(2_003, 130)]),
    "just too long": (lambda x: x.sum(0), [np.tile(RNG.random(200, np.float32), (700, 1))]),
    "rows": (lambda x: x.mean(1), [tenths(5, 70_001)]),
    "channels": (lambda x: x.mean((0, 2, 3)), [tenths(900, 3, 7, 7)]),
    "channels last": (lambda x: x.sum((0, 1, 2)), [tenths(30, 29, 28, 3)]),
    "strided": (lambda x: (x[::-1, :2].sum(), x.T[1:, ::2].sum(1)), [tenths(40_000, 3)]),
    "stretched": (lambda x: nbt.broadcast_to(x, (30_000, 3)).sum(0), [tenths(3)]),
    "running": (lambda x: (x.cumsum(0), x.cumsum()), [tenths(20_000, 2)]),
    "far from zero": (statistics(0), [years(9, 3) / 8 + 1e6]),
    "long and far from zero": (statistics(0), [years(3_000, 3) / 8 + 1e6]),
    "norms": (lambda x: [nbt.linalg.norm(x, p, 0) for p in (1, 2, 3)], [tenths(30_000, 2)]),
    "softmax": (
        lambda x: (nn.softmax(x, 0), nn.log_softmax(x, 0), nbt.logsumexp(x, 0)),
        [np.concatenate([2 + tenths(1, 2), tenths(30_000, 2)])],
    ),
    "cross-entropy": (
        lambda x, y: nn.cross_entropy(x.T, y),
        [np.concatenate([9 + tenths(1, 2), tenths(30_000, 2)]), np.zeros(2, int)],
    ),
    "loss": (nn.mse_loss, [tenths(100_000, 2), 3 * tenths(100_000, 2)]),
    "batch norm": (batch_statistics, [years(50_000, 2)]),
    "broadcasting": (with_gradients(nbt.multiply), [tenths(30_000, 2), tenths(2)]),
    "linear": (with_gradients(nn.linear), [tenths(70_001, 3), tenths(2, 3), tenths(2)]),
    "convolution": (
        with_gradients(nn.conv2d),
        [tenths(40, 1, 30, 30), tenths(2, 1, 2, 2), tenths(2)],
    ),
    "pooling": (lambda x: nn.avg_pool2d(x, 150), [tenths(1, 2, 150, 150)]),
    "products": (
        lambda a, b: (a @ a, a @ b, b.T @ b, nbt.einsum("ij,ij->j", b, b), nbt.einsum("ij->j", b)),
        [tenths(100_001), 3 * tenths(100_001, 4)],
    ),
    "segments": (
        lambda x, ids: (nbt.segment_sum(x, ids, 9), nbt.segment_mean(x, ids, 9)),
        [tenths(20_000, 2), few_ids(20_000, 9)],
    ),
    "large table": (
        with_gradients(lambda table, ids: table[ids]),
        [tenths(30_000, 3), few_ids(6_000, 30_000).reshape(3, -1)],
    ),
    "two indices": (
        with_gradients(lambda table, i, j: table[i, j]),
        [tenths(200, 200), few_ids(3_000, 200), np.array([[3], [-1]])],
    ),
}


def assert_accurate(results, function, arrays):
    wide = [nbt.tensor(a, nbt.float64 if a.dtype.kind == "f" else None) for a in arrays]
    for result, expected in zip(results, as_tuple(function(*wide)), strict=False):
        assert (result.shape, result.dtype) == (expected.shape, np.float32)
        np.testing.assert_allclose(result, expected.numpy(), rtol=1e-5)

"""Sums keep five digits however long they are, eager and compiled."""

import numpy as np
import pytest
from compiled import MACHINES, on_each_machine, run_compiled, run_eagerly
from long_sums import CASES, assert_accurate, tenths, years

import nbtensor as nbt
from nbtensor import nn


@pytest.mark.parametrize("target", ["eager", *MACHINES, "threads"])
@pytest.mark.parametrize("name", CASES)
def test_long_sums_are_accurate(name, target):
    case = CASES[name]
    assert_accurate(run_eagerly(*case) if target == "eager" else run_compiled(*case, target), *case)


def test_a_session_is_as_accurate():
    with nbt.Graph() as graph:
        x = graph.placeholder("x", (None, 3))
        fetches = [x.mean(0), x.std(0)]
    session, data = nbt.Session(graph), years(100_000, 3)
    for _ in range(3):
        assert_accurate(session.run(fetches, {x: data}), lambda x: (x.mean(0), x.std(0)), [data])


@on_each_machine
def test_a_deep_product_in_blocks_is_accurate(target):
    case = (lambda a: a.T @ a, [tenths(150_000, 48)])
    assert_accurate(run_compiled(*case, target), *case)


@pytest.mark.parametrize("shape", [(5_000, 7), (700, 130), (600, 5, 40)])
def test_threads_change_no_long_sum(shape):
    def sums(x):
        return x.sum(0), x.T.copy().sum(-1)

    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    alone, shared = (run_compiled(sums, [x], target) for target in ("host", "threads"))
    np.testing.assert_array_equal(alone[0], shared[0])
    np.testing.assert_array_equal(alone[1], shared[1])


def test_infinity_and_nan_reach_only_their_own_long_sums():
    x = np.ones((5_000, 3), np.float32)
    x[17, 0], x[-1, 1] = np.inf, np.nan
    for run in (run_eagerly, run_compiled):
        np.testing.assert_array_equal(run(lambda x: x.sum(0), [x])[0], [np.inf, np.nan, 5_000])


def test_short_sums_are_numpys_to_the_last_digit():
    x = np.random.default_rng(0).normal(3, 1, (256, 100)).astype(np.float32)
    for name in ("sum", "mean", "var", "cumsum"):
        for axis in (0, 1):
            found = getattr(nbt, name)(x, axis).numpy()
            np.testing.assert_array_equal(found, getattr(np, name)(x, axis))


def test_equal_values_have_no_spread():
    for count in (7, 200, 5_000):
        assert not nbt.std(tenths(count, 2), 0).any()


@pytest.mark.parametrize("dtype, tolerance", [(np.float16, 1e-3), (np.complex64, 1e-5)])
def test_other_dtypes_are_accurate(dtype, tolerance):
    x = np.full((100_000, 2), 0.1 + 0.3j if dtype is np.complex64 else 0.1, dtype)
    t, wide = nbt.tensor(x), x.astype(np.complex128)
    for found, expected in [
        (t.sum(0), wide.sum(0)),
        (t[:200].sum(0), wide[:200].sum(0)),
        (t.mean(0), wide.mean(0)),
        (t.cumsum(0), wide.cumsum(0)),
        (t[:, 0] @ t, wide[:, 0] @ wide),
        (nbt.segment_sum(t, np.zeros(len(x), int), 1), wide.sum(0, keepdims=True)),
    ]:
        assert found.dtype == dtype
        np.testing.assert_allclose(found.numpy(), expected, tolerance)


@pytest.mark.parametrize(
    "function",
    [
        nbt.mean,
        nbt.max,
        lambda x: nn.avg_pool2d(x[None, None], 512).sum(),
        lambda x: nbt.segment_max(x.reshape(-1), np.zeros(x.size, int), 1).sum(),
    ],
)
def test_float16_gradients_are_shared_among_more_elements_than_float16_can_count(function):
    x = nbt.ones((512, 512), nbt.float16)
    assert function(x).item() == 1
    assert (nbt.grad(function)(x) == 2.0**-18).all()

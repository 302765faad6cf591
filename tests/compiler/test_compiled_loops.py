"""Loops and branches as native code."""

import os
import signal
import threading

import numpy as np
import pytest
from compiled import assert_same, build, on_each_back_end, run_compiled

import nbtensor as nbt
from nbtensor import nn
from nbtensor.compiler.ir import Form, each_kernel, with_counts
from nbtensor.compiler.passes import streams

RNG = np.random.default_rng(0)


def real(*shape):
    return (RNG.normal(size=shape) / 3).astype("f")


def kernels_of(function, *arrays):
    return build(function, arrays)[0].plan.schedules[0].body


def recurrent_loss(w, u, xs):
    def step(h, x):
        h = nbt.tanh(h @ (w * 2) + x @ u)
        return h, h

    return (nbt.scan(step, nbt.zeros((xs.shape[1], len(w))), xs)[1] ** 2).sum()


def everything(w, xs, n):
    """Loops and branches inside each other, with parts of the carry that swap or stay."""

    def inner(c, x):
        a, b, same = c
        a = nbt.cond(x.sum() > 0, lambda: nbt.tanh(a @ w) + x, lambda: a * same)
        return (b, a, same), nbt.sort(x, axis=1)

    def outer(c, rows):
        (a, b, _), ys = nbt.scan(inner, (c, c[::-1], rows[0]), rows, reverse=True)
        count, a = nbt.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] @ w), (0, a))
        return a + b, (ys.sum(0), count)

    last, (ys, counts) = nbt.scan(outer, xs[0, 0], xs)
    return last, ys, counts


@on_each_back_end
def test_nested_loops_and_branches(target):
    assert_same(everything, [real(20, 20), real(3, 4, 18, 20), np.array(2)], target, 1e-4)


@pytest.mark.parametrize(("target", "rows"), [("host", 1), ("host", 37), ("threads", 37)])
def test_gradients_through_a_loop(target, rows):
    arrays = [real(20, 20) / 2, real(3, 20), real(5, rows, 3)]
    assert_same(nbt.grad(recurrent_loss, (0, 1, 2)), arrays, target, 1e-4)


def test_the_program_does_not_grow_with_the_length_and_runs_forward_once():
    function = nbt.value_and_grad(recurrent_loss)
    short, long = (kernels_of(function, real(32, 32), real(3, 32), real(n, 2, 3)) for n in (9, 900))
    assert len(each_kernel(long)) <= len(each_kernel(short)) + 3
    assert [k.head.detail for k in long if k.head.form is Form.LOOP] == [900, 900]


def test_only_products_that_need_the_carry_stay_in_the_loop():
    kernels = kernels_of(
        nbt.grad(recurrent_loss, (0, 1)), real(32, 32), real(32, 32), real(50, 2, 32)
    )
    products = [count for k, count in with_counts(kernels) if k.head.form is Form.FOLD]
    assert products.count(50) == 2  # h @ w, and its gradient for h
    assert not any(k.dims == (32, 32) for k, count in with_counts(kernels) if count > 1)


def orbit(rates, start, pushes):
    def step(y, push):
        slope = nbt.stack([y[1], -rates[0] * nbt.sin(y[0]), rates[1] * y[:2].sum()])
        y = y + 0.1 * slope * np.float32([1, 2, 3])
        y[1:] += push.sum(0) * (push[0, 0] > 0)
        return y, y[::-1, None]

    last, path = nbt.scan(step, start, pushes, reverse=True)
    return last[0] + (path**2 * np.float32([[1], [2], [3]])).mean()


def test_a_turn_on_a_few_numbers_is_one_kernel():
    function, arrays = nbt.value_and_grad(orbit, (0, 1, 2)), [real(2), real(3), real(7, 2, 2)]
    assert_same(lambda *xs: (function(*xs)[0], *function(*xs)[1]), arrays)
    loops = [kernel for kernel in kernels_of(nbt.grad(orbit), *arrays) if kernel.bodies]
    assert [len(loop.bodies[0]) for loop in loops] == [1, 1]


def test_a_carry_is_written_to_in_place():
    def filled(x):
        def put(c):
            i, table = c
            table[i] = table[i - 1] + i
            return i + 1, table

        return nbt.while_loop(lambda c: c[0] < 100, put, (1, x))[1]

    assert_same(filled, [real(100)])
    (loop,) = (k for k in kernels_of(filled, real(100)) if k.bodies)
    assert all(kernel.dims == () for kernel in loop.bodies[0])


@pytest.mark.parametrize("target", ["host", "threads"])
def test_a_bad_index_fails_the_step_only_in_a_turn_that_runs(target):
    def total(table, rows, careful):
        def step(c, row):
            return c + nbt.cond(careful & (row > 3), lambda: table[0], lambda: table[row]), None

        return nbt.scan(step, table[0], rows)[0]

    arrays = [real(4, 40), np.array([1, 7, 2])]
    assert_same(total, [*arrays, np.array(True)], target)
    assert run_compiled(total, [*arrays, np.array(False)], target) is None


def test_an_endless_loop_can_be_interrupted():
    count = nbt.jit(lambda n: nbt.while_loop(lambda i: i != n, lambda i: i + 2, 0), strict=True)
    assert count(nbt.tensor(4)) == 4
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        count(nbt.tensor(5))


def test_explain_lists_the_kernels_inside_a_loop():
    function = nbt.jit(recurrent_loss)
    function(*map(nbt.tensor, (real(4, 4), real(3, 4), real(5, 2, 3))))
    report = nbt.explain(function)
    assert not report.fallbacks and any("tanh" in kernel.ops for kernel in report.kernels)


@on_each_back_end
def test_ops_on_a_concat_in_a_body_run_part_by_part(target):
    def loop(first, xs, scale):
        def step(h, x):
            twice = nbt.concat([h, h * 2], 1) * nbt.concat([x[:, :19], x[:, 19:]], 1) + scale
            uneven = nbt.concat([h[:, :3], x], 1) - nbt.concat([x, h[:, :3]], 1) * scale[:1]
            return nbt.tanh(twice[:, 5:24]), (twice, uneven, nbt.concat([h, -h]) + h[:1])

        last, ys = nbt.scan(step, first, xs)
        return last, *ys

    xs = np.random.default_rng(0).normal(size=(4, 5, 38)).astype("f")
    xs[1, 2, 18], xs[2, 0, 37] = np.nan, np.inf
    assert_same(loop, [xs[0, :, :19].copy(), xs, xs[3, 0].copy()], target)


@on_each_back_end
def test_an_lstm_goes_back_through_its_gates_in_one_kernel_and_fetches_its_next_rows(
    monkeypatch, target
):
    monkeypatch.setattr(streams, "CACHE", 64)
    nbt.random.seed(0)
    layer, x = nn.LSTM(5, 35), np.random.default_rng(0).normal(size=(4, 7, 5)).astype("f")
    x[2, 1, 0], x[1, 3, 4] = np.nan, np.inf
    gradient = nbt.grad(lambda x: (layer(x)[0] ** 2).sum())
    assert_same(gradient, [x], target)
    if target == "host":
        _, backward = (k.bodies[0] for k in kernels_of(gradient, x) if k.bodies)
        (gates,) = (k for k in backward if any(s.op == "tanh" for s in k.statements))
        (product,) = (k for k in backward if k.head.is_product)
        assert len(gates.stores()) > 4 and product.sequences

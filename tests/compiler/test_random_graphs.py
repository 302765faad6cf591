"""Compiled against eager on random programs with odd sizes."""

import numpy as np
from compiled import assert_same, on_each_back_end
from hypothesis import given, settings
from hypothesis import strategies as st
from random_programs import EXAMPLES, SIZES, Program

import nbtensor as nbt


def programs(dtypes, kind=Program):
    return st.builds(kind, st.integers(0, 2**32), st.integers(1, 14), st.sampled_from(dtypes))


@on_each_back_end
@settings(max_examples=EXAMPLES)
@given(program=programs(["float32", "float32", "float64"]))
def test_values_gradients_and_updates(target, program):
    def step(*tensors):
        loss = lambda *xs: sum(nbt.tanh(y).mean() for y in program(*xs))  # noqa: E731
        results = [y * 1 for y in program(*tensors)]
        gradients = nbt.grad(loss, range(len(tensors)))(*tensors)
        for x, gradient in zip(tensors, gradients, strict=True):
            x -= gradient
        return results

    assert_same(step, program.arrays, target, 1e-4 if program.dtype == "float32" else 1e-10)


@on_each_back_end
@settings(max_examples=EXAMPLES // 2)
@given(
    program=programs(["float32"]),
    place=st.integers(0, 10**6),
    value=st.sampled_from([np.nan, np.nan, np.inf, -np.inf, 1e-41]),
)
def test_nan_infinity_and_denormals_reach_the_same_elements(target, program, place, value):
    array = program.arrays[place % 4]
    array.flat[place % array.size] = value
    assert_same(program, program.arrays, target, 1e-4)


class WholeProgram(Program):
    """In integers, which wrap round, so that the results must agree exactly."""

    def draw(self, values, shape):
        return np.asarray(values.integers(0, 100, shape), self.dtype)

    def move_bend(self, x):
        return self.choice.choice([x * x, x // 3, x % 7, ~x, nbt.maximum(x, 5)])

    def move_combine(self, x):
        other = self.like(*x.shape[self.choice.randrange(x.ndim) :])
        return self.choice.choice([x + other, x * other, nbt.where(x > other, x, other - x)])

    def move_product(self, x):
        return x @ self.like(x.shape[-1], self.choice.choice(SIZES))

    def move_fold(self, x):
        axis = self.choice.randrange(x.ndim)
        return self.choice.choice([x.max(axis), x.min(axis), x.sum(axis, dtype=x.dtype)])

    move_softmax = Program.move_transpose


@on_each_back_end
@settings(max_examples=EXAMPLES // 2)
@given(program=programs(["int8", "uint16", "int32", "int64"], WholeProgram))
def test_integers(target, program):
    assert_same(program, program.arrays, target)


@on_each_back_end
def test_state_changes_all_at_once(target):
    def rotate(a, b, c):
        first = a.copy()
        a[...], b[...] = b, c.T
        c[1:] = first[:-1] + c[:-1]
        a[...] = a.T * 1
        return first @ b

    values = np.random.default_rng(0).normal(size=(3, 19, 19)).astype(np.float32)
    assert_same(rotate, list(values), target)


@on_each_back_end
def test_empty_tensors(target):
    def nothing(x, w):
        return x @ w, x.T @ x, x.sum(0), nbt.concat([x, w.T]), x * 2

    assert_same(nothing, [np.ones((0, 3), "f"), np.ones((3, 2), "f")], target)

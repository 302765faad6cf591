"""Random programs of views and writes do what they do in NumPy, and their gradients are right."""

import numpy as np
import pytest
from graph_runner import run_traced
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import nbtensor as nbt

SHAPES = [(3, 4), (2, 3, 2)]
START = [np.random.default_rng(i).uniform(-1, 1, shape) for i, shape in enumerate(SHAPES)]
DIRECTION = [np.random.default_rng(9).normal(size=shape) for shape in SHAPES]


def fresh(xp, value):
    """A result in nbtensor is always laid out row by row."""
    return np.array(value, order="C") if xp is np else value


def first_pool(xp, inputs):
    return [fresh(xp, x * 1) for x in inputs] + [xp.zeros((4, 3), dtype="float64")]


def score(xp, pool):
    """A number that depends on every element of the pool, each in its own way."""
    rng = np.random.default_rng(0)
    return sum((xp.sin(x) * rng.normal(size=x.shape)).sum() for x in pool)


def along_direction(gradients):
    return sum((g * step).sum() for g, step in zip(gradients, DIRECTION, strict=True))


class Program(RuleBasedStateMachine):
    """Each rule adds one line, which runs at once on a pool of arrays and a pool of tensors."""

    def __init__(self):
        super().__init__()
        self.lines = []
        self.inputs = [nbt.tensor(x) for x in START]
        for x in self.inputs:
            x.attach_grad()
        self.arrays = first_pool(np, START)
        with nbt.record():
            self.tensors = first_pool(nbt, self.inputs)

    def run(self, line):
        self.lines.append(line)
        line(np, self.arrays)
        with nbt.record():
            line(nbt, self.tensors)

    def replay(self, xp, inputs):
        pool = first_pool(xp, inputs)
        for line in self.lines:
            line(xp, pool)
        return pool

    def pick(self, data, fits=lambda array: True):
        places = [i for i, array in enumerate(self.arrays) if fits(array)]
        return data.draw(st.sampled_from(places[::-1]))

    def pick_target(self, data):
        i = self.pick(data, lambda array: array.flags.writeable)
        return i, data.draw(basic_indices(self.arrays[i].shape))

    def pick_source(self, data, shape):
        """How to get a value of this shape from the pool. One that fits as it is may overlap."""
        j = self.pick(data)
        if self.arrays[j].shape in (shape, shape[-1:], ()):
            return lambda pool: pool[j]
        weights = np.linspace(0.1, 0.3, int(np.prod(shape))).reshape(shape)
        return lambda pool: pool[j].sum() * weights

    @rule(data=st.data())
    def index(self, data):
        i = self.pick(data, lambda array: array.size)
        key = data.draw(basic_indices(self.arrays[i].shape, allow_newaxis=True, max_dims=4))
        self.run(lambda xp, pool: pool.append(xp.asarray(pool[i][key])))

    @rule(data=st.data())
    def transpose(self, data):
        i = self.pick(data)
        axes = tuple(data.draw(st.permutations(range(self.arrays[i].ndim))))
        self.run(lambda xp, pool: pool.append(xp.transpose(pool[i], axes)))

    @rule(data=st.data())
    def reshape(self, data):
        i = self.pick(data, lambda array: array.size)
        size = self.arrays[i].size
        rows = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
        shape = data.draw(st.sampled_from([(size,), (rows, size // rows)]))
        self.run(lambda xp, pool: pool.append(pool[i].reshape(shape)))

    @rule(data=st.data())
    def broadcast(self, data):
        i = self.pick(data, lambda array: 0 < array.size <= 12 and array.ndim < 4)
        shape = (2, *self.arrays[i].shape)
        self.run(lambda xp, pool: pool.append(xp.broadcast_to(pool[i], shape)))

    @rule(data=st.data())
    def compute(self, data):
        i = self.pick(data)
        other = self.pick_source(data, self.arrays[i].shape)
        self.run(lambda xp, pool: pool.append(fresh(xp, xp.tanh(pool[i] * other(pool)))))

    @rule(data=st.data(), how=st.sampled_from(["=", "+=", "*="]))
    def write(self, data, how):
        i, key = self.pick_target(data)
        source = self.pick_source(data, self.arrays[i][key].shape)

        def line(xp, pool):
            # NumPy promises nothing where the two sides of an assignment overlap.
            value = np.copy(source(pool)) if xp is np else source(pool)
            if how == "=":
                pool[i][key] = value
            elif how == "+=":
                pool[i][key] += value
            else:
                pool[i][key] *= value

        self.run(line)

    @rule(data=st.data())
    def write_without_recording(self, data):
        i, key = self.pick_target(data)

        def line(xp, pool):
            with nbt.pause():
                pool[i][key] = 0.25

        self.run(line)

    @rule(data=st.data())
    def gather_and_scatter(self, data):
        i = self.pick(data, lambda array: array.flags.writeable and array.ndim and array.size)
        rows = st.lists(st.integers(0, len(self.arrays[i]) - 1), min_size=3, max_size=3)
        read, written = data.draw(rows), data.draw(rows)

        def line(xp, pool):
            pool[i][written] = xp.cos(pool[i][read])

        self.run(line)

    @invariant()
    def values_are_numpys(self):
        for tensor, array in zip(self.tensors, self.arrays, strict=True):
            np.testing.assert_allclose(tensor.numpy(), array, 1e-10, 1e-12, strict=True)

    def teardown(self):
        def at(h):
            return [x + h * step for x, step in zip(START, DIRECTION, strict=True)]

        def loss(inputs):
            return score(nbt, self.replay(nbt, inputs))

        def by_backward(pool):
            with nbt.record():
                y = score(nbt, pool)
            for x in pool[:3]:  # the graph must have kept what it needs
                x[...] = np.nan
            y.backward()
            return [x.grad for x in self.inputs]

        def traced():
            with nbt.record():
                pool = self.replay(nbt, self.inputs)
            return [x.copy() for x in pool] + by_backward(pool)

        above, below = (score(np, self.replay(np, at(h))) for h in (1e-7, -1e-7))
        gradients = [g.numpy() for g in by_backward(self.tensors)]
        assert along_direction(gradients) == pytest.approx((above - below) / 2e-7, 1e-4, 1e-5)
        for found, expected in zip(run_traced(traced), self.arrays + gradients, strict=True):
            np.testing.assert_allclose(found, expected, 1e-9, 1e-10)

        def slope(inputs):
            return along_direction(nbt.grad(loss)(inputs))

        curvature = along_direction(nbt.grad(slope)(START)).item()
        expected = (slope(at(1e-7)) - slope(at(-1e-7))).item() / 2e-7
        assert curvature == pytest.approx(expected, 1e-4, 1e-4)


TestProgram = Program.TestCase
TestProgram.settings = settings(max_examples=80, stateful_step_count=14)

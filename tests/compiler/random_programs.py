"""Random functions of tensors with odd sizes."""

import copy
import math
import os
import random

import numpy as np

import nbtensor as nbt
from nbtensor import nn

EXAMPLES = int(os.environ.get("NBTENSOR_EXAMPLES", 30))
SIZES = [1, 2, 3, 5, 7, 15, 16, 17, 33, 70]


class Program:
    """Makes the same random choices at every call, so it is one fixed function."""

    def __init__(self, seed, length, dtype):
        self.seed, self.length, self.dtype = seed, length, dtype
        choice, values = random.Random(seed), np.random.default_rng(seed)
        sizes = [choice.choice(SIZES) for _ in range(3)]
        shapes = [choice.choices(sizes, k=choice.choice([0, 1, 2, 2, 2, 3])) for _ in range(4)]
        shapes = [shape if math.prod(shape) < 20_000 else shape[:2] for shape in shapes]
        self.arrays = [self.draw(values, shape) for shape in shapes]

    def draw(self, values, shape):
        return np.asarray(values.uniform(-1, 1, shape), self.dtype)

    def __call__(self, *tensors):
        return copy.copy(self).play(tensors)  # compiled code may not change its attributes

    def play(self, tensors):
        self.choice, self.values = random.Random(self.seed), np.random.default_rng(self.seed)
        self.pool = list(tensors)
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        moves += [self.move_product, self.move_combine] * 2
        for _ in range(self.length):
            x = self.choice.choice(self.pool[-5:])
            y = self.choice.choice(moves)(x if x.ndim else x[None])
            if 0 < y.size < 40_000 and y.ndim < 5:
                self.pool.append(y)
        return self.pool[-3:]

    def like(self, *shape):
        """Something from the pool that has this shape or is easily given it; or else a constant."""
        for other in self.choice.sample(self.pool, len(self.pool)):
            if other.shape == shape or other.shape[::-1] == shape:
                return other if other.shape == shape else other.T
        return nbt.tensor(self.draw(self.values, shape))

    def key(self, x):
        def part(size):
            start = self.choice.randrange(size)
            steps = [slice(start, None), slice(None, start + 1), slice(start % 2, None, 2)]
            return self.choice.choice(
                [slice(None), slice(None), slice(None, None, -1), start, *steps]
            )

        return (*map(part, x.shape), ...)

    def indices(self, size):
        return self.values.integers(-size, size, self.choice.choice([(), (3,), (18,), (2, 5)]))

    def move_bend(self, x):
        bends = [nbt.tanh, nn.sigmoid, nbt.sin, nn.softplus, lambda x: 0.5 - x, lambda x: x**2 / 4]
        return self.choice.choice(bends)(x)

    def move_combine(self, x):
        shape = [size if self.choice.random() < 0.8 else 1 for size in x.shape]
        other = self.like(*shape[self.choice.randrange(x.ndim) :])
        return self.choice.choice([x + other, x * nbt.tanh(other), other / (2 + x * x)])

    def move_product(self, x):
        other = self.like(x.shape[-1], *self.choice.choices(SIZES, k=self.choice.randrange(2)))
        if x.ndim > 2 and self.choice.random() < 0.5:
            other = x.transpose(*range(x.ndim - 2), -1, -2)
        return x @ other / math.sqrt(x.shape[-1])

    def move_fold(self, x):
        axes = tuple(self.choice.sample(range(x.ndim), self.choice.randint(1, x.ndim)))
        return x.mean(axes, keepdims=self.choice.random() < 0.5)

    def move_softmax(self, x):
        return self.choice.choice([nn.softmax, nn.log_softmax])(x, self.choice.randrange(x.ndim))

    def move_transpose(self, x):
        return x.transpose(self.choice.sample(range(x.ndim), x.ndim))

    def move_reshape(self, x):
        first = self.choice.choice([n for n in range(1, 80) if x.size % n == 0])
        return x.reshape(self.choice.choice([(-1,), (first, -1), (-1, 1, first)]))

    def move_slice(self, x):
        return x[self.key(x)]

    def move_join(self, x):
        axis = self.choice.randrange(x.ndim)
        return self.choice.choice([nbt.concat, nbt.stack])([x, self.like(*x.shape), x * 2], axis)

    def move_gather(self, x):
        axis = self.choice.randrange(x.ndim)
        return x[(*[slice(None)] * axis, self.indices(x.shape[axis]))]

    def move_write(self, x):
        out = x * 1
        for _ in range(self.choice.randint(1, 3)):
            key = self.key(out)
            earlier = out[key] if self.choice.random() < 0.5 else out[key] * 1
            self.pool.append(self.move_bend(out[self.key(out)]))
            out[key] = self.like(*earlier.shape) - earlier
        return out

    def move_scatter(self, x):
        out, indices = x * 1, self.indices(len(x))
        out[indices] = self.like(*indices.shape, *x.shape[1:])
        return out

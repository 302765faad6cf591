"""The playground's built-in problems. Each stands alone, as its source is copied out as code."""

import numpy as np


def circles(n: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    rng, y = np.random.default_rng(0), np.arange(n) % 2
    angle, radius = rng.uniform(0, 2 * np.pi, n), 1.3 * y + rng.uniform(0, 0.7, n)
    X = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return X + rng.normal(0, noise, X.shape), y


def xor(n: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.uniform(0.15, 2, (n, 2)) * rng.choice([-1, 1], (n, 2))
    return X + rng.normal(0, noise, X.shape), (X[:, 0] * X[:, 1] > 0).astype(int)


def moons(n: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    rng, y = np.random.default_rng(0), np.arange(n) % 2
    angle, side = rng.uniform(0, np.pi, n), 2 * y[:, None] - 1
    X = side * np.column_stack([1.3 * np.cos(angle) - 0.65, 2 * np.sin(angle) - 0.5])
    return X + rng.normal(0, noise, X.shape), y


def spiral(n: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    rng, y = np.random.default_rng(0), np.arange(n) % 2
    radius = 2 * np.sqrt(rng.uniform(0.01, 1, n))
    angle = 4 * radius + np.pi * y
    X = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return X + rng.normal(0, noise, X.shape), y


def blobs(n: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    rng, y = np.random.default_rng(0), np.arange(n) % 3
    centres = np.array([[-1.1, -0.8], [1.1, -0.8], [0.0, 1.1]])
    return centres[y] + rng.normal(0, 0.3 + noise, (n, 2)), y


def hill(n: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (n, 2))
    y = 2 * np.exp(-(X**2).sum(axis=1) / 2) - 1
    return X, y + rng.normal(0, noise, n)


def sine(n: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (n, 1))
    return X, np.sin(3 * X[:, 0]) + rng.normal(0, noise, n)


def stairs(n: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (n, 1))
    return X, (np.floor(X[:, 0]) + 0.5) / 1.5 + rng.normal(0, noise, n)


PROBLEMS = {f.__name__: f for f in (circles, xor, moons, spiral, blobs, hill, sine, stairs)}
ROWS = 300

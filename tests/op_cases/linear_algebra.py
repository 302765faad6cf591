import numpy as np

import nbtensor as nbt
from nbtensor.ops import linalg
from nbtensor.ops.linalg import cofactors
from op_cases import case, real

SHAPES = [(2, 3, 3), (4, 2), (2, 4)]


def steady(*shape):
    """Matrices whose singular values are well apart, and well above 0."""

    def make(rng):
        u, s, vh = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
        return (u * np.linspace(2.5, 1, s.shape[-1])) @ vh

    return make


def of_rank(rank):
    return lambda rng: rng.integers(-3, 4, (4, rank)) @ np.eye(rank, 4) * 1.0


def both(op, function, *inputs, smooth=True):
    """`function` takes the library's linalg first."""
    return case(
        op,
        lambda *x: function(nbt.linalg, *x),
        lambda *x: function(np.linalg, *x),
        *inputs,
        smooth=smooth,
    )


def eigh(linalg, x):
    values, vectors = linalg.eigh(x + x.mT)
    return values, vectors[..., :1, :] * vectors  # the same whichever way a vector points


def svd(linalg, x, full):
    u, s, vh = linalg.svd(x, full_matrices=full)
    u, vh = u[..., : s.shape[-1]], vh[..., : s.shape[-1], :]
    return u[..., :1, :] * u, s, u[..., :1, :].mT * vh


def complete_qr(linalg, x):
    q, r = linalg.qr(x, mode="complete")
    return q[:, :2], r


def by_minors(x):
    def minor(i, j):
        return (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(x, i, 0), j, 1))

    return np.array([[minor(i, j) for j in range(len(x))] for i in range(len(x))])


def rebuilt(x):
    values, vectors = nbt.linalg.eig(x)
    return ((vectors * values) @ nbt.linalg.inv(vectors)).real


CASES = [
    both("inv", lambda la, x: la.inv(x), steady(2, 3, 3)),
    both("inv", lambda la, x: la.matrix_power(x, -5), steady(3, 3)),
    both("solve", lambda la, a, b: la.solve(a, b), steady(2, 1, 3, 3), real(4, 3, 2)),
    both("solve", lambda la, a, b: la.solve(a, b), steady(2, 3, 3), real(3)),
    *(both("pinv", lambda la, x: la.pinv(x), steady(*shape)) for shape in SHAPES),
    both("pinv", lambda la, a, b: la.pinv(a @ b, rtol=1e-4), steady(4, 2), steady(2, 3)),
    both("pinv", lambda la, a, b: la.lstsq(a, b)[:2], steady(5, 2), real(5, 3)),
    both("det", lambda la, x: la.det(x), steady(2, 3, 3)),
    *(both("det", lambda la, x: la.det(x), of_rank(rank)) for rank in (3, 2)),
    *(case("cofactors", cofactors, by_minors, x) for x in (steady(3, 3), of_rank(3))),
    both("slogdet", lambda la, x: la.slogdet(x), steady(2, 3, 3)),
    both("cholesky", lambda la, x: la.cholesky(x @ x.mT), steady(2, 3, 3)),
    case(
        "cholesky",
        lambda x: nbt.linalg.cholesky(x + 9 * nbt.eye(3, device=x.device), upper=True),
        lambda x: np.linalg.cholesky((x + x.T) / 2 + 9 * np.eye(3, dtype=x.dtype)).T,
        real(3, 3),
    ),
    *(both("qr", lambda la, x: la.qr(x), steady(*shape)) for shape in SHAPES),
    both("qr", complete_qr, steady(4, 2)),
    both("eigh", eigh, real(2, 3, 3)),
    both("eigvalsh", lambda la, x: la.eigvalsh(x + x.mT), real(2, 3, 3)),
    case("eig", rebuilt, np.copy, steady(3, 3)),
    *(
        both("svd", lambda la, x, full=full: svd(la, x, full), steady(*shape))
        for shape in SHAPES
        for full in (False, True)
    ),
    *(both("svdvals", lambda la, x: la.svdvals(x), steady(*shape)) for shape in SHAPES),
    case("unless", lambda x: linalg.unless(x, x > 99, why=""), np.copy, real(3)),
    both("norm", lambda la, x: la.norm(x), real(2, 3, 4)),
    *(
        both("abs", lambda la, x, p=p: la.vector_norm(x, axis=(0, 2), ord=p), real(2, 3, 4))
        for p in (0, 1, 3, 0.5, -1, np.inf, -np.inf)
    ),
    *(
        both(op, lambda la, x, p=p: la.norm(x, p, (2, 0), keepdims=True), real(2, 3, 4))
        for op, ords in (("svdvals", ("nuc", 2, -2)), ("abs", (1, -1, np.inf, -np.inf)))
        for p in ords
    ),
    both("subtract", lambda la, a, b: la.cross(a, b, axis=-2), real(3, 1), real(2, 3, 4)),
    both("gather", lambda la, x: la.trace(x, offset=1), real(2, 3, 4)),
]

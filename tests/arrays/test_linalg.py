"""Linear algebra where the textbook gradients divide by zero."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import linalg

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize(
    "norm",
    [
        linalg.norm,
        *(lambda x, p=p: linalg.vector_norm(x, ord=p) for p in (0, 0.5, 1, 3, -1, np.inf)),
        *(lambda x, p=p: linalg.matrix_norm(x, ord=p) for p in ("fro", "nuc", 1, 2, np.inf)),
    ],
)
def test_a_norm_is_flat_at_zero(norm, power):
    value, gradient = nbt.value_and_grad(lambda x: norm(x) ** power)(nbt.zeros((2, 3)))
    assert value == 0 and gradient.tolist() == [[0] * 3] * 2


def test_a_singular_matrix_has_a_determinant_gradient():
    gradient = nbt.grad(linalg.det)(nbt.tensor([[1.0, 2.0], [2.0, 4.0]]))
    assert_allclose(gradient.numpy(), [[4, -2], [-2, 1]], atol=1e-5)


@pytest.mark.parametrize(
    "values",
    [linalg.eigvalsh, linalg.svdvals, lambda x: linalg.eigh(x)[0], lambda x: linalg.svd(x).S],
)
def test_repeated_values_have_a_gradient(values):
    assert_allclose(nbt.grad(lambda x: values(x) ** 2)(nbt.eye(3)).numpy(), 2 * np.eye(3))


def test_a_unique_vector_has_a_gradient_beside_repeated_ones():
    x = nbt.diag(nbt.tensor([1.0, 1.0, 3.0]))
    gradient = nbt.grad(lambda x: linalg.eigh(x).eigenvectors[:, 2].sum() ** 2)(x)
    assert_allclose(gradient.numpy(), [[0, 0, 0.5], [0, 0, 0.5], [0.5, 0.5, 0]])


TALL = nbt.tensor([[2.0, 0.0], [0.0, 1.0], [1.0, 1.0]])


@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (lambda x: linalg.eigh(x).eigenvectors, nbt.eye(2), "values are equal"),
        (lambda x: linalg.svd(x).U, nbt.eye(2), "values are equal"),
        (nbt.grad(lambda x: linalg.eigvalsh(x) ** 2), nbt.eye(2), "values are equal"),
        (lambda x: linalg.svd(x).U, TALL, "full_matrices=False"),
        (lambda x: linalg.svd(x).Vh, TALL.T, "full_matrices=False"),
        (lambda x: linalg.svd(x, full_matrices=False).U, TALL * [1, 0], "value is 0"),
        (lambda x: linalg.qr(x, mode="complete").Q, TALL, "reduced"),
    ],
)
def test_a_factor_that_is_not_unique_has_no_gradient(function, x, words):
    with pytest.raises(nbt.GradientError, match=words):
        nbt.grad(function)(x)


@pytest.mark.parametrize(
    "function",
    [
        linalg.det,
        linalg.inv,
        lambda x: linalg.eigvalsh(x)[0],
        lambda x: linalg.cholesky(x @ x.T),
        lambda x: linalg.qr(x).Q,
        lambda x: linalg.svd(x).U ** 4,
        lambda x: linalg.pinv(x[:2]),
        nbt.cumprod,
    ],
)
def test_third_derivatives(function):
    x, step = np.random.default_rng(0).normal(size=(2, 3, 3))
    x, step = nbt.tensor(x + np.diag([2, 4, 6])), nbt.tensor(step)
    second = nbt.grad(nbt.grad(lambda t: function(x + t * step)))
    t = nbt.tensor(0.0, "float64")
    slope = (second(t + 1e-5) - second(t - 1e-5)).item() / 2e-5
    assert nbt.grad(second)(t).item() == pytest.approx(slope, 1e-5)


def test_complex_matrices():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(3, 2)) + 1j * rng.normal(size=(3, 2))
    gram = a.conj().T @ a
    assert_allclose(linalg.pinv(a).numpy(), np.linalg.pinv(a))
    assert_allclose(linalg.cholesky(gram, upper=True).numpy(), np.linalg.cholesky(gram, upper=True))
    assert_allclose(linalg.eigvalsh(gram).numpy(), np.linalg.eigvalsh(gram))
    assert linalg.norm(a).item() == pytest.approx(np.linalg.norm(a))


def test_integers_and_halves_are_solved_in_float32():
    assert linalg.inv([[2, 0], [0, 4]]).tolist() == [[0.5, 0], [0, 0.25]]
    assert linalg.det(nbt.eye(2, dtype="float16")).dtype == nbt.float32
    assert linalg.matrix_power([[1, 1], [1, 0]], 10).tolist() == [[89, 55], [55, 34]]
    assert linalg.matrix_rank([[1, 2], [2, 4]]) == 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linalg.inv(nbt.ones((2, 2))), linalg.LinAlgError, "singular.*pinv"),
        (lambda: linalg.cholesky(-nbt.eye(2)), linalg.LinAlgError, "positive definite"),
        (lambda: linalg.det(TALL), nbt.ShapeError, r"\(3, 2\).*\(..., n, n\)"),
        (lambda: linalg.eigh(TALL), nbt.ShapeError, r"eigh.*\(3, 2\)"),
        (lambda: linalg.svd(nbt.ones(3)), nbt.ShapeError, r"^svd: .*\(3,\)"),
        (lambda: linalg.solve(nbt.eye(2), TALL), nbt.ShapeError, "2 rows"),
        (lambda: linalg.matrix_norm(TALL, ord=3), ValueError, "nuc"),
    ],
)
def test_bad_matrices_are_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()

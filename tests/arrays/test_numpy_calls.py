"""NumPy's functions keep a tensor's gradient or raise. They never drop it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor.arrays import numpy_calls

A = np.array([[4.0, 1.0, 0.5], [-2.0, 5.0, 0.25], [1.5, -0.75, 6.0]])

KEPT = {
    "array * x": lambda x: A * x,
    "array @ x": lambda x: A @ x,
    "scalar - x": lambda x: np.float64(2) - x,
    "sin": np.sin,
    "arctan2": lambda x: np.arctan2(x, A.T),
    "power": lambda x: np.power(x, 2),
    "copy": np.copy,
    "concat": lambda x: np.concatenate([x, A, x], axis=1),
    "einsum": lambda x: np.einsum("ij,jk", x, A, optimize=True),
    "where": lambda x: np.where(A > 0, x, 0),
    "clip": lambda x: np.clip(x, 0, 2),
    "std": lambda x: np.std(x, 1, ddof=1),
    "quantile": lambda x: np.quantile(x, 0.3, 1),
    "take_along_axis": lambda x: np.take_along_axis(x, np.argsort(x), 1),
    "swapaxes": lambda x: np.swapaxes(x, 0, 1),
    "moveaxis": lambda x: np.moveaxis(x, 0, 1),
    "linalg.solve": lambda x: np.linalg.solve(x, A),
    "linalg.norm": lambda x: np.linalg.norm(x, 1),
    "linalg.trace": lambda x: np.linalg.trace(x[None]),
    "linalg.cholesky": np.linalg.cholesky,  # NumPy reads the lower triangle alone
    "linalg.eigvalsh": np.linalg.eigvalsh,
}
SECOND = {
    **dict.fromkeys(["cross", "dot", "kron", "outer", "tensordot", "vecdot"], A.T),
    **dict.fromkeys(["array_split", "pad", "repeat", "roll", "split", "tile"], 3),
    **dict.fromkeys(["reshape", "take"], -1),
    "broadcast_to": (2, 3, 3),
    "expand_dims": 1,
}
for name in numpy_calls._MODULES.keys() - KEPT.keys():
    extra = [SECOND[name]] if name in SECOND else []
    axis = {"axis": 0} if name.startswith("cumulative") else {}
    KEPT[name] = lambda x, name=name, extra=extra, axis=axis: getattr(np, name)(x, *extra, **axis)


def flat(result):
    return result[-1] if isinstance(result, tuple | list) else result


@pytest.mark.parametrize("name", sorted(KEPT))
def test_the_value_is_numpys_and_the_gradient_is_kept(name):
    function = KEPT[name]
    assert isinstance(flat(function(nbt.tensor(A))), nbt.Tensor)
    y, gradient = nbt.value_and_grad(lambda x: flat(function(x)))(nbt.tensor(A))
    assert_allclose(y.numpy(), flat(function(A)), atol=1e-12, strict=True)
    step = np.random.default_rng(0).normal(size=A.shape) * 1e-6
    if name != "round":  # 0.5 is on one of its steps
        change = np.sum(flat(function(A + step)) - flat(function(A - step))) / 2
        assert (gradient * step).sum().item() == pytest.approx(change, 1e-5)


def added_in_place(x):
    array = A.copy()
    array += x
    return array


@pytest.mark.parametrize(
    "function",
    [
        np.asarray,
        np.cbrt,
        np.cov,
        np.nanmean,
        np.fft.fft,
        np.add.reduce,
        np.dstack,
        np.linalg.pinv,
        added_in_place,
        lambda x: np.array([x, x]),
        lambda x: np.array([x[0, 0], x[1, 1]]),
        lambda x: np.block([[x, x]]),
        lambda x: np.sum(x, where=A > 0),
        lambda x: np.sum(x, 0, out=np.zeros(3)),
        lambda x: np.interp(0.5, [0, 1, 2], fp=x[0]),
        lambda x: np.add(np.ma.masked_less(A, 0), x),
    ],
)
def test_any_other_call_is_numpys_own_unless_it_would_lose_a_gradient(function):
    x = nbt.tensor(A)
    x.attach_grad()
    found, expected = function(x), function(A)
    assert type(found) is type(expected)
    assert_allclose(found, expected)
    with nbt.record():
        assert_allclose(function(x.detach()), expected)
        with pytest.raises(nbt.GradientError, match="lose its gradient"):
            function(x)


def test_what_has_no_gradient_can_be_asked_while_recording():
    x = nbt.tensor(A)
    x.attach_grad()
    with nbt.record():
        assert (np.shape(x), np.argmax(x), np.allclose(x, A)) == ((3, 3), 8, True)
        assert np.zeros_like(x).shape == (3, 3)


def test_numpy_steps_in_for_settings_that_we_lack():
    assert_allclose(np.pad(nbt.tensor(A), 1, "mean"), np.pad(A, 1, "mean"))
    with pytest.raises(ValueError, match="Choose from constant"):
        nbt.grad(lambda x: np.pad(x, 1, "mean"))(A)
    with pytest.raises(nbt.ShapeError, match="do not broadcast"):
        np.ones(2) * nbt.ones(3)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.copyto(x, 1),
        lambda x: np.fill_diagonal(x, 1),
        lambda x: np.add.at(x, 0, 1),
        lambda x: np.cbrt(A, out=x),
        lambda x: np.nancumsum(A, 0, out=x),
        lambda x: np.cumsum(A, 0, None, x),
    ],
)
def test_a_write_is_refused_and_not_made_to_a_copy(write):
    with pytest.raises(TypeError, match="cannot write to a tensor"):
        write(nbt.zeros((3, 3), "float64"))

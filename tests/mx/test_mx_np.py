"""`mx.np` where recorded answers cannot serve: MXNet's own bugs, and what nbtensor adds."""

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as nbt
from nbtensor.mx import autograd, np, npx


def gradient(function, values):
    x = np.array(values)
    x.attach_grad()
    with autograd.record():
        y = function(x)
    y.backward()
    return x.grad.asnumpy()


def test_every_public_name_is_there():
    for module in (np, np.random, np.linalg, npx, npx.random, npx.image):
        assert all(hasattr(module, name) for name in module.__all__)
    with pytest.raises(AttributeError, match="asnumpy"):
        _ = np.median


def test_gradients_that_mxnet_gets_wrong():
    assert_allclose(gradient(np.std, [1, 3]), [-0.5, 0.5])
    weights = np.array([[1, 2], [3, 4]])
    assert_array_equal(
        gradient(lambda x: np.rot90(x) * weights, [[0, 0], [0, 0]]), [[3, 1], [4, 2]]
    )


def test_values_that_mxnet_gets_wrong():
    assert np.pad(np.ones(1), 1, constant_values=7).tolist() == [7, 1, 7]
    assert float(np.random.chisquare(3, 20_000).mean()) == pytest.approx(3, abs=0.1)
    assert numpy.array([np.array(1), np.array(2)]).dtype == numpy.float32


def test_a_function_on_numpy_never_drops_a_gradient_silently():
    with pytest.raises(ValueError, match="nanmax runs on NumPy and has no gradient"):
        gradient(np.nanmax, [1, 2])
    assert_array_equal(gradient(lambda x: x[np.flatnonzero(x)], [0, 2]), [0, 1])


def test_a_row_can_have_a_gradient_of_its_own():
    row = np.arange(4).reshape(2, 2)[1]
    row.attach_grad()
    with autograd.record():
        y = row * row
    y.backward()
    assert row.grad.tolist() == [4, 6]


def test_out_must_have_the_shape_of_the_result():
    out = np.zeros((2, 2))
    with pytest.raises(RuntimeError, match=r"shape \(2,\), but out= has \(2, 2\)"):
        np.exp(np.ones(2), out=out)
    assert not out.any()


def test_compiled_code_gives_the_same_values():
    def function(tensor):
        x = np.ndarray._wrap(tensor)
        y = npx.softmax(np.maximum(x.T @ x, 2) / 9)[:, 1:].max(axis=0) + x[0, 1]
        return nbt.asarray(np.where(y > 1.3, y, 0))

    x = nbt.arange(6.0).reshape(2, 3)
    assert_allclose(nbt.jit(function, strict=True)(x), function(x), rtol=1e-5)


def test_python_numbers_are_not_rounded_to_float32_on_their_way_into_an_array():
    wide, whole = np.zeros(2, "float64"), np.zeros(2, "int64")
    wide[:], whole[:] = [0.1, 1e300], [2**24 + 1, 1.5]
    assert wide.tolist() == [0.1, 1e300] and whole.tolist() == [2**24 + 1, 1]
    assert np.insert(wide, 1, 0.3).tolist() == [0.1, 0.3, 1e300]
    assert np.insert(wide, [0, 1], [0.2, 0.3]).tolist() == [0.2, 0.1, 0.3, 1e300]


def test_inserted_arrays_keep_their_gradient():
    doubled = gradient(lambda x: 2 * np.insert(np.zeros(1), 0, [x[1], x[0]]), [1, 2])
    assert_array_equal(doubled, [2, 2])


def test_modulo_zero_is_zero_whatever_the_dividend():
    values = [numpy.inf, numpy.nan, -1]
    assert (np.array(values) % 0).tolist() == (np.array(values) % np.zeros(3)).tolist() == [0] * 3
    assert_array_equal(gradient(lambda x: x % 0, values), [0, 0, 0])


def test_a_size_or_an_axis_may_be_a_numpy_integer():
    assert np.broadcast_to(np.ones(1), numpy.int64(3)).shape == (3,)
    x, weights = np.array([[0, 4], [8, 8]]), np.array([1, 3])
    assert_array_equal(np.average(x, numpy.int64(1), weights).asnumpy(), [3, 8])

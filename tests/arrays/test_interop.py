"""Tensors cross to other libraries, and back."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sharing import numpy_from_dlpack

import nbtensor as nbt


@pytest.fixture(params=["numpy", pytest.param("torch", marks=pytest.mark.pytorch), "cupy"])
def peer(request):
    """A library whose arrays can be written to, and the device that it works on."""
    library = pytest.importorskip(request.param)
    if request.param == "cupy" and not nbt.gpus():
        pytest.skip("needs a GPU")
    if library is np:
        library = SimpleNamespace(from_dlpack=numpy_from_dlpack)
    return library, nbt.gpu() if request.param == "cupy" else nbt.cpu()


def address(x):
    return np.from_dlpack(x).ctypes.data


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex64"])
def test_memory_is_shared_both_ways(peer, dtype):
    library, device = peer
    x = nbt.zeros((3, 4), dtype, device=device)
    theirs = library.from_dlpack(x.T[::2])
    back = nbt.from_dlpack(theirs, copy=False)
    theirs[1, 0] = 1
    back[0, 2] = 1
    assert (back.dtype, back.device) == (x.dtype, device)
    assert [axis.tolist() for axis in x.nonzero()] == [[0, 2], [2, 0]]


@pytest.mark.parametrize("early", [True, False])
def test_a_write_from_outside_cannot_spoil_a_gradient(peer, early):
    library, device = peer
    x = nbt.full(20, 3.0, device=device)
    x.attach_grad()
    theirs = library.from_dlpack(x) if early else None
    with nbt.record():
        y = x * x
    (theirs if early else library.from_dlpack(x))[...] = 100
    y.backward()
    assert x.tolist() == [100] * 20 and x.grad.tolist() == [6] * 20


def test_a_reversed_view_crosses_as_a_copy(peer):
    library, device = peer
    assert library.from_dlpack(nbt.arange(3, device=device)[::-1]).tolist() == [2, 1, 0]


def test_a_recorded_tensor_does_not_cross(peer):
    library, device = peer
    with pytest.raises(nbt.GradientError, match="detach"):
        nbt.grad(library.from_dlpack)(nbt.ones(2, device=device))


def test_copy_true_shares_nothing():
    array = np.zeros(2)
    x = nbt.from_dlpack(array, copy=True)
    array[0] = numpy_from_dlpack(x, copy=True)[1] = 1
    assert x.tolist() == [0, 0]


def test_jax():
    jnp = pytest.importorskip("jax.numpy")
    theirs = jnp.arange(6.0)
    x = nbt.from_dlpack(theirs)
    assert address(x) == theirs.unsafe_buffer_pointer()
    with pytest.raises(ValueError, match="read-only"):
        x[0] = 1

    # JAX shares only memory that starts at a multiple of 64 bytes.
    for made in (nbt.ones((300, 301)), nbt.zeros(10**6), nbt.tensor(np.ones(20_001, "float32"))):
        assert jnp.from_dlpack(made).unsafe_buffer_pointer() == address(made)
    assert jnp.from_dlpack(nbt.arange(3.0)[1:]).tolist() == [1, 2]


def test_pandas():
    pandas = pytest.importorskip("pandas")
    x = nbt.arange(6.0).reshape(3, 2)
    table = pandas.DataFrame(x, columns=["a", "b"])
    table["c"] = x.sum(1)
    table["d"] = pandas.Series(x[:, 0]) * 2
    assert set(table.dtypes) == {nbt.float32}
    assert nbt.tensor(table).tolist() == [[0, 1, 1, 0], [2, 3, 5, 4], [4, 5, 9, 8]]
    assert table[np.asarray(x[:, 0] > 1)].shape == (2, 4)


@pytest.mark.parametrize(
    "draw",
    [
        lambda axes, x: axes.plot(x[0], x[1]),
        lambda axes, x: axes.plot(x),
        lambda axes, x: axes.plot([x[0, 0], x[1, 1]]),
        lambda axes, x: axes.scatter(x[0], x[1], 40 * x[2], c=x[3]),
        lambda axes, x: axes.imshow(x),
        lambda axes, x: axes.hist(x[0]),
        lambda axes, x: axes.bar(x[0], x[1]),
        lambda axes, x: axes.contourf(x),
        lambda axes, x: axes.pcolormesh(x),
        lambda axes, x: axes.quiver(x, x),
        lambda axes, x: axes.boxplot(x),
        lambda axes, x: axes.errorbar(x[0], x[1], x[2]),
        lambda axes, x: axes.fill_between(x[0], x[1], x[2]),
        lambda axes, x: axes.axhline(x[0, 0]),
    ],
)
def test_matplotlib_draws_the_same_picture(draw):
    figures = pytest.importorskip("matplotlib.figure")
    agg = pytest.importorskip("matplotlib.backends.backend_agg")

    def picture(x):
        canvas = agg.FigureCanvasAgg(figures.Figure((1, 1)))
        draw(canvas.figure.add_axes((0, 0, 1, 1)), x)
        canvas.draw()
        return np.array(canvas.buffer_rgba())

    x = nbt.random.uniform(shape=(4, 5))
    x.attach_grad()
    assert_array_equal(picture(x), picture(x.numpy()))


def test_scikit_learn():
    pytest.importorskip("sklearn")
    from sklearn import decomposition, linear_model, metrics, model_selection, pipeline
    from sklearn.preprocessing import StandardScaler

    def study(x, y):
        train, test, known, wanted = model_selection.train_test_split(x, y, random_state=0)
        model = pipeline.make_pipeline(
            StandardScaler(), decomposition.PCA(3), linear_model.LogisticRegression()
        )
        guesses = model.fit(train, known).predict(test)
        return [
            metrics.accuracy_score(wanted, guesses),
            metrics.mean_squared_error(x[:, 0], x[:, 1]),
            *model_selection.cross_val_score(model, x, y, cv=3),
        ]

    x = nbt.random.normal(shape=(60, 4))
    y = (x[:, 0] > x[:, 1]).astype("int64")
    assert_allclose(study(x, y), study(x.numpy(), y.numpy()))

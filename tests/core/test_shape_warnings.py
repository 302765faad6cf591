import inspect
import warnings

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.core import shape_warnings
from nbtensor.graph.errors import ShapeWarning

pytestmark = pytest.mark.filterwarnings("error::nbtensor.graph.errors.ShapeWarning")


@pytest.fixture(autouse=True)
def _afresh():
    shape_warnings.switch(True)
    yield
    shape_warnings.switch(True)


def attached(*shape):
    x = nbt.ones(shape)
    x.attach_grad()
    return x


def warned(function, *arguments):
    with warnings.catch_warnings(record=True) as caught, nbt.record():
        warnings.simplefilter("always")
        function(*arguments)
    return [each for each in caught if each.category is ShapeWarning]


def line_of(function):
    return inspect.getsourcelines(function)[1]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda p, y: nbt.subtract(p, y),
        lambda p, y: p - y,
        lambda p, y: y / p,
        lambda p, y: p - y.numpy(),
        lambda p, y: y.numpy() * p,
        lambda p, y: p - y.astype(nbt.int64),
        lambda p, y: p == y,
        lambda p, y: nbt.maximum(y, p),
        lambda p, y: nbt.where(y > 0, p, 0),
    ],
)
def test_a_column_against_a_vector_warns_once_at_the_users_line(mistake):
    (warning,) = warned(mistake, attached(4, 1), nbt.ones(4))
    assert (warning.filename, warning.lineno) == (__file__, line_of(mistake))
    assert "broadcast to (4, 4)" in str(warning.message)
    assert not warned(mistake, attached(5, 1), nbt.ones(5))


@pytest.mark.parametrize(
    "fine",
    [
        lambda p, y: nbt.subtract(p, y[:, None]),
        lambda p, y: nbt.subtract(p, y[None]),
        lambda p, y: nbt.subtract(y[:, None], y),
        lambda p, y: nbt.subtract(p, y[:3]),
        lambda p, y: nbt.subtract(p[:1], y[:1]),
        lambda p, y: nbt.add(nbt.ones((4, 4)), y),
        lambda p, y: nbt.outer(p[:, 0], y),
        lambda p, y: nbt.one_hot(nbt.arange(4), 4),
        lambda p, y: nn.cross_entropy(attached(4, 4), nbt.arange(4), label_smoothing=0.1),
    ],
)
def test_broadcasts_that_are_meant_are_silent(fine):
    assert not warned(fine, attached(4, 1), nbt.ones(4))


def test_nothing_warns_outside_recording():
    assert nbt.subtract(attached(4, 1), nbt.ones(4)).shape == (4, 4)


def test_the_softmax_is_blamed_rather_than_the_loss():
    def model(z):
        return nbt.log(nn.softmax(z, axis=0) + 1e-9)

    (warning,) = warned(lambda: nn.nll_loss(model(attached(4, 3)), nbt.zeros(4, nbt.int64)))
    assert warning.lineno == line_of(model) + 1
    assert "axis 0 of shape (4, 3), the batch axis, and feeds nll_loss" in str(warning.message)


@pytest.mark.parametrize(
    ("count", "loss"),
    [
        (1, lambda z, y: nn.cross_entropy(nn.softmax(z, 0), y)),
        (1, lambda z, y: nn.nll_loss(nn.log_softmax(z[:1], 0), y[:1])),
        (1, lambda z, y: nn.binary_cross_entropy(nn.softmax(z, 0), nbt.ones((3, 3)))),
        (0, lambda z, y: nn.nll_loss(nn.log_softmax(z), y)),
        (0, lambda z, y: nn.nll_loss(nn.log_softmax(z[0], 0), y[0])),
        (0, lambda z, y: nn.nll_loss(nn.log_softmax(z, 0).T, y)),
        (0, lambda z, y: nn.cross_entropy(nn.softmax(z, 0) @ z, y)),
        (0, lambda z, y: nn.mse_loss(nn.softmax(z, 0), z)),
    ],
)
def test_only_a_softmax_across_the_samples_of_a_classification_warns(count, loss):
    assert len(warned(loss, attached(3, 3), nbt.zeros(3, nbt.int64))) == count


def test_they_can_be_switched_off_or_made_errors():
    def mistake():
        with nbt.record():
            return attached(4, 1) - np.ones(4)

    for _ in range(2):  # an error does not count as the line's one warning
        with pytest.raises(ShapeWarning):
            mistake()
    shape_warnings.switch(False)
    assert not warned(mistake)


def fit(model, y, loss, compile):
    sgd = optim.SGD(model.parameters(), lr=0.01)
    data = (np.ones((10, 2)), y)
    options = {"epochs": 3, "batch_size": 4, "live": False, "compile": compile}
    return nbt.fit(model, data, loss=loss, optimizer=sgd, **options)


def test_both_fire_once_under_fit_which_stays_compiled():
    regression = (nn.Linear(2, 1), np.ones(10), lambda p, y: ((p - y) ** 2).mean())
    net = nn.Sequential(nn.Linear(2, 3), nn.LogSoftmax(0))
    for problem in (regression, (net, np.zeros(10, int), nn.nll_loss)):
        with pytest.warns(ShapeWarning) as caught:
            run = fit(*problem, "auto")
        assert run.backend == "llvm"
        assert [each.filename for each in caught] == [__file__]

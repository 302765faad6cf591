"""The ops of network layers. The references are plain loops over the textbook formulas."""

import math

import numpy as np

from nbtensor import nn
from nbtensor.ops import activations, convolution, normalisation, pooling, recurrence
from op_cases import between, case, mask, positive, real, whole

SLIDING = {"stride": (2, 1), "padding": ((1, 1), (0, 1)), "dilation": (1, 2)}
WINDOW = {"kernel": (3, 2), **SLIDING}
SIZE, STOPS = (5, 4), (3, 3)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def reads():
    """For WINDOW on an image of SIZE: each (place in the window, stop, pixel) off the padding."""
    for i, j, row, column in np.ndindex(3, 2, *STOPS):
        pixel = (2 * row + i - 1, column + 2 * j)
        if 0 <= pixel[0] < SIZE[0] and pixel[1] < SIZE[1]:
            yield (i, j), (row, column), pixel


def incidence(dtype):
    """1 where a place in the window, at a stop, reads a pixel."""
    table = np.zeros((3, 2, *STOPS, *SIZE), dtype)
    for place, stop, pixel in reads():
        table[(*place, *stop, *pixel)] = 1
    return table


def halves(x, axis):
    return x.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :])


def conv(x, w, b):
    y = np.einsum("ngchw,gocij,ijrshw->ngors", halves(x, 1), halves(w, 0), incidence(x.dtype))
    return y.reshape(len(x), -1, *STOPS) + b[:, None, None]


def conv_transpose(y, w, b):
    x = np.einsum("ngors,gocij,ijrshw->ngchw", halves(y, 1), halves(w, 0), incidence(y.dtype))
    return x.reshape(len(y), -1, *SIZE) + b[:, None, None]


def conv_weight(x, y):
    w = np.einsum("ngchw,ngors,ijrshw->gocij", halves(x, 1), halves(y, 1), incidence(x.dtype))
    return w.reshape(y.shape[1], -1, 3, 2)


def unfold(x, fill=0):
    places = np.full((3, 2, len(x), *STOPS), fill, x.dtype)
    for place, stop, pixel in reads():
        places[(*place, slice(None), *stop)] = x[(slice(None), *pixel)]
    return places.reshape(6, len(x), *STOPS)


def fold(places):
    return np.einsum("ijnrs,ijrshw->nhw", places.reshape(3, 2, -1, *STOPS), incidence(places.dtype))


def rnn(activation):
    def run(drive, w, h):
        hs = [h := activation(x + h @ w.T) for x in drive]
        return np.stack(hs), h

    return run


def gru(drive, w, h, b):
    hs = []
    for x in drive:
        (xr, xz, xn), (hr, hz, hn) = np.split(x, 3, 1), np.split(h @ w.T + b, 3, 1)
        z = sigmoid(xz + hz)
        hs.append(h := (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * h)
    return np.stack(hs), h


def lstm(drive, w, h, c):
    hs, cs, sums = [], [], []
    for x in drive:
        sums.append(x + h @ w.T)
        i, f, g, o = np.split(sums[-1], 4, 1)
        cs.append(c := sigmoid(f) * c + sigmoid(i) * np.tanh(g))
        hs.append(h := sigmoid(o) * np.tanh(c))
    return np.stack(hs), np.stack(cs), np.stack(sums)


def gelu(x):
    return x * (1 + np.vectorize(math.erf, [x.dtype])(x / math.sqrt(2))) / 2


def huber(x, t):
    return np.where(abs(x - t) < 0.7, (x - t) ** 2 / 2, 0.7 * (abs(x - t) - 0.35))


def layer_norm(x, w, b):
    spread = np.sqrt(x.var((1, 2), keepdims=True) + 1e-5)
    return (x - x.mean((1, 2), keepdims=True)) / spread * w + b


def batch_norm(x, centre, variance, w, b):
    return ((x.mT - centre) / np.sqrt(variance + 0.1) * w + b).mT


def with_settings(function, **settings):
    return lambda *operands: function(*operands, **settings)


X, WEIGHT, Y = real(2, 4, *SIZE), real(6, 2, 3, 2), real(2, 6, *STOPS)
PLANES, MATRIX = real(2, *SIZE), real(3, 5)

CASES = [
    case("masked", activations.masked, lambda c, x: np.where(c, x, 0), mask(3, 1), real(2, 1, 5)),
    case("elu", lambda x: nn.elu(x, 2), lambda x: np.where(x > 0, x, 2 * np.expm1(x)), MATRIX),
    case("hardtanh", nn.hardtanh, lambda x: x.clip(-1, 1), MATRIX),
    case("silu", nn.silu, lambda x: x * sigmoid(x), MATRIX),
    case("mish", nn.mish, lambda x: x * np.tanh(np.logaddexp(x, 0)), MATRIX),
    case("gelu", nn.gelu, gelu, MATRIX),
    case(
        "gelu_tanh",
        lambda x: nn.gelu(x, "tanh"),
        lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
        MATRIX,
    ),
    case(
        "huber_loss",
        with_settings(nn.huber_loss, reduction="none", delta=0.7),
        huber,
        *[MATRIX] * 2,
    ),
    case(
        "kl_div",
        with_settings(nn.kl_div, reduction="none"),
        lambda x, t: t * (np.log(t) - x),
        MATRIX,
        positive(3, 5),
    ),
    case(
        "binary_cross_entropy",
        with_settings(nn.binary_cross_entropy, reduction="none"),
        lambda p, t: -t * np.log(p) - (1 - t) * np.log(1 - p),
        *[between(0.1, 0.9, 3, 5)] * 2,
    ),
    case("embedding", nn.embedding, lambda ids, table: table[ids], whole(0, 3, 2, 4), MATRIX),
    case(
        "conv2d", with_settings(convolution.conv2d, groups=2, **SLIDING), conv, X, WEIGHT, real(6)
    ),
    case(
        "conv_transpose2d",
        with_settings(convolution.conv_transpose2d, size=SIZE, groups=2, **SLIDING),
        conv_transpose,
        *(Y, WEIGHT, real(4)),
    ),
    case(
        "conv2d_weight",
        with_settings(convolution.conv2d_weight, groups=2, **WINDOW),
        conv_weight,
        X,
        Y,
    ),
    case("unfold", with_settings(pooling.unfold, **WINDOW), unfold, PLANES),
    case("fold", with_settings(pooling.fold, size=SIZE, **WINDOW), fold, real(6, 2, *STOPS)),
    case(
        "avg_pool2d",
        with_settings(pooling.avg_pool2d, **WINDOW),
        lambda x: unfold(x).mean(0),
        PLANES,
    ),
    case(
        "max_pool2d",
        lambda x: pooling.max_pool2d(x, **WINDOW) ** 2,  # squared, to have a second derivative
        lambda x: unfold(x, -np.inf).max(0) ** 2,
        PLANES,
    ),
    case(
        "max_pool2d_winners",
        lambda x: pooling.max_pool2d_winners(x, pooling.max_pool2d(x, **WINDOW), **WINDOW),
        lambda x: np.arange(6).reshape(6, 1, 1, 1) == unfold(x, -np.inf).argmax(0),
        lambda rng: rng.integers(-2, 1, (2, *SIZE)).astype(float),
    ),
    case(
        "layer_norm",
        lambda x, w, b: nn.layer_norm(x, (3, 5), w, b),
        layer_norm,
        *(real(2, 3, 5), MATRIX, MATRIX),
    ),
    case(
        "moments",
        with_settings(normalisation.moments, axes=(0, 2)),
        lambda x: (x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)),
        real(2, 3, 5),
    ),
    case(
        "batch_norm",
        with_settings(normalisation.batch_norm, eps=0.1),
        batch_norm,
        *(real(2, 3, 5), real(3), positive(3), real(3), real(3)),
    ),
    *(
        case(
            "rnn",
            with_settings(recurrence.rnn, nonlinearity=name),
            rnn(activation),
            *(real(4, 2, 3), real(3, 3), real(2, 3)),
        )
        for name, activation in [("tanh", np.tanh), ("relu", lambda x: np.maximum(x, 0))]
    ),
    case("gru", recurrence.gru, gru, real(4, 2, 9), real(9, 3), real(2, 3), real(9)),
    case("lstm", recurrence.lstm, lstm, real(4, 2, 12), real(12, 3), real(2, 3), real(2, 3)),
]

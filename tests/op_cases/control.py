import numpy as np

import nbtensor as nbt
from nbtensor.transforms.control import functions
from op_cases import case, real


def as_op(function):
    """Tensors with values would take Python's own loop. These cases are about the op."""

    def call(*inputs):
        before, functions._has_values = functions._has_values, lambda *tensors: False
        try:
            return function(*inputs)
        finally:
            functions._has_values = before

    return call


def recur(h, xs, w, b, reverse):
    def step(carry, x):
        h = nbt.tanh(carry[0] @ w + x + b)
        return (h, carry[1] + (h * h).sum()), h * x

    (h, total), ys = nbt.scan(step, (h, 0.0), xs, reverse=reverse)
    return h, total, ys


def recur_by_hand(h, xs, w, b, reverse):
    total, ys = h.dtype.type(0), np.empty_like(xs)
    for t in range(len(xs))[:: -1 if reverse else 1]:
        h = np.tanh(h @ w + xs[t] + b)
        total, ys[t] = total + (h * h).sum(), h * xs[t]
    return h, total, ys


def choose(x, w, sign):
    flag = (x * x).sum() * sign > 0
    return nbt.cond(flag, lambda x: (nbt.sin(x @ w), x), lambda x: (x * x, w[0] * x), x)


def choose_by_hand(x, w, sign):
    return (np.sin(x @ w), x) if sign > 0 else (x * x, w[0] * x)


def doubled(x):
    return nbt.while_loop(lambda c: abs(c[0]).sum() < 50, lambda c: (c[0] * 2, c[1] + 1), (x, 0))


def doubled_by_hand(x):
    count = 0
    while abs(x).sum() < 50:
        x, count = x * 2, count + 1
    return x, np.int64(count)


CASES = [
    *(
        case(
            "scan",
            as_op(lambda *inputs, back=back: recur(*inputs, back)),
            lambda *inputs, back=back: recur_by_hand(*inputs, back),
            *(real(rows, 4), real(3, rows, 4), real(4, 4), real(4)),
        )
        for rows, back in ((2, False), (3, True))
    ),
    *(
        case(
            "cond",
            as_op(lambda x, w, sign=sign: choose(x, w, sign)),
            lambda x, w, sign=sign: choose_by_hand(x, w, sign),
            *(real(2, 3), real(3, 3)),
        )
        for sign in (1, -1)
    ),
    case("while_loop", as_op(doubled), doubled_by_hand, real(3), smooth=False),
]

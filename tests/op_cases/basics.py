import math
import operator

import numpy as np

import nbtensor as nbt
from nbtensor import nn
from nbtensor.ops import activations, indexing, movement, random, sources
from op_cases import between, case, mask, positive, real, whole


def log_softmax(x, axis=-1):
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def picked(x, labels):
    return np.take_along_axis(x, labels[..., None], -1)[..., 0]


def written(key):
    def write(x, value):
        out = x * 1
        out[key] = value
        return out

    return write


def each(loss):
    return lambda prediction, target: loss(prediction, target, reduction="none")


def hashed(x, rounds, bits):
    for shift, factor in rounds:
        x = (x ^ x >> shift) * factor % 2**bits
    return x


def key_of(seed, draw):
    base = hashed((int(seed) + random.GOLDEN) % 2**64, random.MIX64, 64)
    return np.uint64(hashed((base + int(draw) * random.GOLDEN) % 2**64, random.MIX64, 64))


def uniform_of(key):
    high, low = divmod(int(key), 2**32)
    first = [hashed((low + i) % 2**32, random.MIX32, 32) for i in range(35)]
    words = [hashed(x ^ high, random.MIX32, 32) for x in first]
    return np.array([(word >> 8) / 2**24 for word in words], np.float32).reshape(5, 7)


def key(rng):
    return rng.integers(0, 2**64, dtype=np.uint64)


def top_two(x):
    places = np.argsort(-x, axis=0)[:2]
    return np.take_along_axis(x, places, 0), places


BINARY = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
BITWISE = {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}
MATMUL = [
    ((3, 5), (5, 2)),
    ((5,), (5,)),
    ((5,), (2, 5, 3)),
    ((2, 3, 5), (5,)),
    ((2, 1, 3, 5), (4, 5, 2)),
]
ROWS, COLUMNS = [2, 0, 2, -1], [1, 3, 1, 0]

CASES = [
    *(case(name, f, None, positive(3, 1), positive(2, 1, 5)) for name, f in BINARY.items()),
    *(
        case(name, f, None, whole(-9, 9, 19), whole(1, 4, 19))
        for name, f in BINARY.items()
        if name != "divide"
    ),
    *(case(name, f, None, mask(3, 5), mask(5)) for name, f in BITWISE.items()),
    *(case(name, f, None, whole(-9, 9, 7), whole(0, 9, 7)) for name, f in BITWISE.items()),
    *(
        case(name, getattr(nbt, name), getattr(np, name), real(3, 5))
        for name in ("exp", "sin", "cos", "tanh", "abs", "sign", "isnan", "isfinite")
    ),
    *(
        case(name, getattr(nbt, name), getattr(np, name), positive(3, 5))
        for name in ("log", "log1p", "sqrt")
    ),
    *(
        case(name, getattr(nbt, name), getattr(np, name), real(3, 5), real(5))
        for name in ("maximum", "minimum")
    ),
    *(
        case(name, operator.methodcaller(name, axis, keepdims=keep), None, real(3, 4, 5))
        for name in ("sum", "mean", "max", "min", "argmax", "argmin")
        for axis, keep in ((None, False), (1, True), (-1, False), ((0, 2), False))
        if not (name.startswith("arg") and axis == (0, 2))
    ),
    *(case("matmul", operator.matmul, None, real(*a), real(*b)) for a, b in MATMUL),
    case("power", lambda x: x**3 + 2**x + x**0, None, real(5)),
    case("expm1", nbt.expm1, np.expm1, real(3, 5)),
    case("erf", nbt.erf, lambda x: np.vectorize(math.erf)(x).astype(x.dtype), between(-3, 3, 25)),
    case("negative", operator.neg, None, real(5)),
    case("invert", operator.invert, None, mask(5)),
    case("invert", operator.invert, None, whole(-9, 9, 5)),
    case("where", nbt.where, np.where, mask(3, 1), real(5), real(3, 5)),
    case("astype", lambda x: x.astype("float64"), None, whole(0, 9, 5)),
    case("astype", lambda x: x.astype("int32"), None, between(-9, 9, 5)),
    case("astype", lambda x: x.astype("float16").astype(x.dtype), None, real(5), smooth=False),
    case("copy", lambda x: x.T.copy(), None, real(3, 5)),
    case("detach", lambda x: x.detach(), np.copy, real(5), smooth=False),
    case(
        "to_device",
        lambda x: movement.to_device(x, source=x.device, device=x.device),
        np.copy,
        real(5),
    ),
    case("relu", nn.relu, lambda x: x * (x > 0), real(3, 5)),
    case("leaky_relu", nn.leaky_relu, lambda x: np.maximum(x, 0.01 * x), real(3, 5)),
    case("sigmoid", nn.sigmoid, sigmoid, real(3, 5)),
    case("softplus", nn.softplus, lambda x: np.logaddexp(x, 0), real(3, 5)),
    case("softmax", nn.softmax, lambda x: np.exp(log_softmax(x)), real(2, 3, 5)),
    case("log_softmax", lambda x: nn.log_softmax(x, 0), lambda x: log_softmax(x, 0), real(3, 5)),
    case(
        "dropout",
        lambda x, noise: activations.dropout(x, noise, p=0.25),
        lambda x, noise: x * (noise >= 0.25) / 0.75,
        real(3, 5),
        between(0, 1, 3, 5),
    ),
    case("reshape", lambda x: x.reshape(5, -1), None, real(2, 3, 5)),
    case("reshape", lambda x: x.T.reshape(-1), None, real(3, 5)),
    case("transpose", lambda x: x.transpose(1, 2, 0), None, real(2, 3, 5)),
    case(
        "broadcast_to",
        lambda x: nbt.broadcast_to(x, (2, 3, 5)),
        lambda x: np.broadcast_to(x, (2, 3, 5)),
        real(3, 1),
    ),
    case(
        "concat",
        lambda a, b: nbt.concat([a, b, a], 1),
        lambda a, b: np.concatenate([a, b, a], 1),
        real(3, 2),
        real(3, 5),
    ),
    case("linear", nn.linear, lambda x, w, b: x @ w.T + b, real(2, 3, 5), real(4, 5), real(4)),
    case("linear", nn.linear, lambda x, w: w @ x, real(5), real(4, 5)),
    case("index", lambda x: x[1, None, ::-2, 1:4], None, real(2, 3, 5)),
    case("index", lambda x: x[0] * x[1] + x.sum(0), None, real(2, 5)),
    case("put", written(np.s_[1:, ::2]), None, real(3, 5), real(3)),
    case("in_range", lambda x, i: x[i], None, real(4, 3), whole(-4, 4, 2, 5)),
    case("gather", lambda x: x[:, ROWS, COLUMNS], None, real(2, 4, 5)),
    case(
        "scatter_add",
        lambda x, w: nbt.grad(lambda x: x[ROWS] * w)(x),
        lambda x, w: np.eye(4, dtype=w.dtype)[ROWS].T @ w,
        real(4, 3),
        real(4, 3),
    ),
    case("scatter", written(np.s_[ROWS, 1:]), None, real(4, 3), real(4, 2)),
    case("topk", lambda x: nbt.topk(x, 2, axis=0), top_two, real(5, 3)),
    case("pick", lambda x: nbt.topk(x, 1)[0], lambda x: x.max(keepdims=True), real(5)),
    case("mse_loss", each(nn.mse_loss), lambda a, b: (a - b) ** 2, real(3, 5), real(3, 5)),
    case("l1_loss", each(nn.l1_loss), lambda a, b: abs(a - b), real(3, 5), real(3, 5)),
    case(
        "binary_cross_entropy_with_logits",
        each(nn.binary_cross_entropy_with_logits),
        lambda z, t: -t * np.log(sigmoid(z)) - (1 - t) * np.log(sigmoid(-z)),
        real(3, 5),
        between(0, 1, 3, 5),
    ),
    case("nll_loss", each(nn.nll_loss), lambda x, t: -picked(x, t), real(3, 5), whole(0, 5, 3)),
    case("nll_loss", each(nn.nll_loss), lambda x, t: -(x * t).sum(-1), real(5), positive(5)),
    case(
        "cross_entropy",
        each(nn.cross_entropy),
        lambda x, t: -picked(log_softmax(x), t),
        real(2, 3, 5),
        whole(0, 5, 2, 3),
    ),
    case(
        "cross_entropy",
        each(nn.cross_entropy),
        lambda x, t: -(log_softmax(x) * t).sum(-1),
        real(3, 5),
        positive(3, 5),
    ),
    case(
        "labels",
        lambda t: indexing.labels(t, classes=5),
        lambda t: t.astype(np.int64),
        lambda rng: rng.integers(0, 5, 7).astype(np.uint8),
    ),
    case(
        "refuse",
        lambda t: indexing.refuse(t > 9, message="too large"),
        lambda t: t > 9,
        whole(0, 5, 7),
    ),
    case(
        "positions",
        lambda x: sources.positions(x, shape=(3, 5)),
        lambda x: np.arange(15).reshape(3, 5),
        real(1),
    ),
    case("random_key", random.random_key, key_of, key, key),
    case("uniform", lambda k: random.uniform(k, shape=(5, 7), dtype=nbt.float32), uniform_of, key),
]

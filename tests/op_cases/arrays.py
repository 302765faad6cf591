import operator

import numpy as np

import nbtensor as nbt
from nbtensor import ops
from op_cases import between, case, mask, positive, real, whole

ops.load_all()  # so that the table's tests see the families that load on first use

IDS = np.array([3, 0, 3, 1, 0, 3])


def alike(op, name, *inputs, smooth=True, **settings):
    """A function that has NumPy's name and meaning."""
    ours, numpys = getattr(nbt, name), getattr(np, name)
    return case(
        op,
        lambda *x: ours(*x, **settings),
        lambda *x: numpys(*x, **settings),
        *inputs,
        smooth=smooth,
    )


def written_once(op, function, *inputs, smooth=True):
    """`function` takes the library first."""
    return case(
        op, lambda *x: function(nbt, *x), lambda *x: function(np, *x), *inputs, smooth=smooth
    )


def with_zeros(rng):
    x = rng.normal(size=(3, 6))
    x[0, 2] = x[1, [0, 4]] = 0
    return x


def by_segment(reduce):
    def reference(x):
        return np.stack([reduce(x[i == IDS], 0) if i in IDS else 0 * x[0] for i in range(5)])

    return reference


def einsum(op, subscripts, *shapes):
    inputs = [real(*shape) for shape in shapes]
    return written_once(op, lambda xp, *x: xp.einsum(subscripts, *x), *inputs)


CASES = [
    *(alike(name, name, real(3, 5)) for name in ("sinh", "cosh", "isinf", "signbit")),
    *(alike(name, name, between(-9, 9, 7)) for name in ("floor", "ceil", "trunc")),
    *(alike(name, name, positive(3, 5)) for name in ("log2", "log10")),
    *(
        alike(f"arc{name}", f"a{name}", between(-0.9, 0.9, 7))
        for name in ("sin", "cos", "tan", "sinh", "tanh")
    ),
    *(
        alike(name, name, real(3, 5), real(5))
        for name in ("hypot", "logaddexp", "copysign", "nextafter")
    ),
    alike("tan", "tan", between(-1, 1, 7)),
    alike("arccosh", "acosh", between(1.2, 4, 7)),
    alike("arctan2", "atan2", real(3, 5), real(5)),
    alike("round", "round", between(-9, 9, 7), decimals=1),
    alike("clip", "clip", real(4, 5), between(-1, 0, 5), between(0, 1, 4, 1)),
    alike("clip", "clip", real(4, 5), real(5), real(4, 1)),  # some bounds cross
    alike("clip", "clip", whole(-9, 9, 7), min=-2),
    case("left_shift", operator.lshift, None, whole(-9, 9, 7), whole(0, 5, 7)),
    case("right_shift", operator.rshift, None, whole(-99, 99, 7), whole(0, 5, 7)),
    alike("bitwise_xor", "logical_xor", mask(3, 5), whole(0, 3, 5)),
    case("real", lambda a, b: ((a + 1j * b) ** 2).real, None, real(5), real(5)),
    case("imag", lambda a, b: ((a + 1j * b) ** 2).imag, None, real(5), real(5)),
    case("conjugate", lambda a, b: ((a + 1j * b).conj() ** 2).imag, None, real(5), real(5)),
    # Statistics
    case(
        "logsumexp",
        lambda x: nbt.logsumexp(x, (0, 2)),
        lambda x: np.log(np.exp(x).sum((0, 2))),
        real(3, 4, 5),
    ),
    alike("norm_of_deviations", "std", real(3, 4, 5), axis=(0, 2), ddof=1),
    alike("squared_deviations", "var", real(3, 5), axis=1, keepdims=True),
    alike("prod", "prod", with_zeros, axis=1),
    alike("prod", "prod", real(2, 3, 2), axis=(0, 2), keepdims=True),
    alike("prod", "prod", whole(-3, 4, 5)),
    alike("cumsum", "cumsum", real(3, 5)),
    alike("cumsum", "cumulative_sum", real(3, 5), axis=0, include_initial=True),
    alike("cumprod", "cumprod", with_zeros, axis=1),
    alike("cumprod", "cumulative_prod", real(1, 3), axis=0),
    alike("subtract", "diff", real(3, 5), n=2, axis=1),
    alike("sort", "median", real(3, 6), axis=1),
    # Sorting and picking
    alike("sort", "sort", real(5, 3), axis=0),
    case("sort", lambda x: nbt.sort(x, descending=True), lambda x: -np.sort(-x), real(3, 5)),
    alike("argsort", "argsort", whole(0, 3, 2, 40), stable=True),
    case(
        "argsort",
        lambda x: nbt.argsort(x, descending=True),
        lambda x: np.argsort(-x, stable=True),
        whole(0, 3, 40),
    ),
    written_once(
        "searchsorted", lambda xp, a, b: xp.searchsorted(xp.sort(a), b), real(7), real(2, 3)
    ),
    alike("isin", "isin", whole(0, 9, 3, 5), whole(0, 9, 4)),
    alike("gather", "take", real(3, 5), whole(-5, 5, 2, 4), axis=1),
    alike("gather", "take_along_axis", real(3, 1, 5), whole(-5, 5, 1, 2, 7), axis=-1),
    case(
        "group_ids",
        lambda t: nbt.one_hot(t, 5),
        lambda t: np.eye(5, dtype=np.float32)[t],
        whole(0, 5, 2, 3),
    ),
    case("scatter_add", lambda x: nbt.segment_sum(x, IDS, 5), by_segment(np.sum), real(6, 2)),
    case("scatter_add", lambda x: nbt.segment_mean(x, IDS, 5), by_segment(np.mean), real(6, 2)),
    case("segment_max", lambda x: nbt.segment_max(x, IDS, 5), by_segment(np.max), real(6, 2)),
    case("segment_min", lambda x: nbt.segment_min(x, IDS, 5), by_segment(np.min), real(6)),
    # Rearranging
    written_once("put", lambda xp, x: xp.pad(x, ((1, 2), (0, 3)), constant_values=7), real(3, 4)),
    written_once("concat", lambda xp, x: xp.pad(x, 1, constant_values=(1, 2)), real(3, 4)),
    *(
        written_once("gather", lambda xp, x, mode=mode: xp.pad(x, (2, 5), mode), real(3, 4))
        for mode in ("edge", "reflect", "symmetric", "wrap")
    ),
    written_once("broadcast_to", lambda xp, x: xp.tile(x, (2, 1, 3)), real(3, 2)),
    written_once("broadcast_to", lambda xp, x: xp.repeat(x, 3, 0), real(3, 2)),
    written_once("gather", lambda xp, x: xp.repeat(x, [2, 0, 3], 0), real(3, 2)),
    written_once("concat", lambda xp, x: xp.roll(x, (1, -7), (0, 1)), real(3, 5)),
    written_once("index", lambda xp, x: xp.array_split(x, 3, 1), real(2, 7)),
    alike("index", "flip", real(3, 5), axis=1),
    alike("index", "unstack", real(3, 2), axis=1),
    alike("broadcast_to", "meshgrid", real(3), real(2), real(4)),
    alike("where", "triu", real(2, 3, 5), k=1),
    alike("gather", "diagonal", real(4, 2, 3), offset=-1, axis1=0, axis2=2),
    alike("scatter", "diag", real(3), k=-1),
    # Products
    alike("matmul", "tensordot", real(3, 4, 5), real(4, 2, 3), axes=([0, 1], [2, 0])),
    alike("matmul", "dot", real(2, 3), real(4, 3, 5)),
    alike("matmul", "vecdot", real(3, 1), real(2, 3, 4), axis=-2),
    alike("multiply", "outer", real(3), real(2, 2)),
    alike("multiply", "kron", real(3), real(2, 2)),
    einsum("matmul", "bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 2, 5)),
    einsum("matmul", "ij,kl,jk", (2, 3), (4, 5), (3, 4)),
    einsum("gather", "i...i,...->...", (3, 2, 3), (4, 1)),
]

"""More code that runs unchanged on PyTorch and on nbtensor: `lib` is the one or the other.

As in twin_cases.py, each function is compared in its results and in the gradients of its inputs.
"""

import numpy as np
from twin_cases import numbers

# Fourier transforms, as (name, whether the signal is complex, arguments), of shape (2, 3, 4).
TRANSFORMS = [
    *((name, True, ()) for name in ("fft", "ifft", "irfft", "hfft", "fft2", "ifft2", "irfft2")),
    *((name, True, ()) for name in ("fftn", "ifftn", "irfftn", "fftshift", "ifftshift")),
    *((name, False, ()) for name in ("fft", "rfft", "ihfft", "rfft2", "rfftn")),
    *((name, True, (7, 1, "ortho")) for name in ("fft", "ifft", "irfft", "hfft")),
    *((name, True, (3, 2, "forward")) for name in ("fft", "ifft", "irfft", "hfft")),
    *((name, False, (7, 0, "forward")) for name in ("rfft", "ihfft")),
    *((name, True, ((-1, 5), (2, 0), "ortho")) for name in ("fftn", "irfftn")),
    ("rfftn", False, ((6, 3),)),
]


def transform(name, is_complex, arguments):
    def call(lib, a, b=None):
        y = getattr(lib.fft, name)(a + 1j * b if is_complex else a, *arguments)
        return (y.real, y.imag) if "complex" in str(y.dtype) else y

    return call, *[(2, 3, 4)] * (1 + is_complex)


def fourier_layer(lib, x, real, imag):
    modes = lib.einsum("bim,iom->bom", lib.fft.rfft(x)[..., :3], real + 1j * imag)
    return lib.fft.irfft(modes, x.shape[-1]), abs(modes), lib.exp(modes / abs(modes)).imag


def functional(name, *arguments):
    return lambda lib, *xs: getattr(getattr(lib.nn, "functional", lib.nn), name)(*xs, *arguments)


def normal(lib, a, b):
    return lib.distributions.Normal(a, lib.exp(b / 3))


def uniform(lib, a, b):
    return lib.distributions.Uniform(a - 7, 4 + lib.exp(b / 3))


def bernoulli(form):
    def make(lib, a, b):
        given = a + b if form == "logits" else (a + b + 7) / 14
        return lib.distributions.Bernoulli(**{form: given})

    return make


def categorical(form):
    def make(lib, a, b):
        return lib.distributions.Categorical(**{form: a + b + 7})

    return make


def multivariate(form):
    def make(lib, a, b):
        diagonal = lib.diag(lib.exp(a.reshape(-1, 3)[0] / 3))
        root = lib.tril(b[..., None] * b[..., None, :] / 9, -1) + diagonal
        matrix = root if form == "scale_tril" else root @ root.mT
        return lib.distributions.MultivariateNormal(a, **{form: matrix})

    return make


def described(make, values, *attributes):
    def call(lib, a, b, value):
        p = make(lib, a, b)
        return p.log_prob(value), p.entropy(), *(getattr(p, name) for name in attributes)

    return call, (2, 1, 3), (4, 3), values


def divergence(first, second, shape=(3,)):
    def call(lib, a, b, c, d):
        return lib.distributions.kl_divergence(first(lib, a, b), second(lib, c, d))

    return call, (2, 1, 3), (4, 3), shape, (3,)


def wider(lib, a, b):
    return lib.distributions.Uniform(a - 14, 11 + b)


MOMENTS, VALUES = ("mean", "variance", "stddev"), (2, 1, 1, 3)
MATRICES = ("covariance_matrix", "precision_matrix", "scale_tril")
FORMS = ("probs", "logits")
YES = (numbers("yes", VALUES) > 0) * 1.0
CLASSES = np.array([0, 2, 1, 1, 2, 0, 0, 2]).reshape(2, 1, 4)
WITH_ZEROS = np.array([[0.0, 0, 0], [1, -2, 3], [0, 1e-14, 0]])

# By name: the function, then the shapes or the values of its inputs.
FUNCTIONS = {
    **{
        f"{name} {is_complex} {args}": transform(name, is_complex, args)
        for name, is_complex, args in TRANSFORMS
    },
    "Fourier layer": (fourier_layer, (2, 3, 7), (3, 2, 3), (3, 2, 3)),
    "normalize": (functional("normalize"), (2, 3, 4)),
    "normalize 1": (functional("normalize", 1, -1), (2, 3, 4)),
    "normalize 3": (functional("normalize", 3, (0, 2)), (2, 3, 4)),
    "normalize zeros": (functional("normalize", 2, 1, 1e-3), WITH_ZEROS),
    "cosine": (functional("cosine_similarity"), (2, 3, 4), (2, 3, 4)),
    "cosine of all pairs": (functional("cosine_similarity", -1), (3, 1, 4), (2, 4)),
    "cosine with a stretched vector": (functional("cosine_similarity", 1), (3, 1), (3, 4)),
    "cosine of zeros": (functional("cosine_similarity", 1, 1e-3), WITH_ZEROS[:2], (2, 3)),
    "Normal": described(normal, VALUES, *MOMENTS),
    "Uniform": described(uniform, VALUES, *MOMENTS),
    **{
        f"{make.__name__} cdf": (
            lambda lib, a, b, x, make=make: make(lib, a, b).cdf(x),
            (3,),
            (3,),
            (2, 3),
        )
        for make in (normal, uniform)
    },
    **{f"Bernoulli {f}": described(bernoulli(f), YES, *MOMENTS, *FORMS) for f in FORMS},
    **{f"Categorical {f}": described(categorical(f), CLASSES, *FORMS) for f in FORMS},
    **{f"Multivariate {f}": described(multivariate(f), VALUES, *MOMENTS) for f in MATRICES},
    **{
        f"matrices from {f}": (
            lambda lib, a, b, f=f: [getattr(multivariate(f)(lib, a, b), name) for name in MATRICES],
            (3,),
            (3,),
        )
        for f in MATRICES
    },
    "KL Normal": divergence(normal, normal),
    "KL Uniform": divergence(uniform, wider),
    "KL Uniform Normal": divergence(uniform, normal),
    "KL Bernoulli": divergence(bernoulli("logits"), bernoulli("probs"), (2, 4, 3)),
    "KL Categorical": divergence(categorical("probs"), categorical("logits")),
    "KL Multivariate": divergence(multivariate("scale_tril"), multivariate("covariance_matrix")),
    "KL precision": divergence(multivariate("covariance_matrix"), multivariate("precision_matrix")),
}


def inputs_of(name):
    _, *inputs = FUNCTIONS[name]
    return [
        3 * numbers(f"input {i}", x) if isinstance(x, tuple) else x for i, x in enumerate(inputs)
    ]


# L-BFGS. With `max_eval` out of the way, both libraries give a line search as many tries.
LBFGS_STEPS = 3
SEARCH = {"line_search_fn": "strong_wolfe", "max_iter": 5, "max_eval": 200}
LBFGS = {
    "search": SEARCH,
    "short history": SEARCH | {"history_size": 2},
    "long first try": SEARCH | {"lr": 30},
    "short first try": SEARCH | {"lr": 0.001},
    "no search": {"line_search_fn": None, "lr": 0.2, "max_iter": 4},
}


def curve_net(nn):
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))


def curve():
    x = 2 * numbers("curve", (12, 2))
    return x, np.sin(x[:, :1] * x[:, 1:])


# ReduceLROnPlateau's settings. Ours are the same, but for `gamma` in the place of `factor`.
SCORES = (2 + np.exp(-np.arange(70) / 6) + numbers("scores", (70,)) / 8).tolist()
SCORES[20] = float("nan")
PLATEAUS = {
    "default": {},
    "impatient": {"patience": 0, "factor": 0.8, "cooldown": 2},
    "floor": {"patience": 1, "factor": 0.5, "min_lr": 0.02, "threshold": 0.03},
    "max": {"mode": "max", "patience": 3, "factor": 0.5, "cooldown": 1},
    "abs": {"patience": 2, "factor": 0.7, "threshold": 0.1, "threshold_mode": "abs"},
}

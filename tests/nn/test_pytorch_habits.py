"""What someone who is used to PyTorch will try: it works, or the error says what to write."""

import inspect
import math
import re
from importlib import import_module
from operator import attrgetter

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.core import name_hints
from nbtensor.core.methods import Methods
from nbtensor.graph.errors import GradientError, ShapeError

X = [[-2.0, 3.0]]


@pytest.mark.parametrize("name", name_hints.METHODS)
def test_a_method_of_pytorchs_names_ours(name):
    x = nbt.tensor(X)
    with pytest.raises(AttributeError, match=re.escape(name_hints.METHODS[name])):
        getattr(x, name)
    assert name not in dir(x)


def test_every_spelling_that_is_offered_exists():
    names = {"x": nbt.tensor(X), "nbt": nbt, "nn": nn, "optim": optim}
    for table in [name_hints.METHODS, *name_hints.BY_MODULE.values()]:
        for owner, path in re.findall(r"\b(x|nbt|nn|optim)\.([\w.]+)", " ".join(table.values())):
            attrgetter(path)(names[owner])


@pytest.mark.parametrize("module", name_hints.BY_MODULE)
def test_a_name_from_another_library_names_ours(module):
    for name, ours in name_hints.BY_MODULE[module].items():
        with pytest.raises(AttributeError, match=re.escape(ours)):
            getattr(import_module(module), name)
    with pytest.raises(AttributeError, match=r"has no attribute 'nothing'$"):
        import_module(module).nothing  # noqa: B018


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        (lambda: nbt.cat, AttributeError, "nbt.concat"),
        (lambda: nbt.ones(2).size(0), TypeError, "x.shape[0] for x.size(0)"),
        (lambda: nbt.jit(lambda x: x.size())(nbt.ones(2)), TypeError, "x.shape, here (2,)"),
        (lambda: nbt.ones(2).sum(dim=0, keepdim=True), TypeError, "axis= for dim=. Use keepdims="),
        (lambda: nbt.ones(2).std(unbiased=True), TypeError, "correction=1"),
        (lambda: nbt.ones((2, 2)).flatten(start_dim=1), TypeError, "start_axis= for"),
        (lambda: nbt.triu(X, diagonal=1), TypeError, "k= for diagonal="),
        (lambda: nbt.linalg.norm(X, p=1), TypeError, "ord= for p="),
        (lambda: nbt.fft.fftn(X, dim=(0,)), TypeError, "axes= for dim="),
        (lambda: nbt.tensor(X, requires_grad=True), TypeError, "attach_grad()"),
        (lambda: nbt.ones(1).backward(create_graph=True), TypeError, "nbt.grad"),
        (lambda: optim.PlateauDecay(factor=0.5), TypeError, "PlateauDecay() got an unexpected"),
        (lambda: nbt.zeros(2, 3), TypeError, "zeros((2, 3))"),
        (lambda: nbt.zeros((2, 3, 4)).transpose(1, 2), ShapeError, "swapaxes"),
        (lambda: nbt.zeros(2).to(nbt.float64), TypeError, "astype"),
        (lambda: nbt.zeros(2).to(dtype=nbt.float64), TypeError, "astype"),
        (lambda: nbt.zeros((2, 3)).transpose(dim0=0, dim1=1), TypeError, "swapaxes"),
        (lambda: nbt.transpose(nbt.zeros((2, 3)), dim0=0, dim1=1), TypeError, "swapaxes"),
        (lambda: nbt.vmap(abs, in_dims=0), TypeError, "Use in_axes= for in_dims=."),
        (lambda: nn.functional_call(nn.ReLU(), {}, (X,)), TypeError, "(model, weights, x)"),
        (lambda: nbt.random.normal(size=3), TypeError, "Use shape= for size=."),
        (lambda: nbt.random.normal(mean=0, std=1), TypeError, "Use scale= for std=."),
        (lambda: nbt.random.randint(0, 5, size=3), TypeError, "Use shape= for size=."),
        (lambda: setattr(nn.Parameter(X), "data", 0), AttributeError, "x[...] = y"),
        (lambda: setattr(nbt.ones(1), "requires_grad", True), AttributeError, "x.attach_grad()"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "nn.Sequential(*layers)"),
        (lambda: optim.SGD(nn.Linear(1, 1).parameters), TypeError, "model.parameters()"),
    ],
)
def test_a_call_of_pytorchs_names_ours(call, error, advice):
    with pytest.raises(error, match=re.escape(advice)):
        call()


def taking_an_axis():
    """What PyTorch has too, and takes `dim` there."""
    ours_alone = ("cumulative_prod", "cumulative_sum")
    names = [
        f"nbt.{name}"
        for name in nbt.__all__
        if name in vars(nbt) or "arrays" in nbt._LAZY.get(name, "")
    ]
    names += [
        f"nbt.{m}.{name}" for m in ("nn", "linalg", "fft") for name in getattr(nbt, m).__all__
    ]
    for name in [*names, *(f"nbt.Tensor.{name}" for name in vars(Methods))]:
        function = attrgetter(name.removeprefix("nbt."))(nbt)
        if inspect.isfunction(function) and function.__name__ not in ours_alone:
            parameters = name_hints.signature_of(function).parameters
            if "axis" in parameters:
                yield function, sum(p.default is p.empty for p in parameters.values())


def test_dim_is_answered_wherever_there_is_an_axis():
    found = list(taking_an_axis())
    assert len(found) > 60
    for function, required in found:
        with pytest.raises(TypeError, match=rf"^{function.__name__}\(\) .* Use axis= for dim=\.$"):
            function(*[nbt.ones(2)] * required, dim=0)


def test_correct_calls_are_as_they_were():
    x = nbt.ones((2, 3))
    assert type(x.size) is int and x.size.bit_length() == 3 and max(x.size, 0) == 6
    with pytest.raises(TypeError, match=r"^sum\(\) got an unexpected keyword argument 'axle'\.$"):
        x.sum(axle=0)
    assert type(np.sum(x, initial=1)) is np.float32  # NumPy's own, as ours has no such keyword


def test_a_parameter_is_not_lost_by_assigning_over_it():
    layer = nn.Linear(2, 1)
    for value in (layer.weight - 1, np.zeros((1, 2))):
        with pytest.raises(TypeError, match=r"Linear\.weight is a parameter"):
            layer.weight = value
    layer.weight -= 1
    assert list(layer.state_dict()) == ["weight", "bias"]
    layer.bias = None
    del layer.weight
    layer.weight = nbt.tensor(X)
    assert layer.parameters() == []


@pytest.mark.parametrize(
    "function",
    [
        nn.leaky_relu,
        nn.elu,
        nn.hardtanh,
        nn.dropout,
        lambda x, s: nn.hardtanh(x, max_val=s),
        lambda x, s: nn.huber_loss(x, -x, delta=s),
        lambda x, s: nn.smooth_l1_loss(x, -x, beta=s),
        lambda x, s: nn.layer_norm(x, 2, eps=s),
        lambda x, s: nn.batch_norm(x, nbt.zeros(2), nbt.ones(2), training=False, eps=s),
    ],
)
def test_a_fixed_setting_does_not_drop_a_gradient(function):
    x, half = nbt.tensor(X), nbt.tensor(0.5)
    assert function(x, half).tolist() == function(x, 0.5).tolist()
    with pytest.raises(GradientError, match="fixed number"):
        nbt.grad(lambda s: function(x, s).sum())(half)


def test_softplus_learns_its_beta_from_one():
    assert nbt.gradcheck(nn.softplus, nbt.tensor(X), nbt.tensor(1.0))


def test_half_precision_takes_more_classes_than_it_can_count():
    classes = 70_000
    scores = nbt.zeros((1, classes), nbt.float16)
    for result in (
        nn.cross_entropy(scores, [0]),
        nbt.logsumexp(scores),
        -nn.log_softmax(scores)[0, 0],
        -nn.softmax(scores)[0, 0].log(),
    ):
        assert result.dtype == nbt.float16
        assert result.item() == pytest.approx(math.log(classes), rel=2e-3)


def test_tanh_is_among_the_layers_functions():
    assert nn.tanh(0.5).item() == pytest.approx(math.tanh(0.5))


def test_mean_takes_a_dtype():
    x = nbt.tensor([1.0, 2.0**-30])
    assert x.mean(dtype=nbt.float64).item() == 0.5 + 2.0**-31

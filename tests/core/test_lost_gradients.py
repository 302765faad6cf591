"""A gradient is kept, or the code that would drop it raises: eagerly, under jit and under fit."""

import cmath
import copy
import math
import pickle

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import mx, nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly")


def slope(function, way, compiles=True):
    """The derivative of function(w) + w, at 1."""
    w = nn.Parameter(1.0)

    def forward():
        return function(w) + w

    def step():
        with nbt.record():
            y = (nbt.jit(forward, strict=compiles) if way == "jit forward" else forward)()
        y.backward()

    if way == "fit":
        model = nn.Sequential(lambda x: x * 0 + forward())
        model.w, data = w, np.ones((1, 1), np.float32)
        options = {"loss": lambda out, _: out.sum(), "optimizer": optim.SGD([w], lr=1), "epochs": 1}
        nbt.fit(model, (data, data), compile=compiles or "auto", **options)
        return 1 - w.item()
    (nbt.jit(step, strict=compiles) if way == "jit step" else step)()
    return w.grad.item()


every_way = pytest.mark.parametrize("way", ["eager", "jit forward", "jit step", "fit"])


def attached(x):
    x.attach_grad()
    return x


# Python numbers and copies


@every_way
@pytest.mark.parametrize("convert", [float, math.exp, np.float64, lambda t: cmath.exp(t).real])
def test_an_unseen_conversion_to_a_number_is_refused(convert, way):
    with pytest.raises(nbt.GradientError, match=r"\.item\(\)"):
        slope(lambda w: convert(3 * w), way, compiles=False)


def test_a_write_to_a_numpy_array_is_refused():
    array = np.zeros(2)
    with nbt.record(), pytest.raises((ValueError, nbt.GradientError)) as caught:
        array[0] = nn.Parameter(1.0) * 3
    assert ".item()" in str(caught.value.__cause__ or caught.value)  # NumPy wraps the error


def test_a_number_may_be_taken_on_purpose_or_where_no_gradient_is_lost():
    with nbt.record():
        y = nn.Parameter(1.5) * 3
        assert (y.item(), float(y.detach()), int(y), f"{y:.1f}") == (4.5, 4.5, 4, "4.5")
        with nbt.pause():
            assert float(y) == 4.5
    assert float(y) == 4.5


@every_way
@pytest.mark.parametrize("duplicate", [copy.copy, lambda x: copy.deepcopy({"h": [x]})["h"][0]])
def test_a_copy_keeps_the_gradient_or_is_refused(duplicate, way):
    assert slope(lambda w: duplicate(3 * w) + duplicate(w[None]).sum(), way) == 5
    with pytest.raises(nbt.GradientError, match=r"x\.copy\(\).*nbt\.pause"):
        slope(duplicate, way, compiles=False)


def test_layers_are_still_copied_to_learn_apart():
    layer = nn.TransformerEncoderLayer(2, 1, 2)
    with nbt.record():
        encoder = nn.TransformerEncoder(layer, 2)
    with nbt.Graph() as g:
        twin = copy.deepcopy(layer)
    assert len(encoder.parameters()) == 2 * len(twin.parameters()) and not g.trainable_variables
    assert all(type(p) is nn.Parameter and p.requires_grad for p in twin.parameters())


# attach_grad


@every_way
@pytest.mark.parametrize(
    "part", [lambda h: h, lambda h: h[:1], lambda h: nbt.linalg.eigh(h[:1, None])[0]]
)
def test_attaching_keeps_the_history(part, way):
    def function(w):
        return (attached(part(w * nbt.tensor([3.0, 0.0]))) ** 2).sum()

    assert slope(function, way) == 19


@pytest.mark.parametrize("when", ["before", "between", "after"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_computed_tensor_gets_the_gradient_of_all_its_uses(when, compiled):
    w = nn.Parameter([1.0, 2.0])

    def step():
        with nbt.record():
            h = w * 3
            if when == "before":
                h.attach_grad()
            y = h[0] * 10 + h[1]
            if when == "between":
                h.attach_grad()
            y = y + h.sum()
        if when == "after":
            h.attach_grad()
        y.backward()
        return h.grad

    step = nbt.jit(step, strict=True) if compiled else step
    assert (step().tolist(), w.grad.tolist()) == ([11, 2], [33, 6])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_write_before_attaching_changes_neither_gradient(compiled):
    w = nn.Parameter([1.0, 2.0])

    def step():
        with nbt.record():
            h, twin = w * 3, nbt.zeros(2)
            h[0] = 0
            twin[...] = h
            y = (attached(h)[:] * 2).sum() + attached(twin).sum()
        y.backward()
        return h.grad, twin.grad

    grads = (nbt.jit(step, strict=True) if compiled else step)()
    assert [g.tolist() for g in (*grads, w.grad)] == [[3, 3], [1, 1], [0, 9]]


@pytest.mark.parametrize("style", ["argument", "captured", "returned", "attached inside"])
def test_the_history_crosses_a_compiled_call(style):
    w = nn.Parameter(1.0)
    back = nbt.jit(lambda x: (x * 5).backward())
    with nbt.record():
        back(nn.Parameter(0.0))  # compiled for a tensor with no history
        h = nbt.jit(lambda: attached(w * 3))() if style == "returned" else w * 3
        if style == "attached inside":
            nbt.jit(lambda x: attached(x) * 5)(h).backward()
        elif style == "returned":
            (h * 5).backward()
        elif style == "argument":
            back(attached(h))
        else:
            h.attach_grad()
            nbt.jit(lambda: (h * 5).backward())()
    assert (h.grad.item(), w.grad.item()) == (5, 15)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_history_that_is_used_up_is_left_behind(compiled):
    w = nn.Parameter(2.0)

    def step():
        with nbt.record():
            h = w * w
            (h * 1).backward()
            (attached(h) * w).backward()
        return h.grad

    assert ((nbt.jit(step) if compiled else step)().item(), w.grad.item()) == (2, 4)


def test_a_second_pass_cannot_skip_the_history():
    with nbt.record():
        h = attached(nn.Parameter(2.0) * 3)
        first, second = h * 1, h * 2
    first.backward()
    with pytest.raises(nbt.GradientError, match="retain_graph"):
        second.backward()


def test_mx_keeps_its_own_rules():
    x = attached(mx.nd.array([3.0]))
    with mx.autograd.record():
        h = attached(x * x)
        y = h * x * float(x)
    y.backward()
    assert (h.grad.asscalar(), x.grad.asscalar()) == (9, 27)


# A function that ignores its argument


@pytest.mark.parametrize(
    "transform",
    [nbt.grad, nbt.value_and_grad, nbt.jacobian, nbt.hessian, lambda f: nbt.jit(nbt.grad(f))],
)
@pytest.mark.parametrize("original", ["parameters", "one parameter", "plain", "computed"])
def test_using_the_original_for_the_argument_is_refused(transform, original):
    model, plain = nn.Linear(1, 1), nbt.ones(1)
    with nbt.record():
        computed = model(plain)
    function, argument = {
        "parameters": (lambda _: model(plain) ** 2, model.parameters()),
        "one parameter": (lambda p: p[0] * model.bias, model.parameters()),
        "plain": (lambda _: plain**2, plain),
        "computed": (lambda _: computed**2, computed),
    }[original]
    with pytest.raises(nbt.GradientError, match="ignores its argument"):
        transform(function)(argument)


@pytest.mark.parametrize("through", ["helper", "frozen model"])
def test_an_original_without_a_gradient_is_found_behind_what_the_function_names(through):
    model, plain = nn.Sequential(nn.Linear(1, 1)), nbt.ones(1)
    model.requires_grad_(False)

    def helper():
        return plain**2

    function, argument = {
        "helper": (lambda _: helper(), plain),
        "frozen model": (lambda _: model(plain), model[0].weight),
    }[through]
    with pytest.raises(nbt.GradientError, match="ignores its argument"):
        nbt.grad(function)(argument)
    assert nbt.grad(function)(argument.detach()) == 0


def test_gradcheck_does_not_pass_a_function_that_ignores_its_argument():
    model, x = nn.Linear(1, 1).to("float64"), nbt.ones(1, nbt.float64)
    with pytest.raises(nbt.GradientError, match="ignores its argument"):
        nbt.gradcheck(lambda _: model(x), model.weight)
    assert nbt.gradcheck(lambda x: (x > 0).astype(x.dtype), x, order=2)


@every_way
def test_it_is_refused_inside_a_loss_too(way):
    with pytest.raises(nbt.GradientError, match="ignores its argument"):
        slope(lambda w: nbt.grad(lambda _: w**2)(w), way, compiles=False)


@pytest.mark.parametrize("make", [nn.Parameter, nbt.tensor])
def test_a_true_zero_is_given(make):
    x = make(-2.0)
    assert nbt.grad(lambda y: y if y > 0 else 0.0)(x).item() == 0
    assert nbt.grad(lambda a, b: b**2)(x, x).item() == 0
    assert [g.item() for g in nbt.grad(lambda a, b: b**2, (0, 1))(x, x)] == [0, -4]
    assert nbt.grad(lambda y: x**2)(x.detach()).item() == 0
    assert nbt.hessian(lambda y: x * y)(x).item() == 0
    assert nbt.jacobian(lambda y: (x * y, x * 2))(x)[1].item() == 0


def test_an_unused_argument_still_compiles():
    data = nbt.tensor(3.0)
    gradient = nbt.jit(nbt.grad(lambda p: p[0] * data), strict=True)
    assert [g.item() for g in gradient([nn.Parameter(1.0), nn.Parameter(1.0)])] == [3, 0]


# Data, optimisers and weights


def test_batches_do_not_drop_a_gradient():
    w = nn.Parameter([1.0, 2.0])
    with nbt.record(), pytest.raises(nbt.GradientError, match="used as data"):
        nbt.batches(w * 2, 1)
    assert len(list(nbt.batches(w, 1))) == 2


def test_an_optimiser_refuses_what_gets_no_gradient_of_its_own():
    w = nn.Parameter([[1.0], [2.0]])
    with nbt.record():
        computed = w * 2
    for tensor in (w[0], computed):
        with pytest.raises(ValueError, match="Pass that parameter itself"):
            optim.SGD([tensor])


def test_loading_a_part_needs_one_name_that_matches():
    model = nn.Linear(1, 1)
    for target in (model, nbt.Session(nbt.Graph.from_model(model, nbt.ones((2, 1))))):
        with pytest.raises(nbt.ShapeError, match=r"module\.weight is not in"):
            target.load_state_dict({"module.weight": [[1.0]]}, strict=False)


def test_the_advice_for_a_write_says_how_to_reach_the_model():
    with pytest.raises(AttributeError, match=r"x\[...\] = y.*copies.*load_state_dict"):
        nn.Linear(1, 1).state_dict()["weight"].copy_(nbt.ones((1, 1)))


def test_pickling_a_recorded_result_is_refused():
    w = nn.Parameter(2.0)
    with nbt.record():
        assert pickle.loads(pickle.dumps(w)).requires_grad
        with pytest.raises(nbt.GradientError, match="pickled"):
            pickle.dumps(w * w)

"""With the same weights, nbtensor gives the answers that were recorded from PyTorch."""

from functools import cache

import numpy as np
import pytest
import twin_cases as cases
import twin_functions

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch

precisions = pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])


@cache
def answers(section):
    with np.load(cases.ANSWERS) as saved:
        return {k.partition("/")[2]: saved[k] for k in saved if k.partition("/")[0] == section}


def converter(dtype):
    return lambda array: nbt.tensor(array, dtype if array.dtype.kind == "f" else None)


def loaded(module, dtype):
    module.to(dtype)
    if not type(module).__name__.endswith("Loss"):
        tensors = module._named_tensors()
        last = {x: name for name, x in tensors.items()}  # PyTorch loads tied weights in turn
        module.load_state_dict({n: cases.start_of(last[x], x.shape) for n, x in tensors.items()})
    return module


def differentiated(function, arrays, dtype, train=True):
    inputs = list(map(converter(dtype), arrays))
    floats = {i: x for i, x in enumerate(inputs) if x.dtype.kind == "f"}
    for x in floats.values():
        x.attach_grad()
    with nbt.record(train):
        results = cases.flat(function(*inputs))
        total = sum((y * cases.numbers(f"head {i}", y.shape)).sum() for i, y in enumerate(results))
    total.backward()
    found = {f"result {i}": y for i, y in enumerate(results)}
    return found | {f"input {i}": x.grad for i, x in floats.items()}


def assert_same(found, expected, dtype, tolerance):
    assert set(found) == set(expected) - {"keys"}
    for name, value in found.items():
        assert value.shape == expected[name].shape, name
        assert value.dtype == (dtype if expected[name].dtype.kind == "f" else "int64"), name
        np.testing.assert_allclose(value.numpy(), expected[name], tolerance, tolerance, True, name)


def prepared(name, dtype):
    case = cases.LAYERS[name]
    module = loaded(case.make(nn, converter(dtype)), dtype)
    options = cases.converted(case.options, converter(dtype))
    return case, module, lambda *inputs: case.call(module, *inputs, **options)


@precisions
@pytest.mark.parametrize("name", cases.LAYERS)
def test_results_gradients_buffers_and_keys(name, dtype, tolerance):
    case, module, call = prepared(name, dtype)
    found = differentiated(call, case.arrays(), dtype, case.train)
    found |= {f"gradient {key}": p.grad for key, p in module.named_parameters()}
    found |= {f"buffer {key}": b for key, b in module.named_buffers()}
    assert_same(found, answers(name), dtype, tolerance)
    assert list(module.state_dict()) == answers(name)["keys"].tolist()


@pytest.mark.parametrize("name", cases.LAYERS)
def test_forward_and_backward_can_be_traced(name):
    case, module, call = prepared(name, "float32")
    inputs = list(map(converter("float32"), case.arrays()))
    for x in inputs:
        if x.dtype.kind == "f":
            x.attach_grad()
    before = module.state_dict()
    with Switch(trace=Trace()):
        with nbt.record(case.train):
            results = cases.flat(call(*inputs))
            total = sum((y * y).sum() for y in results)
        total.backward()
        shapes = {f"result {i}": y.shape for i, y in enumerate(results)}
        shapes |= {f"gradient {key}": p.grad.shape for key, p in module.named_parameters()}
    assert shapes == {key: answers(name)[key].shape for key in shapes}
    for key, value in module.state_dict().items():
        np.testing.assert_array_equal(value.numpy(), before[key].numpy())


@pytest.mark.parametrize(
    "name", [n for n in cases.LAYERS if prepared(n, "float32")[1].parameters()]
)
def test_float64_arrays_do_not_widen_a_float32_layer(name):
    case, _, call = prepared(name, "float32")
    assert {y.dtype for y in cases.flat(call(*case.arrays()))} == {nbt.float32}


@precisions
@pytest.mark.parametrize("name", cases.ATTENTIONS)
def test_scaled_dot_product_attention(name, dtype, tolerance):
    arrays = [cases.numbers(f"input {i}", s) for i, s in enumerate(cases.ATTENTION_SHAPES)]
    found = differentiated(
        lambda *xs: nn.scaled_dot_product_attention(*xs, **cases.ATTENTIONS[name]), arrays, dtype
    )
    assert_same(found, answers(f"dot product {name}"), dtype, tolerance)


@precisions
@pytest.mark.parametrize("name", twin_functions.FUNCTIONS)
def test_transforms_distributions_and_similarities(name, dtype, tolerance):
    call, expected = twin_functions.FUNCTIONS[name][0], answers(f"function {name}")
    arrays = twin_functions.inputs_of(name)
    found = differentiated(lambda *xs: call(nbt, *xs), arrays, dtype)
    unused = [key for key, value in found.items() if value is None]
    found |= {key: nbt.zeros(expected[key].shape, dtype) for key in unused}
    assert_same(found, expected, dtype, tolerance)


@pytest.mark.parametrize("name", twin_functions.LBFGS)
def test_lbfgs(name):
    net = loaded(twin_functions.curve_net(nn), "float64")
    x, y = map(converter("float64"), twin_functions.curve())
    optimizer = optim.LBFGS(net.parameters(), **twin_functions.LBFGS[name])
    steps = range(twin_functions.LBFGS_STEPS)
    losses = nbt.stack([optimizer.step(lambda: nn.mse_loss(net(x), y)) for _ in steps])
    assert_same({"losses": losses, **net.state_dict()}, answers(f"LBFGS {name}"), "float64", 1e-9)


@pytest.mark.parametrize("name", twin_functions.PLATEAUS)
def test_plateaus(name):
    settings = {k.replace("factor", "gamma"): v for k, v in twin_functions.PLATEAUS[name].items()}
    groups = [{"params": [nn.Parameter([0.0])]}, {"params": [nn.Parameter([0.0])], "lr": 0.1}]
    optimizer, rates = optim.SGD(groups, lr=1, schedule=optim.PlateauDecay(**settings)), []
    for score in twin_functions.SCORES:
        optimizer.observe(score)
        rates.append([group["lr"] for group in optimizer.param_groups])
    assert rates[-1] < rates[0]
    np.testing.assert_allclose(rates, answers("plateaus")[name], 1e-12)


def trained(net, optimizer, dtype, clip=lambda: None):
    for step in range(cases.STEPS):
        x, y = map(converter(dtype), cases.batch(step))
        with nbt.record():
            loss = nn.cross_entropy(net(x), y)
        loss.backward()
        clip()
        optimizer.step()
    return np.concatenate([value.numpy().ravel() for value in net.state_dict().values()])


@precisions
@pytest.mark.parametrize("subclassed", [False, True])  # a subclass's rule runs on tensors
@pytest.mark.parametrize("name", cases.OPTIMISERS)
def test_ten_steps(name, subclassed, dtype, tolerance):
    kind, settings = cases.OPTIMISERS[name]
    kind = type("Own", (getattr(optim, kind),), {}) if subclassed else getattr(optim, kind)
    net = loaded(cases.small_net(nn), dtype)
    found = trained(net, kind(net.parameters(), **settings), dtype)
    np.testing.assert_allclose(found, answers("training")[name], tolerance, tolerance)


@precisions
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(
    ("setting", "function", "limit"),
    [("clip_norm", optim.clip_grad_norm_, 0.8), ("clip_value", optim.clip_grad_value_, 0.1)],
)
def test_ten_steps_with_groups_a_schedule_and_clipping(
    setting, function, limit, by_hand, dtype, tolerance
):
    net = loaded(cases.small_net(nn), dtype)
    options = {"schedule": optim.CosineDecay(cases.STEPS)} | ({} if by_hand else {setting: limit})
    optimizer = optim.SGD(cases.groups_of(net), lr=0.1, momentum=0.9, **options)
    found = trained(net, optimizer, dtype, lambda: by_hand and function(net.parameters(), limit))
    np.testing.assert_allclose(found, answers("training")[setting], tolerance, tolerance)


@pytest.mark.parametrize("name", cases.SCHEDULES)
def test_schedules(name):
    kind, *arguments = cases.SCHEDULES[name][0]
    factors = getattr(optim, kind)(*arguments)(range(cases.SCHEDULE_STEPS))
    np.testing.assert_allclose(factors.numpy(), answers("schedules")[name], 1e-9)


def test_every_layer_is_compared():
    compared = {type(m) for name in cases.LAYERS for m in prepared(name, "float32")[1].modules()}
    layers = {x for x in vars(nn).values() if isinstance(x, type) and issubclass(x, nn.Module)}
    # These are random or compute nothing, or are in the net that the optimisers train.
    dropouts = {nn.Dropout1d, nn.Dropout2d, nn.Dropout3d}
    assert layers - compared == {nn.Module, nn.ModuleDict, nn.Flatten, *dropouts}

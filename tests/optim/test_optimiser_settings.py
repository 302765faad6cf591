"""Optimisers in float16, and settings that are saved, or changed under a static graph."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import mx, nn, optim

KINDS = [optim.SGD, optim.Adam, optim.AdamW, optim.RMSProp, optim.Adagrad, optim.Adadelta]
SLOPES = np.float16([1, 1e-4, 0, 300])  # whose squares and eps leave the range of float16


def trained(kind, dtype, way):
    model = nn.Linear(4, 1, bias=False).to(dtype)
    model.weight[...] = 1
    optimizer, x = kind(model.parameters(), lr=0.01), SLOPES[None].astype(dtype)

    def step():
        with nbt.record():
            loss = model(nbt.tensor(x)).sum()
        loss.backward()
        optimizer.step()

    if way == "fit":
        options = {"loss": lambda out, _: out.sum(), "optimizer": optimizer, "epochs": 3}
        assert nbt.fit(model, (x, x[:, :1]), **options).backend != "eager"
    elif way == "graph":
        with nbt.Graph() as g:
            node = optimizer.minimize(model(g.placeholder("x", x.shape, dtype)).sum())
        session = nbt.Session(g)
        for _ in range(3):
            session.run(node, {"x": x})
        model.load_state_dict(session.state_dict(model))
    else:
        step = nbt.jit(step, strict=True) if way == "jit" else step
        step(), step(), step()
    assert model.weight.dtype == dtype
    return model.weight.numpy()


@pytest.mark.parametrize(
    ("kind", "way"),
    [(kind, "eager") for kind in KINDS] + [(optim.Adam, way) for way in ("jit", "fit", "graph")],
)
def test_float16_follows_float32(kind, way):
    assert_allclose(trained(kind, nbt.float16, way), trained(kind, nbt.float32, "eager"), 2e-3)


@pytest.mark.parametrize("name", sorted(set(mx.optimizer.Optimizer.opt_registry) - {"sgld"}))
def test_float16_follows_float32_in_mx(name):
    def run(dtype):
        update = mx.optimizer.get_updater(mx.optimizer.create(name, learning_rate=0.001))
        weight = mx.nd.ones(4, dtype=dtype)
        for _ in range(3):
            update(0, mx.nd.array(SLOPES, dtype=dtype), weight)
        return weight.asnumpy()

    assert np.isfinite(run("float16")).all()
    assert_allclose(run("float16"), run("float32"), rtol=2e-3, atol=1e-3)


def test_a_limit_beyond_float16_clips_nothing():
    p = nn.Parameter(nbt.zeros(1, nbt.float16))
    p.grad = [2]
    optim.SGD([p], lr=1, clip_value=1e6, clip_norm=1e6).step()
    assert p.item() == -2


def through_a_file(source, target, folder):
    nbt.save(source, folder / "o.safetensors")
    target.load_state_dict(nbt.load(folder / "o.safetensors"))
    return target


@pytest.mark.parametrize(
    "settings",
    [
        {"momentum": 0, "weight_decay": 0, "clip_norm": 5},
        {"clip_norm": None, "nesterov": True, "schedule": None},
        {"schedule": optim.Warmup(3, optim.MultiStepDecay([2, 5], 0.5))},
    ],
)
def test_every_setting_is_saved(settings, tmp_path):
    def make(**group):
        options = {"weight_decay": 0.01, "clip_norm": 1, "schedule": optim.StepDecay(2)}
        return optim.SGD([{"params": nn.Parameter(0.0), **group}], 0.1, 0.9, **options)

    source = make(nesterov=False)
    vars(source).update(settings)
    target = through_a_file(source, make(lr=0.5), tmp_path)
    assert repr(target) == repr(source)
    assert target.param_groups[0].own == {"nesterov": False}


def test_a_saved_setting_brings_its_state(tmp_path):
    source, target = (optim.Adam([nn.Parameter(0.0)], amsgrad=on) for on in (True, False))
    for optimizer in (source, target):
        optimizer.params[0].grad = 3
        optimizer.step()
    through_a_file(source, target, tmp_path)
    assert target.amsgrad
    assert target.state_dict()["state.0.4"].item() == pytest.approx(0.009, 1e-4)


def test_what_an_optimiser_of_ones_own_keeps_is_saved(tmp_path):
    def make(n):
        optimizer = optim.SGD([p := nn.Parameter(0.0)])
        optimizer.count, optimizer.mode, optimizer._last = n, "ab"[n], {p: nbt.tensor([n, 2.0])}
        return optimizer

    target = through_a_file(make(1), make(0), tmp_path)
    assert (target.count, target.mode) == (1, "b")
    assert target._last[target.params[0]].tolist() == [1, 2]


def test_a_function_is_not_saved_but_must_be_there(tmp_path):
    def make(schedule):
        return optim.SGD([nn.Parameter(0.0)], lr=1, schedule=schedule)

    assert through_a_file(make(lambda _: 0.5), make(lambda _: 0.5), tmp_path).current_lr == 0.5
    with pytest.raises(nbt.ShapeError, match=r"setting.schedule was a function.*None here"):
        through_a_file(make(lambda _: 0.5), make(None), tmp_path)


@pytest.mark.parametrize("text", [b"{", b'{"schedule": ["eval", {"dict": []}]}', b'{"param": 9}'])
def test_a_damaged_setting_is_refused(text):
    optimizer = optim.SGD([nn.Parameter(0.0)], lr=1)
    state = optimizer.state_dict() | {"setting.schedule": np.frombuffer(text, np.uint8)}
    with pytest.raises(nbt.ShapeError, match=r"setting\.schedule is damaged"):
        optimizer.load_state_dict(state | {"setting.lr": 2.0})
    assert optimizer.lr == 1


def test_a_state_with_only_the_floats_of_version_1_loads():
    groups = [{"params": nn.Parameter(0.0), "nesterov": True}]
    optimizer = optim.SGD(groups, lr=1, schedule=optim.StepDecay(1, 0.5))
    optimizer.load_state_dict({"steps": 2.0, "state.0.0": 0.0, "setting.lr": 4.0})
    assert (optimizer.current_lr, optimizer.param_groups[0]["nesterov"]) == (1, True)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda o: setattr(o, "weight_decay", 0.5), -2.0),
        (lambda o: setattr(o, "nesterov", True), -2.75),
        (lambda o: setattr(o, "clip_value", 0.5), -2.0),
        (lambda o: setattr(o, "schedule", optim.ExponentialDecay(0.5)), -1.75),
        (lambda o: o.param_groups[0].update(lr=2.0), -4.0),
    ],
)
def test_a_graph_refuses_a_change_that_it_cannot_follow(change, expected):
    with nbt.Graph() as g:
        w = g.variable("w", 0.0)
        optimizer = optim.SGD([w], lr=1, momentum=0.5)
        step = optimizer.minimize(loss := w * 1)
    session = nbt.Session(g)
    session.run(step)
    change(optimizer)
    with pytest.raises(nbt.GraphError, match=r"Call minimize\(\) again"):
        session.run(step)
    session.run(optimizer.minimize(loss))
    assert session.run(w).item() == expected


def test_a_graph_follows_numbers_even_to_zero():
    with nbt.Graph() as g:
        w = g.variable("w", 1.0)
        optimizer = optim.SGD([w], lr=1, momentum=0.5, weight_decay=0.5)
        step = optimizer.minimize(w * 1)
    session = nbt.Session(g)
    session.run(step)
    optimizer.lr, optimizer.momentum, optimizer.weight_decay = 2, 0, 0.0
    session.run(step)
    assert session.run(w).item() == -2.5

"""Whole models: no help from NumPy, several threads, and `explain`."""

import random
import sys
import threading

import numpy as np
import pytest
from compiled import assert_same, build, on_each_back_end
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.compiler import plan
from nbtensor.compiler.backends.llvm import clock
from nbtensor.compiler.backends.llvm.program import NativeProgram


def sliding_layer(choice):
    def pair(*options):
        return choice.choice(options), choice.choice(options)

    kernel, stride, groups = pair(1, 2, 3, 4), pair(1, 1, 2, 3), choice.choice([1, 1, 2, 6])
    padding = tuple(choice.randint(0, k // 2) for k in kernel)
    outputs = groups * choice.choice([1, 3, 17] if groups == 1 else [1, 2])
    settings = {"dilation": pair(1, 1, 2), "groups": groups, "bias": choice.random() < 0.7}
    return choice.choice(
        [
            nn.Conv2d(6, outputs, kernel, stride, padding, **settings),
            nn.ConvTranspose2d(6, outputs, kernel, stride, padding, **settings),
            nn.MaxPool2d(kernel, stride, padding),
            nn.MaxPool2d(kernel),
            nn.AvgPool2d(kernel, stride, padding),
        ]
    )


@on_each_back_end
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32))
def test_sliding_windows_of_any_geometry(target, seed):
    choice = random.Random(seed)
    nbt.random.seed(seed)
    layer = sliding_layer(choice)
    shape = (choice.choice([1, 3, 17]), 6, choice.randint(7, 10), choice.choice([7, 8, 19]))
    images = np.random.default_rng(seed).normal(size=shape).round(1).astype(np.float32)  # with ties

    def step(x):
        inputs = x * 1
        inputs.attach_grad()
        with nbt.record():
            y = layer(inputs)
            loss = nbt.sin(y.reshape(len(y), -1)).sum()
        loss.backward()
        return y, inputs.grad, *(p.grad for p in layer.parameters())

    assert_same(step, [images], target, 1e-4)
    assert target == "numpy" or build(step, [images], target)[0].hosted == []


class Last(nn.Module):
    def __init__(self, kind):
        self.layer = kind(5, 12, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layer(x)[0][:, -1]


def cnn():
    stage = [nn.Conv2d(2, 7, 3, padding=1), nn.BatchNorm2d(7), nn.SiLU(), nn.MaxPool2d(2)]
    return [*stage, nn.Conv2d(7, 6, 3), nn.ELU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]


def transformer():
    block = nn.TransformerEncoderLayer(24, 3, 40, activation="gelu", batch_first=True)
    return [nn.Embedding(11, 24), block, lambda x: x.mean(1)]


rng = np.random.default_rng(0)
MODELS = {
    "cnn": (cnn, rng.normal(size=(40, 2, 12, 12))),
    "lstm": (lambda: [Last(nn.LSTM)], rng.normal(size=(40, 4, 5))),
    "gru": (lambda: [Last(nn.GRU)], rng.normal(size=(40, 4, 5))),
    "transformer": (transformer, rng.integers(0, 11, (40, 9))),
    "wide": (
        lambda: [nn.Linear(300, 500), nn.GELU(), nn.Linear(500, 24)],
        rng.normal(size=(256, 300)),
    ),
}


def train(name, **options):
    nbt.random.seed(0)
    make, X = MODELS[name]
    model = nn.Sequential(*make(), nn.Linear(24, 3))
    optimizer = optim.SGD(
        model.parameters(), 0.05, 0.9, clip_norm=1.0, schedule=optim.CosineDecay(9)
    )
    options = {
        "loss": nn.cross_entropy,
        "steps": 6,
        "batch_size": len(X) // 2,
        "live": False,
        **options,
    }
    return nbt.fit(model, (X, np.arange(len(X)) % 3), optimizer=optimizer, **options), model


@pytest.mark.parametrize("name", MODELS)
def test_a_model_compiles_whole_and_equals_eager(name):
    (run, model), (eager, expected) = (
        train(name, threads=2, compile=True),
        train(name, compile=False),
    )
    assert (run.backend, run.threads) == ("llvm", 2)
    np.testing.assert_allclose(run.history["loss"], eager.history["loss"], 1e-4)
    for key, value in model.state_dict().items():
        np.testing.assert_allclose(value.numpy(), expected.state_dict()[key].numpy(), 1e-3, 1e-5)
    assert NativeProgram(run._profile_input.spec).hosted == []


def test_a_seed_and_a_thread_count_repeat_exactly():
    first, second = (train("wide", threads=3)[0].history for _ in range(2))
    assert first == second


def test_threads_are_chosen_by_size_and_cores(monkeypatch):
    monkeypatch.setattr(plan, "cores", lambda: 3)
    assert train("wide", batch_size=256)[0].threads == 3
    assert train("wide", batch_size=1)[0].threads == 1


def test_a_failing_step_releases_every_thread():
    def loss(scores, target):
        return nn.cross_entropy(scores, target + (scores.sum() != 0))

    with pytest.raises(nbt.LabelError):
        train("wide", threads=3, loss=loss)
    for thread in threading.enumerate():
        if thread.name.startswith("nbtensor_"):  # asleep in its pool, not waiting in native code
            assert sys._current_frames()[thread.ident].f_code.co_name == "_worker"


def test_explain_names_what_was_fused_and_what_fell_back_and_changes_nothing():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), lambda x: nbt.sort(x)[:, :3])
    X = rng.normal(size=(64, 64))
    run = nbt.fit(model, (X, X[:, :3]), loss=nn.mse_loss, optimizer=optim.SGD(model.parameters()))
    before = model[0].weight.numpy()
    explanation = nbt.explain(run)
    assert (model[0].weight.numpy() == before).all()
    assert "sort" in explanation.fallbacks and "NumPy computes" in repr(explanation)
    first = next(kernel for kernel in explanation.kernels if kernel.folded)
    assert (first.ops, first.scope, first.shape) == (("linear", "tanh"), "Sequential.0", (32, 64))
    assert sum(kernel.seconds for kernel in explanation.kernels) == pytest.approx(
        explanation.seconds
    )
    assert "linear, tanh" in str(explanation)


@pytest.mark.parametrize("has_counter", [True, False])
def test_explain_rates_products_and_names_the_update(monkeypatch, has_counter):
    if not has_counter:  # as on Arm
        monkeypatch.setattr(clock, "_has_counter", lambda machine: False)
    model, X = nn.Linear(128, 128), rng.normal(size=(128, 128))
    optimizer = optim.AdamW(model.parameters())
    run = nbt.fit(model, (X, X), loss=nn.mse_loss, optimizer=optimizer, batch_size=128, threads=1)
    explanation = nbt.explain(run)
    products = [kernel for kernel in explanation.kernels if kernel.peak_share is not None]
    assert [kernel.ops[0] for kernel in products] == ["linear", "matmul"]
    assert products[1].label == "matmul, AdamW update" and "% of peak" in str(explanation)
    assert all(0.02 < kernel.peak_share < 3 for kernel in products)
    assert sum(kernel.seconds for kernel in products) > explanation.seconds / 3
    assert not any("sqrt" in kernel.ops for kernel in explanation.kernels)


def test_explain_keeps_a_name_as_text():
    @nbt.jit
    def f(x):
        with nbt.scope("<b>x</b>"):
            return nbt.exp(x) + 1

    assert "no step has been compiled" in repr(nbt.explain(f))
    f(nbt.ones(100))
    bundle = nbt.explain(f)._repr_mimebundle_()
    assert "&lt;b&gt;x&lt;/b&gt;" in bundle["text/html"] and "exp, add" in bundle["text/html"]


def test_auto_leaves_a_huge_graph_eager(caplog):
    def deep(x):
        for _ in range(10_000):
            x = x + w
        return x

    w = nn.Parameter([0.0])
    run = nbt.fit(deep, (np.ones((2, 1)),) * 2, loss=nn.mse_loss, optimizer=optim.SGD([w]))
    assert run.backend == "eager" and "would take long to compile" in caplog.text


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_long_sequence_compiles_to_a_few_kernels(kind):
    layer, x = kind(1, 4), nbt.ones((4000, 1, 1))
    compiled = nbt.jit(layer)
    assert nbt.allclose(compiled(x)[0], layer(x)[0], atol=1e-6) and compiled.backend == "llvm"
    assert sum(kernel.count for kernel in nbt.explain(compiled).kernels) < 25


@pytest.mark.parametrize("shape", [(6, 8), (3, 5, 8), (2, 3, 5, 8)])
def test_a_linear_layer_shares_its_kernel_with_the_activation(shape):
    def layer(x, weight, bias):
        return nn.relu(nn.linear(x, weight, bias))

    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=size).astype("f") for size in (shape, (32, 8), 32)]
    (schedule,) = build(layer, arrays)[0].plan.schedules
    kernels = [[s.op for s in kernel.statements] for kernel in schedule.setup + schedule.body]
    assert ["add", "add", "maximum"] in kernels  # the product, the bias and the activation
    assert_same(layer, arrays)


def test_outputs_are_written_by_the_kernel_that_computes_them():
    def update(x, weight, velocity):
        gradient = x.T @ x
        velocity = 0.9 * velocity + gradient
        return weight - 0.1 * velocity, velocity, gradient

    rng = np.random.default_rng(0)
    tensors = [nbt.tensor(rng.normal(size=size)) for size in ((8, 32), (32, 32), (32, 32))]
    compiled = nbt.jit(update, strict=True)
    for found, expected in zip(compiled(*tensors), update(*tensors), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)
    assert [kernel.count for kernel in nbt.explain(compiled).kernels] == [1]

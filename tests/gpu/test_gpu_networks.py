"""Layers, optimisers and `fit` on a GPU."""

import numpy as np
import pytest
import test_matches_pytorch as pytorch
import test_networks_under_fit as networks
import twin_cases as cases
from on_both import assert_close

import nbtensor as nbt
from nbtensor import nn, optim

NETWORKS = {
    "convolutional": (networks.convolutional, optim.AdamW),
    "rnn": (lambda: networks.recurrent(nn.RNN), optim.Adagrad),
    "gru": (lambda: networks.recurrent(nn.GRU), optim.RMSprop),
    "lstm": (lambda: networks.recurrent(nn.LSTM), optim.Adam),
    "transformer": (networks.transformer, optim.SGD),
    "dense": (networks.dense, optim.Adadelta),
}
X = np.random.default_rng(0).normal(size=(22, 4)).astype("f")
Y = (X[:, 0] > 0).astype(int)


def small_model(device):
    nbt.random.seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 2)).to(device)


def weights(model):
    return [value.numpy() for value in model.state_dict().values()]


@pytest.mark.parametrize("name", cases.LAYERS)
def test_layers_give_pytorchs_results_and_gradients(gpu, name):
    def convert(array):
        return nbt.tensor(array, "float32" if array.dtype.kind == "f" else None, device=gpu)

    case = cases.LAYERS[name]
    module = pytorch.loaded(case.make(nn, convert).to(gpu), "float32")
    inputs = list(map(convert, case.arrays()))
    floats = {i: x for i, x in enumerate(inputs) if x.dtype.kind == "f"}
    for x in floats.values():
        x.attach_grad()
    with nbt.record(case.train):
        results = cases.flat(case.call(module, *inputs, **cases.converted(case.options, convert)))
        heads = (convert(cases.numbers(f"head {i}", y.shape)) for i, y in enumerate(results))
        total = sum((y * head).sum() for y, head in zip(results, heads, strict=True))
    total.backward()
    found = {f"result {i}": y for i, y in enumerate(results)}
    found |= {f"input {i}": x.grad for i, x in floats.items()}
    found |= {f"gradient {key}": p.grad for key, p in module.named_parameters()}
    found |= {f"buffer {key}": b for key, b in module.named_buffers()}
    assert {value.device for value in found.values()} == {gpu}
    pytorch.assert_same(found, pytorch.answers(name), "float32", 1e-4)


@pytest.mark.parametrize("name", cases.OPTIMISERS)
def test_ten_steps_are_pytorchs(gpu, name):
    kind, settings = cases.OPTIMISERS[name]
    net = pytorch.loaded(cases.small_net(nn), "float64")
    optimizer = getattr(optim, kind)(net.parameters(), **settings)
    net.to(gpu)
    for step in range(cases.STEPS):
        x, y = (nbt.tensor(array, device=gpu) for array in cases.batch(step))
        with nbt.record():
            loss = nn.cross_entropy(net(x), y)
        loss.backward()
        optimizer.step()
    found = np.concatenate([value.ravel() for value in weights(net)])
    np.testing.assert_allclose(found, pytorch.answers("training")[name], 1e-8, 1e-8)


def test_initialisers_draw_what_they_do_on_the_cpu(gpu):
    def initialised(device):
        nbt.random.seed(0)
        fills = [f for name, f in vars(nn.init).items() if name.endswith("_") and name[0] != "_"]
        tensors = [nbt.zeros((6, 4), device=device) for _ in fills]
        for fill, x in zip(fills, tensors, strict=True):
            fill(x, *[0.5] * (fill is nn.init.constant_))
        return [x.numpy() for x in tensors]

    assert_close(initialised(gpu), initialised(nbt.cpu()), 1e-4)


def test_batches_arrive_on_the_device_in_the_same_order(gpu):
    def epoch(device, data):
        nbt.random.seed(0)
        batches = [part for batch in nbt.batches(data, 8, device=device) for part in batch]
        assert {part.device for part in batches} == {device}
        return [part.numpy() for part in batches]

    expected = epoch(nbt.cpu(), (X, Y))
    assert_close(epoch(gpu, (X, Y)), expected, 0)
    assert_close(epoch(gpu, (nbt.tensor(X, device=gpu), Y)), expected, 0)


def trained(name, device, compile):
    build, kind = NETWORKS[name]
    nbt.random.seed(1)
    model, x = build()
    schedule = optim.Warmup(2, optim.CosineDecay(8))
    optimizer = kind(model.to(device).parameters(), lr=0.05, schedule=schedule, clip_norm=0.5)
    loss = nn.CrossEntropyLoss([1.0, 2.0, 1.0], ignore_index=2, label_smoothing=0.1).to(device)
    data = (x, networks.LABELS)
    run = nbt.fit(
        model, data, loss=loss, optimizer=optimizer, epochs=3, batch_size=5, validation=data,
        metrics=["accuracy"], compile=compile, live=False,
    )  # fmt: skip
    assert optimizer.steps == 6
    curves = [np.array(run.history[key]) for key in ("loss", "val_loss", "val_accuracy")]
    return run.backend, curves + weights(model)


@pytest.mark.parametrize("name", NETWORKS)
def test_fit_runs_eagerly_unless_asked_and_as_on_the_cpu(gpu, name, caplog):
    backend, found = trained(name, gpu, "auto")
    assert backend == "eager" and not caplog.records
    assert_close(found, trained(name, nbt.cpu(), False)[1], 1e-3)


def fit_small(model, **options):
    optimizer = optim.Adam(model.parameters(), 0.05)
    options = {"loss": nn.cross_entropy, "batch_size": 8, "live": False} | options
    return nbt.fit(model, (X, Y), optimizer=optimizer, **options)


def test_a_checkpoint_resumes_on_a_gpu(gpu, tmp_path):
    pytest.importorskip("safetensors")
    fit_small(whole := small_model(gpu), epochs=4)
    fit_small(small_model(gpu), epochs=2, checkpoint=tmp_path / "run")
    fit_small(resumed := small_model(gpu), epochs=4, checkpoint=tmp_path / "run")
    assert_close(weights(resumed), weights(whole), 1e-6)


def test_weights_are_saved_from_a_gpu_and_loaded_onto_one(gpu, tmp_path):
    pytest.importorskip("safetensors")
    nbt.save(model := small_model(gpu), tmp_path / "model.safetensors")
    other = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 2)).to(gpu)
    other.load_state_dict(nbt.load(tmp_path / "model.safetensors"))
    assert {p.device for p in other.parameters()} == {gpu}
    assert_close(weights(other), weights(model), 0)

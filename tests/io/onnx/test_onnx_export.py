"""Exported models pass the checker, and agree in ONNX Runtime at other batch sizes."""

import numpy as np
import onnx
import pytest
from onnx_runtime import op_types, runner, signature

import nbtensor as nbt
from nbtensor import mx, nn
from nbtensor.core.nests import leaves_of
from nbtensor.io.onnx import writing


class Reader(nn.Module):
    def __init__(self, recurrent):
        self.embed, self.recurrent, self.head = nn.Embedding(11, 3), recurrent, nn.Linear(4, 11)

    def forward(self, tokens):
        return self.head(self.recurrent(self.embed(tokens))[0])


class Transformer(nn.Module):
    def __init__(self):
        self.embed, self.places = nn.Embedding(11, 8), nn.Parameter(nbt.random.normal(0, 1, (6, 8)))
        layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(8, 11)

    def forward(self, tokens):
        x = self.embed(tokens) + self.places[: tokens.shape[1]]
        return self.head(self.encoder(x, is_causal=True))


def mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 2))


def cnn():
    features = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(36, 3), nn.Softmax(1))


def others():
    up = nn.ConvTranspose2d(2, 4, 3, 2, 1, 1), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d((5, 3))
    return nn.Sequential(*up, nn.Flatten(2), nn.Conv1d(4, 2, 3), nn.BatchNorm1d(2), nn.SiLU())


def draw(shape, whole=False):
    rng = np.random.default_rng(sum(shape))
    return rng.integers(0, 11, shape) if whole else rng.normal(size=shape).astype(np.float32)


def assert_agree(run, model, *inputs):
    expected = leaves_of(model(*map(nbt.tensor, inputs)))
    for found, y in zip(run(*inputs), expected, strict=True):
        np.testing.assert_allclose(found, y.numpy(), rtol=1e-5, atol=1e-5, strict=True)


@pytest.fixture
def path(tmp_path):
    nbt.random.seed(0)
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("build", "sample", "ops"),
    [
        (mlp, (5,), {"Gemm", "Tanh"}),
        (cnn, (2, 6, 6), {"Conv", "BatchNormalization", "MaxPool"}),
        (others, (2, 6, 6), {"ConvTranspose"}),
        (lambda: Reader(nn.LSTM(3, 4, 2, batch_first=True)), (6,), {"LSTM"}),
        (lambda: Reader(nn.GRU(3, 2, batch_first=True, bidirectional=True)), (6,), {"GRU"}),
        (lambda: Reader(nn.RNN(3, 4, bias=False, batch_first=True)), (6,), {"RNN"}),
        (Transformer, (6,), {"LayerNormalization", "Softmax", "Gelu"}),
    ],
)
def test_a_model_agrees_at_other_batch_sizes(path, build, sample, ops):
    model = build()
    whole = not isinstance(model, nn.Sequential)
    with nbt.train_mode():  # which moves the running statistics, and which the export ignores
        model(nbt.tensor(draw((4, *sample), whole)))
        nbt.export_onnx(model, path, example=draw((2, *sample), whole))
    assert ops <= set(op_types(path)) and "Scan" not in op_types(path)
    run, graph = runner(path), nbt.Graph.load(path)
    assert graph.variables.keys() == model.state_dict().keys()
    session = nbt.Session(graph, compile=False)
    for batch in (1, 5):
        x = draw((batch, *sample), whole)
        assert_agree(run, model, x)
        assert_agree(
            lambda x: [session.run("output", {next(iter(graph.placeholders)): x})], model, x
        )


def test_a_transformer_takes_sequences_of_any_length(path):
    model, shapes = Transformer(), {"tokens": ("batch", "length")}
    nbt.export_onnx(model, path, draw((2, 6), True), shapes=shapes)
    assert signature(path) == [shapes, {"output": ("batch", "length", 11)}]
    assert_agree(runner(path), model, draw((3, 4), True))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_with_the_steps_first_both_they_and_the_batch_are_free(path, layer):
    model = layer(3, 4, 2, bidirectional=True)
    nbt.export_onnx(model, path, draw((5, 2, 3)))
    assert signature(path)[0] == {"x": ("steps", "batch", 3)}
    assert "Scan" not in op_types(path)
    assert_agree(runner(path), model, draw((7, 3, 3)))


def test_a_state_and_lengths_can_be_inputs(path):
    lstm, cell = nn.LSTM(3, 4, batch_first=True), nn.LSTMCell(3, 4)

    def model(x, h, c, lengths):
        return lstm(x, (h[None], c[None]), lengths=lengths), cell(x[:, 0], (h, c))

    def inputs(n):
        return draw((n, 5, 3)), draw((n, 4)), draw((n, 4)) ** 2, np.arange(n) + 2

    nbt.export_onnx(model, path, inputs(2))
    assert_agree(runner(path), model, *inputs(3))


def test_the_batch_size_is_not_baked_in(path):
    nbt.export_onnx(lambda x: x.reshape(x.shape[0], -1), path, example=nbt.ones((2, 3, 4)))
    assert runner(path)(draw((5, 3, 4)))[0].shape == (5, 12)


@pytest.mark.parametrize(
    "model",
    [lambda x: x.reshape(2, -1), lambda x: x.reshape(len(x), -1), lambda x: nbt.stack(list(x))],
)
def test_code_that_needs_the_batch_size_is_refused_or_agrees(path, model):
    try:
        nbt.export_onnx(model, path, nbt.ones((2, 3, 4)))
    except nbt.ShapeError as error:
        assert "batch=False" in error.__notes__[0] and not path.exists()
    else:
        assert_agree(runner(path), model, draw((5, 3, 4)))
    nbt.export_onnx(model, path, nbt.ones((2, 3, 4)), batch=False)
    assert signature(path)[0] == {"x": (2, 3, 4)}


@pytest.mark.parametrize(
    "wrapped", [lambda m: m, lambda m: lambda x: m(x), lambda m: m.forward, nbt.jit]
)
def test_a_model_that_is_pinned_to_training_is_exported_for_evaluation(path, wrapped):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5)).train()
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    with nbt.train_mode():
        nbt.export_onnx(wrapped(model), path, x)
    assert model[2].training
    np.testing.assert_allclose(runner(path)(x)[0], model.eval()(x), 1e-5, 1e-6)


def test_a_gluon_block_is_exported_for_evaluation(path):
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.BatchNorm(in_channels=3), mx.gluon.nn.Dropout(0.5))
    net.initialize()
    net.hybridize()
    net.train()[1].training = True
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    with mx.autograd.record():
        nbt.export_onnx(lambda x: net(x), path, x)
    np.testing.assert_allclose(runner(path)(x)[0], x, 1e-4)


def test_dropout_that_is_asked_for_is_exported(path):
    layer, x = nn.Dropout(0.5).train(), np.ones((100, 4), np.float32)
    nbt.export_onnx(nbt.train_mode()(lambda x: layer(x)), path, x)
    assert set(runner(path)(x)[0].flat) == {0, 2}


def test_a_slice_that_overhangs_a_free_axis_fails_as_it_does_in_a_session(path):
    nbt.export_onnx(lambda x: x[-3:].sum() / x[-3:].shape[0], path, nbt.ones(5))
    run = runner(path)
    assert run(np.float32([9, 1, 2, 3]))[0] == 2
    with pytest.raises(Exception, match="cannot be reshaped"):
        run(np.float32([1, 2]))


def test_a_graph_20000_deep_is_exported_and_loaded(path):
    def deep(x):
        for _ in range(20_000):
            x = -x
        return x

    nbt.export_onnx(deep, path, nbt.zeros(2))
    assert op_types(path) == ["Neg"] * 20_000
    assert len(nbt.Graph.load(path).nodes) > 20_000


def test_all_that_cannot_be_exported_is_listed_and_the_old_file_stays(path):
    def model(x):
        nbt.linalg.qr(x)  # no output needs this
        return nbt.linalg.inv(nbt.linalg.inv(x)) + nbt.linalg.cholesky(x)

    path.write_bytes(b"old")
    with pytest.raises(nbt.FileError) as caught:
        nbt.export_onnx(model, path, nbt.ones((2, 3, 3)))
    assert str(caught.value).splitlines()[1:-1] == [
        "  cholesky, at 'cholesky': ONNX has no such op",
        "  inv, at 'inv' and 1 more: ONNX has no such op",
    ]
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_state_that_would_be_frozen_is_refused(path):
    total = nbt.zeros(3)

    def model(x):
        total[...] = total + x.sum(0)
        return x + total

    with pytest.raises(nbt.FileError, match="reads and changes"):
        nbt.export_onnx(model, path, nbt.ones((2, 3)))


def test_inputs_and_outputs_keep_their_names_even_if_unused_or_repeated(path):
    def model(x, unused):
        y = x * 2
        return {"same": x, "twice": y, "again": y, "fixed": nbt.ones(2)}

    nbt.export_onnx(model, path, (nbt.ones(3), nbt.ones(())))
    rows = ("batch",)
    outputs = {"same": rows, "twice": rows, "again": rows, "fixed": (2,)}
    assert signature(path) == [{"x": rows, "unused": ()}, outputs]
    assert_agree(runner(path), model, draw((5,)), np.float32(1))


def test_a_function_with_its_own_gradient_is_exported_as_its_forward(path):
    class Cube(nbt.Function):
        def forward(self, x):
            return x**3

        def backward(self, g, out, x):
            return g * 3 * x**2

    nbt.export_onnx(Cube(), path, nbt.ones(2))
    assert_agree(runner(path), Cube(), draw((5,)))
    graph = nbt.Graph.load(path)
    assert nbt.Session(graph).run("output", {"input0": [2.0]}).item() == 8
    with pytest.raises(nbt.GradientError, match=r"Cube\.backward is Python code"):
        graph.gradients("output", "input0")


def test_weights_past_protobufs_limit_go_to_a_file_of_their_own(path, monkeypatch):
    monkeypatch.setattr(writing, "MOST_INSIDE", 1000)
    model, x = nn.Sequential(nn.Linear(30, 30), nn.Linear(30, 20)), draw((3, 30))
    for _ in range(2):
        nbt.export_onnx(model, path, x)
    (data,) = set(path.parent.iterdir()) - {path}
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    assert [t.external_data[0].value for t in tensors if t.external_data] == [data.name] * 2
    assert_agree(runner(path), model, x)
    session = nbt.Session(nbt.Graph.load(path), compile=False)
    assert_agree(lambda x: [session.run("output", {"x": x})], model, x)


def test_mistaken_arguments_are_explained(path):
    x = nbt.ones((2, 5))
    with pytest.raises(TypeError, match="model first"):
        nbt.export_onnx(path, mlp(), x)
    with pytest.raises(TypeError, match=r"graph\.save"):
        nbt.export_onnx(nbt.Graph(), path, x)
    with pytest.raises(nbt.GraphError, match=r"\['y'\], but the inputs are \['x'\]"):
        nbt.export_onnx(mlp(), path, x, shapes={"y": (None, 5)})
    with pytest.raises(FileNotFoundError):
        nbt.export_onnx(mlp(), path / "inner.onnx", x)

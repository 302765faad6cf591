"""An imported model has the original's parameters: tied ones stay one, and copies train apart."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx_text import graph_of, model_of

import nbtensor as nbt
from nbtensor import nn, optim

FOLDER = Path(__file__).parent / "files" / "pytorch_onnx"
TRAINED = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")
FRESH = TRAINED / 100


@pytest.mark.parametrize("file", ["tied_torchscript", "tied_dynamo", "tied_wide_dynamo"])
def test_a_step_is_that_of_the_model_that_pytorch_exported(file, caplog):
    model, name = nbt.from_onnx(FOLDER / f"{file}.onnx"), file.rpartition("_")[0]
    with np.load(FOLDER / "tied_answers.npz") as answers:
        x, before, after = (answers[f"{name}_{key}"] for key in ("x", "scores", "stepped"))
    assert_allclose(model(x), before, atol=2e-6)
    with nbt.record():
        loss = (model(x) ** 2).mean()
    loss.backward()
    optim.SGD(model.parameters(), lr=0.1).step()
    assert_allclose(model(x), after, atol=1e-5)
    assert {"words.weight", "copy.0.weight", "copy.1.bias"} < model.state_dict().keys()
    assert len(model.parameters()) == 13 and not caplog.text


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_tied_head_is_replaced_or_exported(exporter, tmp_path):
    model, x = nbt.from_onnx(FOLDER / f"tied_{exporter}.onnx"), np.arange(8).reshape(2, 4) % 7
    nbt.export_onnx(model, tmp_path / "again.onnx", example=x)
    assert len(nbt.from_onnx(tmp_path / "again.onnx").parameters()) == 13
    model.head = nn.Linear(4, 2)
    assert model(x).shape == (2, 4, 2)


def two_layers(first, second, layers=("a", "b"), names=("onnx::MatMul_1", "onnx::MatMul_2")):
    text = "g (float[N, 4] x) => (y) { h = MatMul(x, v) y = MatMul(h, w) }"
    model = model_of(text, v=first, w=second)
    model.producer_name = "pytorch"
    parts = zip(model.graph.node, model.graph.initializer, layers, names, strict=True)
    for node, tensor, layer, name in parts:
        node.name, node.input[1], tensor.name = f"/{layer}/MatMul", name, name
    return model


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (two_layers(TRAINED, TRAINED), 1),
        (two_layers(TRAINED, TRAINED.T), 1),
        (two_layers(FRESH, FRESH, ("fc", "fc_1")), 1),
        (two_layers(TRAINED, np.where(np.eye(4)[::-1], 0, TRAINED)), 2),
        (two_layers(np.eye(4, dtype="f"), np.eye(4, dtype="f")), 2),
        (two_layers(TRAINED, TRAINED, names=("a.weight", "b.weight")), 2),
        (two_layers(TRAINED, TRAINED.T, names=("a.weight", "b.weight")), 2),
    ],
)
def test_layers_with_no_bias(model, count, caplog):
    graph, (v, w) = graph_of(model), map(onnx.numpy_helper.to_array, model.graph.initializer)
    assert len(graph.trainable_variables) == count and not caplog.text
    assert_allclose(nbt.Session(graph, compile=False).run("y", {"x": np.eye(4)}), v @ w, atol=1e-5)


@pytest.mark.parametrize("layers", [("a", "b"), ("fc_1", "fc_2")])
def test_untrained_layers_with_no_bias_may_be_copies(layers, caplog):
    assert len(graph_of(two_layers(FRESH, FRESH, layers)).trainable_variables) == 2
    assert f"{' and '.join(layers)} have equal weights" in caplog.text


@pytest.mark.parametrize(("second", "count"), [(TRAINED.T, 1), (TRAINED, 2)])
def test_from_another_exporter_a_transpose_is_tied(second, count):
    model = two_layers(TRAINED, second, names=("dense/kernel:0", "const_fold_opt__7"))
    model.producer_name = "tf2onnx"
    assert len(graph_of(model).trainable_variables) == count


def test_a_weight_that_is_read_through_two_identities_is_one():
    text = """g (float[N, 4] x) => (y) {
        "w/read:0" = Identity(w) "w/read_1:0" = Identity(w)
        h = MatMul(x, "w/read:0") y = MatMul(h, "w/read_1:0")
    }"""
    assert len(graph_of(model_of(text, w=FRESH)).trainable_variables) == 1

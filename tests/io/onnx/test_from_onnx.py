"""`from_onnx`: a file as a module."""

import copy
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx_runtime import runner
from onnx_text import model_of

import nbtensor as nbt
from nbtensor import nn, optim

FOLDER = Path(__file__).parent / "files" / "pytorch_onnx"
RNG = np.random.default_rng(0)


def answer(name, key):
    with np.load(FOLDER / "answers.npz") as answers:
        return answers[f"{name}_{key}"]


@pytest.fixture
def saved(tmp_path):
    def save(text, opset=18, **initialisers):
        model = model_of(text, opset, **initialisers)
        model.opset_import.add(domain="ai.onnx.ml", version=2)
        onnx.save(model, tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return save


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm", "transformer"])
def test_it_answers_and_steps_as_pytorch_does_and_is_exported_again(name, exporter, tmp_path):
    model, x = nbt.from_onnx(FOLDER / f"{name}_{exporter}.onnx"), answer(name, "x")
    with nbt.record():
        scores = model(x)
        loss = (scores**2).mean()
    assert_allclose(scores.numpy(), answer(name, "scores"), atol=2e-6)
    loss.backward()
    optim.SGD(model.parameters(), lr=0.1).step()
    nbt.export_onnx(model, tmp_path / "m.onnx", example=x[:1])
    again = nbt.from_onnx(tmp_path / "m.onnx")
    assert list(again.state_dict()) == list(model.state_dict())
    copies = (model, again, pickle.loads(pickle.dumps(model)))
    for found in (*(each(x).numpy() for each in copies), runner(tmp_path / "m.onnx")(x)[0]):
        assert_allclose(found, answer(name, "stepped"), atol=2e-6)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_layers_and_weights_have_pytorchs_paths_and_layout(exporter):
    model, x = nbt.from_onnx(FOLDER / f"transformer_{exporter}.onnx"), answer("transformer", "x")
    inside, qkv = nbt.probe(model, x), model.causal.qkv
    width = model.words.weight.shape[1]
    assert qkv.weight.shape == (3 * width, width) and inside["causal.qkv"].kind == "Linear"
    right = nn.linear(inside["causal.norm"].value, qkv.weight, qkv.bias)
    assert_allclose(inside["causal.qkv"].value.numpy(), right.numpy(), atol=1e-6)
    assert_allclose(inside["encoder.self_attn"].attention.sum(-1).numpy(), 1, atol=1e-6)
    alone = model.encoder(inside["causal"].value)
    assert_allclose(alone.numpy(), inside["encoder"].value.numpy(), atol=1e-6)
    silenced = nbt.probe(model, x, replace={"encoder": lambda h: h * 0}).output
    assert_allclose(silenced.numpy()[0], model.head.bias.numpy(), atol=1e-6)


def test_a_folded_convolution_keeps_its_own_path():
    model = nbt.from_onnx(FOLDER / "cnn_dynamo.onnx")
    assert model[0].weight.ndim == 4 and len(model.state_dict()) == 10
    assert [name for name, _ in model.named_buffers()] == ["4.running_mean", "4.running_var"]


def test_it_is_fine_tuned_under_a_new_head_in_native_code_and_saved(tmp_path):
    def opened():
        model = nbt.from_onnx(FOLDER / "mlp_dynamo.onnx")
        model[-1] = nn.Linear(model[-1].weight.shape[1], 5)
        return model

    model, x, y = opened(), answer("mlp", "x"), np.arange(5)
    before, optimizer = copy.deepcopy(model), optim.Adam(model.parameters(), lr=0.05)
    nbt.fit(model, (x, y), loss=nn.cross_entropy, optimizer=optimizer, epochs=150, compile=True)
    assert not nbt.allclose(model[0].weight, before[0].weight)
    nbt.save(model, tmp_path / "m.safetensors")
    fresh = opened()
    fresh.load_state_dict(nbt.load(tmp_path / "m.safetensors"))
    assert fresh(x).argmax(1).tolist() == y.tolist()


def test_a_file_without_modules_gets_layers_from_its_weights_and_ops(saved):
    text = """net (float[n, 3] x) => (float[n, 2] y) {
        a = MatMul(x, w)  b = Add(a, bias)  c = Relu(b)  y = Gemm <transB = 1> (c, v) }"""
    model = onnx.load(saved(text, w=floats(3, 4), bias=floats(1, 4), v=floats(2, 4)))
    model.graph.initializer[2].name = model.graph.node[3].input[1] = "head.fc.weight"
    onnx.save(model, path := saved(text))
    module, x = nbt.from_onnx(path), floats(5, 3)
    assert list(nbt.probe(module, x)) == ["", "linear1", "relu1", "head", "head.fc"]
    shapes = {name: x.shape for name, x in module.state_dict().items()}
    assert shapes == {"linear1.weight": (4, 3), "linear1.bias": (4,), "head.fc.weight": (2, 4)}
    assert_allclose(module(x).numpy(), runner(path)(x)[0], atol=1e-6)
    frozen = nbt.from_onnx(path, trainable={"linear1.*": False})
    assert [name for name, _ in frozen.named_parameters()] == ["head.fc.weight"]


def test_a_mask_that_the_exporter_shared_is_no_result_of_the_first_block(saved):
    text = """net (float[n, 2] x) => (float[n, 2] y) {
        a = MatMul(x, first)  small = Abs(x)  mask = Neg(small)  b = Add(a, mask)
        c = MatMul(b, second)  y = Add(c, mask) }"""
    model = onnx.load(saved(text, first=floats(2, 2), second=floats(2, 2)))
    for place, node in enumerate(model.graph.node):
        node.name = f"/block{place // 4}/{node.op_type}"
    onnx.save(model, path := saved(text))
    inside = nbt.probe(nbt.from_onnx(path), x := floats(3, 2))
    assert inside["block0"].value.shape == (3, 2) and len(inside["block0"].calls) == 1
    assert_allclose(inside.output.numpy(), runner(path)(x)[0], atol=1e-6)


def test_inputs_are_checked_and_outputs_chosen(saved):
    text = """net (float[n, 2] x, int64[n] k) => (float[n, 2] y, int64[n] same) {
        y = Neg(x)  same = Identity(k) }"""
    model, x, k = nbt.from_onnx(saved(text)), np.ones((3, 2)), nbt.arange(3)
    out = model(x, k=k)
    assert out["y"].dtype == np.float32 and out["same"] is not k
    assert nbt.from_onnx(saved(text), outputs="y")({"x": x, "k": [0, 1, 2]}).shape == (3, 2)
    with pytest.raises(nbt.ShapeError, match="In 'x', n is 3"):
        model(x, k[:2])
    with pytest.raises(nbt.ShapeError, match=r"shapes=\{'x': \(None, None\)\}"):
        model(x[:, :1], k)
    with pytest.raises(nbt.DTypeError, match="'k' holds int64"):
        model(x, x[:, 0])
    with pytest.raises(ValueError, match="Choose from 'y', 'same'"):
        nbt.from_onnx(saved(text), outputs=["z"])


def test_a_sequence_longer_than_the_table_of_positions_is_refused(saved):
    text = """net (float[n] x) => (float[n] y) <int64[1] zero = {0}> {
        n = Shape(x)  part = Slice(table, zero, n)  y = Add(x, part) }"""
    with pytest.raises(nbt.ShapeError, match=r"With n = 4.*\(1,\)"):
        nbt.from_onnx(saved(text, table=floats(1)))(floats(4))


def test_random_ops_draw_from_the_users_generator(saved):
    text = "net (float[n] x) => (float[n] a, float[n] b) {"
    model = nbt.from_onnx(saved(text + "a = RandomUniformLike(x)  b = RandomUniformLike(x) }"))
    nbt.random.seed(1)
    draws = [x.tolist() for _ in range(2) for x in model(floats(3)).values()]
    nbt.random.seed(1)
    assert draws == [nbt.random.uniform(shape=3).tolist() for _ in range(4)]


def test_a_loop_over_a_free_length_runs_learns_and_is_exported_again(saved, tmp_path):
    text = """net (float[steps, n, 2] x) => (float[steps, 1, n, 3] y) {
        y = GRU <hidden_size = 3> (x, w, r) }"""
    path, again = saved(text, w=floats(1, 9, 2), r=floats(1, 9, 3)), tmp_path / "again.onnx"
    model, x = nbt.from_onnx(path), floats(5, 4, 2)
    with nbt.record():
        out = model(x)
    out.backward()
    assert all(abs(weight.grad).max() > 0 for weight in model.parameters())
    nbt.export_onnx(model, again, example=x[:2, :1], shapes={"x": ("length", "rows", 2)})
    for found in (out.numpy(), runner(again)(x)[0], nbt.from_onnx(again)(x).numpy()):
        assert_allclose(found, runner(path)(x)[0], atol=1e-6)


def test_a_damaged_file_is_refused(tmp_path):
    (tmp_path / "m.onnx").write_bytes((FOLDER / "mlp_dynamo.onnx").read_bytes()[:999])
    with pytest.raises(nbt.FileError, match="cut off"):
        nbt.from_onnx(tmp_path / "m.onnx")


def assert_as_in_the_runtime(path, *feeds):
    model, session, run = (
        nbt.from_onnx(path),
        nbt.Session(nbt.Graph.load(path), compile=False),
        runner(path),
    )
    for inputs in feeds:
        out = model(*inputs)
        names = [each.name for each in onnx.load(path).graph.output]
        fetched = session.run(names, dict(zip(model.input_names, inputs, strict=True)))
        for right, *found in zip(
            run(*inputs), out.values() if len(names) > 1 else [out], fetched, strict=True
        ):
            for each in found:
                assert (each.shape, each.dtype) == (right.shape, right.dtype)
                assert_allclose(np.asarray(each), right, atol=1e-6)


@pytest.mark.parametrize("k", ["Identity(n)", "Div(n, two)", "Min(n, two)", "Min(two, n)"])
def test_a_free_size_reaches_top_k(saved, k):
    text = f"""net (float[n] x) => (float[k] best, int64[k] places) <int64[1] two = {{2}}> {{
        n = Shape(x)  k = {k}  best, places = TopK <largest = 0> (x, k) }}"""
    assert_as_in_the_runtime(saved(text), *([floats(n)] for n in (1, 2, 3, 7)))


def test_a_packed_sequence_takes_any_batch_and_length():
    feeds = [(RNG.integers(9, size=(len(n), max(n))), np.array(n)) for n in ([2, 7, 1, 5], [3])]
    assert_as_in_the_runtime(FOLDER / "packed_torchscript.onnx", *feeds)


TABLE = np.array([[0, 2, -1], [1, np.nan, 3], [0, 0, 0], [5, -2, 2]], np.float32)


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ("Scaler <offset = [1.0, 2.0, 3.0], scale = [2.0, 1.0, 0.5]> (z)", "float[n, 3]"),
        ("Binarizer <threshold = 1.0> (z)", "float[n, 3]"),
        *((f'Normalizer <norm = "{norm}"> (z)', "float[n, 3]") for norm in ("MAX", "L1", "L2")),
        ("ArrayFeatureExtractor(z, columns)", "float[n, 2]"),
        ("OneHotEncoder <cats_int64s = [2, 0, 5]> (z)", "float[n, 3, 3]"),
        ("LabelEncoder <keys_floats = [2.0, 5.0], values_int64s = [7, 8]> (z)", "int64[n, 3]"),
        ("LinearRegressor <coefficients = [1.0, 2.0, 3.0], intercepts = [1.0]> (z)", "float[n, 1]"),
    ],
)
def test_the_ops_that_prepare_a_table(saved, call, result):
    text = f"""net (float[n, 3] x) => ({result} y) <int64[2] columns = {{2, 0}}> {{
        z = ai.onnx.ml.Imputer <imputed_value_floats = [4.0], replaced_value_float = nan> (x)
        y = ai.onnx.ml.{call} }}"""
    assert_as_in_the_runtime(saved(text), [TABLE])


def test_a_linear_classifier(saved):
    text = """net (float[n, 2] x) => (int64[n] label, float[n, 2] p) {
        label, p = ai.onnx.ml.LinearClassifier <coefficients = [1.0, 0.0, 0.0, 1.0],
        intercepts = [0.0, 0.5], classlabels_ints = [3, 7], post_transform = "LOGISTIC"> (x) }"""
    assert_as_in_the_runtime(saved(text), [floats(9, 2)])


def test_a_network_from_scikit_learn_with_named_classes():
    """The file is skl2onnx's, of a pipeline of RobustScaler, PCA(3) and MLPClassifier((5,))."""
    path, x = FOLDER.parent / "sklearn_mlp.onnx", floats(9, 4)
    model, (labels, rows) = nbt.from_onnx(path), runner(path)(x)
    out = model(x)
    assert [model.classes[i] for i in out["output_label"].tolist()] == labels.tolist()
    right = [[row[name] for name in model.classes] for row in rows]
    assert_allclose(out["output_probability"].numpy(), right, atol=1e-6)
    assert [name[:7] for name, _ in model.named_parameters()] == ["linear2"] * 2 + ["linear3"] * 2


def test_text_that_is_computed_with_is_refused(saved):
    text = "net (float[1] x) => (float[1] y) { z = Cast <to = 1> (words)  y = Add(x, z) }"
    with pytest.raises(nbt.FileError, match=r"'words'.*string"):
        nbt.from_onnx(saved(text, words=np.array(["1.5"], object)))


@pytest.mark.parametrize(
    "pool",
    [
        nn.AdaptiveMaxPool1d(1),
        nn.AdaptiveAvgPool1d(3),
        nn.AdaptiveMaxPool2d((2, 1)),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveMaxPool3d(1),
    ],
    ids=repr,
)
def test_pooling_over_a_free_size_is_exported(pool, tmp_path):
    rank = int(type(pool).__name__[-2])
    free = {"x": ("batch", 2, *"abc"[:rank])}
    nbt.export_onnx(pool, tmp_path / "m.onnx", example=floats(1, 2, *[6] * rank), shapes=free)
    x = floats(3, 2, *(7, 5, 4)[:rank])
    assert_allclose(runner(tmp_path / "m.onnx")(x)[0], pool(x).numpy(), atol=1e-6)

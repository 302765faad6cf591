"""`run.predict`, and a predictor's file."""

import copy
import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import nbtensor as nbt
from nbtensor import nn, optim

ROWS = 300


@pytest.fixture
def pets():
    rng = np.random.default_rng(0)
    kind = rng.integers(0, 3, ROWS)
    return pd.DataFrame(
        {
            "weight": np.where(
                rng.random(ROWS) < 0.1, np.nan, 1000 * kind + rng.normal(9, 50, ROWS)
            ),
            "coat": np.array(["short", "long", "none"])[kind],
            "born": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, ROWS), "D"),
            "kind": np.array(["dog", "cat", "fish"])[kind],
        }
    )


def trained(model, data, loss=nn.cross_entropy, **options):
    optimizer = optim.Adam(model.parameters(), lr=0.05)
    options = {"epochs": 8, "compile": False} | options
    return nbt.fit(model, data, loss=loss, optimizer=optimizer, **options)


@pytest.fixture
def run(pets):
    nbt.random.seed(0)
    table = nbt.read_table(pets, "kind", scale=True)
    layers = nn.Linear(table.X.shape[1], 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)
    return trained(nn.Sequential(*layers), table)


def test_classes_have_names_and_probabilities_are_the_softmax_of_the_outputs(run, pets):
    assert (run.predict(pets, kind="classes") == pets["kind"]).mean() > 0.98
    powers = np.exp(run.predict(pets).astype(float))
    chances = run.predict(pets, kind="probabilities")
    np.testing.assert_allclose(chances, powers / powers.sum(1, keepdims=True))
    assert run.predictor.classes == ["cat", "dog", "fish"]


def test_a_frame_a_file_a_table_and_its_array_agree(run, pets, tmp_path):
    new = pets.drop(columns="kind").iloc[:7, ::-1].assign(owner="x")
    new.to_csv(tmp_path / "new.csv", index=False, sep=";")
    table = nbt.read_table(new, like=run.predictor)
    for source in (new, tmp_path / "new.csv", table, table.X):
        np.testing.assert_allclose(run.predict(source), run.predict(pets)[:7], atol=1e-5)


def test_a_table_that_was_scaled_by_itself_is_refused(run, pets):
    other = nbt.read_table(pets[:200], "kind", scale=True)
    with pytest.raises(nbt.DataError, match=r"'weight' is scaled otherwise.*like=train"):
        run.predict(other)
    train = nbt.read_table(pets, "kind", scale=True)
    with pytest.raises(nbt.DataError, match="scaled otherwise in the validation table"):
        trained(run.predictor.model, train, validation=other)


def test_an_unseen_category_is_reported_at_the_call(run, pets):
    with pytest.warns(UserWarning, match="'curly': 2") as caught:
        run.predict(pets[:2].assign(coat="curly"))
    assert caught[0].filename == __file__


def test_the_columns_of_a_plain_frame_are_matched_by_name():
    X = pd.get_dummies(pd.DataFrame({"a": [0.1, 0.9, 0.5, 0.2], "c": list("xyxy")}))
    model = nn.Linear(3, 2)
    run = trained(model, (X, [0, 1, 0, 1]))
    np.testing.assert_array_equal(run.predict(X[X.columns[::-1]]), run.predict(X))
    np.testing.assert_allclose(model(X).numpy(), run.predict(X), rtol=1e-5, atol=1e-6)
    assert nbt.tensor(X).tolist()[0][1:] == [1, 0]
    with pytest.raises(nbt.DataError, match="'c_y' has no one match"):
        run.predict(X.drop(columns="c_y"))


def hinge(output, y):
    return nbt.maximum(1 - output * y, 0).mean()


@pytest.mark.parametrize(
    ("last", "loss", "no"),
    [
        ((), nn.binary_cross_entropy_with_logits, 0),
        ((nn.Sigmoid(),), nn.binary_cross_entropy, 0),
        ((), lambda out, y: nn.binary_cross_entropy(nn.sigmoid(out), y), 0),
        ((), hinge, -1),
    ],
)
@pytest.mark.parametrize("width", [1, 2])
def test_yes_or_no_is_read_as_the_loss_reads_it(last, loss, no, width):
    nbt.random.seed(0)
    X = np.random.default_rng(0).normal(size=(ROWS, 2)).astype("f")
    y = np.where(X[:, :width] > 0, 1, no).astype("f")
    run = trained(nn.Sequential(nn.Linear(2, width), *last), (X, y), loss)
    classes, chances = run.predict(X, kind="classes"), run.predict(X, kind="probabilities")
    assert chances.shape == (ROWS, 2) and (classes.reshape(y.shape) == y).mean() > 0.93
    np.testing.assert_array_equal((chances[:, 1] if width == 1 else chances) > 0.5, classes == 1)


def test_logits_that_happen_to_add_up_to_one_are_still_logits():
    model = nn.Linear(2, 2, bias=False)
    X = np.random.default_rng(0).normal(size=(50, 2)).astype("f")
    run = trained(model, (X, X.argmax(1)))
    model.load_state_dict({"weight": nbt.eye(2)})
    np.testing.assert_allclose(run.predict([[1, 0]], kind="probabilities"), [[0.731, 0.269]], 2e-3)


def test_a_regression_has_no_classes_and_bad_rows_are_named():
    X = np.random.default_rng(0).random((20, 2))
    run = trained(nn.Linear(2, 1), (X, X[:, :1]), nn.mse_loss)
    assert run.predict(X).shape == (20, 1)
    with pytest.raises(ValueError, match="cannot give classes"):
        run.predict(X, kind="classes")
    with pytest.raises(nbt.DataError, match=r"X\[0, 1\] is nan"):
        run.predict([[1, np.nan]])
    with pytest.raises(nbt.DataError, match=r"x\[None\]"):
        run.predict(X[0])
    with pytest.raises(nbt.DataError, match="got a file"):
        run.predict("new.csv")


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(5, 2), nn.Linear(2, 2)

    def forward(self, ids, x):
        hidden = self.words(ids) + x
        return {"scores": self.out(hidden), "hidden": hidden}


def test_several_inputs_and_outputs_over_many_batches(tmp_path):
    ids, x = np.arange(2500) % 5, np.linspace(0, 1, 5000, dtype="f").reshape(-1, 2)
    model = TwoWays()
    run = trained(model, (ids, x, ids % 2), lambda o, y: nn.cross_entropy(o["scores"], y), epochs=1)
    run.predictor.save(tmp_path / "p.safetensors")
    for predictor in (run, nbt.Predictor.load(tmp_path / "p.safetensors")):
        for name, values in predictor.predict(ids, x).items():
            wanted = model(nbt.tensor(ids), nbt.tensor(x))[name].numpy()
            np.testing.assert_allclose(values, wanted, atol=1e-5)


def test_a_dataset_is_predicted_in_order():
    X = np.random.default_rng(0).random((600, 2), "f")
    dataset = nbt.data.ArrayDataset(X, X.argmax(1))
    run = trained(nn.Linear(2, 2), dataset, epochs=1)
    np.testing.assert_allclose(run.predict(dataset), run.predict(X), atol=1e-6)


def test_a_run_keeps_neither_the_data_nor_in_a_copy_the_model():
    X = np.zeros((1000, 2), "f")
    run, alive = trained(nn.Linear(2, 2), (X, np.zeros(1000, int)), epochs=1), weakref.ref(X)
    del X
    gc.collect()
    assert alive() is None
    with pytest.raises(ValueError, match="holds no model"):
        copy.deepcopy(run).predict([[1, 2]])


def test_a_new_process_predicts_the_same_from_the_file_alone(run, pets, tmp_path):
    run.predictor.save(tmp_path / "pets.safetensors")
    pets.to_csv(tmp_path / "pets.csv", index=False)
    code = (
        "import json, nbtensor as nbt; p = nbt.Predictor.load('pets.safetensors');"
        "found = [p.predict('pets.csv', kind=k).tolist() for k in ('outputs', 'classes')];"
        "print(json.dumps(found))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    outputs, classes = json.loads(printed)
    np.testing.assert_array_equal(outputs, run.predict(pets))
    assert classes == run.predict(pets, kind="classes").tolist()
    saved = nbt.load(tmp_path / "pets.safetensors")
    run.predictor.model.load_state_dict(saved["model"])
    assert sum(x.size for x in saved.get("constants", {}).values()) < 8  # no weight is there twice


def test_a_loaded_predictor_can_be_saved_again(run, pets, tmp_path):
    run.predictor.save(path := tmp_path / "p.safetensors")
    nbt.Predictor.load(path).save(path)
    np.testing.assert_array_equal(nbt.Predictor.load(path).predict(pets), run.predict(pets))


def test_one_row_is_asked_for_as_a_frame(run, pets):
    for row in (pets.iloc[0], pets.iloc[0].to_dict()):
        with pytest.raises(nbt.DataError, match=r"pd.DataFrame\(\[row\]\)"):
            run.predict(row)
        np.testing.assert_array_equal(run.predict(pd.DataFrame([row])), run.predict(pets[:1]))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum().item() > 0 else -x)


def test_a_model_with_no_graph_is_saved_as_weights(tmp_path):
    X, path = np.eye(2, dtype="f"), tmp_path / "p.safetensors"
    run = trained(Branching(2, 2), (X, [0, 1]))
    with pytest.raises(Exception, match="graph=False"):
        run.predictor.save(path)
    assert not path.exists()
    run.predictor.save(path, graph=False)
    with pytest.raises(nbt.FileError, match="pass a model"):
        nbt.Predictor.load(path)
    loaded = nbt.Predictor.load(path, Branching(2, 2))
    np.testing.assert_array_equal(*(p.predict(X, kind="probabilities") for p in (loaded, run)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors, metadata: metadata.pop("nbtensor.predictor"), "no predictor"),
        (lambda tensors, metadata: metadata.update({"nbtensor.crc32": "0"}), "checksum"),
        (lambda tensors, metadata: metadata.update({"nbtensor.predictor_version": "9"}), "Upgrade"),
        (lambda tensors, metadata: tensors.pop("model/0.weight"), "damaged"),
        (lambda tensors, metadata: tensors.update({"model/0.bias": np.ones(3, "f")}), "damaged"),
    ],
)
def test_a_faulty_file_is_refused(run, tmp_path, change, words):
    run.predictor.save(path := tmp_path / "p.safetensors")
    with safe_open(path, "numpy") as file:
        names, metadata = file.keys(), file.metadata()
        tensors = {name: file.get_tensor(name) for name in names}
    change(tensors, metadata)
    save_file(tensors, path, metadata)
    with pytest.raises(nbt.FileError, match=words):
        nbt.Predictor.load(path)


def test_a_file_of_version_1_opens(pets):
    predictor = nbt.Predictor.load(Path(__file__).parent / "files" / "predictor-v1.safetensors")
    assert (predictor.predict(pets, kind="classes") == pets["kind"]).mean() > 0.98

"""DataFrames and files going in; tables and figures coming out."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from problems import assert_same_run, blobs, train

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.training import feeds

X, y = blobs()
TABLE = pd.DataFrame(X, columns=[*"abcde"]).assign(label=y)
FEATURES, LABELS = TABLE.drop(columns="label"), TABLE["label"]


def test_a_dataframe_of_mixed_dtypes_trains_as_its_numbers():
    mixed = FEATURES.assign(
        a=X[:, 0] > 0, b=y, c=pd.array(y, "Int64"), d=pd.array(X[:, 3], "Float64")
    )
    numbers = np.column_stack([X[:, 0] > 0, y, y, X[:, 3:]])
    expected = train(data=(numbers, y), validation=(numbers, y))
    for labels in (LABELS, LABELS.astype("category"), LABELS.astype("Int64")):
        assert_same_run(train(data=(mixed, labels), validation=(mixed, labels)), expected, 0)


def test_whole_numbers_train_as_floats():
    whole = (X * 3).astype(int)
    options = {"make": lambda: nn.Linear(5, 1), "loss": nn.mse_loss}
    tables = train(data=(pd.DataFrame(whole), TABLE[["label"]]), **options)
    assert_same_run(tables, train(data=(whole * 1.0, y[:, None] * 1.0), **options))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": TABLE}, r"one DataFrame.*drop\(columns"),
        ({"data": (FEATURES.assign(c="red"), LABELS)}, r"X\['c'\] holds .*'red'"),
        ({"data": (FEATURES.assign(c=pd.Timestamp(0)), LABELS)}, r"X\['c'\] holds datetime"),
        (
            {"data": (FEATURES.mask(np.isin(X, X[7, 1])), LABELS)},
            r"X\['b'\] has no value.*position 7",
        ),
        ({"data": (FEATURES, LABELS.astype("Int64").mask(y == 1))}, "y has no value.*dropna"),
        ({"data": (FEATURES.sort_values("a"), LABELS)}, r"different orders.*y.loc\[X.index\]"),
        ({"data": (FEATURES, y), "validation": (TABLE[[*"abdce"]], y)}, "2 is 'c' .* but 'd'"),
        ({"data": list(zip(X, y, strict=True))}, r"Loader\(samples\)"),
    ],
)
def test_a_table_is_never_misread(options, words):
    with pytest.raises(nbt.DataError, match=words):
        train(**options)


@pytest.mark.parametrize("view", [lambda x: x, np.asarray, lambda x: np.asarray(x)[::-1]])
def test_a_mapped_file_is_shuffled_and_read_a_little_at_a_time(tmp_path, monkeypatch, view):
    inputs, labels = blobs(20_000, 400)  # 64 MB
    np.save(tmp_path / "X.npy", inputs)
    mapped = view(np.load(tmp_path / "X.npy", mmap_mode="r"))
    options = {"make": lambda: nn.Linear(400, 3), "batch_size": 64, "metrics": "accuracy"}
    expected = train(data=(view(inputs), labels), validation=(view(inputs), labels), **options)
    monkeypatch.setattr(feeds, "_CHUNK_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        result = train(data=(mapped, labels), validation=(mapped, labels), **options)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()
    assert_same_run(result, expected, 0)


def test_the_history_is_a_table():
    run, _ = train(epochs=2, validation=(X, y), metrics="accuracy")
    table = pd.DataFrame(run.to_columns())
    assert list(table) == ["step", "loss", "accuracy", "val_loss", "val_accuracy", "lr"]
    assert table["loss"].tolist() == run.history["loss"]
    measured = run.to_dataframe().dropna()
    assert measured.index.tolist() == list(run.steps_of("accuracy")) == [4, 8]
    assert measured["val_loss"].tolist() == run.history["val_loss"]


def test_the_figure_has_every_curve():
    run, _ = train(epochs=2, validation=(X, y), metrics="accuracy")
    figure = run.plot()
    for axes, name in zip(figure.axes, ("loss", "accuracy"), strict=True):
        assert (axes.get_ylabel(), axes.get_yscale()) == (name, "linear")
        for line, key in zip(axes.lines, (name, f"val_{name}"), strict=True):
            assert list(line.get_xdata()) == list(run.steps_of(key))
            assert list(line.get_ydata()) == run.history[key]
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert [axes.get_yscale() for axes in run.plot("loss", log=True).axes] == ["log"]
    with pytest.raises(ValueError, match=r"no 'f1'.*\['loss', 'accuracy'\]"):
        run.plot("f1")


def test_a_long_curve_is_thinned_but_keeps_its_spike_and_marks():
    losses = [1.0] * 100_000 + [np.nan]
    losses[12_345] = 99.0
    figure = nbt.Run({"loss": losses, "$x^$": []}, changes=[(500, "lr", 0.1)]).plot()
    axes = figure.axes[0]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == 99
    assert max(len(line.get_xdata()) for line in axes.lines) == 250
    assert axes.get_yscale() == "log" and [text.get_text() for text in axes.texts] == ["lr 0.1"]
    assert "training not finite at 100,001" in axes.get_legend_handles_labels()[1]
    assert figure._repr_png_()


@pytest.mark.parametrize("name", ["data", "validation"])
@pytest.mark.parametrize(
    ("wrong", "words"), [("a.csv", "'a.csv'.*read_table"), ({"X": [1]}, r"\['X'\].*\(X, y\)")]
)
def test_a_path_or_a_dict_is_not_taken_for_batches(name, wrong, words):
    model = nn.Linear(1, 1)
    given = {"data": ([[1.0]], [[1.0]]), name: wrong}
    with pytest.raises(nbt.DataError, match=f"{name} is .*{words}"):
        nbt.fit(model, loss=nn.mse_loss, optimizer=optim.SGD(model.parameters(), 0.1), **given)

"""Training on Dask arrays, whose rows stay on the workers."""

from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from cluster_problems import LABELS, VALUES, X, assert_same, network, train
from distributed import futures_of
from local_clusters import held, until
from sklearn.metrics import f1_score

import nbtensor as nbt
from nbtensor import nn

UNEVEN = (40, 0, 3, 1, 35, 24)


def chunked(y=LABELS):
    """The targets are cut elsewhere, and the inputs across their columns too."""
    return da.from_array(X.astype("float64"), (UNEVEN, (2, 3))), da.from_array(y, 50)


def test_uneven_chunks_give_what_one_process_gives(client):
    settings = {"loss": partial(nn.cross_entropy, weight=[0.2, 1, 5]), "metrics": "accuracy"}
    shared = train(chunked(), validation=chunked(), cluster=client, **settings)
    assert_same(shared, train(validation=(X, LABELS), compile=False, **settings))
    assert shared[0].backend == "llvm"
    until(lambda: not held(client))


def test_validation_in_chunks_is_measured_as_a_whole(client):
    rows = np.argsort(LABELS).repeat(25)  # sorted by class, and more than one slice
    held_out, loss = (X[rows], LABELS[rows]), partial(nn.cross_entropy, weight=[0.2, 1, 5])
    chunks = tuple(da.from_array(x, 700) for x in held_out)
    run, model = train(validation=chunks, cluster=client, loss=loss, metrics="f1")
    scores = model(nbt.tensor(held_out[0], "float32"))
    assert run.history["val_loss"][-1] == pytest.approx(loss(scores, held_out[1]).item(), rel=1e-5)
    f1 = f1_score(held_out[1], scores.numpy().argmax(1), average="macro")
    assert run.history["val_f1"][-1] == pytest.approx(f1)


def test_a_checkpoint_compares_every_row_wherever_it_lies(client, tmp_path):
    settings = {"checkpoint": tmp_path / "run", "compile": False}
    train(validation=(X, LABELS), steps=2, **settings)
    run, _ = train(chunked(), validation=chunked(), cluster=client, steps=3, **settings)
    assert (run.resumed_at, run.changes) == (2, [])
    (labels := LABELS.copy())[-2] = (LABELS[-2] + 1) % 3
    with pytest.raises(nbt.FileError, match="is of another run"):
        train(chunked(labels), validation=chunked(), cluster=client, **settings)
    until(lambda: not held(client))


@pytest.mark.parametrize("order", [{"shuffle": False}, {"replacement": True}])
def test_a_loss_that_needs_the_rows_in_their_order(client, order):
    def loss(output, target):
        return nn.mse_loss(output[1:] - output[:-1], target[1:] - target[:-1])

    settings = {"loss": loss, "compile": False, **order}
    shared = train((chunked()[0], VALUES), cluster=client, **settings)
    assert_same(shared, train((X, VALUES), **settings))


def test_persisted_chunks_stay_where_they_are(client):
    first, second = sorted(client.nthreads())
    parts = [
        client.persist(da.from_array(rows, (20, 5)) + 0, workers=[worker])
        for rows, worker in ((X[:80], first), (X[80:], second))
    ]
    until(lambda: all(future.done() for future in futures_of(parts)))
    places, before = client.who_has(futures_of(parts)), held(client)
    run, _ = train((da.concatenate(parts), LABELS), cluster=client, compile=False)
    assert {worker.address: worker.rows for worker in run.workers} == {first: 160, second: 46}
    assert client.who_has(futures_of(parts)) == places
    until(lambda: held(client) == before)
    for future in futures_of(parts):
        future.release()
    until(lambda: not held(client))


@pytest.mark.parametrize("average_every", [1, 3])
def test_batch_statistics_do_not_depend_on_the_chunks(client, average_every):
    def make():
        return network(nn.BatchNorm1d(8), nn.Dropout(0.1))

    data = X[np.argsort(LABELS)], np.sort(LABELS)  # each worker holds other classes
    settings = {"make": make, "cluster": client, "compile": False, "average_every": average_every}
    assert_same(train([da.from_array(x, 52) for x in data], **settings), train(data, **settings), 0)


@pytest.mark.parametrize("compile", [True, False])
def test_a_model_that_mixes_rows_gets_whole_batches(client, compile):
    settings = {"make": lambda: network(lambda x: x - x.mean(0)), "compile": compile}
    run, model = train(chunked(), cluster=client, **settings)
    assert_same((run, model), train(**settings))
    assert run.backend == ("llvm" if compile else "eager")


def test_bad_arrays_are_named(client):
    inputs, labels = chunked()
    spoilt = X.copy()
    spoilt[45, 2] = np.nan
    short = da.from_delayed(dask.delayed(np.zeros)((100, 5)), (103, 5), float)
    for data, words in [
        ((da.from_array(spoilt, (40, 5)), labels), r"from row 40: X\[5, 2\] is nan"),
        ((inputs[labels > 0], labels[labels > 0]), "compute_chunk_sizes"),
        ((inputs, labels[:-1]), "same number of rows"),
        ((inputs, labels.astype(str)), "real numbers"),
        ((inputs, LABELS.astype(str)), "The data: y holds <U"),
        ((short, labels), "differ in their number of rows"),
        (inputs, r"as \(X, y\)"),
    ]:
        with pytest.raises(nbt.DataError, match=words):
            train(data, cluster=client)
    with pytest.raises(nbt.LabelError) as caught:
        train(chunked(np.where(np.arange(103) == 1, 7, LABELS)), cluster=client)
    assert "raised on worker" in caught.value.__notes__[0]
    until(lambda: not held(client))

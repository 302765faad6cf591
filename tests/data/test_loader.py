import gc
import threading

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import nbtensor as nbt
from nbtensor import data, nn, optim

X = np.arange(20.0).reshape(10, 2)
Y = np.arange(10)


class Calls(data.Dataset):
    """Sample i is whatever the function makes of i."""

    def __init__(self, function, count=10):
        self.function, self.count = function, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.function(index)


def listed(batches):
    return [[part.numpy().tolist() for part in batch] for batch in batches]


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "nbtensor-loader"]


SOURCES = {
    "arrays": (X, Y),
    "tensors": (nbt.tensor(X), nbt.tensor(Y)),
    "frames": (pd.DataFrame(X, index=Y[::-1]), pd.Series(Y, index=Y[::-1])),
    "lists": (X.tolist(), Y.tolist()),
    "samples": list(zip(X, Y, strict=True)),
    "class": Calls(lambda i: (nbt.tensor(X[i]), i)),
    "subset": data.ArrayDataset(X[::-1], Y[::-1]).subset(slice(None, None, -1)),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"replacement": True}], ids=str)
def test_a_loader_gives_what_batches_gives(source, options):
    expected = nbt.batches((X, Y), 4, **options)
    epochs = [listed(expected), listed(expected)]
    assert epochs[0] != epochs[1]
    nbt.random.seed(0)
    loader = data.Loader(SOURCES[source], 4, **options)
    assert [listed(loader), listed(loader)] == epochs
    assert len(loader) == len(expected)
    assert [part.dtype for part in next(iter(loader))] == [nbt.float32, nbt.int64]


@pytest.mark.parametrize("shuffle", [True, False])
def test_random_batches_are_the_same_for_any_number_of_workers(shuffle):
    images = np.random.default_rng(0).random((24, 1, 6, 6))
    noisy = data.ArrayDataset(images, np.zeros(24)).map(lambda x, y: (x, data.rng().random()))

    def two_epochs(count, seed=0):
        nbt.random.seed(seed)
        loader = data.Loader(
            noisy,
            3,
            shuffle=shuffle,
            transform=lambda x: data.random_flip(data.random_crop(x, 6, padding=2)),
            workers=count,
        )
        seen = []
        for _ in range(2):
            for batch in loader:
                seen += listed([[*batch, nbt.random.uniform()]])  # as dropout would draw
        return seen

    alone = two_epochs(0)
    assert len({draw for _, draws, _ in alone for draw in draws}) == 48
    assert two_epochs(1) == two_epochs(5) == alone != two_epochs(0, seed=1)


def test_workers_run_side_by_side_and_order_is_kept():
    second_done = threading.Event()

    def sample(index):
        if index == 0:
            assert second_done.wait(30)
        second_done.set()
        return index

    loader = data.Loader(Calls(sample), 1, shuffle=False, workers=2)
    assert [batch.item() for batch in loader] == list(range(10))
    assert not workers()


def test_workers_stay_a_bounded_way_ahead_and_end_though_the_iterator_is_kept():
    seen = []
    loader = data.Loader(Calls(lambda i: seen.append(i) or i, 99), 1, shuffle=False, workers=2)
    batches = iter(loader)
    next(batches)
    for thread in workers():
        thread.join(30)
    assert not workers()
    assert sorted(seen) == list(range(5))
    assert [batch.item() for batch in batches] == list(range(1, 99))


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("kind", [KeyError, SystemExit, KeyboardInterrupt])
def test_an_error_comes_at_its_turn_and_stops_the_workers(count, kind):
    def sample(index):
        if index == 5:
            raise kind("broken")
        return index

    got = []
    with pytest.raises(kind, match="broken") as caught:
        for batch in data.Loader(Calls(sample), 2, shuffle=False, workers=count):
            got += batch.numpy().tolist()
    assert got == [0, 1, 2, 3]
    assert not workers()
    assert caught.traceback[-1].name == "sample"
    if kind is KeyError:
        assert "sample 5" in caught.value.__notes__[0]


@pytest.mark.parametrize("count", [0, 2])
def test_stop_iteration_in_a_dataset_does_not_end_the_epoch_quietly(count):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(data.Loader(Calls(lambda _: next(iter(()))), workers=count))


def test_leaving_the_loop_stops_the_workers():
    for _ in data.Loader(Calls(lambda i: np.sort(np.ones(50_000)), 500), 5, workers=3):
        break
    gc.collect()
    assert not workers()


@pytest.mark.parametrize("count", [0, 2])
def test_samples_are_never_read_under_the_callers_record(count):
    with nbt.record():
        (batch,) = data.Loader(Calls(lambda _: nbt.is_recording()), workers=count)
    assert not batch.numpy().any()


def test_changing_a_sample_or_a_batch_leaves_the_data_whole():
    def spoil(x):
        x[...] = -1
        return x

    values = X.copy()
    list(data.Loader(data.ArrayDataset(values).map(spoil)))
    list(data.Loader(values, shuffle=False, transform=spoil))
    list(data.Loader(list(values), 1, transform=spoil))
    assert_array_equal(values, X)


def test_padding():
    words, tags = [[5, 6, 7], [], [8]], [[1, 1, 1], [], [2]]
    options = {"shuffle": False, "lengths": True}
    ((x, lengths, y),) = data.Loader((words, tags), pad=(0, -100), pad_multiple=4, **options)
    assert_array_equal(x.numpy(), np.int64([[5, 6, 7, 0], [0, 0, 0, 0], [8, 0, 0, 0]]), strict=True)
    assert lengths.numpy().tolist() == [3, 0, 1]
    assert y.numpy()[2].tolist() == [2, -100, -100, -100]

    samples = [{"x": np.ones((1, 2)), "y": 3}, {"x": np.ones((2, 1)), "y": 4}]
    (batch,) = data.Loader(samples, pad=9, **options)
    assert {key: part.numpy().tolist() for key, part in batch.items()} == {
        "x": [[[1, 1], [9, 9]], [[1, 9], [1, 9]]],
        "lengths": [1, 2],
        "y": [3, 4],
    }
    assert listed(data.Loader([[1], [2, 3]], pad=0, **options)) == [[[[1, 0], [2, 3]], [1, 2]]]


def test_collate_builds_the_batch():
    def collate(words):
        return np.array([len(word) / 2 for word in words]), words

    ((halves, words),) = data.Loader(["a", "abc"], shuffle=False, collate=collate)
    assert_array_equal(halves.numpy(), np.float32([0.5, 1.5]), strict=True)
    assert words == ["a", "abc"]


@pytest.mark.parametrize(
    "source, options, message",
    [
        ([[1], [2, 3]], {}, r"dataset\[0\] has shape \(1,\) but dataset\[1\] .*pad=0"),
        ([[1], [[2]]], {"pad": 0}, "Reshape"),
        ([[1], [2, 3]], {"pad": 0.5}, "pad is 0.5.*int64"),
        ([np.uint8([1])], {"pad": -1}, "pad is -1.*uint8"),
        ([([1], 2)], {"pad": (0, 0, 0)}, "one for each part"),
        ([(1, 2), (1,)], {}, "same parts"),
        ([(1, "cat")], {}, r"dataset\[0\]\[1\] is 'cat'"),
        ([], {}, "no samples"),
        ((X, Y[:3]), {}, "X has 10 but y has 3"),
        ((X, None), {}, "y "),
        (iter([1]), {}, "no numbered samples"),
        (X, {"transform": lambda x: x[0]}, "whole batch"),
        (X, {"transform": lambda x: None}, "transform's result is None"),
        (X, {"transform": [data.flip]}, "one function"),
        (X, {"pad": True}, "number to fill with"),
        (X, {"lengths": True}, "pad=0"),
        (X, {"workers": -1}, "workers"),
        (X, {"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_input_is_explained(source, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(data.Loader(source, shuffle=False, **options))


def test_split_and_subset():
    dataset = data.ArrayDataset(Y)
    parts = [list(part) for part in dataset.split(0.5, 0.3, 0.2)]
    joined = [sample for part in parts for sample in part]
    assert list(map(len, parts)) == [5, 3, 2]
    assert sorted(joined) == list(Y) != joined
    assert list(dataset.split(0.8, 0.2, shuffle=False)[1]) == [8, 9]
    assert list(dataset.subset(Y % 4 == 0).subset([-1, 0])) == [8, 0]
    with pytest.raises(ValueError, match="add up to 1"):
        dataset.split(0.8)
    with pytest.raises(nbt.DataError, match="empty"):
        dataset.split(0.99, 0.01)


def test_a_subclass_of_array_dataset_is_asked_for_its_samples():
    class Doubled(data.ArrayDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    (batch,) = data.Loader(Doubled(Y), shuffle=False)
    assert_array_equal(batch.numpy(), 2 * Y)


def test_fit_trains_on_a_loader_as_on_its_arrays():
    def history(train, validation):
        nbt.random.seed(0)
        model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.2), nn.Linear(8, 10))
        optimizer = optim.SGD(model.parameters(), lr=0.01)
        options = {"epochs": 3, "batch_size": 4, "validation": validation, "live": False}
        return nbt.fit(model, train, loss=nn.cross_entropy, optimizer=optimizer, **options).history

    expected = history((X, Y), (X, Y))
    got = history(data.Loader((X, Y), 4, workers=2), data.Loader((X, Y), 3, shuffle=False))
    assert len(got["loss"]) == 9
    for name, values in expected.items():
        assert got[name] == pytest.approx(values, rel=1e-5)
    assert not workers()


def fit_on(arrays, **options):
    model = nn.Linear(2, 10)
    optimizer = optim.SGD(model.parameters())
    nbt.fit(model, arrays, loss=nn.cross_entropy, optimizer=optimizer, epochs=1, **options)


@pytest.mark.parametrize(
    "use", [nbt.batches, data.Loader, fit_on, lambda pair: fit_on((X, Y), validation=pair)]
)
def test_a_table_without_a_target_says_how_to_name_one(use, tmp_path):
    (path := tmp_path / "table.csv").write_text("a,b\n1,2\n3,4\n")
    with pytest.raises(nbt.DataError, match=r"y is None.*target="):
        use(nbt.read_table(path))

"""What the recorded cases cannot show: threads, repeatability, shortcuts and messages."""

import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as nbt
from nbtensor import mx
from nbtensor.mx import autograd, nd
from nbtensor.mx.gluon.data import ArrayDataset, DataLoader, SimpleDataset
from nbtensor.mx.gluon.data.dataloader import default_batchify_fn, default_mp_batchify_fn
from nbtensor.mx.gluon.data.vision import transforms as T

PIXELS = np.random.default_rng(0).integers(0, 256, (7, 10, 12, 3), np.uint8)


def pictures(kind=ArrayDataset):
    return kind(nd.array(PIXELS, dtype="uint8"), np.arange(7, dtype=np.int32))


def joined(loader):
    return np.concatenate([X.asnumpy() for X, _ in loader])


def test_augmented_batches_repeat_after_a_seed_with_any_number_of_workers():
    steps = [T.RandomResizedCrop(5), T.RandomFlipLeftRight(), T.RandomColorJitter(0.3, 0.3)]
    data = pictures().transform_first(T.Compose([*steps, T.ToTensor(), T.RandomRotation((0, 90))]))
    runs = []
    for workers in (1, 3):
        nbt.random.seed(1)
        loader = DataLoader(data, 2, num_workers=workers)
        runs.append([joined(loader), joined(loader)])
    assert_array_equal(runs[0], runs[1])
    assert not np.array_equal(*runs[0])


def test_workers_load_at_the_same_time_and_end_when_the_loop_is_left():
    both, threads = threading.Barrier(2, timeout=20), set()

    def meet(number):
        threads.add(threading.current_thread())
        if number < 2:
            both.wait()
        return number

    for batch in DataLoader(SimpleDataset(range(50)).transform(meet), 1, num_workers=2):
        assert batch.asscalar() == 0
        break
    assert len(threads) >= 2
    assert not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_at_its_batch_and_names_the_sample(workers):
    data = SimpleDataset([1, 2, 4, 0]).transform(lambda x: 4 // x)
    batches = iter(DataLoader(data, 2, num_workers=workers))
    assert next(batches).asnumpy().tolist() == [4, 2]
    with pytest.raises(ZeroDivisionError, match="sample 3 of the dataset"):
        next(batches)


def test_workers_make_the_kind_of_array_that_their_caller_uses():
    loader = DataLoader([1.0, 2.0], 2, num_workers=1, prefetch=0)
    with mx.util.np_shape(), mx.util.np_array():
        assert type(next(iter(loader))) is mx.np.ndarray
    assert type(next(iter(loader))) is nd.NDArray


@pytest.mark.parametrize("method", range(5))
def test_a_batch_at_once_equals_its_samples_one_by_one(method):
    steps = [T.CropResize(1, 0, 9, 8), T.Resize((5, 11), interpolation=method), T.Cast()]
    steps += [T.ToTensor(), T.Normalize((0.4, 0.5, 0.6), 0.2)]
    data = pictures().shard(2, 1).transform_first(T.Compose(steps))
    assert data._stacked(np.arange(2)) is not None
    at_once, singly = (
        next(iter(DataLoader(data, 2, sampler=[2, 0], batchify_fn=join)))
        for join in (None, default_batchify_fn)
    )
    for got, want in zip(at_once, singly, strict=True):
        assert_array_equal(got.asnumpy(), want.asnumpy(), strict=True)


def test_subclasses_and_hooks_see_every_sample():
    class Dark(ArrayDataset):
        def __getitem__(self, index):
            picture, label = super().__getitem__(index)
            return picture * 0, label

    class FirstChannel(T.ToTensor):
        def hybrid_forward(self, F, x):
            return super().hybrid_forward(F, x)[0]

    assert not joined(DataLoader(pictures(Dark).transform_first(T.ToTensor()), 4)).any()
    got = joined(DataLoader(pictures().transform_first(FirstChannel()), 4))
    assert_allclose(got, PIXELS[..., 0] / 255, rtol=1e-6)
    watched, shapes = T.ToTensor(), []
    watched.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    joined(DataLoader(pictures().transform_first(T.Compose([watched])), 4))
    assert shapes == [(10, 12, 3)] * 7


def test_writing_to_a_batch_leaves_the_data_as_it_was():
    X, y = nd.ones((2, 3)), np.ones(2)
    loaders = DataLoader(ArrayDataset(X, y), 2), DataLoader([(X[0], y[:1])], 1, num_workers=1)
    batch = next(mx.io.NDArrayIter(X, y, 2))
    for part in [*batch.data, *batch.label, *(p for loader in loaders for b in loader for p in b)]:
        part[:] = 5
    assert (X.asnumpy() == 1).all() and (y == 1).all()


def test_gradients_flow_through_a_batch():
    X = nd.ones((3, 2))
    X.attach_grad()
    with autograd.record():
        (batch,) = DataLoader(ArrayDataset(X), 3, sampler=[2, 2, 0])
    batch.backward()
    assert X.grad.asnumpy()[:, 0].tolist() == [1, 0, 2]


def test_samples_are_stacked_into_shared_memory():
    rows = [nd.array([1, 2]), nd.array([3, 4])]
    by_hand = nd.stack(*rows, out=nd.empty((2, 2), ctx=mx.Context("cpu_shared", 0)))
    for batch in (by_hand, default_mp_batchify_fn(rows)):
        assert batch.asnumpy().tolist() == [[1, 2], [3, 4]]
        assert batch.context == mx.Context("cpu_shared", 0)


def test_a_batchify_function_may_hand_any_iterable_of_arrays_to_nd_array():
    data = [(np.float32([n, n]), n) for n in range(3)]
    loader = DataLoader(data, 3, batchify_fn=lambda rows: list(map(nd.array, zip(*rows))))  # noqa: B905
    ((X, y),) = loader
    assert (X.asnumpy().tolist(), y.asnumpy().tolist()) == ([[0, 0], [1, 1], [2, 2]], [0, 1, 2])
    assert_array_equal(nd.array(row for row in X).asnumpy(), X.asnumpy())


def test_a_transformed_dataset_can_be_pickled():
    data = pictures().transform_first(T.Compose([T.RandomBrightness(0), T.Resize(3), T.ToTensor()]))
    assert_array_equal(pickle.loads(pickle.dumps(data))[4][0].asnumpy(), data[4][0].asnumpy())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: DataLoader([1], 0), ValueError, "batch_size is 0"),
        (lambda: DataLoader([1], 1, last_batch="drop"), ValueError, "'discard'"),
        (lambda: DataLoader([nd.ones(2), nd.ones(3)], 2), mx.MXNetError, r"\(2,\) but .* \(3,\)"),
        (lambda: DataLoader([[1], [1, 2]], 2), ValueError, "batchify_fn"),
        (lambda: DataLoader(["cat", "dog"], 2), TypeError, "'cat'"),
        (lambda: pictures().transform_first([T.Cast()]), TypeError, "function or a block"),
        (lambda: mx.io.NDArrayIter(np.ones(3), np.ones(4)), AssertionError, r"\(3,\), \(4,\)"),
        (lambda: mx.io.NDArrayIter(np.ones(3), None, 2, False, "keep"), ValueError, "roll_over"),
        (lambda: mx.io.ImageRecordIter(), NotImplementedError, "ImageFolderDataset"),
        (lambda: mx.image.ImageDetIter(), NotImplementedError, "batchify_fn"),
        (lambda: mx.gluon.data.RecordFileDataset("a.rec"), NotImplementedError, "RecordIO"),
    ],
)
def test_a_mistake_is_named(make, error, message):
    with pytest.raises(error, match=message):
        list(make())


def test_an_iterator_cuts_along_the_axis_that_its_layout_names():
    steps = np.arange(6).reshape(2, 3)
    batches = mx.io.NDArrayIter(steps, batch_size=2, layout="TN")
    assert batches.provide_data == [("data", (2, 2))]
    assert [b.data[0].asnumpy().tolist() for b in batches] == [[[0, 1], [3, 4]], [[2, 0], [5, 3]]]


def test_a_metric_sums_in_double_precision():
    metric = mx.metric.MAE()
    for error in (2**24, 1, 1):
        metric.update(nd.array([error]), nd.zeros(1))
    assert metric.sum_metric == 2**24 + 2

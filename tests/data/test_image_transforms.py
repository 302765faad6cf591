import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as nbt
from nbtensor import data

IMAGE = np.arange(30, dtype=np.float32).reshape(5, 6)
BATCH = np.arange(200 * 3 * 25).reshape(200, 3, 5, 5)


def test_resize_takes_pixels_at_their_centres():
    assert_allclose(data.resize([[0.0, 4.0]], (1, 4)), [[0, 1, 3, 4]])
    assert_array_equal(data.resize(np.uint8([[0, 255]]), (1, 4)), np.uint8([[0, 64, 191, 255]]))
    assert data.resize([[1, 2**60 + 1]], (1, 4), method="nearest").tolist() == [
        [1, 1, 2**60 + 1, 2**60 + 1]
    ]
    assert data.resize(IMAGE, (1, 2), method="nearest").tolist() == [[13, 16]]


def test_shrinking_averages_and_bicubic_does_not_wrap_round():
    stripes = np.tile([0.0, 1.0], (1, 45))
    assert_allclose(data.resize(stripes, (1, 10))[0, 1:-1], 0.5, atol=0.01)
    edge = data.resize(np.uint8([[0, 0, 255, 255]]), (1, 16), method="bicubic")[0]
    assert edge.dtype == np.uint8
    assert (np.diff(edge.astype(int)) >= 0).all()


def test_resize_treats_each_plane_alone():
    batch = np.random.default_rng(0).random((2, 3, 6, 8), np.float32)
    assert_array_equal(data.resize(batch, (9, 5))[1, 2], data.resize(batch[1, 2], (9, 5)))


def test_crop_and_flip():
    assert_array_equal(data.crop(IMAGE, (3, 2)), IMAGE[1:4, 2:4])
    assert_array_equal(data.crop(IMAGE, 2, top=3, left=0), IMAGE[3:, :2])
    assert_array_equal(data.flip(IMAGE), IMAGE[:, ::-1])
    assert_array_equal(data.flip(IMAGE, vertical=True), IMAGE[::-1])


def test_each_image_gets_its_own_window_and_all_channels_share_it():
    padded = np.pad(BATCH, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-1)
    corners = [(top, left) for top in range(3) for left in range(4)]
    used = set()
    for cut, image in zip(data.random_crop(BATCH, (5, 4), padding=1, fill=-1), padded, strict=True):
        (corner,) = [(t, s) for t, s in corners if (image[:, t : t + 5, s : s + 4] == cut).all()]
        used.add(corner)
    assert used == set(corners)


def test_each_image_is_flipped_whole_or_not_at_all():
    result = data.random_flip(BATCH, 0.25)
    flipped = (result == BATCH[..., ::-1]).all((1, 2, 3))
    assert 30 < flipped.sum() < 70
    assert_array_equal(result[~flipped], BATCH[~flipped])
    assert_array_equal(data.random_flip(IMAGE, 1, vertical=True), IMAGE[::-1])


def test_the_seed_repeats_the_draws():
    first, second = data.random_flip(BATCH), data.random_flip(BATCH)
    nbt.random.seed(0)
    assert_array_equal(data.random_flip(BATCH), first)
    assert (first != second).any()


def test_normalize():
    pixels = np.uint8([[[0, 255]], [[51, 102]]])
    result = data.normalize(pixels, [0.5, 0.2], [0.5, 0.1])
    assert result.dtype == np.float32
    assert_allclose(result, [[[-1, 1]], [[0, 2]]], atol=1e-6)
    assert_array_equal(data.normalize(IMAGE, 1, 2), (IMAGE - 1) / 2, strict=True)


CALLS = [
    lambda x: data.resize(x, (5, 6)),
    lambda x: data.crop(x, (5, 6)),
    lambda x: data.random_crop(x, (5, 6)),
    lambda x: data.flip(data.flip(x)),
    lambda x: data.random_flip(x, 0),
    data.normalize,
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("image", [IMAGE, IMAGE[None], IMAGE[None, None]])
def test_the_result_is_a_new_array_of_the_same_kind(call, image):
    assert_array_equal(call(image), image, strict=True)
    assert call(image).flags.writeable and not np.shares_memory(call(image), image)
    assert_array_equal(call(nbt.tensor(image)).numpy(), image, strict=True)


@pytest.mark.parametrize("call", CALLS)
def test_a_gradient_is_not_dropped_silently(call):
    image = nbt.tensor(IMAGE)
    image.attach_grad()
    with nbt.record(), pytest.raises(nbt.GradientError):
        call(image)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: data.flip(np.zeros((32, 32, 3))), "channels last"),
        (lambda: data.flip(np.zeros(784)), r"shape \(784,\)"),
        (lambda: data.random_flip(np.zeros((64, 8, 8))), r"images\[:, None\]"),
        (lambda: data.crop(IMAGE, 6), "does not fit"),
        (lambda: data.crop(IMAGE, 2, top=-1), "top in 0 to 3"),
        (lambda: data.resize(IMAGE, 0), "size is 0"),
        (lambda: data.resize(IMAGE, 2, method="area"), "bilinear"),
        (lambda: data.random_flip(IMAGE, 50), "probability"),
        (lambda: data.normalize(IMAGE, [1, 2, 3]), "mean has 3"),
        (lambda: data.normalize(IMAGE, 0, 0), "std is 0"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()

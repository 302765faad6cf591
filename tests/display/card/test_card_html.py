import io
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest
from display.markup import Markup
from PIL import Image

from nbtensor.display import palette
from nbtensor.display.card import Card, card_html, subject_of, summarise

W = np.array([[1.76, -0.4], [-0.98, 2.24], [0.15, -1.87]], "float32")


def draw(array, name="a", **more):
    array = np.asarray(array)
    summary = summarise(array)
    return card_html(
        Card(name, array.shape, str(array.dtype), "cpu", array.nbytes, summary, **more)
    )


def test_a_small_card_reads_in_order():
    assert Markup(draw(W, "W")).text == (
        "W (3, 2) float32 cpu 24 B "
        "0 1 0 1.76 −0.40 1 −0.98 2.24 2 0.15 −1.87 "
        "min max mean std −1.87 2.24 0.150 1.45"
    )


def test_a_small_card_with_its_gradient_is_under_6_kb():
    assert len(draw(W, attached=True, gradient=summarise(-W), memory="owner").encode()) < 6000


def test_the_grad_badge_fills_once_there_is_a_gradient():
    fill = palette.translucent(palette.GRADIENT, 0.22)
    before = draw(W, attached=True)
    after = draw(W, attached=True, gradient=summarise(np.array([[3.0, 0], [0, 0], [0, -4]])))
    assert "none until backward()" in Markup(before).text
    assert fill not in before
    assert Markup(after).text.endswith("min max norm zeros −4 3 5 4")
    assert fill in after


def test_alarms_say_what_and_where():
    words = Markup(draw([1, np.inf, np.inf], attached=True, gradient=summarise(W * np.nan))).words
    assert {"2 inf", "6 NaN in grad"} <= set(words)
    assert palette.ALARM not in draw(W)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.float32(3.5), "a () float32 cpu 4 B 3.50"),
        (np.zeros((0, 3)), "a (0, 3) float64 cpu 0 B empty"),
        ([True, False, True], "True False True true 2 false 1"),
        (np.array([2**63 - 1, -(2**63)]), "9223372036854775807 −9223372036854775808"),
        (np.array([60000, 60000], "float16"), "mean 60000 std 0"),
        ([1 + 2j, -0.5j], "1.00+2.00j 0−0.50j"),
        ([1e-7, 3e-9], "1e−7 3e−9"),
        (np.arange(8).reshape(2, 2, 2), "[1, :, :] 0 1 0 4 5 1 6 7"),
        (np.arange(100, 125), "20 120 121 122 123 124 min"),
        (np.zeros((100, 100)), "every value is 0"),
        (np.ones((100, 100), bool), "every value is True"),
        (np.eye(1000), "the mean of 8 × 8 values"),
        (np.arange(9000).reshape(100, 9, 10), "Down: axis 0. Across: axes 1 to 2."),
        (np.broadcast_to(1.0, (50_000, 50_000)), "from a sample: 3,750,150 of 2,500,000,000"),
    ],
)
def test_each_kind_of_array_gets_its_own_view(array, expected):
    assert expected in Markup(draw(array)).text


def extremes(dtype):
    if dtype.kind in "fc":
        info = np.finfo(dtype)
        return [info.min, info.max, info.smallest_subnormal, 0, np.nan, np.inf]
    return [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 1]


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "i8", "f2", ">f4", "f8", "c8", "c16"])
@pytest.mark.parametrize(
    "shape", [(), (1,), (5, 0), (3, 4), (1, 30), (500,), (500, 1), (30, 40), (2,) * 8]
)
def test_any_array_is_drawn_in_silence(dtype, shape):
    values = extremes(np.dtype(dtype))
    for chosen in (values, values[:2], values[2:4] or values, values[-1:]):
        array = np.resize(np.array(chosen, dtype), shape)
        with warnings.catch_warnings(), np.errstate(all="raise"):
            warnings.simplefilter("error")
            page = Markup(draw(array, attached=True, gradient=summarise(array)))
        assert str(array.dtype) in page.words
        for image in page.images():
            if image.startswith(b"<svg"):
                ElementTree.fromstring(image)
                assert b"nan" not in image and b"inf" not in image


def test_a_lone_nan_in_a_large_array_is_named_painted_and_shown_close_up():
    array = np.random.default_rng(0).normal(size=(1024, 1024))
    array[300, 900] = np.nan
    html = draw(array)
    page = Markup(html)
    assert "1 NaN at [300, 900] 897 898 899 900 901 902 903 299" in page.text
    assert "all 1,048,576 values read" in page.words
    pixels = np.asarray(Image.open(io.BytesIO(page.images()[0])).convert("RGBA"))
    red = np.argwhere((pixels == (*palette.channels(palette.ALARM), 255)).all(-1))
    assert np.abs(red * 1024 / len(pixels) - (300, 900)).max() < 8
    assert len(html.encode()) < 60_000


def test_a_name_stays_text():
    name = '<script>"x"</script>&amp;'
    page = Markup(draw(W, name))
    assert page.words[0] == name
    assert "script" not in page.tags


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["last", "first"])
def test_a_batch_of_images_is_drawn_as_images_in_either_channel_order(order):
    batch = np.zeros((100, 16, 16, 3), "uint8")
    batch[0, :8, :, 0] = batch[1, :, 8:, 2] = 255
    page = Markup(draw(batch.transpose(order)))
    assert "The first 64 of 100 images." in page.text
    assert "black is 0 and white is 255" in page.text
    montage = Image.open(io.BytesIO(page.images()[0])).convert("RGB")
    tile = montage.width // 16
    spots = [(0.25, 0.25), (0.25, 0.75), (1.25, 0.25), (1.75, 0.25)]
    colours = [montage.getpixel((int(x * tile), int(y * tile))) for x, y in spots]
    assert colours == [(255, 0, 0), (0, 0, 0), (0, 0, 0), (0, 0, 255)]


@pytest.mark.parametrize(
    "shape", [(64, 3, 32, 32), (2000, 1500, 3), (500, 28, 28), (3, 1, 99, 300)]
)
def test_images_of_noise_stay_small(shape):
    html = draw(np.random.default_rng(0).random(shape, "float32"))
    assert "Read as" in html
    assert len(html.encode()) < 150_000


def montage_of(array):
    return Image.open(io.BytesIO(Markup(draw(array)).images()[0])).convert("RGB")


@pytest.mark.parametrize("shape", [(24, 8, 8), (5, 3, 32, 32), (60, 200, 3), (16, 16, 1)])
def test_small_images_are_enlarged_to_fill_the_montage(shape):
    width, height = (side / 2 for side in montage_of(np.random.default_rng(0).random(shape)).size)
    assert width <= 544 and height <= 224
    assert width > 480 or height > 200


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("float32", 1)])
def test_an_rgba_image_is_drawn_over_white(dtype, white):
    image = np.zeros((16, 16, 4), dtype)
    image[..., 0] = image[:12, :, 3] = white
    montage = montage_of(image)
    spots = [(10, 10), (10, montage.height - 10)]
    assert [montage.getpixel(spot) for spot in spots] == [(255, 0, 0), (255, 255, 255)]


def test_four_features_are_not_taken_for_rgba():
    rng = np.random.default_rng(0)
    for array in rng.random((32, 32, 4)), np.eye(4)[rng.integers(0, 4, (32, 32))]:
        assert "Read as" not in draw(array)


@pytest.mark.parametrize(
    ("at", "columns"), [(0, "0 1 2 3"), (150, "148 149 150 151"), (299, "296 297 298 299")]
)
def test_a_close_up_of_long_numbers_drops_columns_but_not_its_subject(at, columns):
    array = np.full((300, 300), -1.23e-11)
    array[7, at] = np.nan
    assert f"1 NaN at [7, {at}] {columns} 6 −1.23e−11" in Markup(draw(array)).text


def test_a_nan_among_images_is_pointed_out_instead():
    batch = np.random.default_rng(0).random((100, 1, 8, 8))
    batch[90, 0, 2, 3] = np.nan
    assert "1 NaN at [90, 0, 2, 3]" in Markup(draw(batch)).text


def test_an_outlier_is_named_and_leaves_the_rest_of_the_map_its_colour():
    array = np.random.default_rng(0).normal(size=(256, 256))
    array[30, 200] = 1e9
    page = Markup(draw(array))
    assert "Outlier 1e9 at [30, 200]" in page.text
    assert {"outlier", "without outliers"} <= set(page.words)
    alpha = np.asarray(Image.open(io.BytesIO(page.images()[0])).convert("RGBA"))[..., 3]
    assert alpha.mean() > 40


def test_a_large_card_counts_zeros_nan_and_infinity():
    array = np.arange(1000.0).reshape(25, 40) % 10
    array[0, 1:4] = np.nan, np.inf, -np.inf
    found = Markup(draw(array)).text
    assert "zeros (10.0%) NaN inf" in found and " 100 1 2" in found


def test_masked_values_are_dashes_and_what_they_hide_counts_for_nothing():
    def text(array):
        return Markup(card_html(subject_of(array).card())).text

    found = text(np.ma.array([1, np.nan, 1e9, 3], mask=[0, 1, 1, 0]))
    assert found.endswith("2 masked 0 1 2 3 1 – – 3 min 1 max 3 mean 2 std 1")
    assert "900 masked" in text(np.ma.masked_all((30, 30)))
    assert "true 1 false 0" in text(np.ma.array([True, True], mask=[0, 1]))
    array = np.ma.masked_greater(np.arange(900.0).reshape(30, 30), 32)
    array[0, 0] = np.nan
    assert "1 NaN at [0, 0] 0 1 2 3 4 5 6 0 NaN 1 2 3 4 5 6 1 30 31 32 – –" in text(array)

import colorsys
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import nbtensor as nbt
from nbtensor import mx
from nbtensor.mx import image, nd
from nbtensor.mx.gluon.data.vision import ImageFolderDataset
from nbtensor.mx.gluon.data.vision import transforms as T

PIXELS = np.random.default_rng(0).integers(0, 256, (7, 9, 3), np.uint8)
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def picture():
    return nd.array(PIXELS, dtype="uint8")


def encoded(pixels, mode=None, form="PNG"):
    source, file = Image.fromarray(pixels), io.BytesIO()
    source.convert(mode or source.mode).save(file, form)
    return file.getvalue()


def test_crop_resize_normalise_by_functions_equals_the_same_by_transforms(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(PIXELS))
    start = image.imread(tmp_path / "a.png")
    window, box = image.center_crop(image.resize_short(start, 14, interp=1), (10, 8))
    scaled = image.color_normalize(window.astype("float32") / 255, nd.array(MEAN), nd.array(STD))
    steps = [T.Resize(14, keep_ratio=True), T.CenterCrop((10, 8)), T.ToTensor()]
    composed = T.Compose([*steps, T.Normalize(MEAN, STD)])(start)
    assert (box, composed.shape) == ((4, 3, 10, 8), (3, 8, 10))
    assert_allclose(composed.asnumpy(), scaled.transpose((2, 0, 1)).asnumpy(), atol=1e-6)


def test_a_mask_is_cropped_where_its_picture_was():
    places = nd.arange(63).reshape(7, 9, 1)
    window, box = image.random_crop(picture(), (4, 3))
    chosen = image.fixed_crop(places, *box).asnumpy().astype(int)[..., 0]
    assert_array_equal(window.asnumpy(), PIXELS.reshape(-1, 3)[chosen])


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
def test_every_kind_of_png_gives_three_channels_or_one(mode):
    content = encoded(PIXELS, mode)
    want = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    assert_array_equal(image.imdecode(content).asnumpy(), want, strict=True)
    gray = image.imdecode(nd.array(list(content), dtype="uint8"), flag=0).asnumpy()
    assert_allclose(gray, want @ np.array([[0.299], [0.587], [0.114]]), atol=0.51)


def test_sixteen_bits_are_scaled_to_eight():
    content = encoded(np.uint16([[0, 0x1234, 0xFFFF]]))
    assert image.imdecode(content, 0).asnumpy().ravel().tolist() == [0, 0x12, 255]


@pytest.mark.parametrize("form", ["PNG", "JPEG", "BMP"])
def test_a_file_that_is_cut_short_is_refused_by_name(tmp_path, form):
    content = encoded(PIXELS, form=form)
    for length in (0, 5, 30, len(content) * 3 // 4):
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(mx.MXNetError, match="cut'"):
            image.imread(tmp_path / "cut")


def test_a_folder_of_folders_is_a_dataset(tmp_path):
    for name in ("dog/b.PNG", "dog/a.png", "dog/notes.txt", "cat/z.png", "list.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(encoded(PIXELS))
    with pytest.warns(UserWarning, match="leaves out 2, such as .*notes.txt"):
        data = ImageFolderDataset(tmp_path, transform=lambda x, y: (x[0], y * 10))
    assert data.synsets == ["cat", "dog"]
    assert [(path[-5:], y) for path, y in data.items] == [("z.png", 0), ("a.png", 1), ("b.PNG", 1)]
    assert [label for _, label in data] == [0, 10, 10]
    assert_array_equal(data[2][0].asnumpy(), PIXELS[0])


def test_the_middle_column_of_a_flipped_picture_stays():
    assert_array_equal(nd.image.flip_left_right(picture()).asnumpy(), PIXELS[:, ::-1])


@pytest.mark.parametrize("turns", [0, 0.3, 1.9])
def test_hue_turns_the_colour_wheel(turns):
    colours = np.float32([*PIXELS[0], [9, 9, 9], [255, 255, 0]])
    wheel = [colorsys.rgb_to_hls(*colour / 255) for colour in colours.astype(float)]
    want = [colorsys.hls_to_rgb((hue + turns) % 1, *rest) for hue, *rest in wheel]
    got = nd.image.random_hue(nd.array(colours[None]), turns, turns).asnumpy()[0]
    assert_allclose(got / 255, want, atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        T.RandomFlipLeftRight,
        T.RandomFlipTopBottom,
        lambda: T.RandomBrightness(0.5),
        lambda: T.RandomContrast(0.5),
        lambda: T.RandomSaturation(0.5),
        lambda: T.RandomHue(0.5),
        lambda: T.RandomColorJitter(0.4, 0.4, 0.4, 0.1),
        lambda: T.RandomLighting(0.5),
    ],
)
def test_a_random_transform_varies_even_when_hybridized_and_repeats_after_a_seed(make):
    def run(step):
        nbt.random.seed(3)
        return np.stack([step(source).asnumpy() for _ in range(12)])

    source, hybridized = picture(), make()
    hybridized.hybridize()
    results = run(make())
    assert (results.dtype, results.shape[1:]) == (np.uint8, PIXELS.shape)
    assert len(np.unique(results[2:], axis=0)) > 1
    assert_array_equal(run(hybridized), results)
    assert_array_equal(source.asnumpy(), PIXELS)


def test_brightness_covers_its_range():
    step, one = T.RandomBrightness(0.5), nd.ones((1, 1, 1))
    factors = [step(one).asscalar() for _ in range(100)]
    assert 0.5 <= min(factors) < 0.6 and 1.4 < max(factors) <= 1.5


def test_no_jitter_gives_the_picture_back():
    assert_array_equal(T.RandomColorJitter()(picture()).asnumpy(), PIXELS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: T.Normalize(MEAN, STD)(x), "ToTensor"),
        (lambda x: T.RandomHue(0.1)(T.ToTensor()(x)), "before ToTensor"),
        (lambda x: image.imresize(x, 0, 3), "0 x 3"),
        (lambda x: image.fixed_crop(x, 20, 0, 3, 3, (2, 2)), "0 x 3"),
        (lambda x: nd.image.crop(x, -1, 0, 3, 3), "x=-1"),
        (lambda x: image.copyMakeBorder(x, 1, 1, -1, 1), "negative"),
    ],
)
def test_a_mistake_with_a_picture_is_named(call, message):
    with pytest.raises(mx.MXNetError, match=message):
        call(picture())

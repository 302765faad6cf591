"""The layers that are written in other ops: they compile, export, take free sizes and explain."""

import numpy as np
import onnxruntime
import pytest
import test_matches_pytorch as pytorch
import twin_cases as cases

import nbtensor as nbt
from nbtensor import data, nn

pytestmark = pytest.mark.filterwarnings("error")
zeros = nbt.zeros
IMAGES, VOLUMES = zeros((1, 2, 4, 4)), zeros((1, 2, 3, 4, 4))


def run_exported(path, *arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


@pytest.mark.parametrize("name", cases.COMPOSED)
def test_compiled_results_and_gradients_are_pytorchs(name):
    case, module, _ = pytorch.prepared(name, "float32")
    compiled = nbt.jit(module.train(case.train), strict=True)
    found = pytorch.differentiated(compiled, case.arrays(), "float32", case.train)
    found |= {f"gradient {key}": p.grad for key, p in module.named_parameters()}
    found |= {f"buffer {key}": b for key, b in module.named_buffers()}
    pytorch.assert_same(found, pytorch.answers(name), "float32", 1e-4)


@pytest.mark.parametrize("name", cases.COMPOSED)
def test_an_exported_layer_gives_the_same(name, tmp_path):
    is_old = np.lib.NumpyVersion(onnxruntime.__version__) < "1.32.0"
    if is_old and (name == "avg3d" or name.startswith("local response")):
        pytest.skip("this ONNX Runtime may miscount a mean whose axes are padded differently")
    case, module, _ = pytorch.prepared(name, "float32")
    arrays, path = [array.astype("float32") for array in case.arrays()], tmp_path / "layer.onnx"
    free_batch = name not in ("conv3d same", "transpose3d dilated", "instance1d")  # they have none
    free_batch = free_batch and not name.startswith("affine")  # `size` fixes it
    nbt.export_onnx(module, path, tuple(map(nbt.tensor, arrays)), batch=free_batch)
    (found,) = run_exported(path, *arrays)
    np.testing.assert_allclose(found, module(*arrays).numpy(), 1e-4, 1e-4)


def warped(x):
    theta = nbt.broadcast_to(nbt.tensor([[0.8, -0.5, 0.1], [0.5, 0.8, 0]]), (x.shape[0], 2, 3))
    return nn.grid_sample(x, nn.affine_grid(theta, x.shape), padding_mode="reflection")


@pytest.mark.parametrize(
    "layer",
    [
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=1.5, mode="bicubic"),
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
        nn.Upsample((4, 9)),
        lambda x: nn.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True),
        lambda x: nn.interpolate(x[..., ::2, ::2], x.shape[2:], mode="bilinear"),
        warped,
        nn.InstanceNorm2d(2, affine=True),
        nn.LocalResponseNorm(2, 0.5),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.Sequential(
            lambda x: x[:, None],
            nn.ConvTranspose3d(1, 2, 2, 2),
            nn.Conv3d(2, 1, 3),
            nn.MaxPool3d(2),
        ),
    ],
)
def test_free_sizes(layer):
    with nbt.Graph() as graph:
        x = graph.placeholder("x", ("batch", 2, "height", "width"))
        y = layer(x)
    with nbt.Session(graph) as session:
        for shape in [(1, 2, 6, 7), (2, 2, 5, 4)]:
            images = nbt.random.normal(shape=shape)
            np.testing.assert_allclose(session.run(y, {x: images}), layer(images), 1e-4, 1e-5)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_dropout_of_whole_channels(rank):
    layer, x = getattr(nn, f"Dropout{rank}d")(), nbt.ones((10, 10, *[2] * rank))
    assert (layer(x) == 1).all()
    channels = layer.train()(x).reshape(100, -1).numpy()
    assert {tuple(set(channel)) for channel in channels} == {(0,), (2,)}


def test_a_missing_pixel_spoils_only_its_neighbours():
    x = nbt.ones((1, 1, 8, 8))
    x[..., 0, 0] = np.nan
    assert np.isnan(nn.interpolate(x, scale_factor=2, mode="bilinear").numpy()).sum() == 9
    assert nn.grid_sample(x, [[[[-3.0, -3.0], [1e30, 0.0]]]]).tolist() == [[[[0, 0]]]]


def test_dtypes_of_resized_images():
    labels = nbt.tensor([[[1, 2**60 + 1]]])
    assert nn.interpolate(labels, 3).tolist() == [[[1, 1, 2**60 + 1]]]
    assert nn.interpolate(labels, 3, mode="linear").dtype == nbt.float32
    half = nbt.full((1, 2, 3, 3), 60_000, nbt.float16)
    for out in (
        nn.interpolate(half, 5, mode="bicubic"),
        nn.rms_norm(half, 3),
        nn.instance_norm(half),
    ):
        assert out.dtype == nbt.float16 and nbt.isfinite(out).all()


def test_resizing_to_the_same_size_gives_a_copy():
    x = zeros((1, 1, 3))
    nn.interpolate(x, 3)[...] = 1
    assert not x.any()


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_antialiasing_is_pillows(method):
    x = nbt.random.uniform(shape=(2, 3, 17, 9))
    ours = nn.interpolate(x, (5, 12), mode=method, antialias=True)
    np.testing.assert_allclose(ours, data.resize(x, (5, 12), method=method), atol=1e-5)


def test_only_unusual_settings_are_printed():
    assert repr(nn.InstanceNorm2d(3)) == "InstanceNorm2d(3)"
    assert repr(nn.BatchNorm3d(3, bias=False)) == "BatchNorm3d(3, bias=False)"
    assert repr(nn.Upsample(scale_factor=2)) == "Upsample(scale_factor=2)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: nn.Conv3d(2, 1, 1)(zeros((2, 4, 4))),
            r"\(batch, channels, depth, height, width\)",
        ),
        (lambda: nn.Conv3d(4, 1, 2)(VOLUMES), r"4 channels.*has 2.*transpose\(0, 4, 1, 2, 3\)"),
        (lambda: nn.ConvTranspose3d(3, 1, 2)(VOLUMES), r"3 channels.*\(1, 2, 3, 4, 4\)"),
        (lambda: nn.Conv3d(2, 1, 4)(VOLUMES), r"conv3d: .*\(4, 4, 4\).*size \(3, 4, 4\)"),
        (lambda: nn.max_pool3d(VOLUMES, 4), r"max_pool3d: .*size \(3, 4, 4\)"),
        (lambda: nn.AvgPool3d((2, 2)), "kernel_size is .2, 2.*3 of them"),
        (lambda: nn.dropout3d(zeros((2, 2, 2))), "depth, height, width"),
        (lambda: nn.BatchNorm2d(2)(VOLUMES), "volumes BatchNorm3d"),
        (lambda: nn.InstanceNorm2d(3, affine=True)(IMAGES), r"instance_norm: .*shape \(3,\)"),
        (lambda: nn.InstanceNorm1d(2)(zeros((4, 2, 1))), "too few for a variance"),
        (lambda: nn.instance_norm(IMAGES, use_input_stats=False), "Pass running_mean"),
        (lambda: nn.RMSNorm(3)(IMAGES), r"rms_norm: normalized_shape is \(3,\)"),
        (lambda: nn.LocalResponseNorm(0), "size is 0"),
        (lambda: nn.Upsample(), "exactly one"),
        (lambda: nn.Upsample(2, mode="cubic"), "'cubic'. Choose from"),
        (lambda: nn.Upsample(2, align_corners=True), "'nearest' has no use"),
        (lambda: nn.Upsample(2, recompute_scale_factor=True), "needs scale_factor"),
        (lambda: nn.interpolate(zeros((4, 4)), 2), r"x\[None\]"),
        (lambda: nn.interpolate(IMAGES[0], 2, mode="bilinear"), "Choose 'linear'"),
        (lambda: nn.interpolate(IMAGES, 2.5), "size is 2.5"),
        (lambda: nn.interpolate(IMAGES, (2, 2, 2)), "2 of them"),
        (lambda: nn.interpolate(IMAGES, scale_factor=-1), "above 0"),
        (lambda: nn.interpolate(IMAGES, scale_factor=0.1), r"\(4, 4\) to \(0, 0\)"),
        (lambda: nn.interpolate(IMAGES, 2, antialias=True), "works with .'bilinear'"),
        (lambda: nn.interpolate(IMAGES, 2, mode="lanczos"), "needs it"),
        (lambda: nn.grid_sample(IMAGES, zeros((1, 2, 4, 4))), r"shape \(1, 2, 4, 4\) does not fit"),
        (lambda: nn.grid_sample(IMAGES, zeros((3, 4, 4, 2))), "does not fit"),
        (lambda: nn.grid_sample(IMAGES, zeros((1, 4, 4, 2)), padding_mode="edge"), "'border'"),
        (lambda: nn.affine_grid(zeros((2, 3)), IMAGES.shape), r"Pass \(batch, 2, 3\)"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()

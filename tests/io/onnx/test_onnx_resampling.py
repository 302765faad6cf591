"""The resampling layers are exported as Resize and GridSample wherever those give the same."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_runtime import op_types, runner

import nbtensor as nbt
from nbtensor import nn

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize(
    ("rank", "settings", "is_one_op"),
    [
        (2, {"scale_factor": (2, 3)}, True),
        (1, {"scale_factor": 7, "mode": "nearest-exact"}, True),
        (2, {"size": (10, 21)}, "fixed"),
        (2, {"scale_factor": 1.5}, False),
        (1, {"scale_factor": 1.5, "mode": "linear"}, True),
        (2, {"scale_factor": (0.5, 1), "mode": "bilinear"}, True),
        (2, {"size": (1, 9), "mode": "bilinear"}, True),
        (2, {"size": (1, 9), "mode": "bilinear", "align_corners": True}, True),
        (2, {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}, True),
        (2, {"scale_factor": 1.7, "mode": "bilinear"}, False),
        (2, {"scale_factor": 2, "mode": "bicubic"}, True),
        (2, {"scale_factor": 1.7, "mode": "bicubic", "align_corners": True}, True),
        (2, {"scale_factor": 0.5, "mode": "bilinear", "antialias": True}, False),
        (3, {"scale_factor": 2, "mode": "trilinear"}, True),
    ],
    ids=str,
)
def test_interpolate(rank, settings, is_one_op, is_free, tmp_path):
    def model(x):
        return nn.interpolate(x, **settings)

    x, path = floats(2, 2, *(5, 7, 3)[:rank]), tmp_path / "m.onnx"
    shapes = {"x": ("n", 2, *"abc"[:rank])} if is_free else None
    nbt.export_onnx(model, path, example=x, shapes=shapes)
    assert ("Resize" in op_types(path)) == (is_one_op is True or (is_one_op and not is_free))
    assert "Resize" not in op_types(path) or "GatherND" not in op_types(path)
    assert_allclose(runner(path)(x)[0], model(x).numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "align"),
    [
        *product(
            [2],
            ["bilinear", "nearest", "bicubic"],
            ["zeros", "border", "reflection"],
            [False, True],
        ),
        (3, "bilinear", "reflection", False),
        (3, "nearest", "zeros", True),
    ],
)
def test_grid_sample(rank, mode, padding, align, tmp_path):
    def model(x, grid):
        return nn.grid_sample(x, grid, mode, padding, align)

    inputs, path = (
        (floats(2, 2, *(5, 4, 3)[:rank]), floats(2, *[6] * rank, rank)),
        tmp_path / "m.onnx",
    )
    nbt.export_onnx(model, path, example=inputs)
    assert op_types(path) == ["GridSample"]
    assert_allclose(runner(path)(*inputs)[0], model(*inputs).numpy(), atol=1e-5)

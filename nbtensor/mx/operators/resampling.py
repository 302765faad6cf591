"""Operators that give images another size, or read them at other places."""

import math
from functools import reduce
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.mx.operators.operands import as_tuple, one_of
from nbtensor.mx.operators.table import operator
from nbtensor.mx.operators.windows import Deconvolution
from nbtensor.nn.pooling import adaptive_avg_pool2d
from nbtensor.nn.resampling import affine_grid, grid_sample, interpolate, resizing_taps


def _images(x: Tensor) -> tuple[int, ...]:
    if x.ndim != 4:
        raise ShapeError(f"got shape {x.shape}. Pass (batch, channels, height, width).")
    return x.shape


@operator()
def UpSampling(
    *data: Tensor,
    scale: int,
    sample_type: str,
    num_filter: int = 0,
    multi_input_mode: str = "concat",
) -> Tensor:
    """Images made `scale` times as large: by "nearest" pixels, or "bilinear" with a weight.

    Several images are all brought to the first one's new size, and then joined or added up.
    """
    one_of("sample_type", sample_type, "nearest", "bilinear")
    one_of("multi_input_mode", multi_input_mode, "concat", "sum")
    _, channels, height, _ = _images(data[0])
    if sample_type == "bilinear":
        images, weight = data
        how = {"stride": (scale, scale), "pad": (scale // 2,) * 2, "num_group": channels}
        return Deconvolution(images, weight, kernel=(2 * scale - scale % 2,) * 2, **how)  # type: ignore[arg-type]
    factors = [height * scale // _images(x)[2] for x in data]
    large = [interpolate(x, scale_factor=n) for x, n in zip(data, factors, strict=True)]
    return nbt.concat(large, 1) if multi_input_mode == "concat" else reduce(Tensor.__add__, large)


@operator()
def Crop(
    *data: Tensor, offset: Any = (0, 0), h_w: Any = (0, 0), center_crop: bool = False
) -> Tensor:
    """Images cut to the size `h_w`, or to that of a second array."""
    height, width = _images(data[0])[2:]
    rows, columns = _images(data[1])[2:] if len(data) > 1 else h_w
    top, left = ((height - rows) // 2, (width - columns) // 2) if center_crop else offset
    if not (0 <= top <= height - rows and 0 <= left <= width - columns and rows and columns):
        raise ShapeError(f"{rows} x {columns} at {(top, left)} does not fit {height} x {width}.")
    return data[0][:, :, top : top + rows, left : left + columns]


@operator("contrib.AdaptiveAvgPooling2D")
def AdaptiveAvgPooling2D(data: Tensor, output_size: Any = 1) -> Tensor:
    """Average pooling, with windows chosen to give this height and width."""
    _images(data)
    return adaptive_avg_pool2d(data, ((as_tuple(output_size) or (1,)) * 2)[:2])


def _resizing_matrix(old: int, new: int, align_corners: bool, like: Tensor) -> Tensor:
    """(old, new). Two products with such matrices are quicker than resizing a batch itself."""
    if min(old, new) < 1:
        raise ShapeError(f"a side of {old} cannot be resized to {new}. Each must be at least 1.")
    indices, weights = resizing_taps(old, new, None, "linear", bool(align_corners), False)
    matrix = np.zeros((old, new))
    np.add.at(matrix, (indices, np.arange(new)), weights)
    return nbt.tensor(matrix, like.dtype, device=like.device)


@operator("contrib.BilinearResize2D")
def BilinearResize2D(
    data: Tensor,
    like: Tensor | None = None,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: str = "size",
    align_corners: bool = True,
) -> Tensor:
    """Images at another size: this one, a multiple of theirs, or that of `like`."""
    one_of("mode", mode, "size", "like")
    rows, columns = _images(data)[2:]
    height = int(rows * scale_height) if scale_height else height
    width = int(columns * (scale_width or scale_height or 0)) or width
    if mode == "like" and like is not None:
        height, width = _images(like)[2:]
    down = _resizing_matrix(rows, height, align_corners, data)
    return down.T @ data @ _resizing_matrix(columns, width, align_corners, data)


@operator()
def GridGenerator(data: Tensor, transform_type: str, target_shape: Any = (0, 0)) -> Tensor:
    """The grid for `BilinearSampler`: from "affine" matrices (batch, 6), or a "warp" in pixels."""
    one_of("transform_type", transform_type, "affine", "warp")
    if transform_type == "affine":
        theta = data.reshape(-1, 2, 3)
        return nbt.moveaxis(affine_grid(theta, (len(theta), 1, *target_shape), True), -1, 1)
    height, width = _images(data)[2:]
    identity = nbt.eye(2, 3, dtype=data.dtype, device=data.device)
    pixel = nbt.tensor([2 / (width - 1), 2 / (height - 1)], data.dtype, device=data.device)
    return GridGenerator(identity, "affine", (height, width)) + data * pixel[:, None, None]


@operator()
def BilinearSampler(data: Tensor, grid: Tensor) -> Tensor:
    """Images read at a grid (batch, 2, h, w) of x and y from -1 to 1. Outside them is 0."""
    if _images(grid)[:2] != (_images(data)[0], 2):
        raise ShapeError(f"the grid has shape {grid.shape}. Pass ({len(data)}, 2, height, width).")
    return grid_sample(data, nbt.moveaxis(grid, 1, -1), align_corners=True)


@operator()
def SpatialTransformer(
    data: Tensor,
    loc: Tensor,
    target_shape: Any,
    transform_type: str = "affine",
    sampler_type: str = "bilinear",
) -> Tensor:
    """Images, each moved by its own affine matrix in `loc`."""
    return BilinearSampler(data, GridGenerator(loc, transform_type, target_shape))


@operator()
def ROIPooling(data: Tensor, rois: Tensor, pooled_size: Any, spatial_scale: float) -> Tensor:
    """Max pooling to one size, of each region [image, left, top, right, bottom]."""
    _, channels, height, width = _images(data)
    nothing = nbt.zeros(channels, data.dtype, device=data.device)

    def bins(first: float, last: float, count: int, limit: int) -> list[slice]:
        start, end = (math.floor(n * spatial_scale + 0.5) for n in (first, last))
        size = max(end - start + 1, 1)
        edges = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        return [slice(*(min(max(start + n, 0), limit) for n in edge)) for edge in edges]

    cells = [
        data[int(image), :, rows, columns]
        for image, left, top, right, bottom in rois.tolist()
        for rows in bins(top, bottom, pooled_size[0], height)
        for columns in bins(left, right, pooled_size[1], width)
    ]
    pooled = nbt.stack([cell.max((1, 2)) if cell.size else nothing for cell in cells])
    return nbt.moveaxis(pooled.reshape(-1, *pooled_size, channels), -1, 1)

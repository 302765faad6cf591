"""`mx.test_utils`: the helpers that tutorials use for data, GPUs and comparing arrays."""

import os
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor import data
from nbtensor.mx import io, nd
from nbtensor.mx.arrays import BaseArray, refuse_sparse
from nbtensor.mx.context import current_context, num_gpus
from nbtensor.mx.unsupported import names_left_out
from nbtensor.mx.util import use_np

__all__ = [
    "almost_equal", "assert_allclose", "assert_almost_equal", "assert_almost_equal_ignore_nan",
    "assert_exception", "default_context", "default_dtype", "download", "get_mnist",
    "get_mnist_iterator", "get_zip_data", "list_gpus", "rand_ndarray", "rand_shape_2d",
    "rand_shape_3d", "rand_shape_nd", "random_arrays", "same", "use_np",
]  # fmt: skip

__getattr__ = names_left_out(
    "test_utils",
    "check_consistency check_numeric_gradient check_speed check_symbolic_backward "
    "check_symbolic_forward download_model get_cifar10 numeric_grad rand_sparse_ndarray "
    "simple_forward",
    "the helpers for symbols, sparse arrays and RecordIO",
    "Check gradients with nbtensor.gradcheck, and read data with gluon.data.vision.",
)

# (relative, absolute), by the dtype of the coarser array
_TOLERANCES = {"float16": (1e-2, 1e-1), "float32": (1e-4, 1e-3), "float64": (1e-5, 1e-20)}

default_context = current_context


def default_dtype() -> type:
    """float32."""
    return np.float32


def list_gpus() -> range:
    """The numbers of the GPUs that can be used."""
    return range(num_gpus())


# Data


def download(
    url: str,
    fname: str | None = None,
    dirname: str | None = None,
    overwrite: bool = False,
    retries: int = 5,
) -> str:
    """Fetch a file unless it is there already, and return its path.

    Args:
        url: Its address.
        fname: Its path; by default, the last part of the address.
        dirname: A folder to put before that path.
        overwrite: Fetch it even if it is there.
        retries: How often to try again.
    """
    from nbtensor.mx.gluon import utils

    path = os.path.join(dirname or "", fname or url.split("/")[-1])
    utils.download(url, path, overwrite, retries=retries)
    return path


def get_zip_data(data_dir: str, url: str, data_origin_name: str) -> None:
    """Fetch a zip file to `data_dir` and unpack it, unless its path `data_origin_name` exists."""
    if not os.path.exists(data_origin_name):
        with zipfile.ZipFile(download(url, dirname=data_dir)) as archive:
            archive.extractall(data_dir)


def get_mnist(path: str = "data") -> dict[str, Any]:
    """MNIST as NumPy arrays: "train_data", "train_label", "test_data" and "test_label".

    Args:
        path: The folder of the four files. Those that it lacks are fetched.
    """
    arrays: dict[str, Any] = {}
    for part in ("train", "test"):
        images, labels = data.mnist(path, train=part == "train", download=True)
        arrays |= {f"{part}_data": images, f"{part}_label": labels.astype(np.int8)}
    return arrays


def get_mnist_iterator(batch_size: int, input_shape: Any) -> tuple[Any, Any]:
    """Iterators over MNIST's training and test images, each of shape `input_shape`."""
    arrays = get_mnist()
    train, test = (
        io.NDArrayIter(
            arrays[f"{part}_data"].reshape(-1, *input_shape),
            arrays[f"{part}_label"].astype(np.float32),
            batch_size,
            shuffle=part == "train",
            last_batch_handle="discard",
        )
        for part in ("train", "test")
    )
    return train, test


def rand_shape_nd(num_dim: int, dim: int = 10, allow_zero_size: bool = False) -> tuple[int, ...]:
    """A random shape with sizes up to `dim`."""
    return tuple(np.random.randint(not allow_zero_size, dim + 1, num_dim).tolist())


def rand_shape_2d(dim0: int = 10, dim1: int = 10, allow_zero_size: bool = False) -> Any:
    """A random shape of two sizes, each with its own limit."""
    return tuple(rand_shape_nd(1, dim, allow_zero_size)[0] for dim in (dim0, dim1))


def rand_shape_3d(
    dim0: int = 10, dim1: int = 10, dim2: int = 10, allow_zero_size: bool = False
) -> Any:
    """A random shape of three sizes, each with its own limit."""
    return rand_shape_2d(dim0, dim1, allow_zero_size) + rand_shape_nd(1, dim2, allow_zero_size)


def random_arrays(*shapes: Any) -> Any:
    """A float32 NumPy array of normal numbers for each shape; for one shape, no list."""
    arrays = [np.array(np.random.randn(*shape), np.float32) for shape in shapes]
    return arrays[0] if len(arrays) == 1 else arrays


def rand_ndarray(shape: Any, stype: str = "default", dtype: Any = None, ctx: Any = None) -> Any:
    """An `NDArray` of normal numbers."""
    refuse_sparse(stype)
    return nd.array(random_arrays(shape), ctx=ctx, dtype=dtype)


# Comparing


def _plain(x: Any) -> Any:
    return x.asnumpy() if isinstance(x, BaseArray) else np.asarray(x)


def _tolerances(dtypes: list[Any], rtol: float | None, atol: float | None) -> tuple[float, float]:
    relative, absolute = max(_TOLERANCES.get(np.dtype(each).name, (0, 0)) for each in dtypes)
    return relative if rtol is None else rtol, absolute if atol is None else atol


def same(a: Any, b: Any) -> bool:
    """Whether two arrays have the same shape and elements."""
    return np.array_equal(_plain(a), _plain(b))


def almost_equal(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    use_broadcast: bool = True,
) -> bool:
    """Whether |a - b| <= atol + rtol * |b| everywhere. The defaults are those of float64."""
    a, b = _plain(a), _plain(b)
    if not use_broadcast and a.shape != b.shape:
        raise AssertionError(f"The shapes {a.shape} and {b.shape} differ.")
    return np.allclose(a, b, *_tolerances([np.float64], rtol, atol), equal_nan)


def assert_almost_equal(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
    equal_nan: bool = False,
    use_broadcast: bool = True,
    mismatches: Any = (10, 10),
) -> None:
    """`almost_equal`, with defaults that suit the dtypes, or else an `AssertionError`."""
    a, b = _plain(a), _plain(b)
    rtol, atol = _tolerances([a.dtype, b.dtype], rtol, atol)
    if not almost_equal(a, b, rtol, atol, equal_nan, use_broadcast):
        a, b = np.broadcast_arrays(a, b)
        np.testing.assert_allclose(a, b, rtol, atol, equal_nan, f"{names[0]} against {names[1]}")


def assert_allclose(
    a: Any, b: Any, rtol: float = 1e-7, atol: float = 0, equal_nan: bool = True
) -> None:
    """`assert_almost_equal` with NumPy's defaults."""
    assert_almost_equal(a, b, rtol, atol, equal_nan=equal_nan)


def assert_almost_equal_ignore_nan(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
) -> None:
    """`assert_almost_equal` of the places where neither is NaN."""
    a, b = np.broadcast_arrays(_plain(a), _plain(b))
    known = ~(np.isnan(a) | np.isnan(b))
    assert_almost_equal(a[known], b[known], rtol, atol, names)


def assert_exception(
    f: Callable[..., Any], exception_type: type[BaseException], *args: Any, **kwargs: Any
) -> None:
    """Raise an `AssertionError` unless the call raises `exception_type`."""
    try:
        f(*args, **kwargs)
    except exception_type:
        return
    raise AssertionError(f"{f!r} did not raise {exception_type.__name__}.")

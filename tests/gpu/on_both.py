"""Running one function on the CPU, whose answers are tested elsewhere, and on a GPU."""

import numpy as np
from op_cases import as_tuple

import nbtensor as nbt


def run_on(device, function, arrays):
    """The results, and then the arguments as the function has left them."""
    nbt.random.seed(0)
    tensors = [nbt.tensor(array, device=device) for array in arrays]
    with np.errstate(all="ignore"):
        results = [*as_tuple(function(*tensors)), *tensors]
    assert {y.device for y in results} == {device}
    return [y.numpy() for y in results]


def assert_close(found, expected, tolerance):
    for result, wanted in zip(found, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "fc":
            relative = max(tolerance, 4 * np.finfo(wanted.dtype).eps)
            np.testing.assert_allclose(result, wanted, relative, relative)
        else:
            np.testing.assert_array_equal(result, wanted)


def assert_as_on_cpu(device, function, *arrays, tolerance=1e-4):
    expected = run_on(nbt.cpu(), function, arrays)
    assert_close(run_on(device, function, arrays), expected, tolerance)

"""The laws that every op obeys, checked on the examples in `op_cases`."""

import numpy as np
import pytest
from op_cases import all_cases, as_tuple

import nbtensor as nbt
from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch
from nbtensor.graph.op import OPS
from nbtensor.graph.walk import ancestry

CASES = all_cases()
SMOOTH = [c for c in CASES if c.smooth and OPS[c.op].differentiable]
# These compute nothing: they are where values enter and leave a graph.
ENDS = {"input", "constant", "variable", "assign", "group"}


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=[c.op for c in cases])


def floats_of(arrays):
    return [i for i, a in enumerate(arrays) if a.dtype.kind == "f"]


def test_no_op_is_left_out():
    assert set(OPS) - ENDS == {c.op for c in CASES}
    with_gradient = {name for name, op in OPS.items() if op.differentiable} - ENDS
    with_gradient.remove("while_loop")  # its rule only says how to bound the loop
    assert with_gradient - {c.op for c in SMOOTH if floats_of(c.draw())} == set()


@over(CASES)
def test_the_case_uses_its_op(case):
    with nbt.record(keep=True):
        results = as_tuple(case.call(*map(nbt.tensor, case.draw())))
    assert OPS[case.op] in {node.op for node in ancestry(y._node() for y in results)}


@over(CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-10)])
def test_the_value_is_numpys(case, dtype, tolerance):
    arrays = case.draw(dtype)
    tensors = [nbt.tensor(a) for a in arrays]
    results = as_tuple(case.call(*tensors))
    for result, expected in zip(results, as_tuple(case.reference(*arrays)), strict=True):
        expected = np.asarray(expected)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "fc":
            np.testing.assert_allclose(result.numpy(), expected, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(result.numpy(), expected)
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, "an input was changed")


@over(CASES)
def test_shape_and_dtype_are_known_without_values(case):
    tensors = [nbt.tensor(a) for a in case.draw(np.float32)]
    computed = as_tuple(case.call(*tensors))
    with Switch(trace=Trace()):
        traced = as_tuple(case.call(*tensors))
    assert [(y.shape, y.dtype) for y in traced] == [(y.shape, y.dtype) for y in computed]


def weighted_sum(function, arrays, rng):
    """`function` as a scalar function of its float arguments, and those arguments."""
    places = floats_of(arrays)
    weights = [rng.normal(size=y.shape) for y in as_tuple(function(*map(nbt.tensor, arrays)))]

    def scalar(*floats):
        given = dict(zip(places, floats, strict=True))
        results = function(*(nbt.asarray(given.get(i, a)) for i, a in enumerate(arrays)))
        pairs = zip(as_tuple(results), weights, strict=True)
        return sum((y.astype("float64") * w).sum() for y, w in pairs)

    return scalar, [arrays[i] for i in places]


def assert_slopes_match(scalar, point, rng):
    gradients = nbt.grad(scalar, range(len(point)))(*point)
    for i, gradient in enumerate(gradients):
        assert (gradient.shape, gradient.dtype) == (point[i].shape, point[i].dtype)
        step = rng.normal(size=point[i].shape)
        above, below = (
            scalar(*(np.asarray(x + h * step) if j == i else x for j, x in enumerate(point))).item()
            for h in (1e-6, -1e-6)
        )
        assert (gradient * step).sum().item() == pytest.approx((above - below) / 2e-6, 1e-5, 1e-6)


@over([c for c in SMOOTH if floats_of(c.draw())])
@pytest.mark.parametrize("order", [1, 2])
def test_the_gradient_matches_finite_differences(case, order):
    rng = np.random.default_rng(1)
    scalar, point = weighted_sum(case.call, case.draw(), rng)
    if order == 2:
        scalar, point = weighted_sum(nbt.grad(scalar, range(len(point))), point, rng)
    assert_slopes_match(scalar, point, rng)


@over([c for c in SMOOTH if floats_of(c.draw())])
def test_backward_agrees_with_grad_after_the_inputs_are_overwritten(case):
    scalar, point = weighted_sum(case.call, case.draw(np.float32), np.random.default_rng(1))
    expected = nbt.grad(scalar, range(len(point)))(*point)
    tensors = [nbt.tensor(x) for x in point]
    for x in tensors:
        x.attach_grad()
    with nbt.record(train=False):
        y = scalar(*tensors) + 0 * sum(x.sum() for x in tensors)
    for x in tensors:
        x[...] = np.nan
    y.backward()
    for x, gradient in zip(tensors, expected, strict=True):
        assert x.grad.dtype == x.dtype
        np.testing.assert_allclose(x.grad.numpy(), gradient.numpy(), 1e-5, 1e-6)

"""Every kind of key reads, writes and differentiates as NumPy's rules say."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal

import nbtensor as nbt


@st.composite
def numbered_and_key(draw):
    """An array that holds each element's position, and any valid key for it."""
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, max_side=4))
    count = draw(st.integers(1, 3))  # the arrays in a key must broadcast
    parts, axis = [], 0
    while axis < len(shape):
        size = shape[axis]
        kind = draw(st.sampled_from(["int", "slice", "list", "column", "mask", "new", "true"]))
        places = st.lists(st.integers(-size, size - 1), min_size=count, max_size=count)
        if kind in ("new", "true"):
            parts.append(None if kind == "new" else True)
            if len(parts) < 6:
                continue
            parts.append(slice(None))
        elif kind == "mask":
            sizes = shape[axis : axis + draw(st.integers(1, 2))]
            order = np.reshape(draw(st.permutations(range(np.prod(sizes)))), sizes)
            parts.append(order < (count if order.size >= count else 1))
            axis += len(sizes) - 1
        elif kind == "column":
            parts.append(np.array(draw(places), np.int8)[:, None])
        else:
            choices = {
                "int": st.integers(-size, size - 1),
                "slice": st.slices(size),
                "list": places,
            }
            parts.append(draw(choices[kind]))
        axis += 1
    whole = [i for i, part in enumerate(parts) if isinstance(part, slice)]
    if whole and draw(st.booleans()):
        parts[draw(st.sampled_from(whole))] = ...
    return np.arange(np.prod(shape), dtype=float).reshape(shape), tuple(parts)


@settings(max_examples=200)
@given(numbered_and_key())
def test_reading(example):
    array, key = example
    x = nbt.tensor(array)
    x.attach_grad()
    with nbt.record():
        y = x[tuple(nbt.tensor(p) if isinstance(p, np.ndarray) else p for p in key)] * 1
    assert_array_equal(y.numpy(), array[key], strict=True)
    y.backward()
    uses = np.bincount(np.ravel(array[key]).astype(int), minlength=array.size)
    assert_array_equal(x.grad.numpy().ravel(), uses)


@settings(max_examples=200)
@given(numbered_and_key(), st.booleans())
def test_writing(example, recorded):
    array, key = example
    new = -1 - np.arange(array[key].size, dtype=float).reshape(array[key].shape)
    expected = array.copy()
    expected[key] = new
    x, value = nbt.tensor(array), nbt.tensor(new)
    x.attach_grad()
    value.attach_grad()
    with nbt.record() if recorded else nbt.pause():
        y = x * 1
        y[key] = value
    assert_array_equal(y.numpy(), expected)
    if recorded:
        y.backward()
        assert_array_equal(x.grad.numpy(), expected >= 0)
        assert_array_equal(value.grad.numpy(), np.isin(new, expected))


@pytest.mark.parametrize(
    "key",
    [3, -4, [0, 3], (0, 0, 0), (..., ...), 1.0, [0.5], "a", [True, False], (slice(None), [2])],
)
def test_a_bad_key_is_an_index_error(key):
    x = nbt.zeros((3, 2))
    with pytest.raises(IndexError):
        x[key]
    with pytest.raises(IndexError):
        x[key] = 1
    assert not x.any()


def test_an_empty_mask_fits_any_axis():
    assert nbt.ones((2, 3))[nbt.zeros(0, "bool")].shape == (0, 3)


def test_in_place_operators_reach_through_views_and_masks():
    x, array = nbt.arange(6), np.arange(6)
    for each in (x, array):
        view = each[1::2]
        view <<= 2
        each[each > 4] -= 1
        each[[0, 0, 2]] += 7
        each.reshape(2, 3).T[0] *= -1
    assert x.tolist() == array.tolist()


@pytest.mark.parametrize(
    ("function", "is_view"),
    [
        (nbt.ravel, True),
        (nbt.flip, True),
        (nbt.matrix_transpose, True),
        (lambda x: nbt.split(x, 2)[1], True),
        (lambda x: nbt.unstack(x[0])[1], True),
        (nbt.flatten, False),
        (nbt.positive, False),
        (lambda x: nbt.tile(x, 1), False),
        (lambda x: nbt.pad(x, 0, "edge"), False),
        (lambda x: nbt.roll(x, (), ()), False),
        (lambda x: nbt.repeat(x, 1), False),
        (lambda x: nbt.einsum("ij->ji", x), False),
        (lambda x: nbt.diff(x, 0), False),
        (lambda x: nbt.linalg.matrix_power(x, 1), False),
    ],
)
def test_which_results_are_views(function, is_view):
    x = nbt.zeros((2, 2))
    function(x)[...] = 1
    assert bool(x.any()) == is_view

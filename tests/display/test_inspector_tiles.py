"""What the inspector is sent, against plain NumPy on the whole array."""

import json
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from nbtensor.display.card import subject_of
from nbtensor.display.card.sources import ArraySource, as_source
from nbtensor.display.inspector import answer, inspect_arrays, panes_of, tiles
from nbtensor.display.inspector.tiles import BAD, EMPTY, next_bad, read_tile


def compare(a, b):
    return inspect_arrays([subject_of(np.asanyarray(a)), subject_of(np.asanyarray(b))])


@given(array_shapes(max_dims=4, max_side=9), st.data())
def test_a_tile_describes_its_blocks_whatever_the_axes(shape, data):
    random = np.random.default_rng(0)
    array = np.ma.array(random.normal(size=shape), mask=random.random(shape) < 0.1)
    array.data[random.random(shape) < 0.1] = np.nan
    across, down = [*data.draw(st.permutations(range(len(shape)))), None][:2]
    down = data.draw(st.sampled_from([down, None]))
    index = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    sides = st.sampled_from([1, 2, 4])
    tall, wide = 1 if down is None else data.draw(sides), data.draw(sides)
    extremes = data.draw(st.booleans())

    def cell(row, column):
        return tuple({down: row, across: column}.get(axis, i) for axis, i in enumerate(index))

    rows, columns = 1 if down is None else shape[down], shape[across]
    top = data.draw(st.integers(0, (rows - 1) // (2 * tall)))
    left = data.draw(st.integers(0, (columns - 1) // (2 * wide)))
    with mock.patch.object(tiles, "SIDE", 2), mock.patch.object(ArraySource, "slab_size", 3):
        axes, place = (down, across), (top, left)
        tile = read_tile(as_source(array), axes, index, (tall, wide), place, extremes=extremes)
    starts = range(0, rows, tall)[2 * top :][:2], range(0, columns, wide)[2 * left :][:2]
    assert tile.flags.shape == tuple(map(len, starts))
    for i, j in np.ndindex(tile.flags.shape):
        block = [
            array[cell(row, column)]
            for row in range(rows)[starts[0][i] :][:tall]
            for column in range(columns)[starts[1][j] :][:wide]
        ]
        seen = [value for value in block if value is not np.ma.masked]
        good = [value for value in seen if np.isfinite(value)]
        assert tile.flags[i, j] == BAD * (len(good) < len(seen)) + EMPTY * (not good)
        if good:
            expected = max(good, key=abs) if extremes else np.mean(good)
            assert tile.layers["values"][i, j] == pytest.approx(expected)


def test_a_huge_slice_is_sampled_from_afar_and_exact_from_close_by():
    source = ArraySource(np.broadcast_to(np.arange(50_000.0), (50_000, 50_000)))
    far = read_tile(source, (0, 1), (0, 0), (512, 512), (0, 0), extremes=False)
    near = read_tile(source, (0, 1), (0, 0), (2, 2), (3, 5), extremes=False)
    assert far.sampled and not near.sampled
    assert far.flags.shape == (98, 98)
    assert far.layers["values"][0, 10] == pytest.approx(10.5 * 512, abs=32)
    assert near.layers["values"][0, 0] == 5 * 256 + 0.5


def test_the_search_visits_every_bad_value_in_turn_and_wraps_round():
    array = np.zeros((40, 50))
    places = [(0, 0), (7, 49), (8, 0), (39, 49)]
    for place, value in zip(places, [np.nan, np.inf, np.nan, -np.inf], strict=True):
        array[place] = value
    with mock.patch.object(ArraySource, "slab_size", 100):
        assert [next_bad(ArraySource(array), place) for place in places] == [*places[1:], places[0]]
    assert next_bad(ArraySource(np.zeros(5)), (2,)) is None
    assert next_bad(as_source(np.ma.masked_invalid(array)), (0, 0)) is None


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([-0.1], "float32"), "−0.1"),
        (np.array([2**63 - 1]), "9223372036854775807"),
        (np.array([1 - 2j]), "1−2j"),
        (np.array([True]), "True"),
        (np.array([np.nan]), "NaN"),
        (np.ma.masked_all(1), "masked"),
    ],
)
def test_a_value_is_written_in_full(array, expected):
    assert answer([as_source(array)], {"ask": "values", "index": [0]})[0] == {"texts": [expected]}


@pytest.mark.parametrize("dtype", ["?", "u8", "f2", "f8", "c16"])
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 4), (1, 1, 500), (30, 1, 40), (2,) * 8])
def test_all_that_is_sent_is_strict_json_or_binary(dtype, shape):
    odd = [np.nan, np.inf, np.finfo(dtype).max, np.finfo(dtype).min] if dtype[0] in "fc" else [0, 1]
    for values in (odd, odd[:1]):
        array = np.resize(np.array(values, dtype), shape)
        other = np.resize(np.array(values[::-1], dtype), shape)
        for subjects in ([subject_of(array)], [subject_of(array), subject_of(other)]):
            with np.errstate(all="raise"):
                state = inspect_arrays(subjects).metadata
                json.dumps(state, allow_nan=False)
                assert bool(state) == (array.size > 0 and array.ndim > 0)
                for ask in ("tile", "values", "bad") if state else ():
                    down, across = state["axes"]
                    question = {"ask": ask, "index": [0] * array.ndim, "pane": -1, "down": down}
                    question |= {"across": across, "block": [1, 2], "place": [0, 0]}
                    reply = answer(panes_of(subjects), question | {"extremes": True})[0]
                    json.dumps(reply, allow_nan=False)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([1, np.nan, np.inf], [1, np.nan, np.inf], "all 3 equal."),
        ([1.0, 4.0], [1.0, 2.0], "1 of 2 differ. The largest difference is 2, at [1]: 0.500 times"),
        ([1, np.nan], [1, 2], "1 of 2 differ. The difference holds 1 NaN, the first at [1]."),
        (np.uint8([1]), np.uint8([3]), "The largest difference is 2,"),
        ([2**62 + 1], [2**62], "The largest difference is 1,"),
        ([2**63 - 1], [-(2**63)], "The largest difference is 1.84e19,"),
        ([True, False], [True, True], "1 of 2 differ"),
        ([3j], [4], "The largest difference is 5,"),
        (np.ma.masked_equal([1, 2], 2), [1, 9], "all 1 equal."),
        (np.float32([0.1]), [0.1], "The largest difference is 1.49e−9,"),
        (2.0, 3.0, "1 of 1 differ"),
    ],
)
def test_a_comparison_says_how_many_values_differ_and_by_how_much(a, b, expected):
    assert expected in compare(a, b).text


def test_the_difference_is_never_made_whole():
    a = np.random.default_rng(0).random((3000, 3000))
    b = a.copy()
    b[2000, 17] += 0.25
    tracemalloc.start()
    found = compare(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "1 of 9,000,000 differ" in found.text
    assert found.metadata["places"] == {"largest difference": (2000, 17)}
    assert peak < a.nbytes / 4


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((500,), [None, 0]), ((500, 1), [None, 0]), ((4, 5, 6, 1), [1, 2]), ((20, 30, 3), [0, 1])],
)
def test_it_opens_on_the_axes_that_matter(shape, axes):
    assert (
        inspect_arrays([subject_of(np.random.default_rng(0).random(shape))]).metadata["axes"]
        == axes
    )

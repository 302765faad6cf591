import numpy as np
import pytest

from nbtensor.display.card import summarise
from nbtensor.display.card.images import Images
from nbtensor.display.card.summary import Digits
from nbtensor.display.options import DisplayOptions, options


@pytest.fixture(autouse=True)
def _restored():
    yield
    options.reset()


def test_text_is_parsed_and_reset_undoes_it():
    options.set("images", "OFF")
    options.set("read_limit", "1e6")
    assert (options.images, options.read_limit) == (False, 1_000_000)
    assert ("read_limit", 1_000_000) in [row[:2] for row in options.describe()]
    options.reset()
    assert options == DisplayOptions()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("digit", 1, "no option 'digit'. Choose from cards, trees"),
        ("cards", "maybe", "on or off, not 'maybe'"),
        *(("digits", x, "whole number from 1 to 2,000") for x in (0, 1.5, "x", "nan", "inf", True)),
    ],
)
def test_bad_settings_are_refused(name, value, message):
    with pytest.raises(ValueError, match=message):
        options.set(name, value)
    assert options == DisplayOptions()


def test_options_change_the_view():
    square, batch = np.eye(20), np.random.default_rng(0).random((20, 1, 8, 8))
    assert not isinstance(summarise(square), Digits)
    assert isinstance(summarise(batch).picture, Images)
    assert not summarise(batch).sampled
    for name, value in {"digits": 400, "images": False, "read_limit": 1000}.items():
        options.set(name, value)
    assert isinstance(summarise(square), Digits)
    assert not isinstance(summarise(batch).picture, Images)
    assert summarise(batch).sampled
    options.set("digits", 1)
    for shape in ((2,), (2, 2), (2, 1, 2)):
        assert not isinstance(summarise(np.ones(shape)), Digits)


def test_a_count_may_be_typed_with_commas_as_it_is_listed():
    options = DisplayOptions()
    options.set("read_limit", "2,000,000")
    assert options.read_limit == 2_000_000
    with pytest.raises(ValueError, match="whole number"):
        options.set("rows", "1,5")

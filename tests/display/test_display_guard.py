import warnings

import pytest

from nbtensor.display import guard


def broken():
    raise OSError("no ink")


def test_a_fault_warns_once_and_leaves_the_text():
    with pytest.warns(guard.DisplayWarning, match="a first view.*no ink") as caught:
        bundles = [guard.bundle("a first view", "text", broken) for _ in range(3)]
    assert bundles == [{"text/plain": "text"}] * 3
    assert len(caught) == 1


def test_a_fault_does_not_raise_even_if_warnings_are_errors():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        assert guard.attempt("a second view", broken) is None
    assert "no ink" in str(caught[0].message)


def test_an_interrupt_passes_through():
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        guard.attempt("a third view", interrupted)

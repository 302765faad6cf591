"""How long an inspector keeps its arrays.

It needs them for as long as someone may zoom in, yet it must not fill the memory with arrays that
the user has let go. So it points at them weakly, and only the latest few are kept alive.
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace

from nbtensor.display.card import Subject, subject_of

KEPT_BYTES = 256 << 20  # in all

_small: list["Hold"] = []
_large: list["Hold"] = []  # at most one


class Hold:
    """The arrays of one inspector. `named` says that variables keep them all alive."""

    def __init__(self, arrays: Sequence[object], subjects: Sequence[Subject], *, named: bool):
        self._arrays = [weakref.ref(array) for array in arrays]
        self._labels = [(subject.name, subject.memory) for subject in subjects]
        self._bytes = sum(subject.held_bytes for subject in subjects)
        # Without its buffer, a subject keeps the values but not the graph that made them.
        self._kept: list[Subject] | None = [replace(x, buffer=None) for x in subjects]
        if self._bytes <= KEPT_BYTES:
            _small.append(self)
            while sum(hold._bytes for hold in _small) > KEPT_BYTES:
                _small[0].loosen()
        elif named:
            self._kept = None
        else:
            for hold in [*_large]:
                hold.loosen()
            _large.append(self)

    def subjects(self) -> list[Subject] | None:
        """The arrays as they are now; None once one of them is gone."""
        subjects = []
        for i, (array, (name, memory)) in enumerate(zip(self._arrays, self._labels, strict=True)):
            subject = subject_of(array()) or (self._kept[i] if self._kept else None)
            if subject is None:
                return None
            subjects.append(replace(subject, name=name, memory=memory))
        return subjects

    def loosen(self) -> None:
        """From now on the arrays last only while something else holds them."""
        self._kept = None
        for holds in (_small, _large):
            if self in holds:
                holds.remove(self)

"""`nbt.show`: a static card, which a widget turns into the inspector while the kernel lives."""

import uuid
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor.debug.labels import label_names
from nbtensor.display import guard, html, numbers
from nbtensor.display.card import Subject, subject_of
from nbtensor.display.inspector import Inspection, answer, inspect_arrays, panes_of
from nbtensor.display.tree import is_module
from nbtensor.graph.errors import ShapeError
from nbtensor.jupyter import front_end
from nbtensor.jupyter.card import named_subject
from nbtensor.jupyter.shell import in_notebook, name_of

if TYPE_CHECKING:
    from nbtensor.jupyter.widgets import InspectorWidget

KEPT_OPEN = 32  # older inspectors go back to their static cards
_GONE = "The array is gone. Run the cell again."

_open: deque["Inspector"] = deque()

KEPT_BYTES = 256 << 20  # in all

_small: list["RetainedArrays"] = []
_large: list["RetainedArrays"] = []  # at most one


def show(
    a: Any, b: Any = None, *, names: Sequence[str] | str | None = None, labels: Any = None
) -> "Inspector":
    """Inspect an array: choose its axes, slide through the others, and zoom down to its digits.

    Args:
        a: A tensor, or an array of NumPy, CuPy, PyTorch or JAX.
        b: Another of the same shape, to compare with `a`.
        names: A name for each axis, as a list or as one string: `"batch time feature"`.
        labels: The names of classes or tokens, for every axis that is as long as they are many; or
            a dict of such lists, by the number or the name of an axis.
    """
    arrays = [_as_array(value) for value in ((a,) if b is None else (a, b))]
    subjects = [subject for subject in map(named_subject, arrays) if subject]
    known = [name_of(array) for array in arrays]
    if b is not None:
        _check_comparable(*subjects)
        titles = [known[0] or "a", known[1] or "b"]
        titles = titles if titles[0] != titles[1] else ["first", "second"]
        subjects = [replace(x, name=title) for x, title in zip(subjects, titles, strict=True)]
    axes = None if names is None else _axis_names(names, subjects[0].shape)
    along = [] if labels is None else _axis_labels(labels, subjects[0].shape, axes or [])
    return Inspector(RetainedArrays(arrays, subjects, named=all(known)), axes, along)


class RetainedArrays:
    """The arrays of one inspector. `named` says that variables keep them all alive."""

    def __init__(self, arrays: Sequence[object], subjects: Sequence[Subject], *, named: bool):
        self._arrays = [weakref.ref(array) for array in arrays]
        self._labels = [(subject.name, subject.memory) for subject in subjects]
        self._bytes = sum(subject.held_bytes for subject in subjects)
        # Without its buffer, a subject keeps the values but not the graph that made them.
        self._kept: list[Subject] | None = [replace(x, buffer=None) for x in subjects]
        if self._bytes <= KEPT_BYTES:
            _small.append(self)
            while sum(retained._bytes for retained in _small) > KEPT_BYTES:
                _small[0].release()
        elif named:
            self._kept = None
        else:
            for retained in [*_large]:
                retained.release()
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

    def release(self) -> None:
        """From now on the arrays last only while something else holds them."""
        self._kept = None
        for kept in (_small, _large):
            if self in kept:
                kept.remove(self)


class Inspector:
    """What `nbt.show` returns. End a cell with it, or place its `widget` in a layout."""

    def __init__(
        self,
        retained: RetainedArrays,
        names: list[str] | None,
        labels: Sequence[Sequence[str] | None] = (),
    ) -> None:
        self._retained, self._labels = retained, labels
        self._host = f"nbt-host-{uuid.uuid4().hex}"
        self._hidden: InspectorWidget | None = None  # takes the static picture over, or its place
        self._placed: InspectorWidget | None = None  # the user's to display
        self._inspection = self._read()
        self._names = names or list(self._inspection.metadata.get("names", ()))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the axes, with any that were typed into the view."""
        return tuple(self._names)

    @property
    def widget(self) -> "InspectorWidget":
        """The same view as an ordinary ipywidget."""
        if self._placed is None:
            self._placed = self._new_widget(picture=self._inspection.html)
        return self._placed

    def refresh(self) -> None:
        """Read the array again, after it was changed in place."""
        self._inspection = self._read()
        for widget in self._widgets():
            # The browser must drop its tiles even if no figure has changed.
            widget.metadata = self._inspection.metadata and self._inspection.metadata | {
                "id": uuid.uuid4().hex
            }

    def close(self) -> None:
        """Go back to the static card, and let the array go."""
        self._retire()
        if self._placed is not None:
            self._placed.discard()
            self._placed = None
        self._retained.release()

    def __repr__(self) -> str:
        return self._inspection.text

    def _repr_mimebundle_(self, **_: object) -> front_end.Bundle:
        if not (self._hidden and self._hidden.is_open) and self._inspection.metadata:
            self._come_alive()
        picture = f'<div class="{self._host}">{self._inspection.html}</div>'
        bundle = {"text/plain": self._inspection.text, "text/html": picture}
        return front_end.output(bundle, self._hidden)

    def _come_alive(self) -> None:
        if not in_notebook():
            return
        needs_widget = front_end.needs_widget()
        state = {"picture": self._inspection.html} if needs_widget else {"host": self._host}
        self._hidden = guard.attempt("the inspector", lambda: self._new_widget(**state))
        if self not in _open:
            _open.append(self)
        while len(_open) > KEPT_OPEN:
            _open[0]._retire()

    def _read(self) -> Inspection:
        subjects = self._retained.subjects()
        if subjects is None:
            return Inspection(html.note(_GONE), _GONE, {})
        text = f"Inspector of {subjects[0].name} {numbers.shape(subjects[0].shape)}"
        found = guard.attempt("the inspector", lambda: inspect_arrays(subjects, self._labels))
        return found or Inspection(html.code(text), text, {})

    def _widgets(self) -> list["InspectorWidget"]:
        return [widget for widget in (self._hidden, self._placed) if widget is not None]

    def _new_widget(self, **state: str) -> "InspectorWidget":
        from nbtensor.jupyter.widgets import InspectorWidget

        found = self._inspection
        widget = InspectorWidget(
            metadata=found.metadata, names=self._names, text=found.text, **state
        )
        widget.answer_with(self._answer, "The array could not be read")
        widget.observe(self._rename, "names")
        return widget

    def _rename(self, change: dict[str, Any]) -> None:
        self._names = list(change["new"])
        for widget in self._widgets():
            widget.names = self._names

    def _answer(self, question: dict[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
        subjects = self._retained.subjects()
        if subjects is None:
            return {"error": _GONE}, []
        if question["ask"] == "refresh":
            self.refresh()
            return {}, []
        if subjects[0].shape != self._inspection.metadata["shape"]:
            return {"error": "The array has changed its shape. Run the cell again."}, []
        return answer(panes_of(subjects), question)

    def _retire(self) -> None:
        if self in _open:
            _open.remove(self)
        if self._hidden is not None:
            self._hidden.retire(lambda: self._inspection.html)
            self._hidden = None
        if self._placed is None:
            self._retained.release()


def _as_array(value: Any) -> Any:
    if subject_of(value):
        return value
    if is_module(value):
        raise TypeError(
            "show takes arrays, not a module. End a cell with the module to see its tree, or call "
            "nbt.show_graph(module, example_input)."
        )
    what = f"{type(value).__name__}" + (f" of {value.dtype}" if hasattr(value, "dtype") else "")
    refusal = TypeError(
        f"show takes an array of numbers or booleans, but got a value of type {what}. "
        "Pass a dense tensor, or an array of NumPy, CuPy, PyTorch or JAX."
    )
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusal from error
    if not subject_of(array):
        raise refusal
    return array


def _check_comparable(a: Subject, b: Subject) -> None:
    if a.source is None or b.source is None:
        raise ValueError("show cannot compare a symbolic tensor: it has no values. Run it first.")
    if a.shape != b.shape:
        raise ShapeError(
            f"show compares arrays of one shape, but got {a.shape} and {b.shape}. Reshape or "
            "broadcast one of them, or show each by itself."
        )


def _axis_labels(
    labels: Any, shape: tuple[object, ...], names: list[str]
) -> list[Sequence[str] | None]:
    by_axis = isinstance(labels, Mapping) and any(np.ndim(x) for x in labels.values())
    found: list[Sequence[str] | None] = [None] * len(shape)
    for key, given in labels.items() if by_axis else [(None, labels)]:
        listed, axes = label_names(given, "show"), list(range(len(shape)))
        if key is not None:
            axes = [i for i in axes if key in (i, i - len(shape), *names[i : i + 1])]
            if not axes:
                raise ValueError(
                    f"show got labels for the axis {key!r}, which an array of shape "
                    f"{numbers.shape(shape)} lacks. Use an axis's number, or one of names=."
                )
        if not (fitting := [axis for axis in axes if shape[axis] == len(listed)]):
            raise ValueError(
                f"show got {numbers.count(len(listed), 'label')} for "
                f"{'' if key is None else f'axis {key!r} of '}an array of shape "
                f"{numbers.shape(shape)}. Give one for each index along an axis."
            )
        for axis in fitting:
            found[axis] = listed
    return found


def _axis_names(names: Sequence[str] | str, shape: tuple[object, ...]) -> list[str]:
    listed = names.replace(",", " ").split() if isinstance(names, str) else list(map(str, names))
    if len(listed) != len(shape):
        raise ValueError(
            f"show got {numbers.count(len(listed), 'name')}, {listed}, for an array of shape "
            f"{numbers.shape(shape)}. Give one for each axis."
        )
    return listed

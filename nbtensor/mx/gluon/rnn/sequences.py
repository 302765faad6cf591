"""A sequence is one array, or a list with an array for each step. `axis` is that of time."""

from collections.abc import Callable
from typing import Any

from nbtensor.arrays.shaping import stack
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.context import as_context
from nbtensor.mx.gluon.values import blank, computed, operated, require
from nbtensor.mx.util import is_np_array


def as_steps(sequence: Any, axis: int, length: int | None = None) -> list[Any]:
    if isinstance(sequence, BaseArray):
        sequence = computed("unroll", lambda x: [s.copy() for s in x.swapaxes(0, axis)], sequence)
    require(
        length in (None, len(sequence)),
        f"unroll: length is {length}, but the input has {len(sequence)} steps. Check the layout.",
    )
    return list(sequence)


def as_whole(sequence: Any, axis: int) -> Any:
    if isinstance(sequence, BaseArray):
        return sequence
    return computed("unroll", lambda *steps: stack(steps, axis), *sequence)


def in_form(sequence: Any, axis: int, merge: bool | None) -> Any:
    """One array if `merge`, a list if not, and as it is with None."""
    return sequence if merge is None else (as_whole if merge else as_steps)(sequence, axis)


def by_length(operator: str, sequence: Any, lengths: Any, axis: int = 0) -> Any:
    """SequenceMask, SequenceLast or SequenceReverse, for sequences that end at `lengths`."""
    whole = as_whole(sequence, axis)
    return operated(operator, whole, lengths, use_sequence_length=True, axis=axis)


def new_state(info: dict[str, Any] | None, func: Callable[..., Any] | None, **kwargs: Any) -> Any:
    """The first value of one part of a state: by default zeros."""
    settings = {name: x for name, x in {**(info or {}), **kwargs}.items() if name != "__layout__"}
    if func is not None:
        state = func(**settings)
        return state.as_np_ndarray() if is_np_array() else state
    return blank(settings["shape"], settings.get("dtype"), as_context(settings.get("ctx")))

"""Formulas of several ops that eager code on a GPU computes together."""

from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.core import on_gpu
from nbtensor.core.modes import MODE, finish_checks
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import CPU, using


def fused(
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    written: int = 0,
    **settings: Any,
) -> list[Tensor] | None:
    """`function(*operands, **settings)` in a few launches, unrecorded; None if it cannot be.

    Args:
        function: Written in ops, and gives a list.
        operands: Tensors, and floats that are not 0.
        written: So many of the first results are written to the first operands, and not returned.
        settings: Any other arguments.
    """
    device = operands[0]._storage.device
    if device is CPU or not MODE.get().plain:
        return None
    values = []
    for x in operands:
        if isinstance(x, Tensor) and x._storage.device is device and x._data is not None:
            values.append(x._data)
        elif type(x) is float and x:
            values.append(x)
        else:
            return None
    changed = [x._storage for x in operands[:written] if x._step is None]
    if len(set(changed)) < written or any(x.shared or x.has_history() for x in changed):
        return None
    read = {x._storage for x in operands[written:] if isinstance(x, Tensor)}
    if not read.isdisjoint(changed):  # its kernels would race, as they take them for two arrays
        return None
    with using(device):
        program = on_gpu.program_for(function, values, settings, device, written)
        if program is None:
            return None
        if written:
            finish_checks()
        with on_gpu.copying_together(device) as copy:
            for storage in changed:
                storage.opened(copy)
        return list(map(wrap, program(values)))

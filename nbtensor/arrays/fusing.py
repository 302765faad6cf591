"""Formulas of several ops that eager code computes together."""

from collections.abc import Callable, Sequence
from typing import Any

from nbtensor.core import on_cpu, on_gpu
from nbtensor.core.modes import MODE, finish_checks
from nbtensor.core.storage import open_all
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import CPU, using
from nbtensor.graph.op import LARGE


def fused(
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    written: int = 0,
    **settings: Any,
) -> list[Tensor] | None:
    """`function(*operands, **settings)` as one program, unrecorded; None if it cannot be.

    On the CPU that pays only for writing to large tensors.

    Args:
        function: Written in ops, and gives a list.
        operands: Tensors, and floats that are not 0.
        written: So many of the first results are written to the first operands, and not returned.
        settings: Any other arguments.
    """
    device = operands[0]._storage.device
    if not MODE.get().plain or (device is CPU and not (written and operands[0].size >= LARGE)):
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
    if device is CPU:
        in_order = all(x.flags.carray for x in values[:written])
        if not in_order or not (program := on_cpu.program_for(function, values, settings, written)):
            return None
        open_all(changed)
        return list(map(wrap, program(values)))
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

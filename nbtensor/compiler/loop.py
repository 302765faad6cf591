"""A step, compiled together with the loop that feeds it batches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.capture.checked import Step, capture
from nbtensor.capture.guards.guard import Guard
from nbtensor.compiler.explanation import ProfileInput
from nbtensor.compiler.programs import program_for
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, Device, move, using
from nbtensor.graph.op import Spec


class CompiledLoop:
    """`step`, compiled once for each list of feeds in `batches`.

    Args:
        step: Takes one tensor for each feed. It may write to the tensors that it captures.
        batches: The shapes and dtypes of the feeds. The first list should be the commonest.
        roots: By name, the objects through which `step` reaches the user's code.
        decaying: Running means, in which denormals may be flushed to zero.
        threads: How many share a step. None chooses by the size of the step.
        patient: Compile even a very large graph.
        device: Where `step` gets its feeds. The data itself stays on the host.

    Raises `CompileError` if compiled code would not do what `step` does.
    """

    def __init__(
        self,
        step: Step,
        batches: Sequence[Sequence[Spec]],
        roots: dict[str, object],
        decaying: Iterable[Tensor] = (),
        threads: int | None = None,
        patient: bool = True,
        device: Device = CPU,
    ) -> None:
        self._guard = Guard(roots)
        storages = {tensor._storage for tensor in decaying}
        arguments = (step, batches, self._guard, storages, device, patient)
        self._capture = found = capture(*arguments)

        def traces_alike() -> bool:
            again = capture(*arguments)
            return (again.key, again.storages) == (found.key, found.storages)

        program = program_for(found.routines, found.key, threads, traces_alike)
        self.threads = program.threads
        self.profile_input: ProfileInput | None = None  # for `explain`, once a step has been taken
        self.backend = program.backend
        self._runner = program.runner()
        self._written = {n.inputs[0].attrs["slot"] for r in found.routines for n in r.assigns}

    def is_stale(self) -> bool:
        """Whether something that the trace took for granted has changed."""
        return not self._guard.holds()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside this block the loop has the state, and `run` may be called."""
        storages = self._capture.storages
        self._runner.load(self._capture.state())
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            for slot in self._written:
                if (value := self._runner.read(slot)) is not None:
                    with using(device := storages[slot].device):
                        storages[slot].opened()[...] = move(value, device)

    def run(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Any]:
        """A step on `data[rows[0]]`, then on `data[rows[1]]`, ...; the outputs of them all.

        A step that fails changes nothing, and the outputs end before it. Run it eagerly to see why.
        """
        if self.profile_input is None and number == 0:
            batch = [array[rows[0]] for array in data]
            self.profile_input = ProfileInput(
                self._capture.routines, self.threads, batch, self._capture.state
            )
        return self._runner.run(number, data, rows)

"""A step, compiled together with the loop that feeds it batches."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from nbtensor.capture.fingerprints import fingerprint
from nbtensor.capture.graphs import Capture, capture_steps, new_trace
from nbtensor.capture.guards.guard import Guard
from nbtensor.compiler.backends.interface import ProgramSpec
from nbtensor.compiler.programs import ProfileInput, program_for
from nbtensor.core.modes import Switch
from nbtensor.core.storage import SUMMING, Storage
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.core.unused_gradients import UnusedGradients
from nbtensor.graph.devices import CPU, Array, Device, move, using
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node
from nbtensor.graph.op import Spec
from nbtensor.graph.precision import BFLOAT16
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import ancestry, uncollected, upstream
from nbtensor.ops.logic import where

Accepts: TypeAlias = Callable[[dict[Storage, Array]], bool]  # is given the state after some steps


class TracedLoop:
    """`step`, traced once for each list of feeds in `batches`. A step leaves no gradients.

    Args:
        step: Takes one tensor for each feed. It may write to the tensors that it captures.
        batches: The shapes and dtypes of the feeds. The first list should be the commonest.
        guard: Watches the objects through which `step` reaches the user's code.
        decaying: Running means, in which denormals may be flushed to zero.
        any_size: Trace even a very large graph.
        device: Where `step` gets its feeds. The data itself stays on the host.

    Raises `CompileError` if compiled code would not do what `step` does.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        batches: Sequence[Sequence[Spec]],
        guard: Guard,
        decaying: Iterable[Tensor] = (),
        any_size: bool = True,
        device: Device = CPU,
    ) -> None:
        trace, feeds = new_trace(any_size), len(batches[0])
        calls = capture_steps(step, batches, trace, guard, device)
        left = (g.storage for call in calls for g in call.gradients if g.node is not None)
        if trace.old_gradients or not trace.looked_at.keys().isdisjoint(left):
            raise CompileError("it looks at a gradient from the step before")
        if _sums_across_steps(calls[-1]):
            raise CompileError(
                "it leaves a gradient that the next step adds to (call zero_grad() before each "
                "backward(), not after step())"
            )
        updated = [node for call in calls for pair in call.graph.updates.items() for node in pair]
        used = set(upstream([*updated, *(node for call in calls for node in call.outputs)]))
        self.storages = [storage for node, storage in trace.captured.items() if node in used]
        self._settings = [read for node, read in trace.settings.items() if node in used]
        state = [node for node in (*trace.captured, *trace.settings) if node in used]
        flushed, graphs = {x._storage for x in decaying}, []
        for call in calls:
            with Switch(trace=new_trace(True), recording=False, keep=False):
                updates = {
                    node: _without_denormals(value) if trace.captured[node] in flushed else value
                    for node, value in call.graph.updates.items()
                }
            inputs = [*call.graph.inputs[:feeds], *state]
            graphs.append(Subgraph(inputs, call.outputs, updates))
        self.spec = ProgramSpec(graphs, feeds, batched=True, bfloat16=BFLOAT16.get())

    def state(self) -> list[Any]:
        """The present value in each slot: those of the storages, and then the settings."""
        return [*(x.buffer for x in self.storages), *(float(read()) for read in self._settings)]

    def repeats(self, other: "TracedLoop") -> bool:
        ours, theirs = (list(map(fingerprint, x.spec.graphs)) for x in (self, other))
        return self.storages == other.storages and ours == theirs


def _sums_across_steps(call: Capture) -> bool:
    """Whether a `zero_grad()` in one step makes the next add up what the trace overwrote."""
    events = call.trace.gradient_uses.events
    passes = Counter(
        k for tell, keys in events if tell is UnusedGradients.overwritten for k in keys
    )
    return any(
        g.fresh == SUMMING and passes[ref(g.storage)] > (g.node is None) for g in call.gradients
    )


def _without_denormals(node: Node) -> Node:
    """A running mean of zeros sinks into the denormals, on which many processors crawl."""
    if node.dtype.kind != "f" or node.dtype.itemsize < 4:
        return node
    value = symbolic(node)
    flushed = where(abs(value) < np.finfo(node.dtype).smallest_normal, 0, value)._node()
    for part in ancestry([flushed], lambda each: each is not node):
        part.scope = node.scope  # `explain` counts it as part of the update
    return flushed


class CompiledLoop:
    """A traced loop as a program. While it runs, the state stays in the program's own memory."""

    def __init__(self, trace: Callable[[], TracedLoop], threads: int | None = None) -> None:
        with uncollected():
            traced = trace()
            program = program_for(traced.spec, threads, lambda: traced.repeats(trace()))
        self._traced, self._runner = traced, program.runner()
        self._updated = traced.spec.updated_slots()
        self.backend, self.threads = program.backend, program.threads
        self.moving_seconds = 0.0  # that it last took to move the state in and out
        self.profile_input: ProfileInput | None = None  # for `explain`, once a step has been taken

    def graph(self) -> Subgraph:
        """That of the commonest batch."""
        return self._traced.spec.graphs[0]

    @contextmanager
    def running(self, accepts: Accepts | None = None) -> Iterator[None]:
        """Inside this block the loop has the state, and `run` may be called.

        The tensors keep their old values until its end, and for good if `accepts` refuses the new.
        """
        start = time.thread_time()
        self._runner.load(self._traced.state())
        loading = time.thread_time() - start
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            start = time.thread_time()
            read = ((slot, self._runner.read(slot)) for slot in self._updated)
            new = {self._traced.storages[slot]: x for slot, x in read if x is not None}
            if accepts is None or accepts(new):
                for storage, value in new.items():
                    with using(storage.device):
                        storage.opened()[...] = move(value, storage.device)
            self.moving_seconds = loading + time.thread_time() - start

    def run(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Any]:
        """A step on `data[rows[0]]`, then on `data[rows[1]]`, ...; the outputs of them all.

        A step that fails changes nothing, and the outputs end before it. Run it eagerly to see why.
        """
        if self.profile_input is None and number == 0:
            traced, batch = self._traced, [array[rows[0]] for array in data]
            self.profile_input = ProfileInput(traced.spec, self.threads, batch, traced.state)
        return self._runner.run(number, data, rows)

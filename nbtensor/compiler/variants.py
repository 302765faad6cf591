"""A function compiled for one kind of arguments, and all that each call must copy and check."""

import threading
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any
from weakref import ref

import numpy as np

from nbtensor.arrays.writing import write
from nbtensor.capture.graphs import Capture, capture_call, new_trace
from nbtensor.capture.guards.guard import Guard
from nbtensor.capture.traced_array import TracedArray
from nbtensor.capture.tracing import Trace
from nbtensor.compiler.derivative import CompiledCall, derivatives_of
from nbtensor.compiler.floats import FLOATS, FloatArgument, FloatCheck, generalises
from nbtensor.compiler.programs import Executable, buffer_for
from nbtensor.compiler.table_gradients import TableGradient, from_rows
from nbtensor.compiler.unchanged import WriteWatch, is_worth_watching
from nbtensor.core import generator
from nbtensor.core.modes import MODE, Switch, finish_checks
from nbtensor.core.nests import leaves_of, map_leaves, refilled
from nbtensor.core.recording import record_op
from nbtensor.core.storage import SUMMING, Storage, open_all
from nbtensor.core.tensor import Number, Tensor, assemble, wrap
from nbtensor.core.unused_gradients import UNUSED
from nbtensor.graph.devices import CPU, Array, copied, may_share_memory, using
from nbtensor.graph.errors import CompileError
from nbtensor.graph.locks import fork_safe
from nbtensor.graph.node import Node
from nbtensor.graph.precision import BFLOAT16
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import upstream

FAILED = object()  # nothing was changed, and the call must be made eagerly


class Variant:
    """Captured tensors are read and written where they lie.

    All else passes through own arrays, unless the call moves so much data that it pays to lend it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Any,
        leaves: Sequence[Any],
        bakes_floats: bool,
        threads: int | None,
        guard: Guard,
        any_size: bool,
    ) -> None:
        self._name = getattr(function, "__name__", type(function).__name__)
        tensors = [place for place, x in enumerate(leaves) if isinstance(x, Tensor)]
        self._arguments = {place: _own_storage(leaves[place]) for place in tensors}
        self._places = {storage: place for place, storage in self._arguments.items()}
        floats = [] if bakes_floats else [i for i, x in enumerate(leaves) if type(x) in FLOATS]
        self._floats = {place: FloatArgument(leaves[place]) for place in floats}
        own = generator.Generator()  # it stands for that of whoever calls

        def traced(floats: dict[int, FloatArgument]) -> Capture:
            trace, stand_ins = new_trace(any_size), leaves_of(arguments)
            for place, storage in self._arguments.items():
                stand_ins[place] = _traced_argument(trace, storage, stand_ins[place])
            for place, holder in floats.items():
                stand_ins[place] = trace.setting("argument", holder.read)
            with generator.using(own):
                call = capture_call(function, refilled(arguments, stand_ins), trace, guard)
            return _checked_result(call)

        self._call = call = traced(self._floats)
        if self._floats and not generalises(call, traced({})):
            raise CompileError("it needs the value of a float")
        has_float32 = np.float32 in map(type, leaves)
        self._float_check = FloatCheck(call.trace, has_float32) if self._floats else None
        self._writes = {call.trace.captured[node]: None for node in call.graph.updates}  # in order
        self._changed = {*self._writes, *(gradient.storage for gradient in call.gradients)}
        self._check_arguments(leaves)
        self._derivatives = derivatives_of(call, threads)
        kept = list(dict.fromkeys(n for each in self._derivatives.values() for n in each.kept))
        read = set(upstream(call.graph.results))  # not a tensor that is only overwritten
        self._inputs = [node for node in call.graph.inputs if node in read]

        self._copied_in: list[tuple[Array, Callable[[Sequence[Any]], Any]]] = []
        self._sources = list(map(self._source, self._inputs))
        self._outputs = list(map(buffer_for, call.outputs))
        self._kept = {node: buffer_for(node) for node in kept}
        captured = (g for g in call.gradients if g.storage not in self._places)
        tables = {g: graph for g in captured if (graph := from_rows(g)) is not None}
        rows = {node: buffer_for(node) for graph in tables.values() for node in graph.inputs}
        self._tables = [(g.storage, t, [rows[n] for n in t.inputs]) for g, t in tables.items()]
        whole = [g for g in call.gradients if g not in tables]
        left = [(g, self._places.get(g.storage), _scratch(g.node)) for g in whole]
        # Nearly all gradients simply replace those of captured tensors.
        self._new_gradients = [
            (g.storage, x, g.fresh) for g, place, x in left if g.replaced and place is None
        ]
        self._gradients = [
            (g.storage, place, g.replaced, x, g.fresh)
            for g, place, x in left
            if not (g.replaced and place is None)
        ]
        self._written = [storage for storage in self._writes if storage not in self._places]
        shared = (storage for storage in self._written if storage.shared)
        self._shared: list[Array] = [storage.buffer for storage in shared if storage.device is CPU]
        targets: list[Array] = [*self._outputs, *(x._data for _, _, x in left if x is not None)]
        targets += [*rows.values(), *(storage.buffer for storage in self._writes)]
        results = [*call.outputs, *(g.node for g in whole if g.node is not None), *rows]
        if not all(target.flags.c_contiguous for target in targets):
            raise CompileError("it writes to a tensor that shares a strided array")
        unchanging = self._unchanging()
        self._watch = WriteWatch(list(unchanging.values())) if unchanging else None
        self.executable = Executable(
            Subgraph(self._inputs, [*results, *call.graph.updates.values(), *kept]),
            self._sources,
            [*targets, *self._kept.values()],
            threads,
            lambda: call.repeats(traced(self._floats)),
            BFLOAT16.get(),
            {*range(len(self._outputs)), *range(len(targets), len(targets) + len(kept))},
            list(unchanging),
        )
        self._gpu = next((x.device for x in call.graph.nodes if x.device is not CPU), None)
        self._copy = np.ndarray.copy if self._gpu is None else copied
        self._lock = fork_safe(threading.Lock())
        self._numbers = [type(x) is Number for x in call.tensors]
        self._plain_result = isinstance(call.result, Tensor) and not self._numbers[0]
        self._uses = call.trace.gradient_uses
        self._has_effects = bool(self._changed or self._uses.events)
        self._captured = set(call.trace.captured.values())
        self._generator = own if own.tensors[0]._storage in self._captured else None
        self._copies: list[tuple[int, Array]] = [(i, x.buffer) for i, x in self._arguments.items()]
        self._lent = self._worth_lending()
        if self._lent is not None:
            for place, copy in self._copies:  # `explain` times the step on these
                copy[...] = leaves[place]._data
        self._changes_arguments = not self._changed.isdisjoint(self._places)
        self._looked_at = list(call.trace.looked_at.items())
        self._not_summing = [
            storage for storage in call.trace.not_summing if storage not in self._places
        ]
        self._not_summing_arguments = [
            place for storage, place in self._places.items() if storage in call.trace.not_summing
        ]

    def _check_arguments(self, leaves: Sequence[Any]) -> None:
        trace = self._call.trace
        for storage, number in self._places.items():
            if storage in trace.ignored and leaves[number]._storage in trace.captured.values():
                raise CompileError("it differentiates by an argument, but uses the original tensor")
        for gradient in self._call.gradients:
            if (place := self._places.get(gradient.storage)) is not None:
                tensor = leaves[place]
                if not tensor._storage.attached or tensor._step or tensor._storage.has_history():
                    raise CompileError("it calls backward() through an argument that was recorded")

    def _source(self, node: Node) -> Array:
        trace, copy = self._call.trace, buffer_for(node)
        if (read := trace.settings.get(node)) is not None:
            self._copied_in.append((copy, lambda leaves: read()))
        elif (owner := trace.old_gradients.get(node)) is not None:
            self._copied_in.append((copy, lambda leaves: self._real(owner, leaves).grad._data))
        else:
            buffer: Array = trace.captured[node].buffer
            if buffer.flags.c_contiguous:
                return buffer
            self._copied_in.append((copy, lambda leaves: buffer))
        return copy

    def _unchanging(self) -> dict[int, Storage]:
        """By source, the large weights that are only read, and are not being trained through it."""
        storages = enumerate(map(self._call.trace.captured.get, self._inputs))
        return {
            number: storage
            for number, storage in storages
            if storage is not None
            and is_worth_watching(storage)
            and not (storage in self._places or storage in self._changed)
            and not (storage.tracked and self._derivatives)
        }

    def _worth_lending(self) -> dict[int, int] | None:
        """For a call that moves much data, which source each argument is, if it is only read."""
        storages = map(self._call.trace.captured.get, self._inputs)
        lent = {
            self._places[storage]: number
            for number, storage in enumerate(storages)
            if storage in self._places and storage not in self._writes
        }
        arrays = [*self._outputs, *(self._sources[number] for number in lent.values())]
        return lent if self.executable.pays_to_swap(sum(x.nbytes for x in arrays)) else None

    def _real(self, storage: Storage, leaves: Sequence[Any]) -> Any:
        return leaves[self._places[storage]]._storage if storage in self._places else storage

    def graph(self) -> Subgraph:
        return self._call.graph

    def fits(self, leaves: Sequence[Any]) -> bool:
        """Whether the gradients that the trace looked at are, or are not, there again."""
        for storage, expected in self._looked_at:
            real = self._real(storage, leaves)
            if (real.grad is not None, real.fresh) != expected:
                return False
        for storage in self._not_summing:
            if storage.fresh == SUMMING:
                return False
        for place in self._not_summing_arguments:  # noqa: SIM110
            if leaves[place]._storage.fresh == SUMMING:
                return False
        return True

    def __call__(self, leaves: Sequence[Any], is_current: bool = False) -> Any:
        if self._gpu is not None and not is_current:
            if self._has_effects:
                finish_checks()
            with using(self._gpu):
                return self(leaves, True)
        if (self._has_effects and self._cannot_write(leaves)) or self._lock.locked():
            return FAILED
        if self._uses.stepped and UNUSED.gradients.may_refuse(self._uses.stepped):
            return FAILED
        with self._lock:  # an interrupt just after `acquire()` would leave it locked for good
            if self._floats:
                for place, holder in self._floats.items():
                    holder.value = leaves[place]
                if self._float_check and not self._float_check.passes():
                    return FAILED
            for copy, read in self._copied_in:
                copy[...] = read(leaves)
            if self._generator:
                self._generator.follow(generator.CURRENT.get())
            operands = self._operands(leaves) if self._derivatives else None
            open_all(self._written)
            if self._watch and self._watch.may_have_changed():
                self.executable.refresh()
                self._watch.start_again()
            if self._lent is None:
                for place, copy in self._copies:
                    copy[...] = leaves[place]._data
                if not self.executable.call():
                    return FAILED
                results = list(map(wrap, map(self._copy, self._outputs)))
            else:
                outputs = list(map(np.empty_like, self._outputs))
                lent = self._lend(self._lent, leaves)
                if not self.executable.call_on(lent, dict(enumerate(outputs))):
                    return FAILED
                results = list(map(wrap, outputs))
            if self._generator:
                generator.CURRENT.get().draws[...] = self._generator.draws
            if operands is not None:
                self._record(operands, results)
            if self._has_effects:
                self._leave_effects(leaves)
        return results[0] if self._plain_result else self._shaped(results)

    def _lend(self, lent: dict[int, int], leaves: Sequence[Any]) -> dict[int, Array]:
        """The arguments that can be read where they lie, by source. The rest are copied."""
        sources = {}
        for place, copy in self._copies:
            array = leaves[place]._data
            if place in lent and isinstance(array, np.ndarray) and array.flags.c_contiguous:
                sources[lent[place]] = array
            else:
                copy[...] = array
        return sources

    def _cannot_write(self, leaves: Sequence[Any]) -> bool:
        """The trace took each argument for a tensor apart, which can be written to."""
        if self._shared and not all(array.flags.writeable for array in self._shared):
            return True  # its owner has made it read-only since
        for place, _ in self._copies:
            real = leaves[place]._storage
            if self._changes_arguments or real.shared or real in self._changed:
                break
        else:
            return False
        seen: dict[Storage, Storage] = {}
        for place, own in self._arguments.items():
            tensor = leaves[place]
            real = tensor._storage
            other = real if real in self._captured else seen.setdefault(real, own)
            if other is not own and (other in self._changed or own in self._changed):
                return True
            if own in self._writes and real.device is CPU and not tensor._data.flags.writeable:
                return True
            if real.shared and self._overlaps(real, own, leaves):
                return True
        return False

    def _overlaps(self, real: Storage, own: Storage, leaves: Sequence[Any]) -> bool:
        others = (storage for storage in self._captured if storage is not own)
        return any(
            may_share_memory(real.buffer, self._real(storage, leaves).buffer)
            for storage in others
            if own in self._writes or storage in self._writes
        )

    def _leave_effects(self, leaves: Sequence[Any]) -> None:
        swaps = None
        if self._changes_arguments:
            swaps = {
                ref(storage): ref(leaves[place]._storage) for storage, place in self._places.items()
            }
        self._uses.repeat(swaps)
        for storage, gradient, fresh in self._new_gradients:
            storage.grad, storage.fresh = gradient, fresh
        for storage, graph, rows in self._tables:
            storage.grad, storage.fresh = TableGradient(graph, rows), False
        for storage, place, replaced, gradient, fresh in self._gradients:
            real = storage if place is None else leaves[place]._storage
            real.fresh = fresh
            if replaced:  # an argument may be another tensor next time, so it gets its own copy
                real.grad = None if gradient is None else wrap(copied(gradient._data))
            elif gradient is not None and real.grad is not None:
                with Switch(recording=False):
                    write(real.grad, gradient)
        if len(self._written) < len(self._writes):
            with Switch(recording=False):
                for place, storage in self._arguments.items():
                    if storage in self._writes:
                        write(leaves[place], wrap(storage.buffer))

    def _operands(self, leaves: Sequence[Any]) -> dict[Node, Tensor]:
        """The call's inputs as tensors, which keep the values that they have now."""
        operands = {}
        for node, array in zip(self._inputs, self._sources, strict=True):
            storage = self._call.trace.captured.get(node)
            if storage in self._places:
                tensor = leaves[self._places[storage]]
            else:
                tensor = (
                    wrap(array.copy())
                    if storage is None
                    else assemble(storage, None, storage.buffer)
                )
            with Switch(recording=True):
                operands[node] = tensor.copy() if storage in self._writes else tensor
        return operands

    def _record(self, operands: dict[Node, Tensor], results: list[Tensor]) -> None:
        kept = {node: array.copy() for node, array in self._kept.items()}
        for number, derivative in self._derivatives.items():
            inputs = [operands[node] for node in derivative.inputs]
            for place, node in enumerate(derivative.inputs):
                if inputs[place]._storage.tracked and node not in derivative.wanted:
                    inputs[place] = inputs[place].detach()
            op = CompiledCall(self._name, derivative, kept)
            record_op(op, inputs, [x._data for x in inputs], {}, results[number], MODE.get(), 4)

    def _shaped(self, results: list[Tensor]) -> Any:
        values: Iterator[Any] = iter(results)
        if any(self._numbers):
            pairs = zip(results, self._numbers, strict=True)
            values = (x.item() if is_number else x for x, is_number in pairs)
        return map_leaves(
            lambda x: next(values) if isinstance(x, Tensor) else deepcopy(x), self._call.result
        )


def _own_storage(argument: Tensor) -> Storage:
    """A storage of the variant's own, into which each call copies this argument."""
    storage = wrap(buffer_for(argument))._storage
    storage.attached = storage.tracked = argument._storage.tracked
    storage.grad, storage.fresh = argument._storage.grad, argument._storage.fresh
    return storage


def _traced_argument(trace: Trace, storage: Storage, given: Any) -> Any:
    """What the traced function gets in place of `given`, a tensor or a NumPy array."""
    tensor = trace.stand_in(assemble(storage, None, storage.buffer))
    return tensor if isinstance(given, Tensor) else TracedArray(tensor, type(given))


def _checked_result(call: Capture) -> Capture:
    """Refuse a result that a compiled call could not put together again."""
    if any(x._storage.attached and not x._storage.stands_in for x in call.tensors):
        raise CompileError("it returns a tensor that it attached a gradient to")
    for leaf in leaves_of(call.result):
        if type(leaf) is TracedArray:
            raise CompileError("it returns a NumPy array")
        if not isinstance(leaf, Tensor | int | float | complex | str | list | None):
            raise CompileError(f"it returns an object of class {type(leaf).__name__}")
    if (kind := _odd_container(call.result)) is not None:
        raise CompileError(f"it returns an object of class {kind.__name__}")
    return call


def _odd_container(nest: Any) -> type | None:
    """A subclass of dict, list or tuple in `nest`, which a call would hand back as a plain one."""
    if not isinstance(nest, dict | list | tuple):
        return None
    if type(nest) not in (dict, list, tuple) and not hasattr(nest, "_fields"):
        return type(nest)
    items = nest.values() if isinstance(nest, dict) else nest
    return next(filter(None, map(_odd_container, items)), None)


def _scratch(node: Node | None) -> Tensor | None:
    """A gradient that each call overwrites. Whoever asks for `.grad` is given a copy."""
    if node is None:
        return None
    tensor = wrap(buffer_for(node))
    tensor._storage.scratch = True
    return tensor

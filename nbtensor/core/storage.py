"""What a tensor shares with its views: one buffer, and the node that tells how it was computed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from nbtensor.core.retention import SMALL, THREAD
from nbtensor.graph.devices import CPU, Array, Device, array_module, copied
from nbtensor.graph.node import TINY, Node, Saved, make_node
from nbtensor.ops.movement import View
from nbtensor.ops.sources import input_, variable

# `Storage.fresh` from `zero_grad()` to the next step. Backward passes then add to `grad`, if any.
SUMMING = 2


class Storage:
    """The buffer never moves. A write changes it in place and gives the storage a new node.

    The graph borrows from the buffer and copies nothing. Whoever writes calls the loans in first.
    """

    shared = False  # something outside may write to the buffer unseen
    borrowed = False  # an array that was passed to one op as it was
    scratch = False  # compiled code will overwrite it, so a user is given a copy
    stands_in = False  # in traced code, for a storage from outside
    originals: tuple[Any, ...] = ()  # the tensors that `grad` copied, to make this argument
    name: str | None = None

    attached = False  # backward() leaves a gradient here
    grad: Any = None  # a tensor
    fresh: int = False  # True or SUMMING: no optimiser has used `grad` yet

    viewed: weakref.ref[Storage] | None = None  # whose view it was, until it was attached
    _earlier: weakref.ref[Node] | None = None  # the leaf that holds its value before the last step
    _tidy_at = 16  # loans of views, at which the dead ones are next cleared out

    def __init__(self, buffer: Array | None) -> None:
        self.buffer = buffer  # None for a symbolic value, which is only a node
        self.device: Device = CPU
        self.node: Node | None = None  # None: nothing recorded led to the present value
        self.tracked = False  # a gradient can flow back from the present value
        self.loan: Saved | None = None  # the whole buffer, as all who borrowed it see it
        self._view_loans: dict[ViewStep, weakref.ref[Saved]] | None = None

    def current(self) -> Node:
        """The node of the present value. A value with no past gets a leaf."""
        if self.node is None:
            buffer: Array = self.buffer
            shape, dtype, attached = buffer.shape, buffer.dtype, self.attached
            attrs = {"shape": shape, "dtype": dtype, "name": self.name, "owner": weakref.ref(self)}
            node = Node(variable if attached else input_, (), attrs, shape, dtype, self.device)
            node.tracked = attached
            if self.shared:
                attrs["shared"] = True
            if buffer.size <= TINY:
                node.value = copied(buffer)
            elif not attached:
                THREAD.recent.retain(node, buffer)
            self.node = node
        return self.node

    def become(self, node: Node | None) -> None:
        """Take note that the value is now that of `node`, or has no past."""
        self.node = node
        self.tracked = self.attached if node is None else node.tracked

    def restart(self, source: Node | None = None) -> None:
        """Forget the past. A symbolic value must still say where it comes from: `source`."""
        self.call_in_loans()
        if source is not None and self.attached:
            spec = {"shape": source.shape, "dtype": source.dtype}
            attrs = {**spec, "name": self.name, "owner": weakref.ref(self)}
            source = make_node(variable, (source,), attrs, device=self.device)
            source.tracked = True
        self.become(source)

    def has_history(self) -> bool:
        """Whether a gradient that arrives here goes on to other tensors."""
        if self.attached:
            return self.node is not None and self.node.retainer is not None
        return self.tracked

    def is_summing(self) -> bool:
        """Whether `zero_grad()` has been called since the last step."""
        return self.fresh == SUMMING

    def lend(self, array: Array, step: ViewStep | None) -> Saved:
        """Let the graph keep `array`, which is the buffer as seen through `step`."""
        if self.shared:
            saved = Saved(array)
            self._copy_out({step: saved})
            if self.borrowed and step is None and self.node and array.nbytes > SMALL:
                THREAD.recent.retain(self.node, saved.array)  # the array itself may not last
            return saved
        if step is None:
            self.loan = saved = self.loan or Saved(array)
            return saved
        self.loan = self.loan or Saved(self.buffer)  # so that one look tells that something is lent
        loans = self._view_loans or {}
        if step in loans and (earlier := loans[step]()) is not None:
            return earlier
        if len(loans) >= self._tidy_at:  # data that is never written would pile up dead loans
            loans = {view: loans[view] for view in list(loans) if loans[view]()}
            self._tidy_at = 2 * len(loans) + 16
        saved = Saved(array)
        loans[step], self._view_loans = weakref.ref(saved), loans
        return saved

    def call_in_loans(self, copy: Callable[[Array], Array] = copied) -> None:
        """Before a write: give the graph its own copy of whatever it borrowed."""
        node = self.node
        buffer: Array = self.buffer
        if buffer is None:
            return
        if node is not None:
            if node.value is buffer:
                node.value = copied(buffer)
            if node.retained is not None and node.retained() is buffer:
                node.retained = None
                if self.buffer.nbytes <= SMALL:  # type: ignore[union-attr]
                    THREAD.recent.retain(node, copied(buffer))
            elif node.tracked and node.value is None and not node.inputs:  # a weight, at its step
                if self._earlier is not None and (earlier := self._earlier()) is not None:
                    earlier.value = None
                is_held = THREAD.recent.retain_weight(node, buffer, copy)
                self._earlier = weakref.ref(node) if is_held else None
        whole = None
        if self.loan is not None:
            # Let go of it. If it is still there afterwards, the graph has it.
            left, self.loan = weakref.ref(self.loan), None
            whole = left()
        if whole is not None or self._view_loans is not None:
            loans: dict[ViewStep | None, Saved | None] = {None: whole}
            loans.update((step, loan()) for step, loan in (self._view_loans or {}).items())
            self._view_loans = None
            self._copy_out({step: saved for step, saved in loans.items() if saved is not None})

    def opened(self, copy: Callable[[Array], Array] = copied) -> Array:
        """The buffer, for the caller to overwrite now, unrecorded. `copy` saves a small weight."""
        if self.node is not None or self.loan is not None:
            self.call_in_loans(copy)
            self.node, self.tracked = None, self.attached
        return self.buffer

    def _copy_out(self, loans: dict[ViewStep | None, Saved]) -> None:
        """Copy each part, or the whole buffer once if that is less."""
        buffer: Array = self.buffer
        if sum(saved.array.size for saved in loans.values()) <= buffer.size:
            for saved in loans.values():
                saved.array = copied(saved.array)
            return
        whole, xp = copied(buffer), array_module(self.device)
        for last, saved in loans.items():
            saved.array = whole
            for step in last.path() if last else ():
                saved.array = step.op.compute(xp, saved.array, **step.attrs)

    def share(self) -> None:
        """Before the buffer is handed to someone who may write to it."""
        self.call_in_loans()
        self.shared = True
        if self.node is not None and not self.node.inputs:
            self.node.attrs["shared"] = True


def open_all(storages: list[Storage]) -> None:
    """`opened()` for each. A compiled step finds them open already, and is spared the calls."""
    for storage in storages:
        if storage.node is not None or storage.loan is not None:
            storage.opened()


class ViewStep:
    """One view op on the way from a storage to a tensor that looks into it."""

    __slots__ = ("attrs", "before", "built", "op")

    def __init__(self, before: ViewStep | None, op: View, attrs: dict[str, Any]) -> None:
        self.before = before
        self.op = op
        self.attrs = attrs
        self.built: tuple[Node, Node] | None = None  # a node of the storage, and this view of it

    def path(self) -> list[ViewStep]:
        """The steps from the storage up to this one."""
        steps: list[ViewStep] = [self]
        while (before := steps[-1].before) is not None:
            steps.append(before)
        return steps[::-1]

    def node(self, base: Node) -> Node:
        """The node of this view, when the storage's node is `base`."""
        node, missing = base, []
        step: ViewStep | None = self
        while step is not None:
            if step.built is not None and step.built[0] is base:
                node = step.built[1]
                break
            missing.append(step)
            step = step.before
        for step in reversed(missing):
            node = make_node(step.op, (node,), step.attrs, device=base.device)
            node.tracked = base.tracked
            step.built = (base, node)
        return node

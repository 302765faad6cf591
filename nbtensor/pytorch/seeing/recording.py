"""Recording PyTorch's calls as nodes. PyTorch computes them, just as it would otherwise."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from nbtensor.core.modes import MODE
from nbtensor.core.recording import number_node, pick_node
from nbtensor.debug.failed_op import Failed
from nbtensor.graph.devices import CPU
from nbtensor.graph.dtypes import bool_
from nbtensor.graph.errors import FailedCall
from nbtensor.graph.node import Node
from nbtensor.graph.op import Kind, Spec
from nbtensor.pytorch.seeing.arrays import as_array, dtype_of, is_dense
from nbtensor.pytorch.seeing.attention import weights_call
from nbtensor.pytorch.seeing.calls import Call, Draws, results_of
from nbtensor.pytorch.seeing.naming import Invocation, Place, Wording, describe, is_plain_property
from nbtensor.pytorch.seeing.nodes import RECORDED, SITE, Nodes, keep_saved, tensor_at
from nbtensor.pytorch.seeing.places import Places, Site

# Recording must not stop a program that works, such as one whose tensors are under `torch.vmap`.
# What it misses is taken from PyTorch's own graph when the result is read.
_UNREADABLE = RuntimeError, TypeError, ValueError, AttributeError, LookupError


class Listening(TorchFunctionMode):
    """Between `with` and its end, each call of PyTorch on this thread goes to `hear`."""

    def __init__(self, hear: Callable[[Invocation], Any]) -> None:
        super().__init__()
        self._hear = hear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or is_plain_property(func):
            return func(*args, **(kwargs or {}))
        return self._hear(Invocation(func, args, kwargs or {}))


def _in_block(call: Invocation) -> Any:
    """Tasks share a thread, so each call goes to the recorder of the task that makes it."""
    mode = MODE.get()
    if mode.pytorch is None or not mode.recording:
        return call()
    return mode.pytorch.record(call, mode.keep, mode.frame)


_LISTENING = Listening(_in_block)  # it holds no state, so all blocks share it


class Recorder:
    """That of a `with nbt.record():` block is in its mode, from `open` to `close`."""

    def __init__(self, nodes: Nodes = RECORDED, *, with_attention: bool = True) -> None:
        self.nodes, self.places = nodes, Places()
        self._with_attention = with_attention
        self._contexts: Any = ()  # a `WeakSet` once there is one: most blocks never meet PyTorch
        self._is_busy = False

    def open(self) -> Recorder:
        _LISTENING.__enter__()
        return self

    def close(self) -> None:
        _LISTENING.__exit__(None, None, None)
        self.places.close()
        for context in self._contexts if self.nodes is RECORDED else ():
            keep_saved(context)

    def record(self, call: Invocation, keep: bool, outermost: FrameType | None) -> Any:
        """Make the call. It gets a node if a gradient flows through it, or else with `keep`."""
        if self._is_busy:
            return call()
        self._is_busy = True
        try:
            if call.function is torch.Tensor.backward:
                return self._backward(call)
            if not call.spelling:
                return call()
            tensors = [x for x in call.tensors() if is_dense(x)]
            if not keep and not any(x.requires_grad for x in tensors):
                return call()
            return self._recorded(call, tensors, keep, outermost)
        finally:
            self._is_busy = False

    def _recorded(
        self, call: Invocation, tensors: list[torch.Tensor], keep: bool, outermost: FrameType | None
    ) -> Any:
        written = call.written()
        wholes = [(x._base, x) for x in written if x._base is not None]
        site, before = None, None
        if written:  # afterwards it is too late to read them
            with suppress(*_UNREADABLE):
                site = self.places.here(outermost)
                before = self._read([*tensors, *(whole for whole, _ in wholes)], site)
        source = call.kwargs.get("generator") or (tensors and tensors[0].device)
        draws = Draws.of(source) if source else None
        try:
            returned = call()
        except Exception as error:
            with suppress(*_UNREADABLE):
                self._note_failure(error, call, tensors, self.places.here(outermost))
            raise
        with suppress(*_UNREADABLE):
            results = results_of(call, returned)
            if call.spelling == "register_hook" and tensors[0].grad_fn is not None:
                self._note_hook(tensors[0], call.args[1], self.places.here(outermost))
            is_new = any(all(y is not x for x in tensors) for y in results)
            if not (before if written else is_new) or not all(map(is_dense, results)):
                return returned
            site = site or self.places.here(outermost)
            inputs = before or self._read(tensors, site)
            if site.context is not None:
                vars(site.context).setdefault(SITE, site).reads += inputs
                self._contexts = self._contexts or weakref.WeakSet()
                self._contexts.add(site.context)
            elif torch.is_grad_enabled() if any(y.requires_grad for y in results) else keep:
                draws = draws if draws and draws.have_moved() else None
                self._note(call, tensors, inputs[: len(tensors)], results, site, draws)
                for (whole, part), old in zip(wholes, inputs[len(tensors) :], strict=True):
                    self._note_write(whole, old, part, site)
        return returned

    def _read(self, tensors: list[torch.Tensor], site: Site) -> list[Node]:
        return [self.nodes.of(x, site) for x in tensors]

    def _note(
        self,
        call: Invocation,
        tensors: list[torch.Tensor],
        inputs: list[Node],
        results: list[torch.Tensor],
        site: Site,
        draws: Draws | None = None,
    ) -> None:
        wording = describe(call, tensors, results[0])
        if not tensors and results[0].requires_grad:
            return  # it is a weight
        op = Call(call, wording, results[0], draws)
        operands = [inputs[x] if isinstance(x, Place) else _number(x) for x in wording.operands]
        if not tensors or wording.name.endswith("_like") or wording.name.startswith("new"):
            if results[0].requires_grad:
                return
            operands, op.repeatable = [], False  # it takes no more than a shape from them
        elif self._with_attention and (weights := weights_call(call)) is not None:
            known = dict(zip(map(id, tensors), inputs, strict=True))
            operands.append(self._attention(weights, known, wording.attrs, site))

        node = self.nodes.new(op, operands, wording.attrs, results[0], site)
        node.tracked = any(y.requires_grad for y in results)
        values = [self.nodes.value(wording.name, y) for y in results]
        if len(results) > 1:
            node.shape, node.dtype, node.value = (), bool_, tuple(values)
            node.parts = tuple(Spec(tuple(y.shape), dtype_of(y.dtype)) for y in results)
        for part, (y, value) in enumerate(zip(results, values, strict=True)):
            own = pick_node(node, part) if node.parts else node
            own.scope, own.tracked, own.value = site.scope, y.requires_grad, value
            if call.written() or all(y is not x for x in tensors):
                self.nodes.bind(y, own)

    def _attention(
        self, call: Invocation, known: dict[int, Node], attrs: dict[str, Any], site: Site
    ) -> Node:
        """A node for the views alone: the fused call neither reads it nor gives it a share."""
        with torch.no_grad():
            weights = call()
        tensors = call.tensors()
        wording = Wording(
            "attention_weights", Kind.GATHER, attrs, [*map(Place, range(len(tensors)))]
        )
        inputs = [known[id(x)] for x in tensors]
        node = self.nodes.new(Call(call, wording, weights), inputs, attrs, weights, site)
        node.value = self.nodes.value(wording.name, weights)
        return node

    def _note_write(self, whole: torch.Tensor, old: Node, part: torch.Tensor, site: Site) -> None:
        """A write to a view is also one to the tensor that it looks into."""
        offset = part.storage_offset() - whole.storage_offset()
        function = partial(_with_part, whole.stride(), part.stride(), offset)
        wording = Wording("write", Kind.GATHER, {}, [Place(0), Place(1)])
        op = Call(Invocation(function, (whole, part), {}), wording, whole)
        node = self.nodes.new(op, [old, self.nodes.of(part, site)], {}, whole, site)
        node.tracked, node.value = whole.requires_grad, self.nodes.value("write", whole)
        self.nodes.bind(whole, node)

    def _note_hook(self, x: torch.Tensor, hook: Callable[..., Any], site: Site) -> None:
        def rule(g: torch.Tensor) -> list[torch.Tensor]:
            return [g if (changed := hook(g)) is None else changed]

        if self.nodes is RECORDED:  # no other graph is differentiated
            self.nodes.rebound(x, "register_hook", self.nodes.of(x, site), rule, site)

    def _note_failure(
        self, error: Exception, call: Invocation, tensors: list[torch.Tensor], site: Site
    ) -> None:
        if self.nodes is RECORDED:
            operands = map(tensor_at, self._read(tensors, site))
            FailedCall.note(error, Failed(call.name), operands, site.scope)

    def _backward(self, call: Invocation) -> Any:
        """The views work the gradients out again, and need to know only where they began."""
        for context in self._contexts if self.nodes is RECORDED else ():
            keep_saved(context)
        returned = call()
        if (root := self.nodes.known(call.args[0])) is not None:
            head = call.argument(1, "gradient")
            head = np.ones(root.shape) if head is None else as_array(head)
            root.gradients = {root.number: head.astype(root.dtype)}
        return returned


def _number(value: float) -> Node:
    return number_node(np.asarray(value), CPU)


def _with_part(
    strides: Any, steps: Any, offset: int, whole: torch.Tensor, part: torch.Tensor
) -> torch.Tensor:
    written = whole.new_empty_strided(whole.shape, strides).copy_(whole)
    written.as_strided(part.shape, steps, offset).copy_(part)
    return written

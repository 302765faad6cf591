"""The node of each of PyTorch's tensors.

A result's node is noted on its `grad_fn`, so it lasts as long as PyTorch's own graph. Where that
graph has steps that no call was seen for, they become nodes too.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from nbtensor.core.modes import pause
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import CPU, Array
from nbtensor.graph.errors import GradientError
from nbtensor.graph.node import Node
from nbtensor.graph.op import Op
from nbtensor.ops.sources import input_, variable
from nbtensor.pytorch.seeing.arrays import Form, are_equal, as_array, dtype_of
from nbtensor.pytorch.seeing.calls import Unseen
from nbtensor.pytorch.seeing.places import Site

Edge = tuple[Any, int]  # a `grad_fn`, and which of its results is meant
Sample = Callable[[str, torch.Tensor], Array | None]

SITE = "_nbtensor_site"  # attributes of the `ctx` of an `autograd.Function`
_SAVED = "_nbtensor_saved"


class Nodes:
    """Each node gets a copy of its tensor's values, or else what `sample(op, tensor)` takes."""

    def __init__(self, sample: Sample | None = None) -> None:
        self._sample = sample
        self._key = object()
        self._without_past = WeakIdKeyDictionary()

    def of(self, x: torch.Tensor, site: Site | None = None) -> Node:
        """The node of its present value. `site` is where it is read, if that is being recorded."""
        node = self.known(x)
        if node is None and x.grad_fn is not None:
            node = self._adopted((x.grad_fn, x.output_nr), site)
        if node is None or node.tracked != x.requires_grad:
            return self._leaf(x)
        if self._sample is not None:
            return node
        if node.value is None:
            node.value = self.value("", x)
        elif not are_equal(node.value, as_array(x)):  # a write through `.data` leaves no other sign
            if x.grad_fn is None:
                return self._leaf(x)
            return self.rebound(x, "write", node, lambda g: [g], site)
        return node

    def known(self, x: torch.Tensor) -> Node | None:
        """The node that it last had, if any."""
        if x.grad_fn is not None:
            return self._at((x.grad_fn, x.output_nr))
        return _alive(self._without_past.get(x))

    def bind(self, x: torch.Tensor, node: Node) -> None:
        # A weight's copy is to go with the graphs that read it. And an unseen step refers to its
        # `grad_fn`, which makes a circle that Python cannot collect.
        is_weak = node.attrs.get("owner") is not None or node.attrs.get("is_adopted")
        note = weakref.ref(node) if is_weak else node
        if x.grad_fn is None:
            self._without_past[x] = note
        else:
            x.grad_fn.metadata[self._key, x.output_nr] = note

    def value(self, op: str, x: torch.Tensor) -> Array | None:
        return np.array(as_array(x)) if self._sample is None else self._sample(op, x)

    def new(
        self, op: Op, inputs: Sequence[Node], attrs: dict[str, Any], x: Any, site: Site | None
    ) -> Node:
        """A node with the shape and the dtype of `x`."""
        node = Node(op, tuple(inputs), attrs, tuple(x.shape), dtype_of(x.dtype), CPU)
        if site is not None:
            node.scope, node.calls = site.scope, site.calls
        return node

    def rebound(
        self, x: torch.Tensor, name: str, old: Node, rule: Callable[..., Any], site: Site | None
    ) -> Node:
        """Give `x` a new node, whose gradient goes to `old` by way of `rule`."""
        node = self.new(Unseen(name, Form.of(x), rule), [old], {}, x, site)
        node.tracked, node.value = True, self.value(name, x)
        self.bind(x, node)
        return node

    def argument(self, x: torch.Tensor) -> None:
        """Have the graph begin at `x`, which is data and no weight."""
        self.bind(x, self._source(x, None))

    def _leaf(self, x: torch.Tensor) -> Node:
        self.bind(x, node := self._source(x, _no_storage))
        return node

    def _source(self, x: torch.Tensor, owner: Any, *, with_value: bool = True) -> Node:
        attrs = {"name": None, "owner": owner, "copy_of": weakref.ref(x)}
        node = self.new(variable if x.requires_grad else input_, (), attrs, x, None)
        node.tracked, node.scope = x.requires_grad, None
        node.value = self.value(node.op.name, x) if with_value else None
        return node

    def _at(self, edge: Edge) -> Node | None:
        return _alive(edge[0].metadata.get((self._key, edge[1])))

    def _adopted(self, root: Edge, site: Site | None) -> Node:
        """Follow PyTorch's graph back to what is known. It may be too deep for recursion."""
        found: dict[Edge, Node] = {}
        waiting = [root]
        while waiting:
            step, result = edge = waiting[-1]
            edges = [each for each in step.next_functions if each[0] is not None]
            if edge in found:
                waiting.pop()
            elif (node := self._at(edge)) is not None:
                found[edge] = node
            elif missing := [each for each in edges if each not in found]:
                for each in reversed(missing):
                    if hasattr(each[0], "variable"):
                        found[each] = self._weight(each[0].variable, step, site)
                    else:
                        waiting.append(each)
            else:
                spec, inputs = step._input_metadata[result], [found[each] for each in edges]
                op = Unseen(_name(step), Form.of(spec), partial(_shares, step, result))
                own = getattr(step, SITE, site)
                found[edge] = node = self.new(op, inputs, {"is_adopted": True}, spec, own)
                node.tracked, step.metadata[self._key, result] = True, weakref.ref(node)
                if self._sample is None:
                    keep_saved(step)
        return found[root]

    def _weight(self, x: torch.Tensor, reader: Any, site: Site | None) -> Node:
        if site is not None:
            return self.of(x, site)
        for node in getattr(reader, SITE, Site()).reads:
            if not node.inputs and (original := node.attrs.get("copy_of")) and original() is x:
                return node
        return self._source(x, _no_storage, with_value=False)  # it may have had a step since


RECORDED = Nodes()


def as_ours(x: torch.Tensor) -> Tensor:
    """A tensor with the same values and the same past, to look at."""
    if x.is_meta or x.is_nested or x.is_quantized:
        kind = "meta" if x.is_meta else "nested" if x.is_nested else "quantized"
        raise TypeError(f"A {kind} tensor has no plain values to look at. Use an ordinary one.")
    with pause():
        return tensor_at(RECORDED.of(x))


def tensor_at(node: Node) -> Tensor:
    twin = wrap(node.value)
    twin._storage.become(node)
    return twin


def keep_saved(step: Any) -> None:
    """Copy what an `autograd.Function` has saved, before `backward()` frees it."""
    if isinstance(step, torch.autograd.function.FunctionCtx) and not hasattr(step, _SAVED):
        with suppress(RuntimeError):  # too late
            copies = tuple(x if x is None else x.detach().clone() for x in step.saved_tensors)
            setattr(step, _SAVED, copies)


def _shares(step: Any, result: int, gradient: torch.Tensor) -> list[Any]:
    """What a step of PyTorch's graph hands back to each of its inputs that has a gradient."""
    heads = [
        gradient if place == result else torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        for place, x in enumerate(step._input_metadata)
    ]
    if not hasattr(step, "_forward_cls"):
        shares, wanted = step(*heads), [edge is not None for edge, _ in step.next_functions]
    elif "Checkpoint" in _name(step):
        raise GradientError("A reentrant checkpoint would add to the parameters' gradients.")
    else:
        wanted, saved = step.needs_input_grad, getattr(step, _SAVED)
        context = SimpleNamespace(**vars(step), saved_tensors=saved, needs_input_grad=wanted)
        shares = step._forward_cls.backward(context, *heads)
    shares = shares if isinstance(shares, tuple) else [shares]
    return [share for share, is_wanted in zip(shares, wanted, strict=False) if is_wanted]


def _name(step: Any) -> str:
    """`Cube` for a class of that name, and `Mul` for PyTorch's own `MulBackward0`."""
    return re.sub(r"Backward\d*$", "", type(step).__name__)


def _alive(note: Any) -> Node | None:
    return note() if isinstance(note, weakref.ref) else note


def _no_storage() -> None:
    """As the owner of a leaf, it makes that a weight whose tensor is none of ours."""

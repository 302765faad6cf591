"""What a graph retains after `backward()`, so that the explorer and `find_nan` can tell the truth.

The pass frees what the ops saved, but all of that can be computed again from the leaves. A leaf
refers to its value weakly, so that a list of losses keeps no large array alive. What is held:

- the latest small inputs and weights, such as an RNN's first state or a weight before its step;
- while its loss lives, the larger inputs of the latest pass, and each weight before its step;
- the leaves of the last pass that met a NaN.
"""

from __future__ import annotations

import builtins
import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, ref

import numpy as np

from nbtensor.graph.devices import CPU, Array, copied
from nbtensor.graph.node import TINY, Node, Saved

Gradients: TypeAlias = list[tuple[Node, Any]]  # variables, each with its gradient as a tensor

SMALL = 2**16  # bytes: an input of no more is held

_SMALL_TOTAL = 2**18  # bytes, for each pass
_PARAMETERS_TOTAL = 2**26  # bytes: a larger model is not copied
# Bytes of larger inputs and weights, for each pass. A notebook is where graphs are looked at.
_LARGE_TOTAL, _LARGE_TOTAL_IN_IPYTHON = 2**24, 2**30
_LARGEST_INPUT = 2**21  # elsewhere


class Recent:
    """The values of one thread's latest leaves."""

    def __init__(self) -> None:
        self.large: deque[ref[Array]] = deque(maxlen=4096)  # since the last pass
        self.small: deque[Array] = deque()  # likewise
        self.small_bytes = 0
        self.earlier: deque[deque[Array]] = deque(maxlen=2)  # `small`, of the last passes
        self.suspects: WeakKeyDictionary[Node, list[Array | None]] = WeakKeyDictionary()
        self.latest: WeakKeyDictionary[Node, list[Array]] | None = None  # its large inputs
        self.large_bytes = 0  # held for that pass
        self.met_float_error = False

    def retain(self, leaf: Node, array: Array) -> None:
        """Let `leaf` refer to its value. Whoever writes to `array` must end that."""
        if (size := array.nbytes) > SMALL:
            leaf.retained = weak = ref(array)
            self.large.append(weak)
            return
        if array.base is not None and getattr(array.base, "nbytes", math.inf) > SMALL:
            array = copied(array)  # a batch must not keep its whole data set alive
        leaf.retained = ref(array)
        self.small.append(array)
        self.small_bytes += size
        while self.small_bytes > _SMALL_TOTAL:
            self.small_bytes -= (oldest := self.small.popleft()).nbytes
            self.large.append(ref(oldest))  # the graph may have it until the pass

    def retain_weight(self, leaf: Node, array: Array, copy: Callable[[Array], Array]) -> bool:
        """Before a step overwrites it. True if the leaf itself has been given the copy."""
        if (size := array.nbytes) <= SMALL and self.small_bytes + size <= _SMALL_TOTAL:
            self.small.append(array := copy(array))  # as `retain` would, but a step has many
            leaf.retained, self.small_bytes = ref(array), self.small_bytes + size
        elif leaf.device is CPU and self._has_room_for(size):
            leaf.value = copied(array)
            return True
        return False

    def _has_room_for(self, size: int, most: int = _LARGE_TOTAL) -> bool:
        if hasattr(builtins, "get_ipython"):  # a cell is running
            has_room = self.large_bytes + size <= _LARGE_TOTAL_IN_IPYTHON
        else:
            has_room = self.large_bytes + size <= _LARGE_TOTAL and size <= most
        self.large_bytes += size * has_room
        return has_room

    def before_backward(self) -> list[Array | None]:
        """The large inputs, which are to outlive the pass until it is known to have gone well."""
        self.earlier.append(self.small)
        self.small, self.small_bytes, self.met_float_error = deque(), 0, False
        self.latest, self.large_bytes = None, 0
        large = [weak() for weak in self.large]
        self.large.clear()
        return large

    def after_backward(self, root: Node, found: Gradients, large: list[Array | None]) -> None:
        """Note the gradients that a pass from `root` gave, without keeping them alive."""
        # A loan ends when its tensor is written to or dropped, so while it lasts it is still true.
        root.delivered = loans = []
        for leaf, gradient in found:
            data: Array = gradient._data
            if data.size > TINY:
                gradient._storage.loan = loan = Saved(data)
                loans.append((leaf, ref(loan)))
        if large and root.device is CPU:
            alive = (x for x in large if x is not None)
            inputs = [x for x in alive if self._has_room_for(_kept_alive_by(x), _LARGEST_INPUT)]
            self.latest = WeakKeyDictionary({root: inputs})
        loss: Any = root.value
        bad = loss is not None and root.device is CPU and not root.shape and not math.isfinite(loss)
        if (self.met_float_error and _keep_bad_gradient(root, found)) or bad:
            held = [*self.suspects.get(root, ()), *large, *self.earlier[-1]]
            self.suspects = WeakKeyDictionary({root: held + _copied_parameters(found)})


class _Thread(threading.local):
    def __init__(self) -> None:
        self.recent = Recent()


THREAD = _Thread()


def note_float_error(kind: str, flag: int) -> None:
    """For `np.errstate(call=...)`, which costs nothing until a NaN or an infinity is made."""
    THREAD.recent.met_float_error = True


def _kept_alive_by(array: Array) -> int:
    """Bytes. A batch may be a view of its whole data set."""
    return int(max(array.nbytes, getattr(array.base, "nbytes", 0)))


def _keep_bad_gradient(root: Node, found: Gradients) -> bool:
    """Whether any gradient is not finite. The smallest such stays on the graph, as proof."""
    arrays: list[tuple[Node, Array]] = [(x, g._data) for x, g in found if x.device is CPU]
    for leaf, g in sorted(arrays, key=lambda pair: pair[1].size):
        if not np.isfinite(g).all():
            assert root.gradients is not None
            root.gradients[leaf.number] = copied(g)
            return True
    return False


def _copied_parameters(found: Gradients) -> list[Array | None]:
    """Copies for the variables to refer to, since an optimiser is about to overwrite them."""
    buffers = {}
    for leaf, _ in found:
        storage = (owner := leaf.attrs.get("owner")) and owner()  # a retained result has none
        if storage and storage.node is leaf and leaf.value is None and not storage.shared:
            buffers[leaf] = storage.buffer
    if sum(buffer.nbytes for buffer in buffers.values()) > _PARAMETERS_TOTAL:
        return []
    copies = {leaf: copied(buffer) for leaf, buffer in buffers.items()}
    for leaf, copy in copies.items():
        leaf.retained = ref(copy)
    return list(copies.values())

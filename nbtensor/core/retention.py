"""What a graph retains after `backward()`, so that the explorer and `find_nan` can tell the truth.

The pass frees what the ops saved, but all of that can be computed again from the leaves. A leaf
refers to its value weakly, so that a loss keeps no large array alive. Two things are held: the
latest small inputs and weights, such as an RNN's first state or a weight before its step, and the
leaves of the last pass that met a NaN.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, ref

import numpy as np

from nbtensor.graph.devices import CPU, Array, copied
from nbtensor.graph.node import TINY, Node, Saved

Gradients: TypeAlias = list[tuple[Node, Any]]  # variables, each with its gradient as a tensor

SMALL = 2**16  # bytes: an input of no more is held

_SMALL_TOTAL = 2**18  # bytes, for each pass
_PARAMETERS_TOTAL = 2**26  # bytes: a larger model is not copied


class Recent:
    """The values of one thread's latest leaves."""

    def __init__(self) -> None:
        self.large: deque[ref[Array]] = deque(maxlen=4096)  # since the last pass
        self.small: deque[Array] = deque()  # likewise
        self.small_bytes = 0
        self.earlier: deque[deque[Array]] = deque(maxlen=2)  # `small`, of the last passes
        self.suspects: WeakKeyDictionary[Node, list[Array | None]] = WeakKeyDictionary()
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
            self.small_bytes -= self.small.popleft().nbytes

    def before_backward(self) -> list[Array | None]:
        """The large inputs, which are to outlive the pass until it is known to have gone well."""
        self.earlier.append(self.small)
        self.small, self.small_bytes, self.met_float_error = deque(), 0, False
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
        storage = (owner := leaf.attrs["owner"]) and owner()
        if storage and storage.node is leaf and leaf.value is None and not storage.shared:
            buffers[leaf] = storage.buffer
    if sum(buffer.nbytes for buffer in buffers.values()) > _PARAMETERS_TOTAL:
        return []
    copies = {leaf: copied(buffer) for leaf, buffer in buffers.items()}
    for leaf, copy in copies.items():
        leaf.retained = ref(copy)
    return list(copies.values())

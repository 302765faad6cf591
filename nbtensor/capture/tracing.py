"""Running code on symbolic tensors, to get its graph and compute nothing."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nbtensor.core.backward import backpropagate
from nbtensor.core.higher_order import OnTensors
from nbtensor.core.storage import SUMMING, Storage
from nbtensor.core.tensor import Number, Tensor, assemble, symbolic
from nbtensor.core.unused_gradients import TracedUses
from nbtensor.graph.devices import CPU, Device, may_share_memory
from nbtensor.graph.dtypes import DType, float64
from nbtensor.graph.errors import refusal
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import Op
from nbtensor.graph.sizes import Shape
from nbtensor.ops.sources import assign, input_

_UNSET: Any = object()


class _Shadow(Storage):
    """Its `.grad` and `.fresh` are the real storage's until traced code sets them."""

    stands_in = True

    def __init__(self, real: Storage, trace: "Trace") -> None:
        super().__init__(None)
        self.device, self.name, self.attached = real.device, real.name, real.attached
        self._real, self._trace = real, trace
        self.new_grad = self.new_fresh = self._old_grad = _UNSET

    def _look(self) -> Storage:
        self._trace.looked_at[self._real] = (self._real.grad is not None, self._real.fresh)
        return self._real

    @property
    def grad(self) -> Tensor | None:
        if self.new_grad is not _UNSET:
            return self.new_grad
        if self._old_grad is _UNSET:
            self._old_grad = self._trace.old_gradient(self._real)
            self._old_node = None if self._old_grad is None else self._old_grad._node()
        return self._old_grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.new_grad = value

    @property
    def fresh(self) -> int:
        return self._look().fresh if self.new_fresh is _UNSET else self.new_fresh

    @fresh.setter
    def fresh(self, value: int) -> None:
        self.new_fresh = value

    def is_summing(self) -> bool:
        if self.new_fresh is _UNSET and self._real.fresh != SUMMING:
            self._trace.not_summing.add(self._real)  # whatever else its gradient is, the code holds
            return False
        return super().is_summing()

    def left(self) -> tuple[bool, Tensor | None, int] | None:
        """Whether `.grad` is another tensor, its new value, and `.fresh`; None if untouched."""
        if self.new_grad is not _UNSET:
            return True, self.new_grad, self.fresh
        old = self._old_grad
        if isinstance(old, Tensor) and old._node() is not self._old_node:
            return False, old, self.fresh  # it was changed in place, as by clipping
        return None if self.new_fresh is _UNSET else (False, None, self.new_fresh)


def _outside(storage: Storage) -> Storage | None:
    """The real storage behind one that traced code holds. None if that code made it."""
    if isinstance(storage, _Shadow):
        return storage._real
    return None if storage.buffer is None else storage


class Trace:
    """What traced code took from outside. Use it with `Switch(trace=...)`.

    A real tensor that the code touches is left as it is. A symbolic *shadow* of its storage takes
    the reads, the writes and the gradient instead.
    """

    takes_history = False  # whether a tensor that was recorded before may be used
    defines_graph = False  # it is that of `with graph:`, which fills in the six methods below

    def made(self, node: Node) -> None:
        """Take note of a new node."""

    def placed(self, op: Op, operands: Sequence[Any]) -> Sequence[Any]:
        """The operands, on the device where `op` is to run."""
        return operands

    def drawing(self) -> AbstractContextManager[None]:
        """Surrounds the ops that make the key of a random draw."""
        return nullcontext()

    def call(self, function: Any, run: Callable[[], Any]) -> Any:
        """`run()`, which is a call of the module or function `function`."""
        return run()

    def with_values(self, tensor: Tensor) -> Tensor:
        """What a new parameter starts from."""
        return tensor

    def after_writes(self, results: list[Tensor], drew_in_training: bool) -> list[Tensor]:
        """The results of a loop or a branch, whose writes to real tensors have just been made."""
        return results

    def __init__(self) -> None:
        self.captured: dict[Node, Storage] = {}
        self.settings: dict[Node, Callable[[], float]] = {}
        self.numbers: list[Node] = []  # what Python would compute itself, from floats alone
        # Gradients from before: whether each storage had one and it was fresh, and their nodes.
        self.looked_at: dict[Storage, tuple[bool, int]] = {}
        self.not_summing: set[Storage] = set()  # of these, it relies on no more than that
        self.gradient_uses = TracedUses(_outside)
        # `grad` was taken by these, and no result used them.
        self.ignored: set[Storage | None] = set()
        self.old_gradients: dict[Node, Storage] = {}
        self.spent: list[Node] = []  # backward() has passed through these, and freed them
        # Objects that stood in for others, with their attributes as they must stay.
        self.twins: list[tuple[object, dict[str, object]]] = []
        self._shadows: dict[Storage, tuple[_Shadow, Node]] = {}  # each with its first node
        self._sources: dict[Storage, Node] = {}

    def restart(self) -> None:
        """Forget the writes so far, to trace more code. A captured tensor keeps its input node."""
        self._shadows.clear()
        self.gradient_uses = TracedUses(_outside)

    def input(
        self, shape: Shape, dtype: DType, device: Device = CPU, name: str | None = None
    ) -> Node:
        """A value that is supplied when the graph runs."""
        attrs = {"shape": shape, "dtype": dtype, "name": name}
        return make_node(input_, (), attrs, device=device)

    def setting(self, name: str, read: Callable[[], float], *, nonzero: bool = False) -> Tensor:
        """A Python float that is read again whenever the graph runs."""
        node = self.input((), float64, name=name)
        node.attrs["nonzero"] = nonzero
        self.settings[node] = read
        return symbolic(node, Number)

    def backward(self, root: Node, head: Tensor, retain_graph: bool) -> list[tuple[Node, Tensor]]:
        """Add a backward pass to the graph. Gives the variables, each with its gradient."""
        found = [(x, g.copy()) for x, g, _ in backpropagate(root, head, OnTensors())]
        if not retain_graph:
            self.spent.append(root)
        return found

    def old_gradient(self, storage: Storage) -> Tensor | None:
        """What stands for the `.grad` that a real storage has before the traced code sets it."""
        self.looked_at[storage] = (storage.grad is not None, storage.fresh)
        if (real := storage.grad) is None:
            return None
        node = self.input(real.shape, real.dtype, real.device)
        self.old_gradients[node] = storage
        return symbolic(node)

    def note_ignored(self, tensor: Tensor) -> None:
        self.ignored.add(_outside(tensor._storage))

    def stand_in(self, tensor: Tensor) -> Tensor:
        """The symbolic tensor that takes the place of `tensor`."""
        storage = tensor._storage
        if storage.buffer is None:
            return tensor
        if storage not in self._shadows:
            if storage.has_history() and not self.takes_history:
                raise refusal("it uses a tensor that was recorded outside it")
            if (source := self._sources.get(storage)) is None:
                source = self.input(
                    storage.buffer.shape, storage.buffer.dtype, storage.device, storage.name
                )
                self.captured[source], self._sources[storage] = storage, source
            shadow = _Shadow(storage, self)
            shadow.restart(source)
            self._shadows[storage] = (shadow, shadow.current())
        return assemble(self._shadows[storage][0], tensor._step, None)

    def assignments(self) -> list[Node]:
        """An `assign` node for each captured tensor that the code wrote to."""
        nodes = []
        for storage, (shadow, first) in self._shadows.items():
            if shadow.current() is not first:
                self._refuse_aliases(storage)
                if shadow.tracked and not shadow.attached:
                    raise refusal("it keeps a recorded value in a tensor from outside")
                inputs = (self._sources[storage], shadow.current())
                nodes.append(make_node(assign, inputs, device=storage.device))
        return nodes

    def gradients_left(self) -> list[tuple[Storage, bool, Tensor | None, int]]:
        """For each captured storage whose gradient the code touched: see `_Shadow.left`."""
        found = ((storage, shadow.left()) for storage, (shadow, _) in list(self._shadows.items()))
        return [(storage, *left) for storage, left in found if left is not None]

    def _refuse_aliases(self, storage: Storage) -> None:
        if storage.device is CPU and not storage.buffer.flags.writeable:  # type: ignore[union-attr]
            raise refusal("it writes to a read-only tensor")
        if storage.shared:
            for other in self._shadows:
                near = other is not storage and other.shared
                if near and may_share_memory(storage.buffer, other.buffer):
                    raise refusal("it writes to a tensor that shares its memory with another")

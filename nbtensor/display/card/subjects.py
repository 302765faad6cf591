"""What a card is about: an array of ours, NumPy, CuPy, PyTorch or JAX, described in one way."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbtensor.core.tensor import Tensor
from nbtensor.display.card.page import Card, NodeFacts, node_facts
from nbtensor.display.card.sources import (
    ArraySource,
    JaxSource,
    TorchSource,
    as_source,
    is_instance,
    kind_of,
)
from nbtensor.display.card.summary import is_numeric, summarise

# Other subclasses mean more than their numbers (a unit, say), which a card would leave out.
_PLAIN_ARRAYS = {
    "numpy.ndarray",
    "numpy.memmap",
    "numpy.matrix",
    "numpy.ma.MaskedArray",
    "torch.Tensor",
    "torch.nn.parameter.Parameter",
}


@dataclass(frozen=True)
class Subject:
    """Unlike a `Card`, this holds the array: keep it no longer than it takes to draw."""

    name: str
    shape: tuple[object, ...]
    dtype: str
    device: str
    nbytes: int | None  # None if there are no values
    source: ArraySource | None
    memory: str = ""  # "owner", "view" or "shared"; JAX does not tell
    buffer: object = None  # the same object for an owner and all its views
    held_bytes: int = 0  # what keeping it alive costs: a view keeps all its buffer
    attached: bool = False
    recorded: bool = False
    gradient: ArraySource | None = None
    node: NodeFacts | None = None

    def card(self, *, read_limit: int | None = None, images: bool = True) -> Card:
        """Read the values."""
        values = gradient = None
        if self.source is not None:
            images = images and not self.attached
            values = summarise(self.source, images=images, read_limit=read_limit)
        if self.gradient is not None:
            gradient = summarise(self.gradient, images=False, read_limit=read_limit)
        facts = self.name, self.shape, self.dtype, self.device, self.nbytes
        return Card(*facts, values, self.attached, gradient, self.recorded, self.memory, self.node)


def subject_of(value: object) -> Subject | None:
    """None unless `value` is an array of numbers that a card can do justice to. Reads no values."""
    kind = type(value)  # asking the value itself would wake a lazy proxy
    if issubclass(kind, Tensor):
        return _ours(value)
    if hasattr(kind, "__nbtensor__"):
        return _mxnet(value)
    path = f"{kind.__module__}.{kind.__name__}"
    library = path.partition(".")[0]
    if path in _PLAIN_ARRAYS:
        return _torch(value) if library == "torch" else _numpy(value, "cpu")
    if library == "cupy" and is_instance(value, "cupy", "ndarray"):
        return _cupy(value)
    if library == "jaxlib" and is_instance(value, "jax", "Array"):
        return _jax(value)
    return None


def _ours(tensor: Any) -> Subject:
    data, cell, gradient = tensor._data, tensor._storage, tensor.grad
    is_view = tensor._step is not None
    subject = Subject(
        type(tensor).__name__,
        tensor.shape,
        str(tensor.dtype),
        str(tensor.device),
        nbytes=None,
        source=None,
        attached=cell.attached and not is_view,  # a view has no .grad of its own
        recorded=tensor.requires_grad and not cell.attached,
    )
    if data is None:
        facts = node_facts(tensor._node())
        return replace(subject, name=facts.name, node=facts) if facts else subject
    return replace(
        subject,
        nbytes=tensor.nbytes,
        source=as_source(data),
        memory="view" if is_view else "shared" if cell.shared else "owner",
        buffer=cell,
        held_bytes=cell.buffer.nbytes,
        gradient=None if gradient is None else as_source(gradient._data),
    )


def _mxnet(array: Any) -> Subject:
    subject = _ours(array.__nbtensor__())
    # A result is often a whole view of a buffer that nobody else has: neither word would be true.
    whole_view = subject.memory == "view" and subject.held_bytes == subject.nbytes
    memory = "" if whole_view else subject.memory
    return replace(subject, name=type(array).__name__, device=str(array.context), memory=memory)


def _numpy(array: Any, device: str) -> Subject | None:
    if not is_numeric(array):
        return None
    owner = array
    while hasattr(owner.base, "base"):
        owner = owner.base
    return Subject(
        type(array).__name__,
        array.shape,
        str(array.dtype),
        device,
        array.nbytes,
        as_source(array),
        memory="owner" if array.base is None else "shared" if owner is array else "view",
        buffer=owner,
        held_bytes=getattr(owner, "nbytes", array.nbytes),
    )


def _cupy(array: Any) -> Subject | None:
    return _numpy(array, f"gpu({array.device.id})")


def _torch(tensor: Any) -> Subject | None:
    if not _is_dense(tensor):
        return None
    owner = tensor if tensor._base is None else tensor._base
    attached = tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad)
    gradient = tensor.grad if attached else None
    if gradient is not None and not _is_dense(gradient):
        attached, gradient = False, None  # "none until backward()" would be untrue
    return Subject(
        type(tensor).__name__,
        tuple(tensor.shape),
        str(tensor.dtype).removeprefix("torch."),
        str(tensor.device),
        None if tensor.is_meta else tensor.nbytes,
        _torch_source(tensor),
        memory="owner" if owner is tensor else "view",
        buffer=owner,
        held_bytes=owner.nbytes,
        attached=attached,
        recorded=tensor.grad_fn is not None,
        gradient=None if gradient is None else _torch_source(gradient),
    )


def _is_dense(tensor: Any) -> bool:
    plain = str(tensor.layout) == "torch.strided" and not tensor.is_nested
    return plain and kind_of(tensor.dtype) in "biufc"


def _torch_source(tensor: Any) -> ArraySource | None:
    if tensor.is_meta:
        return None
    tensor = tensor.detach()
    try:
        return ArraySource(tensor.numpy())  # the same memory
    except (TypeError, RuntimeError):  # another device, or a dtype that NumPy lacks
        return TorchSource(tensor)


def _jax(array: Any) -> Subject | None:
    if array.is_deleted() or not is_numeric(array):
        return None
    first, *others = sorted(array.devices(), key=lambda device: device.id)
    on_host = first.platform == "cpu" and not others
    device = "cpu" if on_host else f"{first.platform}({first.id})"
    return Subject(
        "Array",
        array.shape,
        str(array.dtype),
        f"{device} +{len(others)}" if others else device,
        array.nbytes,
        ArraySource(np.asarray(array)) if on_host else JaxSource(array),
        held_bytes=array.nbytes,
    )

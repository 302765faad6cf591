"""Running code and undoing it: tensors, gradients, random states and state in Python.

    with restoring([*tensors_and_generators(model, x), *global_generators()]):
        model(x).sum().backward()

Each object is backed up by itself, without those that it refers to. `references` finds those.
"""

import copy
import pickle
import random
import sys
from array import ArrayType
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import CellType
from typing import Any

import numpy as np

from nbtensor.capture import references
from nbtensor.capture.references import MISSING, PLAIN, Variables, attribute, entries, own_dict
from nbtensor.core import generator
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, Array, move, using

Read = Callable[[], Any]
Write = Callable[[Any], object]

_LARGEST_SHARED = 1_000_000  # elements; memory that NumPy shares can be backed up only by a copy
_ADDED_BY_PYTHON = ("__slotnames__", "__annotations__")  # to a class, when it first needs them


class Backup:
    """The state of something at the moment when this was made."""

    def has_changed(self) -> bool:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def changed_keys(self) -> list[Any]:
        """The entries or attributes that differ, if it has any."""
        return []


@contextmanager
def restoring(things: Iterable[object], *, only_on_error: bool = False) -> Iterator[None]:
    """After the block, put each of `things` back as it was. They are objects, or their backups."""
    backups = [thing if isinstance(thing, Backup) else back_up(thing) for thing in things]
    succeeded = False
    try:
        yield
        succeeded = True
    finally:
        if not (succeeded and only_on_error):
            for backup in backups:
                backup.restore()


def back_up(thing: Any) -> Backup:
    """Of a tensor, an array, a generator or a container; of anything else, its attributes."""
    kind = type(thing)
    if issubclass(kind, Tensor):
        return TensorBackup(thing)
    if issubclass(kind, np.ndarray):
        return ArrayBackup(thing)
    if is_generator(thing):
        return RandomBackup(thing)
    if issubclass(kind, list | set | deque | bytearray):
        return ValueBackup(partial(list, thing), partial(_refill, thing))
    if issubclass(kind, ArrayType):
        return ValueBackup(thing.tobytes, partial(_refill_bytes, thing))
    if kind is Variables:
        return EntriesBackup(*thing)
    return EntriesBackup(thing) if issubclass(kind, dict) else AttributesBackup(thing)


def tensors_and_generators(*roots: object) -> list[object]:
    """Those that the roots refer to, but for a data set in memory that NumPy shares."""
    found: list[object] = []
    for value in islice(references.reachable(*roots), references.MOST_OBJECTS):
        if issubclass(type(value), Tensor):
            is_data = value._storage.shared and not value._storage.attached
            if value._data is not None and not (is_data and value.size > _LARGEST_SHARED):
                found.append(value)
        elif is_generator(value):
            found.append(value)
        elif hasattr(type(value), "_each_tensor_once"):  # a module's lie behind no limit
            found += [x for _, x in value._each_tensor_once() if x._data is not None]
    return list({id(x): x for x in found}.values())


def global_generators() -> list[object]:
    """Ours, Python's, NumPy's and, if it is loaded, PyTorch's."""
    methods: list[Any] = [random.random, np.random.random]
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return [generator.CURRENT.get(), *(x.__self__ for x in methods), *([torch] if torch else [])]


def is_generator(value: object) -> bool:
    """Whether it is a random generator whose state can be read."""
    return _state_of(value) is not None


def overwrite(tensor: Tensor, value: Array) -> None:
    """Write a whole tensor, unrecorded, with an array from any device."""
    data: Array = tensor._data
    value = move(value, tensor.device)
    tensor._storage.opened()
    with using(tensor.device):
        data[...] = value


def put_entry(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


# The kinds of backup


class ValueBackup(Backup):
    """What `read` gives now. With no `write`, a change can be noticed but not undone."""

    def __init__(self, read: Read, write: Write | None = None) -> None:
        self.read, self.write, self.value = read, write, read()

    def has_changed(self) -> bool:
        return not same(self.value, self.read())

    def restore(self) -> None:
        if self.write is not None and self.has_changed():
            self.write(self.value)

    def changed_keys(self) -> list[Any]:
        old, new = self.value, self.read()
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return []
        return [k for k in old | new if not same(old.get(k, MISSING), new.get(k, MISSING), False)]


class EntriesBackup(ValueBackup):
    """Of a dict, or of some of its keys."""

    def __init__(self, mapping: dict[Any, Any], keys: Iterable[Any] | None = None) -> None:
        self._mapping = mapping
        if keys is None:
            super().__init__(partial(entries, mapping), partial(_refill, mapping))
        else:
            super().__init__(lambda: {k: mapping[k] for k in keys if k in mapping}, self._put_all)

    def put(self, key: Any, value: Any) -> None:
        put_entry(self._mapping, key, value)

    def _put_all(self, old: dict[Any, Any]) -> None:
        present = self.read()
        for key in present | old:
            if present.get(key, MISSING) is not old.get(key, MISSING):
                self.put(key, old.get(key, MISSING))


class AttributesBackup(EntriesBackup):
    """Of an object, a class or a closure's cell; or of some of its attributes.

    An object's are written past its `__setattr__`, which might refuse them or do more.
    """

    def __init__(self, owner: Any, names: Iterable[str] | None = None) -> None:
        self._owner, self._names = owner, names
        ValueBackup.__init__(self, self._attributes, self._put_all)

    def put(self, key: str, value: Any) -> None:
        owner, kind = self._owner, type(self._owner)
        base = kind if issubclass(kind, type) else object
        if base is object and kind is not CellType and key not in references.slots(kind):
            put_entry(own_dict(owner), key, value)
        elif value is not MISSING:
            base.__setattr__(owner, key, value)
        elif key in self.read():
            base.__delattr__(owner, key)

    def _attributes(self) -> dict[str, Any]:
        owner, names = self._owner, self._names
        if issubclass(type(owner), type):
            found = {k: v for k, v in vars(owner).items() if k not in _ADDED_BY_PYTHON}
            return found if names is None else {k: found[k] for k in names if k in found}
        if names is None:
            return references.attributes(owner)
        return {name: x for name in names if (x := attribute(owner, name)) is not MISSING}


class RandomBackup(ValueBackup):
    """Of a random generator."""

    write: Write

    def __init__(self, source: object) -> None:
        accessors = _state_of(source)
        assert accessors is not None
        super().__init__(*accessors)
        self._pickled = pickle.dumps(self.value)  # a state is a nest of dicts and arrays

    def has_changed(self) -> bool:
        return pickle.dumps(self.read()) != self._pickled

    def changed_keys(self) -> list[Any]:
        return []


class ArrayBackup(Backup):
    """Of a NumPy array, bit for bit."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._array, self._bytes = array, np.ndarray.tobytes(array)
        self._shape, self._dtype = array.shape, array.dtype

    def has_changed(self) -> bool:
        array = self._array
        if array.shape != self._shape or array.dtype != self._dtype:
            return True
        if array.flags.c_contiguous and array.dtype.kind in "biufc":
            return not self._bytes.startswith(array.data)  # which compares without a copy
        return np.ndarray.tobytes(array) != self._bytes

    def restore(self) -> None:
        array = np.asarray(self._array)
        if not array.dtype.hasobject and self.has_changed():
            array[...] = np.frombuffer(self._bytes, array.dtype).reshape(array.shape)


class TensorBackup(Backup):
    """Of a tensor's values, gradient and history. The values are copied only on a write."""

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor._storage
        self._tensor = tensor
        self._view: tuple[Storage, Any, Array] = storage, tensor._step, tensor._data
        self._loan = storage.lend(tensor._data, tensor._step)
        self._gradient = storage.grad, storage.fresh, storage.attached
        self._node = storage.node
        self._had_value = self._node is not None and self._node.value is not None

    def has_changed(self) -> bool:
        """Its gradient does not count."""
        return self._tensor._data is not self._view[2] or self._was_written()

    def restore(self) -> None:
        tensor, node = self._tensor, self._node
        tensor._storage, tensor._step, tensor._data = self._view  # `Module.to` replaces them
        read_only = tensor.device is CPU and not self._view[2].flags.writeable
        if not read_only and self._was_written():
            overwrite(tensor, self._loan.array)
        storage = tensor._storage
        storage.grad, storage.fresh, storage.attached = self._gradient
        storage.become(node)
        if node is not None and not self._had_value:
            node.value = None  # the copy that keep=True left

    def _was_written(self) -> bool:
        storage, _, new = self._view
        if (old := self._loan.array) is new:
            return False
        with using(storage.device):
            return bool(((old != new) & ((old == old) | (new == new))).any())  # NaN equals NaN


class StateDictBackup(Backup):
    """Of what has a `state_dict`, such as an optimiser or a session."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._state = owner, copy.deepcopy(owner.state_dict())

    def has_changed(self) -> bool:
        return True  # it cannot tell

    def restore(self) -> None:
        self._owner.load_state_dict(self._state)


def same(old: Any, new: Any, top: bool = True) -> bool:
    """Plain values are the same if they are equal, and anything else only if it is itself.

    A dict or a list at the top is a copy that a `read` made, so its items count instead.
    """
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if top and type(old) is dict:
        return same(list(old.items()), list(new.items()))  # a loop over it would see its order
    if type(old) is tuple or (top and type(old) is list):
        pairs = zip(old, new, strict=True)
        return len(old) == len(new) and all(a is b or same(a, b, top=False) for a, b in pairs)
    if isinstance(old, float | complex | np.inexact):  # 0.0 equals -0.0, and NaN nothing
        return np.asarray(old).tobytes() == np.asarray(new).tobytes()
    return isinstance(old, PLAIN) and bool(old == new)


def _state_of(value: Any) -> tuple[Read, Write] | None:
    """How to read the state of a random generator, and put it back. None for anything else."""
    kind = type(value)
    if kind is generator.Generator:
        in_use = generator.using(value)  # as a decorator
        return in_use(generator.get_state), in_use(generator.set_state)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return value.getstate, value.setstate
    if (numpys := sys.modules.get("numpy.random")) is not None:
        if issubclass(kind, numpys.RandomState):
            return partial(value.get_state, legacy=False), value.set_state
        if issubclass(kind, numpys.Generator):
            bits = value.bit_generator
            return lambda: bits.state, partial(setattr, bits, "state")
    torch: Any = sys.modules.get("torch")
    if kind is getattr(torch, "Generator", None):
        return lambda: value.get_state().numpy(), lambda x: value.set_state(torch.from_numpy(x))
    return None


def _refill(container: Any, old: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in old.items():  # a Counter's `update` would add
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(old)


def _refill_bytes(array: "ArrayType[Any]", old: bytes) -> None:
    array[:] = ArrayType(array.typecode, old)

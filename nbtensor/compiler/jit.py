"""`jit`: a function that is compiled for each kind of arguments that it meets."""

import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields
from types import MethodType
from typing import Any, Literal

import numpy as np

from nbtensor.capture.fingerprints import IdentityKey, frozen
from nbtensor.capture.graphs import TooLargeError
from nbtensor.capture.references import is_standard, is_trusted
from nbtensor.compiler.cache import CompileCache, NewGuard
from nbtensor.compiler.floats import FLOATS
from nbtensor.compiler.precision import uses_bfloat16
from nbtensor.compiler.programs import ProfileInput, checked_threads
from nbtensor.compiler.variants import FAILED, Variant
from nbtensor.core.modes import MODE
from nbtensor.core.nests import leaves_of, outline_of
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor, assemble
from nbtensor.graph.devices import CPU
from nbtensor.graph.errors import CompileError
from nbtensor.graph.precision import BFLOAT16, in_bfloat16

log = logging.getLogger("nbtensor")

_AT_ONCE = 16  # compilations that need not wait
_DTYPES = "?bhilqBHILQefdFD"  # the characters of those that a tensor can have
_TENSORS = frozenset([Tensor])
_OWN_KEYS = frozenset([int, bool, str, type(None)])
_FLAT = (Tensor, np.ndarray, float, int, str, type(None))


def jit(
    function: Any = None,
    /,
    *,
    threads: int | None = None,
    strict: bool = False,
    precision: Literal["float32", "bfloat16"] = "float32",
) -> Any:
    """Compile `function`. It can be used as a decorator, with or without these settings.

    The result does what `function` does, a training step with `backward()` and `optimizer.step()`
    included.

    Args:
        function: Any function of tensors, or a module.
        threads: How many share the work. None chooses by the size of the work.
        strict: Raise `CompileError` if it cannot be compiled. By default it then runs eagerly.
        precision: With "bfloat16", matrix products and convolutions round their float32 operands to
            that, and add in float32. A machine that cannot says so, and computes in float32.
    """
    threads = checked_threads(threads)
    precision = "bfloat16" if uses_bfloat16(precision) else "float32"
    if function is None:
        return functools.partial(jit, threads=threads, strict=strict, precision=precision)
    if not callable(function):
        raise TypeError(f"jit takes a function or a module, but got {type(function).__name__}.")
    return (CompiledInBfloat16 if precision == "bfloat16" else Compiled)(function, threads, strict)


class Compiled:
    """What `jit` returns. `backend` ran the last call: "llvm", "cuda", "numpy" or "eager"."""

    __slots__ = (
        "__dict__", "__weakref__", "_bakes_floats", "_cache", "_latest", "_roots", "_threads",
        "backend", "function",
    )  # fmt: skip

    def __init__(
        self,
        function: Callable[..., Any],
        threads: int | None,
        strict: bool,
        roots: dict[str, object] | None = None,
    ) -> None:
        """If the function is our own, `roots` are the user's objects behind it, for the guard."""
        functools.update_wrapper(self, function, updated=())
        self._roots = roots or {}
        self.function, self.backend, self._threads = function, "eager", threads
        refusal = "The function cannot be compiled: {}."
        self._cache = CompileCache(
            bool(strict) or "auto", _AT_ONCE, refusal, Variant.fits, graph_of=Variant.graph
        )
        self._latest: Variant | None = None
        self._bakes_floats = False  # each value of a float argument is compiled separately

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"jit({getattr(self, '__name__', type(self.function).__name__)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function, self._threads, self._cache.mode is True)

    @property
    def _profile_input(self) -> ProfileInput | None:
        latest = self._latest
        return (
            None if latest is None or self.backend == "eager" else latest.executable.profile_input
        )

    @property
    def _fallback_reason(self) -> str | None:
        return self._cache.reason

    def _fixed_settings(self) -> dict[str, Any]:
        """Inside other compiled code, this is no more than its function."""
        return {"function": self.function}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves: Sequence[Any] = args
        outline: Hashable = None
        if kwargs or not _TENSORS.issuperset(map(type, args)):
            found: list[Any] = []
            if not kwargs and all([isinstance(x, _FLAT) for x in args]):  # noqa: C419
                found += args
            else:
                outline = outline_of((args, kwargs) if kwargs else args, found), bool(kwargs)
            leaves = [x if type(x) is Tensor else _as_leaf(x) for x in found]
        if not MODE.get().plain:  # inside another trace, or where every op is to be looked at
            return self.function(*args, **kwargs)
        key = self._key(leaves, outline)
        variant = self._cache.find(key, leaves) or self._compile(
            (args, kwargs), leaves, outline, key
        )
        if variant is not None and (result := variant(leaves)) is not FAILED:
            self.backend, self._latest = variant.executable.program.backend, variant
            return result
        self.backend = "eager"
        result = self.function(*args, **kwargs)
        if variant is None and (reason := self._cache.new_reason()):
            log.warning("nbtensor: %r runs eagerly, as %s.", self, reason)
        return result

    def _key(self, leaves: Sequence[Any], outline: Hashable) -> Hashable:
        mode = MODE.get()
        key: list[Any] = [mode.recording, mode.training, mode.evaluating, BFLOAT16.get(), outline]
        for x in leaves:
            if isinstance(x, Tensor):
                storage, data = x._storage, x._data
                role = storage.tracked and (
                    "result" if x._step or storage.has_history() else "leaf"
                )
                role = "array" if type(x) is _Array else role
                key += (None,) if data is None else (data.shape, data.dtype, role)
                if storage.device is not CPU:
                    key.append(storage.device)
            else:
                free = type(x) in FLOATS and not self._bakes_floats
                key.append(type(x) if free else _kind_of(x))
        return tuple(key)

    def _compile(
        self, arguments: Any, leaves: Sequence[Any], outline: Hashable, key: Hashable
    ) -> Variant | None:
        trace = functools.partial(self._trace, arguments, leaves)
        variant = self._cache.compile(key, trace, leaves, lambda: _family_of(leaves))
        if variant is not None and self._bakes_floats:  # which may have changed the key
            self._cache.alias(key, self._key(leaves, outline))
        return variant

    def _trace(self, arguments: Any, leaves: Sequence[Any], new_guard: NewGuard) -> Variant:
        for x in leaves:
            if isinstance(x, Tensor) and x._data is None:
                raise CompileError("an argument has no values")
        function, others = self.function, tuple(x for x in leaves if not isinstance(x, Tensor))
        name = getattr(function, "__name__", type(function).__name__)
        strict = self._cache.mode is True

        def attempt(bakes_floats: bool) -> Variant:
            guard = new_guard({name: function, "an argument": others, **self._roots})
            return Variant(function, arguments, leaves, bakes_floats, self._threads, guard, strict)

        if self._bakes_floats or FLOATS.isdisjoint(map(type, leaves)):
            return attempt(self._bakes_floats)
        try:
            return attempt(False)
        except TooLargeError:
            raise
        except Exception:  # Python may need the number, to branch on or to hand to `math`
            variant = attempt(True)
            self._bakes_floats = True
            return variant


class CompiledInBfloat16(Compiled):
    """What `jit` returns for that precision. Inside other traced code, the outer one holds."""

    __slots__ = ()
    _has_warned = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if MODE.get().trace is not None:
            return self.function(*args, **kwargs)
        with in_bfloat16(True):
            result = super().__call__(*args, **kwargs)
        if self.backend != "llvm" and not self._has_warned:
            devices = (x.device for x in leaves_of((args, kwargs, result)) if isinstance(x, Tensor))
            gpu = next((device for device in devices if device is not CPU), None)
            self._has_warned = gpu is not None and not uses_bfloat16("bfloat16", gpu)
        return result


class _Array(Tensor):
    """A NumPy argument, in the same memory."""

    __slots__ = ()


def _as_leaf(value: Any) -> Any:
    is_array = type(value) in (np.ndarray, np.memmap)
    if not (is_array and value.dtype.isnative and value.dtype.char in _DTYPES):
        return value
    storage = Storage(array := np.asarray(value))
    storage.shared = True
    return assemble(storage, None, array, _Array)


def _family_of(leaves: Sequence[Any]) -> Hashable:
    """Equal for calls that differ only in sizes: those of axes and of lists, and whole numbers."""
    mode, kinds = MODE.get(), set[Any]()
    for x in leaves:
        if isinstance(x, Tensor):
            role = x._storage.tracked, x._storage.has_history(), type(x)
            kinds.add((x.ndim, x.dtype, x.device, role))
        elif type(x) is not int and type(x) not in FLOATS:
            kinds.add(_kind_of(x))
    return mode.recording, mode.training, mode.evaluating, frozenset(kinds)


def _kind_of(value: Any) -> Hashable:
    """Equal for arguments that no code could tell apart. A class's own `==` may overlook much."""
    kind: Any = type(value)
    if kind in _OWN_KEYS:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *map(_kind_of, value)
    if isinstance(value, dict):
        return kind, *map(_kind_of, value.items())
    if hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.frozen:
        return kind, *(_kind_of(getattr(value, field.name, None)) for field in fields(kind))
    is_known = is_trusted(kind.__module__) or is_standard(kind.__module__)
    return kind, frozen(value) if is_known else IdentityKey(value)

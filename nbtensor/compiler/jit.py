"""`jit`: a function that is compiled for each kind of arguments that it meets."""

import functools
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields
from types import MethodType
from typing import Any

import numpy as np

from nbtensor.capture.checked import TooLargeError, excuse_for, reason_for
from nbtensor.capture.fingerprints import Identity, frozen
from nbtensor.capture.guards.guard import Guard
from nbtensor.capture.references import is_standard, is_trusted
from nbtensor.compiler.explanation import ProfileInput
from nbtensor.compiler.programs import checked_threads
from nbtensor.compiler.variants import FAILED, FLOATS, Variant
from nbtensor.core.modes import MODE
from nbtensor.core.nests import leaves_of, map_leaves
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor, assemble
from nbtensor.graph.devices import CPU
from nbtensor.graph.errors import CompileError

log = logging.getLogger("nbtensor")

_MOST_KINDS = 16  # of arguments, that a function stays compiled for
_MOST_EACH = 4  # variants for one kind, which differ in the gradients that they find
_FREE_TRACES = 16
_CALLS_A_TRACE = 20  # that must follow after those, or tracing costs more than it gains
_MOST_RETRIES = 3  # of a function that could not be compiled, when something has changed since
_DTYPES = "?bhilqBHILQefdFD"  # the characters of those that a tensor can have
_TENSORS = frozenset([Tensor])
_OWN_KEYS = frozenset([int, bool, str, type(None)])
_FLAT = (Tensor, np.ndarray, float, int, str, type(None))


def jit(function: Any = None, /, *, threads: int | None = None, strict: bool = False) -> Any:
    """Compile `function`. It can be used as a decorator, with or without these settings.

    The result does what `function` does, a training step with `backward()` and `optimizer.step()`
    included.

    Args:
        function: Any function of tensors, or a module.
        threads: How many share the work. None chooses by the size of the work.
        strict: Raise `CompileError` if it cannot be compiled. By default it then runs eagerly.
    """
    threads = checked_threads(threads)
    if function is None:
        return functools.partial(jit, threads=threads, strict=strict)
    if not callable(function):
        raise TypeError(f"jit takes a function or a module, but got {type(function).__name__}.")
    return Compiled(function, threads, strict)


class Compiled:
    """What `jit` returns. `backend` tells what ran the last call: "llvm", "numpy" or "eager"."""

    __slots__ = ("__dict__", "__weakref__", "_cache", "backend", "function")

    def __init__(self, function: Callable[..., Any], threads: int | None, strict: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.backend = function, "eager"
        self._cache = _Cache(function, threads, strict)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"jit({getattr(self, '__name__', type(self.function).__name__)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.function, self._cache.threads, self._cache.strict)

    @property
    def _profile_input(self) -> ProfileInput | None:
        latest = self._cache.latest
        return None if latest is None or self.backend == "eager" else latest.bound.profile_input

    @property
    def _fallback_reason(self) -> str | None:
        return self._cache.fallback_reason

    def _fixed_settings(self) -> dict[str, Any]:
        """Inside other compiled code, this is no more than its function."""
        return {"function": self.function}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves: Sequence[Any] = args
        flat = True
        if kwargs or not _TENSORS.issuperset(map(type, args)):
            flat = not kwargs and all([isinstance(x, _FLAT) for x in args])  # noqa: C419
            leaves = list(map(_as_leaf, args if flat else leaves_of((args, kwargs))))
        cache, fallback_reason = self._cache, None
        if MODE.get().plain:  # not inside another trace, nor where every op is to be looked at
            variant, fallback_reason = cache.variant((args, kwargs), leaves, flat)
            if variant is not None and (result := variant(leaves)) is not FAILED:
                self.backend, cache.latest = variant.bound.program.backend, variant
                return result
            self.backend = "eager"
        result = self.function(*args, **kwargs)
        if fallback_reason:  # only now is it clear that the code works at all
            log.warning("nbtensor: %r runs eagerly, as %s.", self, fallback_reason)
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
    return kind, frozen(value) if is_known else Identity(value)


class _Cache:
    def __init__(self, function: Callable[..., Any], threads: int | None, strict: bool) -> None:
        self._function, self.threads, self.strict = function, threads, strict
        # Where it could not be compiled: how things stood then, or None if that is final.
        self._variants: OrderedDict[Hashable, list[Variant] | Guard | None] = OrderedDict()
        self._retries = 0
        self._bakes_floats = False
        self._calls = self._traces = 0
        self._excuses: set[str] = set()
        self.fallback_reason: str | None = None
        self.latest: Variant | None = None

    def variant(
        self, arguments: Any, leaves: Sequence[Any], flat: bool
    ) -> tuple[Variant | None, str | None]:
        """The variant for this call; or None, with the reason if it has not been given before."""
        self._calls += 1
        key = self._key(arguments, leaves, flat)
        known = self._variants.get(key, [])
        if not isinstance(known, list):
            if known is None or known.holds():
                return None, None
            known, self._retries = [], self._retries + 1
        for variant in known:
            if variant.fits(leaves) and variant.guard.holds():
                return variant, None
        guards: list[Guard] = []  # one for each attempt
        try:
            variant = self._trace(arguments, leaves, guards)
        except Exception as error:
            if self.strict:
                why = reason_for(error)
                raise CompileError(f"The function cannot be compiled: {why}.") from error
            # Whatever it was, the eager call shows whether it is a mistake.
            why = excuse_for(error)
            self._remember(key, guards[-1] if guards and self._retries < _MOST_RETRIES else None)
            self.fallback_reason, new = why, why not in self._excuses
            self._excuses.add(why)
            return None, why if new else None
        others = [other for other in known if not other.fits(leaves)][: _MOST_EACH - 1]
        self._remember(self._key(arguments, leaves, flat), [variant, *others])
        return variant, None

    def _key(self, arguments: Any, leaves: Sequence[Any], flat: bool) -> Hashable:
        mode = MODE.get()
        key: list[Any] = [mode.recording, mode.training, mode.evaluating]
        for x in leaves:
            if isinstance(x, Tensor):
                storage, data = x._storage, x._data
                role = storage.tracked and (
                    "result" if x._step or storage.has_history() else "leaf"
                )
                role = "array" if type(x) is _Array else role
                usable = data is not None and storage.device is CPU
                key += (data.shape, data.dtype, role) if usable else (None,)  # type: ignore[union-attr]
            else:
                free = type(x) in FLOATS and not self._bakes_floats
                key.append(type(x) if free else _kind_of(x))
        if not flat:
            key.append(repr(map_leaves(lambda _: 0, arguments)))
        return tuple(key)

    def _trace(self, arguments: Any, leaves: Sequence[Any], guards: list[Guard]) -> Variant:
        self._traces += 1
        if (self._traces - _FREE_TRACES) * _CALLS_A_TRACE > self._calls and not self.strict:
            raise CompileError("its arguments' shapes, or the values it refers to, keep changing")
        for x in leaves:
            if isinstance(x, Tensor) and (x.device is not CPU or x._data is None):
                raise CompileError(f"an argument is on {x.device} or has no values")
        function, others = self._function, tuple(x for x in leaves if not isinstance(x, Tensor))
        name = getattr(function, "__name__", type(function).__name__)

        def attempt(bakes_floats: bool) -> Variant:
            guards.append(guard := Guard({name: function, "an argument": others}))
            return Variant(
                function, arguments, leaves, bakes_floats, self.threads, guard, self.strict
            )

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

    def _remember(self, key: Hashable, variants: list[Variant] | Guard | None) -> None:
        self._variants[key] = variants
        while len(self._variants) > _MOST_KINDS:
            self._variants.popitem(last=False)

"""Functions that run before and after a module's `forward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class ForwardHook:
    """A user's function, and how to call it. What an `observer` returns is ignored, as in Gluon."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        is_pre: bool,
        with_kwargs: bool = False,
        observer: bool = False,
    ) -> None:
        if not callable(function):
            takes = "module, args" if is_pre else "module, args, output"
            raise TypeError(f"The hook is {function!r}. Pass a function of ({takes}).")
        self.function, self.is_pre = function, is_pre
        self.with_kwargs, self.observer = with_kwargs, observer

    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments that `forward` is to get."""
        new = self.function(module, args, *([kwargs] if self.with_kwargs else []))
        if new is None or self.observer:
            return args, kwargs
        if not self.with_kwargs:
            return new if isinstance(new, tuple) else (new,), kwargs
        if not (isinstance(new, tuple) and len(new) == 2 and isinstance(new[1], dict)):
            raise TypeError(
                f"A pre-hook of {type(module).__name__} returned a {type(new).__name__}. With "
                "with_kwargs=True, return (args, kwargs) or None."
            )
        return tuple(new[0]), new[1]

    def after(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """The result that the caller is to get."""
        new = self.function(module, args, *([kwargs] if self.with_kwargs else []), out)
        return out if new is None or self.observer else new


class RemovableHandle:
    """`remove()` takes the hook off its module, as does the end of a `with` block."""

    def __init__(self, module: Any, hook: ForwardHook, prepend: bool = False) -> None:
        self._module, self._hook = module, hook
        # A new tuple each time: a hook may remove itself, and guards see the attribute change.
        if hook not in (hooks := module._forward_hooks):
            vars(module)["_forward_hooks"] = (hook, *hooks) if prepend else (*hooks, hook)

    def remove(self) -> None:
        """Take the hook off. A second call does nothing."""
        module = self._module
        if others := tuple(hook for hook in module._forward_hooks if hook is not self._hook):
            vars(module)["_forward_hooks"] = others
        else:
            vars(module).pop("_forward_hooks", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

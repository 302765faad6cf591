"""Settings in compiled code. Floats such as `lr` are its inputs, and all others are built in."""

from collections.abc import Callable, Mapping
from typing import Any

from nbtensor.capture.tracing import Trace


def _is_input(name: str, value: Any) -> bool:
    """An exact 0 is built in, as it switches a term off."""
    return name == "lr" or (isinstance(value, float) and value != 0)


def fixed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with `float` for each input. Compiled code holds while this stays the same."""

    def built_in(name: str, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(built_in(name, item) for item in value)
        return float if _is_input(name, value) else value

    return {name: built_in(name, value) for name, value in settings.items()}


def as_inputs(
    settings: Mapping[str, Any], trace: Trace, check: Callable[[], None] | None = None
) -> dict[str, Any]:
    """The settings with a symbol for each input, which is read from `settings` at every run."""
    return {name: _setting(settings, name, trace, check) for name in settings}


def _setting(
    settings: Mapping[str, Any], name: str, trace: Trace, check: Callable[[], None] | None
) -> Any:
    def symbol(read: Callable[[], Any]) -> Any:
        if not _is_input(name, value := read()):
            return value

        def checked() -> Any:
            if check is not None:
                check()
            return read()

        return trace.setting(name, checked if check else read, nonzero=name != "lr")

    def item(place: int) -> Any:
        return symbol(lambda: settings[name][place])

    if type(settings[name]) is tuple:  # such as Adam's betas
        return tuple(map(item, range(len(settings[name]))))
    return symbol(lambda: settings[name])

"""The settings of cards and trees. `options` is the one instance, and is read at each showing."""

import re
from dataclasses import dataclass, field, fields
from typing import Any

_SWITCHES = {"on": True, "true": True, "off": False, "false": False}


def _option(default: Any, meaning: str, limits: tuple[int, int] | None = None) -> Any:
    return field(default=default, metadata={"meaning": meaning, "limits": limits})


@dataclass(slots=True)
class DisplayOptions:
    cards: bool = _option(True, "show arrays as cards")
    trees: bool = _option(True, "show modules, and lists and dicts of arrays, as trees")
    images: bool = _option(True, "draw arrays that look like images as images")
    digits: int = _option(200, "the most values shown as digits", (1, 2000))
    rows: int = _option(200, "the most rows of a tree", (1, 5000))
    read_limit: int = _option(100_000_000, "the most values read; more are sampled", (1000, 10**12))

    def set(self, name: str, value: object) -> None:
        """Change one option. `value` may be text, as typed after a magic: `off`, `50`, `1e6`."""
        known = {option.name: option for option in fields(self)}
        if name not in known:
            raise ValueError(f"There is no option {name!r}. Choose from {', '.join(known)}.")
        limits = known[name].metadata["limits"]
        setattr(
            self, name, as_switch(name, value) if limits is None else _count(name, value, limits)
        )

    def reset(self) -> None:
        """Put every option back to its default."""
        for option in fields(self):
            setattr(self, option.name, option.default)

    def describe(self) -> list[tuple[str, object, str]]:
        """The name, present value and meaning of each option."""
        return [(o.name, getattr(self, o.name), o.metadata["meaning"]) for o in fields(self)]


def as_switch(name: str, value: object) -> bool:
    """The value of an option that is on or off."""
    if str(value).lower() not in _SWITCHES:
        raise ValueError(f"The option {name} is on or off, not {value!r}.")
    return _SWITCHES[str(value).lower()]


def _count(name: str, value: object, limits: tuple[int, int]) -> int:
    least, most = limits
    try:
        number = float(re.sub(r",(?=\d{3}\b)", "", str(value)))  # as listed: 100,000
    except ValueError:
        number = least - 1
    if not (least <= number <= most and number == int(number)):
        raise ValueError(
            f"The option {name} is a whole number from {least:,} to {most:,}, not {value!r}."
        )
    return int(number)


options = DisplayOptions()

"""How numbers, counts, shapes and sizes are written in every view."""

import math
from collections.abc import Iterable, Sequence

MINUS = "−"
MISSING = "–"  # a value that does not exist (yet); never written as 0

_DIGITS = 3
_SMALLEST_FIXED = 1e-3
_LARGEST_FIXED = 1e6
_LARGEST_WHOLE = 1e15


def number(value: float) -> str:
    """One number to 3 significant digits: `0.810`, `−1.87`, `233`, `1e−4`, `NaN`."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else _true_minus(str(float(value)))
    if value == 0:
        return "0"
    if (decimals := shared_decimals(abs(value))) is None:
        return _scientific(value)
    return fixed(value, 0 if value == int(value) else decimals)


def exact(value: float) -> str:
    """As `number`, but a whole number, which may be an id or a time, keeps all its digits."""
    return integer(int(value)) if _is_whole(value) else number(value)


def setting(value: float) -> str:
    """A setting, such as a learning rate, as someone would type it."""
    return f"{value:.3g}" if 1e-3 <= value < 1e3 else number(value)


def _is_whole(value: float) -> bool:
    return abs(value) < _LARGEST_WHOLE and value == int(value)


def shared_decimals(largest: float) -> int | None:
    """The decimals of a grid whose largest size is `largest`; None asks for scientific form."""
    if largest == 0:
        return 0
    # Round first: 9.996 is written 10.0, not 10.00.
    exponent = int(f"{largest:.{_DIGITS - 1}e}".partition("e")[2])
    if exponent < math.log10(_SMALLEST_FIXED) or largest >= _LARGEST_FIXED - 0.5:
        return None
    return max(0, _DIGITS - 1 - exponent)


def fixed(value: float, decimals: int | None) -> str:
    """One number of a grid, with the `shared_decimals` of that grid."""
    if value == 0 or not math.isfinite(value):
        return number(value)
    if decimals is None:
        return exact(value)
    if decimals == 0 and abs(value) < 10 and value != int(value):
        decimals = 1
    if float(text := f"{value:.{decimals}f}"):
        return _true_minus(text)
    return _true_minus(f"{value:.1g}".replace("e-0", "e-"))  # too small for this grid, but not 0


def _scientific(value: float) -> str:
    mantissa, _, exponent = f"{value:.{_DIGITS - 1}e}".partition("e")
    return _true_minus(f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}")


def integer(value: int) -> str:
    """An integer with all its digits."""
    return _true_minus(str(value))


def count(n: int, noun: str = "") -> str:
    """`16,777,216`, or with a noun that takes an s: `1 value`, `2 values`."""
    if not noun:
        return f"{n:,}"
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def listed(names: Sequence[str], most: int) -> str:
    """`a, b and 3 more`."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def seconds(duration: float) -> str:
    """`1.50 s`, `12.3 ms`, `480 µs`."""
    unit, scale = ("s", 1) if duration >= 1 else ("ms", 1e3) if duration >= 1e-3 else ("µs", 1e6)
    return f"{number(duration * scale)} {unit}"


def percent(share: float) -> str:
    """A share of 1 to one decimal. Only none reads `0.0%` and only all reads `100.0%`."""
    if 0 < share < 0.0005:
        return "<0.1%"
    if 0.9995 <= share < 1:
        return ">99.9%"
    return f"{100 * share:.1f}%"


def shape(sizes: Iterable[object]) -> str:
    """`(3, 2)`, `(3,)` or `()`. A size may be a symbol."""
    parts = [str(size) for size in sizes]
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


def byte_size(n: int) -> str:
    """`24 B`, `1.5 KiB`, `64 MiB`."""
    size = float(n)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1023.5:
            return f"{size:.0f} {unit}" if size >= 100 else f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.4g} PiB"


def _true_minus(text: str) -> str:
    return text.replace("-", MINUS)

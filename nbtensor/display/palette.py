"""What each colour means. Fills are translucent, so one markup suits light and dark themes."""

POSITIVE = "#F0A020"
NEGATIVE = "#35A0DC"
LOSS = "#C97C00"
GRADIENT = "#7A45E5"
ALARM = "#DC2040"  # NaN, infinity and errors: nothing else is red
GPU = "#12A37F"
GREY = "#808080"
WORKERS = ("#14A3A3", "#C650C0", "#7F9E1B", "#5673E8", "#A8734A", "#5F8A9E")
TRANSFER = "#6F7F95"


def channels(colour: str) -> tuple[int, int, int]:
    """Red, green and blue of `#RRGGBB`, from 0 to 255."""
    return int(colour[1:3], 16), int(colour[3:5], 16), int(colour[5:7], 16)


def translucent(colour: str, alpha: float) -> str:
    """`#RRGGBB` as `#RRGGBBAA`, the shortest form that Jupyter's sanitizer keeps."""
    return f"{colour}{round(255 * alpha):02X}"


BORDER = translucent(GREY, 0.30)
DIVIDER = translucent(GREY, 0.18)
BADGE = translucent(GREY, 0.13)
ZERO = translucent(GREY, 0.07)
ALARM_FILL = translucent(ALARM, 0.22)

MUTED = 0.65  # the opacity of secondary text; a text colour would suit only one theme


def tint(value: float, largest: float, colour: str | None = None) -> str:
    """The fill behind a finite `value`, deeper as it nears `largest` in size.

    The hue shows the sign unless `colour` is given. Exact zero is grey.
    """
    if value == 0:
        return ZERO
    hue = colour or (POSITIVE if value > 0 else NEGATIVE)
    share = abs(value) / max(largest, abs(value))
    return translucent(hue, 0.06 + 0.46 * share)

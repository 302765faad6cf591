"""`npx.image`: the functions of `mx.image` and the operators of `nd.image`, in one place."""

from typing import Any

from nbtensor.mx import image
from nbtensor.mx.image import operators

_OPERATORS = """adjust_lighting crop flip_left_right flip_top_bottom normalize random_brightness
    random_color_jitter random_contrast random_flip_left_right random_flip_top_bottom random_hue
    random_lighting random_saturation resize to_tensor"""

__all__ = list(image.__all__)
__all__ += _OPERATORS.split()


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(operators if name in _OPERATORS.split() else image, name)

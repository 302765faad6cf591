"""`npx.image`: the functions of `mx.image` and the operators of `nd.image`, in one place."""

from typing import Any

from nbtensor.mx import image
from nbtensor.mx.image import operators

__all__ = list(image.__all__)
__all__ += operators.__all__


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(operators if name in operators.__all__ else image, name)

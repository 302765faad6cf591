"""The `precision` of `fit` and `jit`, and whether the machine can give it."""

import logging

from nbtensor import native
from nbtensor.graph.devices import CPU, Device

log = logging.getLogger("nbtensor")


def uses_bfloat16(precision: object, device: Device = CPU) -> bool:
    """Whether to multiply in bfloat16. If that is asked for in vain, it says so."""
    if not isinstance(precision, str) or precision not in ("float32", "bfloat16"):
        raise ValueError(f"precision is {precision!r}. Choose 'float32' or 'bfloat16'.")
    if precision == "float32":
        return False
    if device is not CPU:
        reason = "it is not available on a GPU"
    elif not native.is_available():
        reason = "it needs llvmlite"
    elif not native.host_machine().has("avx512bf16"):
        reason = "this processor does not have AVX-512's instructions for it"
    else:
        return True
    log.warning("nbtensor: computing in float32, not in bfloat16, as %s.", reason)
    return False

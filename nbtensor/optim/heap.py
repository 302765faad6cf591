"""A training loop frees and allocates the same arrays at every step. Keep their memory at hand."""

from functools import cache

import numpy as np


@cache
def keep_freed_memory() -> None:
    """Have glibc hold on to some 60 MB of freed memory. Other allocators ignore this.

    It gives memory back to the system once it holds twice the largest block freed so far, and each
    page then costs a fault to get again: half the time of an LSTM's step. One large block, never
    touched and freed at once, raises that limit. Blocks above 32 MB do not count.
    """
    np.empty(30 * 2**20, np.uint8)

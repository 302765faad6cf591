"""`mx.engine`. Every operator here has finished when it returns, so there is nothing to batch."""

from collections.abc import Iterator
from contextlib import contextmanager

_bulk_size = 0


def set_bulk_size(size: int) -> int:
    """Remember how many operators MXNet would send off together, and return the last setting."""
    global _bulk_size
    before, _bulk_size = _bulk_size, size
    return before


@contextmanager
def bulk(size: int) -> Iterator[None]:
    """A `with` block under `set_bulk_size(size)`."""
    before = set_bulk_size(size)
    try:
        yield
    finally:
        set_bulk_size(before)

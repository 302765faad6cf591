"""What a run tells the user outside its dashboard."""

import logging

log = logging.getLogger("nbtensor")


def warn_eager(fallback_reason: str) -> None:
    log.warning("nbtensor: the training step runs eagerly, as %s.", fallback_reason)

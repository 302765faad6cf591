"""What a run tells the user outside its dashboard."""

import logging

log = logging.getLogger("nbtensor")


def warn_eager(excuse: str) -> None:
    log.warning("nbtensor: the training step runs eagerly, as %s.", excuse)

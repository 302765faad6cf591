"""The forward algorithm of connectionist temporal classification, in plain ops."""

import nbtensor as nbt
from nbtensor import nn
from nbtensor.arrays.tensor import Tensor

_NEVER = -1e30  # the log of probability 0; minus infinity would make the gradients NaN


def ctc(scores: Tensor, labels: Tensor, steps: Tensor | None, lengths: Tensor | None) -> Tensor:
    """(time, batch, classes) and (batch, longest) -> minus the log-probability of each labelling.

    A path moves along the labels with a blank on both sides of each: -, a, -, b, -.
    """
    labels, blank, device = labels.astype(nbt.int64), scores.shape[2] - 1, scores.device
    place = nbt.arange(2 * labels.shape[1] + 1, device=device)
    lengths = (labels >= 0).sum(1) if lengths is None else lengths.astype(nbt.int64)
    spelled = nbt.clip(labels[:, nbt.maximum(place - 1, 0) // 2], 0, blank)
    symbols = nbt.where(place % 2 == 1, spelled, blank)
    may_skip = (place % 2 == 1) & (symbols != nbt.roll(symbols, 2, 1))
    emitted = nbt.take_along_axis(nn.log_softmax(scores), symbols[None], 2)

    def from_behind(log_p: Tensor, by: int) -> Tensor:
        return nbt.where(place >= by, nbt.roll(log_p, by, 1), _NEVER)

    log_p = nbt.where(place < 2, emitted[0], _NEVER)
    for t in range(1, len(scores)):
        ways = [log_p, from_behind(log_p, 1), nbt.where(may_skip, from_behind(log_p, 2), _NEVER)]
        moved = nbt.maximum(nbt.logsumexp(nbt.stack(ways), 0) + emitted[t], _NEVER)
        log_p = moved if steps is None else nbt.where(t < steps[:, None], moved, log_p)
    end = 2 * lengths[:, None]
    return -nbt.logsumexp(nbt.where((place == end) | (place == end - 1), log_p, _NEVER), 1)

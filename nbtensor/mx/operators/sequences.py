"""Operators on batches of sequences: (steps, batch, ...), each with a length of its own."""

import math
from typing import Any

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.mx.operators.operands import one_of, same_dtype
from nbtensor.mx.operators.picking import pick
from nbtensor.mx.operators.table import operator
from nbtensor.nn.activations import log_softmax
from nbtensor.nn.recurrent import (
    GATES,
    RecurrentUnit,
    last_step,
    mask_steps,
    reverse_steps,
    run_layers,
)
from nbtensor.ops.sources import positions


def _lengths(data: Tensor, given: Tensor | None, use: bool, axis: int) -> Tensor | None:
    one_of("axis", axis, 0, 1)
    if data.ndim < 2:
        raise ShapeError(f"got shape {data.shape}. Pass (steps, batch, ...).")
    if not use:
        return None
    if given is None or given.shape != (data.shape[1 - axis],):
        raise ShapeError(
            f"the data has shape {data.shape}, so sequence_length needs shape "
            f"{(data.shape[1 - axis],)}, but is {None if given is None else given.shape}."
        )
    return given.astype(nbt.int64, copy=False)


@operator()
def SequenceMask(
    data: Tensor,
    sequence_length: Tensor | None = None,
    use_sequence_length: bool = False,
    value: float = 0,
    axis: int = 0,
) -> Tensor:
    """The sequences along `axis`, with `value` in every step past their lengths."""
    if (lengths := _lengths(data, sequence_length, use_sequence_length, axis)) is None:
        return data
    value = value if data.dtype.kind == "f" else int(value)
    if axis:
        return mask_steps(data.swapaxes(0, 1), lengths, value).swapaxes(0, 1)
    return mask_steps(data, lengths, value)


@operator()
def SequenceLast(
    data: Tensor,
    sequence_length: Tensor | None = None,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Tensor:
    """The last step of each sequence along `axis`."""
    lengths = _lengths(data, sequence_length, use_sequence_length, axis)
    return last_step(data.swapaxes(0, 1) if axis else data, lengths)


@operator()
def SequenceReverse(
    data: Tensor,
    sequence_length: Tensor | None = None,
    use_sequence_length: bool = False,
    axis: int = 0,
) -> Tensor:
    """Each sequence backwards. The steps past its length stay where they are."""
    one_of("axis", axis, 0)
    return reverse_steps(data, _lengths(data, sequence_length, use_sequence_length, axis))


def _unpacked(flat: Tensor, widths: list[int], rows: int, hidden: int) -> list[list[Tensor]]:
    """For each layer and direction: both weights, then both biases. All weights lie first."""
    shapes: list[tuple[int, ...]] = [(rows, n) for width in widths for n in (width, hidden)]
    shapes += [(rows,)] * (2 * len(widths))
    counts = [math.prod(shape) for shape in shapes]
    if flat.shape != (sum(counts),):
        raise ShapeError(f"the parameters have shape {flat.shape}, but {(sum(counts),)} is needed.")
    parts, start = [], 0
    for shape, count in zip(shapes, counts, strict=True):
        parts.append(flat[start : start + count].reshape(shape))
        start += count
    weights, biases = parts[: 2 * len(widths)], parts[2 * len(widths) :]
    return [[*weights[i : i + 2], *biases[i : i + 2]] for i in range(0, len(weights), 2)]


@operator()
def RNN(
    data: Tensor,
    parameters: Tensor,
    state: Tensor,
    state_cell: Tensor | None = None,
    sequence_length: Tensor | None = None,
    state_size: int | None = None,
    num_layers: int = 1,
    bidirectional: bool = False,
    mode: str = "lstm",
    p: float = 0,
    state_outputs: bool = False,
    projection_size: None = None,
    lstm_state_clip_min: None = None,
    lstm_state_clip_max: None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
) -> Any:
    """A stack of "rnn_relu", "rnn_tanh", "gru" or "lstm" layers, its weights in one vector.

    (steps, batch, inputs) -> (steps, batch, directions * state_size). A state has shape
    (layers * directions, batch, state_size). With `state_outputs`, the last states follow.
    """
    one_of("mode", mode, *GATES)
    if projection_size or lstm_state_clip_min is not None or lstm_state_clip_max is not None:
        raise ValueError("projections and clipped states are not supported. Use gluon.rnn cells.")
    if mode != "lstm" and sequence_length is None:  # it then comes fourth
        state_cell, sequence_length = None, state_cell
    same_dtype(data, parameters, state, state_cell)
    ways, hidden = 1 + bool(bidirectional), state_size or state.shape[-1]
    first = [state] if state_cell is None else [state, state_cell]
    wanted = [(num_layers * ways, *data.shape[1:2], hidden)] * (1 + (mode == "lstm"))
    if data.ndim != 3 or [each.shape for each in first] != wanted:
        raise ShapeError(
            f"data of shape {data.shape}, which is (steps, batch, inputs), needs states of shapes "
            f"{wanted}, but got {[each.shape for each in first]}."
        )
    widths = [data.shape[2]] * ways + [ways * hidden] * (ways * (num_layers - 1))
    weights: list[Any] = _unpacked(parameters, widths, GATES[mode] * hidden, hidden)
    units = [RecurrentUnit(mode, *each) for each in weights]
    lengths = _lengths(data, sequence_length, use_sequence_length, 0)
    out, last = run_layers(units, data, first, lengths, bool(bidirectional), p)
    return [out, *last] if state_outputs else out


@operator("CTCLoss", "ctc_loss", "contrib.CTCLoss", "contrib.ctc_loss")
def ctc_loss(
    data: Tensor,
    label: Tensor,
    data_lengths: Tensor | None = None,
    label_lengths: Tensor | None = None,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: str = "first",
) -> Tensor:
    """-log P(label) over all alignments, for scores (steps, batch, classes).

    The blank is the "first" class, and labels are padded with 0; or the "last", with -1.
    """
    one_of("blank_label", blank_label, "first", "last")
    if not use_data_lengths and label_lengths is None:
        label_lengths = data_lengths
    (steps, batch, classes), labels = data.shape, label.astype(nbt.int64)
    blank, padding = (0, 0) if blank_label == "first" else (classes - 1, -1)
    count = _lengths(data, label_lengths, use_label_lengths, 0)
    if count is None:
        count = (nbt.cumsum(labels == padding, 1) == 0).sum(1)
    # The path may rest on a blank before, between and after the labels.
    path = nbt.full((batch, 2 * labels.shape[1] + 1), blank, nbt.int64, device=data.device)
    path[:, 1::2] = nbt.clip(labels, 0, classes - 1)
    never = -1e30

    def shifted(x: Tensor, by: int, fill: float) -> Tensor:
        return nbt.pad(x, [(0, 0), (by, 0)], constant_values=fill)[:, :-by]

    may_skip = (path != blank) & (path != shifted(path, 2, blank))
    scores = nbt.take_along_axis(log_softmax(data), path[None], 2)
    totals = [nbt.where(positions(path, shape=path.shape[1:]) < 2, scores[0], never)]
    for t in range(1, steps):
        skipped = nbt.where(may_skip, shifted(totals[-1], 2, never), never)
        ways = nbt.stack([totals[-1], shifted(totals[-1], 1, never), skipped])
        totals.append(nbt.logsumexp(ways, 0) + scores[t])
    end = SequenceLast(nbt.stack(totals), data_lengths, use_data_lengths)
    on_label = nbt.where(count > 0, pick(end, 2 * count - 1), never)
    return -nbt.logaddexp(pick(end, 2 * count), on_label)

"""RNN, GRU and LSTM. The usual kinds become our own ops; others are written out step by step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbtensor.arrays.creation import full
from nbtensor.arrays.shaping import concat, stack
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import int64
from nbtensor.io.onnx.importing.indexing import reversed_up_to
from nbtensor.io.onnx.importing.rules import (
    RULES,
    Maybe,
    Site,
    cast,
    chosen,
    counting,
    rounds,
    rule,
)
from nbtensor.ops.activations import hardtanh
from nbtensor.ops.arithmetic import maximum
from nbtensor.ops.functions import tanh
from nbtensor.ops.indexing import gather
from nbtensor.ops.logic import where
from nbtensor.ops.matmul import linear
from nbtensor.ops.recurrence import gru, lstm, rnn

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# ONNX's gates, in the order in which our ops take them.
_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
# How many of alpha and beta each activation takes.
_SETTINGS = {
    "Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1,
    "ThresholdedRelu": 1, "Elu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2,
}  # fmt: skip

Bend = Callable[[Tensor], Tensor]


def _bend(at: Site, name: str, alphas: list[float], betas: list[float]) -> Bend:
    count = _SETTINGS[chosen("an activation", name, *_SETTINGS)]
    sources = [("alpha", alphas), ("beta", betas)][:count]
    given = {key: values.pop(0) for key, values in sources if values}
    if name == "Affine":
        return lambda x: given.get("alpha", 1.0) * x + given.get("beta", 0.0)
    if name == "ScaledTanh":
        return lambda x: given.get("alpha", 1.0) * tanh(given.get("beta", 1.0) * x)
    return lambda x: RULES[name](replace(at, op=name), x, **given)


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x[..., gate * width : (gate + 1) * width] for gate in range(count)]


@dataclass
class _Cell:
    """One direction of a layer, with its gates in our order."""

    op: str
    weight: Tensor
    recurrent: Tensor
    biases: list[Tensor]  # for the input and for the state, or none
    peepholes: Maybe
    names: list[str]  # of its activations
    bends: list[Bend]
    clip: float | None
    coupled: bool  # an LSTM forgets as much as it writes
    resets_first: bool  # a GRU resets its state before the product, not after

    def run(self, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        """Each state after each step."""
        own, recalled = self.biases or (None, full(self.recurrent.shape[0], 0, x.dtype))
        bias = [] if own is None else [own if self.op == "GRU" else own + recalled]
        drive = linear(x, self.weight, *bias)
        plain = self.clip is None and self.peepholes is None
        if plain and self.op == "RNN" and self.names[0] in ("Tanh", "Relu"):
            return [rnn(drive, self.recurrent, *states, nonlinearity=self.names[0].lower())[0]]
        if plain and self.names == _USUAL[self.op] and not (self.coupled or self.resets_first):
            if self.op == "GRU":
                return [gru(drive, self.recurrent, *states, recalled)[0]]
            return list(lstm(drive, self.recurrent, *states)[:2])
        history = []
        for t in rounds(x.shape[0], "steps"):
            states = self._step(drive[t], recalled, *states)
            history.append(states)
        return [stack(each) for each in zip(*history, strict=True)]

    def _bent(self, which: int, x: Tensor) -> Tensor:
        held = x if self.clip is None else hardtanh(x, low=-self.clip, high=self.clip)
        return self.bends[which](held)

    def _step(self, drive: Tensor, bias: Tensor, h: Tensor, *cell: Tensor) -> list[Tensor]:
        if self.op == "RNN":
            return [self._bent(0, drive + linear(h, self.recurrent))]
        if self.op == "GRU":
            given, recalled = _gates(drive, 3), _gates(linear(h, self.recurrent, bias), 3)
            reset, update = (self._bent(0, given[gate] + recalled[gate]) for gate in (0, 1))
            if self.resets_first:
                memory = _gates(linear(reset * h, self.recurrent, bias), 3)[2]
            else:
                memory = reset * recalled[2]
            return [(1 - update) * self._bent(1, given[2] + memory) + update * h]
        (c,), (write, keep, candidate, read) = cell, _gates(drive + linear(h, self.recurrent), 4)
        peeps = None if self.peepholes is None else _gates(self.peepholes, 3)
        if peeps:
            write, keep = write + peeps[0] * c, keep + peeps[2] * c
        write = self._bent(0, write)
        c = (1 - write if self.coupled else self._bent(0, keep)) * c + write * self._bent(
            1, candidate
        )
        return [self._bent(0, read + peeps[1] * c if peeps else read) * self.bends[2](c), c]


def _reordered(at: Site, values: Tensor, first: int, hidden: int) -> Tensor:
    """The rows of one set of gates, which begin with gate number `first`, in our order."""
    order = _ORDER[at.op]
    if at.op == "RNN":
        return values if values.shape[0] == hidden else values[first * hidden :][:hidden]
    rows = concat([counting(hidden) + (first + gate) * hidden for gate in order])
    return gather(values, at.folder.folded(rows))


def _one_way(
    cell: _Cell, x: Tensor, states: list[Tensor], lengths: Maybe, backwards: bool
) -> list[Tensor]:
    """The output at each step, then each last state."""

    def turned(steps: Tensor) -> Tensor:
        if not backwards:
            return steps
        return steps[::-1] if lengths is None else reversed_up_to(steps, lengths)

    history = cell.run(turned(x), states)
    if lengths is None:
        return [turned(history[0]), *(each[-1] for each in history)]
    # What a sample's state does after its last step is computed, but never seen.
    lengths = cast(lengths, int64)
    within = (counting(x.shape[0])[:, None] < lengths)[..., None]
    last = (maximum(lengths - 1, 0), counting(x.shape[1]))
    ends = [where(lengths[:, None] > 0, each[last], 0) for each in history]
    return [where(within, turned(history[0]), 0), *ends]


@rule("RNN", "GRU", "LSTM")
def _recurrent(
    at: Site,
    x: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Maybe = None,
    lengths: Maybe = None,
    h: Maybe = None,
    c: Maybe = None,
    peepholes: Maybe = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    activations: list[str] | None = None,
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    hidden_size: int | None = None,
    **settings: list[float],
) -> Any:
    chosen("direction", direction, "forward", "reverse", "bidirectional")
    ways = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    gates, hidden = len(_ORDER[at.op]), recurrent.shape[-1]
    wanted = (len(ways), gates * hidden)
    if x.ndim != 3 or weight.shape[:-1] != wanted or recurrent.shape[:-1] != wanted:
        raise ValueError(f"shapes {x.shape}, {weight.shape} and {recurrent.shape} do not fit")
    if bias is not None and bias.shape != (len(ways), 2 * gates * hidden):
        raise ValueError(f"a bias of shape {bias.shape} does not fit weights of {weight.shape}")
    firsts = [h, c] if at.op == "LSTM" else [h]
    if layout:
        x, firsts = x.swapaxes(0, 1), [None if s is None else s.swapaxes(0, 1) for s in firsts]
    zeros = full((x.shape[1], hidden), 0, x.dtype)
    each, names = len(_USUAL[at.op]), activations or _USUAL[at.op] * 2
    alphas, betas = (list(settings.get(f"activation_{key}", ())) for key in ("alpha", "beta"))
    results = []
    for way, backwards in enumerate(ways):
        own = names[way * each : (way + 1) * each]
        both = None if bias is None else bias[way]
        cell = _Cell(
            at.op,
            _reordered(at, weight[way], 0, hidden),
            _reordered(at, recurrent[way], 0, hidden),
            [] if both is None else [_reordered(at, both, first, hidden) for first in (0, gates)],
            None if peepholes is None else peepholes[way],
            own,
            [_bend(at, name, alphas, betas) for name in own],
            clip,
            coupled=bool(input_forget),
            resets_first=at.op == "GRU" and not linear_before_reset,
        )
        states = [zeros if first is None else first[way] for first in firsts]
        results.append(_one_way(cell, x, states, lengths, backwards))
    outputs, *lasts = zip(*results, strict=True)
    if layout:
        return stack(outputs, 1).transpose(2, 0, 1, 3), *(stack(last, 1) for last in lasts)
    return stack(outputs, 1), *(stack(last) for last in lasts)

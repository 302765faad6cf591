"""RNN, GRU and LSTM, as `nn`'s recurrent units. Unusual ones are a `scan` of their step."""

from dataclasses import replace
from typing import Any

from nbtensor.arrays.creation import full
from nbtensor.arrays.shaping import concat, stack
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import int64
from nbtensor.io.onnx.importing.rules import (
    RULES,
    Maybe,
    NodeContext,
    cast,
    chosen,
    counting,
    rule,
)
from nbtensor.nn.recurrent import Activation, RecurrentUnit, UnitOptions, mask_steps
from nbtensor.ops.activations import hardtanh
from nbtensor.ops.functions import tanh
from nbtensor.ops.indexing import gather
from nbtensor.ops.logic import where
from nbtensor.ops.recurrence import split_gates

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_MODES = {
    ("RNN", "Tanh"): "rnn_tanh",
    ("RNN", "Relu"): "rnn_relu",
    ("GRU", *_USUAL["GRU"]): "gru",
    ("LSTM", *_USUAL["LSTM"]): "lstm",
}
# ONNX's gates, in the order in which our ops take them.
_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
# How many of alpha and beta each activation takes.
_SETTINGS = {
    "Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1,
    "ThresholdedRelu": 1, "Elu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2,
}  # fmt: skip


def _activation(at: NodeContext, name: str, alphas: list[float], betas: list[float]) -> Activation:
    count = _SETTINGS[chosen("an activation", name, *_SETTINGS)]
    sources = [("alpha", alphas), ("beta", betas)][:count]
    given = {key: values.pop(0) for key, values in sources if values}
    if name == "Affine":
        return lambda x: given.get("alpha", 1.0) * x + given.get("beta", 0.0)
    if name == "ScaledTanh":
        return lambda x: given.get("alpha", 1.0) * tanh(given.get("beta", 1.0) * x)
    return lambda x: RULES[name](replace(at, op=name), x, **given)


def _clipping(activation: Activation, limit: float) -> Activation:
    return lambda x: activation(hardtanh(x, low=-limit, high=limit))


def _reordered(at: NodeContext, values: Tensor, first: int, hidden: int) -> Tensor:
    """The rows of one set of gates, which begin with gate number `first`, in our order."""
    order = _ORDER[at.op]
    if at.op == "RNN":
        return values if values.shape[0] == hidden else values[first * hidden :][:hidden]
    rows = concat([counting(hidden) + (first + gate) * hidden for gate in order])
    return gather(values, at.folder.folded(rows))


def _read(
    unit: RecurrentUnit, x: Tensor, state: list[Tensor], lengths: Maybe, backwards: bool
) -> list[Tensor]:
    """The output at each step, then each part of the last state."""
    if lengths is None:
        out, last = unit.read(x, state, None, backwards)
        return [out, *last]
    lengths = cast(lengths, int64)
    out, last = unit.read(x, state, lengths, backwards)
    return [mask_steps(out, lengths), *(where(lengths[:, None] > 0, part, 0) for part in last)]


@rule("RNN", "GRU", "LSTM")
def _recurrent(
    at: NodeContext,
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
        functions = [_activation(at, name, alphas, betas) for name in own]
        if len(functions) != each:
            raise ValueError(f"it needs {each} activations for each direction, but has {names}")
        if clip is not None:  # but not what an LSTM's output sees of its cell
            functions[:2] = [_clipping(function, clip) for function in functions[:2]]
        peeps = [] if peepholes is None else [split_gates(peepholes[way], 3)[i] for i in (0, 2, 1)]
        reset_first = at.op == "GRU" and not linear_before_reset
        mode = _MODES.get((at.op, *own))
        options = None
        if mode is None or clip is not None or peeps or input_forget or reset_first:
            mode = _MODES[at.op, *_USUAL[at.op]]
            options = UnitOptions(functions, reset_first, bool(input_forget), peeps)
        w_ih, w_hh = (_reordered(at, values[way], 0, hidden) for values in (weight, recurrent))
        b_ih, b_hh = (
            None if bias is None else _reordered(at, bias[way], n, hidden) for n in (0, gates)
        )
        unit = RecurrentUnit(mode, w_ih, w_hh, b_ih, b_hh, options)
        state = [zeros if first is None else first[way] for first in firsts]
        results.append(_read(unit, x, state, lengths, backwards))
    outputs, *lasts = zip(*results, strict=True)
    if layout:
        return stack(outputs, 1).transpose(2, 0, 1, 3), *(stack(last, 1) for last in lasts)
    return stack(outputs, 1), *(stack(last) for last in lasts)

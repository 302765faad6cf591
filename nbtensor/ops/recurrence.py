"""Recurrent layers: a loop over time, and backpropagation through it.

Each op takes the `drive`, which is all that the gates get from the input, worked out beforehand for
every step in one matrix product: (steps, batch, gates * hidden). Only the part that depends on the
previous state is left in the loop. Backward opens the gates again.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from nbtensor.graph.dtypes import int64
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import LARGE, OUT, Builder, Kind, Mapped, Op, Operand, Spec, Value
from nbtensor.ops.activations import masked, relu
from nbtensor.ops.control import stepped, zeros_like
from nbtensor.ops.functions import tanh
from nbtensor.ops.indexing import gather
from nbtensor.ops.logic import copy
from nbtensor.ops.matmul import as_rows, linear, matmul
from nbtensor.ops.movement import concat


def _gate(x: Value) -> Value:
    """sigmoid(x), at a third of the cost. A gate needs no more than absolute accuracy."""
    return 0.5 * tanh(0.5 * x) + 0.5


def split_gates(x: Value, parts: int) -> list[Value]:
    width = x.shape[-1] // parts
    return [x[..., part * width : (part + 1) * width] for part in range(parts)]


def _before(first: Value, states: Value) -> Value:
    """The state that each step began with."""
    return concat(first[None], states[:-1], axis=0)


class Recurrence(Op):
    """(drive, weight, first state, ...) -> the hidden state after each step, and a second result.

    The weight has shape (gates * hidden, hidden), and a state (batch, hidden).
    """

    kind = Kind.MATMUL
    floating = True
    heavy_from = LARGE
    gates: ClassVar[int]

    def infer(self, drive: Spec, weight: Spec, h: Spec, *more: Spec, **attrs: str) -> list[Spec]:
        batch, hidden = h.shape
        width = self.gates * hidden
        if drive.shape[1:] != (batch, width) or weight.shape != (width, hidden):
            raise ShapeError(
                f"{self}: a state of shape {h.shape} needs a drive of shape (steps, {batch}, "
                f"{width}) and a weight of shape {(width, hidden)}, but got {drive.shape} and "
                f"{weight.shape}."
            )
        if drive.shape[0] == 0:
            raise ShapeError(f"{self}: the sequence has no steps. Pass at least one.")
        return [Spec((drive.shape[0], *h.shape), drive.dtype), Spec(h.shape, drive.dtype)]

    def kept(self, wrt: int, count: int) -> tuple[int, ...]:
        return (OUT, *range(count))

    def through_time(self, *args: Value, **attrs: Value) -> Sequence[Value]:
        """(gradients of the results, results, *inputs) -> the gradient of every input."""
        raise NotImplementedError

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        shares = self.through_time(*known, **attrs)  # one walk back serves all the inputs
        return [shares[wrt] for wrt in wrts]

    def onnx_layer(
        self,
        builder: Builder,
        drive: Value,
        weight: Value,
        states: Sequence[Value],
        order: Sequence[int],
        bias: Value = None,
        **attributes: Any,
    ) -> list[Value]:
        """ONNX's op of the same name: h at each step, then the last states, each (1, ...).

        It wants the gates in its own `order`, and works the drive out itself. So it is given the
        linear layer that the drive came from, or else one that changes nothing.
        """
        width, hidden = weight.shape
        layer = builder.operands(drive, linear)
        x, across, *own_bias = layer or (
            drive,
            builder.constant(np.eye(width), (width, width), drive.dtype),
        )

        places = np.arange(width).reshape(self.gates, hidden)[list(order)].reshape(1, width)

        def arranged(rows: Value) -> Value:
            return gather(rows, builder.constant(places, (1, width), int64))

        zeros = builder.constant(0, (width,), drive.dtype)
        biases = [own_bias[0] if own_bias else zeros, zeros if bias is None else bias]
        first = [state[None] for state in states]
        like = [Spec((drive.shape[0], *first[0].shape), drive.dtype), *first]
        hs, *last = builder.call(
            self.name.upper(),
            x,
            arranged(across),
            arranged(weight),
            concat(*map(arranged, biases), axis=1),
            None,
            *first,
            hidden_size=hidden,
            like=like,
            **attributes,
        )
        hs = hs[:, 0]
        builder.ends_with(hs, last[0][0])
        return [hs, *last]

    def batch(self, mapped: Mapped, *inputs: Value, **attrs: str) -> Value:
        return NotImplemented


class RNN(Recurrence):
    """h = nonlinearity(drive + h @ weight.T). The second result is the last h."""

    gates = 1

    def define(self, drive: Value, weight: Value, h: Value, *, nonlinearity: str) -> Value:
        activation, across = tanh if nonlinearity == "tanh" else relu, copy(weight.T)

        def step(h: Value, drive: Value) -> Value:
            h = activation(drive + matmul(h, across))
            return (h,), (h,)

        (h,), (hs,) = stepped(step, [h], [drive])
        return hs, h

    def through_time(
        self, g: Value, out: Value, drive: Value, weight: Value, h: Value, *, nonlinearity: str
    ) -> Sequence[Value]:
        (g_hs, g_last), hs = g, out[0]

        def step(g_h: Value, g_shown: Value, h: Value) -> Value:
            g_h = g_h + g_shown
            g_sum = g_h * (1 - h * h) if nonlinearity == "tanh" else masked(h > 0, g_h)
            return (matmul(g_sum, weight),), (g_sum,)

        (g_h,), (g_drive,) = stepped(step, [g_last], [g_hs, hs], reverse=True)
        return g_drive, matmul(as_rows(g_drive).T, as_rows(_before(h, hs))), g_h

    def onnx(
        self, builder: Builder, drive: Value, weight: Value, h: Value, *, nonlinearity: str
    ) -> Value:
        hs, h = self.onnx_layer(
            builder, drive, weight, [h], (0,), activations=[nonlinearity.title()]
        )
        return hs, h[0]


class GRU(Recurrence):
    """A state that moves towards a candidate as far as a gate lets it. Also gives the last h.

    Its bias is an input of its own, as the reset gate scales a part of it.
    """

    gates = 3

    def open(self, drive: Value, recalled: Value) -> tuple[Value, Value, Value]:
        """The reset gate, the update gate and the candidate."""
        (x_r, x_z, x_n), (h_r, h_z, h_n) = split_gates(drive, 3), split_gates(recalled, 3)
        reset = _gate(x_r + h_r)
        return reset, _gate(x_z + h_z), tanh(x_n + reset * h_n)

    def define(self, drive: Value, weight: Value, h: Value, bias: Value) -> Value:
        across = copy(weight.T)

        def step(h: Value, drive: Value) -> Value:
            _, update, candidate = self.open(drive, matmul(h, across) + bias)
            h = candidate + update * (h - candidate)
            return (h,), (h,)

        (h,), (hs,) = stepped(step, [h], [drive])
        return hs, h

    def through_time(
        self, g: Value, out: Value, drive: Value, weight: Value, h: Value, bias: Value
    ) -> Sequence[Value]:
        (g_hs, g_last), old = g, _before(h, out[0])
        recalled = linear(old, weight, bias)
        reset, update, candidate = self.open(drive, recalled)
        # How the new state moves with the sum inside each gate.
        by_candidate = (1 - update) * (1 - candidate * candidate)
        by_reset = by_candidate * split_gates(recalled, 3)[2] * reset * (1 - reset)
        by_update = (old - candidate) * update * (1 - update)
        by_recalled = concat(by_reset, by_update, by_candidate * reset, axis=2)

        def step(g_h: Value, g_shown: Value, update: Value, by_recalled: Value) -> Value:
            g_h = g_h + g_shown
            g_recalled = concat(g_h, g_h, g_h, axis=1) * by_recalled
            return (g_h * update + matmul(g_recalled, weight),), (g_h,)

        (g_h,), (g_new,) = stepped(step, [g_last], [g_hs, update, by_recalled], reverse=True)
        g_drive = concat(g_new * by_reset, g_new * by_update, g_new * by_candidate, axis=2)
        g_recalled = concat(g_new, g_new, g_new, axis=2) * by_recalled
        return g_drive, matmul(as_rows(g_recalled).T, as_rows(old)), g_h, g_recalled

    def onnx(self, builder: Builder, drive: Value, weight: Value, h: Value, bias: Value) -> Value:
        hs, h = self.onnx_layer(builder, drive, weight, [h], (1, 0, 2), bias, linear_before_reset=1)
        return hs, h[0]


class LSTM(Recurrence):
    """A cell `c` that gates write to, erase and read.

    Its results are h, c and the sums inside the gates at each step. Those spare backward a product.
    """

    gates = 4

    def infer(self, drive: Spec, weight: Spec, h: Spec, *more: Spec, **attrs: str) -> list[Spec]:
        states = super().infer(drive, weight, h)[0]
        return [states, states, Spec(drive.shape, drive.dtype)]

    def open(self, sums: Value) -> tuple[Value, Value, Value, Value]:
        """The input gate, the forget gate, the candidate and the output gate."""
        write, keep, candidate, read = split_gates(sums, 4)
        return _gate(write), _gate(keep), tanh(candidate), _gate(read)

    def define(self, drive: Value, weight: Value, h: Value, c: Value) -> Value:
        across = copy(weight.T)

        def step(h: Value, c: Value, drive: Value) -> Value:
            sums = drive + matmul(h, across)
            write, keep, candidate, read = self.open(sums)
            c = keep * c + write * candidate
            h = read * tanh(c)
            return (h, c), (h, c, sums)

        return tuple(stepped(step, [h, c], [drive])[1])

    def through_time(
        self, g: Value, out: Value, drive: Value, weight: Value, h: Value, c: Value
    ) -> Sequence[Value]:
        hs, cs, sums = out
        # NumPy does best with all steps at once, and compiled code with one that is in the cache.
        in_turn, saved = isinstance(sums, Operand), (sums, _before(c, cs), cs)

        def step(g_h: Value, g_c: Value, *row: Value) -> Value:
            g_own_h, g_own_c, g_own_sums, *rest = row
            slopes, h_by_c, keep = self.slopes(*rest) if in_turn else rest
            g_h = g_own_h + g_h
            g_c = g_own_c + g_c + g_h * h_by_c
            g_sums = concat(g_c, g_c, g_c, g_h, axis=1) * slopes + g_own_sums
            return (matmul(g_sums, weight), g_c * keep), (g_sums,)

        nothing, rows = zeros_like(h), [*g, *(saved if in_turn else self.slopes(*saved))]
        (g_h, g_c), (g_drive,) = stepped(step, [nothing, nothing], rows, reverse=True)
        return g_drive, matmul(as_rows(g_drive).T, as_rows(_before(h, hs))), g_h, g_c

    def slopes(self, sums: Value, old_c: Value, c: Value) -> tuple[Value, Value, Value]:
        """How the state moves with the sums, how h moves with c, and how c does with the old c.

        The sums inside the first three gates move c, and the one inside the last moves h.
        """
        write, keep, candidate, read = self.open(sums)
        shown = tanh(c)
        by_sums = concat(
            candidate * write * (1 - write),
            old_c * keep * (1 - keep),
            write * (1 - candidate * candidate),
            read * shown * (1 - read),
            axis=c.ndim - 1,
        )
        return by_sums, read * (1 - shown * shown), keep

    def onnx(self, builder: Builder, drive: Value, weight: Value, h: Value, c: Value) -> Value:
        hs, _, cs = self.onnx_layer(builder, drive, weight, [h, c], (0, 3, 1, 2))
        # ONNX gives only the last cell. The rest follows from h, and is left out unless it is used.
        sums = drive + linear(_before(h, hs), weight)
        if drive.shape[0] != 1:
            write, keep, candidate, _ = self.open(sums)
            last, cs = cs[0], builder.running(c, keep, write * candidate)
            builder.ends_with(cs, last)
        return hs, cs, sums


rnn = RNN("rnn")
gru = GRU("gru")
lstm = LSTM("lstm")

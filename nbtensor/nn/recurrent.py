"""Layers that read a sequence step by step, and carry a state from each step to the next.

A `RecurrentUnit` is one direction of one layer, and `run_layers` stacks them. PyTorch's layers
below stand on those two, as do MXNet's and ONNX's. Sequences have shape (steps, batch, ...), and
`lengths` says how many steps of each are real, or is None if all are.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from nbtensor.arrays.creation import asarray, zeros
from nbtensor.arrays.elementwise import tanh, where
from nbtensor.arrays.shaping import concat, stack
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.sizes import Shape
from nbtensor.nn.activations import relu, sigmoid
from nbtensor.nn.inputs import as_tensor_like, sizes
from nbtensor.nn.layers import check_probability, dropout, linear, uniform_parameter
from nbtensor.nn.module import Configured
from nbtensor.ops import recurrence
from nbtensor.ops.indexing import in_range
from nbtensor.ops.recurrence import split_gates
from nbtensor.ops.sources import positions
from nbtensor.transforms.control import scan

Activation = Callable[[Tensor], Tensor]

GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}  # for each mode
_ACTIVATIONS: dict[str, Sequence[Activation]] = {
    "rnn_tanh": (tanh,),
    "rnn_relu": (relu,),
    "gru": (sigmoid, tanh),
    "lstm": (sigmoid, tanh, tanh),
}


def reverse_steps(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Each sequence backwards. Its padding stays at the end."""
    if lengths is None:
        return x[::-1]
    step = positions(x, shape=(x.shape[0], 1))
    return x[where(step < lengths, lengths - 1 - step, step), positions(x, shape=x.shape[1:2])]


def last_step(x: Tensor, lengths: Tensor | None) -> Tensor:
    """The last real step of each sequence."""
    return x[-1] if lengths is None else x[lengths - 1, positions(x, shape=x.shape[1:2])]


def mask_steps(x: Tensor, lengths: Tensor | None, value: float = 0) -> Tensor:
    """The sequences with `value` in their padding."""
    if lengths is None:
        return x
    real = positions(x, shape=(x.shape[0], 1)) < lengths
    return where(real.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), x, value)


def checked_lengths(x: Tensor, lengths: Any) -> Tensor:
    """`lengths` as a tensor, if each sequence has a step and none has more than `x`."""
    steps, batch, _ = x.shape
    lengths = asarray(lengths, device=x.device)
    if lengths.shape != (batch,) or lengths.dtype.kind not in "ui":
        raise ShapeError(
            f"lengths has shape {lengths.shape} and dtype {lengths.dtype}. Pass one whole "
            f"number for each of the {batch} sequences."
        )
    try:  # checking by an op, not in Python, keeps this traceable
        ends: Tensor = in_range(where(lengths > 0, lengths - 1, steps), axis=0, size=steps)
    except IndexError:
        raise ShapeError(
            f"lengths run from {int(lengths.min())} to {int(lengths.max())}. Each must be "
            f"from 1 to {steps}, the number of steps."
        ) from None
    return ends + 1


class UnitOptions(NamedTuple):
    """How a unit departs from the usual equations, as those of MXNet and ONNX can."""

    activations: Sequence[Activation] = ()  # of the gates, the candidate and an LSTM's output
    reset_first: bool = False  # a GRU resets its state before the product, not after
    coupled: bool = False  # an LSTM forgets as much as it writes
    peepholes: Sequence[Tensor] = ()  # what its input, forget and output gates see of its cell
    clip_cell: Activation | None = None
    projection: Tensor | None = None  # a last weight, that h goes through


class RecurrentUnit(NamedTuple):
    """The weights of one direction of one layer, in PyTorch's layout. A state is [h] or [h, c]."""

    mode: str
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    options: UnitOptions | None = None

    def read(
        self, x: Tensor, state: list[Tensor], lengths: Tensor | None, backwards: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """h at each step, and the state after each sequence's last real step."""
        history = self.states(reverse_steps(x, lengths) if backwards else x, state)
        out = reverse_steps(history[0], lengths) if backwards else history[0]
        return out, [last_step(part, lengths) for part in history]

    def states(self, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        """Each part of the state, after each step. The usual equations are one op for all steps."""
        mode, w_ih, w_hh, b_ih, b_hh, options = self
        if options is not None:
            return scan(
                lambda old, drive: [self.step(drive, *old)] * 2, state, linear(x, w_ih, b_ih)
            )[1]
        if mode == "gru":
            b_hh = zeros(len(w_hh), w_hh.dtype, device=w_hh.device) if b_hh is None else b_hh
            return [recurrence.gru(linear(x, w_ih, b_ih), w_hh, *state, b_hh)[0]]
        drive = linear(x, w_ih, None if b_ih is None else b_ih + b_hh)
        if mode == "lstm":
            return list(recurrence.lstm(drive, w_hh, *state)[:2])
        return [recurrence.rnn(drive, w_hh, *state, nonlinearity=mode.removeprefix("rnn_"))[0]]

    def step(self, drive: Tensor, h: Tensor, *cell: Tensor) -> list[Tensor]:
        """The next state. `drive` is what the gates get from the input."""
        if self.mode == "gru" and self.options is None and self.bias_hh is not None:
            return [recurrence.gru(drive[None], self.weight_hh, h, self.bias_hh)[1]]
        options = self.options or UnitOptions()
        gate, *others = options.activations or _ACTIVATIONS[self.mode]
        recalled = linear(h, self.weight_hh, self.bias_hh)
        if self.mode == "gru":
            (x_r, x_z, x_n), (h_r, h_z, h_n) = split_gates(drive, 3), split_gates(recalled, 3)
            reset, update = gate(x_r + h_r), gate(x_z + h_z)
            if options.reset_first:
                memory = split_gates(linear(reset * h, self.weight_hh, self.bias_hh), 3)[2]
            else:
                memory = reset * h_n
            return [(1 - update) * others[0](x_n + memory) + update * h]
        if self.mode != "lstm":
            return [gate(drive + recalled)]

        (c,), (write, keep, candidate, read) = cell, split_gates(drive + recalled, 4)
        if peepholes := options.peepholes:
            write, keep = write + peepholes[0] * c, keep + peepholes[1] * c
        write = gate(write)
        c = (1 - write if options.coupled else gate(keep)) * c + write * others[0](candidate)
        c = c if options.clip_cell is None else options.clip_cell(c)
        h = gate(read + peepholes[2] * c if peepholes else read) * others[1](c)
        return [h if options.projection is None else linear(h, options.projection), c]


def run_layers(
    units: Sequence[RecurrentUnit],
    x: Tensor,
    first: Sequence[Tensor],
    lengths: Tensor | None,
    bidirectional: bool,
    p: float,
) -> tuple[Tensor, list[Tensor]]:
    """The last layer's h at each step, and the last state.

    `units` has each layer's forward unit, then its backward one if it is `bidirectional`. Each part
    of a state has a row for each unit. `p` is the dropout between layers.
    """
    ways, last = 1 + bidirectional, []
    for start in range(0, len(units), ways):
        x, outputs = dropout(x, p) if start else mask_steps(x, lengths), []
        for i in range(start, start + ways):
            out, state = units[i].read(x, [part[i] for part in first], lengths, i > start)
            outputs.append(out)
            last.append(state)
        x = mask_steps(concat(outputs, 2) if bidirectional else outputs[0], lengths)
    return x, [stack(parts) for parts in zip(*last, strict=True)]


class _Recurrent(Configured):
    op: ClassVar[recurrence.Recurrence]
    nonlinearity: str

    def _set_up(self, inputs: int, hidden: int, bias: bool) -> None:
        name = type(self).__name__
        self.input_size, self.hidden_size = sizes(name, "the sizes", (inputs, hidden), 2)
        self.bias = bool(bias)

    def _set_nonlinearity(self, nonlinearity: str) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity is {nonlinearity!r}. Choose 'tanh' or 'relu'.")
        self.nonlinearity = nonlinearity

    def _add_weights(self, suffix: str, inputs: int, dtype: Any, device: Device | None) -> None:
        hidden, width = self.hidden_size, self.op.gates * self.hidden_size
        shapes: dict[str, Shape] = {"weight_ih": (width, inputs), "weight_hh": (width, hidden)}
        if self.bias:
            shapes |= {"bias_ih": (width,), "bias_hh": (width,)}
        for name, shape in shapes.items():
            setattr(self, name + suffix, uniform_parameter(shape, hidden, dtype, device))

    def _unit(self, suffix: str) -> RecurrentUnit:
        mode = f"rnn_{self.nonlinearity}" if self.op is recurrence.rnn else self.op.name
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        weights: list[Any] = [getattr(self, name + suffix, None) for name in names]
        return RecurrentUnit(mode, *weights)

    def _first_weight(self) -> Tensor:
        return next(value for name, value in vars(self).items() if name.startswith("weight"))

    def _checked_input(self, x: Any, rank: int, axes: str) -> Tensor:
        tensor = as_tensor_like(x, self._first_weight())
        if tensor.ndim not in (rank - 1, rank) or tensor.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} takes shape ({axes}, {self.input_size}), with or without "
                f"the batch axis, but its input has shape {tensor.shape}. Put the features on the "
                "last axis; token ids need an Embedding first."
            )
        return tensor

    def _checked_state(self, given: Any, shape: Shape) -> list[Tensor]:
        """h, or h and c. They are zeros unless given."""
        count = 2 if self.op is recurrence.lstm else 1
        like = self._first_weight()
        if given is None:
            return [zeros(shape, like.dtype, device=like.device)] * count
        paired = count == 2 and isinstance(given, tuple | list)
        parts = [as_tensor_like(part, like) for part in (given if paired else [given])]
        if [part.shape for part in parts] != [shape] * count:
            wanted = "a pair (h, c), each of" if count == 2 else "one tensor of"
            raise ShapeError(
                f"{type(self).__name__}: the state has shape "
                f"{' and '.join(str(part.shape) for part in parts)}. For this input, pass {wanted} "
                f"shape {shape}, or None for zeros."
            )
        return parts


class _Cell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        self._set_up(input_size, hidden_size, bias)
        self._add_weights("", input_size, dtype, device)

    def forward(self, x: Any, hx: Any = None) -> Any:
        x = self._checked_input(x, 2, "batch")
        shape, batch = (*x.shape[:-1], self.hidden_size), x.shape[0] if x.ndim == 2 else 1
        state = [part.reshape(batch, shape[-1]) for part in self._checked_state(hx, shape)]
        steps = self._unit("").states(x.reshape(1, batch, self.input_size), state)
        return _one_or_pair([part.reshape(shape) for part in steps])


class _RecurrentStack(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        self._set_up(input_size, hidden_size, bias)
        (self.num_layers,) = sizes(type(self).__name__, "num_layers", num_layers, 1)
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self.dropout = check_probability(dropout)
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            inputs = hidden_size * len(self._directions) if layer else input_size
            for direction in self._directions:
                self._add_weights(f"_l{layer}{direction}", inputs, dtype, device)

    def forward(self, x: Any, hx: Any = None, *, lengths: Any = None) -> tuple[Tensor, Any]:
        """The last layer's h at every step, and every layer's last state.

        Args:
            x: (steps, batch, input_size), or with the batch first, or with no batch axis.
            hx: The first state: (num_layers * directions, batch, hidden_size). Zeros by default.
            lengths: How many steps of each sequence are real, (batch,). The padding after them
                reaches no state, and its outputs are zero.
        """
        x = self._checked_input(x, 3, "batch, steps" if self.batch_first else "steps, batch")
        batched, runs = x.ndim == 3, self.num_layers * len(self._directions)
        if not batched:
            x = x[:, None]
        elif self.batch_first:
            x = x.transpose(1, 0, 2)
        shape = (runs, x.shape[1], self.hidden_size)
        first = self._checked_state(hx, shape if batched else shape[::2])
        first = first if batched else [part[:, None] for part in first]
        lengths = None if lengths is None else checked_lengths(x, lengths)
        layers = range(self.num_layers)
        units = [self._unit(f"_l{layer}{way}") for layer in layers for way in self._directions]
        x, state = run_layers(units, x, first, lengths, bool(self.bidirectional), self.dropout)
        if not batched:
            return x[:, 0], _one_or_pair([part[:, 0] for part in state])
        return x.transpose(1, 0, 2) if self.batch_first else x, _one_or_pair(state)


def _one_or_pair(state: list[Tensor]) -> Any:
    return state[0] if len(state) == 1 else tuple(state)


class RNN(_RecurrentStack):
    """h = tanh(x @ weight_ih.T + h @ weight_hh.T + biases), or with relu. Returns (output, h)."""

    op = recurrence.rnn

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        settings = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *settings, device=device, dtype=dtype)


class GRU(_RecurrentStack):
    """Gated recurrent units. Returns (output, h). The weights stack reset, update, candidate."""

    op = recurrence.gru


class LSTM(_RecurrentStack):
    """Long short-term memory. Returns (output, (h, c)).

    The weights stack the input gate, the forget gate, the candidate and the output gate.
    """

    op = recurrence.lstm


class RNNCell(_Cell):
    """One step of an RNN: (batch, input_size) and h -> the next h."""

    op = recurrence.rnn

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_Cell):
    """One step of a GRU: (batch, input_size) and h -> the next h."""

    op = recurrence.gru


class LSTMCell(_Cell):
    """One step of an LSTM: (batch, input_size) and (h, c) -> the next (h, c)."""

    op = recurrence.lstm

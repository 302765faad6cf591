"""Layers that read a sequence step by step, and carry a state from each step to the next."""

from typing import Any, ClassVar

from nbtensor.arrays.creation import asarray, zeros
from nbtensor.arrays.elementwise import where
from nbtensor.arrays.shaping import concat, stack
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Device
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.sizes import Shape
from nbtensor.nn.inputs import as_tensor_like, sizes
from nbtensor.nn.layers import check_probability, dropout, linear, uniform_parameter
from nbtensor.nn.module import Configured
from nbtensor.ops import recurrence
from nbtensor.ops.indexing import gather, in_range
from nbtensor.ops.sources import positions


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

    def _run(self, suffix: str, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        """One set of weights over (steps, batch, inputs): each part of the state, at each step."""
        w_ih, w_hh, b_ih, b_hh = (
            getattr(self, name + suffix, None)
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        assert w_hh is not None
        if self.op is recurrence.gru:
            b_hh = zeros(len(w_hh), w_hh.dtype, device=w_hh.device) if b_hh is None else b_hh
            return [self.op(linear(x, w_ih, b_ih), w_hh, *state, b_hh)[0]]
        drive = linear(x, w_ih, None if b_ih is None else b_ih + b_hh)
        if self.op is recurrence.rnn:
            return [self.op(drive, w_hh, *state, nonlinearity=self.nonlinearity)[0]]
        return list(self.op(drive, w_hh, *state)[:2])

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
        steps = self._run("", x.reshape(1, batch, self.input_size), state)
        return _one_or_pair([part.reshape(shape) for part in steps])


class _Stack(_Recurrent):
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
        time = _Time() if lengths is None else _PaddedTime(x, lengths)

        last: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x, outputs = dropout(x, self.dropout) if layer else time.cleared(x), []
            for direction in self._directions:
                state = [part[len(last)] for part in first]
                steps = self._run(f"_l{layer}{direction}", time.flip(x) if direction else x, state)
                outputs.append(time.flip(steps[0]) if direction else steps[0])
                last.append([time.last(part) for part in steps])
            x = time.cleared(concat(outputs, 2) if self.bidirectional else outputs[0])

        state = [stack(parts) for parts in zip(*last, strict=True)]
        if not batched:
            return x[:, 0], _one_or_pair([part[:, 0] for part in state])
        return x.transpose(1, 0, 2) if self.batch_first else x, _one_or_pair(state)


def _one_or_pair(state: list[Tensor]) -> Any:
    return state[0] if len(state) == 1 else tuple(state)


class _Time:
    """The first axis of (steps, batch, features)."""

    def flip(self, x: Tensor) -> Tensor:
        return x[::-1]

    def last(self, x: Tensor) -> Tensor:
        return x[-1]

    def cleared(self, x: Tensor) -> Tensor:
        return x


class _PaddedTime(_Time):
    """Each sequence ends at its own length, and its padding stays at the end."""

    def __init__(self, x: Tensor, lengths: Any) -> None:
        steps, batch, _ = x.shape
        lengths = asarray(lengths, device=x.device)
        if lengths.shape != (batch,) or lengths.dtype.kind not in "ui":
            raise ShapeError(
                f"lengths has shape {lengths.shape} and dtype {lengths.dtype}. Pass one whole "
                f"number for each of the {batch} sequences."
            )
        try:  # checking by an op, not in Python, keeps this traceable
            self.ends = in_range(where(lengths > 0, lengths - 1, steps), axis=0, size=steps)
        except IndexError:
            raise ShapeError(
                f"lengths run from {int(lengths.min())} to {int(lengths.max())}. Each must be "
                f"from 1 to {steps}, the number of steps."
            ) from None
        step, self.samples = positions(x, shape=(steps, 1)), positions(x, shape=(batch,))
        self.real = step <= self.ends
        self.mirrored = where(self.real, self.ends - step, step)

    def flip(self, x: Tensor) -> Tensor:
        return gather(x, self.mirrored, self.samples)

    def last(self, x: Tensor) -> Tensor:
        return gather(x, self.ends, self.samples)

    def cleared(self, x: Tensor) -> Tensor:
        return where(self.real[..., None], x, 0)


class RNN(_Stack):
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


class GRU(_Stack):
    """Gated recurrent units. Returns (output, h). The weights stack reset, update, candidate."""

    op = recurrence.gru


class LSTM(_Stack):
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

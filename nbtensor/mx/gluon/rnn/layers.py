"""Layers that read a whole sequence. They are Gluon's parameters, as `nn`'s recurrent units."""

from collections.abc import Callable, Iterator
from typing import Any

from nbtensor.arrays.elementwise import clip, isnan, where
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import int64
from nbtensor.graph.errors import ShapeError
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import require
from nbtensor.mx.gluon.block import mapping
from nbtensor.mx.gluon.nn.basic_layers import Layer
from nbtensor.mx.gluon.parameter import Parameter
from nbtensor.mx.gluon.rnn.cells import new_state, unknown_batch
from nbtensor.mx.lifting import Traced, computed
from nbtensor.mx.operators.operands import same_dtype
from nbtensor.nn.recurrent import GATES, RecurrentUnit, UnitOptions, checked_lengths, run_layers

_PARTS = ("i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias", "h2r_weight")


class _Recurrent(Layer):
    _mode_name: str  # one of `GATES`
    _projection_size: int | None = None
    _h2r_init: Any = None

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        input_size: int = 0,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        dtype: Any = "float32",
        use_sequence_length: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(layout in ("TNC", "NTC"), f"The layout is {layout!r}. Choose 'TNC' or 'NTC'.")
        self._hidden_size, self._num_layers, self._layout = hidden_size, num_layers, layout
        self._dropout, self._dtype, self._sides = dropout, dtype, "lr" if bidirectional else "l"
        self._use_sequence_length = use_sequence_length
        width, out = GATES[self._mode_name] * hidden_size, self._projection_size or hidden_size
        for layer, side in self._runs():
            inputs = out * len(self._sides) if layer else input_size
            parts = [
                ("i2h_weight", (width, inputs), i2h_weight_initializer),
                ("h2h_weight", (width, out), h2h_weight_initializer),
                ("i2h_bias", (width,), i2h_bias_initializer),
                ("h2h_bias", (width,), h2h_bias_initializer),
                ("h2r_weight", (out, hidden_size), self._h2r_init),
            ]
            for part, shape, init in parts if self._projection_size else parts[:-1]:
                name = f"{side}{layer}_{part}"
                setattr(self, name, self._add(name, shape, init, dtype=dtype))

    def _runs(self) -> Iterator[tuple[int, str]]:
        return ((layer, side) for layer in range(self._num_layers) for side in self._sides)

    def _parts(self) -> Iterator[tuple[str, int, str, str]]:
        """Each parameter's name, layer, side and part."""
        for layer, side in self._runs():
            for part in _PARTS:
                if (name := f"{side}{layer}_{part}") in self._reg_params:
                    yield name, layer, side, part

    def _saved_params(self) -> dict[str, Parameter]:
        """MXNet's files name the cells that this layer was once made of."""
        cell = "{}_cell." if len(self._sides) > 1 else ""
        return {
            f"_unfused.{layer}.{cell.format(side)}{part}": self._reg_params[name]
            for name, layer, side, part in self._parts()
        }

    def extra_repr(self) -> str:
        parts = [
            mapping(self._reg_params["l0_i2h_weight"].shape[1], self._hidden_size),
            self._layout,
            self._num_layers != 1 and f"num_layers={self._num_layers}",
            self._dropout and f"dropout={self._dropout}",
            len(self._sides) > 1 and "bidirectional",
        ]
        return ", ".join(str(part) for part in parts if part)

    def cast(self, dtype: Any) -> None:
        super().cast(dtype)
        self._dtype = dtype

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        """For each part of the state, a dict with its "shape": (runs, batch, width)."""
        runs, widths = self._num_layers * len(self._sides), self._state_widths()
        return [
            {"shape": (runs, batch_size, width), "__layout__": "LNC", "dtype": self._dtype}
            for width in widths
        ]

    def _state_widths(self) -> list[int]:
        return [self._hidden_size]

    def begin_state(
        self, batch_size: int = 0, func: Callable[..., Any] | None = None, **kwargs: Any
    ) -> list[Any]:
        """The first states: zeros, or what `func(shape=..., **kwargs)` makes."""
        return [new_state(info, func, **kwargs) for info in self.state_info(batch_size)]

    def __call__(self, inputs: Any, states: Any = None, sequence_length: Any = None) -> Any:
        """The output at every step; and, if `states` are given, the last states too."""
        states = [states] if isinstance(states, BaseArray | Tensor | Traced) else states
        if self._use_sequence_length:
            return super().__call__(inputs, states, sequence_length)
        return super().__call__(inputs, states)

    def infer_shape(self, x: Any, *args: Any) -> None:
        for side in self._sides:
            weight = self._reg_params[f"{side}0_i2h_weight"]
            weight.shape = (weight.shape[0], self._size_of(x, 2, 3))

    def hybrid_forward(
        self, F: Any, inputs: Any, states: Any = None, sequence_length: Any = None, **weights: Any
    ) -> Any:
        if isinstance(inputs, Traced):
            return self._as_operator(F, inputs, states, sequence_length, weights)
        batch = self._size_of(inputs, self._layout.index("N"), 3)
        first = states or self.begin_state(batch, ctx=inputs.ctx, dtype=inputs.dtype)
        wanted = [info["shape"] for info in self.state_info(batch)]
        if (found := [state.shape for state in first]) != wanted:
            raise ValueError(
                f"Invalid recurrent state shape: {found}. For this input, pass a list with shapes "
                f"{wanted}, as begin_state({batch}) gives."
            )
        name = type(self).__name__
        outputs, last = computed(name, self._read, inputs, first, sequence_length, weights)
        return outputs if states is None else (outputs, last)

    def _as_operator(self, F: Any, x: Any, states: Any, lengths: Any, weights: Any) -> Any:
        """For `export`: MXNet's one operator, which takes all the weights in one vector."""
        if self._options(weights.get("l0_h2r_weight")) is not None:
            x.refuse("an LSTM with a projection or a clipped state")
        runs = [f"{side}{layer}" for layer, side in self._runs()]
        names = [
            f"{run}_{part}" for pair in (_PARTS[:2], _PARTS[2:4]) for run in runs for part in pair
        ]
        flat = F.emit(
            "_rnn_param_concat", [F.reshape(weights[n], (-1,)) for n in names], {"dim": 0}
        )
        first = states or [unknown_batch(x, info) for info in self.state_info()]
        settings = {
            "state_size": self._hidden_size,
            "num_layers": self._num_layers,
            "bidirectional": len(self._sides) > 1,
            "mode": self._mode_name,
            "p": self._dropout,
            "state_outputs": True,
            "use_sequence_length": lengths is not None,
        }
        x = F.swapaxes(x, 0, 1) if self._layout == "NTC" else x
        out, *last = F.emit(
            "RNN", [x, flat, *first, *([] if lengths is None else [lengths])], settings
        )
        out = F.swapaxes(out, 0, 1) if self._layout == "NTC" else out
        return out if states is None else (out, last)

    def _read(
        self, x: Tensor, first: list[Tensor], lengths: Tensor | None, weights: dict[str, Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        same_dtype(x, *first, *weights.values())
        if x.shape[2] != (inputs := weights["l0_i2h_weight"].shape[1]):
            raise ShapeError(
                f"the layer takes {inputs} features, but its input has shape {x.shape}. Put the "
                "features on the last axis; token ids need an Embedding first."
            )
        units = []
        for layer, side in self._runs():
            w_ih, w_hh, b_ih, b_hh = (weights[f"{side}{layer}_{part}"] for part in _PARTS[:4])
            options = self._options(weights.get(f"{side}{layer}_h2r_weight"))
            units.append(RecurrentUnit(self._mode_name, w_ih, w_hh, b_ih, b_hh, options))
        x = x.swapaxes(0, 1) if self._layout == "NTC" else x
        lengths = None if lengths is None else checked_lengths(x, lengths.astype(int64))
        out, last = run_layers(units, x, first, lengths, len(self._sides) > 1, self._dropout)
        return out.swapaxes(0, 1).copy() if self._layout == "NTC" else out, last

    def _options(self, projection: Tensor | None) -> UnitOptions | None:
        return None


class RNN(_Recurrent):
    """h = activation(x @ i2h_weight.T + h @ h2h_weight.T + biases), with "relu" or "tanh".

    The other arguments are those of `GRU`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        activation: str = "relu",
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        *initializers: Any,
        input_size: int = 0,
        **kwargs: Any,
    ) -> None:
        if activation not in ("relu", "tanh"):
            raise KeyError(f"RNN: activation is {activation!r}. Choose 'relu' or 'tanh'.")
        self._mode_name = f"rnn_{activation}"
        settings = (num_layers, layout, dropout, bidirectional, input_size)
        super().__init__(hidden_size, *settings, *initializers, **kwargs)


class GRU(_Recurrent):
    """Gated recurrent units. `layer(x)` gives the outputs, and `layer(x, states)` the states too.

    Args:
        hidden_size: The width of the state.
        num_layers: How many lie on top of each other.
        layout: "TNC" or "NTC": the order of time, batch and features.
        dropout: Between the layers.
        bidirectional: Read backwards too, which doubles the width of the output.
        input_size: With 0, the first call settles it.
        use_sequence_length: Take each sequence's own length as a third argument.
    """

    _mode_name = "gru"


class LSTM(_Recurrent):
    """Long short-term memory. Its states are [h, c]. The other arguments are those of `GRU`.

    Args:
        projection_size: Project h to this width.
        state_clip_min: With `state_clip_max`, the bounds of c.
        state_clip_nan: Take a NaN in c for the lower bound.
    """

    _mode_name = "lstm"

    def __init__(
        self,
        hidden_size: int,
        *args: Any,
        projection_size: int | None = None,
        h2r_weight_initializer: Any = None,
        state_clip_min: float | None = None,
        state_clip_max: float | None = None,
        state_clip_nan: bool = False,
        **kwargs: Any,
    ) -> None:
        self._projection_size, self._h2r_init = projection_size, h2r_weight_initializer
        self._bounds, self._clips_nan = (state_clip_min, state_clip_max), state_clip_nan
        super().__init__(hidden_size, *args, **kwargs)

    def _state_widths(self) -> list[int]:
        return [self._projection_size or self._hidden_size, self._hidden_size]

    def _options(self, projection: Tensor | None) -> UnitOptions | None:
        if self._bounds != (None, None):
            return UnitOptions(clip_cell=self._clip, projection=projection)
        return None if projection is None else UnitOptions(projection=projection)

    def _clip(self, c: Tensor) -> Tensor:
        return clip(where(isnan(c), self._bounds[0], c) if self._clips_nan else c, *self._bounds)

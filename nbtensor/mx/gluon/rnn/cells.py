"""Cells take one step: `cell(input, states)` gives (output, next states).

A sequence is one array, or a list with an array for each step. `axis` is that of time.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from nbtensor.core.tensor import Tensor
from nbtensor.mx.arrays import BaseArray, blank
from nbtensor.mx.base import require
from nbtensor.mx.context import as_context
from nbtensor.mx.gluon.block import Block, Described, HybridBlock, mapping
from nbtensor.mx.lifting import Traced, computed, operated, to_arrays, to_tensors
from nbtensor.mx.operators.layers import Activation, FullyConnected
from nbtensor.mx.operators.operands import same_dtype
from nbtensor.mx.util import is_np_array
from nbtensor.nn.recurrent import GATES, RecurrentUnit, UnitOptions

_PARTS = ("i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias")


class RecurrentCell(Block):
    """The base of cells. A subclass defines `state_info` and the step."""

    _counter = 0  # cells written for MXNet put it in the names of their operators
    _modified = False

    def reset(self) -> None:
        """Forget the last sequence."""
        for child in self._children.values():
            if isinstance(child, RecurrentCell):
                child.reset()

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        """For each part of the state, a dict with its "shape"."""
        raise NotImplementedError(f"{type(self).__name__} must define state_info(batch_size).")

    def begin_state(
        self, batch_size: int = 0, func: Callable[..., Any] | None = None, **kwargs: Any
    ) -> list[Any]:
        """The first states.

        Args:
            batch_size: How many sequences there are.
            func: Makes each from `shape=` and `kwargs`. By default `nd.zeros`.
            kwargs: Such as `ctx` and `dtype`.
        """
        require(not self._modified, f"{self.name} is inside a modifier cell. Ask that one.")
        return [new_state(info, func, **kwargs) for info in self.state_info(batch_size)]

    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: list[Any] | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: Any = None,
    ) -> tuple[Any, list[Any]]:
        """Take a step for each input. Returns the outputs and the last states.

        Args:
            length: The number of steps.
            inputs: One array, or a list with a (batch, features) array for each step.
            begin_state: By default zeros.
            layout: "NTC" or "TNC": the order of batch, time and features.
            merge_outputs: True gives one array, False a list, and None whichever is at hand.
            valid_length: Each sequence's own length. Its states stop there, and later outputs
                are zero.
        """
        self.reset()
        axis = layout.index("T")
        steps = as_steps(inputs, axis, length)
        if begin_state is None and isinstance(steps[0], Traced):
            begin_state = [unknown_batch(steps[0], info) for info in self.state_info()]
        elif begin_state is None:
            first = steps[0]
            begin_state = self.begin_state(batch_size=len(first), ctx=first.ctx, dtype=first.dtype)
        outputs, states = self._unroll(steps, begin_state, layout, valid_length)
        return in_form(outputs, axis, merge_outputs), states

    def _unroll(
        self, steps: list[Any], states: list[Any], layout: str, lengths: Any
    ) -> tuple[Any, list[Any]]:
        outputs, history = [], []
        for x in steps:
            output, states = self(x, states)
            outputs.append(output)
            history.append(states)
        if lengths is None:
            return outputs, states
        last = [by_length("SequenceLast", part, lengths) for part in zip(*history, strict=True)]
        return by_length("SequenceMask", outputs, lengths, layout.index("T")), last

    def _get_activation(self, F: Any, inputs: Any, activation: Any, **kwargs: Any) -> Any:
        if isinstance(activation, str):
            return operated("Activation", inputs, act_type=activation)
        return activation(inputs)


class HybridRecurrentCell(RecurrentCell, HybridBlock):
    """A cell whose step is `hybrid_forward(F, input, states, ...)`."""


class _GatedCell(Described, HybridRecurrentCell):
    _mode_name: ClassVar[str]  # one of `GATES`
    _state_parts: ClassVar[int] = 1

    def __init__(
        self,
        hidden_size: int,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        input_size: int = 0,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        super().__init__(prefix, params)
        self._hidden_size, width = hidden_size, GATES[self._mode_name] * hidden_size
        for name, shape, init in (
            ("i2h_weight", (width, input_size), i2h_weight_initializer),
            ("h2h_weight", (width, hidden_size), h2h_weight_initializer),
            ("i2h_bias", (width,), i2h_bias_initializer),
            ("h2h_bias", (width,), h2h_bias_initializer),
        ):
            param = self.params.get(name, shape=shape, init=init, allow_deferred_init=True)
            setattr(self, name, param)

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        shape = (batch_size, self._hidden_size)
        return [{"shape": shape, "__layout__": "NC"} for _ in range(self._state_parts)]

    def infer_shape(self, x: Any, *args: Any) -> None:
        width = GATES[self._mode_name] * self._hidden_size
        self._reg_params["i2h_weight"].shape = (width, math.prod(x.shape[1:]))

    def extra_repr(self) -> str:
        return mapping(*self._reg_params["i2h_weight"].shape[::-1])

    def _activations(self) -> Sequence[Any]:
        """Names or blocks, in the order of `UnitOptions`. With none, it takes the usual ones."""
        return ()

    def hybrid_forward(self, F: Any, inputs: Any, states: Any, **weights: Any) -> Any:
        if isinstance(inputs, Traced):
            return self._as_operators(F, inputs, states, weights)

        def activation(kind: Any) -> Callable[[Tensor], Tensor]:
            if isinstance(kind, str):
                return partial(Activation, act_type=kind)
            return lambda x: to_tensors(kind(to_arrays(x, type(inputs), inputs._ctx)))

        def step(x: Tensor, *others: Tensor) -> list[Tensor]:
            w_ih, w_hh, b_ih, b_hh, *state = others
            same_dtype(x, *others)
            options = UnitOptions(functions) if functions else None
            unit = RecurrentUnit(self._mode_name, w_ih, w_hh, b_ih, b_hh, options)
            return unit.step(FullyConnected(x, w_ih, b_ih, num_hidden=len(w_ih)), *state)

        functions = [activation(kind) for kind in self._activations()]
        given = [weights[name] for name in _PARTS] + [states[i] for i in range(self._state_parts)]
        states = computed(type(self).__name__, step, inputs, *given)
        return states[0], states

    def _as_operators(self, F: Any, x: Any, states: Any, weights: Any) -> Any:
        """The step in MXNet's operators, for `export`."""
        # From operators that do not broadcast, MXNet can tell the batch size of a first state.
        add, times = F.elemwise_add, F.elemwise_mul
        kinds = self._activations() or ("sigmoid", "tanh")
        gate, *others = (partial(self._get_activation, F, activation=kind) for kind in kinds)
        fresh = F.FullyConnected(x, weights["i2h_weight"], weights["i2h_bias"])
        kept = F.FullyConnected(states[0], weights["h2h_weight"], weights["h2h_bias"])
        if self._mode_name == "lstm":
            i, f, g, o = F.split(add(fresh, kept), 4)
            c = add(times(gate(f), states[1]), times(gate(i), others[0](g)))
            h = times(gate(o), others[1](c))
            return h, [h, c]
        if self._mode_name == "gru":
            (r, z, n), (r_h, z_h, n_h) = F.split(fresh, 3), F.split(kept, 3)
            z, n = gate(add(z, z_h)), others[0](add(n, times(gate(add(r, r_h)), n_h)))
            h = add(times(1 - z, n), times(z, states[0]))
        else:
            h = gate(add(fresh, kept))
        return h, [h]


class RNNCell(_GatedCell):
    """h = activation(x @ i2h_weight.T + h @ h2h_weight.T + biases). The rest is as `LSTMCell`'s."""

    _mode_name = "rnn_tanh"

    def __init__(
        self, hidden_size: int, activation: Any = "tanh", *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(hidden_size, *args, **kwargs)
        self._activation = activation

    def _alias(self) -> str:
        return "rnn"

    def _activations(self) -> Sequence[Any]:
        return (self._activation,)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._activation}"


class LSTMCell(_GatedCell):
    """One step of long short-term memory. Its states are [h, c].

    Args:
        hidden_size: The width of h. Four initializers and `input_size` may follow.
        activation: Of the candidate and the output.
        recurrent_activation: Of the gates.
    """

    _mode_name, _state_parts = "lstm", 2

    def __init__(
        self,
        hidden_size: int,
        *args: Any,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        **kwargs: Any,
    ) -> None:
        super().__init__(hidden_size, *args, **kwargs)
        self._activation, self._recurrent_activation = activation, recurrent_activation

    def _alias(self) -> str:
        return "lstm"

    def _activations(self) -> Sequence[Any]:
        return self._recurrent_activation, self._activation, self._activation


class GRUCell(_GatedCell):
    """One step of gated recurrent units. The weights stack reset, update and candidate."""

    _mode_name = "gru"

    def _alias(self) -> str:
        return "gru"


def as_steps(sequence: Any, axis: int, length: int | None = None) -> list[Any]:
    if isinstance(sequence, Traced):
        if length is None:
            sequence.refuse("a sequence of unknown length as a list of steps")
        steps = operated("split", sequence, num_outputs=length, axis=axis, squeeze_axis=True)
        return steps if length != 1 else [steps]
    if isinstance(sequence, BaseArray):
        sequence = computed("unroll", lambda x: [s.copy() for s in x.swapaxes(0, axis)], sequence)
    require(
        length in (None, len(sequence)),
        f"unroll: length is {length}, but the input has {len(sequence)} steps. Check the layout.",
    )
    return list(sequence)


def as_whole(sequence: Any, axis: int) -> Any:
    if isinstance(sequence, BaseArray | Traced):
        return sequence
    return operated("stack", *sequence, axis=axis)


def in_form(sequence: Any, axis: int, merge: bool | None) -> Any:
    """One array if `merge`, a list if not, and as it is with None."""
    return sequence if merge is None else (as_whole if merge else as_steps)(sequence, axis)


def by_length(operator: str, sequence: Any, lengths: Any, axis: int = 0) -> Any:
    """SequenceMask, SequenceLast or SequenceReverse, for sequences that end at `lengths`."""
    whole = as_whole(sequence, axis)
    return operated(operator, whole, lengths, use_sequence_length=True, axis=axis)


def unknown_batch(like: Any, info: dict[str, Any]) -> Any:
    """For `export`: a first state of zeros, whose batch size MXNet is to work out."""
    shape = [size or (-1 if like.numpy_like else 0) for size in info["shape"]]
    return like.F.zeros(shape, dtype=info.get("dtype"))


def new_state(info: dict[str, Any] | None, func: Callable[..., Any] | None, **kwargs: Any) -> Any:
    """The first value of one part of a state: by default zeros."""
    settings = {name: x for name, x in {**(info or {}), **kwargs}.items() if name != "__layout__"}
    if func is not None:
        state = func(**settings)
        return state.as_np_ndarray() if is_np_array() else state
    return blank(settings["shape"], settings.get("dtype"), as_context(settings.get("ctx")))

"""Cells that are made of other cells."""

from collections.abc import Iterator
from typing import Any

from nbtensor.arrays.creation import ones_like
from nbtensor.arrays.elementwise import where
from nbtensor.core.tensor import Tensor
from nbtensor.mx.base import require
from nbtensor.mx.gluon.block import Described, indented
from nbtensor.mx.gluon.rnn.cells import (
    HybridRecurrentCell,
    RecurrentCell,
    as_steps,
    as_whole,
    by_length,
    in_form,
)
from nbtensor.mx.lifting import computed, operated
from nbtensor.nn.layers import dropout

Unrolled = tuple[Any, list[Any]]


class _Several(RecurrentCell):
    """Its states are those of its children, one after the other."""

    def _cells(self) -> list[Any]:
        return list(self._children.values())

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        return [info for cell in self._cells() for info in cell.state_info(batch_size)]

    def begin_state(self, *args: Any, **kwargs: Any) -> list[Any]:
        require(not self._modified, f"{self.name} is inside a modifier cell. Ask that one.")
        return [state for cell in self._cells() for state in cell.begin_state(*args, **kwargs)]

    def _shares(self, states: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
        for cell in self._cells():
            count = len(cell.state_info())
            yield cell, states[:count]
            states = states[count:]


class _Stacked(_Several):
    def add(self, cell: RecurrentCell) -> None:
        """Put a cell on top."""
        self.register_child(cell)

    def __len__(self) -> int:
        return len(self._children)

    def __getitem__(self, index: int) -> Any:
        return self._cells()[index]

    def __repr__(self) -> str:
        lines = (f"({name}): {indented(cell)}" for name, cell in self._children.items())
        return "{}(\n{}\n)".format(type(self).__name__, "\n".join(lines))

    def _step(self, x: Any, states: list[Any]) -> Unrolled:
        following = []
        for cell, own in self._shares(states):
            x, own = cell(x, own)
            following += own
        return x, following

    def _unroll(self, steps: list[Any], states: list[Any], layout: str, lengths: Any) -> Unrolled:
        outputs, last = steps, []
        for cell, own in self._shares(states):
            outputs, own = cell.unroll(len(steps), outputs, own, layout, None, lengths)
            last += own
        return outputs, last


class SequentialRNNCell(_Stacked):
    """Cells on top of each other: each one's output is the next one's input."""

    def forward(self, inputs: Any, states: list[Any]) -> Unrolled:
        return self._step(inputs, states)


class HybridSequentialRNNCell(_Stacked, HybridRecurrentCell):
    """A `SequentialRNNCell` of hybrid cells."""

    def hybrid_forward(self, F: Any, inputs: Any, states: list[Any]) -> Unrolled:
        return self._step(inputs, states)


class BidirectionalCell(Described, _Several, HybridRecurrentCell):
    """`l_cell` reads forwards and `r_cell` backwards. Their outputs are joined. It only unrolls."""

    def __init__(
        self, l_cell: RecurrentCell, r_cell: RecurrentCell, output_prefix: str = "bi_"
    ) -> None:
        super().__init__(prefix="")
        self.l_cell, self.r_cell = l_cell, r_cell

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A BidirectionalCell needs the whole sequence. Call unroll.")

    def extra_repr(self) -> str:
        return f"forward={self.l_cell}, backward={self.r_cell}"

    def _unroll(self, steps: list[Any], states: list[Any], layout: str, lengths: Any) -> Unrolled:
        def mirrored(steps: list[Any]) -> list[Any]:
            if lengths is None:
                return steps[::-1]
            return as_steps(by_length("SequenceReverse", steps, lengths), 0)

        (_, left), (_, right) = self._shares(states)
        ahead, left = self.l_cell.unroll(len(steps), steps, left, layout, False, lengths)
        back, right = self.r_cell.unroll(len(steps), mirrored(steps), right, layout, False, lengths)
        both = [
            operated("concat", *pair, dim=1) for pair in zip(ahead, mirrored(back), strict=True)
        ]
        return both if lengths is None else as_whole(both, layout.index("T")), left + right


class DropoutCell(Described, HybridRecurrentCell):
    """Dropout as a cell with no state."""

    def __init__(
        self, rate: float, axes: tuple[int, ...] = (), prefix: str | None = None, params: Any = None
    ) -> None:
        super().__init__(prefix, params)
        self._rate, self._axes = rate, axes

    def _alias(self) -> str:
        return "dropout"

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        return []

    def hybrid_forward(self, F: Any, inputs: Any, states: list[Any]) -> Unrolled:
        return operated("Dropout", inputs, p=self._rate, axes=self._axes), states

    def extra_repr(self) -> str:
        return f"rate={self._rate}, axes={self._axes}"

    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: list[Any] | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: Any = None,
    ) -> Unrolled:
        inputs = in_form(inputs, layout.index("T"), merge_outputs)
        if isinstance(inputs, list | tuple):
            return super().unroll(length, inputs, begin_state, layout, merge_outputs)
        return self.hybrid_forward(None, inputs, [])  # so that `axes` can span time


class ModifierCell(Described, HybridRecurrentCell):
    """The base of cells that change what `base_cell` does, and share its parameters."""

    def __init__(self, base_cell: RecurrentCell) -> None:
        require(not base_cell._modified, f"{base_cell.name} is inside a modifier cell already.")
        super().__init__(prefix=base_cell.prefix + self._alias())
        self.base_cell = base_cell
        base_cell._modified = True

    @property
    def params(self) -> Any:
        return self.base_cell.params

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        return self.base_cell.state_info(batch_size)

    def extra_repr(self) -> str:
        return repr(self.base_cell)


class ZoneoutCell(ModifierCell):
    """In training mode, each element keeps its last value with these probabilities."""

    def __init__(
        self, base_cell: RecurrentCell, zoneout_outputs: float = 0.0, zoneout_states: float = 0.0
    ) -> None:
        require(
            not isinstance(base_cell, BidirectionalCell),
            "A BidirectionalCell takes no single steps. Put a ZoneoutCell on each of its cells.",
        )
        super().__init__(base_cell)
        self.zoneout_outputs, self.zoneout_states = zoneout_outputs, zoneout_states
        self._prev_output: Any = None

    def _alias(self) -> str:
        return "zoneout"

    def reset(self) -> None:
        super().reset()
        self._prev_output = None

    def hybrid_forward(self, F: Any, inputs: Any, states: list[Any]) -> Unrolled:
        output, following = self.base_cell(inputs, states)
        if self.zoneout_outputs:
            output = computed("Zoneout", _zoned, output, self._prev_output, p=self.zoneout_outputs)
            self._prev_output = output
        if self.zoneout_states:
            pairs = zip(following, states, strict=True)
            following = [
                computed("Zoneout", _zoned, *pair, p=self.zoneout_states) for pair in pairs
            ]
        return output, following

    def extra_repr(self) -> str:
        return f"p_out={self.zoneout_outputs}, p_state={self.zoneout_states}, {self.base_cell}"


def _zoned(new: Tensor, old: Tensor | None, p: float) -> Tensor:
    return where(dropout(ones_like(new), p) != 0, new, 0 if old is None else old)


class ResidualCell(ModifierCell):
    """Adds the input to the output of `base_cell`."""

    def hybrid_forward(self, F: Any, inputs: Any, states: list[Any]) -> Unrolled:
        output, states = self.base_cell(inputs, states)
        return output + inputs, states

    def _unroll(self, steps: list[Any], states: list[Any], layout: str, lengths: Any) -> Unrolled:
        outputs, states = self.base_cell.unroll(len(steps), steps, states, layout, False, lengths)
        sums = [output + x for output, x in zip(outputs, steps, strict=True)]
        if lengths is None:
            return sums, states
        return by_length("SequenceMask", sums, lengths, layout.index("T")), states

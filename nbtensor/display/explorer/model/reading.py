"""The numbers that the model view draws: those of one sample, for one chosen output."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nbtensor.display.explorer import wording
from nbtensor.display.explorer.items import Item
from nbtensor.display.explorer.model.batch import batch_axes
from nbtensor.display.explorer.model.layers import Layers
from nbtensor.display.explorer.replay import Target
from nbtensor.display.explorer.snapshot import GraphSnapshot
from nbtensor.graph.devices import CPU, move

Array = np.ndarray[Any, Any]

RESULT = -1  # as the chosen output: the result itself, or its sum

_CLASSIFYING = ("cross_entropy", "nll_loss", "softmax", "log_softmax")


class Reading:
    """`chosen` is a class or a token, or RESULT. None is the loss, or else the highest score."""

    def __init__(
        self,
        snapshot: GraphSnapshot,
        layers: Layers,
        labels: Sequence[str],
        sample: int = 0,
        chosen: int | None = None,
    ) -> None:
        assert snapshot.replay is not None
        self.snapshot, self.layers, self.labels = snapshot, layers, labels
        self._replay = snapshot.replay
        shape = layers.inputs[0].shape if layers.inputs else ()
        self._axes = batch_axes(layers)
        self._steps_first = len(shape) > 1 and self._axes[layers.inputs[0]] == 1
        self.batch = int(shape[self._steps_first]) if len(shape) > 1 else 0
        self.sample = max(0, min(sample, self.batch - 1))
        self.embedding = next(
            (x for x in snapshot.operations if x.op == "embedding" and x in layers.from_data), None
        )
        self._at, self.chosen = self._scores_at(), RESULT
        if self._at is not None and (chosen is not None or snapshot.root.size > 1):
            best = int(self.scores.argmax())
            self.chosen = best if chosen is None else min(chosen, len(self.scores) - 1)

    def value(self, item: Item) -> Array:
        return np.asarray(move(self._replay.value(item.number)[self.key(item)], CPU))

    def gradient(self, item: Item) -> Array | None:
        target = None
        if self._at is not None and self.chosen != RESULT:
            target = Target(self.layers.output.number, (*self._at, self.chosen))
        found = self._replay.gradient(item.number, target)
        return None if found is None else np.asarray(move(found[self.key(item)], CPU))

    def key(self, item: Item) -> tuple[Any, ...]:
        """Where the sample lies in `item`. Inside a recurrent layer, the steps come first."""
        if item in self.layers.from_data and self.batch:
            if item in self._axes:
                return (*[slice(None)] * self._axes[item], self.sample, ...)
            recurrent = any(x.steps for x in (*item.inputs, *(r for r, _ in item.readers)))
            for axis in (1, 0) if recurrent and len(item.shape) == 3 else (0, 1):
                if item.shape[axis : axis + 1] == (self.batch,):
                    return (*[slice(None)] * axis, self.sample, ...)
        return (...,)

    @property
    def has_scores(self) -> bool:
        return self._at is not None

    @property
    def scores_last_step(self) -> bool:
        """Whether the model has scores for every step, of which these are the last."""
        return -1 in (self._at or ())

    @cached_property
    def scores(self) -> Array:
        """Of each class, or of each token that may come next."""
        return np.asarray(move(self._replay.value(self.layers.output.number)[self._at], CPU))

    @cached_property
    def probabilities(self) -> Array | None:
        """None if nothing says that the outputs are the scores of classes."""
        output, scores = self.layers.output, self.scores.astype(np.float64)
        ops = [output.op, *(reader.op for reader, _ in output.readers)]
        is_named = len(self.labels) == len(scores) or self.predicts_tokens
        if not is_named and not any(op in _CLASSIFYING for op in ops):
            return None
        if output.op in ("softmax", "sigmoid"):
            return scores
        if "binary_cross_entropy_with_logits" in ops:  # each class is judged on its own
            alone: Array = np.exp(-np.logaddexp(0, -scores))
            return alone
        raised: Array = np.exp(scores - scores.max())
        return raised / float(raised.sum())

    @property
    def predicts_tokens(self) -> bool:
        rows = self.embedding.inputs[0].shape[0] if self.embedding else 0
        return self.layers.output.shape[-1:] == (rows,)

    def label(self, index: int, among: object, *, spaces: bool = False) -> str:
        """The name of one of `among` classes or tokens, or else its number."""
        if len(self.labels) != among:
            return str(index)
        text = self.labels[index]
        return wording.tidy((text.replace(" ", "␣") if spaces else text.strip(" ")) or "␣")

    @property
    def aim(self) -> str:
        """What the gradients are of."""
        if self.chosen != RESULT:
            return f"the score for “{self.label(self.chosen, len(self.scores))}”"
        return self.result

    @property
    def result(self) -> str:
        name = wording.name(self.snapshot.root) or "the result"
        is_sum = self.snapshot.root.size > 1 and not self.snapshot.ran_backward
        return f"the sum of {name}" if is_sum else name

    @cached_property
    def tokens(self) -> list[str]:
        """The sample's text, if the model reads one."""
        if self.embedding is None or (ids := self.value(self.embedding.inputs[1])).ndim != 1:
            return []
        return [self.label(i, self.embedding.inputs[0].shape[0]) for i in ids.tolist()]

    @cached_property
    def image(self) -> Array | None:
        """The sample as (channels, height, width), if it is a picture."""
        for item in self.layers.inputs:
            if len(item.shape) == 4 and item.shape[1] in (1, 3) and item.size:
                return self.value(item)
        return None

    @cached_property
    def last_map(self) -> Item | None:
        """The last feature map, which is where Grad-CAM says most."""
        maps = (x for x in reversed(self.snapshot.operations) if x is not self.layers.output)
        return next((x for x in maps if x.flows and self.is_map(x)), None)

    def is_map(self, item: Item) -> bool:
        has_area = len(item.shape) == 4 and item.shape[2:] != (1, 1)
        is_image_model = any(len(x.shape) == 4 for x in self.layers.inputs)
        return has_area and is_image_model and item in self.layers.from_data

    def _scores_at(self) -> tuple[int, ...] | None:
        output = self.layers.output
        shape = output.shape
        if not shape or shape[-1] < 2 or output.dtype.kind != "f" or not output.size:
            return None
        if len(shape) == 1:
            return None if self.batch else ()
        if len(shape) == 2 and shape[0] == self.batch:
            return (self.sample,)
        if not (self.predicts_tokens or len(self.labels) == shape[-1]):
            return None
        axis = self._axes.get(output, int(self._steps_first))
        if len(shape) == 3 and shape[axis] == self.batch:
            return (-1, self.sample) if axis else (self.sample, -1)
        return (-1,) if len(shape) == 2 else None

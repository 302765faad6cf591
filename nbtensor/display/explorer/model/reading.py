"""The numbers that the model view draws: those of one sample, for one chosen output."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nbtensor.display.explorer import wording
from nbtensor.display.explorer.items import Item
from nbtensor.display.explorer.model.following import ATTENTIONS, RECURRENCES
from nbtensor.display.explorer.model.layers import Layers
from nbtensor.display.explorer.replay import Target
from nbtensor.display.explorer.snapshot import GraphSnapshot
from nbtensor.graph.devices import CPU, move

Array = np.ndarray[Any, Any]

RESULT, BEST = -1, -2  # as the chosen output: the result itself or its sum; the highest score

_CLASSIFYING = ("cross_entropy", "nll_loss", "softmax", "log_softmax")
_MEASURING = ("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "subtract")
_ATTENDING = ("matmul", "softmax", *ATTENTIONS)


class Reading:
    """`chosen` is a class or a token, RESULT or BEST. None is the loss, or else BEST.

    If the model has scores at many positions, which are steps or pixels, `position` is among them.
    """

    def __init__(
        self,
        snapshot: GraphSnapshot,
        layers: Layers,
        labels: Sequence[str],
        sample: int = 0,
        chosen: int | None = None,
        position: int | None = None,
    ) -> None:
        assert snapshot.replay is not None
        self.snapshot, self.layers, self.labels = snapshot, layers, labels
        self._replay, self._axes = snapshot.replay, layers.axes
        self.batch = self._axes.samples
        self.sample = max(0, min(sample, self.batch - 1))
        self._embeddings = [
            x for x in snapshot.operations if x.op == "embedding" and x in layers.from_data
        ]
        self.embedding = next(iter(self._embeddings), None)
        self._class_axis = self._find_classes()
        self.positions = self._find_positions()
        self.position, self.chosen = 0, RESULT
        if self.positions is not None:
            if position is None and self.scores_pixels:
                rows, columns = self.positions.shape
                position = rows // 2 * columns + columns // 2
            self.position = (-1 if position is None else position) % self.positions.size
            if chosen == BEST or (chosen is None and snapshot.root.size > 1):
                self.chosen = int(self.scores.argmax())
            elif chosen is not None:
                self.chosen = min(chosen, len(self.scores) - 1)

    def value(self, item: Item) -> Array:
        return np.asarray(move(self._of_sample(item, self._replay.value(item.number)), CPU))

    def gradient(self, item: Item) -> Array | None:
        target = None
        if self.chosen != RESULT:
            target = Target(self.layers.output.number, self._at(self.position, self.chosen))
        found = self._replay.gradient(item.number, target)
        return None if found is None else np.asarray(move(self._of_sample(item, found), CPU))

    def has_all_samples(self, item: Item) -> bool:
        """Whether it is shown whole, although it comes from several samples."""
        is_lost = item in self.layers.from_data and item not in self._axes.batch.places
        return is_lost and self.batch > 1 and item.size > 1

    def _of_sample(self, item: Item, array: Any) -> Any:
        if (place := self._axes.batch.places.get(item)) is None:
            is_single = item in self.layers.from_data and array.ndim > 1 and len(array) == 1
            return array[0] if is_single else array
        before = (slice(None),) * place.axis
        if (length := array.shape[place.axis]) == place.size:
            return array[(*before, self.sample, ...)]
        rows = np.arange(length).reshape(-1, place.size, place.stride)[:, self.sample]
        return array[(*before, rows.reshape(-1).tolist())]  # such as its heads

    # The scores

    @property
    def has_scores(self) -> bool:
        return self.positions is not None

    @property
    def scores_pixels(self) -> bool:
        is_map = self._class_axis == 1 and self.is_map(self.layers.output)
        return is_map and self.positions is not None and self.positions.ndim == 2

    @cached_property
    def scores(self) -> Array:
        """Of each class or token, at the position."""
        return self.scores_at(self.position)

    def scores_at(self, position: int) -> Array:
        values = self._replay.value(self.layers.output.number)
        return np.asarray(move(values[self._at(position, slice(None))], CPU))

    def _at(self, position: int, among_classes: Any) -> tuple[Any, ...]:
        assert self.positions is not None
        at = np.unravel_index(self.positions.flat[position], self._without_classes())
        return tuple(among_classes if n == self._class_axis else int(i) for n, i in enumerate(at))

    def _without_classes(self) -> list[int]:
        shape = self.layers.output.shape
        return [1 if axis == self._class_axis else size for axis, size in enumerate(shape)]

    def _find_classes(self) -> int | None:
        output = self.layers.output
        if output.dtype.kind != "f" or not output.size:
            return None
        batch = self._axes.batch.places.get(output)
        axes = [n for n in range(len(output.shape)) if not batch or n != batch.axis]
        named = [n for n in axes if output.shape[n] == len(self.labels)]
        if self._axes.classes in (named or axes):
            return self._axes.classes
        return next((found[0] for found in (axes, named) if len(found) == 1), None)

    def _find_positions(self) -> Array | None:
        """Where in the output each of the sample's rows of scores lies. None if it has none."""
        if self._class_axis is None:
            return None
        output, shape = self.layers.output, self._without_classes()
        rows = np.arange(math.prod(shape)).reshape(shape)
        if self.has_all_samples(output) and rows.size > 1:
            return None
        rows = self._of_sample(output, rows).squeeze()
        return rows if rows.size > 1 or output.shape[self._class_axis] > 1 else None

    @cached_property
    def link(self) -> str | None:
        """How the scores become probabilities. None if nothing says that they are of classes."""
        output = self.layers.output
        users = [output, *(reader for reader, _ in output.readers)]
        rank, ops = len(output.shape), [x.op for x in users]
        if any(
            (x.attrs.get("axis") or -1) % rank != self._class_axis
            for x in users
            if "softmax" in x.op
        ):
            return None
        if "binary_cross_entropy_with_logits" in ops:  # each class is judged on its own
            return "sigmoid"
        is_judged = any(op in (*_CLASSIFYING, "binary_cross_entropy") for op in ops)
        is_named = len(self.labels) == len(self.scores) or self.predicts_tokens
        if not is_judged and (not is_named or any(op in _MEASURING for op in ops[1:])):
            return None
        if output.op in ("softmax", "sigmoid"):
            return "identity"
        return "softmax" if len(self.scores) > 1 else None

    @cached_property
    def probabilities(self) -> Array | None:
        scores = self.scores.astype(np.float64)
        if self.link == "sigmoid":
            alone: Array = np.exp(-np.logaddexp(0, -scores))
            return alone
        if self.link == "softmax":
            raised: Array = np.exp(scores - scores.max())
            return raised / float(raised.sum())
        return scores if self.link else None

    @cached_property
    def predicts_tokens(self) -> bool:
        """It scores each row of its embedding, and more than equal sizes says so."""
        if not self.has_scores or self.text is None:
            return False
        is_told = self.scores_steps or len(self.labels) == len(self.scores)
        return is_told and len(self.scores) == self.text.inputs[0].shape[0]

    @cached_property
    def predicts_next_token(self) -> bool:
        """Whether, besides, no step sees a later one."""
        if self.text is None or not self.predicts_tokens:
            return False
        steps = self._axes.steps(self.text)
        weights = [x for x in self.layers.whole.attention if self._is_key(self.text, x)]
        allowed = (*RECURRENCES, *(_ATTENDING if weights else ()))
        names = (wording.name(x) for item in steps.mixing for x in item.inputs if x.is_weight)
        if steps.is_turned or any("reverse" in name for name in names):
            return False
        is_masked = not any(np.triu(self.value(x), 1).any() for x in weights)
        return is_masked and all(item.op in allowed for item in steps.mixing)

    # The text

    @cached_property
    def text(self) -> Item | None:
        """The embedding whose steps are those of the output, or else the first."""
        output = self.layers.output
        return next(
            (x for x in self._embeddings if output in self._axes.steps(x).places), self.embedding
        )

    @property
    def scores_steps(self) -> bool:
        """Whether its positions are those of `tokens`."""
        if self.text is None or self.positions is None:
            return False
        is_kept = self.layers.output in self._axes.steps(self.text).places
        return is_kept and self.positions.shape == (len(self.tokens),)

    @cached_property
    def tokens(self) -> list[str]:
        """The sample's text, if the model reads one."""
        return self.tokens_of(self.text) if self.text else []

    def tokens_of(self, embedding: Item) -> list[str]:
        if (ids := self.value(embedding.inputs[1])).ndim != 1:
            return []
        return [self.label(i, embedding.inputs[0].shape[0]) for i in ids.tolist()]

    def attending(self, weights: Item) -> tuple[list[str], list[str]]:
        """The tokens of an attention's queries, and of its keys. Either is empty if unknown."""
        rows = len(weights.shape) - 2
        queries = (x for x in self._embeddings if self._axes.steps(x).whole_axis(weights) == rows)
        keys = (x for x in self._embeddings if self._is_key(x, weights))
        first, second = (next(map(self.tokens_of, found), []) for found in (queries, keys))
        return first, second

    def _is_key(self, embedding: Item, weights: Item) -> bool:
        steps = self._axes.steps(embedding)
        if weights.op in ATTENTIONS:
            return weights.inputs[min(1, len(weights.inputs) - 1)] in steps.places
        product = weights
        while product.op != "matmul" and product.readers:  # past any dropout
            product = next(
                (x for x, _ in product.readers if x.op == "matmul"), product.readers[0][0]
            )
        return steps.whole_axis(values := product.inputs[-1]) == len(values.shape) - 2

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
            name = self.label(self.chosen, len(self.scores))
            return (
                f"the score for “{name}”" if len(self.scores) > 1 else "the output"
            ) + self.where
        return self.result

    @property
    def where(self) -> str:
        if self.positions is None or self.positions.size == 1:
            return ""
        at = [int(n) for n in np.unravel_index(self.position, self.positions.shape)]
        return f" at step {at[0]}" if len(at) == 1 else f" at {tuple(at)}"

    @property
    def result(self) -> str:
        name = wording.name(self.snapshot.root) or "the result"
        is_sum = self.snapshot.root.size > 1 and not self.snapshot.ran_backward
        return f"the sum of {name}" if is_sum else name

    # The picture

    @cached_property
    def picture(self) -> Item | None:
        """The input that is an image, if one is."""
        return next(
            (x for x in self.layers.inputs if self.is_map(x) and x.shape[1] in (1, 3)), None
        )

    @cached_property
    def image(self) -> Array | None:
        """The sample as (channels, height, width), if it is a picture."""
        found = self.value(self.picture) if self.picture and self.picture.size else None
        return found if found is not None and found.ndim == 3 else None

    @cached_property
    def last_map(self) -> Item | None:
        """The last feature map, which is where Grad-CAM says most."""
        maps = (x for x in reversed(self.snapshot.operations) if x is not self.layers.output)
        return next((x for x in maps if x.flows and self.is_map(x)), None)

    def is_map(self, item: Item) -> bool:
        return item in self.layers.from_data and self._axes.is_map(item)

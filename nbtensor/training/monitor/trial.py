"""Try on a copy: the run again from its start, on the same batches, with one change."""

import copy
from typing import Any

import numpy as np

from nbtensor.capture.undo import overwrite
from nbtensor.core import generator
from nbtensor.data.batching import Batches, RowOrder
from nbtensor.data.checks import Columns
from nbtensor.nn import init
from nbtensor.nn.module import Module
from nbtensor.training.fitting import fit
from nbtensor.training.monitor.examiner import Examiner
from nbtensor.training.monitor.readings import Finding
from nbtensor.training.monitor.steering import LearningRate
from nbtensor.training.run import Run


class _SameBatches(Batches):
    def __init__(self, columns: Columns, order: RowOrder) -> None:
        self.columns, self._source, self._first = columns, tuple(columns), order

    def new_order(self) -> RowOrder:
        return copy.copy(self._first)


def obstacle(run: Run) -> str | None:
    """Why this run cannot be repeated, if it cannot."""
    examiner = run._examiner
    if not isinstance(examiner, Examiner) or examiner.start is None:
        return "it is a copy, or of a loop of your own"
    if not run.ended:
        return "it has not ended. Call run.wait() first"
    if not isinstance(examiner.learner.model, Module):
        return "its model is a function, which cannot be copied. Make it an nn.Module"
    if examiner.order is None:
        return "it was resumed, or its batches came from an iterable, so they cannot be repeated"
    if examiner.training is None:
        return "its data was too large to keep. Make the change, and call fit again"
    if examiner.start.optimizer is None:
        return "its optimiser's state was too large to keep. Make the change, and call fit again"
    return None


def try_on_copy(run: Run, finding: Finding) -> Run:
    if not isinstance(finding, Finding):
        raise TypeError(f"try_on_copy got {finding!r:.60}. Pass one of run.findings.")
    if (remedy := finding.remedy) is None:
        raise ValueError(f"The change for {finding.kind!r} needs your judgement. {finding.advice}")
    if reason := obstacle(run):
        raise ValueError(f"This run cannot be tried on a copy, as {reason}.")
    examiner: Any = run._examiner
    start, learner = examiner.start, examiner.learner
    examiner.check_unchanged(start)
    tensors = [tensor for tensor, _ in start.weights]
    originals = learner.model, learner.loss, start.optimizer, tensors
    model, loss, optimizer, tensors = copy.deepcopy(originals)
    for tensor, (_, values) in zip(tensors, start.weights, strict=True):
        overwrite(tensor, values)
    training, validation = examiner.training, examiner.validation
    if remedy.action == "rate":
        LearningRate(optimizer).set(remedy.value)
    elif remedy.action == "weights":
        _draw_weights(model, set(optimizer.params), remedy.value)
    elif remedy.action == "inputs":
        training, validation = _standardised(training, validation)
    else:
        loss = _OnLogarithms(loss)
    with generator.using(generator.Generator(examiner.random)):
        return fit(
            model,
            _SameBatches(training, examiner.order),
            loss=loss,
            optimizer=optimizer,
            steps=max((run.total_steps or 1) if run.status == "diverged" else run.steps, 1),
            validation=validation and tuple(validation),
            metrics=["accuracy"] if "accuracy" in run.history else (),
            compile="auto" if run.backend != "eager" else False,
            live=False,
        )


def _draw_weights(model: Module, trained: set[Any], rule: str) -> None:
    with generator.using(generator.Generator()):
        for _, layer in model.named_modules():
            weight: Any = getattr(layer, "weight", None)
            if type(layer).__name__.startswith(("Linear", "Conv")) and weight in trained:
                getattr(init, rule)(weight)
                if (bias := getattr(layer, "bias", None)) is not None:
                    init.zeros_(bias)


def _standardised(training: Columns, validation: Columns | None) -> tuple[Any, Any]:
    axis = 0 if training[0].ndim == 2 else None
    mean, std = training[0].mean(axis, np.float64), training[0].std(axis, np.float64)
    std = std + (std == 0)
    first, second = (p and [(p[0] - mean) / std, *p[1:]] for p in (training, validation))
    return first, second


class _OnLogarithms(Module):
    """The softmax of the logarithms of probabilities is those probabilities again."""

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, output: Any, target: Any) -> Any:
        return self.loss((output + 1e-30).log(), target)

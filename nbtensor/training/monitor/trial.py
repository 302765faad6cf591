"""Try on a copy: the run again from its start, on the same batches, with one change."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor.capture.references import reachable
from nbtensor.capture.undo import overwrite
from nbtensor.core import generator
from nbtensor.data.batching import Batches, RowOrder, is_columns
from nbtensor.data.checks import Columns
from nbtensor.data.datasets import Dataset
from nbtensor.data.loader import Loader
from nbtensor.graph.devices import CPU
from nbtensor.graph.dtypes import float32
from nbtensor.nn import init
from nbtensor.nn.module import Module
from nbtensor.training.fitting import fit
from nbtensor.training.learner import Learner
from nbtensor.training.monitor.copies import copied_apart
from nbtensor.training.monitor.examiner import Examiner
from nbtensor.training.monitor.readings import Finding
from nbtensor.training.monitor.steering import LearningRate
from nbtensor.training.run import Run


class _SameBatches(Batches):
    def __init__(self, columns: Columns, order: RowOrder) -> None:
        self._first = order
        super().__init__(tuple(columns), (order.sizes[0], True, False, False), float32, CPU)

    def new_order(self) -> RowOrder:
        return copy.copy(self._first)


def obstacle(run: Run) -> str | None:
    """Why this run cannot be repeated, if it cannot."""
    examiner = run._examiner
    if not isinstance(examiner, Examiner) or examiner.start is None:
        return "it is a copy, or of a loop of your own"
    if examiner.is_resumed:
        return "it was resumed from a checkpoint, so its start is not known"
    if not examiner.training.repeats:
        return (
            "its batches came from an iterable or a cluster, which may not give the same again. "
            "Pass arrays, a dataset, a Loader or a list"
        )
    if examiner.training.get() is None:
        return (
            "its data was too large to keep, and has been changed or dropped since. Make the "
            "change, and call fit again"
        )
    learner = examiner.learner
    if learner.step is not None or not learner.has_data:
        return "it has a step or data of its own making. Make the change, and call fit again"
    if learner.loss is None and examiner.order is None:
        return "its data has no target, and came as batches. Pass arrays"
    if any(x is learner.optimizer for x in reachable(learner.model, learner.loss)):
        return "its model reads the optimiser. Make the change, and call fit again"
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
    model, loss, optimizer, tensors = copied_apart(originals, learner.tensors.values())
    for tensor, (_, values) in zip(tensors, start.weights, strict=True):
        overwrite(tensor, values)
    training, validation = examiner.training.get(), examiner.validation.get()
    if remedy.action == "rate":
        LearningRate(optimizer).set(remedy.value)
    elif remedy.action == "weights":
        _draw_weights(Learner(model, loss, optimizer), remedy.value)
    elif remedy.action == "inputs":
        scaled = _standardising((training if examiner.order else examiner.sample)[0])
        training, validation = (_with_inputs(scaled, part) for part in (training, validation))
    else:
        loss = _OnLogarithms(loss)
    if validation and examiner.validation.are_arrays:  # a list could be taken for batches
        validation = tuple(validation)
    with generator.using(generator.Generator(examiner.random)):
        return fit(
            model,
            _SameBatches(training, examiner.order) if examiner.order else training,
            loss=loss,
            optimizer=optimizer,
            steps=max((run.total_steps or 1) if run.status == "diverged" else run.steps, 1),
            validation=validation,
            metrics=["accuracy"] if loss and "accuracy" in run.history else (),
            compile="auto" if run.backend != "eager" else False,
            live=False,
        )


def _draw_weights(learner: Learner, rule: str) -> None:
    trained = set(learner.optimizer.params)
    with generator.using(generator.Generator()):
        for layer in learner.modules.values():
            weight: Any = getattr(layer, "weight", None)
            if type(layer).__name__.startswith(("Linear", "Conv")) and weight in trained:
                getattr(init, rule)(weight)
                if (bias := getattr(layer, "bias", None)) is not None:
                    init.zeros_(bias)


def _standardising(inputs: Any) -> Callable[[Any], Any]:
    axis = 0 if inputs.ndim == 2 else None
    mean, std = inputs.mean(axis, np.float64), inputs.std(axis, np.float64)
    return lambda x: (np.asarray(x) - mean) / (std + (std == 0))


def _with_inputs(change: Callable[[Any], Any], data: Any) -> Any:
    """The same data, with `change` applied to the first part of each batch."""
    if isinstance(data, Dataset):
        data = Loader(data, 256, shuffle=False)
    if isinstance(data, Loader):
        data, before = copy.copy(data), data._transform or np.asarray
        data._transform = lambda x: change(before(x))
        return data
    if is_columns(data):
        return change(data[0]), *data[1:]
    return data and [(change(first), *others) for first, *others in data]


class _OnLogarithms(Module):
    """The softmax of the logarithms of probabilities is those probabilities again."""

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, output: Any, target: Any) -> Any:
        return self.loss((output + 1e-30).log(), target)

"""Handing PyTorch's objects to `fit`."""

import zlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from nbtensor.capture.references import MOST_OBJECTS, is_ours, reachable
from nbtensor.core import generator
from nbtensor.graph.dtypes import DType
from nbtensor.nn.module import Module
from nbtensor.pytorch.training.data import Batches, LoaderFeed, converted
from nbtensor.pytorch.training.functions import Keywords, TorchFunction, as_module
from nbtensor.pytorch.training.optimizers import stand_in_for
from nbtensor.pytorch.training.stepping import TorchStepper
from nbtensor.pytorch.translation.module import Source
from nbtensor.training.evaluation.metrics import named_metrics
from nbtensor.training.feeds import Feed
from nbtensor.training.learner import Learner
from nbtensor.training.run import Run, log
from nbtensor.training.strategy import Batching, Strategy

_EVALUATED_ROWS = 256  # of a dataset, at a time

# The next call need not translate again. A translation holds its model, so that cannot be the key.
_SOURCES: WeakKeyDictionary[Any, dict[str, tuple[Any, Source]]] = WeakKeyDictionary()


class TorchStrategy(Strategy):
    """The steps are taken by a `TorchStepper`."""

    def __init__(self) -> None:
        self._stepper: TorchStepper | None = None

    def feed(
        self, data: Any, dtype: DType, batching: Batching, *, resumable: bool, target: bool = True
    ) -> Feed:
        if isinstance(data, Batches):
            return LoaderFeed(data, dtype, resumable=resumable, target=target)
        return super().feed(data, dtype, batching, resumable=resumable, target=target)

    def stepper(
        self,
        learner: Learner,
        feed: Feed,
        compile: bool | str,
        run: Run,
        labels: dict[str, Any],
        threads: int | None,
    ) -> TorchStepper:
        self._stepper = TorchStepper(learner, compile, run, {}, threads)
        if isinstance(feed, LoaderFeed):
            feed.serve(run, self._stepper.tensors())
        return self._stepper

    def call_back(self, function: Callable[[Run], Any], run: Run) -> Any:
        """The user's function may change the rate, the weights, or which of those are frozen."""
        assert self._stepper is not None
        self._stepper.agree()
        try:
            return function(run)
        finally:
            self._stepper.agree()

    def close(self) -> None:
        if self._stepper is not None:
            self._stepper.close()


def fit_pytorch(fit: Callable[..., Run], model: Any, data: Any, **options: Any) -> Run:
    """Call `fit` again, with a stand-in for each of PyTorch's objects."""
    loss, given, callback = options["loss"], options["optimizer"], options["on_evaluation"]
    scheduler = given if isinstance(given, LRScheduler) else None
    optimizer = given.optimizer if scheduler else given
    _check(model, loss, given, optimizer, options)
    found = islice(reachable(callback), MOST_OBJECTS)
    others = [x for x in found if isinstance(x, LRScheduler) and x is not scheduler]
    known = _SOURCES.setdefault(optimizer, {})

    def source(role: str, function: Any) -> Source:
        if role not in known or known[role][0] is not function:
            known[role] = function, Source(as_module(function) if role == "model" else function)
        return known[role][1]

    strategy, keywords = TorchStrategy(), Keywords()
    own = TorchFunction(source("model", model), keywords)
    _warn_of_habits(own._source, optimizer, is_scheduled=bool(scheduler or callback))
    batching = Batching(options["batch_size"], options["shuffle"], options["replacement"])
    keys = keywords if loss is None else None
    data = converted(data, batching, keys)
    options |= {
        "optimizer": stand_in_for(optimizer, scheduler, others),
        "loss": loss and TorchFunction(source("loss", loss)),
        "metrics": {
            name: TorchFunction(source(f"metric {name}", metric)) if callable(metric) else metric
            for name, metric in named_metrics(options["metrics"]).items()
        },
        "validation": converted(
            options["validation"], Batching(_EVALUATED_ROWS, False, False), keys
        ),
        "on_evaluation": callback and partial(strategy.call_back, callback),
        "cluster": strategy,
    }
    with generator.using(generator.Generator(_seed(optimizer))):
        return fit(own, data, **options)


def _seed(optimizer: Any) -> generator.State:
    """`torch.manual_seed` decides our shuffling and dropout too.

    A draw would change a loader's order. The weights tell one call from the next instead.
    """
    params = (x for group in optimizer.param_groups for x in group["params"])
    parts = [torch.get_rng_state(), *(x.detach()[..., :8] if x.ndim else x for x in params)]
    return generator.seeded_by(zlib.crc32(x.numpy(force=True).tobytes()) for x in parts)


def _check(model: Any, loss: Any, given: Any, optimizer: Any, options: dict[str, Any]) -> None:
    if options["step"] is not None or isinstance(given, list | tuple):
        raise TypeError(
            "fit: with PyTorch's objects it takes one optimiser, and no step=. Keep your own loop "
            "and watch it with nbt.live(model=model), or convert with nbt.from_torch."
        )
    if options["cluster"] is not None:
        raise TypeError(
            "fit: a cluster cannot train PyTorch's objects. Leave out cluster=, or write the model "
            "in nbtensor's layers."
        )
    if isinstance(given, ReduceLROnPlateau):
        raise TypeError(
            "fit: ReduceLROnPlateau needs a figure to go by. Pass its optimiser, and "
            "on_evaluation=lambda run: scheduler.step(run.history['val_loss'][-1])."
        )
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"fit: the model is PyTorch's, but optimizer is {given!r:.60}. Pass "
            "torch.optim.AdamW(model.parameters())."
        )
    for name, value, example in (("model", model, "a module"), ("loss", loss, "F.cross_entropy")):
        if isinstance(value, Module) or is_ours(getattr(value, "__module__", None)):
            raise TypeError(
                f"fit: the optimiser is PyTorch's, but the {name} is nbtensor's. Take the model, "
                "the loss and the optimiser from one library."
            )
        if isinstance(value, type) or not (callable(value) or (value is None and name == "loss")):
            raise TypeError(
                f"fit: {name} is {value!r:.60}. Pass a function or an instance, like {example}."
            )
    if isinstance(model, torch.nn.Module):
        held = {x for group in optimizer.param_groups for x in group["params"]}
        if held.isdisjoint(own := list(model.parameters())) and any(x.requires_grad for x in own):
            raise ValueError(
                "fit: the optimiser holds none of the model's parameters. Make a new one from "
                "model.parameters()."
            )


def _warn_of_habits(source: Source, optimizer: Any, *, is_scheduled: bool) -> None:
    layers = source.layers().values()
    moody = [x for x in layers if isinstance(x, _BatchNorm) or (isinstance(x, _DropoutNd) and x.p)]
    if moody and not any(x.training for x in layers if not x._modules):
        log.warning(
            "nbtensor: the model is in eval mode, so it trains with no dropout and with fixed "
            "batch statistics. If that is not meant, call model.train() first."
        )
    if not is_scheduled and "initial_lr" in optimizer.param_groups[0]:
        log.warning(
            "nbtensor: the optimiser has a scheduler, which this run does not advance. For that, "
            "pass optimizer=scheduler (each step) or call it in on_evaluation= (each epoch)."
        )

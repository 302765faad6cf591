"""`fit`: it checks its arguments, and puts together the parts of a run."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np

from nbtensor import hooks
from nbtensor.compiler.precision import uses_bfloat16
from nbtensor.compiler.programs import checked_threads
from nbtensor.core import generator
from nbtensor.data.batching import positive
from nbtensor.data.copying import copy_data
from nbtensor.data.datasets import Labelled
from nbtensor.data.loader import Loader
from nbtensor.data.matching import matched
from nbtensor.graph.errors import DataError
from nbtensor.io.files import PathLike, as_path
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training import stale
from nbtensor.training.background import claim, release
from nbtensor.training.checkpoints import lineage
from nbtensor.training.checkpoints.files import Checkpoint
from nbtensor.training.evaluation.evaluator import Evaluator
from nbtensor.training.evaluation.metrics import named_metrics
from nbtensor.training.feeds import ArrayFeed
from nbtensor.training.learner import Learner, members_of
from nbtensor.training.monitor.examiner import Examiner
from nbtensor.training.monitor.watcher import RECORDER, Plot, Setup
from nbtensor.training.optimizers import needs_closure
from nbtensor.training.predicting import names_in, predictor_of
from nbtensor.training.run import Run
from nbtensor.training.stopping import BestWeights, EarlyStopping
from nbtensor.training.strategy import Batching, Strategy
from nbtensor.training.trainer import Trainer


def fit(
    model: Any,
    data: Any,
    *,
    loss: Callable[..., Any] | None = None,
    optimizer: Optimizer | Sequence[Optimizer],
    step: Callable[..., Any] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = 32,
    shuffle: bool = True,
    replacement: bool = False,
    validation: Any = None,
    metrics: Any = (),
    early_stopping: int | EarlyStopping | None = None,
    on_evaluation: Callable[[Run], Any] | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    compile: bool | Literal["auto"] = "auto",
    live: bool | Literal["auto"] | Plot = "auto",
    pace: float | None = None,
    threads: int | None = None,
    precision: Literal["float32", "bfloat16"] = "float32",
    background: bool = False,
    cluster: Any = None,
    average_every: int = 1,
) -> Run:
    """Train `model`, and return the record of the run.

    Each step computes `loss(model(x), y)` on a batch, differentiates it and calls the optimiser.
    With no `loss`, the model computes its own, and with `step` you write the whole step.

    An interrupt leaves the model at a whole step. If the loss or a weight stops being finite, the
    run ends with the weights from before that step. Afterwards every `.grad` is None.

    The model, the loss, the optimiser and the data may be PyTorch's. The trained weights and the
    optimiser's state are then left in those objects. A scheduler in the optimiser's place is
    advanced after each step.

    Args:
        model: A module, or any function of the inputs. With `step`, also a list or a dict of them,
            of which the first is the one that predicts.
        data: (X, y) or (X1, X2, ..., y) as arrays, DataFrames or lists; a dataset; or an iterable
            of batches. Floats are cast to suit. Memory-mapped arrays are read as they are needed.
            With no `loss`, one array will do, and so will None if the model makes its own data.
        loss: A function of (prediction, target) that gives one value. With none, the model takes
            the whole batch and returns its loss, or a dict with "loss" and other numbers to plot.
        optimizer: It holds the parameters to train. With `step`, also a list of them.
        step: A function of the batch that makes its own backward passes and updates, and returns
            a dict of numbers to plot. A `loss` beside it serves only to evaluate the first model.
        epochs: Passes over the data. One, if neither this nor `steps` is given.
        steps: Batches to train on, in place of `epochs`.
        batch_size: Rows in a batch; None means all. Not used for an iterable of batches.
        shuffle: Take the rows in a new random order each epoch.
        replacement: Draw every row of every batch afresh.
        validation: Held-out data, evaluated after each epoch, or 50 times in a run of `steps`.
        metrics: What to measure then, there and on a sample of the training data: "accuracy",
            "f1", "precision", "recall", "auc", "mae", "mse", "rmse", "r2", or functions of
            (prediction, target). Each is that of all the rows together, not a mean over batches.
        early_stopping: End after this many evaluations with no lower validation loss, and go back
            to the best weights. `nbt.EarlyStopping` has more choices.
        on_evaluation: A function of the run, called after each evaluation, also if there is no
            `validation`. It may steer the run, and return a dict of numbers, images and text.
        checkpoint: A file that the run is saved to as it goes, and resumes from if it exists.
        checkpoint_every: Steps between saves. By default it saves about every ten seconds.
        compile: "auto" compiles if it can, True raises if it cannot, and False runs eagerly.
        live: "auto" shows a dashboard in a notebook and a progress bar in a terminal. True
            shows the bar anywhere else too, and False nothing. `nbt.live(...)` chooses the panels.
        pace: Take at least this many seconds, so that the run can be watched or steered. It is
            ignored if the run is neither shown nor in the background.
        threads: How many share each compiled step. None chooses by its size and the cores.
        precision: With "bfloat16", the steps' matrix products and convolutions round their float32
            operands to that, and add in float32. The weights stay float32, and so does evaluation.
            A machine that cannot says so, and trains in float32.
        background: Return after the first step, and train on a thread, with a copy of the data.
            See `Run` for the controls.
        cluster: A `dask.distributed.Client`, whose workers share each batch. The data may then be
            Dask arrays. `batch_size` is that of the whole batch, and `threads` is for each worker.
        average_every: On a cluster, let each worker take this many steps by itself, and then
            average the weights. It spares a slow link, but no longer equals one process.
    """
    if _is_pytorchs(model, optimizer):
        arguments = dict(locals())
        from nbtensor.pytorch.training.fitting import fit_pytorch

        return fit_pytorch(fit, **arguments)
    _check_parts(model, loss, optimizer, step, on_evaluation)
    _check_options(compile, live, pace)
    if loss is None:
        _check_without_target(data, validation, steps, metrics)
    if epochs is not None and steps is not None:
        raise ValueError(f"fit got both epochs={epochs} and steps={steps}. Give one of them.")
    steps = None if steps is None else positive("steps", steps)
    epochs = None if steps else positive("epochs", 1 if epochs is None else epochs)
    if (epochs or 1) > 1 and isinstance(data, Iterator):
        raise DataError(
            f"epochs={epochs}, but a {type(data).__name__} can be gone through once only. Pass a "
            "list of batches, or nbt.batches(...)."
        )
    path = None if checkpoint is None else as_path(checkpoint, "fit(checkpoint=...)").absolute()
    if checkpoint_every is not None:
        checkpoint_every = positive("checkpoint_every", checkpoint_every)
        if path is None:
            raise ValueError("checkpoint_every needs a file: pass checkpoint='run.safetensors'.")
    if not isinstance(early_stopping, EarlyStopping | None):
        early_stopping = EarlyStopping(positive("early_stopping", early_stopping))
    average_every = positive("average_every", average_every)
    strategy, cluster = (cluster, None) if isinstance(cluster, Strategy) else (Strategy(), cluster)
    if cluster is None and average_every > 1:
        raise ValueError("average_every is for training on a cluster: pass cluster=client too.")
    if cluster is not None:
        if loss is None or step is not None or needs_closure(members_of(optimizer)[0]):
            raise ValueError(
                "fit: a cluster shares out loss(model(x), y) and its gradient, so it needs loss=, "
                "and can take neither step= nor an optimiser that searches. Leave out cluster=."
            )
        if precision == "bfloat16":
            raise ValueError("fit: a cluster trains in float32. Leave out precision= or cluster=.")
        strategy = hooks.find("cluster_training")(cluster, average_every)

    has_data, target = data is not None, loss is not None
    learner = Learner(model, loss, optimizer, step, has_data=has_data, on_evaluation=on_evaluation)
    optimizers, like = learner.optimizers, learner.params[0]
    bfloat16 = uses_bfloat16(precision, like.device)
    _check_kind("data", data)
    _check_kind("validation", validation)
    if target:
        data, validation = _as_pair(data), _as_pair(validation)
    validation = matched(validation, data)
    if not (target or has_data):  # one row stands for each batch
        data, batch_size, shuffle, replacement = np.zeros(1), 1, False, False
    given = data, validation
    if background:
        data, validation = copy_data(
            (data, validation), {x._storage for x in learner.tensors.values()}
        )
    batching = Batching(batch_size, shuffle, replacement)
    rows, validation = (x if target else _without_target(x) for x in (data, validation))
    feed = strategy.feed(rows, like.dtype, batching, resumable=bool(path), target=target)
    validation = strategy.validation(validation, like.dtype)
    if isinstance(feed, ArrayFeed):
        batch_size = feed._order.sizes[0]
    elif isinstance(data, Loader):
        batch_size = data._order[0]
    evaluator = Evaluator(learner, feed, validation, named_metrics(metrics), batch_size)
    run = Run(
        history={name: [] for name in ["loss"] * (step is None) + evaluator.names},
        total_steps=steps or (feed.per_epoch and epochs and feed.per_epoch * epochs),
        lr=learner.optimizer.lr,
        background=bool(background),
    )
    run._per_step = ["loss"] if target and step is None else []  # else the first step tells
    labelled = {"y": feed.columns, "The validation data's y": evaluator.columns}
    labels = {name: columns[-1] for name, columns in labelled.items() if columns}
    if recorder := RECORDER.get():
        recorder.use_parameters(learner.params)
        if path:
            recorder.use_checkpoint(path.resolve())
    threads = checked_threads(threads) or (recorder.threads if recorder else None)
    is_open = on_evaluation is not None or (validation is not None and not target)
    measured = None if is_open else evaluator.names
    best = BestWeights(early_stopping, measured, learner, run) if early_stopping else None

    columns, classes = names_in(data)
    held_out = evaluator.columns or validation
    run._examiner = examiner = Examiner(learner, feed, held_out, columns, classes, given)

    claim(run, learner.params, path)
    resources = ExitStack()  # the trainer closes it, perhaps on another thread
    resources.callback(release, run)
    resources.callback(strategy.close)
    with generator.using(generator.split()) if background else nullcontext():
        try:
            stepper = strategy.stepper(learner, feed, compile, run, labels, threads)
            stepper.bfloat16 = bfloat16
            parts = learner, feed, evaluator, run, best
            file = Checkpoint(path, checkpoint_every, *parts) if path else None
            trainer = Trainer(
                run, learner, feed, stepper, evaluator, epochs, best, file, resources, examiner
            )
            if file:
                file.open(trainer.is_at_end)
            if trainer.has_steps_left():
                for each in optimizers:
                    stale.check_schedule(each)
            watcher = hooks.find("watcher")(live) if live and not recorder else None
            preview = evaluator.preview(classes) if watcher else None
            run.pace = pace if pace and (watcher or background) else None
            if recorder:
                restores = bool(early_stopping and early_stopping.restore_best)
                watcher = recorder.watcher(restores_best=restores)
            count = sum(param.size for param in learner.params)
            health = partial(examiner.read, run)
            setup = Setup(
                repr(optimizers), str(like.device), count, preview, health, examiner.read_from
            )
        except BaseException:
            resources.close()
            raise
        lineage.note_training(learner, run.total_steps or epochs or 1)
        trainer.train(watcher, setup)
    # Only now has an iterable given a batch.
    run._predictor = predictor_of(learner, data, feed.sample())
    return run


def _is_pytorchs(model: Any, optimizer: Any) -> bool:
    parts = (*members_of(model), *members_of(optimizer))
    return any(base.__module__.startswith("torch.") for x in parts for base in type(x).__mro__)


def _check_parts(model: Any, loss: Any, optimizer: Any, step: Any, on_evaluation: Any) -> None:
    models, optimizers = members_of(model), members_of(optimizer)
    for name, given, members in (("model", model, models), ("optimizer", optimizer, optimizers)):
        if len(members) > 1 and step is None:
            raise TypeError(
                f"fit: {name} is a {type(given).__name__} of {len(members)}. To train with "
                "several, write the step yourself, and pass it as step=."
            )
    functions = [("model", each, "a module") for each in models or [model]]
    if loss is not None:
        functions.append(("loss", loss, "nn.mse_loss"))
    for name, value, example in functions:
        if isinstance(value, type) or not callable(value):
            raise TypeError(
                f"fit: {name} is {value!r}. Pass a function or an instance, like {example}."
            )
    for name, value, argument in (("step", step, "batch"), ("on_evaluation", on_evaluation, "run")):
        if not (value is None or callable(value)):
            raise TypeError(f"fit: {name} is {value!r:.60}. Pass a function of the {argument}.")
    for each in optimizers or [optimizer]:
        if not isinstance(each, Optimizer):
            raise TypeError(f"fit: optimizer is {each!r}. Pass optim.Adam(model.parameters()).")
    if len(set(optimizers)) < len(optimizers):
        raise ValueError("fit: optimizer holds the same optimiser twice. List each once.")


def _check_without_target(data: Any, validation: Any, steps: int | None, metrics: Any) -> None:
    if metrics:
        raise ValueError(
            f"fit: metrics={metrics!r:.60} compare predictions with targets, so they need loss=. "
            "With none, return each figure in the dict of the model or the step."
        )
    if data is None and steps is None:
        raise ValueError("fit: with data=None there are no epochs. Say how many steps= to take.")
    if data is None and validation is not None:
        raise ValueError(
            "fit: with data=None the model takes no batch, so it cannot take the validation data. "
            "Measure it in on_evaluation=."
        )


def _check_options(compile: Any, live: Any, pace: Any) -> None:
    if not (isinstance(compile, bool) or compile == "auto"):
        raise ValueError(f"fit: compile is {compile!r}. Choose 'auto', True or False.")
    if not (isinstance(live, bool | Plot) or live == "auto"):
        raise ValueError(f"fit: live is {live!r}. Choose 'auto', True, False or nbt.live(...).")
    if pace is not None and not (isinstance(pace, Real) and 0 <= float(pace) < math.inf):
        raise ValueError(f"fit: pace is {pace!r}. Give a number of seconds, or None.")


def _check_kind(name: str, data: Any) -> None:
    """Text and dicts are iterable, and would be taken for batches."""
    if isinstance(data, str | os.PathLike):
        raise DataError(
            f"fit: {name} is the path {os.fspath(data)!r:.200}. Read it first, as with "
            "nbt.read_table(path, target='label')."
        )
    if isinstance(data, Mapping):
        raise DataError(
            f"fit: {name} is a dict with the keys {list(data)!s:.200}. Pass its arrays as (X, y)."
        )


def _without_target(data: Any) -> Any:
    """A table that was read with no target has None for its y."""
    return data.X if isinstance(data, Labelled) and data.y is None else data


def _as_pair(data: Any) -> Any:
    """[X, y] as (X, y), where y is a list of numbers or of rows, and so cannot be a batch."""
    if isinstance(data, list) and len(data) == 2 and isinstance(y := data[1], list) and y:
        rows = isinstance(y[0], list) and len({len(r) for r in y if isinstance(r, list)}) == 1
        if isinstance(y[0], Real | str) or (rows and len(y) > 2):
            return tuple(data)
    return data

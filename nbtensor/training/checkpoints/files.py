"""A run in one file, from which it carries on as if it had never been broken off.

The file is safetensors. Arrays are in the groups "model", "other", "best", "optimizer", "sample",
"state", "gradient" and "run", and all else is JSON in the metadata. docs/saving.md describes it.
"""

import json
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nbtensor.capture.undo import StateDictBackup, global_generators, overwrite, restoring
from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.data.checks import Columns
from nbtensor.graph.devices import CPU, move
from nbtensor.io.files import FileError, remove_leftovers, scratch_beside
from nbtensor.io.saving import read_nest, write_nest
from nbtensor.training import randomness
from nbtensor.training.checkpoints import computation, digests, lineage
from nbtensor.training.checkpoints.python_state import PythonState
from nbtensor.training.evaluation.evaluator import Evaluator
from nbtensor.training.feeds import DataChangedError, Feed
from nbtensor.training.learner import Learner
from nbtensor.training.optimizers import own_name
from nbtensor.training.run import Change, Run
from nbtensor.training.stopping import BestWeights

VERSION = "2"
_VERSION_KEY, _RECORD_KEY, _SUM_KEY = "nbtensor.checkpoint", "nbtensor.run", "nbtensor.crc32"

_SECONDS = 10.0  # between saves
_MOST_SHARE = 0.02  # of the run's time, for saving
_MOST_LISTED = 6
_WAY_OUT = "The file is untouched. Give checkpoint= another path, or delete it to start afresh."
_WEIGHTS_ALONE = "For its weights alone, use model.load_state_dict(nbt.load(path)['model'])"
_OTHER_DATA = "the training data has changed"

Groups = dict[str, dict[str, Any]]  # of arrays
Position = dict[str, Any]  # in the data and in the random numbers


class Checkpoint:
    def __init__(
        self,
        path: Path,
        every: int | None,
        learner: Learner,
        feed: Feed,
        evaluator: Evaluator,
        run: Run,
        best: BestWeights | None,
    ) -> None:
        self.path, self.every = path, every
        self._learner, self._feed, self._run, self._best = learner, feed, run, best
        self._given = _settings(learner.optimizers.state_dict())  # by the user's code
        self._planned = sorted(run.history)  # the names that are known before the first step
        self._gradients: list[tuple[Tensor, Any, int]] = []  # loaded, for `restore_gradients`
        self._saved = self._progress()
        self._due = time.monotonic() + _SECONDS
        self._evaluator, self._state = evaluator, PythonState(learner)
        if self._state.iterators:
            raise ValueError(
                f"fit: {self._state.iterators[0]} is an iterator, whose position no checkpoint can "
                "hold, so the run could not resume. Count in an attribute and index with that, or "
                "leave out checkpoint=."
            )
        # Taken now, as a cluster may be gone when the last save is made.
        self._checksums = {"data": feed.checksum(), "validation": self._validation_checksum()}
        self._rows = feed.example() if feed.columns else None
        self.origin = lineage.new_origin(learner)
        self._header = _header(path)

    # Saving

    def position(self) -> Position:
        return {"data": self._feed.position(), "random": randomness.get_state()}

    def save_if_due(self) -> None:
        if self._run.steps % self.every == 0 if self.every else time.monotonic() >= self._due:
            self.save()

    def save(self, position: Position | None = None) -> None:
        """`position` is for when the data has been read ahead of the steps."""
        learner, run, best, start = self._learner, self._run, self._best, time.monotonic()
        if self._progress() == self._saved or not run.steps:
            return
        learner.refresh()
        optimizer = learner.optimizers.state_dict()
        # The user's data stays out of the file, unless a metric could not be repeated without it.
        measured = any(not name.startswith("val_") for name in self._evaluator.names)
        sample = self._feed.sample() if measured and not self._feed.columns else []
        history = {
            f"history.{n}": np.array(values) for n, values in enumerate(run.history.values())
        }
        state: dict[str, Any] = {}
        changed = self._state.save(state)
        # A step of the user's own may add up gradients over several batches.
        waiting = {n: x._storage for n, x in learner.tensors.items() if x._storage.fresh}
        waiting = waiting if learner.step else {}
        groups = {
            "gradient": _arrays({n: x.grad for n, x in waiting.items() if x.grad is not None}),
            "state": state,
            "model": _arrays(learner.weights),
            "other": _arrays(learner.others),
            "best": {name: move(x, CPU) for name, x in best.weights.items()} if best else {},
            "optimizer": _arrays(optimizer),
            "sample": {
                f"{b}.{c}": x for b, batch in enumerate(sample) for c, x in enumerate(batch)
            },
            "run": history | {"evaluated_at": np.array(run.evaluated_at, np.int64)},
        }
        record = {
            **self._identity(),
            **(position or self.position()),
            "checksums": self._checksums,
            "computation": computation.measure(learner, self._example()),
            "state": changed,
            "origin": self.origin,
            "history": list(run.history),
            "per_step": run._per_step,
            "own_steps": run._own_steps,
            "fresh": {name: storage.fresh for name, storage in waiting.items()},
            "seconds": run.seconds,
            "changes": run.changes,
            "first_lr": run._first_lr,
            "given": self._given,
            "best": best and {"criterion": best.criterion, "step": run.best_step},
        }
        text = json.dumps(record, default=lambda x: x.tolist(), separators=(",", ":"))
        groups = {name: group for name, group in groups.items() if group}
        metadata = {_VERSION_KEY: VERSION, _RECORD_KEY: text, _SUM_KEY: _checksum(groups, text)}
        if _header(self.path) not in (self._header, None):
            raise self._refusal("has been written by another process during this run")
        with interrupts_deferred():
            write_nest(self.path, groups, metadata)
            self._header = _header(self.path)
        self._saved, now = self._progress(), time.monotonic()
        self._due = now + max(_SECONDS, (now - start) / _MOST_SHARE)

    def _progress(self) -> tuple[int, ...]:
        run = self._run
        return run.steps, len(run.evaluated_at), len(run.changes), self._feed.epochs

    def _example(self) -> Columns:
        return self._rows or self._feed.example()

    def _validation_checksum(self) -> int:
        dtype = self._learner.optimizer.params[0].dtype
        with self._learner.dry_run():
            return digests.total(digests.of_rows(x, dtype) for x in self._evaluator.held_out())

    def _identity(self) -> dict[str, Any]:
        """What must be the same for a run to be the same one."""
        learner = self._learner
        names = {id(tensor): name for name, tensor in reversed(learner.tensors.items())}
        return {
            "layers": {name: type(module).__name__ for name, module in learner.modules.items()},
            "trained": [names[id(p)] for each in learner.optimizers for p in each.params],
            "setup": {
                "the optimiser": " and ".join(type(x).__name__ for x in learner.optimizers),
                "the loss": learner.loss_name,
                "what is measured": self._planned,
                **self._feed.describe(),
            },
        }

    # Resuming

    def open(self, is_at_end: Callable[[], bool]) -> None:
        """Resume, if there is a file. If it does not fit, raise, with nothing changed."""
        found = self._read() if self.path.exists() else None
        if found:
            self._check(*found)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_beside(self.path):  # better to learn now than after an hour that it is locked
            pass
        if found:
            with self._undone_on_error():
                self._load_training(*found)
                self._load_run(*found)
                if is_at_end():
                    self._check_settings(found[1]["given"])
        remove_leftovers(self.path)

    def restore_gradients(self) -> None:
        """Those that were waiting to be added to when the run was saved."""
        while self._gradients:
            tensor, values, fresh = self._gradients.pop()
            grad = None if values is None else wrap(move(np.array(values), tensor.device))
            tensor._storage.grad, tensor._storage.fresh = grad, fresh

    def _read(self) -> tuple[Groups, dict[str, Any]]:
        try:
            groups, metadata = read_nest(self.path)
        except FileError as error:
            raise FileError(f"The checkpoint {error} {_WAY_OUT}") from None
        version, text = metadata.get(_VERSION_KEY), metadata.get(_RECORD_KEY, "")
        if version is None:
            raise self._refusal("holds tensors but no run, so it is for nbt.load")
        if version not in ("1", VERSION):
            raise self._refusal(
                f"has format version {version[:20]}, but this nbtensor reads up to {VERSION}"
            )
        try:
            if metadata[_SUM_KEY] == _checksum(groups, text):
                # Version 1 does not say what the model had been through.
                origin = {"id": metadata[_SUM_KEY], "values": {}, "training": {}}
                return groups, {"origin": origin, "checksums": {}, "state": []} | json.loads(text)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        raise self._refusal("is damaged: its contents do not match its checksum")

    def _check(self, groups: Groups, record: dict[str, Any]) -> None:
        mine = json.loads(json.dumps(self._identity()))
        saved = {**groups.get("model", {}), **groups.get("other", {})}
        faults = _differences(_described(saved), _described(self._learner.tensors))
        faults += _differences(
            *(
                {f"layer {n}" if n else "the model": k for n, k in x["layers"].items()}
                for x in (record, mine)
            )
        )
        if faults:
            raise self._refusal(f"is of another model: {_listed(faults)}")
        faults = _differences(record["setup"], mine["setup"])
        if record["trained"] != mine["trained"]:
            faults.append("the optimiser holds other parameters, or has them in another order")
        for name in lineage.constants(self._learner, record["origin"], saved):
            now = move(self._learner.others[name]._data, CPU)
            if not np.allclose(saved[name], now, atol=1e-6, equal_nan=True):
                faults.append(f"{name} has other values")
        checksums = record["checksums"].get("data"), self._checksums["data"]
        if not faults and None not in checksums and checksums[0] != checksums[1]:
            faults.append(_OTHER_DATA)
        if faults:
            raise self._refusal(f"is of another run: {_listed(faults)}. {_WEIGHTS_ALONE}")
        if lost := lineage.at_risk(
            self._learner, record["origin"], [saved, groups.get("best", {})]
        ):
            raise self._refusal(
                f"would roll the model back: {', '.join(lost[:_MOST_LISTED])} "
                f"{'has' if len(lost) == 1 else 'have'} been trained or changed outside that run. "
                "To go back to it all the same, build the model and its optimiser again"
            )

    def _check_settings(self, before: dict[str, Any]) -> None:
        """With no step left to take, an edited setting would pass for the cause of old results."""
        edited = [name for name, value in before.items() if self._given.get(name) != value]
        if edited:
            names = [name.replace("setting.", "", 1) for name in edited]
            raise self._refusal(
                f"holds a run that ended with another {_listed(names)}. To train on with the new "
                "settings, ask for more epochs or steps"
            )

    def _undone_on_error(self) -> AbstractContextManager[None]:
        """Some differences show only once the checkpoint's weights are in place."""
        learner = self._learner
        things = [*learner.tensors.values(), StateDictBackup(learner.optimizers), self._state]
        return restoring([*things, *global_generators()], only_on_error=True)

    @contextmanager
    def _other_model(self) -> Iterator[None]:
        with restoring(params := self._learner.params):
            for param in params:
                overwrite(param, np.zeros(param.shape, param.dtype))
            yield

    def _load_training(self, groups: Groups, record: dict[str, Any]) -> None:
        """All that the next step depends on."""
        learner = self._learner
        saved = _settings(groups["optimizer"])
        settings, given = self._merged(saved, record["given"])
        state = {name: x for name, x in groups["optimizer"].items() if name not in saved}
        try:
            learner.optimizers.load_state_dict(state | settings)
        except ValueError as error:
            raise self._refusal(f"is of another optimiser ({error})") from None
        self._given, self.origin = given, record["origin"]
        for name, value in {**groups.get("model", {}), **groups.get("other", {})}.items():
            overwrite(learner.tensors[name], value)
        sample: dict[int, list[Any]] = {}
        parts = groups.get("sample", {})
        for batch, column in sorted(tuple(map(int, name.split("."))) for name in parts):
            sample.setdefault(batch, []).append(parts[f"{batch}.{column}"])
        try:
            self._feed.seek(record["data"], list(sample.values()), self._other_model)
        except DataChangedError:
            raise self._refusal(f"is of another run: {_OTHER_DATA}. {_WEIGHTS_ALONE}") from None
        self._state.load(record["state"], groups.get("state", {}))
        randomness.set_state(record["random"])
        if "computation" in record:
            if faults := computation.differences(record["computation"], learner, self._example()):
                raise self._refusal(
                    f"is of another computation. With the same weights and rows, "
                    f"{_listed(faults)}. {_WEIGHTS_ALONE}"
                )
            randomness.set_state(record["random"])

    def _load_run(self, groups: Groups, record: dict[str, Any]) -> None:
        learner, run, best = self._learner, self._run, self._best
        run.history.clear()
        for number, name in enumerate(record["history"]):
            run.history[name] = groups["run"][f"history.{number}"].tolist()
        run._per_step, run._own_steps = (
            record.get("per_step", ["loss"]),
            record.get("own_steps", {}),
        )
        for name, fresh in record.get("fresh", {}).items():
            values = groups.get("gradient", {}).get(name)
            self._gradients.append((learner.tensors[name], values, fresh))
        run.evaluated_at += groups["run"]["evaluated_at"].tolist()
        run.changes += [Change(*change) for change in record["changes"]]
        run.steps = run.resumed_at = len(run.history[run._per_step[0]])
        run.seconds, run._first_lr = record["seconds"], record["first_lr"]
        run.lr = learner.optimizer.lr
        if run.lr != _settings(groups["optimizer"]).get("setting.lr"):
            run.changes.append(Change(run.steps, "lr", run.lr))
        if best and record["best"] and record["best"]["criterion"] == best.criterion:
            run.best_step, best.weights = record["best"]["step"], groups.get("best", {})
        self._saved = self._progress()
        now = self._checksums["validation"]
        # Data that is different at each reading is not new.
        if record["checksums"].get("validation", now) != now == self._validation_checksum():
            self._forget_scores()

    def _forget_scores(self) -> None:
        """Those on other validation data stay in the history, but are no longer to be beaten."""
        run = self._run
        run.changes.append(Change(run.steps, "new validation"))
        run.best_step = None
        if self._best:
            self._best.weights = {}
        for optimizer in self._learner.optimizers:
            optimizer._plateau.fill(0)
        run._undo_evaluation()  # so that it is made again

    def _merged(
        self, saved: dict[str, Any], given: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings to go on with, and those to count as given.

        A setting that the code gives as it did before keeps the value that it was steered to. One
        that has been edited since is meant to change.
        """
        now = self._given
        # Version 1 left out a setting that was None.
        given = {name: list(b"null") for name in saved.keys() & now.keys()} | given
        edited = {n for n in now | given if now.get(n) not in (given.get(n), saved.get(n))}

        def with_edits(old: dict[str, Any]) -> dict[str, Any]:
            kept = {name: value for name, value in old.items() if name not in edited}
            return kept | {name: value for name, value in now.items() if name in edited}

        return with_edits(saved), with_edits(given)

    def _refusal(self, words: str) -> FileError:
        return FileError(f"The checkpoint {self.path} {words}. {_WAY_OUT}")


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: move(x._values("is saved"), CPU) for name, x in tensors.items()}


def _settings(state: Mapping[str, Any]) -> dict[str, Any]:
    kinds = "setting.", "group."
    return {name: x.tolist() for name, x in state.items() if own_name(name).startswith(kinds)}


def _checksum(groups: Groups, text: str) -> str:
    total = zlib.crc32(text.encode())
    for group in sorted(groups):
        for name, array in sorted(groups[group].items()):
            total = zlib.crc32(f"{group}/{name}".encode(), total)
            total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _header(path: Path) -> int | None:
    """It holds the checksum, and so tells one save from another. None if there is no file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return zlib.crc32(file.read(min(int.from_bytes(file.read(8), "little"), 100_000_000)))


def _described(arrays: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"{x.dtype} {x.shape}" for name, x in arrays.items()}


def _differences(there: Mapping[str, Any], here: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is {there.get(name, 'missing')} there but {here.get(name, 'missing')} here"
        for name in {**here, **there}
        if there.get(name) != here.get(name)
    ]


def _listed(faults: list[str]) -> str:
    more = f"; and {len(faults) - _MOST_LISTED} more" if len(faults) > _MOST_LISTED else ""
    return "; ".join(faults[:_MOST_LISTED]) + more

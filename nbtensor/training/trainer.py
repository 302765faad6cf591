"""The loop of `fit`: short chunks of steps, between which it evaluates, saves and is steered."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.core.modes import Switch
from nbtensor.graph.errors import ClusterError
from nbtensor.graph.precision import in_bfloat16
from nbtensor.training import background, plateaus
from nbtensor.training.callback import call_back
from nbtensor.training.checkpoints import lineage
from nbtensor.training.checkpoints.files import Checkpoint, Position
from nbtensor.training.divergence import DivergenceCheck
from nbtensor.training.evaluation.evaluator import Evaluator
from nbtensor.training.feeds import ArrayFeed, Feed
from nbtensor.training.learner import Learner
from nbtensor.training.monitor.controls import StopAsked
from nbtensor.training.monitor.examiner import Examiner
from nbtensor.training.monitor.steering import Steering
from nbtensor.training.monitor.watcher import RECORDER, Setup, Watcher
from nbtensor.training.run import Change, Run, Status, log
from nbtensor.training.shared_arrays import LossArrays
from nbtensor.training.stepping import Stepper
from nbtensor.training.stopping import BestWeights

_CHUNK_SECONDS = 0.06  # long enough to hide moving the state in and out, short enough to answer
_UNWATCHED = 4  # times as long, if there is no one to answer but an interrupt
_OVER_MOVING = 15  # times as long as a large model takes to move its state, if that is longer
_LONGEST_CHUNK = 0.36  # seconds
_MOST_GROWTH = 16  # from one chunk to the next
_EVALUATIONS = 50  # in a run that is measured in steps


class Trainer:
    """Takes a run to its end, and then closes `resources`."""

    def __init__(
        self,
        run: Run,
        learner: Learner,
        feed: Feed,
        stepper: Stepper,
        evaluator: Evaluator,
        epochs: int | None,
        best: BestWeights | None,
        checkpoint: Checkpoint | None,
        resources: ExitStack,
        examiner: Examiner,
    ) -> None:
        self._run, self._learner, self._feed, self._stepper = run, learner, feed, stepper
        self._evaluator, self._epochs, self._examiner = evaluator, epochs, examiner
        self._divergence = DivergenceCheck(learner, stepper, run)
        self._steering = Steering(run, *learner.optimizers)
        self._best, self._checkpoint, self._resources = best, checkpoint, resources
        self._every: int | None = None  # steps between evaluations; None means at an epoch's end
        self._evaluates = evaluator.has_work or learner.on_evaluation is not None
        self._evaluates |= bool(plateaus.watching(learner.optimizers))
        if self._evaluates and epochs is None:
            self._every = -(-(run.total_steps or 1) // _EVALUATIONS)
        elif self._evaluates and isinstance(feed, ArrayFeed):
            self._every = feed.per_epoch
        self._evaluation: Iterator[dict[str, float] | None] | None = None  # that is under way
        self._loss_arrays = LossArrays(learner, run) if run.background else None
        self._chunk_steps = 1  # steps in the next chunk
        self._position: Position | None = None  # of the last step, while the data is ahead of it
        self._was_stopped = False  # while a chunk waited for a cluster
        self._midway = False  # through a chunk, so that there is no state to save

    def train(self, watcher: Watcher | None, setup: Setup) -> None:
        """To the end or, in the background, until the thread has taken over."""
        run = self._run
        run._controls.thread = threading.current_thread()
        with self._ending_on_error():
            self._learner.forget_gradients()  # one left from before must not be taken for fresh
            if self._checkpoint:
                self._checkpoint.restore_gradients()
                self._steering.on_pause = self._checkpoint.save
            self._examiner.begin(run)
            run._is_compiling = self._stepper.compiles and self.has_steps_left()
            if watcher:
                self._steering.watcher = watcher
                self._stepper.before_compiling(self._announce_compiling)
                watcher.start(run, setup)
            self._steering.restart_clock()
            if run.resumed_at and not self.has_steps_left():
                log.warning(
                    "nbtensor: the checkpoint holds a run that ended at step %s, so nothing is "
                    "left to train. Ask for more epochs or steps, or delete it to start afresh.",
                    f"{run.steps:,}",
                )
            elif run.background and not self._is_time_to_evaluate():
                # Mistakes are raised here, in their cell, and tracing has Python to itself.
                self._take_chunk()
            if self._loss_arrays:  # the run is in the background
                self._loss_arrays.forget_changed()  # what the first step changed is the loss's own
                return background.start(run, self._train_to_end)
        self._train_to_end()

    def _train_to_end(self) -> None:
        with self._ending_on_error():
            status = self._loop()
            if self._loss_arrays:
                self._loss_arrays.warn_of_changes(now=True)
            if self._checkpoint and status != "diverged":
                self._checkpoint.save(self._position)
            kept = "from before that step"
            if self._best and self._best.restore():
                kept = f"of the best evaluation, at step {self._run.best_step:,},"
            if self._run.fault:
                self._run.fault += f" The weights {kept} are kept."
        if self._run.fault and not RECORDER.get():  # a sweep has it in its table
            log.warning("nbtensor: training stopped. %s", self._run.fault)
        self._end(status)

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        run = self._run
        try:
            with Switch(recording=False, keep=False, frame=None, evaluating=False):
                yield
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            cut_off = interrupted or isinstance(error, ClusterError)  # the state itself is sound
            if isinstance(error, ClusterError) and run.steps and not self._midway:
                error.args = (f"{error} The model has its weights from step {run.steps:,}.",)
            if not interrupted:
                run.fault = f"After {run.steps:,} steps, {type(error).__name__}: {error}"
            if run.background:
                run._controls.error = error
            try:
                if cut_off and self._checkpoint and not self._midway:
                    self._checkpoint.save(self._position)
            finally:
                self._end("interrupted" if interrupted else "failed")
            raise

    def _end(self, status: Status) -> None:
        run = self._run
        try:
            with self._resources:  # they go last, as the watcher may need rows from a cluster
                run.status = status
                self._stepper.forget_compiled()  # before the weights are copied once more
                self._learner.forget_gradients()  # compiled steps leave none either
                if self._checkpoint:
                    lineage.note_end(self._learner, self._checkpoint.origin)
                self._examiner.end(run)
                if self._steering.watcher:
                    self._steering.watcher.finish(run)
                self._examiner.release(run)
        finally:
            run._controls.end()

    def _loop(self) -> Status:
        run = self._run
        while not (run.fault or self._was_stopped):
            due = self._is_time_to_evaluate()
            if not due and self._is_out_of_patience() and not self._is_done():
                if not run.changes or run.changes[-1] != (run.steps, "early_stop", run.best_step):
                    run.changes.append(Change(run.steps, "early_stop", run.best_step))
                return "stopped"
            if not due and self._is_done():
                self._steering.keep_pace()
                return "finished"
            if not self._steering.may_go_on():
                return "stopped"
            if not due:
                self._take_chunk()
            if self._was_stopped:
                break
            if not run.fault and self._is_time_to_evaluate():
                self._evaluate_a_little()
            if not run.fault:
                self._examiner.update(run)
                self._steering.report()
                if self._loss_arrays:
                    self._loss_arrays.warn_of_changes()
                if self._checkpoint and not self._evaluation:
                    self._checkpoint.save_if_due()
        if self._was_stopped:
            self._steering.obey()
            return "stopped"
        return "diverged"

    def has_steps_left(self) -> bool:
        return not (self._is_done() or self._is_out_of_patience())

    def is_at_end(self) -> bool:
        """No step is left, and no later stage of the program has taken the run past its end."""
        if self._epochs:
            is_past = self._feed.epochs > self._epochs
        else:
            is_past = self._run.steps > (self._run.total_steps or 0)
        return not (is_past or self.has_steps_left())

    def _is_done(self) -> bool:
        if self._epochs:
            return self._feed.epochs >= self._epochs
        return self._run.steps >= (self._run.total_steps or 0)

    def _is_out_of_patience(self) -> bool:
        return self._best is not None and self._best.is_out_of_patience()

    def _take_chunk(self) -> None:
        run = self._run
        start, compiling, before = time.perf_counter(), run.compile_seconds, run.steps
        self._position = self._checkpoint.position() if self._checkpoint else None
        if chunk := self._feed.take(min(self._limits())):
            self._examiner.batch_size = self._examiner.batch_size or chunk.sizes[0]
            try:
                with in_bfloat16(self._stepper.bfloat16):
                    loop = self._stepper.prepare(chunk)
            except StopAsked:
                self._was_stopped = True
                return
            finally:
                run._is_compiling = False
            start += run.compile_seconds - compiling
            with interrupts_deferred(), self._examiner.around_chunk(run):
                self._midway, self._position = True, None
                with in_bfloat16(self._stepper.bfloat16):
                    run.fault = self._divergence.take(chunk, loop)
                self._midway = run.fault is not None
            self._steering.took(run.steps - before)
            elapsed = time.perf_counter() - start
            watched = self._steering.watcher or run.background
            moving = loop.moving_seconds if loop else 0.0
            seconds = min(max(_CHUNK_SECONDS, moving * _OVER_MOVING), _LONGEST_CHUNK)
            seconds *= 1 if watched else _UNWATCHED
            rate = (run.steps - before) / max(elapsed - moving, 1e-9)
            self._chunk_steps = max(1, min(int(rate * seconds), self._chunk_steps * _MOST_GROWTH))
        self._position = None
        run.seconds += time.perf_counter() - start

    def _announce_compiling(self) -> None:
        if not self._run._is_compiling:
            self._run._is_compiling = True
            self._steering.report()

    def _limits(self) -> Iterator[int]:
        """The most steps that the next chunk may have, for one reason or another."""
        run = self._run
        yield max((run.total_steps or 1) - run.steps, 1)
        for every in (self._every, self._checkpoint and self._checkpoint.every):
            if every:
                yield every - run.steps % every
        if stride := self._stepper.stride:  # the result depends on it, so no clock or view may
            yield stride - run.steps % stride
            yield self._steering.owed() or stride
        else:
            yield self._chunk_steps
            yield from self._steering.limits()
            yield from self._examiner.limit(run)

    def _is_time_to_evaluate(self) -> bool:
        run = self._run
        if not self._evaluates or run.steps == (run.evaluated_at or [0])[-1]:
            return False
        if self._every is None:
            return self._feed.between_epochs
        return run.steps % self._every == 0 or run.steps == run.total_steps

    def _evaluate_a_little(self) -> None:
        """A long evaluation is made in pieces, so that the controls still answer."""
        run, start = self._run, time.perf_counter()
        self._evaluation = self._evaluation or self._evaluator.evaluate(
            _CHUNK_SECONDS, run._per_step
        )
        if (values := next(self._evaluation)) is not None:
            self._evaluation = None
            self._conclude(values)
        run.seconds += time.perf_counter() - start

    def _conclude(self, values: dict[str, float]) -> None:
        """An evaluation that is cut short leaves no mark, so that a resumed run makes it again."""
        run, is_whole = self._run, False
        try:
            run.evaluated_at.append(run.steps)
            run._add_values(values)
            if function := self._learner.on_evaluation:
                call_back(function, run)
            with interrupts_deferred():
                if self._best:
                    self._best.consider()
                plateaus.observe(self._learner.optimizers, run)
                self._steering.note_rate()
                if function:
                    self._steering.obey()  # what it asked for belongs in the next checkpoint
                is_whole = True
        finally:
            if not is_whole:
                run._undo_evaluation()

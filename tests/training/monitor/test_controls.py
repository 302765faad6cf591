"""Steering a run, from a watcher and from another thread."""

import contextvars
import copy
import itertools
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from training.problems import Spy, assert_same_run, blobs, classifier, train

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.compiler import loop
from nbtensor.training import trainer
from nbtensor.training.monitor import controls, steering

either_way = pytest.mark.parametrize("compile", [True, False])
X, y = blobs()
FOREVER = 10**9


@pytest.fixture
def start():
    """Starts runs in the background, and ends them after the test."""
    runs = []

    def start(**options):
        runs.append(train(**{"steps": FOREVER, "background": True, **options}))
        return runs[-1]

    yield start
    for run, _ in runs:
        run.stop(wait=True)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only while the run sleeps."""
    now = [0.0]

    def sleep(self, seconds):
        now[0] += 0 if self.requests else seconds + 1e-9

    monkeypatch.setattr(steering, "perf_counter", lambda: now[0])
    monkeypatch.setattr(controls.Controls, "sleep", sleep)
    return now


@either_way
def test_pause_step_resume_and_stop_change_nothing_but_the_end(start, compile):
    run, model = start(compile=compile)
    run.pause(wait=True)
    paused = run.steps
    with pytest.raises(TimeoutError, match=f"paused, at step {paused}"):
        run.wait(0.06)
    run.step(wait=True)
    run.step(7, wait=True)
    assert (run.status, run.steps, run.ended) == ("paused", paused + 8, False)
    run.resume(wait=True)
    assert run.status == "running"
    run.stop()
    assert run.wait() is run and (run.status, run.ended, run.background) == ("stopped", True, True)
    assert run.changes == [
        (paused, "pause", None),
        (paused, "step", 1),
        (paused + 1, "step", 7),
        (paused + 8, "resume", None),
        (run.steps, "stop", None),
    ]
    assert_same_run((run, model), train(steps=run.steps, compile=compile), 0)


@either_way
def test_a_new_rate_holds_from_its_step_with_no_recompiling(monkeypatch, compile):
    def react(run):
        monkeypatch.setattr(loop, "capture_steps", None)
        if run.steps == 10:
            run.set(lr=0.5)

    nbt.random.seed(0)
    model = classifier()
    optimizer = optim.Adam(model.parameters(), 0.05)
    options = {"loss": nn.cross_entropy, "optimizer": optimizer, "batch_size": 10}
    first = nbt.fit(model, (X, y), steps=10, compile=compile, live=False, **options)
    optimizer.lr = 0.5
    second = nbt.fit(model, (X, y), steps=10, compile=compile, live=False, **options)

    Spy(monkeypatch, react).frames = 2
    run, _ = train(steps=20, batch_size=10, compile=compile, live=True)
    assert (run.changes, run.lr, run.backend) == ([(10, "lr", 0.5)], 0.5, first.backend)
    assert run.history["loss"] == first.history["loss"] + second.history["loss"]
    assert run.to_dataframe()["lr"].tolist() == [0.05] * 10 + [0.5] * 10


def test_groups_keep_their_proportion_even_through_zero(start):
    made = []

    def rule(params, lr):
        made.append(optim.SGD([{"params": params[:2], "lr": lr / 10}, {"params": params[2:]}], lr))
        return made[0]

    run, _ = start(rule=rule)
    for lr in (0, 0.02):
        run.set(lr=lr, wait=True)
        assert [group["lr"] for group in made[0].param_groups] == pytest.approx([lr / 10, lr])


def test_pace_spreads_a_shown_run_over_frames(monkeypatch, clock):
    plain = train(steps=300, pace=20)
    assert (clock[0], plain[0].pace) == (0, None)
    seen = []
    spy = Spy(monkeypatch, lambda run: seen.append(run.steps))
    shown = train(steps=300, pace=20, live=True)
    assert sorted(set(seen)) == [*range(1, 301)]
    assert clock[0] - shown[0].compile_seconds == pytest.approx(20)
    assert spy.setup.preview.predict(X).shape == (50, 3)
    assert spy.setup.preview.compare(spy.setup.preview.predict(X), y).form == "softmax"
    assert_same_run(shown, plain, 0)


@pytest.mark.parametrize(
    "source", [np.random.default_rng, lambda n: np.random.seed(n) or np.random]
)
def test_a_view_uses_up_none_of_the_models_random_numbers(monkeypatch, source):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 + self.rng.random())

    def make():
        (model := Noisy(5, 3)).rng = source(0)
        return model

    plain = train(make, steps=20, compile=False)
    spy = Spy(monkeypatch, lambda run: (spy.setup.preview.predict(X), spy.setup.health()))
    assert_same_run(train(make, steps=20, compile=False, live=True), plain, 0)


def test_pace_holds_a_run_in_the_background_that_is_not_shown(start):
    run, _ = start(steps=100, pace=10**9, live=False, compile=False)
    run.pause(wait=True)
    assert (run.pace, run.steps, run.status) == (10**9, 1, "paused")


def test_a_new_pace_counts_from_its_step_and_a_pause_is_not_made_up(monkeypatch, clock):
    paused = []

    def react(run):
        if run.steps == 50 and not run.changes:
            run.pause()
        if run.status == "paused":
            paused.append(clock[0])
            if len(paused) == 100:
                run.set(pace=4)
                run.resume()

    Spy(monkeypatch, react).frames = 2
    run, _ = train(steps=100, compile=False, live=True)
    assert [name for _, name, _ in run.changes] == ["pause", "pace", "resume"] and run.pace == 4
    assert max(np.diff(paused)) < 0.051 and clock[0] - paused[-1] == pytest.approx(2)


def test_controls_wake_a_run_that_waits_for_its_pace(start, monkeypatch):
    Spy(monkeypatch)
    run, _ = start(steps=100, pace=10**9, live=True)
    for lr in (0.1, 0.2, 0.3):
        run.set(lr=lr, wait=True)
    assert run.steps == 1
    run.set(pace=0)
    assert (run.wait().status, run.steps, run.pace) == ("finished", 100, None)


def test_stop_does_not_wait_for_an_evaluation(start):
    class Endless:
        reading = threading.Event()

        def __iter__(self):
            self.reading.set()
            return itertools.repeat((X, y))

    run, _ = start(steps=50, validation=Endless())
    Endless.reading.wait()
    run.stop()
    assert (run.wait().status, run.steps, run.evaluated_at) == ("stopped", 1, [])


def test_an_evaluation_in_pieces_is_the_same_evaluation(monkeypatch):
    class Noisy:
        def __iter__(self):
            return ((nbt.random.normal(shape=(9, 5)), y[:9]) for _ in range(5))

    whole = train(epochs=2, validation=Noisy(), metrics="accuracy")
    monkeypatch.setattr(trainer, "_CHUNK_SECONDS", 0)
    assert_same_run(train(epochs=2, validation=Noisy(), metrics="accuracy"), whole, 0)


@pytest.mark.parametrize(("total", "frames"), [(1000, 60), (7, 60), (61, 60), (100, 1)])
def test_a_watcher_sees_every_frame_of_a_short_run(monkeypatch, total, frames):
    seen = []
    Spy(monkeypatch, lambda run: seen.append(run.steps)).frames = frames
    train(steps=total, live=True)
    wanted = sorted({-(-total * number // frames) for number in range(1, frames + 1)})
    assert set(wanted) <= set(seen) and (len(wanted), wanted[-1]) == (min(total, frames), total)


def test_a_mistake_is_raised_at_once_and_a_later_error_by_wait(start, caplog):
    with pytest.raises(nbt.ShapeError):
        start(data=(X[:, :4], y))

    def failing():
        yield from [(X, y)] * 3
        raise OSError("the disk is gone")

    run, _ = start(data=failing())
    with pytest.raises(OSError, match="disk is gone"):
        run.wait()
    assert (run.status, run.fault) == ("failed", "After 3 steps, OSError: the disk is gone")
    for thread in threading.enumerate():
        if thread.name == "nbtensor-fit":
            thread.join()
    assert run.fault in caplog.text


def test_the_thread_has_the_callers_context_but_does_not_record(start):
    colour, seen = contextvars.ContextVar("colour"), []

    def batches():
        for _ in range(3):
            seen.append((colour.get(), nbt.is_recording(), threading.current_thread().name))
            yield X, y

    colour.set("red")
    with nbt.record():
        run, _ = start(data=batches(), steps=3)
        assert nbt.is_recording()
    run.wait()
    assert seen == [("red", False, "MainThread"), *[("red", False, "nbtensor-fit")] * 2]


def test_two_runs_cannot_share_parameters_or_a_checkpoint(start, tmp_path):
    run, model = start(checkpoint=tmp_path / "run")
    with pytest.raises(RuntimeError, match=r"still using these parameters.*stop"):
        train(lambda: model)
    with pytest.raises(RuntimeError, match="still using the checkpoint"):
        train(checkpoint=tmp_path / "run")
    run.stop(wait=True)
    assert train(lambda: model)[0].status == "finished"


def test_python_exits_past_a_paused_run_and_saves_a_running_one(tmp_path):
    code = f"""
import nbtensor as nbt
for name in ("paused", "running"):
    model = nbt.nn.Linear(1, 1)
    run = nbt.fit(
        model, ([[1.0]], [[2.0]]), loss=nbt.nn.mse_loss, steps=10**12, compile=False,
        optimizer=nbt.optim.SGD(model.parameters()),
        background=True, checkpoint={str(tmp_path)!r} + "/" + name,
    )
    if name == "paused":
        run.pause(wait=True)
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert all(
        nbt.load(tmp_path / name)["optimizer"]["steps"] > 0 for name in ("paused", "running")
    )


def test_an_ended_run_ignores_its_controls_and_can_be_copied():
    run, _ = train(metrics="accuracy")
    for twin in (run, copy.deepcopy(run), pickle.loads(pickle.dumps(run))):
        twin.pause(wait=True)
        twin.set(lr=1, wait=True)
        assert (twin.wait().status, twin.changes, twin.history) == ("finished", [], run.history)
    for bad in (-1, float("nan"), "fast"):
        with pytest.raises(ValueError, match="lr is"):
            run.set(lr=bad)

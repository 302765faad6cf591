"""A run that is broken off resumes to the very same result."""

import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from training import resumable
from training.problems import Spy, assert_same_run
from training.resumable import DATA, X, train, y

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.training import feeds
from nbtensor.training.checkpoints import files

either_way = pytest.mark.parametrize("compile", [True, False])

FILES = Path(__file__).parents[1] / "files"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def stopped_at(monkeypatch, step, *arguments, also=lambda run: None, **options):
    def react(run):
        also(run)
        if run.steps == step:
            run.stop()

    Spy(monkeypatch, react).frames = 1000
    run, _ = train(*arguments, live=True, **options)
    assert (run.status, run.steps) == ("stopped", step)


def assert_resumed(resumed, whole):
    assert_same_run(resumed, whole, 0)
    assert resumed[0].resumed_at and resumed[0].evaluated_at == whole[0].evaluated_at


@either_way
@pytest.mark.parametrize("kind", DATA)
def test_stopping_again_and_again_changes_nothing(monkeypatch, caplog, path, kind, compile):
    whole, draw = train(None, kind, compile=compile), nbt.random.uniform().item()
    for seed, step in enumerate([1, 5, 6, 13, 14, 15, 19]):  # all that is seeded must be replaced
        stopped_at(monkeypatch, step, path, kind, seed=seed, compile=compile)
    assert_resumed(train(path, kind, seed=9, compile=compile), whole)
    assert nbt.random.uniform().item() == draw and not caplog.messages


@pytest.mark.parametrize("step", [7, 10, 13])
def test_a_state_that_the_first_batch_hides_is_brought_up_to_date(monkeypatch, caplog, path, step):
    whole = train(None, data=resumable.Curriculum(), compile=False)
    stopped_at(monkeypatch, step, path, data=resumable.Curriculum(), compile=False)
    assert_resumed(train(path, data=resumable.Curriculum(), compile=False), whole)
    assert not caplog.messages


@pytest.mark.skipif(os.name == "nt", reason="there is no SIGKILL")
@pytest.mark.parametrize(
    ("kind", "how", "function", "call", "saved"),
    [
        ("arrays", "compiled", "take", 7, None),
        ("arrays", "eager", "save_file", 3, 6),
        ("loader", "compiled", "replace", 4, 12),
        ("own shuffler", "eager", "fsync", 11, 15),
    ],
)
def test_a_killed_process_resumes(path, kind, how, function, call, saved):
    command = [sys.executable, resumable.__file__, path, kind, how, function, str(call)]
    assert subprocess.run(command, timeout=120).returncode == -signal.SIGKILL
    resumed = train(path, kind, seed=1, compile=how == "compiled")
    assert resumed[0].resumed_at in ([saved] if saved else range(3, 20, 3))  # chunks vary
    assert_resumed(resumed, train(None, kind, compile=how == "compiled"))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("kind", ["arrays", "global noise"])
def test_an_interrupt_is_saved_even_while_data_is_being_read(monkeypatch, path, kind):
    feed = feeds.ArrayFeed if kind == "arrays" else feeds.IterableFeed
    take, calls = feed.take, []

    def interrupted(self, steps):
        calls.append(take(self, 1))
        if len(calls) == 7:
            raise KeyboardInterrupt
        return calls[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(feed, "take", interrupted)
        train(path, kind)
    assert_resumed(train(path, kind, seed=1), train(None, kind))


def test_it_saves_by_the_clock(monkeypatch, path):
    monkeypatch.setattr(files, "_SECONDS", 0)
    found = []
    Spy(monkeypatch, lambda run: found.append(path.exists()))
    train(path, live=True)
    assert found[:2] == [False, True]


@pytest.mark.parametrize("kind", ["arrays", "loader", "own shuffler"])
def test_a_finished_run_is_loaded_or_carried_further(caplog, path, kind):
    first, before = train(path, kind), path.read_bytes()
    assert_resumed(train(path, kind, seed=1), first)
    assert "ended at step 20" in caplog.text and path.read_bytes() == before
    assert_resumed(train(path, kind, seed=1, epochs=6), train(None, kind, epochs=6))


def test_a_steered_rate_is_kept_unless_the_code_gives_a_new_one(monkeypatch, path):
    stopped_at(monkeypatch, 8, path, also=lambda run: run.steps == 3 and run.set(lr=0.2))
    stopped_at(monkeypatch, 12, path)
    run, _ = train(path, lr=0.01)
    assert run.changes == [(3, "lr", 0.2), (8, "stop", None), (12, "stop", None), (12, "lr", 0.01)]
    assert run.to_dataframe()["lr"].tolist() == [0.05] * 3 + [0.2] * 9 + [0.01] * 8


def test_early_stopping_remembers_its_best(monkeypatch, path):
    options = {"epochs": 50, "validation": (X, (y + 1) % 3), "early_stopping": 3}
    whole = train(None, **options)
    stopped_at(monkeypatch, whole[0].steps - 2, path, **options)
    for _ in range(2):  # to its end, and after it
        resumed = train(path, seed=1, **options)
        assert_resumed(resumed, whole)
        assert (resumed[0].status, resumed[0].best_step) == ("stopped", whole[0].best_step)
        assert [name for _, name, _ in resumed[0].changes] == ["stop", "early_stop"]


def test_a_function_is_saved_with_all_that_it_trains(path):
    def run(path, seed, steps):
        nbt.random.seed(seed)
        net, scale = resumable.network(), nn.Parameter(1.0)
        optimizer = optim.SGD([scale, *net.parameters()], 0.1, 0.9)
        options = {"optimizer": optimizer, "steps": steps, "checkpoint": path}
        return nbt.fit(lambda x: scale * net(x), (X, y), loss=nn.cross_entropy, **options), net

    run(path, 0, 3)
    assert_resumed(run(path, 1, 9), run(None, 0, 9))


def test_data_that_does_not_repeat_itself_is_reported(monkeypatch, caplog, path):
    def unseeded():
        return nbt.data.Loader((X, y), 10, transform=np.random.default_rng().normal)

    stopped_at(monkeypatch, 7, path, data=unseeded())
    assert train(path, data=unseeded())[0].steps == 20
    assert "other batches than before" in caplog.text


def with_layer(place, layer):
    layers = list(resumable.network())
    layers[place] = layer()
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"make": partial(with_layer, 4, partial(nn.Linear, 4, 7))},
            r"another model: 4.weight is float32 \(3, 4\) there but float32 \(7, 4\) here",
        ),
        ({"make": partial(with_layer, 2, nn.ReLU)}, "layer 2 is Tanh there but ReLU here"),
        ({"make": lambda: nn.Linear(5, 3)}, r"weight is missing there.*and \d+ more"),
        ({"rule": optim.SGD}, "the optimiser is Adam there but SGD here"),
        ({"rule": partial(optim.Adam, amsgrad=True)}, "another optimiser.*is missing"),
        ({"rule": lambda params, *a, **k: optim.Adam(params[::-1])}, "another order"),
        ({"loss": nn.nll_loss}, "the loss is cross_entropy there but nll_loss here"),
        ({"metrics": ()}, "what is measured"),
        ({"batch_size": 7}, "5 batches of 12, shuffled there but 8 batches of 7"),
        ({"data": (X + 1, y)}, r"fingerprint.*nbt.load\(path\)\['model'\]"),
        ({"data": [(X, y)]}, "an iterable of 1 batches here"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused(path, options, words):
    train(path, compile=False)
    before, made = path.read_bytes(), []

    def make():
        model = options.get("make", resumable.network)()
        made.append((model, model.state_dict()))
        return model

    with pytest.raises(nbt.FileError, match=f"{words}.*untouched"):
        train(path, **options | {"make": make})
    ((model, state),) = made
    assert path.read_bytes() == before
    assert all((value == state[name]).all() for name, value in model.state_dict().items())


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:-1], "is cut off"),
        (lambda data: data[:100], "is cut off"),
        (lambda data: b"", "is empty"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b'first_lr\\":0.05', b'first_lr\\":0.06'), "checksum"),
        (lambda data: data.replace(b'checkpoint":"2"', b'checkpoint":"3"'), "format version 3"),
        (lambda data: data.replace(b"nbtensor.checkpoint", b"nbtensor.something_"), "no run"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_left_alone(path, spoil, words):
    train(path, compile=False)
    path.write_bytes(spoilt := spoil(path.read_bytes()))
    with pytest.raises(nbt.FileError, match=f"run.safetensors.*{words}.*untouched"):
        train(path)
    assert path.read_bytes() == spoilt


def test_a_diverged_run_leaves_its_last_sound_checkpoint(monkeypatch, path):
    Spy(monkeypatch, lambda run: run.steps == 7 and run.set(lr=1e39)).frames = 20
    assert train(path, live=True, checkpoint_every=3)[0].status == "diverged"
    assert_resumed(train(path), train(None))


def test_no_data_is_saved_unless_a_metric_needs_it(path):
    train(path, "list", metrics=(), epochs=1)
    assert set(nbt.load(path)) == {"model", "optimizer", "run"}
    assert_resumed(train(path, "list", metrics=()), train(None, "list", metrics=()))


def test_the_weights_can_be_loaded_alone(tmp_path):
    _, model = train(path := tmp_path / "new folder" / "run")
    (twin := resumable.network()).load_state_dict(nbt.load(path)["model"])
    assert (twin(X) == model(X)).all()


@pytest.mark.parametrize("kind", ["arrays", "loader"])
def test_version_1_still_resumes(path, kind):
    """The files were written at step 7 of these runs. Never write them again."""
    shutil.copy(FILES / f"checkpoint-v1-{kind}.safetensors", path)
    options = {"early_stopping": 9, "compile": False}
    run, _ = train(path, kind, seed=1, **options)
    whole, _ = train(None, kind, **options)
    assert (run.resumed_at, run.changes) == (7, [(7, "stop", None)])
    np.testing.assert_allclose(run.history["loss"], whole.history["loss"], 1e-3)
    assert train(path, kind, epochs=5, **options)[0].resumed_at == 20
    with pytest.raises(nbt.FileError, match="another computation"):
        train(path, kind, loss=partial(nn.cross_entropy, label_smoothing=0.1), **options)


def test_version_2_resumes_under_another_release(path):
    """The file was written at step 7 of this run. Never write it again."""
    shutil.copy(FILES / "checkpoint-v2.safetensors", path)
    with pytest.raises(nbt.FileError, match="another computation"):
        train(path, loss=partial(nn.cross_entropy, label_smoothing=0.1))
    run, _ = train(path, seed=1)
    assert run.resumed_at == 7 and not run.changes
    np.testing.assert_allclose(run.history["loss"], train(None)[0].history["loss"], 1e-3)

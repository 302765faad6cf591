"""A checkpoint resumes only the run that wrote it, with all of that run's state."""

import itertools
import random
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from training import resumable
from training.resumable import X, y

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.core import generator
from nbtensor.training.checkpoints import digests
from nbtensor.training.checkpoints.python_state import PythonState
from nbtensor.training.learner import Learner


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


class Net(nn.Module):
    def __init__(self, act=nn.relu, p=0.1, momentum=0.1, eps=1e-5):
        self.first, self.norm = nn.Linear(5, 4), nn.BatchNorm1d(4, eps=eps, momentum=momentum)
        self.act, self.drop, self.last = act, nn.Dropout(p), nn.Linear(4, 3)

    def forward(self, x):
        return self.last(self.drop(self.act(self.norm(self.first(x)))))


def fit(model, path, data=(X, y), *, epochs=2, schedule=None, **options):
    optimizer = optim.SGD(model.parameters(), 0.05, schedule=schedule)
    given = {"loss": nn.cross_entropy, "optimizer": optimizer, "compile": False, "batch_size": 10}
    return nbt.fit(model, data, epochs=epochs, checkpoint=path, live=False, **given | options)


def values(model):
    return {name: x.tolist() for name, x in model.state_dict().items()}


def assert_refused(words, model, path, *data, **options):
    before = values(model), path.read_bytes(), generator.get_state()
    with pytest.raises(nbt.FileError, match=f"{words}.*untouched"):
        fit(model, path, *data, **options)
    assert (values(model), path.read_bytes(), generator.get_state()) == before


# The computation


def entropy(**settings):
    return {"loss": partial(nn.cross_entropy, **settings)}


def clipped(limit):
    return {"act": lambda x: nbt.clip(x, -limit, limit)}


@pytest.mark.parametrize("data", [(X, y), resumable.GlobalNoise()], ids=["arrays", "iterable"])
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ({}, {"act": nn.sigmoid}, "relu only there; a step has sigmoid only here"),
        ({}, {"p": 0.101}, "has other settings"),
        ({}, {"momentum": 0.2}, "the update of the buffers differs"),
        ({}, {"eps": 1e-6}, "has other settings"),
        ({}, {"act": lambda x: nn.relu(x).detach()}, "the size of the gradients differs"),
        ({}, {"act": lambda x: nn.relu(x) * (2 - nbt.is_training())}, "outside training differs"),
        (clipped(500), clipped(600), "has other settings"),
    ],
)
def test_another_model_is_refused(path, data, old, new, words):
    fit(Net(**old), path, data)
    assert_refused(f"another computation.*{words}", Net(**new), path, data)
    assert fit(Net(**old), path, data, epochs=3).resumed_at == 10


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (entropy(), entropy(label_smoothing=0.01)),
        (entropy(), entropy(reduction="sum")),
        (entropy(weight=[1.0, 2, 3]), entropy(weight=[1.0, 3, 2])),
        (entropy(ignore_index=7), entropy(ignore_index=8)),
        ({}, {"schedule": optim.CosineDecay(100)}),
        ({"schedule": optim.CosineDecay(20)}, {"schedule": optim.CosineDecay(30)}),
    ],
)
def test_another_loss_or_schedule_is_refused(path, old, new):
    fit(Net(), path, **old)
    assert_refused("another computation", Net(), path, **new)
    assert fit(Net(), path, epochs=3, **old).resumed_at == 10


def test_a_loss_is_not_given_its_old_class_weights(path):
    fit(Net(), path, loss=nn.CrossEntropyLoss(weight=[1.0, 2, 3]))
    loss = nn.CrossEntropyLoss(weight=[1.0, 2, 4])
    assert_refused("loss.weight has other values", Net(), path, loss=loss)
    assert fit(Net(), path, loss=nn.CrossEntropyLoss(weight=[1.0, 2, 3])).resumed_at == 10


def test_a_schedule_may_change_for_the_steps_to_come(path):
    fit(Net(), path)
    assert fit(Net(), path, epochs=4, schedule=optim.MultiStepDecay([15])).steps == 20


def test_compiled_and_eager_runs_resume_each_other(path):
    for epochs, compile in enumerate([True, False, True]):
        assert fit(Net(), path, epochs=epochs + 1, compile=compile).resumed_at == (
            5 * epochs or None
        )


def test_noise_that_no_state_decides_is_no_change(path):
    def make(act=nn.relu):
        return Net(lambda x: act(x) + np.random.default_rng().normal(size=x.shape).astype("f"))

    fit(make(), path)
    assert fit(make(), path, epochs=3).resumed_at == 10
    assert_refused("sigmoid only here", make(nn.sigmoid), path)


# The data

MANY = np.random.default_rng(0).normal(size=(3000, 5)), np.arange(3000) % 3


class Rows(nbt.data.Dataset):
    def __init__(self, X, y):
        self.X, self.y = X, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.X[index], self.y[index]


class Unseeded(Rows):
    def __iter__(self):
        for rows in np.random.default_rng().permutation(3000).reshape(3, -1):
            yield self[rows]


KINDS = {
    "arrays": lambda X, y: (X, y),
    "list": lambda X, y: [(X[i::3], y[i::3]) for i in range(3)],
    "dataset": Rows,
    "augmented": lambda X, y: nbt.data.Loader(Rows(X, y), 1000, transform=resumable.noisy),
    "replacement": lambda X, y: nbt.data.Loader((X, y), 1000, replacement=True),
    "shuffled": lambda X, y: type("Stream", (), {"__iter__": lambda _: iter(Unseeded(X, y))})(),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [3, 7])
def test_one_changed_value_is_refused(path, kind, steps):
    options = {"epochs": None, "steps": steps, "batch_size": 1000}
    fit(Net(), path, KINDS[kind](*MANY), **options)
    for column in range(2):
        data = [array.copy() for array in MANY]
        data[column][[1, 2]] = data[column][[2, 1]]
        assert_refused("training data has changed", Net(), path, KINDS[kind](*data), **options)
    assert fit(Net(), path, KINDS[kind](*MANY), **options).resumed_at == steps


def test_a_checksum_depends_on_no_layout_and_adds_up():
    floats = np.dtype("float32")
    whole = digests.of_rows([*MANY], floats, 0)
    other = np.asfortranarray(MANY[0], "float32"), MANY[1].astype("int32")
    parts = (
        digests.of_rows([x[n : n + 700] for x in other], floats, n) for n in range(0, 3000, 700)
    )
    assert digests.total(parts) == whole != digests.of_rows([x[::-1] for x in MANY], floats, 0)


def test_data_that_looks_at_the_model_resumes(path):
    class SelfTaught:
        def __iter__(self):
            yield from ((X[i::5], model(X[i::5]).numpy().argmax(1)) for i in range(5))

    fit(model := Net(), path, SelfTaught())
    model = Net()
    assert fit(model, path, SelfTaught(), epochs=3).resumed_at == 10


def test_a_count_of_epochs_that_does_not_show_yet_is_brought_up_to_date(path, caplog):
    class Stages:
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            yield from ((X[i::5] * (1 + (self.epoch > 4)), y[i::5]) for i in range(5))

    def run(path, epochs):
        nbt.random.seed(0)
        return fit(Net(), path, Stages(), epochs=epochs).history

    run(path, 4)
    assert run(path, 6) == run(None, 6) and not caplog.messages


@pytest.mark.parametrize("form", [tuple, lambda data: nbt.data.Loader(data, 16)])
@pytest.mark.parametrize("epochs", [4, 6])
def test_new_validation_data_resets_the_best_score(path, form, epochs):
    wrong, options = (X, (y + 1) % 3), {"early_stopping": nbt.EarlyStopping(None)}
    nbt.random.seed(0)
    first = fit(Net(), path, epochs=4, validation=form((X, y)), **options)
    same = fit(Net(), path, epochs=4, validation=form((X[::-1], y[::-1])), **options)
    assert (same.best_step, same.changes) == (first.best_step, [])
    for _ in range(2):
        run = fit(model := Net(), path, epochs=epochs, validation=form(wrong), **options)
        scores = run.history["val_loss"]
        assert run.changes == [(20, "new validation", None)] and len(scores) == epochs
        assert min(scores[:3]) < min(scores[3:]) == scores[run.best_step // 5 - 1]
        assert nn.cross_entropy(model(X), wrong[1]).item() == pytest.approx(min(scores[3:]))


# Training from elsewhere


def by_hand(model):
    optimizer = optim.SGD(model.parameters(), 0.1)
    with nbt.record():
        loss = nn.cross_entropy(model(X), y)
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("train", [by_hand, partial(fit, path=None)])
@pytest.mark.parametrize("same_model", [True, False])
def test_a_model_that_was_trained_since_is_not_rolled_back(path, train, same_model):
    fit(model := Net(), path)
    train(model := model if same_model else Net())
    assert_refused("would roll the model back: first.weight", model, path, epochs=3)
    assert fit(Net(), path, epochs=3).resumed_at == 10


def test_a_program_in_stages_resumes_unless_an_earlier_stage_has_grown(path):
    def pretrained(epochs):
        fit(model := Net(), None, epochs=epochs)
        return model

    fit(pretrained(1), path)
    assert fit(pretrained(1), path, epochs=3).resumed_at == 10
    assert_refused("roll the model back", pretrained(2), path)


def test_a_model_resumes_from_wherever_its_own_run_left_it(path):
    class Failing(nn.Module):
        def forward(self, output, target):
            if optimizer.steps == limit:
                raise OSError
            return nn.cross_entropy(output, target)

    start, limit = (model := Net()).state_dict(), 8
    optimizer = optim.SGD(model.parameters(), 0.1)
    options = {"optimizer": optimizer, "loss": Failing(), "checkpoint_every": 5}
    with pytest.raises(OSError):
        fit(model, path, **options)
    limit = None
    assert fit(model, path, **options).resumed_at == 5
    model.load_state_dict(start)
    assert fit(model, path, **options).resumed_at == 10


def test_what_another_process_has_saved_is_not_overwritten(path, tmp_path):
    fit(Net(), other := tmp_path / "other")

    def batches():
        yield X, y
        path.write_bytes(other.read_bytes())

    with pytest.raises(nbt.FileError, match="written by another process"):
        fit(Net(), path, batches(), epochs=1)
    assert path.read_bytes() == other.read_bytes()


# State in Python


def counting(change, start, read=lambda value: value):
    """A model whose factor is `read` from an attribute, which each training step changes."""

    class Counting(Net):
        def forward(self, x):
            if nbt.is_training():
                self.held = change(self.held)
            return super().forward(x) * (1 + read(self.held) / 50)

    (model := Counting()).held = start
    return model


def in_place(method, *arguments):
    return lambda held: (getattr(held, method)(*arguments), held)[1]


def with_closure():
    def act(x):
        nonlocal calls
        calls += nbt.is_training()
        return x * min(calls / 30, 1)

    calls = 0
    return Net(act)


def with_global():
    def act(x):
        global CALLS
        CALLS += nbt.is_training()
        return x * min(CALLS / 30, 1)

    globals()["CALLS"] = 0
    return Net(act)


def with_class_attribute():
    class Shared(Net):
        calls = 0

        def forward(self, x):
            Shared.calls += nbt.is_training()
            return super().forward(x) * min(self.calls / 30, 1)

    return Shared()


def with_draws(draw):
    return Net(lambda x: x * (0.5 + draw()))


def with_library():
    from scipy.stats import uniform

    (frozen := uniform()).random_state = np.random.default_rng(0)
    return with_draws(frozen.rvs)


def with_torch(own):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    source = torch.Generator().manual_seed(0) if own else None
    return with_draws(lambda: torch.rand((), generator=source).item())


def count_in(space):
    space.count += 1
    return space


STATEFUL = {
    "number": lambda: counting(lambda n: n + 1, 0),
    "flag": lambda: counting(lambda _: True, None, bool),
    "list": lambda: counting(in_place("append", (1, "a")), [], len),
    "deque": lambda: counting(lambda old: deque([*old, 1], 12), (), len),
    "dict": lambda: counting(lambda d: (d.update({len(d): 0}), d)[1], {}, len),
    "array": lambda: counting(in_place("__iadd__", 1), np.zeros(3, "f")),
    "tensor": lambda: counting(in_place("__iadd__", 1), nbt.zeros(3)),
    "new tensor": lambda: counting(lambda old: nbt.ones(3) + old, 0),
    "object": lambda: counting(count_in, SimpleNamespace(count=0), lambda x: x.count),
    "late generator": lambda: counting(
        lambda old: old or np.random.default_rng(0), None, lambda rng: rng.random()
    ),
    "closure": with_closure,
    "global": with_global,
    "class": with_class_attribute,
    "Generator": lambda: with_draws(np.random.default_rng(0).random),
    "RandomState": lambda: with_draws(np.random.RandomState(0).rand),
    "Random": lambda: with_draws(random.Random(0).random),
    "np.random": lambda: (np.random.seed(0), with_draws(np.random.random))[1],
    "library": with_library,
    "torch.rand": lambda: with_torch(own=False),
    "torch.Generator": lambda: with_torch(own=True),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=pytest.mark.pytorch) if "torch" in x else x for x in STATEFUL]
)
def test_state_outside_buffers_is_saved(path, kind):
    def run(path, epochs):
        nbt.random.seed(0)
        return fit(STATEFUL[kind](), path, epochs=epochs, checkpoint_every=path and 4).history

    run(path, 1), run(path, 2)
    assert run(path, 4) == run(None, 4)


def test_the_keys_of_state_are_those_of_version_2():
    def state_of(model):
        return PythonState(Learner(model, nn.cross_entropy, optim.SGD(model.parameters(), 0.1)))

    for make, key in [
        (STATEFUL["number"], ["model", "held"]),
        (STATEFUL["list"], ["model.held", None]),
        (STATEFUL["Generator"], ["model.act.draw.cell_contents.__self__", None]),
        (with_closure, ["model.act.calls", "cell_contents"]),
        (with_global, ["model.act", "CALLS"]),
        (with_class_attribute, ["model.class", "calls"]),
    ]:
        state = state_of(model := make())
        with nbt.record():
            model(X)
        assert [record[1][:2] for record in state.save({})] == [key]

    model = Net()
    model.far, model.near = [[near := SimpleNamespace(count=[0])]], near
    state_of(model).load([["tuple", ["model.far.0.0.count", None, ["list", [7], 0]], 0]], {})
    assert near.count == [7]


def test_an_iterator_is_refused_before_any_training(path):
    with pytest.raises(ValueError, match=r"model\.held is an iterator"):
        fit(counting(iter, itertools.count(), next), path)
    assert not path.exists()


def test_state_that_no_file_can_hold_is_refused_if_it_matters(path):
    def make(read):
        return counting(lambda old: SimpleNamespace(n=getattr(old, "n", 0) + 1), None, read)

    fit(make(lambda held: getattr(held, "n", 0)), path)
    assert_refused("another computation", make(lambda held: getattr(held, "n", 0)), path)
    path.unlink()
    fit(make(lambda _: 0), path)
    assert fit(make(lambda _: 0), path).resumed_at == 10


# The optimiser's settings


def sgd(model, **settings):
    return {"optimizer": optim.SGD(model.parameters(), **settings)}


@pytest.mark.parametrize("edit", [{"lr": 0.5}, {"weight_decay": 0.1}])
def test_an_ended_run_does_not_pass_for_one_with_other_settings(path, edit):
    fit(Net(), path)
    model, settings = Net(), {"lr": 0.05} | edit
    assert_refused(f"ended with another {next(iter(edit))}", model, path, **sgd(model, **settings))
    assert fit(model, path, epochs=3, **sgd(model, **settings)).steps == 15


def test_an_ended_run_with_a_schedule_of_ones_own_is_loaded(path):
    fit(Net(), path, schedule=lambda step: 0.9**step)
    assert fit(Net(), path, schedule=lambda step: 0.9**step).resumed_at == 10


def test_a_program_of_two_stages_can_be_run_again(path):
    def program():
        model = Net()
        given = sgd(model, lr=0.05)
        fit(model, path, **given)
        given["optimizer"].lr = 0.01
        fit(model, path, epochs=3, **given)
        return values(model)

    assert program() == program()

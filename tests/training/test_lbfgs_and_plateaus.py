"""Under fit, L-BFGS and PlateauDecay do what they do by hand, also across a checkpoint."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import nn, optim

X = np.linspace(-2, 2, 24)[:, None]
Y, HELD_OUT = np.sin(2 * X), (X + 0.05, np.cos(X))


def made(kind, **settings):
    nbt.random.seed(0)
    model = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1)).to("float64")
    return model, kind(model.parameters(), **settings)


def fit(model, optimizer, **options):
    options = {"loss": nn.mse_loss, "batch_size": None, "shuffle": False, **options}
    return nbt.fit(model, (X, Y), optimizer=optimizer, **options)


@pytest.mark.parametrize(("compile", "backend"), [(True, "llvm"), (False, "eager")])
def test_lbfgs_takes_the_steps_that_it_takes_by_hand(compile, backend):
    model, optimizer = made(optim.LBFGS, max_iter=5)
    losses = [optimizer.step(lambda: nn.mse_loss(model(X), Y)).item() for _ in range(4)]
    run = fit(*made(optim.LBFGS, max_iter=5), epochs=4, compile=compile)
    assert_allclose(run.history["loss"], losses, 1e-7)
    assert run.backend == backend and losses[-1] < losses[0] / 10
    assert run.health and isinstance(run.findings, list)


def test_validating_a_step_of_ones_own_moves_nothing():
    def trained(**options):
        model, optimizer = made(
            optim.LBFGS, max_iter=2, schedule=optim.PlateauDecay(monitor="loss")
        )

        def step(x, y):
            return optimizer.step(lambda: nn.mse_loss(model(x), y))

        run = fit(model, optimizer, loss=None, step=step, epochs=3, compile=False, **options)
        return run.history["loss"], optimizer.steps

    assert trained(validation=HELD_OUT) == trained()


def stalling(**settings):
    return made(optim.SGD, lr=0.3, schedule=optim.PlateauDecay(1, 0.5, threshold=0.05, **settings))


@pytest.mark.parametrize("validation", [HELD_OUT, None])
def test_the_rate_falls_as_it_does_by_hand(validation):
    (model, optimizer), changes, losses = stalling(), [], []
    for _ in range(24):
        for x, y in nbt.batches((X, Y), 12, shuffle=False, dtype="float64"):
            with nbt.record():
                loss = nn.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        before = optimizer.lr
        held_out = nn.mse_loss(model(HELD_OUT[0]), HELD_OUT[1])
        optimizer.observe(held_out if validation else np.mean(losses[-2:]))
        changes += [(len(losses), "lr", optimizer.lr)] * (optimizer.lr != before)
    run = fit(*stalling(), epochs=24, batch_size=12, validation=validation, compile=True)
    assert run.changes == changes and len(changes) > 1 and run.lr == optimizer.lr
    assert_allclose(run.history["loss"], losses)


@pytest.mark.parametrize(
    "make", [lambda: stalling(cooldown=1), lambda: made(optim.LBFGS, max_iter=2)]
)
def test_a_run_that_is_resumed_at_every_epoch_is_the_same_run(make, tmp_path):
    options = {"validation": HELD_OUT, "compile": False}
    whole = fit(*make(), epochs=7, **options)
    for epochs in range(1, 8):
        run = fit(*make(), epochs=epochs, checkpoint=tmp_path / "run.safetensors", **options)
    assert (run.resumed_at, run.history, run.changes) == (6, whole.history, whole.changes)


def test_scores_on_other_validation_data_need_not_be_beaten(tmp_path):
    options = {"checkpoint": tmp_path / "run.safetensors", "compile": False}
    fit(*stalling(), epochs=2, validation=HELD_OUT, **options)
    run = fit(*stalling(), epochs=3, validation=(X, Y + 9), **options)
    assert run.lr == 0.3


@pytest.mark.parametrize(
    ("monitor", "words"),
    [("val_mae", r"'val_mae', which is not evaluated.*'val_r2'"), ("val_r2", "mode='max'")],
)
def test_a_score_that_cannot_serve_is_named(monitor, words):
    with pytest.raises(ValueError, match=words):
        fit(*stalling(monitor=monitor), validation=HELD_OUT, metrics=["r2"], compile=False)

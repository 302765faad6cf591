import numpy as np
import pytest
from problems import assert_same_run, blobs, train

import nbtensor as nbt
from nbtensor import nn

X, y = blobs()
HELD_OUT = X[:20] + 0.5, np.where(np.arange(20) % 3, y[:20], 0)  # so that training overfits


@pytest.mark.parametrize("compile", [True, False])
def test_it_stops_and_goes_back_to_the_best_weights(compile):
    run, model = train(epochs=500, validation=HELD_OUT, early_stopping=3, compile=compile)
    losses = run.history["val_loss"]
    assert (run.status, np.argmin(losses)) == ("stopped", len(losses) - 4)
    assert run.changes == [(run.steps, "early_stop", run.steps - 12)]
    assert run.best_step == run.steps - 12
    assert nn.cross_entropy(model(HELD_OUT[0]), HELD_OUT[1]).item() == pytest.approx(min(losses))


def test_it_can_keep_the_last_weights_or_never_stop():
    rule = nbt.EarlyStopping(2, restore_best=False)
    stopped = train(epochs=500, validation=HELD_OUT, early_stopping=rule)
    assert_same_run(stopped, train(epochs=stopped[0].steps // 4, validation=HELD_OUT), 0)
    run, model = train(epochs=30, validation=HELD_OUT, early_stopping=nbt.EarlyStopping(None))
    assert (run.status, run.steps) == ("finished", 120) and run.best_step < 100
    assert (model[0].weight == train(steps=run.best_step)[1][0].weight).all()


@pytest.mark.parametrize(
    ("options", "best", "last"),
    [
        ({"mode": "max"}, 4, 6),
        ({"mode": "min"}, 1, 3),
        ({"mode": "max", "min_delta": 0.5}, 2, 4),
    ],
)
def test_what_counts_as_better(options, best, last):
    scores = iter([1, 2, np.nan, 2.25, 2.25, 0, 9, 9])
    rule = nbt.EarlyStopping(2, monitor="score", **options)
    metrics = {"score": lambda p, t: next(scores)}
    run, _ = train(epochs=8, batch_size=None, metrics=metrics, early_stopping=rule)
    assert (run.best_step, run.steps) == (best, last)


def test_a_metric_of_ones_own_needs_a_mode():
    with pytest.raises(ValueError, match=r"mode='min' or mode='max'.*'val_bleu'"):
        nbt.EarlyStopping(monitor="val_bleu")
    rule = nbt.EarlyStopping(monitor="val_accuracy")
    run, _ = train(epochs=9, validation=(X, y), metrics="accuracy", early_stopping=rule)
    assert run.best_step == run.evaluated_at[np.argmax(run.history["val_accuracy"])]

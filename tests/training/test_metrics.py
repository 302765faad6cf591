"""Each figure of an evaluation is that of the whole data, however it is ordered and batched."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim


def measured(outputs, targets, loss, metrics=(), *, batch=None, model=lambda x: x, **options):
    """The evaluation of a model that gives these outputs, and never learns."""
    data = (outputs, targets)
    if batch:
        data = [
            (outputs[i : i + batch], targets[i : i + batch]) for i in range(0, len(targets), batch)
        ]
    return evaluated(data, loss, metrics, model=model, **options)


def evaluated(data, loss, metrics=(), *, model=lambda x: x, **options):
    idle = nn.Parameter(nbt.zeros(()))
    options = {"validation": data, "steps": 1, "compile": False, "live": False, **options}
    optimizer = optim.SGD([idle], 0.1)
    run = nbt.fit(
        lambda x: model(x + 0 * idle),
        data,
        loss=loss,
        optimizer=optimizer,
        metrics=metrics,
        **options,
    )
    return {name: values[-1] for name, values in run.history.items()}


@pytest.mark.parametrize(
    ("labels", "batch"),
    [(np.arange(2000) % 2, None), (np.arange(3000) % 3, None), (np.arange(6000) // 2000, 500)],
)
def test_the_training_sample_does_not_fall_in_step_with_the_rows(labels, batch):
    always_first = np.eye(3)[0 * labels]
    options = {"batch": batch, "steps": None, "batch_size": None, "validation": None}
    found = measured(always_first, labels, nn.cross_entropy, "accuracy", **options)
    assert found["accuracy"] == pytest.approx((labels == 0).mean(), abs=0.04)

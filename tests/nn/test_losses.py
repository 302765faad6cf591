"""Losses at their extremes, and on targets that do not fit."""

import math

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn

pytestmark = pytest.mark.filterwarnings("error")
SCORES = nbt.tensor([[1.0, 2.0, 3.0], [0.0, 0.0, 0.0]])
OPTIONS = [{}, {"weight": [1.0, 1.0, 1.0]}, {"ignore_index": -1}]


@pytest.mark.parametrize(
    "loss",
    [
        *(nn.mse_loss, nn.l1_loss, nn.huber_loss, nn.smooth_l1_loss, nn.kl_div),
        *(nn.binary_cross_entropy, nn.binary_cross_entropy_with_logits),
    ],
)
def test_a_loss_does_not_broadcast(loss):
    with pytest.raises(nbt.ShapeError, match=r"\(2, 1\).*\(2,\)"):
        loss([[0.1], [0.3]], [0.1, 0.3])


def test_nor_do_its_weights_stretch_it():
    with pytest.raises(nbt.ShapeError, match="would stretch"):
        nn.binary_cross_entropy_with_logits([[0.1], [0.3]], [[0.0], [1.0]], [1.0, 2.0])


def test_confident_wrong_scores_cost_their_margin():
    value, gradient = nbt.value_and_grad(nn.cross_entropy)([500.0, 0.0], 1)
    assert (value.item(), gradient.tolist()) == (500, [1, -1])
    value, gradient = nbt.value_and_grad(nn.binary_cross_entropy_with_logits)([500.0], [0.0])
    assert (value.item(), gradient.tolist()) == (500, [1])


def test_probabilities_of_0_and_1_give_finite_losses():
    p, target = [0.0, 1.0, 0.0], [0.0, 1.0, 1.0]
    assert nn.binary_cross_entropy(p, target, reduction="none").tolist() == [0, 0, 100]
    assert nbt.isfinite(nbt.grad(nn.binary_cross_entropy)(p, target)).all()
    assert nn.kl_div([-math.inf, 0.0], [0.0, 1.0]).item() == 0
    assert nn.cross_entropy([[-math.inf, 0.0]], [1], [1.0, 2.0]).item() == 0


@pytest.mark.parametrize("options", OPTIONS[:2])
def test_class_numbers_one_hot_rows_and_single_samples_agree(options):
    each = nn.cross_entropy(SCORES, [2, 0], reduction="none", **options).tolist()
    assert each == pytest.approx([math.log(1 + math.exp(-1) + math.exp(-2)), math.log(3)])
    assert nn.cross_entropy(SCORES, np.eye(3)[[2, 0]], reduction="none", **options).tolist() == each
    assert nn.cross_entropy(SCORES[0], 2, **options).item() == each[0]


def test_a_batch_that_is_all_ignored_costs_nothing():
    value, gradient = nbt.value_and_grad(nn.cross_entropy)(SCORES, [7, 7], ignore_index=7)
    assert value.item() == 0
    assert not gradient.any()


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("label", [3, -100, 0.5])
def test_a_label_out_of_range_is_named(label, options):
    with pytest.raises(nbt.LabelError, match=rf"label {label} at position \[1\]"):
        nn.cross_entropy(SCORES, [0, label], **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.cross_entropy(SCORES, [[0], [1]]), nbt.ShapeError, r"of shape \(2,\)"),
        (lambda: nn.nll_loss(SCORES, [0], ignore_index=1), nbt.ShapeError, r"of shape \(2,\)"),
        (lambda: nn.cross_entropy(SCORES, [0, 1], [1.0]), nbt.ShapeError, "3 classes"),
        (lambda: nn.cross_entropy(SCORES, SCORES, ignore_index=0), ValueError, "class numbers"),
        (lambda: nn.cross_entropy(SCORES, [0, 1], label_smoothing=2), ValueError, "0 to 1"),
        (lambda: nn.mse_loss(SCORES, SCORES, reduction="avg"), ValueError, "'avg'"),
        (lambda: nn.huber_loss(SCORES, SCORES, delta=0), ValueError, "delta"),
        (lambda: nn.binary_cross_entropy([2.0], [1.0]), nbt.DataError, "2.0 .*with_logits"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, words):
    with pytest.raises(error, match=words):
        call()

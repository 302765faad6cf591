"""Each figure of an evaluation is that of the whole data, however it is ordered and batched."""

import io
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
from sklearn import metrics as sk
from training.problems import Spy

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.data import ArrayDataset, Loader
from nbtensor.display.dashboard.predictions import PredictionPlotter
from nbtensor.jupyter.dashboard import predictions
from nbtensor.training.evaluation import measuring

rng = np.random.default_rng(0)
ROWS = 2500  # more than are evaluated at a time
LABELS = np.sort(rng.choice(4, ROWS, p=[0.6, 0.3, 0.07, 0.03]))  # as in a file sorted by class
SCORES = (rng.normal(size=(ROWS, 4)) + np.eye(4)[LABELS]).astype("f")
YES = (LABELS > 0).astype("f")[:, None]
LOGITS = (rng.normal(size=(ROWS, 1)) + 2 * YES - 1).astype("f")
CHANCES = 1 / (1 + np.exp(-LOGITS))
OF_CLASSES = ["accuracy", "f1", "precision", "recall", "auc"]

batchings = pytest.mark.parametrize("batch", [None, 301])


@pytest.fixture
def huge(monkeypatch):
    """Any outputs count as too large to keep."""
    monkeypatch.setattr(measuring, "FEW_BYTES", 0)
    monkeypatch.setattr("nbtensor.training.evaluation.metrics.MOST_BYTES", 0)


@pytest.fixture(params=["joined", "streamed"])
def either_size(request):
    if request.param == "streamed":
        request.getfixturevalue("huge")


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


def assert_classes(found, actual, predicted, scores, average, **ranking):
    options = {"average": average, "zero_division": 0}
    assert [found[f"val_{name}"] for name in OF_CLASSES] == pytest.approx(
        [
            np.mean(actual == predicted),
            sk.f1_score(actual, predicted, **options),
            sk.precision_score(actual, predicted, **options),
            sk.recall_score(actual, predicted, **options),
            sk.roc_auc_score(actual, scores, **ranking),
        ]
    )


def focal(logits, y):
    each = nn.binary_cross_entropy_with_logits(logits, y, reduction="none")
    return ((1 - nbt.exp(-each)) ** 2 * each).mean()


@batchings
@pytest.mark.parametrize(
    ("outputs", "loss"),
    [
        (LOGITS, nn.binary_cross_entropy_with_logits),
        (LOGITS, nn.BCEWithLogitsLoss(pos_weight=nbt.tensor([3.0]))),
        (LOGITS, nbt.jit(lambda p, y: nn.binary_cross_entropy_with_logits(p, y))),
        (LOGITS, lambda p, y: nn.binary_cross_entropy(nn.sigmoid(p), y)),
        (LOGITS, lambda p, y: (nn.softplus(p) - y * p).mean()),
        (LOGITS, lambda p, y: nn.relu(1 - (2 * y - 1) * p).sum()),
        (LOGITS, focal),
        (CHANCES, nn.binary_cross_entropy),
        (CHANCES, lambda p, y: -nbt.log(nbt.where(y > 0, p, 1 - p)).mean()),
        (CHANCES, lambda p, y: 1 - 2 * (p * y).sum() / (p.sum() + y.sum())),
        (LOGITS + 0.5, nn.mse_loss),
        (np.hstack([0 * LOGITS, LOGITS]), lambda p, y: nn.cross_entropy(p, y[:, 0].astype(int))),
    ],
)
def test_two_classes_are_read_as_the_loss_reads_them(outputs, loss, batch):
    found = measured(outputs, YES, loss, OF_CLASSES, batch=batch)
    assert_classes(found, YES, LOGITS > 0, LOGITS, "binary")


@batchings
def test_labels_of_minus_one_and_one_are_split_at_zero(batch):
    found = measured(LOGITS, 2 * YES - 1, nn.mse_loss, OF_CLASSES, batch=batch)
    assert_classes(found, YES, LOGITS > 0, LOGITS, "binary")


@batchings
@pytest.mark.parametrize(
    ("targets", "loss"),
    [
        (LABELS, nn.cross_entropy),
        (LABELS, lambda p, y: -nbt.take_along_axis(nn.log_softmax(p), y[:, None], 1).mean()),
        (0.9 * np.eye(4)[LABELS] + 0.025, nn.cross_entropy),
        (np.eye(4)[LABELS], nn.mse_loss),
        (np.eye(4)[LABELS], nn.binary_cross_entropy_with_logits),
    ],
)
def test_several_classes(targets, loss, batch):
    found = measured(SCORES, targets, loss, OF_CLASSES, batch=batch)
    chances = nn.softmax(nbt.tensor(SCORES, dtype="float64")).numpy()
    assert_classes(found, LABELS, SCORES.argmax(1), chances, "macro", multi_class="ovr")


@batchings
def test_many_labels_count_one_by_one_though_the_first_rows_have_one_each(batch):
    targets = np.eye(4)[LABELS]
    targets[-50:, 0] = 1
    found = measured(SCORES, targets, nn.binary_cross_entropy_with_logits, OF_CLASSES, batch=batch)
    assert_classes(found, targets.ravel(), SCORES.ravel() > 0, SCORES.ravel(), "binary")


def test_auc_counts_ties_as_half_and_needs_both_classes():
    loss, tied = nn.binary_cross_entropy_with_logits, LOGITS.round()
    assert measured(tied, YES, loss, "auc")["val_auc"] == pytest.approx(sk.roc_auc_score(YES, tied))
    assert np.isnan(measured(tied, 0 * YES, loss, "auc")["val_auc"])


@batchings
@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 1), (ROWS, 3)])
def test_errors_of_values(shape, batch):
    targets = np.sort(rng.normal(size=shape), axis=0).astype("f") + 20_000
    outputs = targets + rng.normal(size=shape).astype("f") * np.arange(
        1, targets[0].size + 1, dtype="f"
    )
    found = measured(outputs, targets, nn.mse_loss, ["mae", "mse", "rmse", "r2"], batch=batch)
    pair = targets.astype(float), outputs.astype(float)
    assert found["val_mae"] == pytest.approx(sk.mean_absolute_error(*pair))
    assert found["val_mse"] == pytest.approx(sk.mean_squared_error(*pair))
    assert found["val_rmse"] == pytest.approx(sk.mean_squared_error(*pair) ** 0.5)
    assert found["val_r2"] == pytest.approx(sk.r2_score(*pair))


def test_a_loss_that_is_flat_for_an_outlier_does_not_hide_it():
    targets = np.array([0.0, 1, 0.5, 100])
    found = measured(0 * targets, targets, lambda p, y: nbt.minimum(abs(p - y), 5).mean(), "mae")
    assert found["val_mae"] == 101.5 / 4


def test_metrics_that_do_not_suit_the_targets_are_refused():
    with pytest.raises(nbt.DataError, match=r"accuracy: .* For quantities, use 'mae'"):
        measured(LOGITS, 3 * LOGITS, nn.mse_loss, "accuracy")
    with pytest.raises(nbt.ShapeError, match=r"r2: the prediction has shape \(1000, 4\)"):
        measured(SCORES, LABELS, nn.cross_entropy, "r2")


def test_early_stopping_knows_which_way_each_metric_goes():
    modes = [nbt.EarlyStopping(monitor=f"val_{name}")._mode for name in ("f1", "r2", "rmse")]
    assert modes == ["max", "max", "min"]


# Functions of the whole set

WEIGHTS = nbt.tensor([1.0, 2, 10, 30])


def own_recall(p, y):
    return ((p.argmax(-1) == 1) & (y == 1)).sum() / ((y == 1).sum() + 1)


@batchings
@pytest.mark.parametrize(
    "function",
    [
        nn.CrossEntropyLoss(weight=WEIGHTS, label_smoothing=0.1),
        nn.CrossEntropyLoss(reduction="sum"),
        nn.CrossEntropyLoss(ignore_index=0),
        lambda p, y: nbt.exp(nn.cross_entropy(p, y)),
        lambda p, y: nn.cross_entropy(p, y, reduction="sum") / y.shape[0] + (WEIGHTS**2).sum(),
        lambda p, y: (p**2).mean() ** 0.5 + p.max() - p.min(0).sum(),
        lambda p, y: p.sum() * 0 + own_recall(p, y),
    ],
)
def test_a_loss_is_that_of_all_the_rows(function, batch, either_size):
    found = measured(SCORES, LABELS, function, batch=batch)
    whole = function(nbt.tensor(SCORES), nbt.tensor(LABELS)).item()
    assert found["val_loss"] == pytest.approx(whole, rel=1e-5)


NO_SUMS = [
    lambda p, y: sk.f1_score(y.numpy(), p.numpy().argmax(1), average="macro"),
    lambda p, y: ((p - p.mean(0)) ** 2).mean(),
    lambda p, y: nbt.cumsum(p, 0).mean(),
    lambda p, y: nn.softmax(p, 0).max(),
    lambda p, y: (p[1:] * p[:-1]).mean(),
    lambda p, y: (p @ p.T).mean(),
    lambda p, y: p.sum() / len(y),
    lambda p, y: p[0].sum(),
]


@batchings
@pytest.mark.parametrize("function", NO_SUMS)
def test_any_other_function_gets_all_the_rows(function, batch, monkeypatch):
    monkeypatch.setattr(measuring, "FEW_BYTES", 0)
    found = measured(SCORES, LABELS, nn.cross_entropy, {"own": function}, batch=batch)
    whole = float(function(nbt.tensor(SCORES), nbt.tensor(LABELS)))
    assert found["val_own"] == pytest.approx(whole)


@pytest.mark.parametrize("function", [*NO_SUMS, "auc"])
def test_it_is_refused_if_they_are_too_large(function, huge):
    with pytest.raises(nbt.DataError, match=r"(val_own needs|auc must) .* more than 0 MB"):
        measured(SCORES, LABELS, nn.cross_entropy, {"own": function})


def test_a_fault_in_a_metric_is_not_taken_for_a_lack_of_room(huge):
    with pytest.raises(ZeroDivisionError):
        measured(SCORES, LABELS, nn.cross_entropy, {"own": lambda p, y: 1 / (len(y) == 1000)})


@pytest.mark.parametrize("kind", [tuple, lambda pair: ArrayDataset(*pair)])
def test_memory_is_bounded_for_a_language_model(kind, monkeypatch):
    monkeypatch.setattr("nbtensor.training.evaluation.evaluator._OUTPUT_ELEMENTS", 1 << 16)
    monkeypatch.setattr(measuring, "FEW_BYTES", 1 << 18)
    tokens, model = rng.integers(500, size=(1000, 20)), nn.Embedding(500, 500)  # 40 MB of scores
    options = {"loss": nn.CrossEntropyLoss(ignore_index=0), "steps": 1, "batch_size": 2}
    options |= {"optimizer": optim.SGD(model.parameters(), 0.1), "compile": False, "live": False}
    nbt.fit(model, (tokens[:2], tokens[:2]), validation=(tokens[:20], tokens[:20]), **options)
    tracemalloc.start()
    try:
        options |= {"validation": kind((tokens, tokens)), "metrics": "accuracy"}
        run = nbt.fit(model, (tokens[:2], tokens[:2]), **options)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
    whole = options["loss"](model(nbt.tensor(tokens)), tokens).item()
    assert run.history["val_loss"] == [pytest.approx(whole, rel=1e-5)]


@dataclass
class Result:
    scores: nbt.Tensor
    penalty: nbt.Tensor


@batchings
@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (lambda x: (x, None), lambda out, y: nn.cross_entropy(out[0], y, WEIGHTS)),
        (lambda x: {"state": x.T}, lambda out, y: nn.cross_entropy(out["state"].T, y, WEIGHTS)),
        (lambda x: Result(x, x.mean()), lambda r, y: nn.cross_entropy(r.scores, y) * r.penalty),
        (lambda x: Result(x, x.sum()), lambda r, y: nn.cross_entropy(r.scores, y) + r.penalty),
    ],
)
def test_an_output_may_have_parts(model, loss, batch, either_size):
    found = measured(SCORES, LABELS, loss, "accuracy", model=model, batch=batch)
    whole = loss(model(nbt.tensor(SCORES)), nbt.tensor(LABELS)).item()
    assert found["val_loss"] == pytest.approx(whole, rel=1e-5)
    assert found["val_accuracy"] == np.mean(SCORES.argmax(1) == LABELS)


def test_an_output_that_depends_on_the_batching_is_refused():
    with pytest.raises(nbt.DataError, match="neither a mean nor a sum"):
        measured(SCORES, LABELS, lambda out, y: out, model=lambda x: x.max())


def test_half_precision_does_not_overflow_over_the_whole_set():
    values, loss = np.full((ROWS, 1), 8.0), lambda p, y: ((p - y) ** 2).sum()
    found = measured(values, 0 * values, loss, model=lambda x: x.astype("float16"))
    assert found["val_loss"] == 64 * ROWS


# Padding

ENDS = np.cumsum(rng.integers(2, 9, 60))
STEP_LABELS = rng.integers(1, 4, ENDS[-1])
STEP_SCORES = SCORES[: ENDS[-1]]
SEQUENCES = np.split(STEP_SCORES, ENDS[:-1]), np.split(STEP_LABELS, ENDS[:-1])


def masked(p, y):
    each = nn.cross_entropy(p, nbt.maximum(y, 0), reduction="none")
    return (each * (y >= 0)).sum() / (y >= 0).sum()


def masked_by_hand(p, y):
    each = -nbt.take_along_axis(nn.log_softmax(p), y[..., None], -1)[..., 0]
    return (each * (y != 0)).sum() / (y != 0).sum()


@pytest.mark.parametrize("batch", [1, 7, 60])
@pytest.mark.parametrize(
    ("padding", "loss"),
    [
        (-100, nn.CrossEntropyLoss(ignore_index=-100)),
        (0, lambda p, y: nn.cross_entropy(p.reshape(-1, 4), y.reshape(-1), ignore_index=0)),
        (0, lambda p, y: nn.cross_entropy(p.transpose(1, 0, 2), y.T, ignore_index=0)),
        (-1, masked),
        (-1, lambda p, y: nn.cross_entropy(p, nbt.where(y < 0, 9, y), ignore_index=9)),
        (0, masked_by_hand),
    ],
)
def test_padding_does_not_count(padding, loss, batch, either_size):
    found = evaluated(Loader(SEQUENCES, batch, pad=(0, padding)), loss, "accuracy")
    assert found["val_accuracy"] == np.mean(STEP_SCORES.argmax(1) == STEP_LABELS)
    assert found["val_loss"] == pytest.approx(
        nn.cross_entropy(STEP_SCORES, STEP_LABELS).item(), rel=1e-5
    )


def test_a_metric_gets_padded_batches_as_one_or_is_refused():
    def f1(p, y):
        p, y = p.numpy(), y.numpy()
        return sk.f1_score(y[y > 0], p.argmax(-1)[y > 0], average="macro")

    batches = Loader(SEQUENCES, 7, pad=(0, -100))
    found = evaluated(batches, nn.CrossEntropyLoss(ignore_index=-100), f1)
    assert found["val_f1"] == sk.f1_score(STEP_LABELS, STEP_SCORES.argmax(1), average="macro")
    with pytest.raises(nbt.DataError, match=r"f1 needs .* the batches differ in shape"):
        evaluated(Loader(SEQUENCES, 7, pad=0), nn.cross_entropy, f1, steps=None)


@pytest.mark.parametrize("batch", [7, 60])
def test_padded_values_do_not_count(batch):
    def loss(p, y):
        return ((p - y) ** 2 * (y != -1)).sum() / (y != -1).sum()

    outputs, targets = STEP_SCORES[:, 0], STEP_SCORES[:, :2].sum(1)
    rows = np.split(outputs, ENDS[:-1]), np.split(targets, ENDS[:-1])
    found = evaluated(Loader(rows, batch, pad=(0, -1)), loss, ["mse", "r2"])
    assert found["val_mse"] == pytest.approx(found["val_loss"], rel=1e-5)
    assert found["val_r2"] == pytest.approx(sk.r2_score(targets, outputs), rel=1e-5)


def test_a_batch_may_be_all_padding():
    labels = np.where(LABELS, LABELS, -1)[::-1]
    found = measured(SCORES, labels, masked, "accuracy", batch=301)
    assert found["val_accuracy"] == np.mean((SCORES.argmax(1) == labels)[labels > 0])


def test_accuracy_follows_a_loss_that_shifts_the_targets():
    tokens = rng.integers(4, size=(20, 9))
    next_token = np.eye(4)[np.roll(tokens, -1, axis=1)]
    found = measured(
        next_token, tokens, lambda p, y: nn.cross_entropy(p[:, :-1], y[:, 1:]), "accuracy"
    )
    assert found["val_accuracy"] == 1


@pytest.mark.parametrize(
    ("outputs", "targets", "loss"),
    [
        (CHANCES, YES, nn.binary_cross_entropy),
        (CHANCES, YES, lambda p, y: nn.binary_cross_entropy_with_logits(p, y)),
        (SCORES, (SCORES[::-1] > 0).astype("f"), nn.binary_cross_entropy_with_logits),
        (SCORES, LABELS, nn.CrossEntropyLoss(ignore_index=0)),
        (SCORES, np.where(LABELS, LABELS, -100), nn.CrossEntropyLoss(ignore_index=-100)),
    ],
)
def test_the_confusion_matrix_agrees_with_the_curve(outputs, targets, loss, monkeypatch):
    spy, outputs, targets = Spy(monkeypatch), outputs[::5], targets[::5]
    right = f"{measured(outputs, targets, loss, 'accuracy', live=True)['val_accuracy']:.1%} right"
    preview = spy.setup.preview
    plotter = PredictionPlotter(preview.inputs, preview.targets, compare=preview.compare)
    assert right in plotter.plot(preview.predict).panel
    assert right in predictions.from_arrays(outputs, targets, outputs, loss).panel


def test_the_mean_error_of_the_dashboard_leaves_padding_out():
    outputs, targets = np.zeros((9, 3)), np.tile([2.5, 4, -1], (9, 1))
    prediction = predictions.from_arrays(
        outputs, targets, outputs, lambda p, y: (abs(p - y) * (y >= 0)).sum()
    )
    assert ">3.25<" in prediction.panel


# Tables


def table(text, **options):
    return nbt.read_table(io.StringIO(text), "label", **options)


TRAINING = "a,b,c,label\n1,0,0,bird\n0,1,0,cat\n0,0,1,dog\n"


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c,label\n0,1,0,cat\n0,0,1,dog\n",
        "label,c,a,b\nbird,0,1,0\ncat,0,0,1\ndog,1,0,0\n",
        "c,extra,b,a,label\n1,9,0,0,dog\n1,9,0,0,dog\n",
    ],
)
@pytest.mark.parametrize("form", [lambda data: data, nbt.batches, Loader])
def test_tables_are_matched_by_name(text, form):
    found = evaluated(form(table(TRAINING)), nn.cross_entropy, "accuracy", validation=table(text))
    assert found["val_accuracy"] == 1


@pytest.mark.parametrize(
    ("validation", "words"),
    [
        (table("a,b,d,label\n0,1,0,cat\n"), "'c' has no one match"),
        (table("a,b,c,label\n0,1,0,Cat\n"), r"\['Cat'\], which the training table"),
        (table("a,b,c,label\n0,1,0,1\n"), "the other has numbers"),
        (Loader(table("a,b,c,label\n0,1,0,cat\n")), "Pass the table itself"),
    ],
)
def test_tables_that_cannot_be_matched_are_refused(validation, words):
    with pytest.raises(nbt.DataError, match=words):
        evaluated(table(TRAINING), nn.cross_entropy, validation=validation)


def test_a_share_is_not_taken_for_validation_data():
    with pytest.raises(TypeError, match=r"validation is 0\.2, but must be data"):
        evaluated(table(TRAINING), nn.cross_entropy, validation=0.2)

"""The health of the layers, as it is read from a loop of one's own."""

import math

import numpy as np
import pytest
from training.problems import blobs

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.training.monitor.loop_health import LoopHealth
from nbtensor.training.monitor.loop_loss import LoopLoss, Scores


def measured(model, gradients, growth=1.01):
    """After a step that gives each layer's weights one gradient, and multiplies them."""
    health = LoopHealth(model)
    health.begin()
    with np.errstate(all="ignore"):
        with nbt.record():
            loss = sum((one.weight * g).sum() for one, g in zip(model, gradients, strict=True))
        loss.backward()
        model.load_state_dict({name: growth * x for name, x in model.state_dict().items()})
        return health.end(1).layers


def test_an_infinite_gradient_does_not_make_the_others_vanish():
    sound, broken = measured(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), [1.0, math.inf])
    assert sound.gradient == 1.0
    assert not math.isfinite(broken.gradient)


@pytest.mark.parametrize("gradient", [300.0, 1e-4])
def test_float16_gradients_have_their_true_size(gradient):
    (layer,) = measured(nn.Sequential(nn.Linear(2, 2)).to(dtype=nbt.float16), [gradient])
    assert layer.gradient == pytest.approx(gradient, rel=1e-3)
    assert layer.update == pytest.approx(0.01, rel=0.1)


def test_an_output_layer_with_no_gradient_is_not_dead():
    hidden, output = measured(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), [0.0, 0.0])
    assert (hidden.idle, output.idle) == (1.0, None)


def loop(lr=0.1, scale=1.0, std=None, watched=True, wrap=lambda step: step):
    nbt.random.seed(0)
    X, y = blobs()
    X, y = nbt.tensor(scale * X, dtype="float32"), nbt.tensor(y)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3))
    if std:
        nn.init.normal_(model[0].weight, std=std)
    optimizer = optim.SGD(model.parameters(), lr)

    @wrap
    def step():
        with nbt.record():
            loss = nn.cross_entropy(model(X), y)
        loss.backward()
        optimizer.step()
        return loss

    with nbt.live(steps=60, model=model if watched else None, optimizer=optimizer) as plot:
        for _ in range(60):
            plot.log(loss=step())
    return plot, step


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        ({}, []),
        ({"lr": 100}, ["rate_too_high"]),
        ({"lr": 1e-6}, ["rate_too_low"]),
        ({"std": 10}, ["saturation"]),
        ({"scale": 300}, ["unscaled_inputs"]),
    ],
)
def test_a_loop_has_the_findings_of_fit(fault, kinds):
    plot, _ = loop(**fault)
    assert [finding.kind for finding in plot.findings][:1] == kinds
    assert plot.health["0"][-1].activation == "tanh"
    assert plot.history == loop(**fault, watched=False)[0].history


def test_a_compiled_step_stays_compiled(caplog):
    plot, _ = loop(wrap=lambda step: nbt.jit(step))
    assert plot.history == loop(wrap=nbt.jit, watched=False)[0].history
    assert not caplog.records


def looped(model, pair, loss=nn.cross_entropy, lr=0.1, **options):
    """In batches, with plain numbers logged, and an evaluation before each step."""
    X, y = nbt.tensor(pair[0], dtype="float32"), nbt.tensor(pair[1])
    optimizer = optim.SGD(model.parameters(), lr)
    with nbt.live(steps=80, model=model, optimizer=optimizer, **options) as plot:
        for step in range(80):
            rows = slice(step % 10 * 60, step % 10 * 60 + 60)
            model(1000 * X[:2])
            with nbt.record():
                value = loss(output := model(X[rows]), y[rows])
            value.backward()
            optimizer.step()
            plot.log(loss=value.item())
    assert output.grad is None
    return plot


def sure(layer):
    nn.init.normal_(layer.weight, std=8)
    return layer


X, CLASSES = blobs(600)
VALUES, YES = X[:, :1].astype("float32"), (X[:, :1] > 0).astype("float32")
NOISE = np.random.default_rng(1).normal(size=(600, 1)).astype("float32")
LOGITS = nn.binary_cross_entropy_with_logits
LOOPS = {
    "classes": (None, lambda: nn.Linear(5, 3), CLASSES, nn.cross_entropy),
    "values": (None, lambda: nn.Linear(5, 1), VALUES, nn.mse_loss),
    "a loss that is not known": (None, lambda: nn.Linear(5, 1), VALUES, nn.l1_loss),
    "logarithms": (
        None,
        lambda: nn.Sequential(nn.Linear(5, 3), nn.LogSoftmax(-1)),
        CLASSES,
        nn.nll_loss,
    ),
    "one sigmoid": (
        None,
        lambda: nn.Sequential(nn.Linear(5, 1), nn.Sigmoid()),
        YES,
        nn.binary_cross_entropy,
    ),
    "two sigmoids": (
        "double_softmax",
        lambda: nn.Sequential(nn.Linear(5, 1), nn.Sigmoid()),
        YES,
        LOGITS,
    ),
    "a softmax in the model": (
        "double_softmax",
        lambda: nn.Sequential(nn.Linear(5, 3), nn.Softmax(-1)),
        CLASSES,
        nn.cross_entropy,
    ),
    "a softmax after it": (
        "double_softmax",
        lambda: nn.Linear(5, 3),
        CLASSES,
        lambda s, y: nn.cross_entropy(nn.softmax(s), y),
    ),
    "sure classes": ("high_first_loss", lambda: sure(nn.Linear(5, 3)), CLASSES, nn.cross_entropy),
    "far values": ("high_first_loss", lambda: nn.Linear(5, 1), VALUES + 50, nn.mse_loss),
    "a rare class": (
        "one_class",
        lambda: nn.Linear(5, 2),
        (NOISE[:, 0] > 1.3) * 1,
        nn.cross_entropy,
    ),
    "noise for classes": (
        "no_progress",
        lambda: nn.Linear(5, 3),
        np.arange(600) % 3,
        nn.cross_entropy,
    ),
    "noise for values": ("no_progress", lambda: nn.Linear(5, 1), NOISE, nn.mse_loss),
}

RARE = (NOISE[:, 0] > 1.3) * 1
for words, options in {
    "weights": {"weight": np.array([1, 2, 1.5], "float32")},
    "smoothing": {"label_smoothing": 0.1},
    "both": {"weight": np.array([1, 2, 1.5], "float32"), "label_smoothing": 0.1},
}.items():
    reweighed = nn.CrossEntropyLoss(**options)
    for name in ("classes", "a softmax in the model", "sure classes", "noise for classes"):
        LOOPS[f"{name}, {words}"] = (*LOOPS[name][:3], reweighed)
    LOOPS[f"a rare class, {words}"] = ("one_class", lambda: nn.Linear(5, 3), RARE, reweighed)
    LOOPS[f"a softmax after it, {words}"] = (
        *LOOPS["a softmax after it"][:3],
        lambda s, y, loss=reweighed: loss(nn.softmax(s), y),
    )
POSITIVE = nn.BCEWithLogitsLoss(pos_weight=nbt.tensor([3.0]))
LOOPS |= {
    "two sigmoids, weights": (*LOOPS["two sigmoids"][:3], POSITIVE),
    "one logit, weights": (None, lambda: nn.Linear(5, 1), YES, POSITIVE),
    "noise for a logit": ("no_progress", lambda: nn.Linear(5, 1), 1.0 * (NOISE > 0.7), POSITIVE),
    "squared shares": (
        None,
        lambda: nn.Sequential(nn.Linear(5, 2), nn.Softmax(-1)),
        np.hstack([YES, 1 - YES]),
        nn.mse_loss,
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_gradient_at_the_output_tells_what_the_loss_compares(name):
    kind, make, y, loss = LOOPS[name]
    nbt.random.seed(0)
    found = looped(make(), (X, y), loss).findings
    assert [finding.kind for finding in found][:1] == [kind] * bool(kind)


def test_a_loop_that_names_its_data_gets_the_leak_and_the_columns():
    data = X * [1, 500, 1, 1, 1], CLASSES
    held_out = nbt.data.ArrayDataset(*(part[:50] for part in data))
    leak, scale, *_ = looped(nn.Linear(5, 3), data, data=data, validation=held_out).findings
    assert "50 of the 50" in leak.evidence and "gets column 1 (mean" in scale.evidence
    with pytest.raises(TypeError, match="pass data= too"):
        nbt.live(validation=data)
    with pytest.raises(TypeError, match=r"data is a Mapped.*Pass arrays"):
        nbt.live(data=held_out.map(print))


def test_a_few_rows_of_many_classes_do_not_make_a_constant_look_good():
    rng = np.random.default_rng(0)
    scores, y = rng.normal(0, 0.1, (16, 1000)), rng.integers(1000, size=16)
    loss = float(nn.cross_entropy(scores, y))
    gradient = nbt.grad(lambda z: nn.cross_entropy(z, y))(nbt.tensor(scores)).numpy()
    found = LoopLoss().figures([Scores(scores, gradient)], loss)
    assert found["constant_loss"] == pytest.approx(math.log(1000), rel=0.01)

"""An optimiser that is left over from an earlier model or run is refused, and no other."""

import numpy as np
import pytest
from problems import blobs, classifier

import nbtensor as nbt
from nbtensor import nn, optim

either_way = pytest.mark.parametrize("compile", [True, False])
X, y = blobs()


def fit(model, optimizer, compile=False, loss=nn.cross_entropy, steps=4, **options):
    options |= {"compile": compile, "steps": steps, "live": False}
    return nbt.fit(model, (X, y), loss=loss, optimizer=optimizer, **options)


@either_way
@pytest.mark.parametrize("form", ["module", "function", "frozen"])
def test_a_replaced_layer_is_refused_before_any_step(compile, form):
    net = classifier()
    optimizer, before = optim.SGD(net.parameters()), net[0].weight.numpy()
    net[3].requires_grad_(form != "frozen")
    net[3] = nn.Linear(7, 4)
    with pytest.raises(nbt.GradientError, match=r"\(3, 7\).*3\.weight.*new optimiser"):
        fit((lambda x: net(x)) if form == "function" else net, optimizer, compile)
    np.testing.assert_array_equal(net[0].weight.numpy(), before)
    assert fit(net, optim.SGD(net.parameters())).status == "finished"


@either_way
def test_a_replaced_tensor_of_a_plain_function_is_refused(compile):
    w, b = nn.Parameter(np.ones((5, 3), "f")), nn.Parameter(np.zeros(3, "f"))
    optimizer = optim.SGD([w, b])
    assert fit(lambda x: x @ w + b, optimizer, compile).status == "finished"
    w = nn.Parameter(np.ones((5, 3), "f"))
    with pytest.raises(nbt.GradientError, match=r"not a tensor of shape \(5, 3\)"):
        fit(lambda x: x @ w + b, optimizer, compile)


@either_way
def test_an_optimiser_may_hold_less_or_more_than_the_model(compile):
    net, spare, scale = classifier(), nn.Linear(7, 2), nn.Parameter(1.0)

    def loss(scores, target):
        return nn.cross_entropy(scores * scale, target)

    fit(net, optim.SGD([*net[3].parameters(), scale]), compile, loss)
    assert scale.item() != 1
    both = optim.SGD(net.parameters() + spare.parameters())
    assert fit(net, both, compile, loss).status == "finished"
    net[0] = nn.Linear(5, 7).requires_grad_(False)
    assert fit(net, both, compile).status == "finished"


@pytest.mark.parametrize(
    "schedule",
    [
        optim.CosineDecay(4),
        optim.Warmup(2, optim.LinearDecay(2)),
        optim.OneCycle(4, rise=0.5),
        lambda step: 1 - step / 3,
    ],
)
def test_a_schedule_that_has_run_down_is_refused(schedule):
    net = classifier()
    optimizer = optim.SGD(net.parameters(), schedule=schedule)
    fit(net, optimizer)
    with pytest.raises(ValueError, match=r"taken 4 steps.*run down.*new optimiser"):
        fit(net, optimizer)
    optimizer.schedule = None
    assert fit(net, optimizer).status == "finished"


@pytest.mark.parametrize(
    "schedule",
    [
        lambda step: step / 10,
        lambda step: nbt.maximum(step - 20, 0),
        lambda step: abs(step - 4),
        lambda step: 1e-6,
        optim.CosineDecay(4, end=0.01),
        optim.CosineDecay(4, restart=True),
        optim.OneCycle(5, rise=0.5),
        optim.ExponentialDecay(0.01),
    ],
)
def test_a_schedule_with_some_way_to_go_is_taken(schedule):
    net = classifier()
    optimizer = optim.SGD(net.parameters(), schedule=schedule)
    assert [fit(net, optimizer).status for _ in range(2)] == ["finished"] * 2


def test_a_finished_checkpoint_opens_but_is_not_carried_on_at_a_rate_of_0(tmp_path):
    net, path = classifier(), tmp_path / "run.safetensors"
    optimizer = optim.SGD(net.parameters(), schedule=optim.CosineDecay(4))
    fit(net, optimizer, checkpoint=path)
    assert fit(net, optimizer, checkpoint=path).resumed_at == 4
    with pytest.raises(ValueError, match="run down to 0"):
        fit(net, optimizer, checkpoint=path, steps=8)

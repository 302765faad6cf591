"""`live(model=...)` round a PyTorch loop."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nbtensor as nbt

pytestmark = pytest.mark.filterwarnings("error::nbtensor.display.guard.DisplayWarning")


class Net(nn.Module):
    def __init__(self, bend=torch.tanh, end=lambda x: x):
        super().__init__()
        self.fc1, self.fc2, self.bend, self.end = nn.Linear(5, 16), nn.Linear(16, 3), bend, end

    def forward(self, x):
        return self.end(self.fc2(F.dropout(self.bend(self.fc1(x)), 0.1)))


def train(order="zfbsl", lr=0.1, scale=1.0, change=None, watched=True, **options):
    """Each letter of `order` is one line of the loop."""
    torch.manual_seed(0)
    y = torch.arange(120) % 3
    X = scale * (torch.randn(120, 5) + 2 * torch.randn(3, 5)[y])
    model = Net(**options)
    if change:
        change(model)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    with nbt.live(steps=60, model=model if watched else None, optimizer=optimizer) as plot:
        for _ in range(60):
            for line in order:
                if line == "f":
                    loss = F.cross_entropy(model(X), y)
                elif line == "l":
                    plot.log(loss=loss)
                elif line == "e":
                    with torch.no_grad():
                        model(100 * X)
                elif line == "b":
                    loss.backward()
                else:
                    (optimizer.step if line == "s" else optimizer.zero_grad)()
    assert not torch.overrides.has_torch_function((X,))
    assert not any(layer._forward_hooks for layer in model.modules())
    return plot


@pytest.mark.parametrize("order", ["fbszl", "fzbsl", "flzbs", "zfblsz", "ezfbsl"])
def test_the_order_of_the_lines_makes_no_difference(order):
    plot, usual = train(order), train()
    assert plot.history == train(order, watched=False).history
    for name in ("fc1", "fc2"):
        first, expected = plot.health[name][0], usual.health[name][0]
        assert first.step == 0 and first.gradient > 0 and first.gradients and first.activations
        assert plot.health[name][-1].step >= 58 and all(x.update for x in plot.health[name])
        assert order[0] == "e" or first == expected  # an evaluation draws other random numbers
    assert plot.health["fc1"][0].activation == "tanh" and plot.findings == []


def test_the_update_is_that_of_one_step():
    layer = train().health["fc2"][0]
    weights = Net().fc2.weight.numel() + 3
    size = layer.weight_std * weights**0.5
    assert layer.update == pytest.approx(0.1 * layer.gradient * weights**0.5 / size, rel=0.1)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ({"lr": 100, "bend": F.relu}, "rate_too_high"),
        ({"lr": 1e-6}, "rate_too_low"),
        ({"scale": 300}, "unscaled_inputs"),
        ({"change": lambda m: nn.init.normal_(m.fc1.weight, std=10)}, "saturation"),
        ({"change": lambda m: nn.init.constant_(m.fc1.bias, -9), "bend": F.relu}, "dead_units"),
        ({"change": lambda m: nn.init.normal_(m.fc2.weight, std=30)}, "high_first_loss"),
        ({"change": lambda m: setattr(m, "spare", nn.Linear(2, 2))}, "no_gradient"),
        ({"end": lambda x: x.softmax(1)}, "double_softmax"),
    ],
)
def test_findings_where_the_gradients_are_cleared_before_logging(fault, kind):
    assert [finding.kind for finding in train("fbszl", **fault).findings][:1] == [kind]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["lazy", "scripted"])
def test_unusual_models_and_gradients_that_add_up(kind):
    model = nn.LazyLinear(1) if kind == "lazy" else torch.jit.script(nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with nbt.live(model=model) as plot:
        for step in range(1, 9):
            (loss := model(torch.ones(3)).sum()).backward()
            if step % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
            plot.log(loss=loss)
    assert plot.health["model"][0].gradient == 4 and plot.health["model"][0].update > 0


def test_an_error_in_the_loop_leaves_nothing_behind():
    model = Net()
    with pytest.raises(RuntimeError), nbt.live(model=model):
        model(torch.ones(1, 9))
    assert not torch.overrides.has_torch_function((torch.ones(1),)) and not model._forward_hooks


def scaled(scale, loss=F.cross_entropy):
    torch.manual_seed(0)
    X, model = torch.randn(120, 5), Net()
    y = X[:, :3].argmax(1) if loss is F.cross_entropy else X[:, :3]
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    scaler = torch.amp.GradScaler("cpu", scale, enabled=scale != 1)
    with nbt.live(steps=60, model=model, optimizer=optimizer) as plot:
        for _ in range(60):
            optimizer.zero_grad()
            scaler.scale(value := loss(model(X), y)).backward()
            plot.log(loss=value)
            scaler.step(optimizer)
            scaler.update()
    return plot


@pytest.mark.parametrize("loss", [F.cross_entropy, F.mse_loss])
def test_a_gradient_scaler_changes_no_figure(loss):
    plot, plain = scaled(2.0**16, loss), scaled(1, loss)
    for name in ("fc1", "fc2"):
        assert plot.health[name][0] == plain.health[name][0]
    assert plot.findings == plain.findings == []


def test_a_step_that_a_scaler_skips_is_no_finding():
    plot = scaled(2.0**26, lambda scores, y: F.mse_loss(scores.half().float(), y))
    assert plot.history["loss"][-1] < plot.history["loss"][0] / 2 and plot.findings == []
    assert plot.health["fc2"] and all(0 < x.gradient < 1 for x in plot.health["fc2"])

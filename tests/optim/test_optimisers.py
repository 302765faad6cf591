"""How optimisers use gradients, keep their state, and follow their settings."""

import copy
import math
import pickle

import numpy as np
import pytest
from graph_runner import run_nodes

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch

KINDS = [optim.SGD, optim.Adam, optim.AdamW, optim.RMSProp, optim.Adagrad, optim.Adadelta]


def backward(*params, accumulate=False):
    """Gives each parameter a gradient of 1."""
    with nbt.record():
        total = sum(p.sum() for p in params)
    total.backward(accumulate=accumulate)


def descend(optimizer, steps=1):
    for _ in range(steps):
        with nbt.record():
            loss = sum((p**4).sum() for p in optimizer.params)
        loss.backward()
        optimizer.step()


def elaborate(kind):
    a, b = nn.Parameter([1.0, -2.0]), nn.Parameter([[0.5]])
    schedule = optim.Warmup(2, optim.CosineDecay(6))
    groups = [{"params": [a]}, {"params": b, "lr": 0.05, "weight_decay": 0.1}]
    return kind(groups, lr=0.01, schedule=schedule, clip_norm=20.0, clip_value=25.0)


def values(optimizer):
    return np.concatenate([p.numpy().ravel() for p in optimizer.params]).tolist()


def test_a_step_uses_the_gradient_up_but_leaves_it_readable():
    p = nn.Parameter(1.0)
    optimizer = optim.SGD([p], lr=0.25)
    with pytest.raises(nbt.GradientError, match="backward"):
        optimizer.step()
    backward(p)
    optimizer.step()
    with pytest.raises(nbt.GradientError, match="fresh"):
        optimizer.step()
    assert (p.item(), p.grad.item(), optimizer.steps) == (0.75, 1, 1)
    optimizer.zero_grad()
    assert p.grad is None


def test_a_parameter_with_no_fresh_gradient_is_skipped():
    a, b = nn.Parameter(0.0), nn.Parameter(0.0)
    optimizer = optim.SGD([a, b], lr=1, momentum=0.5)
    for used in [(a, b), (a,)]:
        backward(*used)
        optimizer.step()
    assert values(optimizer) == [-2.5, -1]


def test_a_step_restarts_accumulation():
    p = nn.Parameter(0.0)
    optimizer = optim.SGD([p], lr=1)
    for passes in (3, 2):
        for _ in range(passes):
            backward(p, accumulate=True)
        optimizer.step()
    assert p.item() == -5


def test_a_graph_keeps_the_weights_from_before_a_step():
    p = nn.Parameter(np.full(20, 3.0))
    with nbt.record():
        loss = (p * p).sum()
    loss.backward(retain_graph=True)
    optim.SGD([p], lr=1).step()
    loss.backward()
    assert (p[0].item(), p.grad[0].item()) == (-3, 6)


def test_a_rule_of_ones_own_may_keep_its_inputs_as_state():
    class Previous(optim.Optimizer):
        def initial_state(self, param):
            return (param,)

        def update(self, param, grad, state):
            return param - self.lr * grad, (param,)

    optimizer = Previous([nn.Parameter(1.0)], lr=0.125, schedule=lambda step: 2)
    descend(optimizer)
    assert (values(optimizer), optimizer.state_dict()["state.0.0"].item()) == ([0], 1)


def test_groups_follow_the_optimiser_except_where_they_differ():
    a, b, c = (nn.Parameter(0.0) for _ in range(3))
    optimizer = optim.SGD([{"params": [a]}, {"params": [b], "lr": 3}], lr=1)
    optimizer.add_param_group({"params": [c]})
    optimizer.lr = 2.0
    optimizer.param_groups[2]["lr"] *= 4
    backward(a, b, c)
    optimizer.step()
    assert values(optimizer) == [-2, -3, -8]


def test_any_function_of_the_step_is_a_schedule():
    p = nn.Parameter(0.0)
    optimizer, rates = optim.SGD([p], lr=2, schedule=lambda step: 1 if step < 2 else 0.25), []
    for _ in range(3):
        rates.append(optimizer.current_lr)
        backward(p)
        optimizer.step()
    assert (rates, p.item(), p.dtype, optimizer.lr) == ([2, 2, 0.5], -4.5, nbt.float32, 2)


@pytest.mark.parametrize(
    ("schedule", "steps", "factors"),
    [
        (optim.CosineDecay(4), [2, 4, 6], [0.5, 0, 0]),
        (optim.CosineDecay(4, restart=True), [2, 4, 6], [0.5, 1, 0.5]),
        (optim.Warmup(4, optim.InverseSqrtDecay(4)), [0, 3, 4, 16], [0.25, 1, 1, 0.5]),
        (optim.OneCycle(10, end=0.5), [9, 50], [0.5, 0.5]),
    ],
)
def test_schedules_beyond_their_first_stretch(schedule, steps, factors):
    assert schedule(steps).tolist() == pytest.approx(factors)


def test_clipping_as_a_setting_leaves_grad_as_it_was():
    p = nn.Parameter([0.0, 0.0])
    p.grad = [30.0, 40.0]
    optim.SGD([p], lr=1, clip_norm=5).step()
    assert (p.tolist(), p.grad.tolist()) == (pytest.approx([-3, -4]), [30, 40])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("order", "norm"), [(1, 700), (2, 500), (math.inf, 400)])
def test_clipping_by_hand_returns_the_norm_of_the_fresh_gradients(order, norm, dtype):
    a, b, stale = (nn.Parameter(nbt.zeros(1, dtype)) for _ in range(3))
    a.grad, b.grad, stale.grad = [300.0], [-400.0], [999.0]
    optim.SGD([stale]).step()
    assert optim.clip_grad_norm_([a, b, a, stale], norm / 2, order).item() == norm
    assert [p.grad.item() for p in (a, b, stale)] == pytest.approx([150, -200, 999])


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_or_copied_optimiser_carries_on_exactly(kind):
    first, second = elaborate(kind), elaborate(kind)
    descend(first, 3)
    first.lr, first.param_groups[1]["lr"] = 0.02, 0.03
    second.load_state_dict({name: x.numpy() for name, x in first.state_dict().items()})
    for mine, theirs in zip(second.params, first.params, strict=True):
        mine[...] = theirs
    others = [second, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    descend(first, 3)
    for other in others:
        descend(other, 3)
        assert (values(other), other.steps) == (values(first), 6)


@pytest.mark.parametrize("lr", [0, 2, np.float32(0.5)])
def test_a_rate_is_saved_whatever_kind_of_number_it_was_set_to(lr):
    source, target = (optim.SGD([nn.Parameter(0.0)], lr=0.1) for _ in range(2))
    source.lr, source.momentum = lr, np.float32(0.25)
    target.load_state_dict(source.state_dict())
    assert (target.lr, target.momentum) == (lr, 0.25)


def test_another_optimisers_state_is_refused_whole():
    source, target = elaborate(optim.Adadelta), elaborate(optim.Adagrad)
    descend(source)
    with pytest.raises(nbt.ShapeError, match=r"state.0.1 has shape \(2,\).*rho is not"):
        target.load_state_dict(source.state_dict())
    assert target.steps == 0


def replay(trace, assignments):
    """Run a traced step on NumPy, and store what it wrote."""
    known = {node: cell.buffer for node, cell in trace.captured.items()}
    known |= {node: np.float64(read()) for node, read in trace.settings.items()}
    for node, value in zip(assignments, run_nodes(assignments, known), strict=True):
        trace.captured[node.inputs[0]].buffer[...] = value


@pytest.mark.parametrize("kind", KINDS)
def test_one_traced_step_serves_a_whole_run_whose_settings_change(kind):
    eager, traced, trace = elaborate(kind), elaborate(kind), Trace()
    fixed = traced._fixed_settings()
    with Switch(trace=trace):
        descend(traced)
    assignments = trace.assignments()
    for step in range(6):
        for optimizer in (eager, traced):
            optimizer.lr, optimizer.clip_norm = 0.01 * (step + 1), 20.0 - step
            optimizer.param_groups[1]["lr"] *= 0.5
        descend(eager)
        replay(trace, assignments)
    assert values(traced) == pytest.approx(values(eager), 1e-5)
    assert (traced.steps, traced._fixed_settings()) == (6, fixed)


@pytest.mark.parametrize(
    "change",
    [
        lambda o: setattr(o, "schedule", optim.StepDecay(2)),
        lambda o: setattr(o, "clip_norm", None),
        lambda o: setattr(o, "momentum", 0.9),
        lambda o: o.param_groups[0].update(lr=0.5),
        lambda o: o.param_groups[1].update(weight_decay=0.0),
        lambda o: o.add_param_group({"params": [nn.Parameter(0.0)]}),
    ],
)
def test_a_change_to_the_formula_changes_what_compiled_code_assumes(change):
    optimizer = elaborate(optim.SGD)
    before = optimizer._fixed_settings()
    change(optimizer)
    assert optimizer._fixed_settings() != before


P = nn.Parameter([1.0])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: optim.SGD(nn.Linear(1, 1)), TypeError, "model.parameters"),
        (lambda: optim.SGD(P), TypeError, r"\[x\]"),
        (lambda: optim.SGD([]), ValueError, "no parameters"),
        (lambda: optim.SGD([nbt.tensor(1)]), TypeError, "int64"),
        (lambda: optim.SGD([P], lr=-1), ValueError, "lr is -1"),
        (lambda: optim.SGD([P], lr=math.nan), ValueError, "lr is nan"),
        (lambda: optim.SGD([P], lr=optim.StepDecay(1)), TypeError, "schedule="),
        (lambda: optim.Adam([P], betas=(0.9, 1)), ValueError, r"betas\[1\]"),
        (lambda: optim.Adam([P], clip_norm=0), ValueError, "clip_norm is 0"),
        (lambda: optim.SGD([{"params": [P]}, {"params": [P]}]), ValueError, "two groups"),
        (lambda: optim.SGD([{"lr": 1}]), TypeError, "'params'"),
        (lambda: descend(optim.SGD([{"params": [P], "rate": 1}])), ValueError, "'rate'.*'lr'"),
        (lambda: optim.CosineDecay(0), ValueError, "steps is 0"),
        (lambda: optim.OneCycle(10, rise=1), ValueError, "no room"),
        (lambda: setattr(optim.StepDecay(1), "gamma", 0.5), AttributeError, "a new one"),
        (lambda: optim.clip_grad_norm_([nn.Parameter(1.0)], 1), nbt.GradientError, "backward"),
        (lambda: optim.clip_grad_value_([P], -1), ValueError, "above 0"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("kind", KINDS)
def test_a_rule_that_is_traced_once_moves_each_parameter_as_eager_code_does(kind):
    def optimizer():
        starts = [0.5, [1.0, -2.0], [[0.5, 0.25, -1.0]], [1.5]]
        params = [nn.Parameter(nbt.tensor(x)) for x in starts]
        params += [nn.Parameter(nbt.tensor(x, dtype=nbt.float64)) for x in starts[1:3]]
        return kind(params, lr=0.01, weight_decay=0.1, schedule=optim.CosineDecay(6))

    ours, theirs = optimizer(), optimizer()
    step = nbt.jit(lambda: descend(ours), strict=True)
    for _ in range(3):
        step(), descend(theirs)
    np.testing.assert_allclose(values(ours), values(theirs), rtol=1e-5)
    sums = [node for node in step._latest.graph().nodes if node.op.name == "astype"]
    assert len(sums) < 16  # each setting is converted once, and not for each parameter

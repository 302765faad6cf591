import weakref

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def attached(value):
    tensor = nbt.tensor(value)
    tensor.attach_grad()
    return tensor


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("ran_backward", [False, True])
@pytest.mark.parametrize(
    ("function", "phase", "op", "kind"),
    [
        (lambda x: nbt.log(x * 2 - 1), "forward", "log", "NaN"),
        (lambda x: 1 / nbt.exp(200 - x * 200), "forward", "exp", "inf"),
        (lambda x: (x + 1) / x, "forward", "divide", "inf"),
        (lambda x: nbt.sqrt(x * 2) + x, "backward", "sqrt", "inf"),
        (lambda x: (x * 2) ** 0.5 * 0, "backward", "power", "NaN"),
    ],
)
def test_the_first_op_at_fault_is_named(function, phase, op, kind, size, keep, ran_backward):
    x = attached(np.float32([1, 1, 0, *[1] * (size - 3)]))
    with nbt.record(keep=keep):
        y = (function(x) * 3).sum()
    if ran_backward:
        y.backward()
    grad = x.grad
    fault = nbt.find_nan(y)
    assert (fault.phase, fault.op, fault.kind, fault.certain) == (phase, op, kind, True)
    assert (fault.count, fault.index, fault.shape) == (1, (2,), (size,))
    assert fault.source.line == function.__code__.co_firstlineno
    assert x.grad is grad
    if not ran_backward:
        y.backward()  # nothing was freed by looking


def test_the_report_has_the_inputs_the_line_and_the_way_out():
    x = attached([1.0, -2.0])
    with nbt.record(), nbt.scope("head"):
        y = 3 * nbt.log(x).sum()  # é
    fault = nbt.find_nan(y)
    assert fault.inputs[0].tolist() == [1, -2]
    assert fault.source.text[fault.source.start : fault.source.end] == "nbt.log(x)"
    assert str(fault).splitlines()[:5] == [
        "The first NaN came from log, in the forward pass.",
        f"  test_find_nan.py, line {fault.source.line}: y = 3 * nbt.log(x).sum()  # é",
        "  in head",
        "  1 of 2 values, first at [1]: log(-2) = NaN",
        "  input 0: shape (2,), from -2 to 1",
    ]


def test_the_branch_not_taken_is_named_with_its_remedy():
    x = attached([-1.0, 4.0])
    with nbt.record():
        y = nbt.where(x > 0, nbt.sqrt(x), 0)
        safe = nbt.where(x > 0, nbt.sqrt(nbt.where(x > 0, x, 1)), 0)
    assert nbt.find_nan(y).op == "sqrt"
    assert "where(ok, sqrt(where(ok, x, 1)), 0)" in nbt.find_nan(y).advice
    assert nbt.find_nan(safe) is None


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_bad_data_is_blamed_and_not_the_layer_that_reads_it(bad):
    data = np.ones((30, 4), "float32")
    data[17, 2] = bad
    with nbt.record():
        loss = nn.Linear(4, 1)(data).sum()
    fault = nbt.find_nan(loss)
    assert (fault.op, fault.index, fault.inputs) == ("input", (17, 2), ())


@pytest.mark.parametrize("keep", [False, True])
def test_a_mask_is_no_fault_until_it_hides_a_whole_row(keep):
    scores = attached(np.ones((2, 3), "float32"))
    with nbt.record(keep=keep):
        fine = nn.scaled_dot_product_attention(scores, scores, scores, is_causal=True).sum()
        hidden = nn.softmax(scores + nbt.tensor([[0.0], [-nbt.inf]])).sum()
    assert nbt.find_nan(fine) is None
    assert (nbt.find_nan(hidden).op, nbt.find_nan(hidden).index) == ("softmax", (1, 0))


def test_shares_that_overflow_only_together_are_found():
    x = attached(1e-30)
    with nbt.record():
        h = x + 0
        y = h * 3e38 + h * 3e38
    fault = nbt.find_nan(y)
    assert (fault.phase, fault.op, fault.number) == ("backward", "add", h._node().number)


def test_it_does_not_guess_when_the_inputs_have_changed_since(monkeypatch):
    monkeypatch.setattr("nbtensor.core.retention._LARGE_TOTAL", 0)
    w = attached(-np.ones(100_000))  # a small one is copied before the write
    with nbt.record():
        y = nbt.log(w * 2).sum()
    w[...] = 1
    y.backward()
    fault = nbt.find_nan(y)
    assert fault.op is None and not fault.certain and "record(keep=True)" in str(fault)


def rnn_loss(weight, steps, spoil):
    """Its first state is held by nothing but the graph."""
    with nbt.record():
        h = nbt.zeros((steps.shape[1], len(weight)))
        for t, x in enumerate(steps):
            h = nbt.tanh(h @ weight + x @ weight.T)
            h = h + spoil(h * h, t == 5)
        return h.sum()


@pytest.mark.parametrize("batch", [8, 2000])
@pytest.mark.parametrize("as_numpy", [False, True])
@pytest.mark.parametrize("then", ["nothing", "clip", "step", "another pass"])
@pytest.mark.parametrize(
    ("spoil", "phase", "op"),
    [
        (lambda square, now: nbt.sqrt((square + 1) * (not now)), "backward", "sqrt"),
        (lambda square, now: nbt.log(square + 1 - 3 * now), "forward", "log"),
    ],
)
def test_it_finds_the_op_in_a_loop_after_backward(batch, as_numpy, then, spoil, phase, op):
    rng = np.random.default_rng(0)
    weight = nn.Parameter(rng.normal(0, 0.3, (16, 16)).astype("float32"))
    steps = rng.normal(size=(12, batch, 16)).astype("float32")
    steps = steps if as_numpy else nbt.tensor(steps)
    loss = rnn_loss(weight, steps, spoil)
    before = nbt.find_nan(loss)
    loss.backward()
    if then == "clip":
        weight.grad[...] = 0
    elif then == "step":
        nbt.optim.SGD([weight], lr=0.1).step()
    elif then == "another pass":
        rnn_loss(weight, steps, lambda square, now: square).backward()
    fault = nbt.find_nan(loss)
    assert (fault.phase, fault.op, fault.number) == (phase, op, before.number)


def test_a_nan_from_another_loss_is_not_laid_on_this_one():
    w = attached(np.zeros(100))
    with nbt.record():
        good, bad = (w * 2).sum(), nbt.sqrt(w).sum()
    good.backward()
    bad.backward()
    assert nbt.find_nan(good) is None and nbt.find_nan(bad).op == "sqrt"


def test_an_array_that_was_changed_since_is_not_blamed():
    w, x = attached(np.ones(100)), np.ones(100)
    with nbt.record():
        y = (w * x).sum()
    y.backward()
    x[3] = np.nan
    assert nbt.find_nan(y) is None


def test_a_small_batch_does_not_keep_its_data_set_alive():
    w, data = attached(np.ones(20, "float32")), np.ones((10_000, 20), "float32")
    with nbt.record():
        y = (w * data[:8]).sum()
    y.backward()
    alive = weakref.ref(data)
    del data
    assert alive() is None


def test_only_the_last_pass_that_met_a_nan_holds_its_inputs():
    w, losses, inputs = attached(np.ones(50_000)), [], []
    for _ in range(3):
        with nbt.record():
            x = -nbt.ones_like(w)
            losses.append(nbt.log(w * x).sum())
        inputs.append(weakref.ref(x._data))
        del x
        losses[-1].backward()
    assert [x() is not None for x in inputs] == [False, False, True]
    losses.clear()
    assert inputs[-1]() is None


@pytest.mark.parametrize("path", ["blocks.1", "heads.b.0", "plain.0", "inner.blocks.0"])
def test_a_layer_is_named_by_its_prefix_in_the_state_dict(path):
    class Net(nn.Module):
        def __init__(self, inner=None):
            self.blocks = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
            self.heads = nn.ModuleDict({"b": nn.Sequential(nn.Linear(3, 3))})
            self.plain, self.inner = [nn.Linear(3, 3)], inner

        def forward(self, x):
            for layer in (*self.blocks, self.heads["b"], *self.plain, self.inner.blocks[0]):
                with nbt.scope("mine"):
                    x = layer(nn.Softplus()(x) + 1)
            return x

    net = Net(Net())
    assert f"{path}.weight" in net.state_dict()
    dict(net.named_parameters())[f"{path}.weight"][...] = 3e38
    with nbt.record():
        loss = net(nbt.ones((2, 3))).sum()
    fault = nbt.find_nan(loss)
    assert fault.scope == path and f"in {path} (Linear)" in str(fault)


def test_looking_uses_up_no_random_number_and_moves_no_statistic():
    net = nn.Sequential(nn.Linear(4, 30), nn.BatchNorm1d(30), nn.Dropout(0.5))
    x = nbt.random.normal(0, 1, shape=(5, 4))
    with nbt.record():
        y = nbt.log(net(x)).sum()
    y.backward()
    mean = net[1].running_mean.tolist()
    nbt.random.seed(1)
    expected = nbt.random.normal(0, 1, shape=2).tolist()
    nbt.random.seed(1)
    assert nbt.find_nan(y).kind
    assert nbt.random.normal(0, 1, shape=2).tolist() == expected
    assert net[1].running_mean.tolist() == mean


def test_only_a_tensor_has_a_history():
    with pytest.raises(TypeError, match="ndarray has no graph"):
        nbt.find_nan(np.ones(2))
    assert nbt.find_nan(nbt.ones(2)) is None
    assert "record" in nbt.find_nan(nbt.ones(2) * nbt.nan).advice


def test_a_parameter_is_not_blamed_for_the_sum_of_its_gradient():
    x = attached(1e-30)
    with nbt.record():
        y = x * 3e38 + x * 3e38
    assert nbt.find_nan(y).headline == (
        "The first infinity came from adding up a parameter's gradient, in the backward pass"
    )


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (nbt.jit(lambda x: nbt.log(x - 5) * 2), "It began inside <lambda>."),
        (np.arccosh, "arccosh needs input of 1 or more."),
        (lambda x: x % 0, "The divisor is 0"),
        (lambda x: (x + 9) * 3e38, "The numbers grew too large for float32."),
    ],
)
def test_only_an_overflow_is_called_one(function, advice):
    x = attached([0.5])
    with nbt.record():
        y = function(x)
    assert nbt.find_nan(y).advice.startswith(advice)

"""`fit` on PyTorch's objects does what PyTorch's own loop does, compiled or not."""

import copy
import dataclasses
import gc
import logging
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain_loops import assert_close, assert_trains_alike, batches_of, plain_loop, sgd
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import nbtensor as nbt
from nbtensor.pytorch.translation import module as translation
from nbtensor.training.evaluation import measuring, metrics

either_way = pytest.mark.parametrize("compile", [True, False])


@pytest.fixture(autouse=True)
def _only_our_messages(caplog):
    caplog.handler.addFilter(ours := logging.Filter("nbtensor"))
    yield
    caplog.handler.removeFilter(ours)


def rows(count=24):
    source = torch.Generator().manual_seed(count)
    X = torch.randn(count, 4, generator=source)
    return X, X[:, :3].argmax(1)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def fit(model, data=None, optimizer=None, **options):
    options = {"loss": F.cross_entropy, "batch_size": 8, "shuffle": False, "live": False} | options
    data = rows() if data is None else data
    return nbt.fit(model, data, optimizer=optimizer or sgd(model), **options)


class Wrapped(nn.Module):
    """A layer that is `function(self, x)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.count, self.plain = function, 0, torch.zeros(6)
        self.register_buffer("total", torch.zeros(6))

    def forward(self, x):
        return self.function(self, x)


# Optimisers


def groups(model):
    first, *others = model.parameters()
    return [{"params": [first], "lr": 0.03, "weight_decay": 0.0}, {"params": others}]


OPTIMISERS = {
    "SGD": lambda m: optim.SGD(m.parameters(), 0.1),
    "Nesterov": lambda m: optim.SGD(groups(m), 0.1, 0.9, weight_decay=0.1, nesterov=True),
    "Adam": lambda m: optim.Adam(m.parameters(), 0.01, weight_decay=0.1, amsgrad=True),
    "decoupled": lambda m: optim.Adam(groups(m), weight_decay=2.0, decoupled_weight_decay=True),
    "AdamW": lambda m: optim.AdamW(groups(m), 0.01, (0.8, 0.9), weight_decay=0.5, fused=True),
    "RMSprop": lambda m: optim.RMSprop(m.parameters(), 0.001),
    "centered": lambda m: optim.RMSprop(m.parameters(), 0.001, momentum=0.5, centered=True),
    "Adagrad": lambda m: optim.Adagrad(m.parameters(), 0.1, 0.1, initial_accumulator_value=0.5),
    "Adadelta": lambda m: optim.Adadelta(m.parameters()),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_each_optimiser_compiles(name):
    assert_trains_alike(network(), rows(), F.cross_entropy, OPTIMISERS[name], compile=True)


def test_training_goes_back_and_forth_between_the_libraries():
    model, twin = network(nn.BatchNorm1d(6)), network(nn.BatchNorm1d(6))
    data, new = rows(20), lambda m: optim.SGD(m.parameters(), 0.1, 0.9)
    optimizer, batches = new(model), batches_of(data, 8)
    for _ in range(2):
        plain_loop(model, batches, F.cross_entropy, optimizer)
        fit(model, data, optimizer, compile=True)
    plain_loop(twin, batches * 4, F.cross_entropy, new(twin))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_frozen_layer_stays_until_a_callback_lets_it_learn():
    model, seen = network(), []
    model[0].requires_grad_(False)
    before = model[0].weight.clone()

    def unfreeze(run):
        seen.append(torch.equal(model[0].weight, before))
        model[0].requires_grad_(True)

    fit(model, epochs=2, on_evaluation=unfreeze, compile=True)
    assert seen == [True, False]


def test_parameters_that_have_taken_different_numbers_of_steps():
    model, twin, batches = network(), network(), batches_of(rows(), 8)
    optimizer, its_optimizer = (optim.Adam(m.parameters(), 0.01) for m in (model, twin))
    for learns in (False, True):
        for each in (model, twin):
            each[0].requires_grad_(learns)
        fit(model, None, optimizer, compile=True)
        plain_loop(twin, batches, F.cross_entropy, its_optimizer)
    assert_close(model.state_dict(), twin.state_dict())


def test_a_steered_rate_reaches_every_group():
    optimizer = optim.SGD(groups(model := network()), 0.3)
    fit(model, None, optimizer, on_evaluation=lambda run: run.set(lr=0.003), compile=False)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.003, 0.03])


SCHEDULERS = {
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, [0.1, 0.05], total_steps=12),
    "from zero": lambda o: lr_scheduler.LambdaLR(o, [lambda n: n / 12, lambda n: 0.9**n]),
}


@either_way
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_is_advanced_at_each_step(name, compile, monkeypatch):
    for home in ("schedules", "stepping"):
        monkeypatch.setattr(f"nbtensor.pytorch.training.{home}.MOST_STEPS", 5)
    model, twin = network(), network()
    ours, theirs = (SCHEDULERS[name](optim.Adam(groups(m), 0.02)) for m in (model, twin))
    run = fit(model, None, ours, epochs=4, compile=compile)
    batches = batches_of(rows(), 8, 4)
    expected = plain_loop(twin, batches, F.cross_entropy, theirs.optimizer, theirs)
    assert_close(run.history["loss"], expected)
    assert ours.get_last_lr() == theirs.get_last_lr()
    assert [x["lr"] for x in ours.optimizer.param_groups] == theirs.get_last_lr()


@either_way
def test_a_scheduler_is_left_at_the_last_step_of_a_run_that_ends_early(compile):
    scheduler = lr_scheduler.ExponentialLR(optim.SGD((model := network()).parameters(), 0.1), 0.9)
    X, y = rows(80)[0], torch.zeros(80, 3)
    y[50] = 1e30
    run = fit(model, (X, y), scheduler, loss=F.mse_loss, compile=compile)
    assert run.status == "diverged" and scheduler.last_epoch == 6
    assert scheduler.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.9**6)


def test_a_scheduler_for_each_epoch_and_one_that_is_forgotten(caplog):
    model, twin = network(), network()
    ours, theirs = (lr_scheduler.StepLR(sgd(m), 1, 0.5) for m in (model, twin))
    fit(model, None, ours.optimizer, epochs=3, on_evaluation=lambda run: ours.step(), compile=True)
    for _ in range(3):
        plain_loop(twin, batches_of(rows(), 8), F.cross_entropy, theirs.optimizer)
        theirs.step()
    assert_close(model.state_dict(), twin.state_dict())
    assert not caplog.text
    fit(model, None, ours.optimizer, compile=False)
    assert "does not advance" in caplog.text


# Falling back


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, g: g)


def counting(self, x):
    self.count += 1
    return x * self.count


def hooking(self, x):
    x.register_hook(torch.neg)
    return x


def replacing(self, x):
    self.total = self.total + x.detach().mean(0)
    return x + self.total


def seeding(self, x):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return x * torch.randn(6)


def inferring(self, x):
    with torch.inference_mode():
        twice = 2 * x
    return x + twice


def saving_roughly(self, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone):
        return x * x


def normalising_twice(self, x):
    def block(x):
        return F.batch_norm(x, self.total, self.total.new_ones(6), training=True).tanh()

    return checkpoint(block, x, use_reentrant=False)


OBSTACLES = {
    "hooks on the tensors that are saved": saving_roughly,
    "changes 1.total, which is in a block that checkpoint runs twice": normalising_twice,
    "seeds PyTorch's generator": seeding,
    "inference_mode": inferring,
    "use of lgamma, digamma": lambda self, x: (x.abs() + 1).lgamma() + (x.abs() + 1).digamma(),
    "depends on the values": lambda self, x: x if x.sum() > 0 else -x,
    "gradient of its own in Rounded": lambda self, x: Rounded.apply(x),
    "changes 1.count": counting,
    "changes 1.total": replacing,
    "hooks a gradient": hooking,
    "not one of its buffers": lambda self, x: x + self.plain.add_(0.1).clone(),
    "prints": lambda self, x: print(x.shape) or x,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_translated_runs_in_pytorch(reason, caplog):
    run = assert_trains_alike(network(Wrapped(OBSTACLES[reason])), rows(), F.cross_entropy)
    (line,) = caplog.messages
    assert run.backend == "eager" and "PyTorch's own kernels" in line and reason in line


def checkpointed(*layers, reentrant=False):
    wrapped = Wrapped(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant))
    wrapped.block = nn.Sequential(*layers)
    return wrapped


@pytest.mark.parametrize(
    ("middle", "backend"),
    [
        (lambda: [checkpointed(nn.BatchNorm1d(6), nn.Tanh())], "eager"),
        (lambda: [checkpointed(nn.BatchNorm1d(6), reentrant=True)], "eager"),
        (lambda: [checkpointed(Wrapped(averaging), nn.Tanh())], "eager"),
        (lambda: [checkpointed(nn.BatchNorm1d(6).eval(), nn.Tanh())], "llvm"),
        (lambda: [nn.BatchNorm1d(6), checkpointed(nn.Linear(6, 6), nn.ReLU(True))], "llvm"),
    ],
)
def test_a_block_under_checkpoint_changes_its_buffers_as_often_as_in_pytorch(middle, backend):
    assert assert_trains_alike(network(*middle()), rows(), F.cross_entropy).backend == backend


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_on_the_data_stops_only_its_own_gradients():
    def after(self, x):
        with torch.no_grad():
            mean = x.mean()
        return x - mean

    model = nn.Sequential(checkpointed(nn.Linear(4, 4), reentrant=True), network(Wrapped(after)))
    twin = copy.deepcopy(model)
    fit(model)
    plain_loop(twin, batches_of(rows(), 8), F.cross_entropy, sgd(twin))
    assert_close(model.state_dict(), twin.state_dict())


def test_an_iterator_is_neither_frozen_nor_advanced_by_the_attempt(caplog):
    model = network(Wrapped(lambda self, x: x / next(self.count)))
    model[1].count = iter(range(1, 100))
    assert_trains_alike(model, rows(), F.cross_entropy)
    assert "the iterator 1.count" in caplog.text


def hooked_loss(scores, y):
    if scores.requires_grad:
        scores.register_hook(torch.neg)
    return F.cross_entropy(scores, y)


@pytest.mark.parametrize("loss", [hooked_loss, lambda x, y: F.cross_entropy(Rounded.apply(x), y)])
def test_a_loss_keeps_a_gradient_of_its_own(loss):
    assert assert_trains_alike(network(), rows(), loss).backend == "eager"


def test_from_torch_refuses_to_lose_a_gradient_of_its_own_at_the_input():
    ours = nbt.from_torch(Wrapped(lambda self, x: Rounded.apply(x)), torch.ones(6))
    with pytest.raises(nbt.CompileError, match="of its own in Rounded"):
        nbt.grad(lambda x: ours(x).sum())(nbt.ones(6))


def clip_in_step(model, optimizer):
    step = optimizer.step
    optimizer.step = lambda: (nn.utils.clip_grad_norm_(model.parameters(), 0.01), step())


def scaled(self, x):
    return x * self.count.item() * self.plain * self.factors.tolist()[0]


CHANGES = {
    "a hook": (scaled, lambda m, o: m[3].weight.register_hook(torch.neg)),
    "a number": (scaled, lambda m, o: m[1].count.mul_(3)),
    "a list": (scaled, lambda m, o: m[1].factors.mul_(3)),
    "other memory": (scaled, lambda m, o: setattr(m[1].plain, "data", torch.arange(6.0))),
    "the step": (scaled, clip_in_step),
    "what learns": (lambda self, x: Rounded.apply(x), lambda m, o: m.requires_grad_(True)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_calls_is_noticed(name):
    def trained(train):
        function, change = CHANGES[name]
        optimizer = sgd(model := network(Wrapped(function)))
        vars(model[1]).update(count=torch.tensor(1.0), plain=torch.ones(6), factors=torch.ones(2))
        model[0].requires_grad_(False)
        train(model, optimizer)
        change(model, optimizer)
        train(model, optimizer)
        return model.state_dict()

    expected = trained(lambda m, o: plain_loop(m, batches_of(rows(), 8), F.cross_entropy, o))
    assert_close(trained(lambda m, o: fit(m, None, o)), expected)


def test_a_hook_on_a_weight_outside_the_model(caplog):
    model, scale = network(), nn.Parameter(torch.ones(3))
    scale.register_hook(torch.zeros_like)
    optimizer = optim.SGD([*model.parameters(), scale], 0.1)
    fit(model, None, optimizer, loss=lambda scores, y: F.cross_entropy(scores * scale, y))
    assert (scale == 1).all() and "hook on a gradient" in caplog.text


def test_a_setting_with_no_rule_is_refused_in_the_middle_of_a_run():
    group = (optimizer := sgd(model := network())).param_groups[0]
    with pytest.raises(ValueError, match=r"SGD with maximize\. Call fit again"):
        fit(model, None, optimizer, on_evaluation=lambda run: group.update(maximize=True), epochs=2)


def test_pythons_random_numbers_are_not_frozen(caplog):
    draws = []
    model = network(Wrapped(lambda self, x: x * random.random()))
    fit(model, on_evaluation=lambda run: draws.append(random.getstate()), epochs=2)
    assert "random numbers" in caplog.text and draws[0] != draws[1]


def caching(self, x):
    if not self.count:
        self.count, self.plain = 1, torch.arange(6.0)
    return x + self.plain


def test_a_cache_that_is_filled_once_is_no_obstacle(caplog):
    run = assert_trains_alike(network(Wrapped(caching)), rows(), F.cross_entropy)
    assert run.backend == "llvm" and not caplog.text


def test_one_line_names_all_that_is_missing(caplog):
    def loss(scores, y):
        return F.cross_entropy(scores.erfinv().nan_to_num(), y)

    model = network(Wrapped(lambda self, x: x.i0()))
    with pytest.raises(nbt.CompileError, match=r"optimiser NAdam, and .* use of i0, erfinv"):
        fit(model, None, optim.NAdam(model.parameters()), loss=loss, compile=True)


class Rebinding(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self):
        for x in self.param_groups[0]["params"]:
            x.data = x.data - 0.1 * x.grad.sign()


@pytest.mark.parametrize(
    "new", [optim.NAdam, Rebinding, lambda params: optim.SGD(params, 0.1, 0.9, dampening=0.5)]
)
def test_any_other_optimiser_takes_its_own_steps(new, caplog):
    assert_trains_alike(network(), rows(), F.cross_entropy, lambda m: new(m.parameters()))
    assert "no rule for" in caplog.text


def test_lbfgs_gets_its_closure():
    model = network()
    run = fit(model, None, optim.LBFGS(model.parameters(), max_iter=5), batch_size=None, epochs=4)
    assert run.history["loss"][-1] < run.history["loss"][0] / 10


def test_pytorchs_own_error_explains_a_mistake():
    X, y = rows()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fit(network(), (X[:, :3], y))
    with pytest.raises(IndexError, match="out of bounds"):
        fit(network(), (X, y + 1))


@either_way
def test_a_run_that_diverges_keeps_finite_weights(compile):
    model, (X, _) = nn.Linear(4, 4), rows()
    optimizer = optim.SGD(model.parameters(), 1e4, 0.5)
    run = fit(model, (X, X), optimizer, loss=F.mse_loss, epochs=20, compile=compile)
    kept = [*model.parameters(), *(x["momentum_buffer"] for x in optimizer.state.values())]
    assert run.status == "diverged" and all(x.isfinite().all() for x in kept)


# Models and losses


def averaging(self, x):
    with torch.no_grad():
        self.total.mul_(0.5).add_(x.mean(0))
    self.total.data.clamp_(-0.1, 0.1)
    return x - self.total


def test_a_buffer_that_the_model_writes_to():
    assert_trains_alike(network(Wrapped(averaging)), rows(), F.cross_entropy, compile=True)


def test_a_loss_that_reads_the_weights_and_has_one_of_its_own():
    def trained(train):
        model, scale = network(), nn.Parameter(torch.tensor(1.0))
        criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))

        def loss(scores, y):
            return criterion(scores * scale, y) + sum(x.square().sum() for x in model.parameters())

        train(model, loss, optim.SGD([*model.parameters(), scale], 0.05))
        return model.state_dict(), scale

    ours = trained(lambda m, loss, o: fit(m, None, o, loss=loss, compile=True))
    assert_close(ours, trained(lambda m, loss, o: plain_loop(m, batches_of(rows(), 8), loss, o)))


def test_a_value_that_changes_between_epochs_is_not_frozen():
    settings = {"weight": 1.0}
    run = fit(
        network(),
        loss=lambda scores, y: settings["weight"] * F.cross_entropy(scores, y),
        on_evaluation=lambda run: settings.update(weight=0.0),
        epochs=2,
        compile=True,
    )
    assert all(run.history["loss"][:3]) and not any(run.history["loss"][3:])


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    logits: torch.Tensor


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, labels=None, features=None):
        return Output(F.cross_entropy(logits := self.net(features), labels), logits)


@either_way
def test_dicts_are_keywords_for_a_model_that_gives_its_own_loss(compile):
    samples = [{"features": x, "labels": y} for x, y in zip(*rows(), strict=True)]
    loader, twin = DataLoader(samples, 8), network()
    run = fit(WithLoss(), loader, loss=None, validation=loader, compile=compile)
    expected = plain_loop(twin, batches_of(rows(), 8), F.cross_entropy, sgd(twin))
    assert_close(run.history["loss"], expected)
    assert_close(run.history["val_loss"], [F.cross_entropy(twin(rows()[0]), rows()[1]).item()])


@either_way
@pytest.mark.parametrize("as_function", [False, True])
def test_evaluation_is_in_eval_mode_and_the_modes_are_kept(as_function, compile):
    model, (X, y) = network(nn.Dropout(0.5), nn.BatchNorm1d(6)), rows(30)
    model[2].eval()
    wanted = {"accuracy": "accuracy", "top": lambda scores, y: torch.amax(scores)}
    given = (lambda x: model(x)) if as_function else model
    run = fit(given, None, sgd(model), validation=(X, y), metrics=wanted, compile=compile)
    assert [x.training for x in model] == [True, True, False, True, True]
    assert model[2].num_batches_tracked == 0
    scores = model.eval()(X).detach()
    expected = F.cross_entropy(scores, y), (scores.argmax(1) == y).float().mean(), scores.max()
    found = [run.history[f"val_{name}"][0] for name in ("loss", "accuracy", "top")]
    assert_close(found, [x.item() for x in expected])
    np.testing.assert_allclose(run.predict(X.numpy()), scores, atol=1e-6)


def test_a_large_validation_set_is_summed_batch_by_batch(monkeypatch):
    monkeypatch.setattr(measuring, "FEW_BYTES", 0)
    monkeypatch.setattr(metrics, "MOST_BYTES", 0)

    def loss(scores, y):
        return F.cross_entropy(scores.view(-1, 3), y.view(-1), ignore_index=0)

    model, (X, y) = network(), rows(44)
    X, y = X.view(-1, 2, 4), y.view(-1, 2)
    run = fit(model, (X, y), loss=loss, validation=DataLoader(TensorDataset(X, y), 5))
    assert_close(run.history["val_loss"], [loss(model(X), y).item()])
    with pytest.raises(nbt.DataError, match="all the rows at once"):
        by_length = {"loss": lambda scores, y: scores.sum() / len(y), "compile": False}
        fit(model, (X, y), validation=DataLoader(TensorDataset(X, y), 5), **by_length)


def test_a_model_in_eval_mode_trains_so_and_is_told(caplog):
    model = network(nn.Dropout(0.5)).eval()
    assert_trains_alike(model, rows(), F.cross_entropy, compile=True)
    assert "model.train()" in caplog.text


def test_pytorchs_seed_decides_the_dropout_and_the_order():
    def losses(seed):
        model = network(nn.Dropout(0.5))
        torch.manual_seed(seed)
        return fit(model, shuffle=True, compile=True).history["loss"]

    assert losses(1) == losses(1) != losses(2)


@pytest.mark.parametrize("middle", [nn.ReLU(), Wrapped(lambda self, x: x.relu() * x.i0())])
def test_the_layers_health_is_measured(middle):
    model = network(middle)
    run = fit(model, epochs=2)
    before = copy.deepcopy(model.state_dict())
    assert list(run.health) == ["0", "3"]
    assert all(x.gradient > 0 and x.activations for layer in run.health.values() for x in layer)
    assert run.health["0"][-1].activation == "relu"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_finding_is_tried_on_a_copy():
    model = network()
    run = fit(model, None, optim.Adam(model.parameters(), 1e-8), epochs=100)
    before = copy.deepcopy(model.state_dict())
    trial = run.try_on_copy(run.findings[0])
    assert trial.history["loss"][-1] < run.history["loss"][-1] - 0.01
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_early_stopping_and_the_background():
    model, (X, y) = network(), rows()
    options = {"validation": (X, (y + 1) % 3), "early_stopping": 2, "background": True}
    run = fit(model, epochs=50, **options).wait(60)
    assert run.status == "stopped"
    assert_close(F.cross_entropy(model(X), (y + 1) % 3).item(), min(run.history["val_loss"]))


def test_a_second_call_translates_nothing_and_the_model_is_let_go(monkeypatch):
    optimizer = sgd(model := network())
    fit(model, None, optimizer, compile=True)
    monkeypatch.setattr(translation, "export", None)
    fit(model, None, optimizer, compile=True)
    alive = weakref.ref(model)
    del model, optimizer
    for _ in range(3):
        gc.collect()
    assert alive() is None


# Data


class Rows(Dataset):
    def __init__(self):
        self.X, self.y = rows(60)

    def __len__(self):
        return len(self.X)

    def __getitem__(self, place):
        return self.X[place] + 0.1 * torch.randn(4), int(self.y[place])


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*rows(60), strict=True)


def of_varied_sizes():
    return [range(8), range(8, 16), range(16, 20), *(range(n, n + 8) for n in range(20, 50, 8))]


class Tripling(DataLoader):
    def __iter__(self):
        return ((3 * x, y) for x, y in super().__iter__())


LOADERS = {
    "subclass": lambda: Tripling(TensorDataset(*rows(60)), 8, shuffle=True),
    "tensors": lambda: DataLoader(TensorDataset(*rows(60)), 8, shuffle=True),
    "subset": lambda: DataLoader(Subset(TensorDataset(*rows(60)), range(5, 55)), 8, drop_last=True),
    "augmented": lambda: DataLoader(Rows(), 8, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 8),
    "varied": lambda: DataLoader(Rows(), batch_sampler=of_varied_sizes()),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gives_the_batches_that_it_gives_a_plain_loop(name):
    run = fit(network(), LOADERS[name](), epochs=3, compile=True)
    twin, loader = network(), LOADERS[name]()
    batches = (batch for _ in range(3) for batch in loader)
    assert_close(run.history["loss"], plain_loop(twin, batches, F.cross_entropy, sgd(twin)))


class Labelled(Rows):
    def __init__(self, label):
        super().__init__()
        self.label = label

    def __getitem__(self, place):
        return self.X[place], self.label(self.X[place]).argmin()


@pytest.mark.parametrize("through", [lambda m: m, lambda m: m[2].weight.data[:, :4].mv])
def test_a_dataset_that_looks_at_the_model_sees_it_after_each_step(through):
    model, twin = network(), network()
    run = fit(model, DataLoader(Labelled(through(model)), 4), epochs=2, compile=True)
    loader = DataLoader(Labelled(through(twin)), 4)
    batches = (batch for _ in range(2) for batch in loader)
    assert_close(run.history["loss"], plain_loop(twin, batches, F.cross_entropy, sgd(twin)))


@pytest.mark.parametrize("new", [Rows, Stream, lambda: TensorDataset(*rows(60))])
def test_a_dataset_is_cut_into_batches(new):
    run = fit(network(), new(), batch_size=16, epochs=2, validation=new(), compile=False)
    assert (run.steps, run.evaluated_at) == (8, [4, 8])


# Checkpoints


def resumable(kind):
    model = network(nn.Dropout(0.2), nn.BatchNorm1d(6))
    optimizer = (optim.NAdam if kind == "fallback" else optim.AdamW)(model.parameters(), 0.01)
    options = {"optimizer": optimizer, "shuffle": True}
    if kind == "each step":
        options["optimizer"] = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    elif kind == "each epoch":
        scheduler = lr_scheduler.StepLR(optimizer, 2)
        options["on_evaluation"] = lambda run: scheduler.step()
    return model, optimizer, options | {"data": LOADERS["augmented"]() if "l" in kind else None}


@pytest.mark.parametrize("kind", ["loader", "fallback", "each step", "each epoch"])
def test_a_checkpoint_resumes_exactly(kind, tmp_path):
    def trained(**more):
        model, optimizer, options = resumable(kind)
        run = fit(model, **options, **more)
        rate = optimizer.param_groups[0]["lr"]
        return run, (model.state_dict(), optimizer.state_dict()["state"], rate)

    whole, expected = trained(steps=13) if "l" in kind else trained(epochs=5)
    path = tmp_path / "run.safetensors"
    trained(checkpoint=path, **{"steps": 5} if "l" in kind else {"epochs": 1})
    run, state = trained(checkpoint=path, **{"steps": 13} if "l" in kind else {"epochs": 5})
    assert run.resumed_at and run.history == whole.history
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    weights = nbt.load(path)["model"]
    network(nn.Identity(), nn.BatchNorm1d(6)).load_state_dict(
        {name: torch.from_dlpack(x) for name, x in weights.items()}
    )


# Mistakes


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: {"loss": nbt.nn.cross_entropy}, "from one library"),
        (lambda m: {"loss": nn.CrossEntropyLoss}, "an instance"),
        (lambda m: {"optimizer": optim.SGD}, "Pass torch.optim"),
        (lambda m: {"optimizer": sgd(network())}, "none of the model's parameters"),
        (lambda m: {"optimizer": lr_scheduler.ReduceLROnPlateau(sgd(m))}, "on_evaluation"),
        (lambda m: {"step": print}, "nbt.live"),
        (lambda m: {"data": {"x": rows()[0]}}, "Leave out loss="),
        (lambda m: {"optimizer": sgd(m.bfloat16())}, "0.weight is torch.bfloat16"),
        (lambda m: {"optimizer": sgd(m.append(nn.LazyLinear(3)))}, "Call the model once"),
        (lambda m: {"loss": nn.CrossEntropyLoss(reduction="none")}, r"Return its \.mean"),
    ],
)
def test_a_mistake_is_named(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fit(model := network(), **change(model))


def test_the_sums_on_an_optimisers_settings_do_not_make_a_step_too_large(monkeypatch):
    monkeypatch.setattr("nbtensor.capture.graphs._MOST_OPS", 150)  # with them it has over 200
    model = network(nn.Linear(6, 6))
    assert fit(model, None, optim.AdamW(model.parameters())).backend == "llvm"

"""Record PyTorch's answers to the cases in tests/nn/twin_*.py, so the tests need no PyTorch.

Usage: .venv-bench/bin/python scripts/record_pytorch_answers.py
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "nn"))
import twin_cases as cases
import twin_functions

Answers = Iterator[tuple[str, Any]]


def loaded(module: nn.Module) -> nn.Module:
    state = module.state_dict()
    if not type(module).__name__.endswith("Loss"):  # a loss's weights are the case's own
        starts = {name: cases.start_of(name, value.shape) for name, value in state.items()}
        module.load_state_dict({name: torch.tensor(value) for name, value in starts.items()})
    return module


def packing(module: nn.Module) -> Callable[..., Any]:
    """PyTorch's way to say `lengths=`."""

    def call(x: torch.Tensor, lengths: torch.Tensor) -> Any:
        out, state = module(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return nn.utils.rnn.pad_packed_sequence(out, total_length=len(x))[0], state

    return call


def differentiated(function: Callable[..., Any], arrays: list[Any]) -> Answers:
    inputs = [torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]
    results = cases.flat(function(*inputs))
    heads = [torch.tensor(cases.numbers(f"head {i}", y.shape)) for i, y in enumerate(results)]
    torch.autograd.backward(results, heads)
    yield from ((f"result {i}", y) for i, y in enumerate(results))
    for i, x in enumerate(inputs):
        if x.requires_grad:
            yield f"input {i}", torch.zeros_like(x) if x.grad is None else x.grad


def layer(case: cases.Twin) -> Answers:
    module = loaded(case.make(nn, torch.tensor)).train(case.train)
    options = cases.converted(case.options, torch.tensor)
    target = packing(module) if "lengths" in options else module
    yield from differentiated(lambda *xs: case.call(target, *xs, **options), case.arrays())
    yield "keys", np.array(list(module.state_dict()), str)
    yield from ((f"gradient {name}", p.grad) for name, p in module.named_parameters())
    yield from ((f"buffer {name}", b) for name, b in module.named_buffers())


def attention(options: dict[str, Any]) -> Answers:
    options = cases.converted(options, torch.tensor)
    arrays = [cases.numbers(f"input {i}", s) for i, s in enumerate(cases.ATTENTION_SHAPES)]
    attend = nn.functional.scaled_dot_product_attention
    yield from differentiated(lambda *xs: attend(*xs, **options), arrays)


def trained(net: nn.Module, optimizer: Any, clip: Any = None, schedule: Any = None) -> Any:
    for step in range(cases.STEPS):
        x, y = map(torch.tensor, cases.batch(step))
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        if clip:
            clip(net.parameters())
        optimizer.step()
        if schedule:
            schedule.step()
    return np.concatenate([value.numpy().ravel() for value in net.state_dict().values()])


def training() -> Answers:
    for name, (kind, settings) in cases.OPTIMISERS.items():
        net = loaded(cases.small_net(nn))
        yield name, trained(net, getattr(torch.optim, kind)(net.parameters(), **settings))
    for name, clip in {
        "clip_norm": lambda params: nn.utils.clip_grad_norm_(params, 0.8),
        "clip_value": lambda params: nn.utils.clip_grad_value_(params, 0.1),
    }.items():
        net = loaded(cases.small_net(nn))
        optimizer = torch.optim.SGD(cases.groups_of(net), lr=0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, cases.STEPS)
        yield name, trained(net, optimizer, clip, schedule)


def schedules() -> Answers:
    for name, (_, (kind, settings)) in cases.SCHEDULES.items():
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        schedule, rates = getattr(torch.optim.lr_scheduler, kind)(optimizer, **settings), []
        for _ in range(cases.SCHEDULE_STEPS):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedule.step()
        yield name, np.array(rates)


def function(name: str) -> Answers:
    call = twin_functions.FUNCTIONS[name][0]
    yield from differentiated(lambda *xs: call(torch, *xs), twin_functions.inputs_of(name))


def lbfgs(settings: dict[str, Any]) -> Answers:
    net, (x, y) = loaded(twin_functions.curve_net(nn)), map(torch.tensor, twin_functions.curve())
    optimizer = torch.optim.LBFGS(net.parameters(), **settings)

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(net(x), y)
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(twin_functions.LBFGS_STEPS)]
    yield "losses", np.array(losses)
    yield from net.state_dict().items()


def plateaus() -> Answers:
    for name, settings in twin_functions.PLATEAUS.items():
        groups = [{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "lr": 0.1}]
        optimizer, rates = torch.optim.SGD(groups, lr=1), []
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **settings)
        for score in twin_functions.SCORES:
            schedule.step(score)
            rates.append([group["lr"] for group in optimizer.param_groups])
        yield name, np.array(rates)


def main() -> None:
    torch.set_default_dtype(torch.float64)
    sections = {
        **{name: layer(case) for name, case in cases.LAYERS.items()},
        **{f"dot product {name}": attention(each) for name, each in cases.ATTENTIONS.items()},
        **{f"function {name}": function(name) for name in twin_functions.FUNCTIONS},
        **{f"LBFGS {name}": lbfgs(each) for name, each in twin_functions.LBFGS.items()},
        "plateaus": plateaus(),
        "training": training(),
        "schedules": schedules(),
        "about": iter([("version", np.array(torch.__version__))]),
    }
    answers = {
        f"{section}/{name}": value.numpy(force=True) if torch.is_tensor(value) else value
        for section, found in sections.items()
        for name, value in found
    }
    draft = cases.ANSWERS.with_suffix(".tmp.npz")
    np.savez_compressed(draft, allow_pickle=False, **answers)
    draft.replace(cases.ANSWERS)
    print(f"{cases.ANSWERS.name}: {len(answers)} answers, {cases.ANSWERS.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()

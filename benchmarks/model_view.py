"""The model view against its budgets, on pretrained ResNet-18 and distilgpt2.

Usage: python -m benchmarks.model_view [RESNET18.safetensors DISTILGPT2.safetensors]

Times are process times, the best of three. Memory is the weights and the peak of what is allocated
beside them, against that of a step of plain SGD, which keeps no state.
"""

import gc
import json
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import nbtensor as nbt
from benchmarks.inside_models import distilgpt2, resnet18
from nbtensor import nn, optim


def seconds(work: Callable[[], object], before: Callable[[], object] = gc.collect) -> float:
    times = []
    for _ in range(3):
        before()
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def peak(work: Callable[[], object]) -> int:
    gc.collect()
    tracemalloc.start()
    work()
    found = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return found


def measure(name: str, model: nn.Module, x: nbt.Tensor, classes: int) -> bool:
    labels = [f"label {i}" for i in range(classes)]
    optimizer = optim.SGD(model.parameters(), lr=1e-9)

    def passes() -> None:
        with nbt.record(train=False):
            loss = model(x).mean()
        loss.backward()

    def step() -> None:
        passes()
        optimizer.step()

    def first_view() -> tuple[Any, int]:
        view = nbt.show_graph(model, x, labels=labels)
        saved = json.dumps([view._repr_mimebundle_(), view._explorer.opening()])
        return view._explorer, len(saved)

    both, first = seconds(passes), seconds(first_view)
    explorer, saved = first_view()

    def click(layer: Any) -> None:
        opened = layer.parent.number or None
        explorer.answer({"layers": {"selected": layer.number, "opened": opened}})

    layers = [layer for layer in explorer.model.layers.numbered if layer.is_module]
    cold = seconds(lambda: click(layers[0]), explorer.snapshot.replay.cool)
    warm = max(seconds(lambda layer=layer: click(layer), int) for layer in layers[::4])
    explorer.snapshot.replay.cool()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    opening = {"layers": explorer.model.opening["state"]}
    memory = (weights + peak(lambda: first_view()[0].answer(opening))) / (weights + peak(step))
    rows = [
        ("first view, beyond the passes", first - both, 1, "s"),
        ("first click, beyond the passes", cold - both, 0.3, "s"),
        ("slowest later click", warm, 0.3, "s"),
        ("saved, with the widget's data", saved / 1000, 400, "kB"),
        ("memory, in training steps", memory, 1.5, ""),
    ]
    print(f"{name}: a forward and a backward pass take {both:.2f} s")
    for what, found, budget, unit in rows:
        print(f"  {what:32}{found:8.2f} {unit:3} budget {budget}{' MISSED' * (found > budget)}")
    return all(found <= budget for _, found, budget, _ in rows)


def main(resnet_path: str | None = None, gpt_path: str | None = None) -> int:
    random = np.random.default_rng(0)
    image = nbt.tensor(random.normal(size=(1, 3, 224, 224)).astype("float32"))
    ids = nbt.tensor(random.integers(50257, size=(1, 64)))
    met = [
        measure("ResNet-18, 224 px", resnet18(resnet_path), image, 1000),
        measure("distilgpt2, 64 tokens", distilgpt2(gpt_path), ids, 50257),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""What it costs to look at pretrained PyTorch models, and to watch a PyTorch loop.

Usage: python -m benchmarks.seeing_pytorch

The weights come from the Hugging Face hub. A time is the least process time of a few rounds, on one
core.
"""

from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional as F

import nbtensor as nbt
from benchmarks import THREADS
from benchmarks.timing import best_times


def look(name: str, model: nn.Module, x: torch.Tensor) -> None:
    def one_pass() -> None:
        model.zero_grad()
        model(x).logits.sum().backward()

    plain, probed, drawn = best_times(
        one_pass,
        lambda: nbt.probe(model, x),
        lambda: nbt.show_graph(model, x)._repr_mimebundle_(),
        rounds=2,
    )
    print(
        f"{name}: forward and backward {plain:.2f} s, probe {probed:.2f} s "
        f"({probed / plain:.1f}x), first view {drawn:.2f} s ({drawn / plain:.1f}x)"
    )


def watch(steps: int = 2000) -> None:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters())
    X, y = torch.randn(64, 784), torch.randint(10, (64,))

    def loop(watched: Any) -> None:
        with nbt.live(steps=steps, model=watched) as plot:
            for step in range(steps):
                loss = F.cross_entropy(model(X), y.roll(step))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                plot.log(loss=loss)

    plain, watched = best_times(lambda: loop(None), lambda: loop(model), rounds=2)
    print(f"{steps:,} steps of an MLP: {plain:.2f} s, and {watched:.2f} s with live(model=...)")


def main() -> None:
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    images = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    look("ResNet-50, 224 px", images, torch.randn(1, 3, 224, 224))
    texts = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    look("distilgpt2, 64 tokens", texts, torch.randint(50257, (1, 64)))
    watch()


if __name__ == "__main__":
    main()

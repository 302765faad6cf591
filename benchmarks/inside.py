"""`probe` on pretrained ResNet-18 and distilgpt2: its agreement with PyTorch, and its cost.

Usage: python -m benchmarks.inside [RESNET18.safetensors DISTILGPT2_FOLDER]

Without paths, the weights come from the Hugging Face hub. Each layer's value and gradient is
compared with what hooks find in PyTorch, where distilgpt2 is the model of `transformers`. A time is
the least process time of a few rounds, on one core.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchlens
import transformers
from safetensors.torch import load_file

import nbtensor as nbt
from benchmarks import THREADS
from benchmarks import inside_models as models
from benchmarks.timing import best_times
from nbtensor import nn

BUDGET = 1.5  # times a forward and backward pass
TOLERANCE = 1e-3  # of an array's largest element

Loss = Callable[[Any], Any]


def difference(ours: nbt.Tensor, theirs: torch.Tensor) -> float:
    expected = theirs.detach().numpy()
    assert ours.shape == expected.shape
    return float(np.abs(ours.numpy() - expected).max() / np.abs(expected).max())


def hooked(model: torch.nn.Module, run: Callable[[], torch.Tensor]) -> dict[str, Any]:
    """Each layer's result, with its gradient."""
    results = {}

    def keeper(path: str) -> Callable[..., None]:
        def keep(layer: object, args: object, out: Any) -> None:
            first = out[0] if isinstance(out, tuple) else out
            if isinstance(first, torch.Tensor) and first.requires_grad:
                first.retain_grad()
                results[path.removeprefix("transformer.")] = out

        return keep

    handles = [layer.register_forward_hook(keeper(path)) for path, layer in model.named_modules()]
    run().backward()
    for handle in handles:
        handle.remove()
    return results


def compare(ours: nn.Module, theirs: Any, x: Any, our_loss: Loss, their_loss: Loss) -> bool:
    data, torch_data = nbt.tensor(x), torch.tensor(x)
    inside = nbt.probe(ours, data, loss=our_loss)
    expected = hooked(theirs, lambda: their_loss(theirs(torch_data)))
    errors: dict[str, list[float]] = {"values": [], "gradients": [], "attention": []}
    for path in filter(None, inside):
        layer, result = inside[path], expected[path]
        if layer.attention is not None:
            errors["attention"].append(difference(layer.attention, result[1]))
        result = result[0] if isinstance(result, tuple) else result
        errors["values"].append(difference(layer.value, result))
        errors["gradients"].append(difference(layer.grad, result.grad))
    for what, found in errors.items():
        if found:
            print(f"  {what} of {len(found)} layers differ from PyTorch's by {max(found):.1e}")

    def our_pass() -> None:
        with nbt.record(train=False):
            loss = our_loss(ours(data))
        loss.backward()

    def their_pass() -> None:
        theirs.zero_grad()
        their_loss(theirs(torch_data)).backward()

    def lens() -> None:
        theirs.zero_grad()
        options = torchlens.options.CaptureOptions(save_grads=True)
        trace = torchlens.trace(theirs, torch_data, capture=options)
        trace.log_backward(their_loss(trace[trace.output_layers[0]].out))
        trace.cleanup()

    plain, probed, torch_plain = best_times(
        our_pass, lambda: nbt.probe(ours, data, loss=our_loss), their_pass, rounds=3
    )
    (lensed,) = best_times(lens, rounds=2)  # last, as it wraps PyTorch's functions
    for name, seconds, base in (("probe", probed, plain), ("torchlens", lensed, torch_plain)):
        print(f"  {name:9} {seconds:5.2f} s, {seconds / base:4.1f} x its library's {base:.2f} s")
    return probed <= BUDGET * plain and all(e < TOLERANCE for es in errors.values() for e in es)


def resnet18(path: str) -> bool:
    print("ResNet-18, one image of 224 px")
    theirs = models.resnet_of(torch.nn)
    theirs.load_state_dict(load_file(path))
    image = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)
    return compare(
        models.resnet18(path),
        theirs,
        image,
        lambda out: nn.cross_entropy(out, [281]),
        lambda out: torch.nn.functional.cross_entropy(out, torch.tensor([281])),
    )


def distilgpt2(folder: Path) -> bool:
    print("distilgpt2, 64 tokens")
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder, attn_implementation="eager")
    theirs.config.use_cache = False
    ids = np.random.default_rng(0).integers(0, 50257, (1, 65))
    return compare(
        models.distilgpt2(str(folder / "model.safetensors")),
        theirs.eval(),
        ids[:, :-1],
        lambda out: nn.cross_entropy(out[0], ids[0, 1:]),
        lambda out: torch.nn.functional.cross_entropy(
            getattr(out, "logits", out)[0], torch.tensor(ids[0, 1:])
        ),
    )


def main() -> None:
    torch.set_num_threads(THREADS)
    if sys.argv[1:]:
        weights, folder = sys.argv[1], Path(sys.argv[2])
    else:
        weights = models.hub_file(models.RESNET18)
        models.hub_file(models.DISTILGPT2, "config.json")
        folder = Path(models.hub_file(models.DISTILGPT2)).parent
    if not all([resnet18(weights), distilgpt2(folder)]):
        sys.exit(f"probe is over its budget of {BUDGET} x, or differs from PyTorch.")


if __name__ == "__main__":
    main()

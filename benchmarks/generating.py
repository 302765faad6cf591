"""distilgpt2 writing text with a key-value cache: python -m benchmarks.generating

The weights come from the Hugging Face hub. Each contender reads the same prompt, and then picks the
likeliest token again and again. They take turns, and must agree on every token. PyTorch runs the
model of `transformers`, and ONNX Runtime an export of that.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers

import nbtensor as nbt
from benchmarks import THREADS
from benchmarks.contenders import clock
from nbtensor import nn

NAME = "distilbert/distilgpt2"
PROMPT = "The quickest way to learn how a neural network trains is to watch one, step by step, and"
LAYERS, HEADS, WIDTH = 6, 12, 768

Step = Callable[[list[int], int], int]  # (the new tokens, how many came before) -> the next token


def ours(model: Any, room: int) -> Step:
    weights = {}
    for name, weight in model.transformer.state_dict().items():
        is_turned = weight.ndim == 2 and name.startswith("h.")  # GPT-2 keeps (inputs, outputs)
        weights[name] = nbt.tensor((weight.T if is_turned else weight).contiguous().numpy())
    caches = [[nbt.zeros((room, HEADS, WIDTH // HEADS)) for _ in "kv"] for _ in range(LAYERS)]

    def linear(name: str, x: nbt.Tensor) -> nbt.Tensor:
        return nn.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name: str, x: nbt.Tensor) -> nbt.Tensor:
        return nn.layer_norm(x, (WIDTH,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    @nbt.jit(threads=THREADS, strict=True)
    def forward(tokens: nbt.Tensor, places: nbt.Tensor) -> nbt.Tensor:
        x = weights["wte.weight"][tokens] + weights["wpe.weight"][places]
        sees = nbt.arange(room) <= places[:, None]
        for n, (keys, values) in enumerate(caches):
            qkv = linear(f"h.{n}.attn.c_attn", norm(f"h.{n}.ln_1", x)).reshape(len(x), 3, HEADS, -1)
            keys[places], values[places] = qkv[:, 1], qkv[:, 2]
            heads = (each.swapaxes(0, 1) for each in (qkv[:, 0], keys, values))
            seen = nn.scaled_dot_product_attention(*heads, attn_mask=sees)
            x = x + linear(f"h.{n}.attn.c_proj", seen.swapaxes(0, 1).reshape(x.shape))
            hidden = linear(f"h.{n}.mlp.c_fc", norm(f"h.{n}.ln_2", x))
            x = x + linear(f"h.{n}.mlp.c_proj", nn.gelu(hidden, approximate="tanh"))
        return (weights["wte.weight"] @ norm("ln_f", x[-1])).argmax()

    return lambda new, past: int(forward(nbt.tensor(new), nbt.arange(past, past + len(new))))


def pytorch(model: Any) -> Step:
    cache = None

    @torch.inference_mode()
    def step(new: list[int], past: int) -> int:
        nonlocal cache
        out = model(torch.tensor([new]), past_key_values=cache if past else None, logits_to_keep=1)
        cache = out.past_key_values
        return int(out.logits[0, -1].argmax())

    return step


class _Exported(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Any, places: Any, mask: Any, *past: Any) -> tuple[Any, ...]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        given = {"position_ids": places, "attention_mask": mask, "past_key_values": cache}
        scores = self.model(tokens, logits_to_keep=1, **given).logits
        return scores, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def onnx_runtime(model: Any) -> Step:
    def inputs(new: list[int], past: int) -> list[Any]:
        places = np.arange(past, past + len(new))
        mask = np.where(np.arange(past + len(new)) <= places[:, None], 0, -np.inf)
        return [np.array([new]), places[None], mask.astype(np.float32)[None, None]]

    def zeros(length: int) -> list[Any]:
        return [np.zeros((1, HEADS, length, WIDTH // HEADS), np.float32) for _ in range(2 * LAYERS)]

    axes = {"tokens": [1], "places": [1], "mask": [2, 3]} | {
        f"kv{n}": [2] for n in range(2 * LAYERS)
    }
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path, sample = str(Path(folder, "model.onnx")), [*inputs([1, 2], 3), *zeros(3)]
        settings = {"input_names": list(axes), "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(_Exported(model).eval(), (*map(torch.tensor, sample),), path, **settings)
        session = onnxruntime.InferenceSession(path, options)
    cache: list[Any] = []

    def step(new: list[int], past: int) -> int:
        feeds = dict(zip(axes, [*inputs(new, past), *(cache if past else zeros(0))], strict=True))
        scores, *cache[:] = session.run(None, feeds)
        return int(scores.argmax())

    return step


def generate(step: Step, prompt: list[int], count: int) -> tuple[list[int], float, float]:
    """The new tokens, the seconds for the prompt, and those for each later token."""
    start = clock()
    tokens, middle = [step(prompt, 0)], clock()
    for past in range(len(prompt), len(prompt) + count):
        tokens.append(step(tokens[-1:], past))
    return tokens, middle - start, (clock() - middle) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=THREADS, help="for each contender")
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(NAME).encode(PROMPT)
    steps = {"nbtensor `jit`": ours(model, len(prompt) + options.tokens)}
    steps |= {"PyTorch eager": pytorch(model), "ONNX Runtime": onnx_runtime(model)}
    for step in steps.values():
        generate(step, prompt, 2)
    rounds = [
        [generate(step, prompt, options.tokens) for step in steps.values()]
        for _ in range(options.rounds)
    ]
    print(f"| distilgpt2 | Prompt of {len(prompt)}, ms | Each token, ms | Our lead on each |")
    print("|---|--:|--:|--:|")
    for n, name in enumerate(steps):
        if any(each[n][0] != each[0][0] for each in rounds):
            raise SystemExit(f"{name} wrote other tokens than nbtensor.")
        first, later = (median(each[n][part] for each in rounds) * 1e3 for part in (1, 2))
        lead = f"{median(each[n][2] / each[0][2] for each in rounds):.2f}x" if n else ""
        print(f"| {name} | {first:.1f} | {later:.1f} | {lead} |")


if __name__ == "__main__":
    main()

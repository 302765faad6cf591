"""Have PyTorch export four tiny networks, for tests/io/onnx/test_onnx_from_pytorch.py to import.

Each is written by both of PyTorch's exporters, with a free batch axis. Beside them go PyTorch's
answers at another batch size, before and after one step of gradient descent. A fifth reads a packed
sequence, and a sixth has tied weights beside copies.
It needs torch, onnx and onnxscript:

    .venv-bench/bin/python scripts/export_from_pytorch.py
"""

import copy
import math
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

FOLDER = Path(__file__).parent.parent / "tests" / "io" / "onnx" / "files" / "pytorch_onnx"
RATE = 0.1


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(7, 3)
        self.lstm = nn.LSTM(3, 4, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        return self.head(self.lstm(self.words(tokens))[0][:, -1])


class Block(nn.Module):
    """Causal attention, written out as most language models have it."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        batch, steps, width = x.shape
        parts = self.qkv(self.norm(x)).split(width, dim=2)
        q, k, v = (part.view(batch, steps, self.heads, -1).transpose(1, 2) for part in parts)
        scores = q @ k.transpose(2, 3) / math.sqrt(width // self.heads)
        later = torch.ones(steps, steps).tril() == 0
        mixed = scores.masked_fill(later, -math.inf).softmax(-1) @ v
        return x + self.out(mixed.transpose(1, 2).reshape(batch, steps, width))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(7, 8)
        self.places = nn.Embedding(16, 8)
        self.causal = Block(8, 2)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        return self.head(self.encoder(self.causal(x)).mean(1))


class PackedReader(nn.Module):
    """It sorts the batch by length, which exports as a TopK whose k is the batch's free size."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.lstm = nn.LSTM(4, 3, batch_first=True, bidirectional=True)
        self.head = nn.Linear(6, 2)

    def forward(self, x, n):
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(x), n, True, enforce_sorted=False)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True)[0])


class Tied(nn.Module):
    """Equal weights of every kind: tied, used twice, and fresh copies that are to train apart."""

    def __init__(self, width):
        super().__init__()
        self.words = nn.Embedding(7, width)
        self.original = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.copy = copy.deepcopy(self.original)
        self.twice = nn.Linear(width, width, bias=False)
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.head = nn.Linear(width, 7, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        x = self.words(tokens)
        for layer in (self.original, self.copy, self.twice, self.twice, self.first, self.second):
            x = layer(x).tanh()
        return self.head(x)


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)),
        # No exporter can fold this BatchNorm into a convolution.
        *(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    )


def networks():
    """Each network's name, itself, the input to export it with and the input to test it on."""
    mlp = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 3))
    yield "mlp", mlp, torch.randn(2, 4), torch.randn(5, 4)
    yield "cnn", convolutional(), torch.randn(2, 2, 10, 10), torch.randn(5, 2, 10, 10)
    yield "lstm", Reader(), torch.randint(7, (2, 4)), torch.randint(7, (5, 4))
    yield "transformer", Transformer(), torch.randint(7, (2, 4)), torch.randint(7, (5, 4))


def export(name, model, example):
    free = {0: "batch", 1: "steps"} if name == "transformer" else {0: "batch"}
    names = {"input_names": ["x"], "output_names": ["scores"]}
    old, new = (FOLDER / f"{name}_{exporter}.onnx" for exporter in ("torchscript", "dynamo"))
    torch.onnx.export(model, (example,), old, dynamo=False, dynamic_axes={"x": free}, **names)
    torch.onnx.export(
        model, (example,), new, dynamic_shapes=(free,), external_data=False, verbose=False, **names
    )
    # Stack traces are bulky, and hold the paths of the machine that made them.
    proto = onnx.load(new)
    for node in proto.graph.node:
        kept = [entry for entry in node.metadata_props if not entry.key.endswith("stack_trace")]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    if not isinstance(model, Tied):  # only that needs the list of parameters
        del proto.graph.metadata_props[:]
    onnx.save(proto, new)


def after_a_step(model, x):
    """The scores after one step on the mean of their squares."""
    model = copy.deepcopy(model)
    if isinstance(model, nn.Sequential) and isinstance(model[1], nn.BatchNorm2d):
        # Both exporters fold it into the convolution, whose weights are then the ones that learn.
        model[0], model[1] = nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return model(x)


def export_tied():
    """The newer exporter stores equal tensors once only if they have up to 1,024 elements."""
    torch.manual_seed(0)
    answers = {}
    for name, width in (("tied", 4), ("tied_wide", 33)):
        model, x = Tied(width).eval(), torch.randint(7, (5, 4))
        export(name, model, x[:2])
        found = {"x": x, "scores": model(x), "stepped": after_a_step(model, x)}
        answers |= {f"{name}_{key}": value.detach().numpy() for key, value in found.items()}
    (FOLDER / "tied_wide_torchscript.onnx").unlink()
    np.savez(FOLDER / "tied_answers.npz", **answers)


def main():
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    answers = {}
    for name, model, example, x in networks():
        # Fresh layers hold equal zeros and ones, which an exporter would store only once.
        for key, values in model.state_dict().items():
            if values.is_floating_point():
                values += 0.3 * torch.rand_like(values) - (0 if "var" in key else 0.1)
        model.eval()
        export(name, model, example)
        found = {"x": x, "scores": model(x), "stepped": after_a_step(model, x)}
        answers |= {f"{name}_{key}": value.detach().numpy() for key, value in found.items()}
    np.savez(FOLDER / "answers.npz", **answers)
    torch.onnx.export(
        PackedReader().eval(),
        (torch.randint(9, (3, 5)), torch.tensor([5, 3, 2])),
        FOLDER / "packed_torchscript.onnx",
        dynamo=False,
        input_names=["x", "n"],
        dynamic_axes={"x": {0: "batch", 1: "length"}, "n": {0: "batch"}},
    )
    export_tied()


if __name__ == "__main__":
    main()

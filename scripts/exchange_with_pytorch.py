"""Pass weights between PyTorch and nbtensor, both ways, as safetensors files.

Usage: .venv-bench/bin/python scripts/exchange_with_pytorch.py record
       .venv-bench/bin/python scripts/exchange_with_pytorch.py resnet18 model.safetensors

`record` writes the files in tests/io/files that let the tests do without PyTorch. `resnet18` takes
the weights of timm/resnet18.a1_in1k, and compares the two libraries' outputs, and those of ONNX
Runtime on our export.
"""

import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from safetensors.torch import load_file, save_file

import nbtensor as nbt

TESTS = Path(__file__).parents[1] / "tests" / "io"
sys.path.insert(0, str(TESTS))
import twin_networks as twins  # noqa: E402


def record() -> None:
    files, inputs = TESTS / "files", (torch.tensor(twins.IMAGES), torch.tensor(twins.TOKENS))
    torch.manual_seed(0)
    model, answers = twins.build(torch.nn), {}
    model(*inputs)  # moves the running statistics off their start
    model.eval().requires_grad_(False)
    save_file(model.state_dict(), files / "from-pytorch.safetensors")
    answers["from-pytorch"] = model(*inputs)
    save_file(model.bfloat16().state_dict(), files / "from-pytorch-bfloat16.safetensors")
    answers["from-pytorch-bfloat16"] = model.float()(*inputs)

    nbt.random.seed(0)
    ours = twins.build(nbt.nn)
    with nbt.train_mode():
        ours(nbt.tensor(twins.IMAGES), nbt.tensor(twins.TOKENS))
    nbt.save(ours, files / "from-nbtensor.safetensors")
    model.load_state_dict(load_file(files / "from-nbtensor.safetensors"))
    answers["from-nbtensor"] = model(*inputs)
    save_file(answers, files / "pytorch-outputs.safetensors")


def resnet18(nn: ModuleType) -> Any:
    """The same code serves both libraries."""

    class Block(nn.Module):
        def __init__(self, before: int, width: int) -> None:
            super().__init__()
            stride = 1 if before == width else 2
            self.conv1 = nn.Conv2d(before, width, 3, stride, 1, bias=False)
            self.bn1, self.relu = nn.BatchNorm2d(width), nn.ReLU()
            self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
            self.bn2 = nn.BatchNorm2d(width)
            self.downsample = nn.Identity()
            if stride > 1:
                shortcut = nn.Conv2d(before, width, 1, stride, bias=False)
                self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(width))

        def forward(self, x: Any) -> Any:
            inner = self.relu(self.bn1(self.conv1(x)))
            return self.relu(self.bn2(self.conv2(inner)) + self.downsample(x))

    class ResNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
            self.bn1, self.relu, self.pool = nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
            for number, width in enumerate((64, 128, 256, 512), 1):
                stage = nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
                setattr(self, f"layer{number}", stage)
            self.fc = nn.Linear(512, 1000)

        def forward(self, x: Any) -> Any:
            x = self.pool(self.relu(self.bn1(self.conv1(x))))
            return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))

    return ResNet().eval()


def compare_resnet18(path: str) -> None:
    images = np.random.default_rng(0).normal(size=(4, 3, 224, 224)).astype(np.float32)
    theirs, ours, returned = resnet18(torch.nn), resnet18(nbt.nn), resnet18(torch.nn)
    theirs.load_state_dict(load_file(path))
    ours.load_state_dict(nbt.load(path))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        nbt.save(ours, Path(folder, "back.safetensors"))
        returned.load_state_dict(load_file(Path(folder, "back.safetensors")))
        expected, back = (model(torch.tensor(images)).numpy() for model in (theirs, returned))
        exported = Path(folder, "resnet18.onnx")
        nbt.export_onnx(ours, exported, example=images[:1])
        onnx.checker.check_model(exported, full_check=True)
        (elsewhere,) = onnxruntime.InferenceSession(exported).run(None, {"x": images})
    found = ours(nbt.tensor(images)).numpy()
    print(f"Scores run from {expected.min():.1f} to {expected.max():.1f}. Largest difference:")
    print(f"  loaded here: {abs(found - expected).max():.1e}")
    print(f"  saved here and loaded by PyTorch: {abs(back - expected).max():.1e}")
    print(f"  exported and run by ONNX Runtime: {abs(elsewhere - expected).max():.1e}")
    np.testing.assert_allclose(elsewhere, expected, atol=1e-4)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    np.testing.assert_array_equal(back, expected)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record"]:
            record()
        case ["resnet18", path]:
            compare_resnet18(path)
        case _:
            raise SystemExit(__doc__)

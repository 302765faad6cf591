"""ResNet-18 and distilgpt2 in our layers, with their pretrained weights.

Each takes the path of its `model.safetensors`, or without one fetches that file from the Hugging
Face hub, which needs `huggingface_hub`. The layers have the names that the files give them.
"""

from typing import Any

import nbtensor as nbt
from nbtensor import nn

RESNET18 = "timm/resnet18.a1_in1k"
DISTILGPT2 = "distilbert/distilgpt2"


def hub_file(repository: str, name: str = "model.safetensors") -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(repository, name))


def resnet_of(nn: Any) -> Any:
    """ResNet-18 with random weights, in the layers of `nn`: ours or PyTorch's."""

    class BasicBlock(nn.Module):
        def __init__(self, before: int, width: int) -> None:
            super().__init__()
            stride = 1 if before == width else 2
            self.conv1 = nn.Conv2d(before, width, 3, stride, 1, bias=False)
            self.bn1, self.act1 = nn.BatchNorm2d(width), nn.ReLU()
            self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
            self.bn2, self.act2 = nn.BatchNorm2d(width), nn.ReLU()
            self.downsample = None
            if stride > 1:
                shortcut = nn.Conv2d(before, width, 1, stride, bias=False)
                self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(width))

        def forward(self, x: Any) -> Any:
            inner = self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x)))))
            return self.act2(inner + (x if self.downsample is None else self.downsample(x)))

    class ResNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
            self.bn1, self.act1 = nn.BatchNorm2d(64), nn.ReLU()
            self.maxpool = nn.MaxPool2d(3, 2, 1)
            for number, width in enumerate((64, 128, 256, 512), 1):
                blocks = BasicBlock(max(width // 2, 64), width), BasicBlock(width, width)
                setattr(self, f"layer{number}", nn.Sequential(*blocks))
            self.fc = nn.Linear(512, 1000)

        def forward(self, x: Any) -> Any:
            x = self.maxpool(self.act1(self.bn1(self.conv1(x))))
            return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))

    return ResNet().eval()


def resnet18(path: str | None = None) -> nn.Module:
    """Takes (batch, 3, 224, 224), scaled by ImageNet's mean and deviation. Gives 1,000 scores."""
    model: nn.Module = resnet_of(nn)
    model.load_state_dict(nbt.load(path or hub_file(RESNET18)))
    return model


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads = heads

    def forward(self, x: nbt.Tensor) -> nbt.Tensor:
        batch, steps, _ = x.shape
        parts = self.c_attn(x).reshape(batch, steps, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        mixed = nn.scaled_dot_product_attention(parts[0], parts[1], parts[2], is_causal=True)
        return self.c_proj(mixed.transpose(0, 2, 1, 3).reshape(x.shape))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        self.c_fc, self.act = nn.Linear(width, 4 * width), nn.GELU("tanh")
        self.c_proj = nn.Linear(4 * width, width)

    def forward(self, x: nbt.Tensor) -> nbt.Tensor:
        return self.c_proj(self.act(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.ln_1, self.attn = nn.LayerNorm(width), Attention(width, heads)
        self.ln_2, self.mlp = nn.LayerNorm(width), MLP(width)

    def forward(self, x: nbt.Tensor) -> nbt.Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    """Takes token numbers, (batch, steps). Gives the scores of each next token."""

    def __init__(
        self, tokens: int = 50257, width: int = 768, heads: int = 12, blocks: int = 6
    ) -> None:
        self.wte, self.wpe = nn.Embedding(tokens, width), nn.Embedding(1024, width)
        self.h = nn.ModuleList(Block(width, heads) for _ in range(blocks))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, 1, bias=False)
        self.lm_head.weight, self.lm_head.out_features = self.wte.weight, tokens

    def forward(self, ids: nbt.Tensor) -> nbt.Tensor:
        x = self.wte(ids) + self.wpe(nbt.arange(ids.shape[1])[None])
        for block in self.h:
            x = block(x)
        return self.lm_head(self.ln_f(x))


def distilgpt2(path: str | None = None) -> GPT2:
    """Its tokens are in `hub_file(DISTILGPT2, "tokenizer.json")`."""
    state = {}
    for name, value in nbt.load(path or hub_file(DISTILGPT2)).items():
        if not name.endswith((".attn.bias", ".attn.masked_bias")):  # the causal mask
            is_flipped = ".c_" in name and name.endswith("weight")  # stored as (inputs, outputs)
            state[name.removeprefix("transformer.")] = value.T if is_flipped else value
    model = GPT2().eval()
    model.load_state_dict({"lm_head.weight": state["wte.weight"], **state})
    return model

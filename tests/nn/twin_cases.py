"""Code that runs unchanged on PyTorch and on nbtensor.

scripts/record_pytorch_answers.py runs it on PyTorch and saves the answers, in float64. Inputs and
weights come from RandomState, whose numbers never change, so they need no saving.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

ANSWERS = Path(__file__).with_name("pytorch_answers.npz")
STEPS = 10


def numbers(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, tuple(shape))


def start_of(name, shape):
    """The first value of the entry `name` in a state_dict."""
    if name.endswith("num_batches_tracked"):
        return np.array(3)
    return numbers(name, shape) + (1.5 if name.endswith("running_var") else 0)


def flat(results):
    if isinstance(results, tuple | list):
        return [leaf for part in results for leaf in flat(part)]
    return [] if results is None else [results]


@dataclass
class Twin:
    make: Callable  # (nn, tensor) -> a module
    inputs: tuple  # shapes or arrays
    call: Callable = lambda module, *inputs: module(*inputs)
    train: bool = True
    options: dict = field(default_factory=dict)  # keywords of the call

    def arrays(self):
        return [
            3 * numbers(f"input {i}", x) if isinstance(x, tuple) else np.asarray(x)
            for i, x in enumerate(self.inputs)
        ]


def converted(options, tensor):
    return {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}


def layer(name, *args, **options):
    return lambda nn, tensor: getattr(nn, name)(*args, **converted(options, tensor))


def function(name, *args, **options):
    """A module that calls one of `torch.nn.functional`, which is `nn` itself here."""

    def make(nn, tensor):
        class Function(nn.Module):
            def forward(self, *inputs):
                return getattr(getattr(nn, "functional", nn), name)(*inputs, *args, **options)

        return Function()

    return make


def on(make, *inputs, call=Twin.call, train=True, **options):
    return Twin(make, inputs, call, train, options)


def passing(module, *inputs, **options):
    return module(*inputs, **options)


def with_pair(module, x, h, c, **options):
    return module(x, (h, c), **options)


def on_itself(module, x, **options):
    return module(x, x, x, **options)


def tied(nn, tensor):
    shared = nn.Linear(3, 3)
    return nn.Sequential(shared, nn.Tanh(), shared)


def encoder(nn, tensor):
    block = nn.TransformerEncoderLayer(4, 2, 3, dropout=0.0)
    return nn.TransformerEncoder(block, 2, nn.LayerNorm(4))


def decoder(nn, tensor):
    return nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 3, dropout=0.0), 2)


IMAGES, SIGNALS, ROWS = (2, 2, 5, 6), (2, 2, 7), (3, 4)
CLASSES, CLASS_WEIGHT = np.array([2, 0, 3, 2, 1]), np.array([0.5, 1.0, 2.0, 4.0])
SHARES = np.abs(numbers("shares", (5, 4)))
SHARES /= SHARES.sum(1, keepdims=True)
YES = (numbers("yes", (5, 4)) > 0).astype(float)
FUTURE = np.triu(np.ones((3, 3), bool), 1)
PADDED = np.array([[False, False, True], [False, False, False]])
LENGTHS = np.array([2, 4, 1])
TIES = np.array([[[[1.0, 1, 0, 2], [1, 0, 2, 2], [0, 0, 5, 5], [0, 0, 5, 5]]]])
VOLUMES, PLANE = (2, 2, 4, 3, 4), (1, 2, 5, 6)
GRID, GRID_3D = 1.6 * numbers("grid", (2, 3, 4, 2)), 1.3 * numbers("grid", (2, 2, 1, 3, 3))
ON_PIXELS = np.stack(np.meshgrid(np.linspace(-1, 1, 5), np.linspace(-1, 1, 3)), -1)[None]

# These have no op of their own, so how they compile and export is tested too.
COMPOSED = {
    "conv3d": on(layer("Conv3d", 2, 3, 2, padding=1), VOLUMES),
    "conv3d uneven": on(
        layer("Conv3d", 2, 4, (2, 1, 3), (2, 1, 2), (2, 0, 1), (3, 1, 1), 2), VOLUMES
    ),
    "conv3d same": on(layer("Conv3d", 2, 1, 2, padding="same", bias=False), VOLUMES[1:]),
    "conv3d circular": on(layer("Conv3d", 2, 1, 3, 2, 1, padding_mode="circular"), VOLUMES),
    "transpose3d": on(layer("ConvTranspose3d", 2, 3, 2, 2), (1, 2, 2, 1, 2)),
    "transpose3d uneven": on(
        layer("ConvTranspose3d", 4, 2, (3, 1, 2), (2, 1, 3), (1, 0, 0), (1, 0, 2), 2),
        (2, 4, 3, 2, 1),
    ),
    "transpose3d dilated": on(layer("ConvTranspose3d", 1, 2, 2, 1, 1, 2, dilation=3), (1, 2, 2, 2)),
    "max3d": on(layer("MaxPool3d", (3, 2, 2), 2, (0, 1, 0), ceil_mode=True), VOLUMES),
    "max3d ties": on(layer("MaxPool3d", 2), np.stack([TIES[..., ::-1], TIES], 2)),
    "avg3d": on(layer("AvgPool3d", 3, 2, 1, ceil_mode=True), VOLUMES),
    "avg3d inside": on(layer("AvgPool3d", (2, 3, 2), 1, 1, False, False), VOLUMES[1:]),
    "adaptive avg3d": on(layer("AdaptiveAvgPool3d", (3, None, 2)), VOLUMES),
    "adaptive avg3d global": on(layer("AdaptiveAvgPool3d", 1), VOLUMES),
    "adaptive max3d": on(layer("AdaptiveMaxPool3d", (3, 2, 1)), VOLUMES),
    "batch3d": on(layer("BatchNorm3d", 2, bias=False), (2, 2, 2, 1, 2)),
    "instance1d": on(layer("InstanceNorm1d", 2), SIGNALS[1:]),
    "instance2d": on(layer("InstanceNorm2d", 2, 0.01, 0.3, True, True), (3, 2, 2, 3)),
    "instance2d eval": on(layer("InstanceNorm2d", 2, track_running_stats=True), PLANE, train=False),
    "instance3d": on(layer("InstanceNorm3d", 2, affine=True), (2, 2, 2, 1, 2), train=False),
    "rms norm": on(layer("RMSNorm", 4), (2, 3, 4)),
    "rms norm 2d": on(layer("RMSNorm", (3, 4), 0.1, False), (2, 3, 4)),
    "local response": on(layer("LocalResponseNorm", 3, 0.5), (2, 5, 2, 2)),
    "local response even": on(layer("LocalResponseNorm", 4, 0.5, 0.6, 2.0), (2, 5, 3)),
    "upsample": on(layer("Upsample", scale_factor=2), PLANE),
    "upsample bilinear": on(layer("Upsample", scale_factor=2, mode="bilinear"), PLANE),
    "upsample recomputed": on(layer("Upsample", None, (1.7, 0.6), "bicubic", None, True), PLANE),
    **{
        f"interpolate {mode} {name}": on(function("interpolate", mode=mode, **options), shape)
        for name, options in {"size": {"size": 3}, "scale": {"scale_factor": 1.7}}.items()
        for mode, shape in {
            **dict.fromkeys(["nearest", "nearest-exact", "area", "bilinear", "bicubic"], PLANE),
            "linear": SIGNALS,
            "trilinear": (1, 1, 2, 4, 3),
        }.items()
    },
    **{
        f"interpolate {mode} corners": on(function("interpolate", size, None, mode, True), shape)
        for mode, size, shape in [
            ("linear", 1, SIGNALS),
            ("bilinear", (8, 4), PLANE),
            ("bicubic", (3, 8), PLANE),
        ]
    },
    **{
        f"interpolate {mode} antialiased": on(
            function("interpolate", (7, 2), mode=mode, antialias=True), PLANE
        )
        for mode in ("bilinear", "bicubic", "lanczos")
    },
    **{
        f"grid {mode} {padding} {align}": on(
            function("grid_sample", mode, padding, align), (2, 2, 3, 4), GRID
        )
        for mode in ("bilinear", "nearest", "bicubic")
        for padding, align in [
            ("zeros", False),
            ("border", True),
            ("reflection", False),
            ("reflection", True),
        ]
    },
    **{
        f"grid on pixels {padding}": on(
            function("grid_sample", "bilinear", padding, True), (1, 1, 3, 5), ON_PIXELS
        )
        for padding in ("zeros", "border")
    },
    "grid 3d": on(function("grid_sample", align_corners=False), VOLUMES, GRID_3D),
    "affine grid": on(function("affine_grid", (2, 1, 3, 4), False), (2, 2, 3)),
    "affine grid 3d": on(function("affine_grid", (1, 1, 2, 1, 3), True), (1, 3, 4)),
}

LAYERS = {
    **COMPOSED,
    "linear": on(layer("Linear", 4, 2), (2, 3, 4)),
    "tied": on(tied, (2, 3)),
    "embedding": on(layer("Embedding", 4, 3, padding_idx=-2), [[2, 0, 3], [3, 3, 2]]),
    "unflatten": on(layer("Unflatten", 1, (2, -1)), ROWS),
    "conv1d": on(layer("Conv1d", 2, 4, 3, 2, 2, 2, 2), SIGNALS),
    "conv1d unbatched": on(layer("Conv1d", 2, 3, 2, padding="same", bias=False), (2, 5)),
    "conv2d": on(layer("Conv2d", 2, 3, 3, padding=1), IMAGES),
    "conv2d uneven": on(layer("Conv2d", 2, 3, (2, 3), (2, 3), (0, 2), (2, 1)), IMAGES),
    "conv2d depthwise": on(layer("Conv2d", 2, 4, 2, 3, groups=2), IMAGES),
    "conv2d same": on(layer("Conv2d", 2, 1, (2, 4), padding="same", dilation=(3, 1)), (2, 5, 6)),
    **{
        f"conv2d {mode}": on(layer("Conv2d", 2, 1, 3, 2, (1, 2), padding_mode=mode), IMAGES)
        for mode in ("reflect", "replicate", "circular")
    },
    "transpose1d": on(layer("ConvTranspose1d", 2, 3, 3, 2, 1, 1), SIGNALS),
    "transpose2d": on(layer("ConvTranspose2d", 2, 3, 2, 2), (1, 2, 2, 3)),
    "transpose2d uneven": on(
        layer("ConvTranspose2d", 4, 2, (3, 2), (2, 3), (2, 0), (1, 2), 2, True, (1, 2)),
        (2, 4, 3, 2),
    ),
    "transpose2d dilated": on(layer("ConvTranspose2d", 1, 2, 2, 1, 1, 2, dilation=3), (1, 1, 3, 3)),
    "max1d": on(layer("MaxPool1d", 3, 2, 1), SIGNALS),
    "max2d": on(layer("MaxPool2d", 2), IMAGES),
    "max2d ties": on(layer("MaxPool2d", 2), TIES),
    "max2d overlapping": on(layer("MaxPool2d", (3, 2), 1, 1, (1, 2)), (2, 5, 6)),
    "max2d ceil": on(layer("MaxPool2d", (2, 3), 2, 1, ceil_mode=True), IMAGES),
    "avg1d": on(layer("AvgPool1d", 2, ceil_mode=True), SIGNALS),
    "avg2d": on(layer("AvgPool2d", 3, 2, 1), IMAGES),
    "avg2d ceil": on(layer("AvgPool2d", 3, 2, 1, ceil_mode=True), IMAGES),
    "avg2d inside": on(layer("AvgPool2d", (2, 3), 2, 1, True, False), IMAGES),
    "adaptive avg1d": on(layer("AdaptiveAvgPool1d", 3), SIGNALS),
    "adaptive avg2d": on(layer("AdaptiveAvgPool2d", (3, 4)), IMAGES),
    "adaptive avg2d global": on(layer("AdaptiveAvgPool2d", 1), IMAGES),
    "adaptive avg2d larger": on(layer("AdaptiveAvgPool2d", (None, 8)), (1, 2, 3)),
    "adaptive max1d": on(layer("AdaptiveMaxPool1d", 2), SIGNALS),
    "adaptive max2d": on(layer("AdaptiveMaxPool2d", (2, 4)), IMAGES),
    "adaptive max2d ties": on(layer("AdaptiveMaxPool2d", 3), TIES),
    "batch1d": on(layer("BatchNorm1d", 4), ROWS),
    "batch1d cumulative": on(layer("BatchNorm1d", 2, momentum=None, affine=False), SIGNALS),
    "batch2d": on(layer("BatchNorm2d", 2, 0.01, 0.3), (2, 2, 2, 3)),
    "batch2d eval": on(layer("BatchNorm2d", 2), (2, 2, 2, 3), train=False),
    "batch1d untracked": on(layer("BatchNorm1d", 4, track_running_stats=False), ROWS, train=False),
    "layer norm": on(layer("LayerNorm", 4), (2, 3, 4)),
    "layer norm 2d": on(layer("LayerNorm", (3, 4), 0.1, bias=False), (2, 3, 4)),
    "layer norm plain": on(layer("LayerNorm", 4, elementwise_affine=False), (4,)),
    "group norm": on(layer("GroupNorm", 2, 4), (2, 4, 3)),
    "rnn": on(layer("RNN", 2, 3), (4, 2, 2), (1, 2, 3)),
    "rnn relu": on(layer("RNN", 2, 2, 2, "relu", bidirectional=True), (3, 2, 2)),
    "gru": on(layer("GRU", 2, 2, 2, batch_first=True, bidirectional=True), (2, 3, 2), (4, 2, 2)),
    "gru unbatched": on(layer("GRU", 2, 3, bias=False), (4, 2), (1, 3)),
    "gru lengths": on(layer("GRU", 2, 2), (4, 3, 2), call=passing, lengths=LENGTHS),
    "lstm": on(layer("LSTM", 2, 3), (5, 2, 2)),
    "lstm stacked": on(
        layer("LSTM", 3, 2, 2, batch_first=True, bidirectional=True),
        *[(2, 3, 3), (4, 2, 2), (4, 2, 2)],
        call=with_pair,
    ),
    "lstm one step": on(layer("LSTM", 2, 2, bias=False), (1, 2), (1, 2), (1, 2), call=with_pair),
    "lstm lengths": on(
        layer("LSTM", 2, 2, 2, bidirectional=True), (4, 3, 2), call=passing, lengths=LENGTHS
    ),
    "rnn cell": on(layer("RNNCell", 4, 2, nonlinearity="relu"), ROWS, (3, 2)),
    "gru cell": on(layer("GRUCell", 4, 2), (4,)),
    "lstm cell": on(layer("LSTMCell", 4, 2), ROWS, (3, 2), (3, 2), call=with_pair),
    "attention": on(layer("MultiheadAttention", 4, 2), (3, 2, 4), (5, 2, 4), (5, 2, 4)),
    "attention masked": on(
        layer("MultiheadAttention", 4, 2, batch_first=True),
        (2, 3, 4),
        call=on_itself,
        attn_mask=FUTURE,
        key_padding_mask=PADDED,
        average_attn_weights=False,
    ),
    "attention offsets": on(
        layer("MultiheadAttention", 4, 2, bias=False),
        (3, 2, 4),
        call=on_itself,
        attn_mask=numbers("offsets", (4, 3, 3)),
    ),
    "attention widths": on(
        layer("MultiheadAttention", 4, 1, kdim=2, vdim=3),
        *[(2, 4), (3, 2), (3, 3)],
        call=passing,
        key_padding_mask=PADDED[0],
    ),
    "encoder layer": on(
        layer("TransformerEncoderLayer", 4, 2, 3, 0.0, "gelu", batch_first=True, norm_first=True),
        (2, 3, 4),
        call=passing,
        src_mask=FUTURE,
        src_key_padding_mask=PADDED,
    ),
    "encoder": on(encoder, (3, 2, 4), call=passing, mask=FUTURE, is_causal=True),
    "decoder": on(
        decoder, (3, 2, 4), (3, 2, 4), call=passing, tgt_mask=FUTURE, memory_key_padding_mask=PADDED
    ),
    **{
        name: on(layer(name), ROWS)
        for name in (
            *("ReLU", "LeakyReLU", "PReLU", "ELU", "SELU", "GELU", "SiLU", "Mish", "Sigmoid"),
            *("LogSigmoid", "Tanh", "Hardtanh", "Softplus", "GLU", "Identity"),
        )
    },
    "ReLU6": on(layer("ReLU6"), np.array([-1.0, 0, 3, 6, 7])),
    "ELU alpha": on(layer("ELU", 0.3), np.array([-2.0, 0, 2])),
    "Softplus beta": on(layer("Softplus", 2.5), ROWS),
    "GELU tanh": on(layer("GELU", "tanh"), ROWS),
    "PReLU channels": on(layer("PReLU", 2), SIGNALS),
    "Softmax": on(layer("Softmax", 0), ROWS),
    "LogSoftmax": on(layer("LogSoftmax", 1), ROWS),
    "mse": on(layer("MSELoss"), ROWS, ROWS),
    "l1": on(layer("L1Loss", reduction="sum"), ROWS, ROWS),
    "huber": on(layer("HuberLoss", "none", 1.5), ROWS, ROWS),
    "smooth l1": on(layer("SmoothL1Loss", beta=2.0), ROWS, ROWS),
    "kl": on(layer("KLDivLoss", reduction="batchmean"), (5, 4), SHARES),
    "kl of logs": on(layer("KLDivLoss", reduction="sum", log_target=True), ROWS, ROWS),
    "bce": on(layer("BCELoss", weight=CLASS_WEIGHT), SHARES, YES),
    "bce logits": on(
        layer("BCEWithLogitsLoss", weight=SHARES, pos_weight=CLASS_WEIGHT), (5, 4), YES
    ),
    "nll": on(layer("NLLLoss", weight=CLASS_WEIGHT, ignore_index=0), (5, 4), CLASSES),
    "cross-entropy": on(layer("CrossEntropyLoss"), (5, 4), CLASSES),
    "cross-entropy ignoring": on(
        layer("CrossEntropyLoss", ignore_index=-100), (5, 4), [2, -100, 0, 1, -100]
    ),
    **{
        f"cross-entropy {reduction} of {kind}": on(
            layer(
                "CrossEntropyLoss",
                weight=CLASS_WEIGHT,
                label_smoothing=0.2,
                reduction=reduction,
                **options,
            ),
            (5, 4),
            target,
        )
        for reduction in ("mean", "none")
        for kind, target, options in [
            ("numbers", CLASSES, {"ignore_index": 2}),
            ("shares", SHARES, {}),
        ]
    },
}

# Keywords of scaled_dot_product_attention. In the boolean mask, one query may see nothing.
ATTENTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "boolean": {"attn_mask": np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]], bool)},
    "offsets": {"attn_mask": numbers("offsets", (2, 1, 4))},
}
ATTENTION_SHAPES = (2, 3, 2), (2, 4, 2), (2, 4, 3)

OPTIMISERS = {
    "sgd": ("SGD", {"lr": 0.1}),
    "sgd momentum": ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    "sgd nesterov": ("SGD", {"lr": 0.1, "momentum": 0.5, "nesterov": True}),
    "adam": ("Adam", {}),
    "adam amsgrad": (
        "Adam",
        {"lr": 0.2, "betas": (0.8, 0.5), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True},
    ),
    "adamw": ("AdamW", {}),
    "adamw decay": ("AdamW", {"lr": 0.1, "weight_decay": 0.5}),
    "rmsprop": ("RMSprop", {}),
    "rmsprop centred": (
        "RMSprop",
        {"alpha": 0.8, "eps": 0.01, "weight_decay": 0.1, "momentum": 0.5, "centered": True},
    ),
    "adagrad": ("Adagrad", {}),
    "adagrad decay": (
        "Adagrad",
        {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.5},
    ),
    "adadelta": ("Adadelta", {}),
    "adadelta decay": ("Adadelta", {"lr": 2.0, "rho": 0.5, "eps": 0.01, "weight_decay": 0.1}),
}

# Ours as (name, arguments), then PyTorch's. Both run for SCHEDULE_STEPS.
SCHEDULE_STEPS = 20
SCHEDULES = {
    "step": (("StepDecay", 3, 0.5), ("StepLR", {"step_size": 3, "gamma": 0.5})),
    "milestones": (("MultiStepDecay", [2, 7]), ("MultiStepLR", {"milestones": [2, 7]})),
    "exponential": (("ExponentialDecay", 0.9), ("ExponentialLR", {"gamma": 0.9})),
    "cosine": (("CosineDecay", 20, 0.1), ("CosineAnnealingLR", {"T_max": 20, "eta_min": 0.1})),
    "linear": (
        ("LinearDecay", 8, 0.2),
        ("LinearLR", {"start_factor": 1, "end_factor": 0.2, "total_iters": 8}),
    ),
    "warm-up": (("Warmup", 5), ("LinearLR", {"start_factor": 0.2, "total_iters": 4})),
    "one cycle": (("OneCycle", 20), ("OneCycleLR", {"max_lr": 1, "total_steps": 20})),
}


def small_net(nn):
    """A bit of everything, to train for STEPS steps on `batch(step)`."""
    return nn.Sequential(
        nn.Conv2d(1, 2, 2, bias=False),
        nn.BatchNorm2d(2),
        nn.Tanh(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(4, 3),
    )


def batch(step):
    return numbers(f"batch {step}", (4, 1, 3, 5)), (np.arange(4) + step) % 3


def groups_of(net):
    first, *rest = net.parameters()
    return [{"params": [first], "lr": 0.3, "momentum": 0.0}, {"params": rest}]

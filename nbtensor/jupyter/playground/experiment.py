"""One model learning one set of samples, a step at a time."""

import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor import nn, optim, random
from nbtensor.arrays.creation import asarray
from nbtensor.core import generator
from nbtensor.core.modes import Switch, record
from nbtensor.core.tensor import Tensor
from nbtensor.display.dashboard import DashboardState
from nbtensor.display.playground.state import LayerValues
from nbtensor.graph.devices import CPU, move
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.walk import ancestry
from nbtensor.jupyter.playground.samples import Samples
from nbtensor.jupyter.shell import first_name
from nbtensor.training.run import Change

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "linear": nn.Identity,
}
OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {"Adam": optim.Adam, "SGD": optim.SGD}
# The ops whose outputs are neurons.
_ACTIVATION_OPS = {
    "tanh",
    "relu",
    "sigmoid",
    "leaky_relu",
    "gelu",
    "elu",
    "silu",
    "softplus",
    "sin",
}
_EVALUATE_EVERY = 20


@dataclass(frozen=True)
class ExperimentConfig:
    """`hidden` is None for a model of the user's whose layers cannot be edited."""

    hidden: tuple[int, ...] | None
    activation: str
    optimizer: str
    lr: float
    batch_size: int | None
    seed: int


def plain_layers(model: nn.Module) -> tuple[tuple[int, ...], str] | None:
    """The hidden sizes and the activation, if the playground could have built this model."""
    layers = list(model) if type(model) is nn.Sequential else []
    linear, between = layers[::2], layers[1::2]
    if len(layers) % 2 and all(type(one) is nn.Linear and one.bias is not None for one in linear):
        for name, make in ACTIVATIONS.items():
            if all(type(one) is make and repr(one) == repr(make()) for one in between):
                return tuple(one.weight.shape[0] for one in linear[:-1]), name
    return None


class Experiment:
    """Trains `model` if it is given, and otherwise the one that the recipe describes."""

    def __init__(
        self, samples: Samples, config: ExperimentConfig, model: nn.Module | None = None
    ) -> None:
        self.samples, self.config = samples, config
        self.model = self._build() if model is None else model
        self._like = self.model.parameters()[0]
        self.outputs = self._count_outputs()
        self.loss: Callable[..., Tensor] = nn.cross_entropy if samples.labels else nn.mse_loss
        if samples.labels and self.outputs == 1:
            self.loss = nn.binary_cross_entropy_with_logits
        self.optimizer = OPTIMIZERS[config.optimizer](self.model.parameters(), lr=config.lr)
        self._rng = np.random.default_rng(config.seed)
        self.history: dict[str, list[float]] = {"loss": [], "val_loss": []}
        self._evaluated_at: list[int] = []
        count = sum(param.size for param in self.model.parameters())
        self.progress = DashboardState(parameters=count, status="paused", first_lr=config.lr)

    def train(self, steps: int) -> None:
        """Stops for good at a loss that is not finite."""
        progress, losses = self.progress, self.history["loss"]
        with np.errstate(all="ignore"):
            for _ in range(0 if progress.fault else steps):
                x, y = self._tensors(*self.samples.batch(self.config.batch_size, self._rng))
                with record():
                    loss = self.loss(self.model(x), y)
                losses.append(loss.item())
                if not math.isfinite(losses[-1]):
                    progress.fault = (
                        f"The loss is {losses[-1]} at step {len(losses):,}. "
                        "Lower the learning rate, and reset."
                    )
                    break
                loss.backward()
                self.optimizer.step()
                if len(losses) % _EVALUATE_EVERY == 0:
                    self._evaluate()

    def note(self, name: str, value: float | None = None) -> None:
        """Mark a change on the curve."""
        if steps := len(self.history["loss"]):
            self.progress.changes = (*self.progress.changes, Change(steps, name, value))

    def read(self) -> DashboardState:
        progress, history = self.progress, self.history
        progress.steps, progress.lr = len(history["loss"]), self.config.lr
        progress.catch_up("loss", range(1, progress.steps + 1), history["loss"])
        if self._evaluated_at:
            progress.catch_up("val_loss", self._evaluated_at, history["val_loss"])
        return progress

    def predict(self, inputs: NDArray[Any]) -> NDArray[Any]:
        with Switch(recording=False, training=False):
            return self.model(self._tensor(inputs)).numpy().reshape(len(inputs), -1)

    def layers(self, inputs: NDArray[Any]) -> list[LayerValues]:
        """What each layer's neurons give for these inputs, from the inputs to the outputs."""
        found, x = [LayerValues(inputs, None)], self._tensor(inputs)
        if type(self.model) is not nn.Sequential or type(self.model[0]) is not nn.Linear:
            with record(train=False, keep=True):
                output = self.model(x)
            for node in ancestry([output._node()])[:-1]:
                if node.op.name in _ACTIVATION_OPS and node.shape[:-1] == (len(inputs),):
                    found.append(LayerValues(np.asarray(move(node.value, CPU)), None))
            return [*found, LayerValues(output.numpy().reshape(len(inputs), -1), None)]
        with Switch(recording=False, training=False):
            for layer in self.model:
                x = layer(x)
                values = x.numpy().reshape(len(inputs), -1)
                if isinstance(layer, nn.Linear):
                    found.append(LayerValues(values, layer.weight.numpy()))
                else:
                    found[-1] = LayerValues(values, found[-1].weights)
        return found

    def code(self) -> str:
        """A function and its call, so that the notebook's variables are left as they are."""
        config, samples = self.config, self.samples
        parameters, arguments, model = ["inputs", "targets"], [samples.arguments], []
        if config.hidden is None:
            parameters, arguments = ["model", *parameters], [first_name(self.model), *arguments]
        else:
            activation = f"nn.{ACTIVATIONS[config.activation].__name__}(),"
            pairs = pairwise((samples.features, *config.hidden, self.outputs))
            lines = [f"    nn.Linear({n}, {m}), {activation}" for n, m in pairs]
            lines[-1] = lines[-1].removesuffix(f" {activation}")
            model = [f"nbt.random.seed({config.seed})", "model = nn.Sequential(", *lines, ")"]
        data = samples.code()
        if self.loss is nn.binary_cross_entropy_with_logits:
            data.insert(-2, 'targets = targets.astype("float32")[:, None]')
        steps = max(1000, round(len(self.history["loss"]), -3))  # the text must hold still
        body = [
            *model,
            f"optimizer = optim.{config.optimizer}(model.parameters(), lr={config.lr!r})",
            *("", *data, ""),
            "return model, nbt.fit(",
            f"    model, training, loss=nn.{self.loss.__name__}, optimizer=optimizer,",
            f"    steps={steps}, batch_size={config.batch_size}, validation=validation,",
            ")",
        ]
        call = "model, run = train_network({})".format
        if all(arguments):
            last = call(", ".join(map(str, arguments)))
        else:
            last = f"# Call it with what the playground was given:\n# {call(', '.join(parameters))}"
        return "\n".join(
            [
                *("import numpy as np", "import nbtensor as nbt", "from nbtensor import nn, optim"),
                *("", f"def train_network({', '.join(parameters)}):"),
                *(textwrap.indent("\n".join(body), "    "), ""),
                *samples.source,
                last,
            ]
        )

    def _build(self) -> nn.Module:
        config, samples = self.config, self.samples
        sizes = samples.features, *(config.hidden or ()), len(samples.labels) or 1
        layers: list[nn.Module] = []
        with generator.preserved():  # the notebook's own random numbers go on as they would have
            random.seed(config.seed)
            for n, m in pairwise(sizes):
                layers += [nn.Linear(n, m), ACTIVATIONS[config.activation]()]
        return nn.Sequential(*layers[:-1])

    def _count_outputs(self) -> int:
        samples = self.samples
        count = int(self.predict(samples.model_inputs(samples.inputs[:2])).shape[1])
        wanted = len(samples.labels) or 1
        if count != wanted and (count, wanted) != (1, 2):
            kind = f"{wanted} classes" if samples.labels else "one value a row"
            raise ShapeError(
                f"playground: the model has {count} outputs, but y has {kind}. "
                f"End the model with nn.Linear(..., {wanted})."
            )
        return count

    def _evaluate(self) -> None:
        samples, rows = self.samples, self.samples.validation
        if rows.size:
            inputs, targets = samples.inputs[rows], samples.targets[rows]
            x, y = self._tensors(samples.model_inputs(inputs), samples.model_targets(targets))
            with Switch(recording=False, training=False):
                self.history["val_loss"].append(self.loss(self.model(x), y).item())
            self._evaluated_at.append(len(self.history["loss"]))

    def _tensors(self, inputs: NDArray[Any], targets: NDArray[Any]) -> tuple[Tensor, Tensor]:
        if self.loss is nn.cross_entropy:
            return self._tensor(inputs), asarray(targets, device=self._like.device)
        return self._tensor(inputs), self._tensor(targets.reshape(-1, 1))

    def _tensor(self, values: NDArray[Any]) -> Tensor:
        return asarray(values, self._like.dtype, device=self._like.device)

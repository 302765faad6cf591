"""The playground's present set-up, and what each control does to it."""

from dataclasses import replace
from functools import partial
from typing import Any

from nbtensor.display.dashboard import regions
from nbtensor.display.dashboard.predictions import Scene
from nbtensor.display.sandbox import network, page
from nbtensor.display.sandbox.sight import Choices, Sight
from nbtensor.jupyter.sandbox import samples
from nbtensor.jupyter.sandbox.experiment import ACTIVATIONS, OPTIMIZERS, Experiment
from nbtensor.jupyter.sandbox.problems import PROBLEMS
from nbtensor.jupyter.stage import is_number, is_pair
from nbtensor.training.evaluation.comparison import Comparison

_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64, 128)  # that the buttons go through
_MOST_ADDED = 1000


class Bench:
    """Holds the experiment that is on show. Starting afresh puts another in its place."""

    def __init__(self, experiment: Experiment, noise: float) -> None:
        self.experiment = experiment
        self._own_samples = None if experiment.samples.name in PROBLEMS else experiment.samples
        fixed = experiment.recipe.hidden is None
        self._first_weights = experiment.model.state_dict() if fixed else {}
        problems = [*(["your data"] if self._own_samples else []), *([] if fixed else PROBLEMS)]
        self.choices = Choices(problems, list(ACTIVATIONS), list(OPTIMIZERS), noise)

    def sight(self) -> Sight:
        experiment = self.experiment
        data, recipe = experiment.samples, experiment.recipe
        inputs, targets = data.shown()
        outputs = data.in_units(experiment.predict(data.model_inputs(inputs)))
        layers = experiment.layers(data.grid(regions.SIDE))
        layers[-1] = layers[-1]._replace(values=data.in_units(layers[-1].values))
        summary = None
        if data.features > 2:
            compare = partial(Comparison, form="logits" if data.labels else "probabilities")
            scene = Scene(inputs, targets, rows=data.shown_rows, compare=compare)
            summary = scene.look(outputs)
        return Sight(
            problem=data.name,
            labels=data.labels,
            plane=data.plane,
            points=data.on_plane(inputs),
            targets=targets,
            outputs=outputs,
            added=len(data.added),
            layers=layers,
            summary=summary,
            hidden=recipe.hidden,
            activation=recipe.activation,
            optimizer=recipe.optimizer,
            batch_size=recipe.batch_size,
            code=experiment.code(),
        )

    def obey(self, do: str, value: Any) -> bool:
        """Whether the message changed anything. One that no control could have sent does not."""
        kinds = self._choose, self._edit_points, self._tune, self._start_afresh
        return any(kind(do, value) for kind in kinds)

    def _choose(self, do: str, value: Any) -> bool:
        choices = self.choices
        if do == "speed" and value in list(page.SPEEDS):
            choices.speed = value
        elif do == "brush" and value in range(max(len(self.experiment.samples.labels), 2)):
            choices.brush = int(value)
        elif do == "neuron" and (value is None or is_pair(value)):
            neuron = None if value is None else (int(value[0]), int(value[1]))
            choices.neuron = None if neuron == choices.neuron else neuron
        else:
            return False
        return True

    def _edit_points(self, do: str, value: Any) -> bool:
        data, brush = self.experiment.samples, self.choices.brush
        if do == "undo" and data.added:
            data.added.pop()
        elif do == "add" and is_pair(value) and data.features <= 2:
            if len(data.added) >= _MOST_ADDED:
                return False
            x, y = (float(f"{axis.at(at):.6g}") for axis, at in zip(data.plane, value, strict=True))
            if data.labels:
                data.added.append(([x, y][: data.features], brush))
            elif data.features == 1:
                data.added.append(([x], y))
            else:
                end = data.targets.max() if brush else data.targets.min()
                data.added.append(([x, y], float(f"{end:.6g}")))
        else:
            return False
        self.experiment.note("point" if do == "add" else "undo")
        return True

    def _tune(self, do: str, value: Any) -> bool:
        experiment, recipe = self.experiment, self.experiment.recipe
        if do == "lr" and is_number(value) and value >= 0:
            experiment.recipe = replace(recipe, lr=float(value))
            experiment.optimizer.lr = float(value)
            experiment.note("lr", value)
            if not experiment.history["loss"]:
                experiment.board.first_lr = value
            return True
        if do == "batch" and value in (*page.BATCHES, recipe.batch_size):
            experiment.recipe = replace(recipe, batch_size=value)
            experiment.note("batch", value)
            return True
        return False

    def _start_afresh(self, do: str, value: Any) -> bool:
        experiment, choices = self.experiment, self.choices
        recipe, data, hidden = experiment.recipe, experiment.samples, experiment.recipe.hidden
        if do == "reset":
            recipe = replace(recipe, seed=recipe.seed + 1)
        elif do == "optimizer" and value in choices.optimizers:
            recipe = replace(recipe, optimizer=value)
        elif do == "problem" and value in choices.problems:
            own = self._own_samples if value not in PROBLEMS else None
            data, choices.brush = own or samples.built_in(value, choices.noise), 0
            data.added.clear()
        elif do == "noise" and value in page.NOISES and data.name in PROBLEMS:
            data, choices.noise = samples.built_in(data.name, value), value
        elif do == "activation" and value in choices.activations and hidden is not None:
            recipe = replace(recipe, activation=value)
        elif do == "layers" and value in (-1, 1) and hidden is not None:
            more = (*hidden, hidden[-1] if hidden else 4)[: network.MOST_LAYERS]
            recipe = replace(recipe, hidden=more if value > 0 else hidden[:-1])
        elif do == "units" and is_pair(value) and hidden and value[0] in range(len(hidden)):
            recipe = replace(recipe, hidden=_resized(hidden, int(value[0]), value[1] > 0))
        else:
            return False
        if hidden is None:
            experiment.model.load_state_dict(self._first_weights)
        self.experiment = Experiment(data, recipe, experiment.model if hidden is None else None)
        choices.neuron = None
        return True


def _resized(hidden: tuple[int, ...], layer: int, grow: bool) -> tuple[int, ...]:
    size = hidden[layer]
    beyond = [other for other in _SIZES if (other > size if grow else other < size)]
    nearest = min(beyond, key=lambda other: abs(other - size), default=size)
    return (*hidden[:layer], nearest, *hidden[layer + 1 :])

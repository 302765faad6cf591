"""What the user gives the prediction panel: arrays or a model of any framework, or a drawing."""

import inspect
import io
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.core import generator
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor
from nbtensor.data.batching import as_tensors
from nbtensor.display.dashboard import pictures, predictions
from nbtensor.display.dashboard.classification import channels_last
from nbtensor.display.dashboard.predictions import Prediction, PredictionPlotter, sample_rows
from nbtensor.display.dashboard.samples import MOST_CHARACTERS, MOST_SAMPLES, Logged
from nbtensor.graph.devices import CPU
from nbtensor.nn.module import Module
from nbtensor.training.evaluation.comparison import Comparison, Loss, compare

_MOST_PIXELS = 168  # along a side of a logged image
_INCHES = 4.4, 2.6
_PIXELS_HIGH = 424  # twice the panel's, for fine screens


def check_arrays(inputs: Any, targets: Any, outputs: Any) -> None:
    given = {"inputs": inputs, "targets": targets}
    given |= {} if callable(outputs) else {"outputs": outputs}
    try:
        counts = {name: len(value) for name, value in given.items()}
    except TypeError:
        raise TypeError(
            "plot.predictions takes (inputs, targets, outputs) as arrays, (inputs, targets, "
            "model), a matplotlib figure, or a function that draws one."
        ) from None
    if len(set(counts.values())) > 1 or not counts["inputs"]:
        rows = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise ValueError(f"plot.predictions needs one row for each sample in all of them: {rows}.")


def from_arrays(inputs: Any, targets: Any, outputs: Any, loss: Loss | None) -> Prediction:
    total = len(inputs)
    rows = sample_rows(total, _rows(inputs, np.arange(1)).size)

    def compared(outputs: NDArray[Any], targets: NDArray[Any]) -> Comparison | None:
        if loss is None:
            return Comparison(outputs, targets)
        with Switch(recording=False, training=False), generator.preserved():
            return compare(loss, *as_tensors([outputs, targets.copy()], outputs.dtype, CPU))

    plotter = PredictionPlotter(
        _rows(inputs, rows), _rows(targets, rows), rows=rows, total=total, compare=compared
    )
    model = _on_arrays(outputs, inputs) if callable(outputs) else _rows(outputs, rows)
    if (found := plotter.plot(model)) is None:
        shape = (model(plotter.inputs) if callable(model) else model).shape
        raise ValueError(
            f"plot.predictions: no panel sets outputs of shape {(total, *shape[1:])} against "
            f"targets of shape {(total, *plotter.targets.shape[1:])}. Pass an output for each "
            "target, or a score for each class, or draw a matplotlib figure."
        )
    return found


def as_logged(value: Any) -> Logged | None:
    """A copy of the first few of a batch of images or texts. None for anything else."""
    value = [value] if isinstance(value, str) else value
    if isinstance(value, list | tuple) and value and all(isinstance(x, str) for x in value):
        return Logged([text[:MOST_CHARACTERS] for text in value[:MOST_SAMPLES]], len(value))
    shape = tuple(getattr(value, "shape", ()))
    if len(shape) not in (3, 4) or 0 in shape or max(shape) == 1:
        return None
    images = channels_last(_rows(value, np.arange(min(shape[0], MOST_SAMPLES))))
    if images.shape[3:] not in ((), (3,)) or images.dtype.kind not in "biuf":
        return None
    every = -(-max(images.shape[1:3]) // _MOST_PIXELS)
    return Logged(images[:, ::every, ::every].copy(), shape[0])


def _rows(values: Any, rows: NDArray[Any]) -> NDArray[Any]:
    """A copy of some rows. Only they leave the GPU."""
    if hasattr(values, "iloc"):
        values = values.iloc
    elif not hasattr(values, "shape"):
        values = np.asarray(values)
    with Switch(recording=False):
        return as_array(values[rows])


def as_array(values: Any) -> NDArray[Any]:
    """A NumPy copy of an array of any framework."""
    if isinstance(values, Tensor):
        return values.numpy()
    if hasattr(values, "detach"):  # PyTorch; NumPy has no bfloat16
        values = values.detach().cpu()
        return np.array((values.float() if values.is_floating_point() else values).numpy())
    return np.array(values.get() if hasattr(values, "__cuda_array_interface__") else values)


def _on_arrays(model: Callable[[Any], Any], like: Any) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """The model as a function of NumPy arrays. A module gets its own framework's tensors."""

    def predict(inputs: NDArray[Any]) -> NDArray[Any]:
        if hasattr(like, "new_tensor"):
            return _through_pytorch(model, like.new_tensor(inputs))
        torch = sys.modules.get("torch")
        if torch and isinstance(model, torch.nn.Module):
            weight = next(model.parameters(), torch.empty(0))
            kind = weight.dtype if inputs.dtype.kind == "f" else None
            return _through_pytorch(model, torch.tensor(inputs, dtype=kind, device=weight.device))
        given: Any = inputs
        if isinstance(model, Module) and (weights := model.parameters()):
            dtype = weights[0].dtype if inputs.dtype.kind == "f" else None
            given = asarray(inputs, dtype, device=weights[0].device)
        elif isinstance(like, Tensor):
            given = asarray(inputs, device=like.device)
        with Switch(recording=False, training=False, evaluating=True), generator.preserved():
            return as_array(model(given))

    return predict


def _through_pytorch(model: Any, inputs: Any) -> NDArray[Any]:
    """Out of training mode, so that this moves no batch statistics and drops nothing out."""
    training = [module for module in getattr(model, "modules", list)() if module.training]
    try:
        for module in training:
            module.training = False
        with sys.modules["torch"].no_grad():
            return as_array(model(inputs))
    finally:
        for module in training:
            module.training = True


def figure_of(value: object) -> Any:
    """The matplotlib figure that `value` is, or that holds it as axes; otherwise None."""
    module = sys.modules.get("matplotlib.figure")
    figure = getattr(value, "figure", None)
    return figure if module and isinstance(figure, module.Figure) else None


def release_figure(figure: Any) -> None:
    """Take a figure from pyplot, which would otherwise show it again under the cell."""
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close(figure)


def from_drawing(drawing: Any) -> predictions.Prediction:
    """From a figure, a function of axes to draw on, or a function that returns a figure."""
    figure = figure_of(drawing) or _call(drawing)
    release_figure(figure)
    file = io.BytesIO()
    dpi = _PIXELS_HIGH / figure.get_figheight()
    figure.savefig(file, format="png", dpi=dpi, pil_kwargs={"compress_level": 0})
    return predictions.of_picture(pictures.compact(file.getvalue()))


def _call(draw: Callable[..., Any]) -> Any:
    from matplotlib.figure import Figure

    if not inspect.signature(draw).parameters:
        if (figure := figure_of(result := draw())) is None:
            raise TypeError(
                f"The function for the predictions returned {result!r:.60}. Return a matplotlib "
                "figure, or take one argument: the axes to draw on."
            )
        return figure
    own = Figure(_INCHES, layout="constrained")
    return figure_of(draw(own.add_subplot())) or own

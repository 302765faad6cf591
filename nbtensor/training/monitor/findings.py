"""Why a run learns badly: rules over its readings, its curves and its data.

Causes come before their symptoms, so what was wrong before the first step comes first. A figure
that sound runs also show, such as dead units, counts only while the loss has not come down.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from statistics import median

import numpy as np

from nbtensor.training.monitor.data_checks import DataFacts, Scale
from nbtensor.training.monitor.readings import Finding, LayerHealth, Reading, Remedy
from nbtensor.training.run import Run

_LEARNT, _POOR = 0.35, 0.7  # the loss of late, over that of a constant answer
_LARGE_INPUT, _SMALL_INPUT = 20.0, 0.003  # a column's root mean square
_IDLE = {"saturated": 0.5, "dead": 0.6}  # a sound ReLU layer may have half of its units off
_NEARLY_ALL = 0.9
_VANISHING, _EXPLODING = 1e-3, 30.0  # the first layer's gradient, over a later one's
_GROWTH = 100.0  # of the activations, from the first layer to the last
_ABOVE_CHANCE, _ABOVE_CONSTANT = 3.0, 100.0  # the first loss, for classes and for values
_SPIKE = 3.0  # a loss, over the first
_TOO_FAST, _TOO_SLOW = 0.3, 3e-4  # an update, over the weights
_ALIKE = 4.0  # the first batch's loss, over the sample's
_PATIENCE = 50  # steps, before slow progress means anything
_WINDOW = 2000  # losses that are read, at each end of the run

_DENSE = ("Linear", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d")
_ORDER = (
    *("validation_leak", "double_softmax", "no_gradient", "unscaled_inputs"),
    *("saturation", "dead_units", "exploding_gradients", "vanishing_gradients", "high_first_loss"),
    *("not_finite", "rate_too_high", "late", "rate_too_low", "one_class", "overfitting"),
    "no_progress",
)


def diagnose(run: Run, readings: Sequence[Reading], data: DataFacts) -> list[Finding]:
    """The likeliest cause first."""
    case = _Case(run, readings, data)
    rules = [_leak, _rate_too_high, _overfitting]
    if readings:
        rules += [_twice, _unreached, _unscaled, _idle, _gradients, _first_loss]
        rules += [_rate_too_low, _one_class]
    with np.errstate(all="ignore"):
        found = [finding for rule in rules for finding in rule(case)] or [*_no_progress(case)]

    def rank(finding: Finding) -> int:
        is_late = finding.kind in _ORDER[4:8] and not case.is_start(finding.step)
        return _ORDER.index("late" if is_late else finding.kind)

    return sorted(found, key=rank)


class _Case:
    """The evidence, with the figures that several rules share."""

    def __init__(self, run: Run, readings: Sequence[Reading], data: DataFacts) -> None:
        self.run, self.readings, self.data = run, readings, data
        self.first, self.last = (readings[0], readings[-1]) if readings else [Reading(())] * 2
        losses = run.history.get("loss", [])
        self.count = count = len(losses)
        self.early = losses[:_WINDOW]
        self.late = losses[-min(max(count // 10, 1), 200) :]
        self.start = losses[0] if losses else math.nan
        self.constant = self.last.constant_loss or self.first.constant_loss
        if self.first.step == 0 and (sample := self.first.loss) is not None:
            if not losses or sample / _ALIKE <= self.start <= sample * _ALIKE:
                self.start = sample  # of more rows than a batch
            else:  # the loss depends on the number of rows in some way of its own
                self.constant = None
        self.recent = float(np.mean(self.late)) if losses else self.start
        self.baseline = self.constant or self.start
        # A loss that can be negative has no scale to judge it by.
        self.has_scale = self.baseline > 0 and not self.recent < 0
        self.share = self.recent / self.baseline if self.has_scale else math.nan
        self.has_learnt = self.share < _LEARNT or (not self.has_scale and self.recent < self.start)
        self.is_poor = self.share > _POOR
        self.is_ripe = count >= _PATIENCE and (
            run.ended or run.steps >= (run.total_steps or 4000) / 4
        )

    def is_start(self, step: int) -> bool:
        """A loop may be first read after some steps, which have done the harm already."""
        has_spiked = any(x > _SPIKE * self.start for x in self.early[: step + 1]) if step else False
        return step == self.first.step and not has_spiked

    def since(self, holds: Callable[[Reading], bool]) -> Reading | None:
        """The reading from which this has held, if it holds now or did at most of them."""
        marks = [holds(reading) for reading in self.readings]
        if marks[0] and 2 * sum(marks) > len(marks):
            return self.first
        held = marks[::-1].index(False) if False in marks else len(marks)
        return self.readings[-held] if held >= 2 else None

    def rate(self, factor: float) -> tuple[str, Remedy | None]:
        if not self.run.lr:
            return "", None
        rate = float(f"{self.run.lr * factor:.1g}")
        return f"lr={rate:g}", Remedy("rate", f"lr={rate:g}", rate)

    def weights(self) -> tuple[str, Remedy]:
        ops = [layer.activation for layer in self.first.layers if layer.activation]
        rule = "xavier_normal_" if not ops or ops[0] in ("tanh", "sigmoid") else "kaiming_normal_"
        kinds = sorted({f"nn.{x.kind}" for x in self.first.layers if x.kind in _DENSE})
        code = (
            f"kinds = {', '.join(kinds) or 'nn.Linear'}\n"
            "for m in model.modules():\n"
            "    if isinstance(m, kinds):\n"
            f"        nn.init.{rule}(m.weight)\n"
            "        if m.bias is not None:\n"
            "            nn.init.zeros_(m.bias)"
        )
        return code, Remedy("weights", f"{rule.partition('_')[0].title()} weights", rule)


def _n(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"


def _listed(words: Sequence[str]) -> str:
    return ", ".join(words[:3]) + (f" and {len(words) - 3:,} more" if len(words) > 3 else "")


def _matrices(reading: Reading) -> list[LayerHealth]:
    """The layers whose gradients can be compared. An embedding's is mostly zeros."""
    return [
        layer
        for layer in reading.layers
        if len(layer.shape) > 1 and layer.kind.startswith(("Linear", "Conv")) and layer.gradient
    ]


def _gain(layer: LayerHealth) -> float:
    return layer.weight_std * math.sqrt(math.prod(layer.shape[1:]))


def _weights_text(layer: LayerHealth) -> str:
    inputs = math.prod(layer.shape[1:])
    return (
        f"The weights of layer {layer.name} start with a std of {_n(layer.weight_std)}, where "
        f"{inputs:,} inputs call for about {_n(inputs**-0.5)}."
    )


def _pace(reading: Reading) -> LayerHealth | None:
    """The layer with a matrix that moves fastest."""
    layers = [x for x in reading.layers if x.update is not None and len(x.shape) > 1]
    return max(layers, key=lambda layer: layer.update or 0, default=None)


# The data and the set-up


def _leak(case: _Case) -> Iterator[Finding]:
    if case.data.overlap:
        shared, checked, natural = case.data.overlap
        # Where rows repeat anyway, some are bound to be on both sides.
        if shared >= 3 and shared / checked > 0.03 + 2 * natural:
            yield Finding(
                *("validation_leak", None, 0, "Validation rows are also training rows"),
                f"{shared:,} of the {checked:,} that were checked have the very same inputs as a "
                "training row, so the validation scores flatter the model.",
                "Try removing repeated rows, and then splitting the data once.",
            )


def _twice(case: _Case) -> Iterator[Finding]:
    # A loop's is read from one batch's gradient, which fits by chance if a single row makes it.
    early = [reading.twice for reading in case.readings[:5]]
    if op := next((op for op in early if op and 2 * early.count(op) > len(early)), None):
        yield Finding(
            *("double_softmax", None, case.first.step, f"{op.title()} is applied twice"),
            f"The result of a {op} goes into a loss or a layer that applies {op} itself. Scores "
            f"from 0 to 1 can never look sure, so the loss stays high: it is {_n(case.recent)}.",
            f"Try removing the model's last {op}, so that the loss gets raw scores.",
            remedy=Remedy("softmax", "one softmax") if case.first.ends_in_softmax else None,
        )


def _unreached(case: _Case) -> Iterator[Finding]:
    names = [n for n in case.first.unreached if all(n in r.unreached for r in case.readings)]
    if names:
        yield Finding(
            *("no_gradient", names[0].rpartition(".")[0] or None, case.first.step),
            "Some parameters get no gradient",
            f"The loss does not depend on {_listed(names)}, so training leaves them as they are.",
            "Try looking for a layer that forward() skips, or a detach() or .numpy() after it. If "
            "they are meant to stay, freeze them with requires_grad_(False).",
        )
    elif not case.has_learnt and not any(x.gradient for r in case.readings for x in r.layers):
        yield Finding(
            *("no_gradient", None, case.first.step, "Every gradient is zero"),
            f"No weight can move, although the loss is {_n(case.recent)}.",
            "Try looking for a ReLU, a rounding or a clip on the output, or weights all at 0.",
        )


def _unscaled(case: _Case) -> Iterator[Finding]:
    def size(scale: Scale) -> float:
        return math.hypot(scale.mean, scale.std)

    first, scales = case.first, sorted(case.data.scales, key=size, reverse=True)
    largest = first.largest_input  # the model may scale its inputs itself
    if largest is None or not first.layers or "Norm" in first.layers[0].kind:
        return
    if not scales:
        if not largest > 5 * _LARGE_INPUT:
            return
        evidence = f"The first layer gets values as large as {_n(largest)}"
    else:
        if largest > _LARGE_INPUT:
            scales = [scale for scale in scales if size(scale) > _LARGE_INPUT]
        elif case.has_learnt or not 0 < size(scales[0]) < _SMALL_INPUT or largest > 0.1:
            return
        if not scales:
            return
        words = [f"{s.name or 'the inputs'} (mean {_n(s.mean)}, std {_n(s.std)})" for s in scales]
        evidence = f"The first layer gets {_listed(words)}"
    axis = "0" if scales and scales[0].name else ""
    yield Finding(
        *("unscaled_inputs", first.layers[0].name, first.step, "The inputs are not scaled"),
        f"{evidence}, but its weights suit values of about ±1. The first loss is {_n(case.start)}.",
        "Try standardising the inputs, and the validation data with the same mean and std.",
        f"mean, std = X.mean({axis}), X.std({axis})\nX = (X - mean) / (std + (std == 0))",
        Remedy("inputs", "scaled inputs"),
    )


def _first_loss(case: _Case) -> Iterator[Finding]:
    first = case.first
    change: tuple[str, Remedy | None]
    if first.step or first.loss is None:
        return
    if first.chance and first.loss > _ABOVE_CHANCE * first.chance:
        evidence = f"It is {_n(first.loss)}, where an even guess scores {_n(first.chance)}"
        evidence += ": the model starts out sure of wrong answers."
        advice, change = "Try starting from smaller weights.", case.weights()
    elif not first.chance and first.loss > _ABOVE_CONSTANT * (first.constant_loss or math.inf):
        evidence = f"It is {_n(first.loss)}, where the targets' mean scores "
        evidence += f"{_n(first.constant_loss or 0)}."
        if any(_gain(layer) > 3 for layer in _matrices(first)):
            advice, change = "Try starting from smaller weights.", case.weights()
        else:
            advice = "Try standardising the targets."
            change = "y = (y - y.mean(0)) / y.std(0)", None
    else:
        return
    if (first.largest_input or 0) > _LARGE_INPUT and any(_unscaled(case)):
        advice, change = "Try scaling the inputs first, as they may be the cause.", ("", None)
    yield Finding(
        *("high_first_loss", None, 0, "The first loss is far above chance", evidence, advice),
        *change,
    )


# The layers


def _idle(case: _Case) -> Iterator[Finding]:
    for kind, limit in _IDLE.items():

        def worst(reading: Reading, kind: str = kind) -> tuple[float, str]:
            shares = [(x.idle or 0, x.name) for x in reading.layers if x.idle_kind == kind]
            return max(shares, key=lambda pair: pair[0], default=(0, ""))

        since = case.since(lambda reading, limit=limit: worst(reading)[0] >= limit)  # type: ignore[misc]
        at_start = since is not None and case.is_start(since.step)
        if since is None or (case.has_learnt and not (at_start and kind == "saturated")):
            continue
        if not (at_start or case.is_poor or worst(case.last)[0] > _NEARLY_ALL):
            continue  # training makes some units idle, and the rest still do the work
        share, name = worst(since)
        layer = next(x for x in since.layers if x.name == name)
        now = next((x.idle or 0 for x in case.last.layers if x.name == name), share)
        when = f"at step {since.step:,}"
        if since is not case.last:
            when += f", and {now:.0%} at step {case.last.step:,}"
        change: tuple[str, Remedy | None] = case.weights() if at_start else case.rate(0.1)
        advice = "Try starting from fresh weights" if at_start else "Try a lower learning rate"
        if kind == "dead":
            yield Finding(
                *("dead_units", name, since.step, "Most units of a layer are dead"),
                f"In layer {name}, {share:.0%} of them pass no gradient on any row {when}.",
                f"{advice}, or LeakyReLU.",
                *change,
            )
            continue
        ends = "±1" if layer.activation == "tanh" else "0 or 1"
        is_large = at_start and len(layer.shape) > 1 and _gain(layer) > 2
        yield Finding(
            *("saturation", name, since.step),
            f"Most {layer.activation} outputs are stuck at {ends}",
            f"In layer {name}, {share:.0%} lie where {layer.activation} is nearly flat "
            f"{when}." + (f" {_weights_text(layer)}" if is_large else ""),
            "Try starting from smaller weights." if is_large else f"{advice}, or scaled inputs.",
            *change,
        )


def _gradients(case: _Case) -> Iterator[Finding]:
    def ratio(reading: Reading) -> float:
        layers = _matrices(reading)
        return layers[0].gradient / layers[-1].gradient if len(layers) > 2 else 1.0

    def evidence(reading: Reading) -> str:
        first, *_, last = _matrices(reading)
        return (
            f"Its size (rms) is {_n(first.gradient)} in layer {first.name} and "
            f"{_n(last.gradient)} in layer {last.name}, at step {reading.step:,}."
        )

    if case.has_learnt:
        return
    layers = _matrices(case.first)
    spreads = [x.activations.std for x in layers if x.activations and x.activations.std]
    is_large = len(layers) > 2 and median(map(_gain, layers)) > 2
    smaller = "Try starting from smaller weights, or clip_norm=1 in the optimiser."
    if is_large and spreads and spreads[-1] > _GROWTH * spreads[0]:
        worst = max(layers, key=lambda layer: layer.gradient)
        yield Finding(
            *("exploding_gradients", worst.name, case.first.step, "The gradients explode"),
            f"The activations grow {_n(spreads[-1] / spreads[0])}-fold on their way through the "
            f"model, and the gradient of layer {worst.name} has a size (rms) of "
            f"{_n(worst.gradient)}. {_weights_text(max(layers, key=_gain))}",
            *(smaller, *case.weights()),
        )
    elif is_large and (since := case.since(lambda reading: ratio(reading) > _EXPLODING)):
        yield Finding(
            *("exploding_gradients", _matrices(since)[0].name, since.step),
            *("The gradient grows on its way back", evidence(since), smaller),
            *case.weights(),
        )
    elif since := case.since(lambda reading: ratio(reading) < _VANISHING):
        layers = _matrices(since)
        advice, change = "Try ReLU in place of sigmoid, normalisation, or fewer layers.", None
        if all(layer.activation != "sigmoid" for layer in layers):
            advice = "Try weights that keep the signal's size, normalisation, or fewer layers."
            change = case.weights()
        yield Finding(
            *("vanishing_gradients", layers[0].name, since.step),
            *("The gradient vanishes on its way back", evidence(since), advice),
            *(change or ("", None)),
        )
    elif _is_faint(layers, spreads) and case.is_poor:
        yield Finding(
            *("vanishing_gradients", layers[0].name, case.first.step, "The gradients vanish"),
            f"The activations shrink {_n(spreads[0] / min(spreads))}-fold on their way through "
            f"the model, and no layer's gradient is larger than "
            f"{_n(max(x.gradient for x in layers))}. {_weights_text(min(layers, key=_gain))}",
            *("Try starting from larger weights.", *case.weights()),
        )


def _is_faint(layers: list[LayerHealth], spreads: list[float]) -> bool:
    """Small weights with no bias shrink all the gradients alike, so that no ratio shows it."""
    is_small = len(layers) > 2 and median(map(_gain, layers)) < 0.5
    return is_small and bool(spreads) and spreads[0] > _GROWTH * min(spreads)


# The course of the run


def _rate_too_high(case: _Case) -> Iterator[Finding]:
    run, fastest = case.run, _pace(case.first)
    update = (fastest and fastest.update) or 0
    if not case.count or not math.isfinite(case.early[0]):
        return
    steps = run.steps_of("loss")
    peak = int(np.argmax(case.early))  # a NaN counts as the highest
    is_jumpy = _TOO_FAST < update < math.inf
    if run.status == "diverged" or not math.isfinite(case.recent):
        losses = list(takewhile(math.isfinite, run.history["loss"]))
        step = steps[min(len(losses), case.count - 1)]
        has_grown = max(map(abs, losses[-20:])) > _SPIKE * max(abs(case.start), abs(losses[0]))
        if fastest and not (has_grown or update > _TOO_FAST):
            yield Finding(
                *("not_finite", None, step, "A NaN or an infinity comes without warning"),
                f"It appears at step {step:,}, but the loss had not grown: it began at "
                f"{_n(case.start)} and was last {_n(losses[-1])}.",
                "Try nbt.find_nan(loss), and look for a log, a root or a division near 0, or a NaN "
                "in the data.",
            )
            return
        evidence = f"The loss began at {_n(case.start)}, and the run blew up at step {step:,}."
    elif case.count < 10 or not case.has_scale or case.has_learnt:
        return
    elif (
        peak
        and case.early[peak] > _SPIKE * max(case.start, case.early[0], case.baseline)
        and (is_jumpy or case.recent > 1.5 * case.start)
    ) or (case.constant and case.recent > 1.5 * max(case.start, case.constant)):
        step = steps[peak]
        evidence = (
            f"The loss rose from {_n(case.start)} to {_n(case.early[peak])} at step {step:,}, "
            f"and is {_n(case.recent)} of late."
        )
    elif is_jumpy and case.is_poor and case.is_ripe and update > 3 * _TOO_FAST:
        step = case.first.step
        evidence = f"The loss began at {_n(case.start)}, and is still {_n(case.recent)}."
    else:
        return
    if fastest and is_jumpy:
        evidence += f" One step changes the weights of layer {fastest.name} by {update:,.0%}."
    yield Finding(
        *("rate_too_high", fastest.name if fastest and is_jumpy else None, step),
        *("The learning rate is too high", evidence, "Try a lower rate."),
        *case.rate(min(0.1, 0.05 / update) if is_jumpy else 0.1),
    )


def _rate_too_low(case: _Case) -> Iterator[Finding]:
    # The largest of all readings, as a schedule may start or end at 0.
    updates = [layer.update or 0 for layer in map(_pace, case.readings) if layer]
    if not (updates and case.is_ripe and case.is_poor and case.recent > _POOR * case.start):
        return
    update = max(updates)
    # With no constant answer to compare with, a flat loss may be that of a finished model.
    limit = _TOO_SLOW if case.constant else _TOO_SLOW / 10
    if update < limit and any(layer.gradient for layer in case.last.layers):
        yield Finding(
            *("rate_too_low", None, case.last.step, "The learning rate is too low"),
            f"In {case.run.steps:,} steps the loss went from {_n(case.start)} to "
            f"{_n(case.recent)}, and a step changes no layer's weights by more than {update:.1g} "
            "of their size.",
            "Try a higher rate.",
            *case.rate(1e-2 / update if update else 100),
        )


def _one_class(case: _Case) -> Iterator[Finding]:
    def holds(reading: Reading) -> bool:
        return bool(reading.guess and reading.guess.predicted >= 0.995 > reading.guess.actual)

    if case.is_ripe and not case.has_learnt and (guess := case.last.guess) and holds(case.last):
        names, rows = case.data.classes, guess.rows or case.last.rows
        name = repr(names[guess.label]) if guess.label < len(names) else f"class {guess.label}"
        advice = "Try a lower learning rate, and check that the labels belong to their rows."
        if guess.actual > 0.7:
            advice = "Try giving the rare classes more weight in the loss, or more rows."
        yield Finding(
            *("one_class", None, (case.since(holds) or case.last).step),
            "One class is predicted for everything",
            f"The model says {name} for {guess.predicted:.0%} of {rows:,} training "
            f"rows, and that is right for {guess.actual:.0%}.",
            advice,
        )


def _overfitting(case: _Case) -> Iterator[Finding]:
    run = case.run
    values = run.history.get("val_loss", [])
    if len(values) < 5 or not case.count or run.best_step is not None or not case.has_scale:
        return
    every = -(-len(values) // 200)
    calm = np.median(np.lib.stride_tricks.sliding_window_view(values[::every], 3), axis=1)
    place = (int(calm.argmin()) + 1) * every
    best, now, step = float(calm.min()), median(values[-3:]), run.steps_of("val_loss")[place]
    end = max(bisect_right(run.steps_of("loss"), step), 1)
    then = float(np.mean(run.history["loss"][max(end - len(case.late), 0) : end]))
    has_risen = now > 1.2 * best and now - best > 0.1 * case.baseline
    if has_risen and case.recent < min(0.8 * then, 0.5 * now):
        yield Finding(
            *("overfitting", None, step, "The model overfits"),
            f"Since step {step:,} the validation loss has risen from {_n(best)} to {_n(now)}, "
            f"while the training loss fell from {_n(then)} to {_n(case.recent)}.",
            "Try stopping early, more data, weight decay or dropout.",
            "early_stopping=5",
        )


def _no_progress(case: _Case) -> Iterator[Finding]:
    """So that a run which learnt nothing is never called sound."""
    last = case.last
    if last.rows and (last.loss or math.inf) < 0.9 * (last.constant_loss or 0):
        return  # on the very rows that the constant was scored on, the model is better
    if case.run.ended and case.is_ripe and case.constant and case.share > 0.95:
        yield Finding(
            *("no_progress", None, case.last.step, "The model does no better than a constant"),
            f"The loss is {_n(case.recent)}, and an answer that ignores the inputs scores "
            f"{_n(case.constant)}.",
            "Try more steps or another rate, and check that the targets belong to their rows.",
        )

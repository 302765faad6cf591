"""The losses as modules, which remember their settings. Weights among those are buffers."""

from collections.abc import Callable
from typing import Any

from nbtensor.core.tensor import Tensor
from nbtensor.nn import losses
from nbtensor.nn.module import Configured


class _Criterion(Configured):
    def __init__(self, loss: Callable[..., Tensor], **settings: Any) -> None:
        self._loss, self._settings = loss, tuple(settings)
        for name, value in settings.items():
            if name.endswith("weight"):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, prediction: Any, target: Any) -> Tensor:
        settings = {name: getattr(self, name) for name in self._settings}
        return self._loss(prediction, target, **settings)


class MSELoss(_Criterion):
    """The squared error: see `mse_loss`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(losses.mse_loss, reduction=reduction)


class L1Loss(_Criterion):
    """The absolute error: see `l1_loss`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(losses.l1_loss, reduction=reduction)


class HuberLoss(_Criterion):
    """Squared near the target and straight far from it: see `huber_loss`."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(losses.huber_loss, reduction=reduction, delta=delta)


class SmoothL1Loss(_Criterion):
    """The absolute error with a rounded corner: see `smooth_l1_loss`."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(losses.smooth_l1_loss, reduction=reduction, beta=beta)


class KLDivLoss(_Criterion):
    """How far log-probabilities are from a target distribution: see `kl_div`."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(losses.kl_div, reduction=reduction, log_target=log_target)


class BCELoss(_Criterion):
    """For probabilities of yes or no: see `binary_cross_entropy`."""

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        super().__init__(losses.binary_cross_entropy, weight=weight, reduction=reduction)


class BCEWithLogitsLoss(_Criterion):
    """For scores of yes or no: see `binary_cross_entropy_with_logits`."""

    def __init__(
        self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
    ) -> None:
        loss = losses.binary_cross_entropy_with_logits
        super().__init__(loss, weight=weight, reduction=reduction, pos_weight=pos_weight)


class NLLLoss(_Criterion):
    """For log-probabilities of classes: see `nll_loss`."""

    def __init__(
        self, weight: Any = None, *, ignore_index: int | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__(
            losses.nll_loss, weight=weight, ignore_index=ignore_index, reduction=reduction
        )


class CrossEntropyLoss(_Criterion):
    """For scores of classes: see `cross_entropy`."""

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            losses.cross_entropy,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )

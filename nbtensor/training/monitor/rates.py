"""Steering the learning rate of an optimiser of ours or of PyTorch."""

from typing import Any


class LearningRate:
    """Groups with a rate of their own keep their proportion to it, even on a way through 0."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._shares: dict[int, float] = {}  # by the number of the group
        self._note_shares()

    def get(self) -> float:
        """PyTorch has rates only in its groups, so the first stands for all."""
        optimizer = self._optimizer
        return float(optimizer.lr if hasattr(optimizer, "lr") else optimizer.param_groups[0]["lr"])

    def set(self, lr: float) -> None:
        optimizer = self._optimizer
        if lr == self.get():
            return
        self._note_shares()
        if hasattr(optimizer, "lr"):
            optimizer.lr = lr
        elif not self._shares:  # it has been 0 from the start
            self._shares = dict.fromkeys(range(len(optimizer.param_groups)), 1.0)
        for number, share in self._shares.items():
            optimizer.param_groups[number]["lr"] = share * lr

    def _note_shares(self) -> None:
        if lr := self.get():
            groups = enumerate(getattr(self._optimizer, "param_groups", ()))
            self._shares = {number: group["lr"] / lr for number, group in groups if "lr" in group}

"""Parameters that share their settings."""

from typing import Any


class Group(dict[str, Any]):
    """The "params" of a group, and the settings in which it differs from its optimiser.

    Reading any other setting gives the optimiser's, so `optimizer.lr = ...` still reaches it.
    """

    def __init__(self, optimizer: object = None, /, **entries: Any) -> None:
        super().__init__(entries)
        self._optimizer = optimizer

    def __missing__(self, name: str) -> Any:
        return vars(self._optimizer)[name]

    @property
    def own(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if name != "params"}

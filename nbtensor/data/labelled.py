"""What the readers return: a pair (X, y) that knows the names in it."""

from typing import Any, Self

from numpy.typing import NDArray


class Labelled(tuple[Any, Any]):
    """Unpacks to the NumPy arrays (X, y), and goes wherever such a pair does.

    Attributes:
        classes: The name of each class number in y, or None if y was numbers to begin with.
    """

    classes: list[str] | None

    def __new__(cls, X: NDArray[Any], y: NDArray[Any] | None, **names: Any) -> Self:
        pair = super().__new__(cls, (X, y))
        vars(pair).update(names)
        return pair

    def __getnewargs__(self) -> tuple[Any, ...]:  # for pickle and copy
        return tuple(self)

    @property
    def X(self) -> NDArray[Any]:
        return self[0]

    @property
    def y(self) -> NDArray[Any] | None:
        return self[1]

    def __repr__(self) -> str:
        y = None if self.y is None else f"{self.y.dtype} {self.y.shape}"
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"{type(self).__name__}(X: {self.X.dtype} {self.X.shape}, y: {y}{classes})"

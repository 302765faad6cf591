"""What programs of MXNet's time rely on, and NumPy and IPython have since dropped."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


class OneNumber(np.ndarray[Any, Any]):
    """What `asnumpy()` gives for one element: a NumPy array that `float` and `int` still take.

    A sum in `nd` has shape (1,), and programs print it with `"%f" % loss.asnumpy()`. From NumPy 2.4
    on, only an array with no axes converts.
    """

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def _number(self) -> Any:
        return self.item() if self.size == 1 else np.asarray(self)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(array)
        return plain[()] if return_scalar or not plain.ndim else convertible(plain)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()  # a file should open without nbtensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__reduce__()


def convertible(values: NDArray[Any]) -> NDArray[Any]:
    """The same values, which convert to a Python number if there is only one."""
    return values.view(OneNumber) if values.size == 1 and values.ndim else values


def set_matplotlib_formats(*formats: str, **kwargs: Any) -> None:
    """Choose the formats of inline figures, such as "svg"."""
    from matplotlib_inline import backend_inline

    backend_inline.set_matplotlib_formats(*formats, **kwargs)


def restore_ipython() -> None:
    """Give `IPython.display`, if it is loaded, the function that IPython 9 removed."""
    display = sys.modules.get("IPython.display")
    if display is not None and not hasattr(display, "set_matplotlib_formats"):
        vars(display)["set_matplotlib_formats"] = set_matplotlib_formats

"""The errors that nbtensor raises. Each is also the built-in error that NumPy users would catch."""


class ShapeError(ValueError):
    """Shapes or axes do not fit together."""


class DTypeError(TypeError):
    """An operation does not take this dtype."""


class DeviceError(RuntimeError):
    """A device is missing, or tensors on different devices met."""


class GradientError(RuntimeError):
    """A gradient was asked for that cannot be given."""


class DataError(ValueError):
    """Data cannot be trained on."""


class LabelError(DataError, IndexError):
    """A class label is outside the range of classes."""


class CompileError(RuntimeError):
    """Code cannot be compiled without changing what it does."""

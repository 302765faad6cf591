"""The errors that nbtensor raises. Each is also the built-in error that NumPy users would catch."""

from collections.abc import Iterable
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple


class ShapeMismatch(NamedTuple):
    """The facts behind a message about shapes, from which a notebook draws the mistake."""

    rule: str  # the rule that was broken, such as "broadcast" or "matmul"
    call: str  # the op that checked it
    shapes: tuple[tuple[Any, ...], ...]  # of the operands, in order
    detail: Any = None  # what else the rule goes by, such as the axis of a concat


class FailedCall(NamedTuple):
    """The call of an op that an error came out of, from which a notebook draws the graph."""

    op: Any
    operands: tuple[Any, ...]
    scope: Any

    @classmethod
    def note(cls, error: BaseException, op: Any, operands: Iterable[Any], scope: Any) -> None:
        """Add a call to those that `error` has come out of."""
        vars(error)["failed_calls"] = (*cls.of(error), cls(op, tuple(operands), scope))

    @staticmethod
    def of(error: BaseException) -> "list[FailedCall]":
        """The calls that `error` came out of, innermost first."""
        return [call for call in vars(error).get("failed_calls", ()) if call]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # an error that is sent to another process leaves its tensors behind


class FailedModule(NamedTuple):
    """The call of a module that an error came out of, from which a notebook names the layer."""

    module: Any
    input: Any  # the first argument, if there was one
    scope: Any
    frame: FrameType | None  # says where in the error's traceback the call lies

    @classmethod
    def note(cls, error: BaseException, module: Any, args: Any, scope: Any) -> None:
        """Add a call to those that `error`, which has just been caught, has come out of."""
        frame = error.__traceback__.tb_frame if error.__traceback__ else None
        call = cls(module, args[0] if args else None, scope, frame)
        vars(error)["failed_modules"] = (call, *cls.of(error))

    @staticmethod
    def of(error: BaseException) -> "list[FailedModule]":
        """The calls that `error` came out of, outermost first."""
        return [call for call in vars(error).get("failed_modules", ()) if call]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # an error that is sent to another process leaves its modules behind


class ShapeError(ValueError):
    """Shapes or axes do not fit together."""

    def __init__(self, *args: object, mismatch: ShapeMismatch | None = None) -> None:
        super().__init__(*args)
        self.mismatch = mismatch


class ShapeWarning(UserWarning):
    """Shapes fit together, but most likely not in the way that was meant."""

    mismatch: ShapeMismatch | None = None
    call: tuple[Any, int] | None = None  # the user's code, and the offset in it


class AxisError(ShapeError, IndexError):
    """A tensor has no such axis."""


class DTypeError(TypeError):
    """An operation does not take this dtype."""


class DeviceError(RuntimeError):
    """A device is missing, or tensors on different devices met."""

    no_gpu_reason: str | None = None  # why no GPU at all can be used, and how to mend that


class ClusterError(RuntimeError):
    """A cluster has lost its scheduler, its workers or its data, or cannot run the code."""


class GradientError(RuntimeError):
    """A gradient was asked for that cannot be given."""


class DataError(ValueError):
    """Data cannot be trained on."""


class LabelError(DataError, IndexError):
    """A class label is outside the range of classes."""


class GraphError(ValueError):
    """A static graph cannot be built or run like this."""


class CompileError(RuntimeError):
    """Code cannot be compiled without changing what it does."""


# Traced code may catch a refusal and go on another way, so whoever traces it collects them here.
REFUSALS: ContextVar[list[CompileError] | None] = ContextVar("nbtensor.refusals", default=None)


def refusal(reason: str, kind: type[CompileError] = CompileError) -> CompileError:
    """The error to raise into traced code. The tracer learns of it even if that code catches it."""
    error = kind(reason)
    if (refusals := REFUSALS.get()) is not None:
        refusals.append(error)
    return error

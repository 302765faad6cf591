"""Packing a user's code and errors for the way between the client and its workers."""

import io
import pickle
import uuid
from collections.abc import Callable
from typing import Any

from nbtensor.graph.errors import ClusterError


def new_key(kind: str) -> str:
    """A name for a task that no other has. Dask's dashboard groups tasks by their `kind`."""
    return f"nbtensor-{kind}-{uuid.uuid4().hex}"


def pickled(thing: Any, what: str, reducer: Callable[[Any], Any] | None = None) -> bytes:
    """Classes and functions from a notebook or from `__main__` go along by value.

    `reducer` may say how an object is pickled, as `__reduce__` would, or else return None.
    """
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            return (reducer and reducer(part)) or super().reducer_override(part)

    try:
        Pickler(file := io.BytesIO()).dump(thing)
    except Exception as error:
        raise ClusterError(
            f"{what} cannot be sent to the workers: {error}. Keep open files, locks and the "
            "client out of them, and out of the globals that they use."
        ) from error
    return file.getvalue()


def unpickled(data: bytes, what: str) -> Any:
    """On a worker, what `pickled` made."""
    try:
        return pickle.loads(data)
    except Exception as error:
        raise ClusterError(
            f"A worker cannot load {what}: {type(error).__name__}: {error}. Install what it "
            "imports on every worker, or send a module with client.upload_file(path)."
        ) from None


def portable(error: Exception) -> Exception:
    """A copy that can travel, and that keeps no array alive through a traceback."""
    try:
        copy: Exception = pickle.loads(pickled(error, "An error"))
    except Exception:
        copy = ClusterError(f"{type(error).__name__}: {error}")
    return copy

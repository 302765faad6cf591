"""Parameters to and from `.params` files. A load that does not fit changes nothing."""

from collections.abc import Iterable, Mapping
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.mx.arrays import face
from nbtensor.mx.base import MXNetError, dtype_of
from nbtensor.mx.context import CPU_CONTEXT, device_of
from nbtensor.mx.gluon.parameter import Contexts, Parameter, contexts_of, fits
from nbtensor.mx.gluon.values import require
from nbtensor.mx.util import is_np_array

_MOST_NAMED = 8


def save(filename: Any, params: Mapping[str, Parameter]) -> None:
    arrays = {name: param._reduce() for name, param in params.items()}
    if is_np_array():
        face("npx").save(filename, {name: x.as_np_ndarray() for name, x in arrays.items()})
    else:
        face("nd").save(filename, {name: x.as_nd_ndarray() for name, x in arrays.items()})


def read(filename: Any) -> dict[str, Any]:
    arrays = face("npx" if is_np_array() else "nd").load(filename)
    if len(arrays) and not isinstance(arrays, dict):
        raise MXNetError(f"{filename} holds a list of arrays with no names. Read it with nd.load.")
    return dict(arrays)


def plain_name(name: str) -> str:
    """Without the mark that MXNet's `export` puts before it."""
    return name[4:] if name.startswith(("arg:", "aux:")) else name


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join([*map(repr, names[:_MOST_NAMED]), *["..."] * (len(names) > _MOST_NAMED)])


def match(
    params: Mapping[str, Parameter],
    arrays: Mapping[str, Any],
    source: str,
    allow_missing: bool,
    ignore_extra: bool,
    error_for_extra: type[Exception],
) -> None:
    """Raise unless both sides have the same names. A shared parameter needs only one of its own."""
    served = {param for name, param in params.items() if name in arrays}
    missing = [name for name, param in params.items() if param not in served]
    require(
        allow_missing or not missing,
        f"Parameter {_listed(missing)} is missing in {source}, which holds {_listed(arrays)}. "
        "Build the network as it was when it was saved, or pass allow_missing=True.",
    )
    if not ignore_extra and (extra := [name for name in arrays if name not in params]):
        raise error_for_extra(
            f"Parameter {_listed(extra)} of {source} is not present in the block, which has "
            f"{_listed(params)}. Build it as it was when it was saved, or pass ignore_extra=True."
        )


def fill(
    params: Mapping[str, Parameter],
    arrays: Mapping[str, Any],
    ctx: Contexts,
    cast_dtype: bool,
    dtype_source: str,
) -> None:
    """Give each parameter the array of its name, if there is one."""
    require(
        dtype_source in ("current", "saved"),
        f"dtype_source is {dtype_source!r}. Choose 'current' or 'saved'.",
    )
    contexts = None if ctx is None else contexts_of(ctx)
    for each in contexts or ():
        device_of(each)
    pairs = [(params[name], asarray(x)) for name, x in arrays.items() if name in params]
    for param, saved in pairs:
        failed = f"Failed loading Parameter {param.name!r}"
        require(
            fits(param._shape, saved.shape),
            f"{failed}: its shape is {param.shape}, but the saved one is {saved.shape}.",
        )
        require(
            cast_dtype or saved.dtype == dtype_of(param.dtype),
            f"{failed}: it is {dtype_of(param.dtype)}, but the saved one is {saved.dtype}. Pass "
            "cast_dtype=True to convert.",
        )
        require(
            not contexts or not param._contexts or set(contexts) == set(param._contexts),
            f"{failed} on {contexts}: it was initialized on {param._contexts}. Leave out ctx, "
            "or call reset_ctx first.",
        )
    for param, saved in pairs:
        if dtype_source == "saved" and saved.dtype != dtype_of(param.dtype):
            param.cast(saved.dtype.type)
        if param._data is None:
            param._hold(saved, param._contexts or contexts or [CPU_CONTEXT])
        else:
            param.set_data(saved)

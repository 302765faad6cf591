"""`gluon.utils`: sharing a batch out, clipping gradients, and downloading."""

import hashlib
import os
import shutil
import warnings
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nbtensor.arrays.elementwise import minimum, sqrt
from nbtensor.core.modes import pause
from nbtensor.io.files import replacing
from nbtensor.mx.arrays import as_array
from nbtensor.mx.base import require
from nbtensor.mx.context import Context
from nbtensor.mx.util import is_np_array

__all__ = ["check_sha1", "clip_global_norm", "download", "split_and_load", "split_data"]

_TIMEOUT = 30  # seconds of silence from a server


def split_data(
    data: Any, num_slice: int, batch_axis: int = 0, even_split: bool = True
) -> list[Any]:
    """`data` in `num_slice` parts. Without `even_split`, the first ones may be one longer."""
    size, longer = divmod(data.shape[batch_axis], num_slice)
    if even_split and longer:
        raise ValueError(
            f"data with shape {data.shape} cannot be evenly split into {num_slice} slices along "
            f"axis {batch_axis}. Use a multiple of {num_slice}, or pass even_split=False."
        )
    edges = accumulate((size + (part < longer) for part in range(num_slice)), initial=0)
    before = (slice(None),) * (batch_axis % data.ndim)
    return [data[(*before, slice(start, stop))] for start, stop in pairwise(edges)]


def split_and_load(
    data: Any, ctx_list: Sequence[Context], batch_axis: int = 0, even_split: bool = True
) -> list[Any]:
    """`split_data`, with one part in each context."""
    data = as_array(data, ctx_list[0])
    parts = (
        [data] if len(ctx_list) == 1 else split_data(data, len(ctx_list), batch_axis, even_split)
    )
    return [part.as_in_context(ctx) for part, ctx in zip(parts, ctx_list, strict=True)]


def clip_global_norm(arrays: Sequence[Any], max_norm: float, check_isfinite: bool = True) -> Any:
    """Scale the arrays down in place, together, to at most this norm. Returns the norm they had.

    That is a number, with a warning if it is not finite; or an array, without `check_isfinite`.
    """
    require(len(arrays), "clip_global_norm got no arrays. Pass [p.grad() for p in parameters].")
    first, tensors = arrays[0], [x._tensor for x in arrays]
    with pause(), np.errstate(all="ignore"):
        norm = sqrt(sum((x * x).sum().to(tensors[0].device) for x in tensors))
        scale = minimum(max_norm / (norm + 1e-8), 1)
        for x in tensors:
            x *= scale.to(x.device)
    total = first._wrap(norm if is_np_array() else norm.reshape(1), first._ctx)
    if not check_isfinite:
        return total
    if not np.isfinite(number := total.asnumpy().flat[0]):
        warnings.warn(f"The norm is {number}, so the clipped values mean nothing.", stacklevel=2)
    return number


def check_sha1(filename: Any, sha1_hash: str) -> bool:
    """Whether the file has this SHA-1 digest, in hexadecimal."""
    with open(filename, "rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest() == sha1_hash


def download(
    url: str,
    path: Any = None,
    overwrite: bool = False,
    sha1_hash: str | None = None,
    retries: int = 5,
    verify_ssl: bool = True,
) -> str:
    """Fetch a file, unless it is there already. It appears whole or not at all. Returns its path.

    Args:
        url: An http or https address.
        path: A file or a folder. By default the address's last part, in the working folder.
        overwrite: Fetch it even if it is there.
        sha1_hash: What it must hash to. A file that does not is fetched again.
        retries: How often to try.
        verify_ssl: False accepts any certificate.
    """
    name = url.rpartition("/")[2]
    target = name if path is None else os.path.expanduser(path)
    target = os.path.join(target, name) if path is not None and os.path.isdir(target) else target
    require(os.path.basename(target), f"{url} does not end with a file's name. Pass path=.")
    if (
        not overwrite
        and os.path.exists(target)
        and (not sha1_hash or check_sha1(target, sha1_hash))
    ):
        return target
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError(f"download: {url!r} is not an http or https address.")
    if not verify_ssl:
        warnings.warn("verify_ssl=False lets anyone pose as the server.", stacklevel=2)
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    print(f"Downloading {target} from {url}...")
    for left in reversed(range(max(retries, 1))):
        try:
            _fetch(url, Path(target), sha1_hash, verify_ssl)
            break
        except (OSError, UserWarning) as error:
            if not left:
                error.add_note(f"If you have the file, put it at {target}.")
                raise
    return target


def _fetch(url: str, target: Path, sha1_hash: str | None, verify_ssl: bool) -> None:
    import ssl
    from urllib.request import urlopen

    trust = None if verify_ssl else ssl._create_unverified_context()
    with replacing(target) as draft:
        with urlopen(url, timeout=_TIMEOUT, context=trust) as reply, draft.open("wb") as file:
            shutil.copyfileobj(reply, file)
            if reply.length:
                raise OSError(f"{url} ended {reply.length:,} bytes early.")
        if sha1_hash and not check_sha1(draft, sha1_hash):
            raise UserWarning(
                f"{url} does not have the SHA-1 hash {sha1_hash}, so it was not kept."
            )

"""`mx.profiler`, on Python's own profiler: it reports functions, where MXNet's reports kernels."""

import cProfile
import json
import os
from typing import Any

from nbtensor.io.files import as_path, replacing

_FOLDER = os.path.dirname(__file__)
_SORT_BY = ("total", "avg", "count")
_profile = cProfile.Profile()
_config: dict[str, Any] = {"filename": "profile.json"}


def set_config(**kwargs: Any) -> None:
    """Set the `filename` that `dump` writes. MXNet's other settings change nothing here."""
    _config.update(kwargs)


def set_state(state: str = "stop", profile_process: str = "worker") -> None:
    """Start ("run") or stop ("stop") measuring."""
    if state not in ("run", "stop"):
        raise ValueError(f"set_state: the state is 'run' or 'stop', not {state!r}.")
    _profile.disable()
    if state == "run":
        _profile.enable()


def pause(profile_process: str = "worker") -> None:
    """Stop measuring for now."""
    set_state("stop")


def resume(profile_process: str = "worker") -> None:
    """Go on measuring."""
    set_state("run")


def _rows() -> list[dict[str, Any]]:
    """Calls and milliseconds for each public function of `mx`."""
    return [
        {"name": code.co_qualname, "count": entry.callcount, "total": 1e3 * entry.totaltime}
        | {"avg": 1e3 * entry.totaltime / entry.callcount}
        for entry in _profile.getstats()
        if not isinstance(code := entry.code, str)
        and code.co_filename.startswith(_FOLDER)
        and code.co_filename != __file__
        and (code.co_name.endswith("__") or code.co_name[0].isalpha())
    ]


def dumps(
    reset: bool = False, format: str = "table", sort_by: str = "total", ascending: bool = False
) -> str:
    """What has been measured.

    Args:
        reset: Forget it afterwards.
        format: "table" or "json".
        sort_by: "total", "avg" or "count".
        ascending: Put the smallest first.
    """
    if format not in ("table", "json") or sort_by not in _SORT_BY:
        raise ValueError(
            f"dumps: format is 'table' or 'json' and sort_by one of {_SORT_BY}, but got "
            f"{format!r} and {sort_by!r}."
        )
    rows = sorted(_rows(), key=lambda row: row[sort_by], reverse=not ascending)
    if reset:
        _profile.clear()
    if format == "json":
        return json.dumps(rows)
    head = f"{'Name':40}{'Total Count':>14}{'Time (ms)':>14}{'Avg Time (ms)':>16}"
    return "\n".join([head, *map("{name:40}{count:14}{total:14.4f}{avg:16.4f}".format_map, rows)])


def dump(finished: bool = True, profile_process: str = "worker") -> None:
    """Write `dumps(format="json")` to the configured file, and stop if `finished`."""
    if finished:
        set_state("stop")
    with replacing(as_path(_config["filename"], "profiler.dump")) as draft:
        draft.write_text(dumps(format="json"), encoding="utf-8")

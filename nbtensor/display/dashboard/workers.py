"""A row for each worker of a cluster: how much of the work it does, and how long it waits."""

from collections.abc import Sequence

from nbtensor.display import html, numbers, palette
from nbtensor.display.dashboard import panel
from nbtensor.training.run import Status, Worker

_ROW_HEIGHT = 20
_MOST_VISIBLE = 8  # the rest are a scroll away
_MOSTLY_WAITING = 0.5
_COMPUTING = palette.translucent(palette.NEGATIVE, 0.85)
_WAITING = palette.translucent(palette.GREY, 0.25)


def workers_panel(workers: Sequence[Worker], status: Status) -> str:
    active = [worker for worker in workers if worker.status != "lost" and worker.steps]
    longest = max((worker.computing + worker.waiting for worker in active), default=0)
    total = sum(worker.rows for worker in workers)
    doing = {"running": "working", "paused": "idle"}.get(status, "done")
    rows = "".join(_row(worker, longest, total, doing) for worker in workers)
    keys = (
        panel.key(panel.band_mark(_COMPUTING), "computing"),
        panel.key(panel.band_mark(_WAITING), "waiting"),
    )
    height = _ROW_HEIGHT * min(len(workers), _MOST_VISIBLE)
    return (
        panel.heading("Workers", _summary(workers, active), *keys)
        + f'<div style="height:{height}px;overflow:auto">{rows}</div>'
    )


def _summary(workers: Sequence[Worker], active: Sequence[Worker]) -> str:
    present = sum(worker.status != "lost" for worker in workers)
    count = f"{present:,}" if present == len(workers) else f"{present:,} of {len(workers):,}"
    if not active:
        return count
    slowest = max(active, key=lambda worker: worker.computing)  # it waits for nobody else
    words = f"{count} · the exchange takes {_time(slowest.waiting)} a step"
    if slowest.waiting > _MOSTLY_WAITING * (slowest.waiting + slowest.computing):
        words += ", more than the work: try a larger batch, or average_every"
    return words


def _row(worker: Worker, longest: float, total: int, doing: str) -> str:
    is_lost = worker.status == "lost"
    if is_lost:
        status = html.alarm_badge("lost")
    elif worker.status == "replaced":
        status = html.badge("replaced", palette.GREY)
    else:
        status = html.note("starting" if doing == "working" and not worker.steps else doing)
    shown = not is_lost and worker.steps and longest
    bars = "".join(
        f'<div style="width:{100 * seconds / longest:.1f}%;background:{colour}"></div>'
        for seconds, colour in ((worker.computing, _COMPUTING), (worker.waiting, _WAITING))
        if shown
    )
    share = f"{worker.rows / total:.0%}" if total else numbers.MISSING
    cells = (
        (f'<b style="{html.MONO}">{html.escape(worker.name)}</b> {html.note(worker.address)}', 210),
        (status, 76),
        (f'<div style="display:flex;height:8px;border-radius:2px;overflow:hidden">{bars}</div>', 0),
        (panel.figure(_time(worker.computing) if shown else numbers.MISSING, "a step"), 110),
        (panel.figure(share, "of the rows"), 110),
    )
    title = f"{worker.name} at {worker.address}: {numbers.count(worker.rows, 'row')} in "
    title += numbers.count(worker.steps, "step")
    return (
        f'<div class="nbt-worker" title="{html.escape(title)}" style="display:flex;gap:10px;'
        f'align-items:center;height:{_ROW_HEIGHT}px;font-size:11px">'
        + "".join(
            f'<div style="flex:{f"0 1 {width}px" if width else "1 1 60px"};{panel.CLIPPED}'
            f'{";text-align:right" * (place > 2)}">{content}</div>'
            for place, (content, width) in enumerate(cells)
        )
        + "</div>"
    )


def _time(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms" if seconds < 1 else f"{seconds:,.1f} s"

"""Time read_table beside pandas.read_csv, on long, wide and messy files.

Usage: python -m benchmarks.tables [--scale FACTOR] [--repeats N] [--only WORDS]
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import nbtensor as nbt
from benchmarks.timing import best_times

BUDGET = 2.0

Options = dict[str, Any]


def numbers(rows: int, columns: int, gaps: float = 0, digits: int = 3) -> pd.DataFrame:
    """Normal numbers, with a share of them missing, and a last column of labels."""
    random = np.random.default_rng(0)
    values = random.normal(size=(rows, columns - 1)).round(digits)
    values[random.random(values.shape) < gaps] = np.nan
    return pd.DataFrame(values).add_prefix("x").assign(label=random.integers(0, 2, rows))


def mixed(rows: int) -> pd.DataFrame:
    """Five columns of categories and one of dates among the numbers."""
    random, frame = np.random.default_rng(1), numbers(rows, 20, 0.01)
    for name in ("x1", "x4", "x7", "x10", "x13"):
        frame[name] = random.choice(["north", "south", "east", "west"], rows)
    frame["x16"] = np.datetime64("2020-01-01") + random.integers(0, 1500, rows)
    return frame


def distinct(rows: int, kind: str) -> pd.DataFrame:
    """Ten columns, of which one is text in which hardly two cells are alike."""
    values = pd.Series(np.random.default_rng(2).integers(0, 10**8, rows))
    cells = {
        "names": lambda: values.map("Customer {:x}".format),
        "timestamps": lambda: pd.to_datetime(1_600_000_000 + values, unit="s"),
        "amounts": lambda: (values / 100).map("${:,.2f}".format),
    }
    return numbers(rows, 10).assign(x1=cells[kind]())


def survey(rows: int, columns: int) -> pd.DataFrame:
    """Categories in all columns but the first and the last."""
    answers = np.random.default_rng(3).choice(["never", "seldom", "often"], (rows, columns - 2))
    return numbers(rows, 2).join(pd.DataFrame(answers).add_prefix("q"))


def files(scale: float) -> dict[str, tuple[Callable[[], pd.DataFrame], Options]]:
    """By name: what makes the table, and the format that pandas writes and is told."""
    rows, columns = int(100_000 * scale), int(2_000 * scale)
    return {
        "Long": (partial(numbers, rows, 20), {}),
        "Long, 1% missing": (partial(numbers, rows, 20, 0.01), {}),
        "Long, 17 digits": (partial(numbers, rows, 20, digits=17), {}),
        "Long, decimal commas": (partial(numbers, rows, 20, 0.01), {"sep": ";", "decimal": ","}),
        "Long, spaces": (partial(numbers, rows, 20), {"sep": " "}),
        "Long, categories and dates": (partial(mixed, rows), {}),
        "Long, distinct names": (partial(distinct, rows, "names"), {}),
        "Long, distinct timestamps": (partial(distinct, rows, "timestamps"), {}),
        "Long, distinct amounts": (partial(distinct, rows, "amounts"), {}),
        "Wide": (partial(numbers, 50, columns), {}),
        "Wide, 1% missing": (partial(numbers, 50, columns, 0.01), {}),
        "Wide, categories": (partial(survey, 50, columns), {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=10, help="of 100,000 x 20 and 50 x 2,000")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="")
    options = parser.parse_args()

    print(f"{'File':28} {'MB':>4} {'read_table':>10} {'pandas':>8} {'ratio':>6}")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, (make, form) in files(options.scale).items():
            if options.only not in name:
                continue
            make().to_csv(path, index=False, **form)
            told = {"sep": r"\s+"} if form == {"sep": " "} else form
            readers = partial(nbt.read_table, path, "label"), partial(pd.read_csv, path, **told)
            expected = readers[1]()["x0"].to_numpy(np.float32)
            present = ~np.isnan(expected)
            np.testing.assert_array_equal(readers[0]().X[present, 0], expected[present])
            mine, peer = best_times(*readers, rounds=options.repeats)
            ratios.append(mine / peer)
            size = path.stat().st_size / 1e6
            print(f"{name:28} {size:4.0f} {mine:8.2f} s {peer:6.2f} s {ratios[-1]:6.2f}")
    if max(ratios) > BUDGET:
        sys.exit(f"That is more than {BUDGET} times pandas.")


if __name__ == "__main__":
    main()

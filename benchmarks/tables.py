"""Time read_table beside pandas.read_csv on 100,000 rows of 114 cells, saved in several ways.

Usage: python -m benchmarks.tables [--rows N] [--repeats N]
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import nbtensor as nbt
from benchmarks.timing import best_times

BUDGET = 1.5
FEATURES = 112

Options = dict[str, Any]


def files(rows: int) -> Iterator[tuple[str, str, Options, Options]]:
    """A name, the text, and what read_table and pandas must be told."""
    random = np.random.default_rng(0)
    X, y = random.normal(size=(rows, FEATURES)), random.integers(0, 2, rows)
    hot = [f"{1 - label},{label}" for label in y]
    names = ",".join(f"x{number}" for number in range(FEATURES + 1)) + ",label\n"

    def lines(form: str, values: Any = X) -> list[str]:
        pattern = ",".join([form] * FEATURES)
        return [pattern % tuple(row) for row in values.tolist()]

    def joined(left: list[str], joint: str, right: list[str]) -> str:
        return "".join(f"{a}{joint}{b}\n" for a, b in zip(left, right, strict=True))

    short, label = lines("%.2f"), {"target": "label"}
    plain = names + joined(short, ",", hot)
    yield "2 decimals", plain, label, {}
    yield "17 digits", names + joined(lines("%.17g"), ",", hot), label, {}
    yield "whole numbers", names + joined(lines("%d", np.abs(X) * 80), ",", hot), label, {}
    animals = [("0,cat", "1,dog")[number] for number in y]
    yield "text labels", names + joined(short, ",", animals), label, {}
    european = "Title\n" + plain.replace(",", ";").replace(".", ",")
    told = {"sep": ";", "decimal": ",", "skiprows": 1}
    yield "title, decimal commas, CRLF", european.replace("\n", "\r\n"), label, told
    yield "spaces", plain.replace(",", " "), label, {"sep": r"\s+"}
    yield "bar and one-hot", joined(short, " | ", hot), {}, {"header": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    print(f"{'File':28} {'MB':>4} {'read_table':>10} {'pandas':>8} {'ratio':>6}")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, text, ours, theirs in files(options.rows):
            path.write_bytes(text.encode())
            readers = partial(nbt.read_table, path, **ours), partial(pd.read_csv, path, **theirs)
            shared = slice(FEATURES - 1)  # pandas leaves the last feature joined to the bar
            expected = readers[1]().iloc[:, shared].to_numpy(np.float32)
            np.testing.assert_array_equal(readers[0]().X[:, shared], expected)
            mine, peer = best_times(*readers, rounds=options.repeats)
            ratios.append(mine / peer)
            print(f"{name:28} {len(text) / 1e6:4.0f} {mine:8.2f} s {peer:6.2f} s {ratios[-1]:6.2f}")
    if max(ratios) > BUDGET:
        sys.exit(f"That is more than {BUDGET} times pandas.")


if __name__ == "__main__":
    main()

"""How often the first finding is right: python -m benchmarks.findings [--seeds 1 2] [--loop]

It lists each miss, and fails if under 90% of the broken runs get the right first finding, or over
5% of the sound ones get any.
"""

import argparse
import logging
import sys

from benchmarks.findings_cases import HELD_OUT, TUNED

SETS = {"tuned": TUNED, "held-out": HELD_OUT}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--sets", choices=SETS, nargs="+", default=list(SETS))
    parser.add_argument("--loop", action="store_true", help="train by hand, under nbt.live")
    options = parser.parse_args()
    logging.getLogger("nbtensor").setLevel(logging.ERROR)  # some runs are meant to diverge
    right: list[bool] = []
    alarms: list[bool] = []
    for name in options.sets:
        before = len(right), len(alarms)
        for seed in options.seeds:
            for case in SETS[name]:
                found = case.run(seed, as_loop=options.loop).findings
                kinds = [finding.kind for finding in found]
                is_right = kinds[:1] == ([case.fault] if case.fault else [])
                (right if case.fault else alarms).append(is_right == bool(case.fault))
                if not is_right:
                    print(f"  seed {seed}, {case}: wanted {case.fault}, got {kinds}", flush=True)
                    print(f"    {found[0].evidence}" if found else "", flush=True)
        broken, sound = right[before[0] :], alarms[before[1] :]
        print(
            f"{name}: {sum(broken)} of {len(broken)} broken runs get the right first finding, and "
            f"{sum(sound)} of {len(sound)} sound runs get any",
            flush=True,
        )
    if sum(right) < 0.9 * len(right) or sum(alarms) > 0.05 * len(alarms):
        sys.exit("Over budget.")


if __name__ == "__main__":
    main()

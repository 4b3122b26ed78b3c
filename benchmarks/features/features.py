"""Times each feature on a small and a large input, beside a peer or a limit. Prints a table.

Rounds are interleaved, and each figure is the median. At a ratio above 1, Millpond is the faster.
"""

import argparse
import importlib
import re
import statistics
import tempfile
from pathlib import Path

GROUPS = ("training", "data", "policies", "publishing")


def written(seconds: float) -> str:
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"any of {', '.join(GROUPS)}")
    parser.add_argument(
        "--only", default="", help="a regular expression that a row's name must have"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="train compiled, as long runs do")
    arguments = parser.parse_args()
    print("| Work | For each | Millpond | Beside | Its time | Ratio |\n" + "| --- " * 6 + "|")
    for group in arguments.groups:
        with tempfile.TemporaryDirectory() as folder:
            # Each group is imported late, so that the processes that it spawns stay light.
            for row in importlib.import_module(f"feature_{group}").rows(
                Path(folder), arguments.compile
            ):
                if re.search(arguments.only, row.name):
                    rounds = [(row.ours(), row.theirs()) for _ in range(arguments.rounds)]
                    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
                    cells = row.name, row.unit, written(ours), row.peer, written(theirs)
                    print(f"| {' | '.join(cells)} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()

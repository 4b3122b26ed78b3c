"""Runs each peer beside Millpond on the same work, and prints medians, spreads and ratios.

Rounds are interleaved, so that a noisy minute costs both sides. Each side counts with the setting
whose median is best.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pong
import work
from chart import Bar, draw

ROOT = Path(__file__).parents[2]
# Reverb listens on every interface, so it gets a network of its own with only loopback.
ALONE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
REVERB = [*ALONE, str(ROOT / ".venv-reverb/bin/python")]
TORCHRL = [str(ROOT / ".venv-torchrl/bin/python")]
SOLVING = "time to 475"


class Row(NamedTuple):
    peer: str
    unit: str
    target: float


ROWS = {
    "vector insert": Row("Reverb", "steps/s", 20),
    "vector sample": Row("Reverb", "windows/s", 6),
    "path insert": Row("bare gRPC", "steps/s", 0.6),
    "frames insert": Row("Reverb", "steps/s", 1),
    "frames sample": Row("Reverb", "windows/s", 1),
    "in-process draw": Row("TorchRL", "windows/s", 50),
    "training": Row("Stable-Baselines3", "steps/s", 2),
    SOLVING: Row("Stable-Baselines3", "s", 1),
}


def on_each_thread_count(*arguments: object) -> dict[str, tuple[work.Figures, float]]:
    """Stable-Baselines3's figures, and the seconds of its whole process."""
    runs = {}
    for threads in (count for count in (1, 2, 4, 8) if count <= (os.cpu_count() or 1)):
        started = time.monotonic()
        figures = work.call("with_sb3", "train", arguments[0], threads, *arguments[1:])
        runs[f"{threads} threads"] = figures, time.monotonic() - started
    return runs


def training(seed: int) -> tuple[work.Figures, work.Figures]:
    ours, runs = work.call("with_millpond", "train", seed), on_each_thread_count(seed)
    return ours, {"training": {name: runs[name][0]["training"][name] for name in runs}}


def solving(seed: int) -> tuple[work.Figures, work.Figures]:
    started = time.monotonic()
    work.call("with_millpond", "train", seed, 475)
    ours = {SOLVING: {"": time.monotonic() - started}}
    return ours, {SOLVING: {name: run[1] for name, run in on_each_thread_count(seed, 475).items()}}


def trials(device: str) -> dict[str, Callable[[int], tuple[work.Figures, work.Figures]]]:
    """Each gives Millpond's figures and then the peer's."""

    def windows(kind: str) -> tuple[work.Figures, work.Figures]:
        ours = work.call("with_millpond", "windows", kind, device)
        return ours, work.call("with_reverb", "measure", kind, python=REVERB)

    return {
        "vector": lambda _: windows("vector"),
        "frames": lambda _: windows("frames"),
        "paths": lambda _: (
            work.call("with_millpond", "paths", device),
            work.call("with_bare_grpc", "measure"),
        ),
        "in-process": lambda _: (
            work.call("with_millpond", "in-process", device),
            work.call("with_torchrl", "measure", device, python=TORCHRL),
        ),
        "training": training,
        "solving": solving,
    }


def summary(name: str, rounds: list[tuple[work.Figures, work.Figures]]) -> Bar:
    row, sign, medians = ROWS[name], -1 if name == SOLVING else 1, []
    print(name)
    for side, who in enumerate(("Millpond", row.peer)):
        found = {key: [each[side][name][key] for each in rounds] for key in rounds[0][side][name]}
        setting = max(found, key=lambda key: sign * statistics.median(found[key]))
        medians.append(statistics.median(values := found[setting]))
        middle, low, high = (
            f"{each:,.{1 if each < 100 else 0}f}"
            for each in (medians[-1], min(values), max(values))
        )
        print(f"  {who:<18}{middle:>11} {row.unit:<10}({low} to {high})  {setting}")
    ratio = (medians[0] / medians[1]) ** sign
    verdict = "met" if ratio >= row.target else "MISSED"
    print(f"  {ratio:.2f} times as fast; the target of {row.target:g} is {verdict}", flush=True)
    return Bar(f"{name}\nbeside {row.peer}", ratio, row.target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(trials(''))}; default: all")
    parser.add_argument("--device", default="cpu", help="of the tables")
    parser.add_argument("--rounds", type=int, default=5, help="twice as many seeds solve CartPole")
    parser.add_argument("--chart", type=Path, help="a file to draw the ratios in")
    args = parser.parse_args()
    known, bars = trials(args.device), []
    if unknown := set(args.names) - known.keys():
        parser.error(f"unknown: {', '.join(unknown)}")
    with pong.frames_on_disk():
        for trial in args.names or known:
            count = args.rounds * (2 if trial == "solving" else 1)
            rounds = [known[trial](seed) for seed in range(1, count + 1)]
            bars += [summary(name, rounds) for name in rounds[0][0]]
    if args.chart:
        draw(bars, args.chart)


if __name__ == "__main__":
    main()

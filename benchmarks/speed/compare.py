"""Runs each peer beside Millpond on the same work, and prints medians, spreads and ratios.

Rounds are interleaved, so that a noisy minute costs both sides. Each side counts with the setting
whose median is best.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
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
SB3 = "Stable-Baselines3"
SOLVING = "time to 475"
OVER_GRPC = " over gRPC"
EAGERLY = ", eagerly"

Round = tuple[work.Figures, work.Figures]
"""Millpond's figures, and the peer's."""


class Row(NamedTuple):
    peer: str
    unit: str
    target: float | None = None


ROWS = {
    "vector insert": Row("Reverb", "steps/s", 30),
    "vector sample": Row("Reverb", "windows/s", 15),
    "vector insert over gRPC": Row("Reverb", "steps/s", 20),
    "vector sample over gRPC": Row("Reverb", "windows/s", 7),
    "path insert": Row("Reverb", "steps/s", 30),
    "frames insert": Row("Reverb", "steps/s", 2),
    "frames sample": Row("Reverb", "windows/s", 2),
    "in-process draw": Row("TorchRL", "windows/s", 50),
    "add and sample": Row(SB3, "rounds/s"),
    "DQN loop": Row(SB3, "steps/s"),
    "cartpole": Row(SB3, "steps/s", 3.5),
    "own policy": Row(SB3, "steps/s", 3.5),
    "cartpole-dqn": Row(SB3, "steps/s", 2),
    "pendulum-sac": Row(SB3, "steps/s", 2.5),
    **{name + EAGERLY: Row(SB3, "steps/s", 1.4) for name in work.TRAINING_STEPS},
    SOLVING: Row(SB3, "s", 1),
}
THREAD_COUNTS = [count for count in (1, 2, 4, 8) if count <= (os.cpu_count() or 1)]


def training(name: str, seed: int) -> Round:
    compiled = work.call("with_millpond", "train", name, seed, "true")[name]
    eager = work.call("with_millpond", "train", name, seed, "false")[name]
    ours = {name: compiled, name + EAGERLY: eager}
    theirs: dict[str, float] = {}
    for threads in THREAD_COUNTS:
        theirs |= work.call("with_sb3", "train", name, seed, threads)[name]
    return ours, {name: theirs}


def solving(seed: int) -> Round:
    """Times whole processes."""

    def seconds(script: str, *arguments: object) -> float:
        started = time.monotonic()
        work.call(script, "train", "cartpole", seed, *arguments, 475)
        return time.monotonic() - started

    ours = {"": seconds("with_millpond", "auto")}
    theirs = {f"{threads} threads": seconds("with_sb3", threads) for threads in THREAD_COUNTS}
    return {SOLVING: ours}, {SOLVING: theirs}


def trials(device: str) -> dict[str, Callable[[int], Round]]:
    """Each takes a seed, and runs one round."""

    def windows(kind: str, seed: int) -> Round:
        ours = work.call("with_millpond", "windows", kind, device)
        theirs = work.call("with_reverb", "measure", kind, python=REVERB)
        if kind == "vector":  # Reverb has no advantages, so it is spared those.
            ours |= work.call("with_millpond", "paths", device)
            theirs["path insert"] = theirs["vector insert"]
        return ours, theirs

    def loop(name: str, seed: int) -> Round:
        return work.call("with_millpond", name), work.call("with_sb3", name)

    return {
        "vector": partial(windows, "vector"),
        "frames": partial(windows, "frames"),
        "in-process": lambda _: (
            work.call("with_millpond", "in-process", device),
            work.call("with_torchrl", "measure", device, python=TORCHRL),
        ),
        **{name: partial(loop, name) for name in ("add-and-sample", "dqn-loop")},
        **{name.replace(" ", "-"): partial(training, name) for name in work.TRAINING_STEPS},
        "solving": solving,
    }


def summary(name: str, rounds: list[Round]) -> Bar:
    row, sign, medians = ROWS[name], -1 if name == SOLVING else 1, []
    print(name)
    for side, who in enumerate(("Millpond", row.peer)):
        # A peer has one figure, whichever way Millpond's payloads travel or its steps run.
        of_the_peer = name.removesuffix(OVER_GRPC).removesuffix(EAGERLY)
        runs = [each[side][of_the_peer if side else name] for each in rounds]
        found = {key: [run[key] for run in runs] for key in runs[0]}
        setting = max(found, key=lambda key: sign * statistics.median(found[key]))
        medians.append(statistics.median(values := found[setting]))
        middle, low, high = (
            f"{each:,.{1 if each < 100 else 0}f}"
            for each in (medians[-1], min(values), max(values))
        )
        print(f"  {who:<18}{middle:>11} {row.unit:<10}({low} to {high})  {setting}")
    ratio = (medians[0] / medians[1]) ** sign
    verdict = "met" if ratio >= (row.target or 0) else "MISSED"
    against = f"; the target of {row.target:g} is {verdict}" if row.target else ""
    print(f"  {ratio:.2f} times as fast{against}", flush=True)
    return Bar(f"{name}, beside {row.peer}", ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(trials(''))}; default: all")
    parser.add_argument("--device", default="cpu", help="of the tables")
    parser.add_argument("--rounds", type=int, default=3, help="twice as many seeds solve CartPole")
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

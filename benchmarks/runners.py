"""Steps a second of a compute-heavy C simulator, by runner. Exits 1 if two threads miss."""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import millpond

LIBRARY = Path(__file__).with_name("n_body.so")
LANES, STEPS, ROUNDS, TARGET = 32, 100, 9, 1.6
RUNNERS: list[tuple[Any, int]] = [
    ("sequential", 1),
    ("threads", 1),
    ("threads", 2),
    ("processes", 2),
]


def rate(runner: Any, workers: int) -> float:
    with millpond.make_vector(
        "NBody", LANES, library=LIBRARY, runner=runner, workers=workers
    ) as vector:
        vector.reset(0)
        started = time.perf_counter()
        for _ in range(STEPS):
            vector.step(np.zeros((LANES, 2)))
        return LANES * STEPS / (time.perf_counter() - started)


def main() -> None:
    rounds = [[rate(*each) for each in RUNNERS] for _ in range(ROUNDS)]
    medians = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
    one = max(medians[:2])
    for (runner, workers), median, *rates in zip(RUNNERS, medians, *rounds, strict=True):
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(
            f"{runner:<11}{workers}{median:>9,.0f} steps/s ({spread}), {median / one:.2f} times one"
        )
    sys.exit(0 if medians[2] >= TARGET * one else f"two threads miss {TARGET} times one")


if __name__ == "__main__":
    main()

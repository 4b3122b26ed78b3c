"""Steps a second of a compute-heavy C simulator, by runner."""

import statistics
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import millpond

LIBRARY = Path(__file__).with_name("n_body.so")
LANES, STEPS, ROUNDS, TARGET = 64, 10, 60, 1.6
RUNNERS: list[tuple[Any, int]] = [("sequential", 1), ("threads", 2), ("processes", 2)]


def rate(vector: Any) -> float:
    started = time.perf_counter()
    for _ in range(STEPS):
        vector.step(np.zeros((LANES, 2)))
    return LANES * STEPS / (time.perf_counter() - started)


def main() -> None:
    """Rounds are short and each has its own ratio, because a shared core's speed drifts."""
    with ExitStack() as stack:
        vectors = [
            stack.enter_context(
                millpond.make_vector("NBody", LANES, library=LIBRARY, runner=runner, workers=count)
            )
            for runner, count in RUNNERS
        ]
        for vector in vectors:
            vector.reset(0)
        rates = np.array([[rate(vector) for vector in vectors] for _ in range(ROUNDS)])
    ratios = rates / rates[:, :1]
    for (runner, count), own, gains in zip(RUNNERS, rates.T, ratios.T, strict=True):
        low, middle, high = statistics.quantiles(gains)
        print(
            f"{runner:<11}{count}{np.median(own):>9,.0f} steps/s, {middle:.2f} times one thread "
            f"(quartiles {low:.2f} and {high:.2f})"
        )
    print(f"the target of {TARGET} is {'met' if np.median(ratios[:, 1]) >= TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()

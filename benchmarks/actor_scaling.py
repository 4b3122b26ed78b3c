"""Training steps a second with 8 actors and with 1, on a simulator that waits 20 ms a step.

Each run is timed over its last two thirds, when every actor has joined. Exits 1 on a miss.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from learning import read_metrics

import millpond

PLUGIN = Path(__file__).with_name("slow_simulator.py")
ACTORS, STEPS_FOR_EACH_LANE = 8, 1125
# A preset, each actor's lanes, and the ratio to reach. The last has no target: it shows credit as
# the limit, since its 8 chunks are all that max_lag = 1 allows while the learner trains.
CASES = {
    "impala": ("cartpole-impala", 16, 6.5),
    "ppo": ("cartpole", 8, 6.5),
    "ppo-short-of-credit": ("cartpole", 16, 0.0),
}


def rate(preset: str, actors: int, lanes: int, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        millpond.train(
            preset,
            env="SlowCartPole",
            actors=actors,
            steps=actors * lanes * STEPS_FOR_EACH_LANE,
            seed=seed,
            overrides={"env.lanes": lanes},
            plugins=[PLUGIN],
            out=out,
            progress=False,
        )
        lines = read_metrics(out)
    first, last = lines[len(lines) // 3], lines[-1]
    steps, seconds = (last[key] - first[key] for key in ("env_steps", "wall_seconds"))
    return float(steps / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=CASES)
    args = parser.parse_args()
    missed = []
    for name in [args.only] if args.only else CASES:
        preset, lanes, least = CASES[name]
        rounds = [
            [rate(preset, actors, lanes, seed) for actors in (1, ACTORS)]
            for seed in range(args.rounds)
        ]
        one, many = (statistics.median(each) for each in zip(*rounds, strict=True))
        ratios = ", ".join(f"{each[1] / each[0]:.2f}" for each in rounds)
        print(
            f"{name}: {one:,.0f} steps/s with 1 actor and {many:,.0f} with {ACTORS}, "
            f"a ratio of {many / one:.2f} (by round {ratios})",
            flush=True,
        )
        missed += [name] * (many / one < least)
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()

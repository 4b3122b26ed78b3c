"""How training gains from ranks, and that two of them learn as one does."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import waiting_learner
from runs import lines_of, steady_rate

import millpond

LARGE_NETWORK = {"policy.hidden": [512, 512], "learners.main.epochs": 10}
MINIBATCH_SIZES = (1024, 8192)  # The ranks exchange gradients once for each minibatch.
WAITING = {
    "env": {"id": "CartPole-v1", "lanes": 64},
    "learners": {"main": {"algorithm": "waiting", "batch_size": waiting_learner.BATCH_SIZE}},
}


def rate(config: Any, ranks: int, steps: int, **options: Any) -> float:
    with tempfile.TemporaryDirectory() as out:
        millpond.train(config, ranks=ranks, steps=steps, out=out, progress=False, **options)
        return steady_rate(out)


def computing(minibatch_size: int, rounds: int) -> None:
    batch_size = max(minibatch_size, 2048)
    sizes = {"learners.main.batch_size": batch_size, "learners.main.minibatch_size": minibatch_size}
    overrides = LARGE_NETWORK | sizes | {"env.lanes": batch_size // 32}
    ratios = []
    for _ in range(rounds):
        one, two = (rate("cartpole", ranks, 32_768, overrides=overrides) for ranks in (1, 2))
        print(f"minibatches of {minibatch_size}: {one:,.0f} steps/s on one rank, {two:,.0f} on two")
        ratios.append(two / one)
    print(f"two ranks are {statistics.median(ratios):.2f} times as fast; the target is 1.6")


def waiting(seconds: float) -> None:
    options: dict[str, Any] = {"overrides": {"learners.main.seconds_a_batch": seconds}}
    options["plugins"] = [Path(waiting_learner.__file__)]
    one = rate(WAITING, 1, 3 * waiting_learner.BATCH_SIZE, **options)
    for ranks in (4, 8):
        many = rate(WAITING, ranks, 2 * ranks * waiting_learner.BATCH_SIZE, **options)
        print(
            f"waiting {seconds} s a batch: {one:,.0f} steps/s on one rank, {many:,.0f} on {ranks}: "
            f"{many / one / ranks:.0%} of linear; the target is 85%",
            flush=True,
        )


def learning() -> None:
    for seed in range(1, 6):
        with tempfile.TemporaryDirectory() as out:
            millpond.train(
                "cartpole", ranks=2, seed=seed, until_return=475, out=out, progress=False
            )
            last = lines_of(out)[-1]
        stale = last["dropped_steps"].get("stale", 0) / last["inserted_steps"]
        print(
            f"seed {seed} on two ranks: a return of {last['mean_return']:.0f} after "
            f"{last['env_steps']:,} steps, with {stale:.1%} stale",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["computing", "waiting", "learning"])
    parser.add_argument("--rounds", type=int, default=3, help="of the large network")
    args = parser.parse_args()
    if args.only in (None, "computing"):
        for size in MINIBATCH_SIZES:
            computing(size, args.rounds)
    if args.only in (None, "waiting"):
        waiting(seconds=4)
        waiting(seconds=8)
    if args.only in (None, "learning"):
        learning()


if __name__ == "__main__":
    main()

"""What compiling gains on a CPU for each kind of step, and what it costs at the start."""

import os
import sys
import tempfile
import time

import millpond

STEPS = {
    "cartpole": 300_000,
    "cartpole-memory": 100_000,
    "cartpole-impala": 300_000,
    "cartpole-dqn": 100_000,
    "cartpole-memory-dqn": 50_000,
    "pendulum-sac": 15_000,
}


def run(preset: str, compiles: bool) -> str:
    overrides = {"actor.compile": compiles, "learners.main.compile": compiles}
    with tempfile.TemporaryDirectory() as out:
        started = time.monotonic()
        summary = millpond.train(
            preset, steps=STEPS[preset], overrides=overrides, out=out, progress=False
        )
    rate = summary["steps_per_second"]
    return f"{rate:,.0f} steps/s after {time.monotonic() - started - STEPS[preset] / rate:.0f} s"


if __name__ == "__main__":
    for preset in sys.argv[1:] or STEPS:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
            print(f"{preset}: eager, {run(preset, False)}", end="; ")
            print(f"compiled, {run(preset, True)}; from the cache, {run(preset, True)}", flush=True)

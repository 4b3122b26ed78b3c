"""What `compile = true` gains with a user's own policy, and what it costs at the start."""

import json
import os
import tempfile
import time
from pathlib import Path

import millpond

STEPS = 300_000


def run(compiles: bool) -> str:
    """Returns the run's seconds, and the steps a second of its last two thirds."""
    config = {
        "env": {"id": "CartPole-v1", "lanes": 64},
        "actor": {"compile": compiles},
        "policy": {"kind": "two-towers"},
        "learners": {"main": {"compile": compiles, "device": "cpu", "threads": 1}},
    }
    plugins = [Path(__file__).with_name("two_towers.py")]
    with tempfile.TemporaryDirectory() as out:
        started = time.monotonic()
        millpond.train(config, steps=STEPS, plugins=plugins, out=out, progress=False)
        seconds = time.monotonic() - started
        lines = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
    first, last = lines[len(lines) // 3], lines[-1]
    rate = (last["env_steps"] - first["env_steps"]) / (last["wall_seconds"] - first["wall_seconds"])
    return f"{seconds:.0f} s in all, and {rate:,.0f} steps/s once under way"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        print(f"not compiled: {run(False)}")
        print(f"compiled for the first time: {run(True)}")
        print(f"compiled, from the cache: {run(True)}")

"""Trains SAC on MountainCarContinuous with half of each batch from demonstrations, and without.

The demonstrations are of a script that pushes the way that the car is moving, with noise. They go
through a table and `millpond dataset export`, as a user's would.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import millpond

ENV = "MountainCarContinuous-v0"
TARGET = 85
MOST_STEPS = 40_000
SETTINGS = {
    "env.id": ENV,
    "run.steps": MOST_STEPS,
    "learners.main.gamma": 0.995,
    "learners.main.learning_rate": 1e-3,
    "evaluation.every_steps": 2000,
    "evaluation.episodes": 10,
}


def record(folder: Path, episodes: int = 20) -> Path:
    env = gymnasium.make(ENV)
    rng = np.random.default_rng(0)
    table = millpond.WindowTable("demos", 100_000)
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        ended = False
        while not ended:
            action = np.clip(np.sign(obs[1:]) + rng.normal(0, 0.5), -1, 1).astype(np.float32)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
            table.add(step | {"terminated": terminated, "truncated": truncated})
            obs, ended = next_obs, terminated or truncated
    with millpond.Server([table], "127.0.0.1:0") as server:
        command = ["dataset", "export", "--server", server.address, "--to", str(folder / "demos")]
        subprocess.run([sys.executable, "-m", "millpond", *command], check=True)
    return folder / "demos"


def steps_to_target(seed: int, overrides: dict[str, Any]) -> str:
    """Trains until an evaluation reaches the target, and says how that went."""

    def goes_on(line: dict[str, Any]) -> bool:
        return not line.get("evaluation") or line["evaluation"]["mean_return"] < TARGET

    with tempfile.TemporaryDirectory() as out:
        summary = millpond.train(
            "pendulum-sac",
            seed=seed,
            overrides=SETTINGS | overrides,
            callback=goes_on,
            out=out,
            progress=False,
        )
    outcome = "reached" if summary["stopped_by"] == "callback" else "missed"
    last = summary["evaluation"]["mean_return"]
    return f"{outcome} {TARGET} after {summary['env_steps']:,} steps, with a return of {last:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(1, parser.parse_args().seeds + 1)
    with tempfile.TemporaryDirectory() as folder:
        mixed = {
            "tables.demos.kind": "window",
            "tables.demos.window": 3,
            "tables.demos.load": str(record(Path(folder))),
            "learners.main.mix": {"demos": 0.5},
            # Only the actors' half of a batch counts here, so this keeps the gradient steps equal.
            "tables.windows.samples_per_insert": 10,
        }
        for name, overrides in (("with demonstrations", mixed), ("without", {})):
            for seed in seeds:
                print(f"{name}, seed {seed}: {steps_to_target(seed, overrides)}", flush=True)


if __name__ == "__main__":
    main()

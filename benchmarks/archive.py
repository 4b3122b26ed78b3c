"""Tests the archive on a walker that stops falling, so that its ring comes to hold no falls.

Each run trains two world models on the same steps. One draws a quarter of its windows from an
archive of falls, and the other has only the ring. Both are then tried on falls of new episodes.
An error is the mean squared error of the state 8 steps on, each entry over its held-out variance.
Exits 1 unless the archive lowers the mean error on falls by a fifth.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import millpond

WALKER: dict[str, Any] = {"id": "BipedalWalker-v3", "backend": "envpool", "lanes": 16}
RING = {"kind": "window", "capacity": 16_000, "window": 8, "min_size": 4000}
RING |= {"samples_per_insert": 4}
FALLS = {"kind": "events", "reward": "none", "truncations": False}
MODEL = {"algorithm": "world-model", "state": "obs[0:14]", "hidden": [128, 128], "threads": 1}
MODEL |= {"batch_size": 128, "learning_rate": 2e-3, "batches_per_fetch": 4}
CONFIG = {
    "run": {"steps": 400_000},
    "env": WALKER,
    "actor": {"chunk_length": 128},
    "policy": {"normalize_obs": True, "normalize_reward": True},
    "tables": {
        "paths": {"max_lag": 1},
        "archive": RING | {"scorer": FALLS, "keep_prob": 1, "shares": {"rare": 0.25}},
        "ring": RING,
    },
    "learners": {
        "main": {"epochs": 5, "minibatch_size": 256, "learning_rate": 5e-4, "threads": 1},
        "archive": MODEL | {"table": "archive"},
        "ring": MODEL | {"table": "ring"},
    },
}
MODELS = ("archive", "ring")
HELD_OUT_SEED = 2**30 + 7  # No actor has such a seed.


def held_out(policy: millpond.Policy | None, steps: int) -> millpond.Batch:
    """Returns every full window of new episodes, of a policy or else of random actions."""
    table = millpond.WindowTable("new", steps * 16, window=8, episode_ends="drop", device="cpu")
    generator = np.random.default_rng(0)
    with millpond.make_vector(WALKER["id"], 16, backend="envpool") as vector:
        obs = vector.reset(HELD_OUT_SEED).copy()
        for _ in range(steps):
            action = generator.uniform(-1, 1, (16, 4)).astype(np.float32)
            if policy:
                action = policy.predict(obs, deterministic=False)[0]
            step = vector.step(action)
            ends = {"terminated": step.terminated, "truncated": step.truncated}
            table.append({"obs": obs, "action": action, "next_obs": step.next_obs, **ends})
            obs = step.obs.copy()
    return table.top_priorities(len(table))


@torch.no_grad()
def errors(models: dict[str, Any], windows: millpond.Batch, chosen: Any) -> dict[str, float]:
    start, end = windows["obs"][:, 0, :14], windows["next_obs"][:, -1, :14]
    guesses = {n: each.rollout(start, windows["action"])[0][:, -1] for n, each in models.items()}
    return {
        name: ((guess - end).square() / end.var(0))[chosen].mean().item()
        for name, guess in (guesses | {"no change": start}).items()
    }


def measure(seed: int) -> float:
    """Returns the error on falls with the archive, as a share of that without."""
    with tempfile.TemporaryDirectory() as out:
        folder = Path(out)
        run = millpond.train(CONFIG, seed=seed, out=out, progress=False)
        models = {name: millpond.load_policy(folder / name) for name in MODELS}
        updates = [json.loads((folder / n / "summary.json").read_text())["updates"] for n in MODELS]
        ring = millpond.open_snapshot(folder)["ring"]
        falls_left = int(ring.top_priorities(len(ring))["terminated"][:, 0].sum())
        table = json.loads((folder / "replay-server.json").read_text())["tables"]["archive"]
        clumsy, walking = held_out(None, 4000), held_out(millpond.load_policy(folder), 1000)
    print(
        f"seed {seed}: return {run['mean_return']:.0f}, {updates} updates; about "
        f"{table['marked_windows']['rare'] // 8} falls in all, and {falls_left} in the last ring"
    )
    is_a_fall = clumsy["terminated"][:, -1]
    on_falls = errors(models, clumsy, is_a_fall)
    for label, found in (
        (f"{int(is_a_fall.sum())} falls of random play", on_falls),
        ("all windows of the last policy", errors(models, walking, slice(None))),
    ):
        print(f"  {label}: {', '.join(f'{n} {e:.3f}' for n, e in found.items())}", flush=True)
    return on_falls["archive"] / on_falls["ring"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3])
    change = statistics.mean(map(measure, parser.parse_args().seeds)) - 1
    print(f"The archive changes the error on falls by {change:+.0%}.")
    sys.exit(change > -0.2)


if __name__ == "__main__":
    main()

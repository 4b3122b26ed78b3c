"""Clones demonstrators from Minari datasets with no actors, and distils a teacher into memory.

The demonstrators and the teacher are trained first, with seed 0. Each return is the mean of the
same 100 episodes of `millpond evaluate`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import millpond

EPISODES = 100
SPLIT_CARTPOLE = "SplitCartPole"
# For each task: its environment, its demonstrator's preset and steps, and the episodes recorded.
TASKS = {
    "pendulum": ("Pendulum-v1", "pendulum-sac", 20_000, 100),
    "pendulum-novice": ("Pendulum-v1", "pendulum-sac", 6000, 100),
    "cartpole": ("CartPole-v1", "cartpole", 150_000, 20),
}
KINDS = {
    "Pendulum-v1": ("squashed-gaussian", "actor-critic"),
    "CartPole-v1": ("actor-critic", "q-network"),
}
# For each kind of clone of Pendulum's demonstrator, the preset that goes on from it.
GOING_ON = {"squashed-gaussian": "pendulum-sac", "actor-critic": "pendulum"}


@millpond.register_env(SPLIT_CARTPOLE)
def split_cartpole() -> gymnasium.Env[Any, Any]:
    """Returns a CartPole whose positions and velocities are entries of their own."""
    pair = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"),
        lambda obs: {"position": obs[::2], "velocity": obs[1::2]},
        gymnasium.spaces.Dict(position=pair, velocity=pair),
    )


def command(*arguments: object) -> str:
    words = [sys.executable, "-m", "millpond", *map(str, arguments)]
    return subprocess.check_output(words, text=True)


def trained(out: Path, config: Any, **options: Any) -> float:
    """Trains, and returns the last policy's return."""
    millpond.train(config, out=out, progress=False, plugins=[__file__], **options)
    played = command("evaluate", out, "--episodes", EPISODES, "--json", "--plugin", __file__)
    return float(json.loads(played)["mean_return"])


def play(env_id: str, policy: millpond.Policy | None, episodes: int) -> list[dict[str, Any]]:
    """Returns the steps of a policy's best actions, or else of random ones."""
    env = gymnasium.make(env_id)
    env.action_space.seed(0)
    steps = []
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        ended = False
        while not ended:
            action = policy.predict(obs)[0] if policy else env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
            steps.append(step | {"terminated": terminated, "truncated": truncated})
            obs, ended = next_obs, terminated or truncated
    return steps


def clone(folder: Path, task: str, seeds: range) -> None:
    env_id, preset, steps, episodes = TASKS[task]
    demonstrator, dataset = folder / task, folder / f"{task}-dataset"
    best = trained(demonstrator, preset, env=env_id, steps=steps)
    random = sum(step["reward"] for step in play(env_id, None, EPISODES)) / EPISODES
    print(f"{task}: the demonstrator has {best:.1f}, and random play {random:.1f}", flush=True)
    if not dataset.exists():
        table = millpond.WindowTable("demos", 100_000)
        for step in play(env_id, millpond.load_policy(demonstrator), episodes):
            table.add(step)
        with millpond.Server([table], "127.0.0.1:0") as server:
            command(
                "dataset", "export", "--server", server.address, "--env", env_id, "--to", dataset
            )
    for kind in KINDS[env_id]:
        config = {
            "run": {"actors": 0, "steps": 1_000_000},
            "policy": {"kind": kind, "activation": "relu", "normalize_obs": True},
            "tables": {"windows": {"kind": "window", "load": str(dataset)}},
            "learners": {
                "main": {"algorithm": "bc", "learning_rate": 3e-3, "batches_per_fetch": 16}
            },
        }
        for seed in seeds:
            run = folder / f"{task}-{kind}-{seed}"
            score = trained(run, config, env=env_id, seed=seed)
            share = (score - random) / (best - random)
            print(f"  bc, {kind}, seed {seed}: {score:.1f}, {share:.1%} of the gain", flush=True)
            if env_id == "Pendulum-v1":
                go_on(run, GOING_ON[kind], seed)


def go_on(clone: Path, preset: str, seed: int) -> None:
    """Trains a preset from a clone, and evaluates it some twenty times on the way."""
    out = clone.with_name(f"{clone.name}-on")
    keys: dict[str, Any] = {"policy.activation": "relu", "evaluation.episodes": EPISODES}
    keys["evaluation.every_steps"] = 2000 if "sac" in preset else 20_000
    last = trained(out, preset, start_from=clone, seed=seed, overrides=keys)
    lines = map(json.loads, (out / "evaluations.jsonl").read_text().splitlines())
    worst = min(line["mean_return"] for line in lines)
    print(f"    then {preset}: {last:.1f}, and {worst:.1f} at the worst", flush=True)


def distill(folder: Path, seeds: range) -> None:
    teacher = folder / "teacher"
    best = trained(teacher, "cartpole", env=SPLIT_CARTPOLE, steps=150_000)
    print(f"CartPole's teacher has {best:.1f}", flush=True)
    for core, some_seeds in (("gru", seeds), ("none", seeds[:1])):
        config = {
            "run": {"steps": 150_000},
            "env": {"id": SPLIT_CARTPOLE, "lanes": 32},
            "actor": {"chunk_length": 16},
            "policy": {"core": core, "critic_only": ["velocity"], "normalize_obs": True},
            "learners": {
                "main": {
                    "algorithm": "distill",
                    "teacher": str(teacher),
                    "batch_size": 1024,
                    "learning_rate": 5e-3,
                }
            },
        }
        for seed in some_seeds:
            score = trained(folder / f"student-{core}-{seed}", config, seed=seed)
            print(f"  distill, core {core}, seed {seed}: {score:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=[*TASKS, "distill"])
    parser.add_argument("--out", type=Path, help="keep the runs and the datasets in this folder")
    arguments = parser.parse_args()
    seeds = range(1, arguments.seeds + 1)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.out or Path(temporary)).resolve()
        for task in [arguments.only] if arguments.only else [*TASKS, "distill"]:
            if task == "distill":
                distill(folder, seeds)
            else:
                clone(folder, task, seeds)


if __name__ == "__main__":
    main()

"""Trains mjlab's Cartpole-Balance with Millpond and with rsl_rl, for the same steps and settings.

Each lane has one whole episode in that time, so its return shows how quickly a trainer learnt. Each
final policy then plays one episode in every lane without exploring.
"""

import argparse
import contextlib
import importlib
import io
import statistics
import sys
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import with_rsl_rl
from mjlab.rl import RslRlVecEnvWrapper

import millpond

EXAMPLES = Path(__file__).parents[2] / "examples"
PLUGIN = EXAMPLES / "mjlab_cartpole.py"
CONFIG = tomllib.loads((EXAMPLES / "mjlab_cartpole.toml").read_text())
EVALUATED_LANES = 32
EVALUATION_SEED = 10**6

Act = Callable[[Any], torch.Tensor]
sys.path.append(str(EXAMPLES))
make_simulator = importlib.import_module(PLUGIN.stem).make


class Scored(RslRlVecEnvWrapper):  # type: ignore[misc]
    """Keeps each lane's return in its first episode, which always lasts to the time limit."""

    def __init__(self, lanes: int, seed: int) -> None:
        simulator = make_simulator(lanes, **CONFIG["env"]["kwargs"])
        simulator.seed(seed)
        super().__init__(simulator)
        self.returns = torch.zeros(lanes)
        self.steps = 0

    def step(self, actions: torch.Tensor) -> Any:
        outcome = super().step(actions)
        self.steps += 1
        if self.steps <= self.max_episode_length:
            self.returns = self.returns + outcome[1]
        return outcome


def with_millpond(seed: int) -> tuple[Act, float, float]:
    with tempfile.TemporaryDirectory() as out:
        summary = millpond.train(CONFIG, seed=seed, out=out, plugins=[PLUGIN], progress=False)
        policy = millpond.load_policy(out)

    def act(obs: Any) -> torch.Tensor:
        return torch.from_numpy(policy.predict({"actor": obs["actor"]})[0])

    return act, summary["mean_return"], summary["steps_per_second"]


def with_the_peer(seed: int) -> tuple[Act, float, float]:
    env = Scored(CONFIG["env"]["lanes"], seed)
    runner = with_rsl_rl.make_runner(env, CONFIG, {"actor": ["actor"], "critic": ["critic"]})
    rate = with_rsl_rl.train(runner, CONFIG)
    return runner.get_inference_policy(), float(env.returns.mean()), rate


@torch.no_grad()
def evaluate(act: Act) -> float:
    env = Scored(EVALUATED_LANES, EVALUATION_SEED)
    obs = env.get_observations()
    for _ in range(env.max_episode_length):
        obs, *_ = env.step(act(obs))
    return float(env.returns.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(1, parser.parse_args().seeds + 1)
    results: dict[str, list[tuple[float, ...]]] = {"Millpond": [], "rsl_rl": []}
    words = "return {:.2f} while training and {:.2f} after it, at {:,.0f} steps/s"
    for seed in seeds:
        for name, train in zip(results, (with_millpond, with_the_peer), strict=True):
            with contextlib.redirect_stdout(io.StringIO()):
                act, while_training, rate = train(seed)
                results[name].append((while_training, evaluate(act), rate))
            print(f"{name}, seed {seed}: {words.format(*results[name][-1])}", flush=True)
    for name, rows in results.items():
        print(f"{name}, mean: {words.format(*map(statistics.mean, zip(*rows, strict=True)))}")


if __name__ == "__main__":
    main()

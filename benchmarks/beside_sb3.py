"""What the general presets learn beside Stable-Baselines3, in the same steps.

Each return is the mean of 100 new episodes of the last policy's best actions.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3 as sb3
import torch
from minatar_breakout import breakout
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import millpond
from millpond.launch.evaluation import evaluate

PLUGIN = Path(__file__).with_name("minatar_breakout.py")
STEPS = 200_000
# These are the settings of the RL Zoo for Atari, but for DQN's, which are those of MinAtar's paper
# with Adam, and with the warm-up and the exploration shortened to fit the run.
SETTINGS: dict[str, dict[str, Any]] = {
    "dqn": {
        **{"learning_rate": 2.5e-4, "buffer_size": 100_000, "learning_starts": 5000},
        **{"train_freq": 4, "batch_size": 32, "target_update_interval": 1000},
        **{"exploration_fraction": 0.2, "exploration_final_eps": 0.05},
    },
    "ppo": {
        **{"n_steps": 128, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01, "clip_range": 0.1},
        "learning_rate": lambda left: 2.5e-4 * left,
    },
}


class Planes(BaseFeaturesExtractor):
    """The network of MinAtar's paper. Stable-Baselines3's own needs larger images."""

    def __init__(self, space: gymnasium.Space[Any]) -> None:
        super().__init__(space, features_dim=128)
        nn = torch.nn
        layers = nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 128), nn.ReLU()
        self.layers = nn.Sequential(*layers)

    def forward(self, obs: torch.Tensor) -> Any:
        return self.layers(obs.permute(0, 3, 1, 2))


def with_sb3(algorithm: str, seed: int) -> float:
    env = make_vec_env(breakout, 8 if algorithm == "ppo" else 1, seed)
    network = {"features_extractor_class": Planes, "net_arch": []}
    kind = getattr(sb3, algorithm.upper())
    model = kind("MlpPolicy", env, policy_kwargs=network, seed=seed, **SETTINGS[algorithm])
    model.learn(STEPS)
    return float(np.mean(evaluate_policy(model, make_vec_env(breakout, 10, 10**6), 100)[0]))


def with_millpond(algorithm: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        keys = {"env.id": "Breakout", "policy.encoder": "cnn", "run.steps": STEPS, "run.seed": seed}
        millpond.train(algorithm, out=out, overrides=keys, plugins=[PLUGIN], progress=False)
        return float(evaluate(Path(out), 100, seed=0, deterministic=True)["mean_return"])


def cheetah_seconds(steps: int) -> None:
    """Times `sac` and Stable-Baselines3's default SAC, each with both cores."""
    import envpool

    class Cheetah(gymnasium.Env[Any, Any]):
        def __init__(self) -> None:
            self.pool = envpool.make_gymnasium("HalfCheetah-v4")
            self.observation_space = self.pool.observation_space
            self.action_space = self.pool.action_space

        def reset(self, **_: Any) -> Any:
            return self.pool.reset()[0][0], {}

        def step(self, action: Any) -> Any:
            return *(each[0] for each in self.pool.step(action[None])[:4]), {}

    started = time.monotonic()
    sb3.SAC("MlpPolicy", Cheetah(), seed=1).learn(steps)
    theirs = time.monotonic() - started
    with tempfile.TemporaryDirectory() as out:
        keys = {"env.id": "HalfCheetah-v4", "env.backend": "envpool"}
        run = millpond.train("sac", steps=steps, out=out, overrides=keys, progress=False)
    print(f"{steps:,} steps: {run['wall_seconds']:.0f} s, and Stable-Baselines3 {theirs:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", default=[*SETTINGS])
    parser.add_argument("--libraries", nargs="+", default=["millpond", "sb3"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--time-sac", type=int, metavar="STEPS", help="do only this instead")
    arguments = parser.parse_args()
    if arguments.time_sac:
        return cheetah_seconds(arguments.time_sac)
    torch.set_num_threads(1)
    for algorithm in arguments.algorithms:
        for library in arguments.libraries:
            train = {"millpond": with_millpond, "sb3": with_sb3}[library]
            returns = [train(algorithm, seed + 1) for seed in range(arguments.seeds)]
            mean = statistics.mean(returns)
            print(f"{algorithm} with {library}: {returns}, mean {mean:.2f}", flush=True)


if __name__ == "__main__":
    main()

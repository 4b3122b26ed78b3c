"""Stable-Baselines3's side: PPO with the vector, network, batches, epochs and normalisation of
preset `cartpole`.
"""

import statistics
import time
import tomllib
from contextlib import suppress
from importlib import resources
from typing import Any

import gymnasium
import torch
import work
from sb3_vector import NativeVecEnv
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

PRESET = tomllib.loads((resources.files("millpond") / "presets/cartpole.toml").read_text())


class SolvedError(Exception):
    pass


def train(seed: str, threads: str, until_return: str = "inf") -> work.Figures:
    """Its rate is from its first batch to its last."""
    learner, table, policy = PRESET["learners"]["main"], PRESET["tables"]["paths"], PRESET["policy"]
    vector = NativeVecEnv(gymnasium.make_vec(PRESET["env"]["id"], PRESET["env"]["lanes"]))
    batch_times: list[float] = []

    class WatchedPPO(PPO):  # a callback would cost it a call on every step
        def train(self) -> None:
            batch_times.append(time.monotonic())
            if len(vector.recent) == 100 and statistics.fmean(vector.recent) >= float(until_return):
                raise SolvedError
            super().train()

    torch.set_num_threads(int(threads))
    torch.distributions.Distribution.set_default_validate_args(False)
    envs: Any = VecNormalize(vector, gamma=table["gamma"])
    model = WatchedPPO(
        "MlpPolicy",
        envs,
        learning_rate=lambda remaining: remaining * learner["learning_rate"],
        n_steps=PRESET["actor"]["chunk_length"],
        batch_size=learner["minibatch_size"],
        n_epochs=learner["epochs"],
        gamma=table["gamma"],
        gae_lambda=table["lam"],
        clip_range=learner["clip"],
        policy_kwargs={
            "net_arch": {"pi": policy["hidden"], "vf": policy["hidden"]},
            "optimizer_kwargs": {"fused": True, "eps": 1e-5},
        },
        seed=int(seed),
        device="cpu",
    )
    with suppress(SolvedError):
        model.learn(work.TRAINING_STEPS if until_return == "inf" else PRESET["run"]["steps"])
    rate = (len(batch_times) - 1) * learner["batch_size"] / (batch_times[-1] - batch_times[0])
    return {"training": {f"{threads} threads": rate}}


if __name__ == "__main__":
    work.run({"train": train})

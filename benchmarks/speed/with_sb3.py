"""Stable-Baselines3's side: its replay buffer, and its algorithms set as Millpond's presets are."""

import statistics
import time
import tomllib
from contextlib import suppress
from functools import partial
from importlib import resources
from typing import Any

import gymnasium
import loops
import numpy as np
import torch
import work
from sb3_vector import NativeVecEnv
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize


def preset_named(name: str) -> dict[str, Any]:
    return tomllib.loads((resources.files("millpond") / f"presets/{name}.toml").read_text())


class SolvedError(Exception):
    pass


def train(name: str, seed: str, threads: str, until_return: str = "inf") -> work.Figures:
    torch.set_num_threads(int(threads))
    torch.distributions.Distribution.set_default_validate_args(False)
    if name in ("cartpole-dqn", "pendulum-sac"):
        rate = off_policy(name, int(seed))
    else:
        rate = ppo(int(seed), float(until_return), normalizes_obs=name != "own policy")
    return {name: {f"{threads} threads": rate}}


def ppo(seed: int, until_return: float, normalizes_obs: bool) -> float:
    """Returns the steps a second, from the first batch to the last."""
    preset = preset_named("cartpole")
    learner, table, policy = preset["learners"]["main"], preset["tables"]["paths"], preset["policy"]
    vector = NativeVecEnv(gymnasium.make_vec(preset["env"]["id"], preset["env"]["lanes"]))
    batch_times: list[float] = []

    class WatchedPPO(PPO):  # a callback would cost it a call on every step
        def train(self) -> None:
            batch_times.append(time.monotonic())
            if len(vector.recent) == 100 and statistics.fmean(vector.recent) >= until_return:
                raise SolvedError
            super().train()

    envs: Any = VecNormalize(vector, norm_obs=normalizes_obs, gamma=table["gamma"])
    model = WatchedPPO(
        "MlpPolicy",
        envs,
        learning_rate=lambda remaining: remaining * learner["learning_rate"],
        n_steps=preset["actor"]["chunk_length"],
        batch_size=learner["minibatch_size"],
        n_epochs=learner["epochs"],
        gamma=table["gamma"],
        gae_lambda=table["lam"],
        clip_range=learner["clip"],
        policy_kwargs={
            "net_arch": {"pi": policy["hidden"], "vf": policy["hidden"]},
            "optimizer_kwargs": {"fused": True, "eps": 1e-5},
        },
        seed=seed,
        device="cpu",
    )
    with suppress(SolvedError):
        has_a_goal = until_return < np.inf
        model.learn(preset["run"]["steps"] if has_a_goal else work.TRAINING_STEPS["cartpole"])
    steps: int = (len(batch_times) - 1) * learner["batch_size"]
    return steps / (batch_times[-1] - batch_times[0])


def off_policy(name: str, seed: int) -> float:
    """Returns the steps a second, from the first update to the last.

    It has the preset's network, batch and samples a step. It is spared the preset's priorities,
    3-step returns and normalisation, which would only slow it.
    """
    preset = preset_named(name)
    learner, table = preset["learners"]["main"], preset["tables"]["windows"]
    env_id, lanes = preset["env"]["id"], preset["env"]["lanes"]
    is_dqn = learner["algorithm"] == "dqn"
    kind: Any = DQN if is_dqn else SAC
    updates: list[tuple[int, float]] = []

    class Watched(kind):  # type: ignore[misc]
        def train(self, **options: int) -> None:
            updates.append((self.num_timesteps, time.monotonic()))
            super().train(**options)

    vector_steps = 24  # Both presets then have a whole number of gradient steps.
    model = Watched(
        "MlpPolicy",
        NativeVecEnv(gymnasium.make_vec(env_id, lanes))
        if is_dqn
        else DummyVecEnv([partial(gymnasium.make, env_id)] * lanes),
        buffer_size=table["capacity"],
        learning_starts=table["min_size"],
        batch_size=learner["batch_size"],
        gamma=learner["gamma"],
        train_freq=vector_steps,
        gradient_steps=vector_steps * lanes * table["samples_per_insert"] // learner["batch_size"],
        policy_kwargs={"net_arch": preset["policy"]["hidden"], "optimizer_kwargs": {"fused": True}},
        seed=seed,
        device="cpu",
    )
    model.learn(work.TRAINING_STEPS[name], log_interval=None)
    steps, seconds = np.subtract(updates[-1], updates[0])
    return float(steps / seconds)


def cartpole_buffer() -> tuple[loops.Add, ReplayBuffer]:
    env = gymnasium.make("CartPole-v1")
    buffer = ReplayBuffer(loops.CAPACITY, env.observation_space, env.action_space, device="cpu")

    def add(obs: Any, action: int, reward: Any, next_obs: Any, *ends: Any) -> None:
        infos = [{"TimeLimit.truncated": ends[1] and not ends[0]}]
        buffer.add(obs, next_obs, np.array([action]), reward, ends[0] or ends[1], infos)

    return add, buffer


def add_and_sample() -> work.Figures:
    add, buffer = cartpole_buffer()
    return {"add and sample": {"": loops.add_and_sample(add, partial(buffer.sample, loops.BATCH))}}


def dqn_loop() -> work.Figures:
    add, buffer = cartpole_buffer()

    def sample() -> Any:
        batch = buffer.sample(loops.BATCH)
        obs, next_obs = batch.observations, batch.next_observations
        return obs, batch.actions, batch.rewards, next_obs, batch.dones

    return {"DQN loop": {"": loops.dqn(add, sample)}}


if __name__ == "__main__":
    work.run({"train": train, "add-and-sample": add_and_sample, "dqn-loop": dqn_loop})

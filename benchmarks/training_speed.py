"""Training steps a second of preset `cartpole`, beside Stable-Baselines3 on the same work.

Both step Gymnasium's NumPy CartPole vector, with the preset's network, batches, epochs and
normalisation. Both are timed from their first batch to their last, so start-up counts for neither.
The peer is run at every thread count up to the cores, and its best is the one compared.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import tomllib
from concurrent.futures import ProcessPoolExecutor
from importlib import resources
from typing import Any

import millpond

PRESET = tomllib.loads((resources.files("millpond") / "presets/cartpole.toml").read_text())


def ours(steps: int, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        summary = millpond.train("cartpole", steps=steps, seed=seed, out=out, progress=False)
    return float(summary["steps_per_second"])


def peer(steps: int, seed: int, threads: int) -> float:
    import gymnasium
    import torch
    from sb3_vector import NativeVecEnv
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecNormalize

    batch_times: list[float] = []

    class TimedPPO(PPO):  # a callback would cost the peer a call on every step
        def train(self) -> None:
            batch_times.append(time.monotonic())
            super().train()

    torch.set_num_threads(threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    learner, table, policy = PRESET["learners"]["main"], PRESET["tables"]["paths"], PRESET["policy"]
    envs: Any = NativeVecEnv(gymnasium.make_vec(PRESET["env"]["id"], PRESET["env"]["lanes"]))
    if policy.get("normalize_obs") or policy.get("normalize_reward"):
        envs = VecNormalize(envs, gamma=table["gamma"])
    TimedPPO(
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
        seed=seed,
        device="cpu",
    ).learn(steps)
    return float(
        (len(batch_times) - 1) * learner["batch_size"] / (batch_times[-1] - batch_times[0])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    thread_counts = [count for count in (1, 2, 4, 8) if count <= (os.cpu_count() or 1)]
    rates: dict[str, list[float]] = {}
    for seed in range(args.rounds):  # interleaved, so that a noisy minute costs both
        rates.setdefault("Millpond", []).append(ours(args.steps, seed))
        for threads in thread_counts:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                rate = pool.submit(peer, args.steps, seed, threads).result()
            rates.setdefault(f"Stable-Baselines3, threads={threads}", []).append(rate)
    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, each in rates.items():
        print(f"{name:<30}{medians[name]:>8,.0f} steps/s ({min(each):,.0f} to {max(each):,.0f})")
    print(f"ratio to the best peer: {medians.pop('Millpond') / max(medians.values()):.2f}")


if __name__ == "__main__":
    main()

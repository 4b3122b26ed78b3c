"""Trains each algorithm on fixed batches, as one of some ranks, and saves what it ends with.

Run it as: python on_fixed_batches.py RANK RANKS PORT FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces

from millpond import PathTable, WindowTable
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import POLICIES
from millpond_core.policies.spaces import Spaces
from millpond_core.tensors.convert import batch_on_device, batch_on_host
from millpond_learner import ranks
from millpond_learner.maths.batches import single_steps
from millpond_learner.optimizer import optimizers_of
from millpond_learner.settings import ALGORITHMS, LocalRank, PathParameters
from millpond_learner.updates import update_normalizers
from millpond_replay.tables.store import Request
from millpond_replay.tables.table import lend

CHOICE, TORQUE = spaces.Discrete(3), spaces.Box(-1, 1, (2,))
PPO = {"algorithm": "ppo", "minibatch_size": 24, "entropy_coef": 0.01}
CASES = {
    "ppo on the fast path": (PPO, {}, CHOICE),
    "ppo with continuous actions": (PPO, {}, TORQUE),
    "ppo through autograd": (PPO, {"autograd": True}, CHOICE),
    "ppo with minibatches that miss a rank": (PPO | {"minibatch_size": 3, "epochs": 1}, {}, CHOICE),
    "ppo with a KL stop": (PPO | {"target_kl": 2e-3, "learning_rate": 0.01}, {}, CHOICE),
    "ppo with an adaptive rate": (PPO | {"desired_kl": 1e-3}, {}, CHOICE),
    "ppo with memory": (PPO, {"core": "lstm", "core_size": 4}, CHOICE),
    "impala": ({"algorithm": "impala", "normalize_advantage": True}, {}, CHOICE),
    "reinforce": ({"algorithm": "reinforce"}, {}, CHOICE),
    "dqn": ({"algorithm": "dqn", "gradient_steps": 2}, {}, CHOICE),
    "dqn with memory": ({"algorithm": "dqn", "burn_in": 1}, {"core": "gru"}, CHOICE),
    "sac": ({"algorithm": "sac", "gradient_steps": 2}, {}, TORQUE),
    "a gradient that is not finite": (PPO | {"minibatch_size": 96}, {"spoilt": True}, CHOICE),
}


def columns(rng, action_space):
    shape = 8, 32
    obs = rng.normal(3, 2, (9, 32, 4)).astype(np.float32)
    truncated = rng.random(shape) < 0.1
    numbers = {name: rng.normal(size=shape) for name in ("reward", "value", "next_value")}
    is_choice = action_space is CHOICE
    return numbers | {
        "obs": obs[:-1],
        "next_obs": obs[1:],
        "action": rng.integers(3, size=shape) if is_choice else np.float32(obs[1:, :, :2] / 12),
        "log_prob": np.full(shape, -1.1 if is_choice else -2, np.float32),
        "discounted_return": np.float32(numbers["reward"]),
        "terminated": rng.random(shape) < 0.1,
        "truncated": truncated,
        "censored": truncated & (rng.random(shape) < 0.5),
    }


class Batches:
    """Gives this rank's part of the batches that one table would give."""

    def __init__(self, algorithm, action_space, is_spoilt):
        self._algorithm, self._is_spoilt = algorithm, is_spoilt
        settings = algorithm.settings
        self._request = Request(**algorithm.sample_options() | {"size": 96, "fields": None})
        state = algorithm.policy.initial_state(32) or None
        self._table = PathTable("t", device="cpu")
        if settings.table_kind == "window":
            stride = "chunk" if state else 1
            self._table = WindowTable(
                "t", 999, window=3, stride=stride, alpha=1, seed=0, device="cpu"
            )
        rng = np.random.default_rng(0)
        for _ in range(3):
            given = (
                {"priority": rng.uniform(1, 9, (8, 32))} if settings.table_kind == "window" else {}
            )
            self._table.write(columns(rng, action_space), state=state, **given)

    def __next__(self):
        with lend(self._table) as store:
            whole = batch_on_host(store.gather(store.reserve(self._request), self._request), None)
        if self._is_spoilt:
            whole.info["returns",][-1] = np.inf  # Only the last rank has this step.
        batch = batch_on_device(whole.split([1] * ranks.count())[ranks.own()], torch.device("cpu"))
        update_normalizers(self._algorithm.policy, single_steps(batch))
        return batch

    def update_priorities(self, keys, priorities):
        pass


def trained(learner, policy_keys, action_space):
    settings = ALGORITHMS.parse(learner | {"batch_size": 96}, "learner")
    keys = {"kind": settings.policy_kind, "hidden": [8], "normalize_obs": True, **policy_keys}
    uses_autograd, is_spoilt = keys.pop("autograd", False), keys.pop("spoilt", False)
    torch.manual_seed(0)
    network = POLICIES.parse(keys | {"normalize_reward": True}, "policy")
    policy = make_policy(network, Spaces(spaces.Box(-99, 99, (4,)), action_space))
    paths = [PathParameters(0.9, 0.9, length=8)] if settings.table_kind == "path" else []
    algorithm = ALGORITHMS.load(settings.algorithm)(policy, settings, *paths)
    if uses_autograd:
        algorithm._skips_autograd = False
    batches = Batches(algorithm, action_space, is_spoilt)
    first = {name: each.clone() for name, each in policy.named_parameters()}
    metrics = [algorithm.update(batches, 0.0) for _ in range(3)]
    return {
        "weights": policy.state_dict(),
        "moved": max((each - first[n]).abs().max().item() for n, each in policy.named_parameters()),
        "steps": [each.take_step_counts() for each in optimizers_of(algorithm)],
        "learning_rate": metrics[-1]["learning_rate"],
    }


if __name__ == "__main__":
    rank, count, port = map(int, sys.argv[1:4])
    torch.set_num_threads(1)
    # SAC's noise would differ by rank. This is a function of the row that it is for.
    torch.randn_like = lambda like, **_: (like.detach() * 3).sin()
    with ranks.joined("cpu", LocalRank(rank, count, port) if count > 1 else None):
        results = {name: trained(*case) for name, case in CASES.items()}
    torch.save(results, Path(sys.argv[4], f"{rank} of {count}"))

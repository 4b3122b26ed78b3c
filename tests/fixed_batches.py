"""Trains an algorithm on fixed batches, in this process or as one of several ranks.

As a script, it trains the named cases in each way, and saves what they end with:
python fixed_batches.py RANK RANKS PORT FOLDER DEVICE COMPILE,... CASE...
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from millpond import PathTable, WindowTable
from millpond.config import sources
from millpond.config.config import Config
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.address import Address
from millpond_core.tensors.convert import batch_on_device, batch_on_host, resolve_device
from millpond_learner import ranks
from millpond_learner.algorithms.factory import make_algorithm
from millpond_learner.algorithms.optimizer import optimizers_of
from millpond_learner.settings import LocalRank
from millpond_learner.updates import update_normalizers
from millpond_replay.tables.requests import Request
from millpond_replay.tables.table import lend

COMPILED = pytest.param("cpu", True, id="compiled", marks=pytest.mark.compiles)
CAPTURED = pytest.param("cuda", "auto", id="captured", marks=pytest.mark.cuda)
each_recording = pytest.mark.parametrize(("device", "compile"), [COMPILED, CAPTURED])
each_execution = pytest.mark.parametrize(
    ("device", "compile"), [pytest.param("cpu", False, id="eager"), COMPILED, CAPTURED]
)
RECORDED = {"cpu": "compiled", "cuda": "cuda-graph"}

NUMBERS = spaces.Box(-99, 99, (4,))
CHOICE = Spaces(NUMBERS, spaces.Discrete(3))
TORQUE = Spaces(NUMBERS, spaces.Box(-1, 1, (2,)))
MASKED = Spaces(spaces.Dict(numbers=NUMBERS, action_mask=spaces.MultiBinary(3)), CHOICE.action)
PPO = {"algorithm": "ppo", "minibatch_size": 24, "entropy_coef": 0.01}
KL_STOP = {"target_kl": 2e-3, "learning_rate": 0.01}
LSTM = {"core": "lstm", "core_size": 4}
OFF_POLICY = {"gradient_steps": 4, "batches_per_fetch": 2, "batch_size": 48}
# Each has the keys of its learner, those of its policy, and its spaces.
CASES = {
    "ppo": (PPO, {}, CHOICE),
    "ppo with continuous actions": (PPO, {}, TORQUE),
    "ppo with a short last minibatch": (PPO | {"minibatch_size": 40}, {}, CHOICE),
    "ppo with a KL stop": (PPO | KL_STOP, {}, CHOICE),
    "ppo with an adaptive rate": (PPO | {"desired_kl": 1e-3}, {}, CHOICE),
    "ppo with memory": (PPO | {"minibatch_size": 32}, LSTM, CHOICE),
    "ppo with all of those and masks": (
        PPO | {"minibatch_size": 40, "desired_kl": 1e-3, "target_kl": 0.01, "learning_rate": 0.01},
        LSTM,
        MASKED,
    ),
    "impala": ({"algorithm": "impala", "normalize_advantage": True}, {}, CHOICE),
    "reinforce": ({"algorithm": "reinforce"}, {}, CHOICE),
    "dqn": ({"algorithm": "dqn", "gradient_steps": 2}, {}, CHOICE),
    "dqn with masks": ({"algorithm": "dqn"} | OFF_POLICY, {}, MASKED),
    "r2d2": ({"algorithm": "dqn", "burn_in": 1, "gradient_steps": 2}, {"core": "gru"}, CHOICE),
    "r2d2 with an lstm": ({"algorithm": "dqn", "burn_in": 1, "gradient_steps": 2}, LSTM, CHOICE),
    "sac": ({"algorithm": "sac"} | OFF_POLICY, {}, TORQUE),
    "sac with bins and a delay": (
        {"algorithm": "sac", "value_bins": 11, "policy_every": 2} | OFF_POLICY,
        {"norm": True},
        TORQUE,
    ),
    "dqn with bins": ({"algorithm": "dqn", "value_bins": 11} | OFF_POLICY, {}, MASKED),
    "a gradient that is not finite": (PPO | {"minibatch_size": 96}, {}, CHOICE),
}
LENGTH, LANES, UPDATES = 4, 128, 4


def columns(rng, both):
    shape = LENGTH, LANES
    obs = rng.normal(3, 2, (LENGTH + 1, LANES, 4)).astype(np.float32)
    truncated = rng.random(shape) < 0.1
    numbers = {name: rng.normal(size=shape) for name in ("reward", "value", "next_value")}
    action, log_prob = rng.integers(3, size=shape), -1.1
    if both is TORQUE:
        action, log_prob = np.float32(obs[1:, :, :2] / 12), -2
    before, after = obs[:-1], obs[1:]
    if both is MASKED:
        allowed = np.int8(np.arange(3) != (action[..., None] + 1) % 3)
        before, after = ({"numbers": each, "action_mask": allowed} for each in (before, after))
        log_prob = -0.7
    return numbers | {
        "obs": before,
        "next_obs": after,
        "action": action,
        "log_prob": np.full(shape, log_prob, np.float32),
        "discounted_return": np.float32(numbers["reward"]),
        "terminated": rng.random(shape) < 0.1,
        "truncated": truncated,
        "censored": truncated & (rng.random(shape) < 0.5),
    }


class Training:
    """An algorithm as a config makes it, and this rank's part of the batches of one table.

    Attributes:
        spoils: Whether the batches have a return that is not finite.
        priorities: All that the algorithm has sent.
    """

    def __init__(self, learner, policy=None, both=CHOICE, device="cpu", compile=False, steps=1000):
        replays = learner["algorithm"].endswith(("dqn", "sac"))
        table = {"whole_episodes": learner["algorithm"] == "reinforce"}
        if replays:
            stride = "chunk" if "core" in (policy or {}) else 1
            table = {"kind": "window", "window": 5, "stride": stride}
        if "kind" not in (policy or {}):
            policy = {"hidden": [8], "normalize_obs": True, **(policy or {})}
        config = {
            "run": {"steps": steps},
            "env": {"id": "Unused"},
            "actor": {"chunk_length": LENGTH},
            "policy": policy | {"normalize_reward": True},
            "tables": {"t": table},
            "learners": {"main": {"table": "t", "batch_size": 96, "compile": compile} | learner},
        }
        self.job = Config.parse(sources.read(config)).job("main", Path())
        self.device = resolve_device(device)
        self.algorithm = make_algorithm(self.job, both, self.device, example=None)
        self.policy = self.algorithm.policy
        self.spoils = False
        self.priorities = []
        self._request = Request(**self.algorithm.sample_options() | {"size": 96, "fields": None})
        self._table = PathTable("t", device="cpu")
        if replays:
            self._table = WindowTable(
                "t", 9999, window=5, stride=stride, alpha=1, seed=0, device="cpu"
            )
        rng = np.random.default_rng(0)
        state = self.policy.initial_state(LANES) or None
        for _ in range(3):
            given = {"priority": rng.uniform(1, 9, (LENGTH, LANES))} if replays else {}
            self._table.write(columns(rng, both), state=state, **given)

    @property
    def execution(self):
        return self.algorithm._runner.execution

    def update(self, progress=0.0):
        return self.algorithm.update(self, progress)

    def weights(self):
        return {name: each.to("cpu", copy=True) for name, each in self.policy.state_dict().items()}

    def __next__(self):
        with lend(self._table) as store:
            whole = batch_on_host(store.gather(store.reserve(self._request), self._request), None)
        if self.spoils:
            whole.info["returns",][-1] = np.inf  # Only the last rank has this step.
        batch = batch_on_device(whole.split([1] * ranks.count())[ranks.own()], self.device)
        update_normalizers(self.policy, batch)
        return batch

    def update_priorities(self, keys, priorities):
        self.priorities.append(torch.tensor(np.stack([keys, priorities])))


def trained(case, device, compile):
    training = Training(*CASES[case], device, compile)
    training.spoils = case == "a gradient that is not finite"
    first = training.weights()
    metrics = [training.update(progress=n / 10) for n in range(UPDATES)]
    weights = training.weights()
    trainable = dict(training.policy.named_parameters())
    optimizers = optimizers_of(training.algorithm).values()
    return {
        "execution": training.execution,
        "weights": weights,
        "moved": max((weights[name] - first[name]).abs().max().item() for name in trainable),
        "steps": [each.take_step_counts().tolist() for each in optimizers],
        "metrics": metrics,
        "priorities": training.priorities,
    }


def on_ranks(count, folder, device, compiles, cases):
    """Starts a process for each rank. Returns what gives each one's results, by (case, compile)."""
    port = Address.parse("127.0.0.1:0").check_free().port
    arguments = [count, port, folder, device, ",".join(compiles), *cases]
    commands = [[sys.executable, __file__, *map(str, [n, *arguments])] for n in range(count)]
    processes = list(map(subprocess.Popen, commands))

    def results():
        try:
            assert [each.wait() for each in processes] == [0] * count
        finally:
            for each in processes:
                each.kill()
        return [torch.load(folder / f"{rank} of {count}") for rank in range(count)]

    return results


def make_chance_independent_of_the_ranks():
    def shuffled(rows):
        """Gives a lone rank the minibatches that two have together, each from its own half."""
        half = rows * ranks.count() // 2
        order = torch.arange(half) * 5 % half
        return order if ranks.count() == 2 else torch.stack([order, order + half], 1).flatten()

    torch.randperm = shuffled
    torch.randn_like = lambda like, **_: (like.detach() * 3).sin()


if __name__ == "__main__":
    rank, count, port, folder, device, compiles, *cases = sys.argv[1:]
    torch.set_num_threads(1)
    if compiles == "false":  # Runs of one execution are compared across numbers of ranks.
        make_chance_independent_of_the_ranks()
    place = LocalRank(int(rank), int(count), int(port))
    with ranks.joined("cpu", place if place.total > 1 else None):
        ways = compiles.split(",")
        results = {(case, way): trained(case, device, way) for case in cases for way in ways}
    torch.save(results, Path(folder, f"{rank} of {count}"))

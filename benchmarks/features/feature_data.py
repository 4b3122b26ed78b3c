"""Datasets, episodes, edits, snapshots and offline training, on steps of 17 + 6 floats."""

import itertools
import os
import pickle
import shutil
import sys
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from feature_envs import floats
from feature_rows import MILLPOND, SB3, Row, command, once, repeatedly
from feature_training import on_best_threads, trained
from stable_baselines3.common.buffers import ReplayBuffer

import millpond

EPISODE, LANES = 1000, 50
MINARI_WRITES = """
import sys, minari, numpy as np
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
random, ends = np.random.default_rng(0), np.arange(1000) == 999
obs, action = random.random((1001, 17), np.float32), random.random((1000, 6), np.float32)
episode = dict(observations=obs, actions=action, rewards=action[:, 0], terminations=ends)
storage = MinariStorage.new(sys.argv[1], Box(-1, 1, (17,)), Box(-1, 1, (6,)))
storage.update_episodes(EpisodeBuffer(**episode, truncations=ends) for _ in range(int(sys.argv[2])))
"""


class Steps:
    """The same steps in a table, and in Stable-Baselines3's buffer. Files are made on first use."""

    def __init__(self, count: int, folder: Path) -> None:
        self.count, self.folder = count, folder
        self.table = millpond.WindowTable("steps", count, window=4, device="cpu")
        self.buffer = ReplayBuffer(count, floats(17), floats(6), "cpu", n_envs=LANES)
        random = np.random.default_rng(0)
        obs = random.random((EPISODE + 1, LANES, 17), np.float32)
        action = random.random((EPISODE, LANES, 6), np.float32)
        ends = np.broadcast_to(np.arange(EPISODE)[:, None] == EPISODE - 1, (EPISODE, LANES))
        chunk = {"obs": obs[:-1], "next_obs": obs[1:], "action": action, "reward": action[..., 0]}
        for start in range(0, count // LANES, EPISODE):
            self.table.write(chunk | {"terminated": ends, "truncated": np.zeros_like(ends)})
            self.buffer.observations[start : start + EPISODE] = obs[:-1]
            self.buffer.next_observations[start : start + EPISODE] = obs[1:]
            self.buffer.actions[start : start + EPISODE] = action

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name

    def save(self) -> float:
        with millpond.Server([self.table], "127.0.0.1:0", out=self.fresh("server")) as server:
            return once(server.snapshot)

    def open(self) -> float:
        if not (self.folder / "server").exists():
            self.save()
        return once(lambda: millpond.open_snapshot(self.folder / "server"))

    def pickle(self) -> float:
        def dump() -> None:
            with (self.folder / "buffer.pkl").open("wb") as file:
                pickle.dump(self.buffer, file, pickle.HIGHEST_PROTOCOL)
                os.fsync(file.fileno())

        (self.folder / "buffer.pkl").unlink(missing_ok=True)
        return once(dump)

    def unpickle(self) -> float:
        if not (self.folder / "buffer.pkl").exists():
            self.pickle()
        with (self.folder / "buffer.pkl").open("rb") as file:
            return once(lambda: pickle.load(file))

    def episodes(self) -> float:
        return once(lambda: deque(self.table.episodes(), maxlen=0))

    def slices(self) -> float:
        names = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
        places = itertools.product(range(0, self.count // LANES, EPISODE), range(LANES))
        episodes = (
            [getattr(self.buffer, name)[start : start + EPISODE, lane].copy() for name in names]
            for start, lane in places
        )
        return once(lambda: deque(episodes, maxlen=0))

    def update_fields(self) -> float:
        keys = itertools.cycle([self.table.sample(256).info.key for _ in range(100)])
        new = {"action": np.zeros((256, 4, 6), np.float32)}
        return repeatedly(lambda: self.table.update_fields(next(keys), new))

    def assign(self) -> float:
        actions, new = self.buffer.actions.reshape(-1, 6), np.zeros((256, 4, 6), np.float32)
        starts = itertools.cycle(
            np.random.default_rng(0).integers(self.count // 2, size=(100, 256, 1))
        )
        return repeatedly(lambda: actions.__setitem__(next(starts) + np.arange(4) * LANES, new))

    def export(self) -> float:
        with millpond.Server([self.table], "127.0.0.1:0") as server:
            to = self.fresh("dataset")
            return command(*MILLPOND, "dataset", "export", "--server", server.address, "--to", to)

    def minari_writes(self) -> float:
        to = self.fresh("theirs")
        return command(sys.executable, "-c", MINARI_WRITES, to, self.count // EPISODE)

    def dataset(self) -> Path:
        if not (self.folder / "dataset").exists():
            self.export()
        return self.folder / "dataset"

    def load(self) -> float:
        return once(
            millpond.WindowTable("t", self.count, load=self.dataset(), device="cpu").describe
        )

    def minari_reads(self) -> float:
        import minari

        data = self.dataset() / "data"
        return once(lambda: deque(minari.MinariDataset(data).iterate_episodes(), maxlen=0))


def cloning(dataset: Path, width: int, size: int, compile: bool) -> float:
    config = {
        "run": {"actors": 0},
        "policy": {"hidden": [width, width], "activation": "relu"},
        "tables": {"windows": {"kind": "window", "load": str(dataset)}},
        "learners": {"main": {"algorithm": "bc", "batch_size": size}},
    }
    return trained(config, compile, {})


def plain_cloning(width: int, size: int) -> float:
    """Returns the seconds a step drawn of a loop over tensors, on its better number of threads."""
    nn, obs, action = torch.nn, torch.rand(10**6, 17), torch.rand(10**6, 6)
    hidden = nn.Linear(17, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    mean, log_std = nn.Sequential(*hidden, nn.Linear(width, 6)), nn.Parameter(torch.zeros(6))
    adam = torch.optim.Adam([*mean.parameters(), log_std], fused=True)

    def step() -> None:
        drawn = torch.randint(len(obs), (size,))
        normal = torch.distributions.Normal(mean(obs[drawn]), log_std.exp(), validate_args=False)
        adam.zero_grad()
        (-normal.log_prob(action[drawn]).sum(1).mean()).backward()
        adam.step()

    return on_best_threads(step, 0.5) / size


WORK = {
    "Snapshot saved": ("table", Steps.save, SB3, Steps.pickle),
    "Snapshot opened": ("table", Steps.open, SB3, Steps.unpickle),
    "`episodes`": ("table", Steps.episodes, "NumPy", Steps.slices),
    "`update_fields`": ("256 windows", Steps.update_fields, "NumPy", Steps.assign),
    "`dataset export`": ("command", Steps.export, "Minari", Steps.minari_writes),
    "Dataset loaded": ("table", Steps.load, "Minari", Steps.minari_reads),
}


def rows(folder: Path, compile: bool) -> Iterator[Row]:
    @cache
    def steps(millions: int) -> Steps:
        (own := folder / f"{millions}M").mkdir()
        return Steps(millions * 10**6, own)

    def timed(method: Any, millions: int) -> float:
        return float(method(steps(millions)))

    def offline(width: int, size: int) -> float:
        return cloning(steps(1).dataset(), width, size, compile)

    for width, size in ((64, 256), (512, 1024)):
        ours, theirs = partial(offline, width, size), partial(plain_cloning, width, size)
        yield Row(f"Offline `bc`, layers of {width}", "step", ours, "A loop in torch", theirs)
    for (name, (unit, our, peer, their)), millions in itertools.product(WORK.items(), (1, 10)):
        ours, theirs = partial(timed, our, millions), partial(timed, their, millions)
        yield Row(f"{name}, {millions}M steps", unit, ours, peer, theirs)

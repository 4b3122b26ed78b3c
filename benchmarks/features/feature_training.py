"""PPO on each kind of input. Both sides have the same lanes, network, batch and epochs."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import feature_envs
import gymnasium
import numpy as np
import torch
from feature_envs import ENVS
from feature_rows import SB3, Row, repeatedly
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import millpond

SECONDS = 3.0
EPOCHS, MINIBATCHES, LENGTH = 4, 4, 32


@dataclass(frozen=True)
class Case:
    env: str
    lanes: int
    hidden: tuple[int, ...] = (64, 64)
    lstm: int = 0
    workers: int = 0

    @property
    def is_mujoco(self) -> bool:
        return self.env.endswith("-v4")


CASES = {
    "CNN, 48 x 48 x 3": Case("Rgb48", 16, ()),
    "CNN, 4 x 84 x 84": Case("Stack84", 32, ()),
    "LSTM of 32": Case("Floats12", 16, (64,), lstm=32),
    "LSTM of 256": Case("Floats200", 128, (256,), lstm=256),
    "Dict of 3 entries": Case("Dict3", 16),
    "Dict of 20 entries": Case("Dict20", 128, (256, 256)),
    "Worker processes, 50 µs a step": Case("Quick", 8, workers=2),
    "Worker processes, 1 ms a step": Case("Slow", 16, workers=2),
    "MuJoCo, Swimmer": Case("Swimmer-v4", 16),
    "MuJoCo, Humanoid": Case("Humanoid-v4", 64, (256, 256)),
    "PettingZoo, 2 agents": Case("Spread2", 8),
    "PettingZoo, 8 agents": Case("Spread8", 16),
}


class Stopwatch:
    """Times the steps from the end of a first update until `SECONDS` have passed."""

    def __init__(self) -> None:
        self._marks: list[tuple[float, int]] = []

    def goes_on(self, steps: int, now: float) -> bool:
        self._marks.append((now, steps))
        return len(self._marks) < 3 or now - self._marks[0][0] < SECONDS

    def seconds_a_step(self) -> float:
        seconds, steps = np.subtract(self._marks[-1], self._marks[0])
        return float(seconds / steps)


def trained(config: Any, compile: bool, keys: dict[str, Any]) -> float:
    """Returns the seconds a step of a Millpond run."""
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        millpond.train(
            config,
            steps=10**9,
            overrides=keys | {"actor.compile": compile, "learners.main.compile": compile},
            plugins=[feature_envs.__file__],
            out=out,
            progress=False,
            callback=lambda line: watch.goes_on(line["env_steps"], line["wall_seconds"]),
        )
    return watch.seconds_a_step()


def with_millpond(case: Case, compile: bool) -> float:
    agents = int(case.env.removeprefix("Spread")) if case.env.startswith("Spread") else 1
    size = case.lanes * agents * LENGTH
    config: dict[str, Any] = {
        "env": {"id": case.env, "lanes": case.lanes},
        "actor": {"chunk_length": LENGTH},
        "policy": {"hidden": list(case.hidden)},
        "tables": {"paths": {"kind": "path", "max_lag": 1}},
        "learners": {
            "main": {"batch_size": size, "minibatch_size": size // MINIBATCHES, "epochs": EPOCHS}
        },
    }
    if case.is_mujoco:
        config["env"]["backend"] = "envpool"
    if case.lstm:
        config["policy"] |= {"core": "lstm", "core_size": case.lstm}
    if case.workers:
        config["actor"] |= {"runner": "processes", "workers": case.workers}
    return trained(config, compile, {})


class BatchedVecEnv(DummyVecEnv):
    """Gives Stable-Baselines3 an EnvPool, or the agents of PettingZoo games, as its lanes."""

    def __init__(self, case: Case) -> None:
        self._games = [] if case.is_mujoco else [ENVS[case.env]() for _ in range(case.lanes)]
        env: gymnasium.Env[Any, Any] = gymnasium.Env()
        if case.is_mujoco:
            import envpool

            self._pool = envpool.make_gymnasium(case.env, num_envs=case.lanes)
            env.observation_space = self._pool.observation_space
            env.action_space = self._pool.action_space
            self.num_envs = case.lanes
        else:
            game = self._games[0]
            env.observation_space = game.observation_space(game.possible_agents[0])
            env.action_space = game.action_space(game.possible_agents[0])
        super().__init__([lambda: env])
        self.num_envs = case.lanes * (len(game.possible_agents) if self._games else 1)

    def reset(self) -> Any:
        if not self._games:
            return self._pool.reset()[0]
        return np.array([obs for game in self._games for obs in game.reset()[0].values()])

    def step_wait(self) -> Any:
        infos: list[dict[str, Any]] = [{}] * self.num_envs
        if not self._games:
            obs, reward, terminated, truncated, _ = self._pool.step(self.actions)
            return obs, reward, terminated | truncated, infos
        lanes = []
        for game, actions in zip(
            self._games, np.split(self.actions, len(self._games)), strict=True
        ):
            obs, reward, *_ = game.step(dict(zip(game.agents, actions, strict=True)))
            if ended := not game.agents:
                obs = game.reset()[0]
            lanes += [(obs[agent], reward[agent], ended) for agent in obs]
        return *map(np.array, zip(*lanes, strict=True)), infos


def on_best_threads(work: Callable[[], object], seconds: float) -> float:
    """Returns the mean time of a call, with the better of one thread and two."""
    times = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times.append(repeatedly(work, seconds))
    return min(times)


def with_sb3(case: Case) -> float:
    """Returns the seconds a step of Stable-Baselines3's PPO."""
    torch.distributions.Distribution.set_default_validate_args(False)
    env: Any
    if case.is_mujoco or case.env.startswith("Spread"):
        env = BatchedVecEnv(case)
    elif case.workers:
        env = SubprocVecEnv([ENVS[case.env]] * case.lanes, start_method="fork")
    else:
        env = DummyVecEnv([ENVS[case.env]] * case.lanes)
    network: dict[str, Any] = {"net_arch": list(case.hidden), "optimizer_kwargs": {"fused": True}}
    kind: Any = PPO
    policy = "MlpPolicy" if case.hidden else "CnnPolicy"
    if case.env.startswith("Dict"):
        policy = "MultiInputPolicy"
    if case.lstm:  # As in Millpond, the actor and the critic share one LSTM.
        kind, policy = RecurrentPPO, "MlpLstmPolicy"
        network |= {"lstm_hidden_size": case.lstm, "shared_lstm": True, "enable_critic_lstm": False}
    size = env.num_envs * LENGTH
    options = {"n_steps": LENGTH, "batch_size": size // MINIBATCHES, "n_epochs": EPOCHS}
    model = kind(policy, env, policy_kwargs=network, device="cpu", **options)
    update = partial(model.learn, size, log_interval=None, reset_num_timesteps=False)
    seconds: float = on_best_threads(update, SECONDS / 2) / size
    env.close()
    return seconds


def random_moves(name: str) -> float:
    """Returns the seconds a move of a game alone."""
    game, random = ENVS[name](), np.random.default_rng(0)
    game.reset()

    def move() -> None:
        obs, _, terminated, truncated, _ = game.last()
        if terminated or truncated:
            game.reset()
            obs = game.last()[0]
        allowed = np.flatnonzero(obs["action_mask"])
        game.step(allowed[int(random.random() * len(allowed))])

    return repeatedly(move)


def rows(folder: Path, compile: bool) -> Iterator[Row]:
    for name, case in CASES.items():
        peer = "sb3-contrib" if case.lstm else SB3
        yield Row(
            name, "step", partial(with_millpond, case, compile), peer, partial(with_sb3, case)
        )
    for game in ("TicTacToe", "ConnectFour"):
        # With no pool, every move is a step that is trained on.
        ours = partial(trained, "self-play", compile, {"env.id": game, "self_play.past": 0})
        yield Row(f"Self-play, {game}", "move", ours, "The game alone", partial(random_moves, game))

"""Plays whole games with a saved policy, to measure its returns or to film it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from millpond_actor.deployment_checks import outside_state
from millpond_actor.driver import Driver, call_env
from millpond_actor.environments import open_vector, steps_as_a_whole
from millpond_actor.heartbeat import Heartbeat
from millpond_actor.settings import MAX_EVALUATED_STEPS, ActorSettings, EnvSettings
from millpond_actor.vectors.base import Vector, games_over, raw_rewards, real_lanes
from millpond_actor.vectors.info_log import means
from millpond_actor.vectors.seeds import first_evaluation_seed
from millpond_actor.video import check_target, save_video
from millpond_core.data.arrays import Array
from millpond_core.data.seeding import seed_globals
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy
from millpond_core.policies.spaces import Spaces
from millpond_core.system.run_info import Environment

log = logging.getLogger("millpond")

_LONG_EPISODE_STEPS = 5000  # After this many, a warning says why there is no result yet.
_MOST_VIDEO_BYTES = 2 << 30


class _Episode(NamedTuple):
    score: float
    length: int
    was_cut: bool


@dataclass(frozen=True)
class Player:
    """A policy, and the way in which it is to play.

    Attributes:
        policy: A policy on the CPU, in evaluation mode.
        env: The environment. All of its lanes are stepped, as in training.
        actor: Names the runner.
        seed: Decides the episodes, and the policy's draws.
        deterministic: Whether the policy takes its best action instead of exploring.
        max_steps: An episode that has taken this many steps is cut.
        heartbeat: Calls into the environment go inside it.
    """

    policy: Policy
    env: EnvSettings
    actor: ActorSettings
    seed: int
    deterministic: bool
    max_steps: int = MAX_EVALUATED_STEPS
    heartbeat: Heartbeat = field(default_factory=Heartbeat)

    def evaluate(self, episodes: int, trained_in: Environment | None = None) -> dict[str, Any]:
        """Plays episodes, and returns statistics of their returns and lengths.

        A warning is logged if the environment is not the one that the policy was `trained_in`.

        Raises:
            ConfigError: The environment's spaces are not the policy's.
        """
        with self.opened() as vector:
            if trained_in:
                _warn_of_changes(vector, trained_in)
            return self.play(vector, episodes)

    def play(self, vector: Vector, games: int) -> dict[str, Any]:
        """Does what `evaluate` does, in a vector from `opened`.

        In a multi-agent game, each agent's episode counts in the statistics.
        """
        seed_globals(self.seed)
        played: list[_Episode] = []
        seed: int | None = first_evaluation_seed(self.seed)
        # A lane whose episode was cut cannot start another until the whole vector is reset.
        while games:
            driver = Driver(vector, self.policy, torch.device("cpu"), seed, self.heartbeat)
            games -= self._play(driver, _quotas(games, vector.lanes // vector.agents), played)
            seed = None
        for warning in vector.info_log.describe_missing():
            log.warning("%s", warning)
        returns, lengths, cuts = zip(*played, strict=True)
        if any(cuts):
            log.warning(
                "%d of %d episodes had not ended after %s steps, and were cut there; "
                "--max-steps sets that limit",
                *(sum(cuts), len(cuts), f"{self.max_steps:,}"),
            )
        return {
            "episodes": len(returns),
            "mean_return": float(np.mean(returns)),
            "std_return": float(np.std(returns)),
            "min_return": min(returns),
            "max_return": max(returns),
            "mean_length": float(np.mean(lengths)),
            "cut_episodes": sum(cuts),
            "info": means(vector.info_log.take()),
        }

    def film(self, path: Path) -> None:
        """Saves one episode as a video at `path`, with a frame from before each action."""
        check_target(path)
        env = self.env
        if not steps_as_a_whole(env):
            env = env.model_copy(update={"lanes": 1})
        frames = []
        ticks = []
        with replace(self, env=env, actor=ActorSettings()).opened(to_render=True) as vector:
            seed = first_evaluation_seed(self.seed)
            driver = Driver(vector, self.policy, torch.device("cpu"), seed)
            while True:
                frames.append(vector.render())
                step = driver.move(self.deterministic).step
                ticks.append(int(step.info["ticks"][0]) if "ticks" in step.info else 1)
                if vector.finished_games(step)[0]:
                    break
                if len(frames) >= min(self.max_steps, _MOST_VIDEO_BYTES // frames[0].nbytes):
                    log.warning("the video stops after %d steps of its episode", len(frames))
                    break
        save_video(path, frames, ticks)

    @contextmanager
    def opened(self, to_render: bool = False) -> Iterator[Vector]:
        """Yields a vector of the environment, or raises `ConfigError` if it does not suit."""
        env = self.env
        seed_globals(self.seed)

        def make() -> Vector:
            return open_vector(env, self.actor, to_render, seed=self.seed)

        with call_env(self.heartbeat, make) as vector:
            trained_on = Spaces(self.policy.observation_space, self.policy.action_space)
            if not vector.spaces.match(trained_on):
                raise ConfigError(
                    f'the policy is for {trained_on}, but "{env.id}" has {vector.spaces}'
                )
            if fault := outside_state(vector).observations:
                log.warning("%s", fault)
            yield vector

    def _play(self, driver: Driver, quotas: Array, played: list[_Episode]) -> int:
        """Has each copy of the environment play its quota of games, or stop at one that is cut.

        Their episodes are added to `played`. Returns how many games that was.
        """
        vector = driver.vector
        score = np.zeros(vector.lanes)
        length = np.zeros(vector.lanes, int)
        games = 0
        has_warned = False
        while quotas.any():
            step = driver.move(self.deterministic).step
            counted = np.repeat(quotas > 0, vector.agents)
            score += raw_rewards(step)
            length += real_lanes(step) & counted
            over = games_over(step)
            vector.info_log.count(over, counted)
            is_cut = (~over & (length >= self.max_steps)).reshape(-1, vector.agents).any(axis=1)
            cut = np.repeat(is_cut, vector.agents) & ~over & (length > 0)
            for lane in np.flatnonzero((over | cut) & counted):
                played.append(_Episode(float(score[lane]), int(length[lane]), bool(cut[lane])))
            has_ended = (vector.finished_games(step) | is_cut) & (quotas > 0)
            games += int(has_ended.sum())
            quotas = np.where(is_cut, 0, quotas - has_ended)
            score[over] = 0
            length[over | cut] = 0
            if not has_warned and length.max() >= _LONG_EPISODE_STEPS:
                has_warned = True
                log.warning(
                    "an episode has taken %s steps, and will be cut at %s (--max-steps)",
                    *(f"{_LONG_EPISODE_STEPS:,}", f"{self.max_steps:,}"),
                )
        return games


def _quotas(episodes: int, lanes: int) -> Array:
    """Gives each lane a fixed number of episodes, as the first to end would be the short ones."""
    playing = min(episodes, lanes)
    quotas = np.zeros(lanes, int)
    quotas[:playing] = (episodes + np.arange(playing)) // playing
    return quotas


def _warn_of_changes(vector: Vector, trained_in: Environment) -> None:
    for part in ("version", "config_hash"):
        then = getattr(trained_in, part)
        now = getattr(vector.identity, part)
        if now != then:
            log.warning("the environment's %s was %r, and is now %r", part, then, now)

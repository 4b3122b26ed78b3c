"""Plays whole games with a saved policy, to measure its returns or to film it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from millpond_actor.driver import Driver, call_env
from millpond_actor.environments import open_vector, steps_as_a_whole
from millpond_actor.heartbeat import Heartbeat
from millpond_actor.settings import MAX_EVALUATED_STEPS, ActorSettings, EnvSettings
from millpond_actor.simulator_checks import check_obs_statistics
from millpond_actor.vectors.base import Flags, Vector, games_over, raw_rewards, real_lanes
from millpond_actor.vectors.info_log import means
from millpond_actor.vectors.seeds import first_evaluation_seed
from millpond_actor.video import check_target, save_video
from millpond_core.data.seeding import seed_globals
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy
from millpond_core.policies.spaces import Spaces
from millpond_core.system.run_info import Environment

log = logging.getLogger("millpond")

_LONG_EPISODE_STEPS = 5000  # After this many, a warning says why there is no result yet.
_MOST_VIDEO_BYTES = 2 << 30
# A run may turn these off to keep its fields, but scores are always of whole games, with fractions.
_WHATEVER_THE_RUN_RECORDS = dict.fromkeys(
    ("whole_games", "see_into_vectors", "ints_as_floats"), True
)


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
        played: list[_Episode] = []
        copies = vector.lanes // vector.agents
        # The whole vector is reset for each round. If a lane went on to its next game by itself,
        # that game's seed would depend on when the policy had ended the others.
        for first in range(0, games, copies):
            seed = first_evaluation_seed(self.seed) + first * vector.agents
            seed_globals(seed)
            driver = Driver(vector, self.policy, torch.device("cpu"), seed, self.heartbeat)
            played += self._play_round(driver, np.arange(copies) < games - first)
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
            "min_return": float(np.min(returns)),
            "max_return": float(np.max(returns)),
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
        env = self.env.model_copy(update=_WHATEVER_THE_RUN_RECORDS)
        # A simulator that cannot be reset plays its first round as it is made.
        seed_globals(first_evaluation_seed(self.seed))

        def make() -> Vector:
            return open_vector(env, self.actor, to_render, to_record=True, seed=self.seed)

        with call_env(self.heartbeat, make) as vector:
            trained_on = Spaces(self.policy.observation_space, self.policy.action_space)
            if not vector.spaces.match(trained_on):
                raise ConfigError(
                    f'the policy is for {trained_on}, but "{env.id}" has {vector.spaces}'
                )
            check_obs_statistics(vector, is_allowed=True, warn=log.warning)
            yield vector

    def _play_round(self, driver: Driver, playing: Flags) -> list[_Episode]:
        """Has each copy of the environment that is `playing` finish one game, or be cut."""
        vector = driver.vector
        score = np.zeros(vector.lanes)
        length = np.zeros(vector.lanes, int)
        played = []
        has_warned = False
        while playing.any():
            step = driver.move(self.deterministic).step
            counted = np.repeat(playing, vector.agents)
            score += raw_rewards(step)
            length += real_lanes(step) & counted
            over = games_over(step)
            vector.info_log.count(over, counted)
            is_cut = (~over & (length >= self.max_steps)).reshape(-1, vector.agents).any(axis=1)
            cut = np.repeat(is_cut, vector.agents) & ~over & (length > 0)
            for lane in np.flatnonzero((over | cut) & counted):
                played.append(_Episode(float(score[lane]), int(length[lane]), bool(cut[lane])))
            playing = playing & ~(vector.finished_games(step) | is_cut)
            score[over] = 0
            length[over | cut] = 0
            if not has_warned and length.max() >= _LONG_EPISODE_STEPS:
                has_warned = True
                log.warning(
                    "an episode has taken %s steps, and will be cut at %s (--max-steps)",
                    *(f"{_LONG_EPISODE_STEPS:,}", f"{self.max_steps:,}"),
                )
        return played


def _warn_of_changes(vector: Vector, trained_in: Environment) -> None:
    for part in ("version", "config_hash"):
        then = getattr(trained_in, part)
        now = getattr(vector.identity, part)
        if now != then:
            log.warning("the environment's %s was %r, and is now %r", part, then, now)

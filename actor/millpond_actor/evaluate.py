"""Plays whole games with a saved policy, to measure its returns or to film it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from millpond_actor.checks.simulator import check_obs_statistics
from millpond_actor.environments import open_vector, steps_as_a_whole
from millpond_actor.games.evaluation import Company
from millpond_actor.games.match import Match
from millpond_actor.games.players import FixedPlayer, Opponents
from millpond_actor.games.seating import as_a_game
from millpond_actor.heartbeat import Heartbeat
from millpond_actor.settings import MAX_EVALUATED_STEPS, ActorSettings, EnvSettings
from millpond_actor.stepping.driver import Driver, call_env
from millpond_actor.vectors.base import Flags, Step, Vector, games_over, raw_rewards, real_lanes
from millpond_actor.vectors.info_log import means
from millpond_actor.vectors.multi_agent import MultiAgentVector
from millpond_actor.vectors.seeds import first_evaluation_seed
from millpond_actor.video import check_target, save_video
from millpond_core.data.seeding import seed_globals
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy
from millpond_core.policies.spaces.supported import Spaces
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


class _Round(NamedTuple):
    """One game in each copy of the environment.

    Attributes:
        move: Takes a step. It also returns the outcome of each game against an opponent that ends.
        lanes: Those that the policy plays.
    """

    move: Callable[[], tuple[Step, dict[int, int]]]
    lanes: Flags


@dataclass(frozen=True)
class Contestant:
    """A policy, and the way in which it is to play.

    Attributes:
        policy: A policy on the CPU, in evaluation mode.
        env: The environment. All of its lanes are stepped, as in training.
        actor: Names the runner.
        seed: Decides the episodes, and the policy's draws.
        deterministic: Whether the policy takes its best action instead of exploring.
        max_steps: An episode that has taken this many steps is cut.
        heartbeat: Calls into the environment go inside it.
        company: Who else plays, in a game of several agents.
    """

    policy: Policy
    env: EnvSettings
    actor: ActorSettings
    seed: int
    deterministic: bool
    max_steps: int = MAX_EVALUATED_STEPS
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    company: Company = field(default_factory=Company)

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

        In a multi-agent game, each episode of the policy's agents counts in the statistics.
        """
        played: list[_Episode] = []
        outcomes: list[int] = []
        copies = vector.lanes // vector.agents
        # The whole vector is reset for each round. If a lane went on to its next game by itself,
        # that game's seed would depend on when the policy had ended the others.
        for first in range(0, games, copies):
            seed = first_evaluation_seed(self.seed) + first * vector.agents
            seed_globals(seed)
            playing = np.arange(copies) < games - first
            played += self._play_round(vector, self._round(vector, seed, first), playing, outcomes)
        for warning in vector.info_log.describe_missing():
            log.warning("%s", warning)
        wins, losses = outcomes.count(1), outcomes.count(-1)
        tally = {"wins": wins, "draws": games - wins - losses, "losses": losses}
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
            **(tally if self.company.against else {}),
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
            move = self._round(vector, seed, first_game=0).move
            while True:
                frames.append(vector.render())
                step = move()[0]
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
            spaces, company = vector.spaces, self.company
            if company.against:
                as_a_game(vector, "an opponent")
            if isinstance(vector, MultiAgentVector):
                spaces = company.seating(vector).spaces_of(company.own)
            if not spaces.match(trained_on):
                raise ConfigError(f'the policy is for {trained_on}, but "{env.id}" has {spaces}')
            check_obs_statistics(vector, is_allowed=True, warn=log.warning)
            yield vector

    def _round(self, vector: Vector, seed: int, first_game: int) -> _Round:
        """Resets the vector. Its games are those of the evaluation from `first_game` on."""
        if not isinstance(vector, MultiAgentVector):
            driver = Driver(vector, self.policy, torch.device("cpu"), seed, self.heartbeat)
            every_lane = np.ones(vector.lanes, bool)
            return _Round(lambda: (driver.move(self.deterministic).step, {}), every_lane)
        company, seating = self.company, self.company.seating(vector)
        own = FixedPlayer(self.policy, vector.lanes, self.deterministic)
        others = Opponents(vector, seed, company.policy_of, self.heartbeat)
        lineups = [
            company.line_up(seating, own, others, first_game + game)
            for game in range(vector.lanes // vector.agents)
        ]
        match = Match(vector, lineups.__getitem__, seed, self.heartbeat)
        return _Round(
            lambda: (match.move(), {game: outcome for game, _, outcome in match.outcomes}),
            np.array([player is own for lineup in lineups for player in lineup.players]),
        )

    def _play_round(
        self, vector: Vector, round: _Round, playing: Flags, outcomes: list[int]
    ) -> list[_Episode]:
        """Has each copy of the environment that is `playing` finish one game, or be cut.

        The outcomes of those games are added to `outcomes`.
        """
        score = np.zeros(vector.lanes)
        length = np.zeros(vector.lanes, int)
        played = []
        has_warned = False
        while playing.any():
            step, ended = round.move()
            outcomes += [outcome for game, outcome in ended.items() if playing[game]]
            counted = np.repeat(playing, vector.agents) & round.lanes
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

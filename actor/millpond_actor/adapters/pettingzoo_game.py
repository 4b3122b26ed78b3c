"""A PettingZoo `ParallelEnv` as the lanes of its agents. PettingZoo itself is never imported."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from millpond_actor.adapters.gymnasium_env import (
    kept_info,
    stated_version_and_hash,
)
from millpond_actor.adapters.meters import GameMeter, insert_meter
from millpond_actor.adapters.observations import ObservationWriter
from millpond_actor.adapters.wrappers import traits_of
from millpond_actor.vectors.info import RAW_REWARD
from millpond_actor.vectors.lanes import Description
from millpond_actor.vectors.multi_agent import AgentsStep
from millpond_actor.vectors.shared_arrays import SharedArrays
from millpond_core.data.tree import nest
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.entries import to_env
from millpond_core.policies.spaces import Spaces


def is_game(env: object) -> bool:
    """Tells whether an environment is PettingZoo's."""
    return hasattr(env, "possible_agents") or inspect.ismethod(getattr(env, "action_space", None))


class ParallelGame:
    """One game, with a row of the shared arrays for each of its `possible_agents`, in their order.

    It has the methods of `Lane` that `MultiAgentVector` calls.

    Args:
        env: The game.
        info_keys: The keys of an agent's info whose values are passed on.
        drop_obs: The entries of the observation to leave out.

    Raises:
        ConfigError: Its agents take turns, are not known beforehand, or have different spaces.
    """

    def __init__(self, env: Any, info_keys: frozenset[str], drop_obs: Sequence[str] = ()) -> None:
        if hasattr(env, "agent_iter"):
            raise ConfigError(
                "this PettingZoo game has its agents take turns, but Millpond needs a ParallelEnv: "
                "register the game's parallel_env"
            )
        self._env = env
        self._info_keys = info_keys
        self._agents = list(getattr(env, "possible_agents", ()))
        if not self._agents:
            raise ConfigError(
                "this PettingZoo game has no possible_agents, but each agent needs a lane of its "
                "own: list there all that may play, and use their names again for those that join"
            )
        self._meter: GameMeter | None = insert_meter(env, GameMeter)
        observation_space = self._shared_space("observation", env.observation_space)
        self._action_space = self._shared_space("action", env.action_space)
        self._observations = ObservationWriter(observation_space, drop_obs)
        self._playing: list[Any] = []

    def describe(self) -> Description:
        version, config_hash = stated_version_and_hash(lambda name: getattr(self._env, name, None))
        renders = getattr(self._env, "render_mode", None) == "rgb_array"
        return Description(
            spaces=Spaces(self._observations.space, self._action_space).to_json(),
            version=version,
            config_hash=config_hash,
            abilities=frozenset({"render"} if renders else ()),
            traits=traits_of(self._env, wraps_rewards=self._meter is not None),
            agents=len(self._agents),
        )

    def attach(self, arrays: SharedArrays, row: int) -> None:
        """`row` is the number of this game."""
        first = row * len(self._agents)
        self._rows = {agent: first + number for number, agent in enumerate(self._agents)}
        self._actions = arrays.actions
        self._outcomes: Any = arrays.outcomes
        self._observations.arrays = arrays.obs

    def reset(self, seed: int, options: dict[str, Any]) -> list[bool]:
        """Starts a game, and returns which of the agents play in it from the start."""
        result = self._env.reset(seed=seed, options=copy.deepcopy(options) if options else None)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise MillpondError("reset() must return (observations, infos)")
        if self._meter:
            self._meter.take_scores()  # A wrapper's reset may have taken steps.
        self._playing = []
        self._admit(self._env.agents, result[0])
        if not self._playing:
            raise MillpondError("reset() left the game with no agents")
        return self._flags()

    def step(self) -> AgentsStep:
        actions = {agent: self._action_of(agent) for agent in self._playing}
        result = self._env.step(actions)
        if not (isinstance(result, tuple) and len(result) == 5):
            raise MillpondError(
                "step() must return (observations, rewards, terminations, truncations, infos)"
            )
        obs, rewards, terminations, truncations, infos = result
        remaining = set(self._env.agents)
        self._playing = []
        lacks_final_obs = False
        for agent in actions:
            if agent not in rewards:
                raise MillpondError(f"step() gave no reward to {agent!r}, which acted")
            terminated = bool(terminations.get(agent))
            # An agent that leaves with neither flag is taken to have been cut short.
            truncated = bool(truncations.get(agent)) or not (terminated or agent in remaining)
            if agent in obs:
                self._observations.write(obs[agent], self._rows[agent])
            elif not (terminated or truncated):
                raise MillpondError(f"step() gave no observation to {agent!r}, which plays on")
            elif not terminated:
                lacks_final_obs = True
            outcome = float(rewards[agent]), 0, 1, terminated, truncated, 0
            self._outcomes[self._rows[agent]] = outcome
            if not (terminated or truncated):
                self._playing.append(agent)
        done = {agent for agent in remaining if terminations.get(agent) or truncations.get(agent)}
        self._admit(remaining - done - actions.keys(), obs)
        infos = {agent: infos.get(agent, {}) for agent in self._agents}
        if self._meter:
            scores = self._meter.take_scores()
            infos = {agent: {RAW_REWARD: scores[agent], **info} for agent, info in infos.items()}
        kept = [kept_info(info, self._info_keys) for info in infos.values()]
        return AgentsStep(self._flags(), kept, lacks_final_obs)

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _admit(self, agents: Any, obs: Mapping[Any, Any]) -> None:
        """Lets agents start to play, with their first observations."""
        for agent in agents:
            if agent not in self._rows:
                raise MillpondError(f"{agent!r} is in agents, but not in possible_agents")
            if agent not in obs:
                raise MillpondError(
                    f"{agent!r} has joined the game with no observation: an agent whose episode "
                    "has ended must leave `agents`"
                )
            self._observations.write(obs[agent], self._rows[agent])
        self._playing = sorted({*self._playing, *agents}, key=self._rows.__getitem__)

    def _action_of(self, agent: Any) -> Any:
        row = self._rows[agent]
        action = nest({path: column[row] for path, column in self._actions.items()})
        return to_env(self._action_space, action)

    def _flags(self) -> list[bool]:
        playing = set(self._playing)
        return [agent in playing for agent in self._agents]

    def _shared_space(self, noun: str, space_of: Callable[[Any], Any]) -> Any:
        first, *others = self._agents
        for agent in others:
            if space_of(agent) != space_of(first):
                raise ConfigError(
                    f'agents "{first}" and "{agent}" have different {noun} spaces, '
                    f"{space_of(first)} and {space_of(agent)}, but all agents share one policy: "
                    f"give them one space, as SuperSuit's padding wrappers do"
                )
        return space_of(first)

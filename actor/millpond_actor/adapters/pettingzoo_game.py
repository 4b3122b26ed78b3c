"""A PettingZoo game as the lanes of its agents. PettingZoo itself is never imported."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from millpond_actor.adapters.agent_views import AgentView, joint_spaces, lacks_a_mask
from millpond_actor.adapters.gymnasium_env import kept_info, stated_version_and_hash
from millpond_actor.adapters.meters import GameMeter, insert_meter
from millpond_actor.adapters.wrappers import traits_of
from millpond_actor.settings import EnvSettings
from millpond_actor.vectors.info import RAW_REWARD
from millpond_actor.vectors.lanes import LaneDescription
from millpond_actor.vectors.multi_agent import AgentsStep
from millpond_actor.vectors.shared_arrays import SharedArrays
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.settings import ACTION_MASK


def is_game(env: object) -> bool:
    """Tells whether an environment is PettingZoo's."""
    return hasattr(env, "possible_agents") or inspect.ismethod(getattr(env, "action_space", None))


class Game(ABC):
    """One game, with a row of the shared arrays for each of its `possible_agents`, in their order.

    It has the methods of `Lane` that `MultiAgentVector` calls. It keeps each agent's step open from
    one turn to the next, and a subclass tells it what happens in between.

    Args:
        env: The game.
        info_keys: The keys of an agent's info whose values are passed on.
        settings: The config's [env] section.

    Raises:
        ConfigError: Its agents are not known beforehand.
    """

    def __init__(self, env: Any, info_keys: frozenset[str], settings: EnvSettings) -> None:
        self._env = env
        self._info_keys = info_keys
        agents = list(getattr(env, "possible_agents", ()))
        if not agents:
            raise ConfigError(
                "this PettingZoo game has no possible_agents, but each agent needs a lane of its "
                "own: list there all that may play, and use their names again for those that join"
            )
        self._meter: GameMeter | None = insert_meter(env, GameMeter)
        # Only a game that has started shows where its masks are.
        could_have = settings.masks_from_info and any(lacks_a_mask(env, each) for each in agents)
        infos = self._restart(0, settings.options)[1].values() if could_have else ()
        masks = any(isinstance(info, Mapping) and ACTION_MASK in info for info in infos)
        self._views = {each: AgentView(env, each, settings.drop_obs, masks) for each in agents}
        self._spaces, self._agents = joint_spaces(self._views)

    def describe(self) -> LaneDescription:
        version, config_hash = stated_version_and_hash(lambda name: getattr(self._env, name, None))
        renders = getattr(self._env, "render_mode", None) == "rgb_array"
        return LaneDescription(
            spaces=self._spaces.to_json(),
            version=version,
            config_hash=config_hash,
            abilities=frozenset({"render"} if renders else ()),
            traits=traits_of(self._env, wraps_rewards=self._meter is not None),
            agents=self._agents,
        )

    def attach(self, arrays: SharedArrays, row: int) -> None:
        """`row` is the number of this game."""
        self._outcomes: Any = arrays.outcomes
        for number, view in enumerate(self._views.values()):
            view.attach(arrays, self._agents[number].key, row * len(self._views) + number)

    def reset(self, seed: int, options: dict[str, Any]) -> list[bool]:
        """Starts a game, and returns which of the agents act first."""
        obs, infos = self._restart(seed, options)
        if self._meter:
            self._meter.take_scores()  # A wrapper's reset may have taken steps.
        self._in_a_step: dict[Any, float] = {}  # Each has its rewards since its turn.
        # These are the game's own rewards: since an agent's last step ended, and in all.
        self._unreported: defaultdict[Any, Any] = defaultdict(int)
        self._scores = dict.fromkeys(self._views, 0.0)
        self._metered: defaultdict[Any, float] = defaultdict(float)
        self._forget_last_move()
        self._begin(obs, infos)
        if not self._acting:
            raise MillpondError("reset() left the game with no agents")
        return [agent in self._acting for agent in self._views]

    def step(self) -> AgentsStep:
        acted = self._acting
        self._forget_last_move()
        is_over = self._move(acted)
        return AgentsStep(
            acting=[agent in self._acting for agent in self._views],
            stepped=[agent in self._stepped for agent in self._views],
            infos=[self._infos.get(agent, {RAW_REWARD: 0}) for agent in self._views],
            scores=[*self._scores.values()],
            is_over=is_over,
            lacks_final_obs=self._lacks_final_obs,
        )

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    @abstractmethod
    def _restart(self, seed: int, options: dict[str, Any]) -> tuple[Any, Mapping[Any, Any]]:
        """Resets the game. Returns what `_begin` needs of the observations, and the infos."""

    @abstractmethod
    def _begin(self, obs: Any, infos: Mapping[Any, Any]) -> None:
        """Gives the first turn."""

    @abstractmethod
    def _move(self, acted: set[Any]) -> bool:
        """Takes the actions of these agents, and gives the next turn. Says if the game is over."""

    def _forget_last_move(self) -> None:
        self._acting: set[Any] = set()
        self._stepped: set[Any] = set()
        self._infos: dict[Any, dict[str, Any]] = {}
        self._lacks_final_obs = False

    def _view_of(self, agent: Any) -> AgentView:
        if agent not in self._views:
            raise MillpondError(f"{agent!r} is in agents, but not in possible_agents")
        return self._views[agent]

    def _earn(self, agent: Any, reward: Any, info: Mapping[str, Any]) -> None:
        """Counts a reward. One from before the agent's first turn is only part of its return."""
        own = float(reward)
        if agent in self._in_a_step:
            self._in_a_step[agent] += own
        if self._meter:
            for each, score in self._meter.take_scores().items():
                self._metered[each] += score
            own = self._metered.pop(agent, 0.0)
        own = info.get(RAW_REWARD, own)
        self._unreported[agent] += own
        self._scores[agent] += own

    def _give_turn(self, agent: Any, info: Mapping[str, Any]) -> None:
        if agent in self._in_a_step:
            self._report(agent, info, terminated=False, truncated=False)
        self._in_a_step[agent] = 0.0
        self._acting.add(agent)

    def _report(
        self, agent: Any, info: Mapping[str, Any], terminated: bool, truncated: bool
    ) -> None:
        """Ends an agent's step. Its episode may also end before it has had one."""
        if agent in self._in_a_step:
            self._stepped.add(agent)
        reward = self._in_a_step.pop(agent, 0.0)
        self._outcomes[self._views[agent].row] = reward, 0, 1, terminated, truncated, 0
        own = self._unreported.pop(agent, 0.0)
        self._infos[agent] = kept_info(info, self._info_keys) | {RAW_REWARD: own}


class ParallelGame(Game):
    """A `ParallelEnv`. An agent whose mask allows nothing is waiting for its turn."""

    def _restart(self, seed: int, options: dict[str, Any]) -> tuple[Any, Mapping[Any, Any]]:
        result = self._env.reset(seed=seed, options=copy.deepcopy(options) if options else None)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise MillpondError("reset() must return (observations, infos)")
        return result

    def _begin(self, obs: Any, infos: Mapping[Any, Any]) -> None:
        self._playing: list[Any] = []
        self._admit(self._env.agents, obs, infos)

    def _move(self, acted: set[Any]) -> bool:
        actions = {agent: self._views[agent].action() for agent in self._playing}
        result = self._env.step(actions)
        if not (isinstance(result, tuple) and len(result) == 5):
            raise MillpondError(
                "step() must return (observations, rewards, terminations, truncations, infos)"
            )
        obs, rewards, terminations, truncations, infos = result
        remaining = set(self._env.agents)
        self._playing = []
        for agent in actions:
            if agent in acted and agent not in rewards:
                raise MillpondError(f"step() gave no reward to {agent!r}, which acted")
            info = infos.get(agent, {})
            self._earn(agent, rewards.get(agent, 0), info)
            terminated = bool(terminations.get(agent))
            # An agent that leaves with neither flag is taken to have been cut short.
            truncated = bool(truncations.get(agent)) or not (terminated or agent in remaining)
            if agent in obs:
                self._views[agent].write(obs[agent], info)
            elif not (terminated or truncated):
                raise MillpondError(f"step() gave no observation to {agent!r}, which plays on")
            elif not terminated:
                self._lacks_final_obs = True
            if terminated or truncated:
                self._report(agent, info, terminated, truncated)
            else:
                self._playing.append(agent)
        done = {agent for agent in remaining if terminations.get(agent) or truncations.get(agent)}
        self._admit(remaining - done - actions.keys(), obs, infos)
        return not self._playing

    def _admit(self, agents: Iterable[Any], obs: Any, infos: Mapping[Any, Any]) -> None:
        """Lets agents start to play, and gives the turn to all that have a choice."""
        for agent in agents:
            view = self._view_of(agent)
            if agent not in obs:
                raise MillpondError(
                    f"{agent!r} has joined the game with no observation: an agent whose episode "
                    "has ended must leave `agents`"
                )
            view.write(obs[agent], infos.get(agent, {}))
            self._metered.pop(agent, None)
        playing = {*self._playing, *agents}
        self._playing = [agent for agent in self._views if agent in playing]
        choosing = [agent for agent in self._playing if self._views[agent].has_a_choice()]
        # If none has, the game could never go on, and the check of the masks will say so.
        for agent in choosing or self._playing:
            self._give_turn(agent, infos.get(agent, {}))


class TurnsGame(Game):
    """An `AECEnv`."""

    def _restart(self, seed: int, options: dict[str, Any]) -> tuple[Any, Mapping[Any, Any]]:
        self._env.reset(seed=seed, options=copy.deepcopy(options) if options else None)
        if not self._env.agents:
            raise MillpondError("reset() left the game with no agents")
        return None, {self._env.agent_selection: self._env.last()[4]}

    def _begin(self, obs: Any, infos: Mapping[Any, Any]) -> None:
        self._move(acted=set())

    def _move(self, acted: set[Any]) -> bool:
        env = self._env
        for agent in acted:
            env.step(self._views[agent].action())
        # An agent that comes back at once waits for the next move, since its row has its last step.
        while env.agents and (agent := env.agent_selection) not in self._infos:
            obs, reward, terminated, truncated, info = env.last()
            view = self._view_of(agent)
            self._earn(agent, reward, info)
            if obs is not None or not (terminated or truncated):
                view.write(obs, info)
            elif not terminated:
                self._lacks_final_obs = True
            if not (terminated or truncated):
                self._give_turn(agent, info)
                break
            self._report(agent, info, bool(terminated), bool(truncated))
            env.step(None)
        remaining = env.agents
        if gone := [agent for agent in self._in_a_step if agent not in remaining]:
            raise MillpondError(
                f"{gone[0]!r} has left `agents` without a last turn, and so without its last "
                "reward: set its termination, and let step(None) remove it"
            )
        return not remaining

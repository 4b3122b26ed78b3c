"""What each agent of a PettingZoo game sees and may do, as rows of its vector's arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from millpond_actor.adapters.observations import ObservationWriter
from millpond_actor.vectors.lanes import Agent
from millpond_actor.vectors.shared_arrays import SharedArrays
from millpond_core.data.arrays import Array
from millpond_core.data.tree import KeyPath, nest
from millpond_core.policies.settings import ACTION_MASK
from millpond_core.policies.spaces.entries import Space, to_env
from millpond_core.policies.spaces.supported import Spaces

_OBSERVATION = "observation"


def lacks_a_mask(env: Any, agent: Any) -> bool:
    """Tells whether an agent has discrete actions, and no mask for them in its observation."""
    seen = env.observation_space(agent)
    is_discrete = isinstance(env.action_space(agent), spaces.Discrete | spaces.MultiDiscrete)
    return is_discrete and not (isinstance(seen, spaces.Dict) and ACTION_MASK in seen.spaces)


class AgentView:
    """One agent's row of the shared arrays.

    Args:
        env: The game.
        agent: The agent.
        drop_obs: The entries of the observation to leave out.
        masks_from_info: Whether the mask in its info becomes an entry of its observation. An
            observation that is no Dict then becomes the entry "observation".
    """

    def __init__(self, env: Any, agent: Any, drop_obs: Sequence[str], masks_from_info: bool):
        seen, self._action_space = env.observation_space(agent), env.action_space(agent)
        self._all_allowed = None
        self._is_a_dict = isinstance(seen, spaces.Dict)
        if masks_from_info and lacks_a_mask(env, agent):
            self._all_allowed = np.ones(spaces.flatdim(self._action_space), np.int8)
            parts: dict[str, Space] = dict(seen) if self._is_a_dict else {_OBSERVATION: seen}
            seen = spaces.Dict(parts | {ACTION_MASK: spaces.MultiBinary(len(self._all_allowed))})
        self._writer = ObservationWriter(seen, drop_obs)
        self.spaces = Spaces(self._writer.space, self._action_space)

    def attach(self, arrays: SharedArrays, key: KeyPath, row: int) -> None:
        self.row = row
        self._writer.arrays = _under(key, arrays.obs)
        self._actions = _under(key, arrays.actions)

    def write(self, obs: Any, info: Mapping[str, Any]) -> None:
        if self._all_allowed is not None:
            mask = self._all_allowed if info.get(ACTION_MASK) is None else info[ACTION_MASK]
            obs = {**(obs if self._is_a_dict else {_OBSERVATION: obs}), ACTION_MASK: mask}
        self._writer.write(obs, self.row)

    def has_a_choice(self) -> bool:
        """Tells whether the mask that was last written allows anything, if there is a mask."""
        mask = self._writer.arrays.get((ACTION_MASK,))
        return mask is None or bool(mask[self.row].any())

    def action(self) -> Any:
        row = nest({path: column[self.row] for path, column in self._actions.items()})
        return to_env(self._action_space, row)


def joint_spaces(views: Mapping[Any, AgentView]) -> tuple[Spaces, tuple[Agent, ...]]:
    """Returns the spaces of a game's vector, and its agents.

    If the agents differ in their spaces, those of the vector are Dicts. Each entry is named after
    the first agent that has it, and means something only in the lanes of such agents.
    """
    texts = {agent: view.spaces.to_json() for agent, view in views.items()}
    first_with = {text: agent for agent, text in reversed(texts.items())}
    if len(first_with) == 1:
        return next(iter(views.values())).spaces, tuple(Agent(str(each), ()) for each in views)
    keys = {agent: str(first_with[text]).replace(".", "_") for agent, text in texts.items()}
    distinct = {keys[agent]: views[agent].spaces for agent in first_with.values()}
    both = (spaces.Dict({key: each[n] for key, each in distinct.items()}) for n in (0, 1))
    return Spaces(*both), tuple(Agent(str(agent), (key,)) for agent, key in keys.items())


def _under(key: KeyPath, arrays: Mapping[KeyPath, Array]) -> dict[KeyPath, Array]:
    return {path[len(key) :]: each for path, each in arrays.items() if path[: len(key)] == key}

"""What can play an agent and records nothing: chance, a script, or a policy with fixed weights."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium.spaces import Box

from millpond_actor.heartbeat import Heartbeat
from millpond_actor.stepping.acting import Acting, to_tensors
from millpond_actor.stepping.driver import call_env
from millpond_actor.vectors.base import Flags
from millpond_actor.vectors.multi_agent import MultiAgentVector
from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.tree import Tree, at, flatten, map_tree, nest
from millpond_core.errors import ConfigError, EnvError, MillpondError
from millpond_core.policies.base import Policy
from millpond_core.policies.opponents import RANDOM, SCRIPTS
from millpond_core.policies.settings import ACTION_MASK
from millpond_core.policies.spaces.entries import (
    entries,
    fits,
    from_env,
    real_bounds,
    row_of,
    to_env,
)
from millpond_core.policies.spaces.inputs import masked_choices
from millpond_core.policies.spaces.supported import Spaces


class Player(Protocol):
    """Plays agents that all have the same spaces."""

    def act(self, obs: Tree, first: Flags, lanes: Array) -> Tree:
        """Returns an action for each of `lanes`, as arrays.

        `obs` has a row for every lane of the vector, and `first` says which start an episode.
        """


class RandomPlayer:
    """Takes every action alike, or with a mask every allowed one."""

    def __init__(self, spaces: Spaces, seed: int) -> None:
        self._generator = np.random.default_rng(seed)
        self._choices = masked_choices(spaces, ACTION_MASK)
        self._entries = {}
        for path, entry in entries(spaces.action).items():
            if isinstance(entry, Box):
                entry = Box(*real_bounds(entry), dtype=np.float64)
            self._entries[path] = copy.deepcopy(entry)
            self._entries[path].seed(int(self._generator.integers(2**32)))

    def act(self, obs: Tree, first: Flags, lanes: Array) -> Tree:
        actions = {}
        for choice in self._choices:
            allowed = at(obs, choice.mask)[lanes] != 0
            draws = np.where(allowed, self._generator.random(allowed.shape), -1)
            best = [part.argmax(1) for part in np.split(draws, np.cumsum(choice.sizes)[:-1], 1)]
            shape = len(lanes), *self._entries[choice.action].shape
            actions[choice.action] = (np.stack(best, 1) + choice.starts).reshape(shape)
        for path, entry in self._entries.items():
            if path not in actions:
                actions[path] = np.array([entry.sample() for _ in lanes])
        return nest(actions)


class ScriptedPlayer:
    """Calls a function from `register_opponent` for each lane."""

    def __init__(self, name: str, spaces: Spaces, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._name = name
        self._script = SCRIPTS[name]
        self._spaces = spaces
        self._entries = entries(spaces.action)
        self._choices = [c for c in masked_choices(spaces, ACTION_MASK) if c.kind is None]

    def act(self, obs: Tree, first: Flags, lanes: Array) -> Tree:
        seen = (to_env(self._spaces.observation, row_of(obs, lane)) for lane in lanes)
        actions = [self._checked(call_env(self._heartbeat, self._script, each)) for each in seen]
        chosen = {path: np.array([each[path] for each in actions]) for path in self._entries}
        for choice in self._choices:
            if choice.forbids(at(obs, choice.mask)[lanes], chosen[choice.action]).any():
                raise EnvError(f'the opponent "{self._name}" chose an action that its mask forbids')
        return nest(chosen)

    def _checked(self, action: Any) -> dict[Any, Array]:
        try:
            tree = from_env(self._spaces.action, action)
            leaves = {path: np.asarray(at(tree, path)) for path in self._entries}
        except (MillpondError, ValueError):
            leaves = {}
        for path, entry in self._entries.items():
            leaf = leaves.get(path)
            is_sound = leaf is not None and leaf.shape == entry.shape and fits(leaf, entry.dtype)
            if is_sound and not isinstance(entry, Box):  # The vector clips a Box's actions.
                is_sound = np.asarray(leaf, entry.dtype) in entry
            if not is_sound:
                raise EnvError(
                    f'the opponent "{self._name}" returned {action!r:.200}, which is no action of '
                    f"{self._spaces.action}"
                )
        return leaves


class FixedPlayer:
    """Lets a policy act for those lanes alone whose turn it is, with a state for each lane."""

    def __init__(self, policy: Policy, lanes: int, deterministic: bool = False) -> None:
        self._acting = Acting(policy, torch.device("cpu"), lanes)
        self._deterministic = deterministic
        self._initial_state = self._acting.initial_state()
        self._state = self._acting.initial_state()

    def act(self, obs: Tree, first: Flags, lanes: Array) -> Tree:
        rows, starting = torch.from_numpy(lanes), torch.from_numpy(lanes[first[lanes]])
        states = flatten(self._state)
        for path, state in states.items():
            state[starting] = at(self._initial_state, path)[starting]
        seen = to_tensors(map_tree(lambda leaf: leaf[lanes], obs))
        before = map_tree(lambda leaf: leaf[rows], self._state)
        action, _, after = self._acting.act(seen, before, self._deterministic)
        for path, state in states.items():
            state[rows] = at(after, path)
        return map_tree(to_numpy, action)


class Opponents:
    """Makes the player of each name once for each kind of agent.

    Args:
        vector: The game.
        seed: Decides the draws of "random".
        policy_of: Returns the policy of a name that is no script, given the spaces that it needs.
        heartbeat: Calls of a script go inside it.
    """

    def __init__(
        self,
        vector: MultiAgentVector,
        seed: int,
        policy_of: Callable[[str, Spaces], Policy],
        heartbeat: Heartbeat,
    ) -> None:
        self._heartbeat = heartbeat
        self._vector = vector
        self._seed = seed
        self._policy_of = policy_of
        self._players: dict[tuple[str, Any], Player] = {}

    def player(self, name: str, seat: int) -> Player:
        """Returns a player for that seat, or raises `ConfigError` if its policy does not fit."""
        key = name, self._vector.seats[seat].key
        if key not in self._players:
            self._players[key] = self._make(name, seat)
        return self._players[key]

    def forget(self, name: str) -> None:
        """Drops the players of a name. A game that has one of them keeps it."""
        self._players = {key: each for key, each in self._players.items() if key[0] != name}

    def _make(self, name: str, seat: int) -> Player:
        spaces = self._vector.spaces_of(seat)
        if name == RANDOM:
            return RandomPlayer(spaces, self._seed + seat)
        if name in SCRIPTS:
            return ScriptedPlayer(name, spaces, self._heartbeat)
        policy = self._policy_of(name, spaces)
        trained_on = Spaces(policy.observation_space, policy.action_space)
        if not spaces.match(trained_on):
            raise ConfigError(
                f'the policy "{name}" is for {trained_on}, but agent '
                f'"{self._vector.seats[seat].name}" has {spaces}: name one that has played that '
                "agent. A run keeps each further learner's in the folder of its name"
            )
        return FixedPlayer(policy, self._vector.lanes)

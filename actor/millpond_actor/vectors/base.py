"""The interface that an actor steps, whatever kind of simulator is behind it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from millpond_actor.vectors.actions import action_checker
from millpond_actor.vectors.info_log import InfoLog
from millpond_actor.vectors.seeds import Ids, Numbering, Seeds
from millpond_actor.vectors.traits import Traits
from millpond_core.data.arrays import Array
from millpond_core.data.chunk import GAME_CONTINUES
from millpond_core.data.tree import KeyPath, Tree, map_tree, nest
from millpond_core.errors import ConfigError, EnvError
from millpond_core.policies.spaces.supported import Spaces

Flags: TypeAlias = npt.NDArray[np.bool_]


class Identity(NamedTuple):
    """Which environment a vector has, and how it is stepped.

    The actors of one run must agree on `id`, `version` and `config_hash`.

    Attributes:
        id: The environment's name.
        version: The version that the environment states, or "".
        config_hash: The hash that the environment states, or else a hash of its settings.
        runner: What steps the lanes. "native" means that the environment has its own vector.
        workers: How many threads or processes step them.
    """

    id: str
    version: str = ""
    config_hash: int = 0
    runner: str = "native"
    workers: int = 1


class Transition(NamedTuple):
    """The part of a `Step` that a simulator gives, before any lane starts a new episode."""

    next_obs: Tree
    reward: Array
    terminated: Flags
    truncated: Flags
    info: dict[KeyPath, Array]
    skip: Flags | None = None


class Step(NamedTuple):
    """One step of every lane. Its arrays are valid until the vector's next call.

    Attributes:
        next_obs: What the actions led to, [lanes, ...]. At an episode's end, it is the final
            observation.
        reward: The rewards, [lanes].
        terminated: Which lanes reached a terminal state, [lanes].
        truncated: Which lanes had their episode cut short, [lanes].
        skip: Which lanes took no real step, [lanes], because they only reset, or their agent is not
            playing or is waiting for its turn. It is None for a vector where that never happens.
        obs: The observations to act on next, [lanes, ...]. After an episode's end, it is the first
            of the next episode.
        info: The entries of the environment's info that are recorded, each [lanes, ...].
        episode_id: The number of the episode that each lane's step belongs to, [lanes].
        seed: The seed of that episode, [lanes], or of the lane if the vector does not reseed.
    """

    next_obs: Tree
    reward: Array
    terminated: Flags
    truncated: Flags
    skip: Flags | None
    obs: Tree
    info: dict[str, Tree]
    episode_id: Ids
    seed: Seeds


class _VectorState(NamedTuple):
    """What a snapshot holds besides the states of the environments."""

    identity: Identity
    of_wrappers: list[Any]
    obs: Tree
    ids: Ids
    seeds: Seeds
    numbering: Numbering


@dataclass
class Snapshot:
    """A moment of a vector, from `Vector.clone_state`, to which `Vector.restore_state` returns.

    It also holds the observations, the coming seeds and what its wrappers remember.

    Attributes:
        states: What each lane's environment gave as its state.
    """

    states: list[Any]
    _vector: _VectorState = field(repr=False)


class Vector(ABC):
    """Lanes that step together. A lane starts a new episode as soon as one ends.

    Get one from `millpond.make_vector`.

    ```
    obs = vector.reset(seed=0)
    while ...:
        step = vector.step(act(obs))
        obs = step.obs
    ```

    Every method but `close` raises `EnvError` once the vector is closed. Before the first reset,
    and after an environment has failed, so do all but `reset` and `restore_state`.

    Attributes:
        lanes: How many copies of the environment it steps, times their `agents`.
        agents: How many agents each copy has. Their lanes follow one another.
        spaces: The observation and action spaces of one lane.
        identity: Which environment it has, and how that is stepped.
        numbering: The source of its episodes' numbers and seeds.
        reseeds: Whether each episode gets a seed of its own. If not, a lane keeps one random
            generator for all its episodes.
        traits: What the attributes and the wrappers of its simulator show.
        info_log: Reads the entries of `env.log_info` on every step.
        lacks_final_obs: Whether its truncations have come with no final observation.
        lacks_time_outs: Whether it has no way to tell a truncation from a termination.
        whole_games: Whether its steps say which episodes end only a life, and not the game.
    """

    agents = 1
    reseeds = False
    lacks_final_obs = False
    lacks_time_outs = False
    traits = Traits()
    whole_games = True
    # A vector whose games may outlast their episodes has flags here, which `_restart` sets.
    _game_continues: Flags | None = None

    def __init__(self, lanes: int, spaces: Spaces, identity: Identity, info_log: InfoLog) -> None:
        self.info_log = info_log
        self.lanes = lanes
        # Observations come in the order of the stored space, which learners and `predict` have.
        self.spaces = spaces._replace(observation=Spaces.from_json(spaces.to_json()).observation)
        self.identity = identity
        self.numbering = Numbering()
        self._ids: Ids = np.zeros(lanes, np.int64)
        self._seeds: Seeds = np.zeros(lanes, np.uint32)
        # This is None while a simulator is being called, so it stays None if the call fails.
        self._obs: Tree = None
        self._closed = False
        self._check_actions = action_checker(spaces.action, lanes)

    def reset(self, seed: int | Sequence[int] | None = None) -> Tree:
        """Starts a new episode in every lane.

        Args:
            seed: Lane i gets `seed + i`, or `seed[i]`, which must fit a uint32. With None, each
                lane gets the next unused seed.

        Returns:
            The first observations, [lanes, ...], nested as the observation space is.

        Raises:
            EnvError: A seed is wrong, and then no lane was reset; or an environment failed.
        """
        self._check_open()
        self._ids, self._seeds = self.numbering.begin(seed, self.lanes)
        self._obs = None
        self._obs = self._reset(self._seeds)
        return self._obs

    def step(self, actions: Tree) -> Step:
        """Takes one action in every lane, and resets the lanes whose episodes end.

        Args:
            actions: [lanes, ...] numbers, nested as the action space is. Those of a Box are
                clipped to its bounds, unless it is a branch of a `Branching` space.

        Returns:
            What the actions led to, and the observations to act on next.

        Raises:
            EnvError: An action is outside its space, and then no lane has moved; or an environment
                failed.
            ConfigError: An entry of the environment's info cannot be recorded.
        """
        self._check_running()
        actions = self._check_actions(actions)
        ids = self._ids
        seeds = self._seeds
        self._obs = None
        next_obs, reward, terminated, truncated, info, skip = self._step(actions)
        terminated = self.traits.terminated(terminated, truncated)
        obs = next_obs
        ended = terminated | truncated
        if count := int(np.count_nonzero(ended)):
            # A restart may overwrite the simulator's arrays, and the step keeps the old numbers.
            next_obs = copied(next_obs)
            reward = np.array(reward)
            self._ids = ids.copy()
            self._seeds = seeds.copy()
            new_ids, new_seeds = self.numbering.take(count)
            self._ids[ended] = new_ids
            if self.reseeds:
                self._seeds[ended] = new_seeds
            obs = self._restart(ended, self._seeds, next_obs)
        if self.whole_games and self._game_continues is not None:
            info.setdefault((GAME_CONTINUES,), ended & self._game_continues)
        self._obs = obs
        # These go by position, because keywords would cost a dict on every step.
        return Step(next_obs, reward, terminated, truncated, skip, obs, nest(info), ids, seeds)

    @property
    def acting(self) -> Flags:
        """The lanes whose action counts on the next step. In a game in turns, that is not all."""
        return np.ones(self.lanes, bool)

    def finished_games(self, step: Step) -> Flags:
        """Returns which copies of the environment ended a whole game on the last step."""
        return games_over(step)

    def clone_state(self) -> Snapshot:
        """Returns a snapshot of every lane, which can be restored any number of times.

        Raises:
            ConfigError: The environment cannot clone and restore its state.
        """
        self._check_running()
        states, of_wrappers = self._clone()
        own_state = _VectorState(
            identity=self.identity,
            of_wrappers=of_wrappers,
            obs=copied(self._obs),
            ids=self._ids,
            seeds=self._seeds,
            numbering=copy.copy(self.numbering),
        )
        return Snapshot(states, own_state)

    def restore_state(self, snapshot: Snapshot) -> Tree:
        """Restores every lane, or none. Later episodes get the seeds that they got before.

        Args:
            snapshot: From a vector with as many lanes of the same environment.

        Returns:
            The observations to act on, [lanes, ...].

        Raises:
            EnvError: The snapshot does not fit this vector, or a lane refused its state.
            ConfigError: The environment cannot clone and restore its state.
        """
        self._check_open()
        self._check_fits(snapshot)
        saved = snapshot._vector
        obs_before = self._obs
        self._obs = None
        if obs_before is None:
            # An environment need not have any state before its first reset.
            self._reset(saved.seeds)
        backup = self._clone()
        try:
            self._restore(snapshot.states, saved.of_wrappers)
        except EnvError:
            self._restore(*backup)
            self._obs = obs_before
            raise
        self._obs = copied(saved.obs)
        self._ids = saved.ids
        self._seeds = saved.seeds
        self.numbering = copy.copy(saved.numbering)
        return self._obs

    def state_hash(self) -> list[Any]:
        """Returns the hash that each lane's environment gives of its state.

        Raises:
            ConfigError: The environment has no such hash.
        """
        self._check_running()
        return self._hashes()

    def render(self, lane: int = 0) -> npt.NDArray[np.uint8]:
        """Draws one lane.

        Args:
            lane: The lane's number, counting from 0.

        Returns:
            An RGB frame, [height, width, 3].

        Raises:
            ConfigError: The environment cannot render.
            EnvError: There is no such lane, or the frame has another shape or dtype.
        """
        self._check_running()
        if not 0 <= lane < self.lanes:
            raise EnvError(f"there is no lane {lane} among {self.lanes}")
        if (frame := self._render(lane)) is None:
            self._refuse("render")
        frame = np.array(frame)
        if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype != np.uint8:
            found = f"{frame.dtype}{list(frame.shape)}"
            raise EnvError(f"a frame must be uint8[height, width, 3], not {found}", lane)
        return frame

    def close(self) -> None:
        """Closes the environments, and ends the workers. A second call does nothing."""
        if not self._closed:
            self._closed = True
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a vector owns its simulators, and cannot be copied: use clone_state()")

    # What a kind of vector must define

    @abstractmethod
    def _reset(self, seeds: Seeds) -> Tree:
        """Resets every lane, and returns the observations."""

    @abstractmethod
    def _step(self, actions: Tree) -> Transition:
        """Steps every lane, with actions that have been checked."""

    @abstractmethod
    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        """Starts new episodes in the lanes that `ended`, and returns every lane's observation."""

    @abstractmethod
    def _render(self, lane: int) -> Any:
        """Returns a frame, or None if the environment cannot render."""

    @abstractmethod
    def _close(self) -> None:
        """Frees the simulators."""

    # What it may define

    def _clone(self) -> tuple[list[Any], list[Any]]:
        """Returns each lane's state, and that of each lane's wrappers."""
        self._refuse("clone_state")

    def _restore(self, states: list[Any], of_wrappers: list[Any]) -> None:
        self._refuse("restore_state")

    def _hashes(self) -> list[Any]:
        self._refuse("state_hash")

    def _generators_took_seeds(self) -> bool:
        """Tells whether each lane's `np_random` is known to have got the seed of its episode."""
        return False

    def _refuse(self, method: str) -> NoReturn:
        """Raises the error for an optional method that the environment lacks."""
        message = f'environment "{self.identity.id}" cannot {method}'
        if self.identity.runner == "native":
            message += ' in its own vector; try the runner "sequential"'
        raise ConfigError(message)

    # Checks

    def _check_fits(self, snapshot: Snapshot) -> None:
        if not isinstance(snapshot, Snapshot):
            raise EnvError(f"a snapshot comes from clone_state(), unlike {type(snapshot).__name__}")
        theirs = _environment_of(snapshot._vector.identity)
        ours = _environment_of(self.identity)
        if len(snapshot.states) != self.lanes or theirs != ours:
            raise EnvError(
                f"this snapshot has {len(snapshot.states)} lanes of {theirs}, "
                f"but the vector has {self.lanes} of {ours}"
            )

    def _check_open(self) -> None:
        if self._closed:
            raise EnvError("this vector is closed")

    def _check_running(self) -> None:
        self._check_open()
        if self._obs is None:
            raise EnvError("this vector needs reset() first, as it does after a failure")


def as_stated(identity: Identity, version: str, config_hash: int) -> Identity:
    """Returns the identity with what an environment states of itself. A hash of 0 states none."""
    return identity._replace(version=version, config_hash=config_hash or identity.config_hash)


def copied(tree: Tree) -> Tree:
    """Returns a copy of nested arrays, which the vector's next call will not overwrite."""
    return map_tree(np.array, tree)


def real_lanes(step: Step) -> Flags:
    """Returns which lanes took a real step, rather than one that only reset them."""
    return np.ones(len(step.terminated), bool) if step.skip is None else ~step.skip


def games_over(step: Step) -> Flags:
    """Returns which lanes ended a whole game, and did not only lose a life."""
    over: Flags = step.terminated | step.truncated
    return over & (step.info[GAME_CONTINUES] == 0) if GAME_CONTINUES in step.info else over


def took_seeds(vector: Vector) -> bool:
    """Tells whether each lane is known to have passed its seed on to Gymnasium's generator."""
    return vector._generators_took_seeds()


def raw_rewards(step: Step) -> Array:
    """Returns what a step adds to the return that is reported of each lane's episode."""
    # An agent's episode may end before its first turn, with a reward and no step.
    counts = real_lanes(step) | step.terminated | step.truncated
    return np.where(counts, step.info.get("raw_reward", step.reward), 0)


def _environment_of(identity: Identity) -> tuple[str, str, int]:
    return identity.id, identity.version, identity.config_hash

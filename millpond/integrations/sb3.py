"""A window table as the replay buffer of Stable-Baselines3's DQN, SAC, TD3 and DDPG."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from millpond_core.client.client import Client
from millpond_core.client.sampler import Sampler
from millpond_core.client.writer import Writer
from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree, flatten, map_tree
from millpond_core.errors import ConfigError, MillpondError
from millpond_replay.tables.windows.table import WindowTable

_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_SAVED_FORMAT = 1
_PATIENCE_SECONDS = 60.0


class ReplayBuffer(buffers.ReplayBuffer):
    """Is given to a model as its `replay_buffer_class`, for Dict observations too.

    ```
    SAC("MlpPolicy", env, replay_buffer_class=ReplayBuffer)
    SAC("MlpPolicy", env, replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"server": "127.0.0.1:7420", "table": "windows"})
    ```

    The model gives the first six arguments, and `replay_buffer_kwargs` the others.

    Args:
        buffer_size: The capacity of a local table. A server's table has its own.
        observation_space: That of one environment.
        action_space: That of one environment.
        device: Where batches go.
        n_envs: The lanes.
        optimize_memory_usage: Has no effect, since a table always keeps an observation only once.
        handle_timeout_termination: Whether an episode that a time limit cuts short bootstraps.
        n_steps: The n of n-step returns, which a server's table must have as its `window`. The
            model does not pass its own `n_steps` on to this class, so give it here.
        gamma: The model's discount, which n-step returns need.
        server: A server's HOST:PORT, or a `Client`. By default the table is in this process.
        table: The name of the server's window table.
    """

    _table: "_Local | _Remote"
    _last_step: dict[str, Any]

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
        server: str | Client | None = None,
        table: str = "windows",
    ) -> None:
        # The parent's own constructor would allocate the arrays that the table replaces.
        buffers.BaseBuffer.__init__(
            self, buffer_size, observation_space, action_space, device, n_envs
        )
        if n_steps > 1 and gamma is None:
            raise ConfigError("with n_steps, give the model's gamma in replay_buffer_kwargs too")
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = n_steps
        self.gamma = gamma
        self._server = server
        self._table_name = table
        self._open()

    def add(
        self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: list[Any]
    ) -> None:
        """Stores one step of every environment."""
        ended = np.asarray(done, bool)
        timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        truncated = ended & timed_out & self.handle_timeout_termination
        space = self.action_space
        action = np.reshape(action, (self.n_envs, *(space.shape or ())))
        # The model's own actions lie between -1 and 1. A table has them as the environment does.
        if isinstance(space, spaces.Box):
            action = space.low + 0.5 * (action + 1) * (space.high - space.low)
        step = {
            "obs": self._in_its_space(obs),
            "action": action.astype(space.dtype),
            "reward": reward,
            "next_obs": self._in_its_space(next_obs),
            "terminated": ended & ~truncated,
            "truncated": truncated,
        }
        # Each call of `learn` may reset the environments, and does not tell the buffer.
        if self._last_step and not _follows(step, self._last_step):
            self._table.end_lanes()
        self._table.append(step)
        self._last_step = step

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draws transitions, in the shapes that Stable-Baselines3's own buffers give."""
        batch = self._table.sample(batch_size)
        steps = map_tree(to_numpy, dict(batch))
        mask = to_numpy(batch.info.mask)
        last = np.arange(batch_size), np.maximum(mask.sum(axis=1) - 1, 0)
        powers = np.float32(1 if self.gamma is None else self.gamma) ** np.arange(self.n_steps + 1)
        reward = self._normalize_reward(steps["reward"], env) * mask @ powers[:-1]

        def column(values: Array) -> torch.Tensor:
            return self.to_torch(values.astype(np.float32)[:, None], copy=False)

        action = steps["action"][:, 0]
        if isinstance(space := self.action_space, spaces.Box):
            action = (2 * (action - space.low) / (space.high - space.low) - 1).clip(-1, 1)
        action = action.reshape(batch_size, self.action_dim)
        is_dict = isinstance(self.observation_space, spaces.Dict)
        return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            observations=self._for_the_model(map_tree(lambda x: x[:, 0], steps["obs"]), env),
            actions=self.to_torch(action.astype(self._maybe_cast_dtype(action.dtype))),
            next_observations=self._for_the_model(
                map_tree(lambda each: each[last], steps["next_obs"]), env
            ),
            dones=column(steps["terminated"][last]),
            rewards=column(reward),
            discounts=column(powers[last[1] + 1]) if self.n_steps > 1 else None,
        )

    def size(self) -> int:
        """Returns the steps held for each environment, as Stable-Baselines3 counts them."""
        return self._table.held() // self.n_envs

    def reset(self) -> None:
        """Empties the table."""
        self._table.clear()

    def close(self) -> None:
        """Sends the last steps to a server, and closes what the buffer has opened there."""
        self._table.close()

    def __getstate__(self) -> dict[str, Any]:
        """Has the steps too, even a server's, so that a saved buffer outlives its table."""
        state = {key: value for key, value in vars(self).items() if key != "_table"}
        episodes = [dict(each) for each in self._table.episodes()]
        return state | {"format": _SAVED_FORMAT, "episodes": episodes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Puts the steps back, unless the server's table still has steps."""
        if (version := state.pop("format")) > _SAVED_FORMAT:
            raise MillpondError(f"this buffer has format {version}, which needs a newer Millpond")
        episodes = state.pop("episodes")
        vars(self).update(state)
        self._open()
        if not self._table.held():
            self._table.refill(episodes)

    def _open(self) -> None:
        self._last_step = {}
        if self._server is None:
            self._table = _Local(max(self.buffer_size, self.n_envs), self.n_steps)
        else:
            self._table = _Remote(self._server, self._table_name, self.n_steps)

    def _in_its_space(self, obs: Tree) -> Tree:
        def copied(space: Any, values: Any) -> Array:
            return np.array(values, space.dtype).reshape(self.n_envs, *space.shape)

        space = self.observation_space
        return map_tree(copied, dict(space) if isinstance(space, spaces.Dict) else space, obs)

    def _for_the_model(self, obs: Tree, env: VecNormalize | None) -> Any:
        shaped = map_tree(lambda shape, each: each.reshape(-1, *shape), self.obs_shape, obs)
        return map_tree(self.to_torch, self._normalize_obs(shaped, env))


def _follows(step: dict[str, Any], before: dict[str, Any]) -> bool:
    """Says whether each lane starts where its last step left it, unless its episode has ended."""
    goes_on = ~(before["terminated"] | before["truncated"])
    pairs = zip(flatten(step["obs"]).values(), flatten(before["next_obs"]).values(), strict=True)
    return all(now[goes_on].tobytes() == then[goes_on].tobytes() for now, then in pairs)


def _as_chunk(episode: Tree) -> Tree:
    return map_tree(lambda each: each[:, None], episode)


class _Local:
    """A table in this process."""

    def __init__(self, capacity: int, n_steps: int) -> None:
        seed = int(np.random.randint(2**31))  # The model has seeded NumPy.
        self._table = WindowTable("buffer", capacity, window=n_steps, seed=seed, device="cpu")
        self.append = self._table.append
        self.end_lanes = self._table.end_writer
        self.sample = self._table.sample
        self.episodes = self._table.episodes
        self.clear = self._table.clear

    def held(self) -> int:
        return len(self._table)

    def refill(self, episodes: Iterable[Tree]) -> None:
        for episode in episodes:
            self._table.write(_as_chunk(episode))
            self._table.end_writer()

    def close(self) -> None:
        """Has nothing to close."""


class _Remote:
    """A server's table, with the same methods."""

    def __init__(self, server: str | Client, table: str, n_steps: int) -> None:
        self._owns_the_client = isinstance(server, str)
        self._client = Client(server, framework="numpy") if isinstance(server, str) else server
        self._table = table
        self._writer: Writer | None = None
        self._samplers: dict[int, Sampler] = {}  # They are by batch size.
        settings = self._client.describe(table)["settings"]
        needed = {"kind": "window", "window": n_steps, "stride": 1, "episode_ends": "pad"}
        for key, value in (needed | {"history": 0}).items():
            if settings[key] != value:
                self.close()
                raise ConfigError(
                    f'with n_steps = {n_steps}, this buffer needs table "{table}" to have '
                    f"{key} = {value!r}, not {settings[key]!r}"
                )

    def append(self, step: Tree) -> None:
        self._open_writer().append(step)

    def end_lanes(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    def sample(self, size: int) -> Batch:
        if size not in self._samplers:
            if self._writer:
                self._writer.flush()  # A new sampler draws at once, and should see every step.
            self._samplers[size] = self._client.sample(
                self._table, size, fields=_FIELDS, timeout=_PATIENCE_SECONDS
            )
        return next(self._samplers[size])

    def episodes(self) -> Iterable[Batch]:
        return self._client.episodes(self._table) if self.held() else ()

    def clear(self) -> None:
        self._end_streams()  # A sampler holds batches that were drawn before.
        self._client.clear(self._table)

    def held(self) -> int:
        if self._writer:
            self._writer.flush()
        status = self._client.status()["tables"][self._table]
        return int(status["open_steps"] + status["ready_steps"])

    def refill(self, episodes: Iterable[Tree]) -> None:
        for episode in episodes:
            self._open_writer().write(_as_chunk(episode))
            if not (episode["terminated"][-1] or episode["truncated"][-1]):
                self.end_lanes()
        self.end_lanes()

    def close(self) -> None:
        self._end_streams()
        if self._owns_the_client:
            self._client.close()

    def _open_writer(self) -> Writer:
        self._writer = self._writer or self._client.writer(self._table, timeout=_PATIENCE_SECONDS)
        return self._writer

    def _end_streams(self) -> None:
        self.end_lanes()
        while self._samplers:
            self._samplers.popitem()[1].close()

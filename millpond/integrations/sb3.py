"""A window table as the replay buffer of Stable-Baselines3's DQN, SAC, TD3 and DDPG."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from millpond.integrations.sb3_tables import AddressOf, LocalTable, RemoteTable
from millpond_core.client.client import Client
from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.tree import Tree, flatten, map_tree
from millpond_core.errors import ConfigError, MillpondError

_SAVED_FORMAT = 1
_OF_THE_MODEL = ("n_envs", "n_steps", "gamma", "_server", "_table_name")
"""A buffer that is loaded into a model takes these attributes from the one that it replaces."""


class ReplayBuffer(buffers.ReplayBuffer):
    """Is given to a model as its `replay_buffer_class`, for Dict observations too.

    ```
    SAC("MlpPolicy", env, replay_buffer_class=ReplayBuffer)
    SAC("MlpPolicy", env, replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"server": "127.0.0.1:7420", "table": "windows"})
    ```

    The model gives the first six arguments, and `replay_buffer_kwargs` the others. A server is
    not needed until the buffer is first used, so a model that is loaded only to act needs none.

    Args:
        buffer_size: The capacity of a local table. A server's table has its own.
        observation_space: That of one environment.
        action_space: That of one environment.
        device: Where batches go.
        n_envs: The lanes.
        optimize_memory_usage: Has no effect, since a table always keeps an observation only once.
        handle_timeout_termination: Whether an episode that a time limit cuts short bootstraps.
        n_steps: The n of n-step returns; by default the model's. A server's table must have it as
            its `window`.
        gamma: The discount of n-step returns; by default the model's.
        server: A server's HOST:PORT, or a `Client`. By default the table is in this process.
            A saved model or buffer has only the address.
        table: The name of the server's window table.
    """

    _server: str | None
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
        n_steps: int | None = None,
        gamma: float | None = None,
        server: str | Client | None = None,
        table: str = "windows",
    ) -> None:
        # The parent's own constructor would allocate the arrays that the table replaces.
        buffers.BaseBuffer.__init__(
            self, buffer_size, observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._server = _without_secrets(server)
        self._table_name = table
        if model := _model_in("_setup_model"):
            if model.n_steps > 1 and n_steps not in (None, model.n_steps):
                raise ConfigError(
                    f"n_steps is {model.n_steps} for the model and {n_steps} in its "
                    "replay_buffer_kwargs: give it only once"
                )
            n_steps = n_steps or model.n_steps
            gamma = model.gamma if gamma is None else gamma
            # The model saves its keywords, and a client would take its token along.
            model.replay_buffer_kwargs = {
                key: _without_secrets(each) for key, each in model.replay_buffer_kwargs.items()
            }
        self.n_steps = n_steps or 1
        self.gamma = gamma
        if self.n_steps > 1 and gamma is None:
            raise ConfigError("a buffer that has n_steps and no model needs a gamma too")
        self._start_with(episodes=())

    def add(
        self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: list[Any]
    ) -> None:
        """Stores one step of every environment."""
        ended = np.broadcast_to(np.asarray(done, bool), self.n_envs)
        truncated = np.zeros_like(ended)
        if self.handle_timeout_termination:
            truncated = ended & [bool(info.get("TimeLimit.truncated")) for info in infos]
        space = self.action_space
        action = np.reshape(action, (self.n_envs, *(space.shape or ())))
        # The model's own actions lie between -1 and 1. A table has them as the environment does.
        if isinstance(space, spaces.Box):
            action = space.low + 0.5 * (action + 1) * (space.high - space.low)
        step = {
            "obs": self._in_its_space(obs),
            "action": action.astype(space.dtype),
            "reward": np.broadcast_to(reward, self.n_envs),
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
        """Empties the table.

        Raises:
            ConfigError: It is a server's table, and others have written to it too.
        """
        self._table.clear()

    def close(self) -> None:
        """Sends the last steps to a server, and closes what the buffer has opened there."""
        if self._opened:
            self._opened.close()

    def __getstate__(self) -> dict[str, Any]:
        """Has the steps too, even a server's, so that a saved buffer outlives its table."""
        episodes = self._loaded_episodes or [dict(each) for each in self._table.episodes()]
        unsaved = ("_opened", "_loaded_episodes")
        state = {key: value for key, value in vars(self).items() if key not in unsaved}
        return state | {"format": _SAVED_FORMAT, "episodes": episodes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("format")) > _SAVED_FORMAT:
            raise MillpondError(f"this buffer has format {version}, which needs a newer Millpond")
        episodes = state.pop("episodes")
        vars(self).update(state)
        self._server = _without_secrets(self._server)
        model = _model_in("load_replay_buffer")
        if model and isinstance(replaced := model.replay_buffer, ReplayBuffer):
            replaced.close()
            vars(self).update({name: getattr(replaced, name) for name in _OF_THE_MODEL})
            self.buffer_size = max(self.buffer_size, replaced.buffer_size)
        self._start_with(episodes)

    def _start_with(self, episodes: Sequence[Tree]) -> None:
        self._opened: LocalTable | RemoteTable | None = None
        self._loaded_episodes = episodes
        self._last_step = {}

    @property
    def _table(self) -> LocalTable | RemoteTable:
        """The table, which is opened at its first use, and then gets any steps that were loaded."""
        if self._opened is None and self._server is None:
            capacity = max(self.buffer_size, self.n_envs * self.n_steps)
            self._opened = LocalTable(capacity, self.n_steps)
        elif self._opened is None:
            assert self._server
            self._opened = RemoteTable(self._server, self._table_name, self.n_steps, self.n_envs)
        if self._loaded_episodes:
            self._opened.refill(self._loaded_episodes)
            self._loaded_episodes = ()
        return self._opened

    def _in_its_space(self, obs: Tree) -> Tree:
        def copied(space: Any, values: Any) -> Array:
            return np.array(values, space.dtype).reshape(self.n_envs, *space.shape)

        space = self.observation_space
        return map_tree(copied, dict(space) if isinstance(space, spaces.Dict) else space, obs)

    def _for_the_model(self, obs: Tree, env: VecNormalize | None) -> Any:
        shaped = map_tree(lambda shape, each: each.reshape(-1, *shape), self.obs_shape, obs)
        return map_tree(self.to_torch, self._normalize_obs(shaped, env))


# A model warns that any class it is given ignores its n_steps. The warning names the class, so
# this one needs a name that Stable-Baselines3's own does not have.
ReplayBuffer.__name__ = "MillpondReplayBuffer"
warnings.filterwarnings("ignore", rf"`n_steps=\d+` is ignored .*`{ReplayBuffer.__name__}`")


def _model_in(method: str) -> OffPolicyAlgorithm | None:
    """Returns the model whose method of that name is running, if there is one.

    Stable-Baselines3 gives a buffer no other way to reach the model that makes or loads it.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        model = frame.f_locals.get("self") if frame.f_code.co_name == method else None
        if isinstance(model, OffPolicyAlgorithm):
            return model
    return None


def _without_secrets(value: Any) -> Any:
    return AddressOf(value) if isinstance(value, Client) else value


def _follows(step: dict[str, Any], before: dict[str, Any]) -> bool:
    """Says whether each lane starts where its last step left it, unless its episode has ended."""
    goes_on = ~(before["terminated"] | before["truncated"])
    pairs = zip(flatten(step["obs"]).values(), flatten(before["next_obs"]).values(), strict=True)
    return all(now[goes_on].tobytes() == then[goes_on].tobytes() for now, then in pairs)

"""Gives one interface to the simulators that take and give torch tensors on their own device.

| Form | `step` returns | It is reset |
| --- | --- | --- |
| Isaac Lab's and mjlab's own | obs, reward, terminated, truncated, extras | by `reset(seed=...)` |
| rsl_rl's `VecEnv` | obs, reward, dones, extras | as it is made; see `get_observations()` |

Both restart a lane inside the step that ends its episode. Nothing here waits for the device, unless
the simulator leaves those restarts to us.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from millpond_actor.adapters.final_obs import final_obs_in
from millpond_actor.adapters.meters import LanesMeter, insert_meter
from millpond_actor.adapters.wrappers import layers, traits_of
from millpond_core.data.seeding import seed_globals
from millpond_core.data.tree import KeyPath, Tree, dotted, flatten, map_tree, nest
from millpond_core.errors import ConfigError, EnvError
from millpond_core.policies.spaces.entries import ARRAY_SPACES, SafetyClip, Space, entries, without
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.tensors.convert import where_lanes


class TensorStep(NamedTuple):
    """One step of every lane, as tensors on the simulator's device that it will not overwrite.

    Attributes:
        obs: The observations to act on next. After an episode's end, the first of the next.
        reward: [lanes].
        terminated: [lanes] flags.
        truncated: [lanes] flags.
        next_obs: What the actions led to. Where an episode has ended and the simulator gives no
            final observation, it is the one that was acted on.
        score: [lanes] rewards from under the wrappers, or None if it has none.
        extras: The simulator's extras. A key that was not asked for has None, so that messages can
            still suggest it.
    """

    obs: Tree
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    next_obs: Tree
    score: Tensor | None
    extras: dict[str, Any]


class TensorSimulator:
    """Takes ownership of a simulator.

    Args:
        env: The simulator.
        remake: Makes another. That is how one with no `reset` starts again.
        extra_keys: The keys of its extras whose values are passed on.
        drop_obs: The entries of the observation to leave out.
        clip_as_range: Whether a wrapper's `clip_actions` is the range of the actions.

    Attributes:
        device: Where its tensors are.
        spaces: The spaces of one lane. Observation groups are the entries of a Dict.
        traits: What its attributes and its wrappers show.
        has_given_final_obs: Whether any step has had final observations.
        has_told_of_time_outs: Whether any step has said which of its ends are truncations.

    Raises:
        ConfigError: It does not say what its actions are, or its observations are no tensors.
    """

    def __init__(
        self,
        env: Any,
        remake: Callable[[], Any],
        extra_keys: Collection[str] = (),
        drop_obs: Sequence[str] = (),
        clip_as_range: bool = False,
    ) -> None:
        self._env = env
        self._meter: LanesMeter | None = insert_meter(env, LanesMeter)
        self.traits = traits_of(env, wraps_rewards=self._meter is not None)
        self._remake = remake
        self._extra_keys = extra_keys
        self.lanes = int(attribute(env, "num_envs"))
        self._is_vec_env = hasattr(env, "get_observations") and hasattr(env, "num_actions")
        self._has_started = False
        self.has_told_of_time_outs = False
        # With auto_reset off, mjlab's step returns final observations, and leaves the resets to us.
        auto_reset = getattr(attribute(env, "cfg"), "auto_reset", True)
        self._restarts_lanes = auto_reset is not False
        self.has_given_final_obs = not self._restarts_lanes
        if self._is_vec_env and not self._restarts_lanes:
            raise ConfigError("a VecEnv must reset its own lanes: set auto_reset, or unwrap it")

        first = _as_tree(env.get_observations() if self._is_vec_env else env.reset()[0])
        if isinstance(first, tuple):
            raise ConfigError(
                "get_observations() returns a tuple, as in older versions of rsl_rl: return the "
                "observations alone, as a tensor or a mapping of groups"
            )
        declared = attribute(env, "single_observation_space")
        observation = without(_observation_space(first, declared, self.lanes), drop_obs)
        action = _action_space(env)
        self.spaces = Spaces(observation, action if clip_as_range else _marked(action, env))
        self._entries = entries(observation)
        self.device: torch.device = next(iter(flatten(first).values())).device
        self._action_bounds = None
        box = self.spaces.action
        if isinstance(box, spaces.Box) and np.isfinite([box.low, box.high]).any():
            self._action_bounds = [torch.tensor(b, device=self.device) for b in (box.low, box.high)]
        self._obs: Tree = None

    def reset(self, seed: int, keeps_first_state: bool) -> Tree:
        """Starts an episode in every lane, and returns the observations.

        With `keeps_first_state`, a new VecEnv stays as it was made, as it does under rsl_rl.
        """
        seed_globals(seed)
        if not self._is_vec_env:
            self._obs = self._copied(self._env.reset(seed=seed)[0])
            return self._obs
        can_reset = hasattr(self._env, "reset")
        if self._has_started and not can_reset:
            self.close()
            self._env = self._remake()
            self._meter = insert_meter(self._env, LanesMeter)
            seed_globals(seed)
        if callable(getattr(self._env, "seed", None)):
            self._env.seed(seed)
        if can_reset and (self._has_started or not keeps_first_state):
            self._env.reset()
        self._has_started = True
        self._obs = self._copied(self._env.get_observations())
        return self._obs

    def step(self, action: Tensor) -> TensorStep:
        """Takes [lanes, ...] actions. The simulator gets a copy, clipped to any bounds."""
        if self._action_bounds:
            action = action.clamp(*self._action_bounds)
        dtype = getattr(torch, str(self.spaces.action.dtype))
        if action.is_floating_point() and not dtype.is_floating_point:
            action = action.round()
        result = self._env.step(action.to(dtype, copy=True))
        if not (isinstance(result, tuple) and len(result) in (4, 5)):
            raise EnvError(
                "step() must return (obs, reward, terminated, truncated, extras), or as a VecEnv "
                "does, (obs, rewards, dones, extras)"
            )
        if self._is_vec_env and len(result) == 5:
            raise EnvError(
                "a VecEnv's step() must return (obs, rewards, dones, extras), with any privileged "
                "observations as a group of obs"
            )
        given_obs, reward, *flags, given_extras = result
        obs = self._copied(given_obs)
        reward = self._column("reward", reward, torch.float32)
        terminated, truncated = self._ends(flags, given_extras)
        terminated = self.traits.terminated(terminated, truncated)
        ended = terminated | truncated
        score = None
        if self._meter:
            self._meter.check_final_obs(obs, given_extras)
            if isinstance(own := self._meter.take_score(), Tensor):
                score = self._column("reward", own, torch.float32)
        extras = self._kept(given_extras)

        if not self._restarts_lanes:
            next_obs = obs
            obs = self._restart(ended, obs, extras)
        else:
            final = final_obs_in(given_extras)
            self.has_given_final_obs |= final is not None
            next_obs = where_lanes(ended, self._obs if final is None else self._copied(final), obs)
        self._obs = obs
        return TensorStep(obs, reward, terminated, truncated, next_obs, score, extras)

    def render(self) -> Any:
        """Returns one frame for all the lanes, or None."""
        is_able = attribute(self._env, "render_mode") == "rgb_array"
        return attribute(self._env, "render")() if is_able else None

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

    def _ends(self, flags: list[Any], extras: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """Returns which lanes terminated, and which were truncated."""
        self.has_told_of_time_outs |= len(flags) == 2 or extras.get("time_outs") is not None
        if len(flags) == 2:
            return self._column("terminated", flags[0]), self._column("truncated", flags[1])
        done = self._column("dones", flags[0])
        if extras.get("time_outs") is None:
            return done, torch.zeros_like(done)
        # Some simulators leave a flag of `time_outs` standing after its lane has restarted.
        timed_out = self._column("time_outs", extras["time_outs"])
        return done & ~timed_out, done & timed_out

    def _restart(self, ended: Tensor, obs: Tree, extras: dict[str, Any]) -> Tree:
        """Resets the lanes that ended, and returns the observations to act on."""
        lanes = ended.nonzero().squeeze(1)
        if not len(lanes):
            return obs
        first_obs, of_the_reset = self._env.reset(env_ids=lanes)
        # The numbers of the episodes that have ended come only with the reset.
        if isinstance(log := self._kept(of_the_reset).get("log"), dict):
            extras["log"] = (extras.get("log") or {}) | log
        return where_lanes(ended, self._copied(first_obs), obs)

    def _copied(self, obs: Any) -> Tree:
        """Checks observations, and copies the entries that are not dropped."""
        leaves = flatten(_as_tree(obs))
        copies = {}
        for path, space in self._entries.items():
            leaf = leaves.get(path)
            if not (isinstance(leaf, Tensor) and leaf.shape == (self.lanes, *space.shape)):
                found = "missing" if leaf is None else f"of shape {list(np.shape(leaf))}"
                raise EnvError(
                    f'"{dotted(("obs", *path))}" was a tensor of shape '
                    f"{[self.lanes, *space.shape]} at first, and is now {found}"
                )
            copies[path] = leaf.detach().to(getattr(torch, str(space.dtype)), copy=True)
        return nest(copies)

    def _column(self, name: str, given: Any, dtype: torch.dtype = torch.bool) -> Tensor:
        if not (isinstance(given, Tensor) and given.numel() == self.lanes):
            raise EnvError(f"{name} must be a tensor of one number for each of {self.lanes} lanes")
        return given.detach().reshape(self.lanes).to(self.device, dtype, copy=True)

    def _kept(self, extras: Mapping[str, Any]) -> dict[str, Any]:
        """Copies the extras that were asked for. A simulator may reuse its dict and its tensors."""
        return {
            key: map_tree(_copied_extra, _as_tree(value)) if key in self._extra_keys else None
            for key, value in extras.items()
        }


def attribute(env: Any, name: str) -> Any:
    """Returns an attribute of a simulator, which may be under wrappers, or None."""
    return getattr(env, name, getattr(getattr(env, "unwrapped", None), name, None))


def _as_tree(value: Any) -> Tree:
    """Turns a TensorDict, or any other mapping, into plain dicts."""
    if hasattr(value, "items"):
        return {str(key): _as_tree(part) for key, part in value.items()}
    return value


def _copied_extra(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _observation_space(obs: Tree, declared: Any, lanes: int, path: KeyPath = ()) -> Space:
    """Returns the space of one lane of `obs`. An entry keeps a Gymnasium space that it fits."""
    if isinstance(obs, Mapping):
        inside = declared.spaces if isinstance(declared, spaces.Dict) else {}
        return spaces.Dict(
            {k: _observation_space(v, inside.get(k), lanes, (*path, k)) for k, v in obs.items()}
        )
    if not (isinstance(obs, Tensor) and obs.shape[:1] == (lanes,)):
        raise ConfigError(
            f'"{dotted(("obs", *path))}" must be a torch tensor with a row for each of {lanes} '
            "lanes. A simulator that gives NumPy arrays must be a gymnasium.vector.VectorEnv"
        )
    shape = tuple(obs.shape[1:])
    name = "float32" if obs.dtype == torch.bfloat16 else str(obs.dtype).removeprefix("torch.")
    dtype: Any = np.dtype(name)
    if isinstance(declared, ARRAY_SPACES) and (declared.shape, declared.dtype) == (shape, dtype):
        return declared
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, np.uint8)
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype)
    return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def _marked(action: Space, env: Any) -> Space:
    """Recognises the bounds that an rsl_rl wrapper makes of `clip_actions`, which is often 100."""
    clip = next(filter(None, (attribute(each, "clip_actions") for each in layers(env))), None)
    if not (isinstance(action, spaces.Box) and isinstance(clip, int | float) and clip > 1):
        return action
    is_the_clip = np.allclose(action.low, -clip) and np.allclose(action.high, clip)
    return SafetyClip(action.low, action.high, dtype=action.dtype.type) if is_the_clip else action


def _action_space(env: Any) -> Space:
    declared = attribute(env, "single_action_space")
    if isinstance(declared, ARRAY_SPACES):
        return declared
    if all(hasattr(declared, name) for name in ("low", "high", "shape")):  # This is mjlab's Box.
        low, high = (np.full(declared.shape, x, np.float32) for x in (declared.low, declared.high))
        return spaces.Box(low, high)
    if declared is None and (size := attribute(env, "num_actions")):
        return spaces.Box(-np.inf, np.inf, (int(size),))
    raise ConfigError(
        "a tensor vector needs num_actions, or a single_action_space that is not nested, "
        f"but this one has {declared}"
    )

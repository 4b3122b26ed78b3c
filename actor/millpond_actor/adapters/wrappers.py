"""Sees past the wrappers of any simulator: Gymnasium's, a PettingZoo game or a tensor vector."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium import vector

from millpond_actor.vectors.traits import Traits

# NormalizeObservation, NormalizeReward and their like keep their statistics in these attributes.
_OBS_STATISTICS = ("obs_rms", "ob_rms")
_REWARD_STATISTICS = ("return_rms", "ret_rms")
_IS_UPDATING = "update_running_mean"


def layers(env: Any) -> list[Any]:
    """Returns a simulator's wrappers, outermost first, and then the simulator itself."""
    found = [env]
    while name := inner_name(found[-1]):
        found.append(getattr(found[-1], name))
    return found


def inner_name(env: Any) -> str | None:
    """Returns the attribute in which a wrapper has what it wraps, or None if this is no wrapper.

    Outside Gymnasium, a wrapper is known by holding a simulator of the same lanes or agents.
    """
    if isinstance(env, gymnasium.Env | vector.VectorEnv):
        return "env" if isinstance(env, gymnasium.Wrapper | vector.VectorWrapper) else None
    for name in ("env", "aec_env"):
        inner = getattr(env, "__dict__", {}).get(name)
        if hasattr(inner, "step") and _players(inner) is not None:
            return name if _players(env) in (None, _players(inner)) else None
    return None


def _players(env: Any) -> Any:
    """Returns the agents of a game or the number of lanes of a vector, or else None."""
    if hasattr(env, "possible_agents"):
        return list(env.possible_agents)
    return getattr(env, "num_envs", getattr(getattr(env, "unwrapped", None), "num_envs", None))


def traits_of(env: Any, wraps_rewards: bool) -> Traits:
    """Looks at a simulator, at its wrappers, and at the environments of a Gymnasium vector."""
    found = [_traits(getter) for getter in _attribute_getters(env)]
    return Traits(*map(any, zip(*found, strict=True)))._replace(wraps_rewards=wraps_rewards)


def _traits(get: Callable[[str], Any]) -> Traits:
    def keeps(names: tuple[str, ...]) -> bool:
        has_any = any(get(name) is not None for name in names)
        return has_any and get(_IS_UPDATING) in (None, True)

    # Isaac Lab and mjlab have this setting, but leave it to their trainers to apply it.
    finite_horizon = bool(getattr(get("cfg"), "is_finite_horizon", False))
    return Traits(keeps(_OBS_STATISTICS), keeps(_REWARD_STATISTICS), finite_horizon)


def _attribute_getters(env: Any) -> list[Callable[[str], Any]]:
    """Returns a function for each layer, which gives one of its attributes or None."""
    inner = getattr(env, "unwrapped", env)
    getters: list[Callable[[str], Any]] = [partial(_own, each) for each in (*layers(env), inner)]
    if isinstance(inner, vector.SyncVectorEnv):
        getters += _attribute_getters(inner.envs[0])
    elif isinstance(inner, vector.AsyncVectorEnv):
        getters.append(partial(_in_another_process, inner))
    return getters


def _own(layer: Any, name: str) -> Any:
    """Returns a layer's attribute, but not one that its `__getattr__` fetches from another."""
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return None


def _in_another_process(envs: Any, name: str) -> Any:
    """Fetches only the one flag, since any other attribute may not survive being pickled."""
    if not all(envs.call("has_wrapper_attr", name)):
        return None
    return envs.get_attr(name)[0] if name == _IS_UPDATING else True

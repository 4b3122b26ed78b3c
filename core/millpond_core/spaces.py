"""Gymnasium spaces as plain data, so that they can travel and be stored."""

import json
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from millpond_core.errors import ConfigError

_ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete)


class Spaces(NamedTuple):
    """The spaces of one lane."""

    observation: spaces.Space[Any]
    action: spaces.Space[Any]

    def to_json(self) -> str:
        if not isinstance(self.action, _ACTION_SPACES):
            raise ConfigError(f"actions must be Box, Discrete or MultiDiscrete, not {self.action}")
        described = {"observation": _describe(self.observation), "action": _describe(self.action)}
        return json.dumps(described, sort_keys=True)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        described = json.loads(text)
        return cls(_build(described["observation"]), _build(described["action"]))


def _describe(space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "dict", "spaces": {key: _describe(each) for key, each in space.items()}}
    if isinstance(space, spaces.Box):
        low, high = (
            (bound.flat[0] if bound.size and (bound == bound.flat[0]).all() else bound).tolist()
            for bound in (space.low, space.high)
        )
        dtype = str(space.dtype)
        return {"type": "box", "low": low, "high": high, "shape": space.shape, "dtype": dtype}
    if isinstance(space, spaces.Discrete):
        return {"type": "discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "multi-discrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "multi-binary", "n": np.asarray(space.n).tolist()}
    raise ConfigError(
        "observations must be Box, Discrete, MultiDiscrete, MultiBinary or a Dict of those, "
        f"not {space}; gymnasium.wrappers.FlattenObservation turns most others into a Box"
    )


def _build(described: dict[str, Any]) -> spaces.Space[Any]:
    match described["type"]:
        case "dict":
            return spaces.Dict({key: _build(each) for key, each in described["spaces"].items()})
        case "box":
            shape, dtype = described["shape"], described["dtype"]
            low, high = (np.full(shape, described[bound], dtype) for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=dtype)
        case "discrete":
            return spaces.Discrete(described["n"], start=described["start"])
        case "multi-discrete":
            return spaces.MultiDiscrete(described["n"], start=described["start"])
        case "multi-binary":
            return spaces.MultiBinary(described["n"])
    raise ConfigError(f'unknown space type "{described["type"]}": it needs a newer Millpond')

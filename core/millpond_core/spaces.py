"""Gymnasium spaces as plain data, so that they can travel and be stored."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from millpond_core.errors import ConfigError

KIND = "kind"


class Branching(spaces.Dict):
    """Actions of several kinds, each with parameters of its own.

    ```
    Branching({"wait": Discrete(8), "shoot": Box(0, 1, (2,)), "give_up": None})
    ```

    An action is a dict: `action["kind"]` counts through the branches in the order given, and the
    entry of that branch's name holds its parameters. The other entries mean nothing.
    """

    def __init__(self, branches: Mapping[str, spaces.Space[Any] | None]) -> None:
        if not branches:
            raise ConfigError("a Branching space needs at least one branch")
        for name, space in branches.items():
            if not isinstance(name, str) or name in ("", KIND) or "." in name:
                raise ConfigError(f'a branch needs a name with no dot, other than "kind": {name!r}')
            if not (space is None or isinstance(space, spaces.Discrete) or _is_unit_box(space)):
                raise ConfigError(
                    f'branch "{name}" must be Discrete, a float Box from 0 to 1, or None, '
                    f"not {space}"
                )
        self.branches = dict(branches)
        given = [(name, space) for name, space in branches.items() if space is not None]
        super().__init__([(KIND, spaces.Discrete(len(branches))), *given])

    def __repr__(self) -> str:
        return f"Branching({self.branches})"


def _is_unit_box(space: object) -> bool:
    if not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)):
        return False
    return bool(space.low.size and (space.low == 0).all() and (space.high == 1).all())


_ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, Branching)


class Spaces(NamedTuple):
    """The spaces of one lane."""

    observation: spaces.Space[Any]
    action: spaces.Space[Any]

    def to_json(self) -> str:
        if not isinstance(self.action, _ACTION_SPACES):
            raise ConfigError(
                "actions must be Box, Discrete, MultiDiscrete or millpond.Branching, "
                f"not {self.action}"
            )
        described = {"observation": _describe(self.observation), "action": _describe(self.action)}
        return json.dumps(described, sort_keys=True)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        described = json.loads(text)
        return cls(_build(described["observation"]), _build(described["action"]))


def _describe(space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, Branching):  # as pairs, because their order counts
        pairs = [[k, None if s is None else _describe(s)] for k, s in space.branches.items()]
        return {"type": "branching", "branches": pairs}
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
        case "branching":
            return Branching({key: each and _build(each) for key, each in described["branches"]})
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

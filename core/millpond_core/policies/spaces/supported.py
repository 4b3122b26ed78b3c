"""The spaces that Millpond supports, and their form as JSON, in which they are sent and stored."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from millpond_core.data.arrays import Array
from millpond_core.data.tree import KeyPath, dotted
from millpond_core.errors import ConfigError
from millpond_core.policies.spaces.entries import SafetyClip, Space, entries

KIND = "kind"
_BY_TABLE = "by_table"
_MOST_BOUNDS_OF_AN_OBSERVATION = 4096


class Branching(spaces.Dict):
    """Actions of several kinds, each with parameters of its own.

    ```
    Branching({"wait": Discrete(8), "shoot": Box(0, 1, (2,)), "give_up": None})
    ```

    An action is a dict. `action["kind"]` is the number of the chosen branch, counting from 0 in the
    order given, and the entry of that branch's name holds its parameters. The other entries mean
    nothing.

    Args:
        branches: The space of each branch's parameters, by name: a `Discrete`, a float `Box` from 0
            to 1, or None for a branch with no parameters.

    Raises:
        ConfigError: There is no branch, a space is of another type, or a name is empty, holds a dot
            or is "kind".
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


class Spaces(NamedTuple):
    """The spaces of one lane."""

    observation: spaces.Space[Any]
    action: spaces.Space[Any]

    def to_json(self, details: bool = True) -> str:
        """Returns text that is equal for equal spaces.

        Args:
            details: Whether to give what does not decide if a saved policy fits: the dtype of a
                discrete space, the order of an action's keys, and whether a Box is a safety clip.

        Raises:
            ConfigError: Millpond cannot use one of the spaces. The message names the entry.
        """
        described = {}
        for noun, space in self._asdict().items():
            described[noun] = _Describer(noun, details).describe(space)
            if not entries(space):
                raise ConfigError(f"the {noun} space, {space}, holds nothing")
        return json.dumps(described, sort_keys=True)

    @classmethod
    def from_json(cls, text: str | bytes, table: str = "") -> Self:
        """Undoes `to_json`, or takes the spaces of a table's steps from what `spaces_of_run` gave.

        Raises:
            ConfigError: The text has a type of space that this version does not know.
        """
        described = json.loads(text)
        described = described.get(_BY_TABLE, {}).get(table, described)
        return cls(_build(described["observation"]), _build(described["action"]))

    def match(self, other: Self) -> bool:
        """Tells whether one policy fits both."""
        return self.to_json(details=False) == other.to_json(details=False)


def spaces_of_run(by_table: Mapping[str, Spaces]) -> bytes:
    """Returns as JSON the spaces of a run's first table, and of any that has others."""
    described = {table: json.loads(each.to_json()) for table, each in by_table.items()}
    first = next(iter(described.values()))
    others = {table: each for table, each in described.items() if each != first}
    return json.dumps(first | ({_BY_TABLE: others} if others else {}), sort_keys=True).encode()


class _Describer(NamedTuple):
    """Turns a space into plain values. `noun` is "observation" or "action"."""

    noun: str
    details: bool

    def describe(self, space: Space, path: KeyPath = (), in_dict: bool = False) -> dict[str, Any]:
        if isinstance(space, Branching):
            if path and self.noun == "action":
                raise ConfigError(
                    f'action "{dotted(path)}" is a Branching, which must be the whole action: '
                    "use gymnasium.spaces.OneOf for a choice inside another space"
                )
            # The branches are a list of pairs, since their order counts and JSON's keys are sorted.
            pairs = []
            for name, branch in space.branches.items():
                pairs.append([name, None if branch is None else self.describe(branch)])
            return {"type": "branching", "branches": pairs}
        if isinstance(space, spaces.Dict):
            inside = {
                str(key): self.describe(part, (*path, str(key)), in_dict=True)
                for key, part in space.items()
            }
            # An environment gets its actions with the keys in its own order, also from `predict`.
            has_order = self.details and self.noun == "action" and [*inside] != sorted(inside)
            return {"type": "dict", "spaces": inside} | ({"order": [*inside]} if has_order else {})
        if isinstance(space, spaces.Tuple | spaces.OneOf):
            listed = [self.describe(part, (*path, str(n))) for n, part in enumerate(space.spaces)]
            kind = "tuple" if isinstance(space, spaces.Tuple) else "one-of"
            return {"type": kind, "spaces": listed}
        if isinstance(space, spaces.Box):
            return {
                "type": "box",
                "low": self._bound(space.low, widest=np.min),
                "high": self._bound(space.high, widest=np.max),
                "shape": space.shape,
                "dtype": str(space.dtype),
                **({"safety_clip": True} if self.details and isinstance(space, SafetyClip) else {}),
            }
        if isinstance(space, spaces.MultiBinary):
            return {"type": "multi-binary", "n": np.asarray(space.n).tolist()}
        dtype = {"dtype": str(space.dtype)} if self.details and space.dtype != np.int64 else {}
        if isinstance(space, spaces.Discrete):
            return {"type": "discrete", "n": int(space.n), "start": int(space.start), **dtype}
        if isinstance(space, spaces.MultiDiscrete):
            sizes = space.nvec.tolist()
            return {"type": "multi-discrete", "n": sizes, "start": space.start.tolist(), **dtype}
        raise self._unusable(space, path, in_dict)

    def _bound(self, bound: Array, widest: Callable[..., Array]) -> Any:
        """Returns a bound as one number or as nested lists, which broadcast to the Box's shape.

        No policy needs each pixel's own bounds. If an observation has too many different ones, the
        pixels along an axis share the loosest of theirs.
        """
        if not bound.size:
            return bound.tolist()
        bound = without_repeats(bound)
        while self.noun == "observation" and bound.size > _MOST_BOUNDS_OF_AN_OBSERVATION:
            bound = without_repeats(widest(bound, int(np.argmax(bound.shape)), keepdims=True))
        return bound.item() if bound.size == 1 else bound.tolist()

    def _unusable(self, space: Space, path: KeyPath, in_dict: bool) -> ConfigError:
        name = f'{self.noun} "{dotted(path)}"' if path else f"the {self.noun}"
        wrapper = f"gymnasium.wrappers.Transform{self.noun.title()}"
        cure = f"turn it into arrays of a fixed size with {wrapper}"
        if in_dict and self.noun == "observation":
            cure = f'leave it out with env.drop_obs = ["{dotted(path)}"], or {cure}'
        return ConfigError(
            f"{name} is a {type(space).__name__}, which a policy cannot use: {cure}. Millpond "
            "takes Box, Discrete, MultiDiscrete and MultiBinary, in any Dict, Tuple or OneOf"
        )


def without_repeats(array: Array) -> Array:
    """Cuts to length 1 each axis along which an array that is not empty stays the same."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array


def _build(described: dict[str, Any]) -> Space:
    # Older versions of Gymnasium take no dtype for a Discrete, and so never give one.
    dtype = {"dtype": described["dtype"]} if "dtype" in described else {}
    match described["type"]:
        case "branching":
            branches = {}
            for name, branch in described["branches"]:
                branches[name] = None if branch is None else _build(branch)
            return Branching(branches)
        case "dict":
            keys = described.get("order") or sorted(described["spaces"])
            return spaces.Dict([(key, _build(described["spaces"][key])) for key in keys])
        case "tuple":
            return spaces.Tuple([_build(each) for each in described["spaces"]])
        case "one-of":
            return spaces.OneOf([_build(each) for each in described["spaces"]])
        case "box":
            low = np.full(described["shape"], described["low"], **dtype)
            high = np.full(described["shape"], described["high"], **dtype)
            return (SafetyClip if "safety_clip" in described else spaces.Box)(low, high, **dtype)
        case "discrete":
            return spaces.Discrete(described["n"], start=described["start"], **dtype)
        case "multi-discrete":
            return spaces.MultiDiscrete(described["n"], start=described["start"], **dtype)
        case "multi-binary":
            return spaces.MultiBinary(described["n"])
    raise ConfigError(f'unknown space type "{described["type"]}": it needs a newer Millpond')

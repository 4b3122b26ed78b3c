"""Brings what an earlier release stored into today's form. No other module knows the old forms.

A reader calls one function here with what it has read, and with the version of its format. Each
function is pure: it returns new data, and changes neither its arguments nor any file.

What a migration does is a fact about the past, so it never follows a change to the live code. That
is why the rules of old versions are written out here, even where today's are still the same.

The replay server imports this module, which therefore needs neither torch nor Gymnasium.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.errors import ConfigError
from millpond_core.proto import replay_pb2 as pb

CONFIG_VERSION = 3
POLICY_VERSION = 4
CHECKPOINT_VERSION = 5
SNAPSHOT_VERSION = 3

Record: TypeAlias = dict[str, Any]


def has_checksum(version: int) -> bool:
    """Tells whether a policy or a checkpoint of this version was written with a checksum."""
    return version >= 3


# Configs
#
# Version 2 added `policy.compat_version`, whose value 1 stood for the rules of version 1.
# Version 3 has a key for each of those rules instead, and a run's `fingerprint`. Its actors get
# the mappings of [env] in the order that they are written in, and not sorted.

_KINDS_BY_ALGORITHM = {"dqn": "q-network", "sac": "squashed-gaussian"}


def migrate_config(sections: Record, is_of_a_run: bool) -> Record:
    """Returns a config's sections in today's form. They have not been checked, and may be wrong.

    Args:
        sections: The config. Only one that Millpond wrote has its version, as `format`.
        is_of_a_run: Whether it is read to go on with its own run. A new run that is given a
            config of version 1 gets today's rules.

    Raises:
        ConfigError: A newer Millpond wrote the config.
    """
    version = sections.get("format", CONFIG_VERSION)
    if version not in range(1, CONFIG_VERSION + 1):
        raise ConfigError(f"this config has format {version!r}, which needs a newer Millpond")
    sections = _without(sections, "format")
    if is_of_a_run and version < 3 and isinstance(learners := sections.get("learners"), Mapping):
        sections["learners"] = {name: _with_mix_as_it_was(each) for name, each in learners.items()}
    policy, env = sections.get("policy"), sections.get("env", {})
    if not (isinstance(policy, Mapping) and isinstance(env, Mapping)):
        return sections
    if is_of_a_run and version < 3:
        as_they_were = {"clip_as_range": True, "see_into_vectors": False, "masks_from_info": False}
        env = as_they_were | _with_sorted_keys(env)
        policy = _with_critic_only(policy)
    rules = policy.get("compat_version", 1 if version == 1 and is_of_a_run else 2)
    if rules not in (1, 2):
        return sections
    if rules == 1 or (is_of_a_run and version < 3):
        env_keys = {
            "prefer_vector": rules == 1,
            "ints_as_floats": rules == 2,
            "whole_games": rules == 2,
            "allow_obs_statistics": rules == 1,
        }
        policy = _with_rules_as_keys(policy, rules, _policy_kind(sections))
        return sections | {"env": {**env, **env_keys}, "policy": policy}
    return sections | {"policy": _without(policy, "compat_version")}


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    return [*map(_with_sorted_keys, value)] if isinstance(value, list) else value


def _without(section: Mapping[str, Any], key: str) -> Record:
    return {name: value for name, value in section.items() if name != key}


def _with_mix_as_it_was(learner: Any) -> Any:
    """Releases trained on a dataset's rewards as they were, whatever the run's wrappers."""
    has_a_mix = isinstance(learner, Mapping) and learner.get("mix")
    return {"mix_rewards": "training", **learner} if has_a_mix else learner


def _with_critic_only(policy: Mapping[str, Any]) -> Record:
    """Gives the key to DQN's and SAC's policies, which acted on every entry without it."""
    is_built_in = {"encoder", "cnn_features", "set_features"} <= policy.keys()
    return {"critic_only": [], **policy} if is_built_in else dict(policy)


def _policy_kind(sections: Record) -> Any:
    """Returns `policy.kind`, which a config may leave to its main learner's algorithm."""
    try:
        algorithm = sections["learners"]["main"]["algorithm"]
        default = _KINDS_BY_ALGORITHM[algorithm]
    except (LookupError, TypeError):
        default = "actor-critic"
    return sections["policy"].get("kind", default)


def _with_rules_as_keys(policy: Mapping[str, Any], rules: int, kind: Any) -> Record:
    """Returns a [policy] section that has ordinary keys in place of `compat_version`."""
    section = _without(policy, "compat_version")
    section["scale_rewards_when"] = "stored" if rules == 1 else "drawn"
    if kind == "squashed-gaussian":
        section["allow_extreme_bounds"] = rules == 1
    # A user's subclass has a kind of its own, and is known by the keys that it inherits.
    is_actor_critic = kind == "actor-critic" or {"critic_only", "initial_log_std"} <= section.keys()
    if is_actor_critic and rules == 1:
        section["scale_actions"] = False
    return section


# Policies and checkpoints
#
# Version 2 gave each entry of a normaliser a count of its own, and added `compat_version`.
# Version 3 added a checksum.
# Version 4 of a policy stores how each image is read, which was worked out as the file was loaded.
# Version 4 of a checkpoint has Adam's moments by the names of their parameters, and not in a list.
# The attributes of the built-in algorithms lost their underscores, and the report has `execution`.
# Version 5 of a checkpoint has SAC's two critics as one tower, whose tensors have an axis for them.

_NORMALISER_COUNT = re.compile(r"(.*\.)?(parts|sets)\.\d+\.moments\.count|(states|changes)\.count")


def migrate_policy(
    weights: Record, section: Record, spaces: Record, version: int
) -> tuple[Record, Record]:
    """Returns a policy's weights and its [policy] section in today's form.

    Args:
        weights: Its tensors, by name.
        section: Its [policy] section.
        spaces: Its spaces, as plain values.
        version: That of its file.
    """
    if version < 2:
        weights = _with_a_count_for_each_entry(weights)
    if version < 4:
        rules = section.get("compat_version", 1)
        section = _with_rules_as_keys(section, rules, section["kind"])
        if {"encoder", "cnn_features", "set_features"} <= section.keys():
            section |= _image_keys(spaces["observation"], section, rules)
        section = _with_critic_only(section)
    return weights, section


def migrate_checkpoint(
    state: Any, version: int, parameter_names: Mapping[str, Sequence[str]]
) -> Any:
    """Returns a checkpoint's state in today's form.

    Args:
        state: All that the checkpoint holds.
        version: That of its file.
        parameter_names: For each optimiser of the algorithm, the parameters that it trains, in
            order. An old checkpoint does not say which of a network's tensors those are.
    """
    if version < 2:
        state = _with_a_count_for_each_entry(state)
    if version < 4:
        names = {name: _unstacked(name, each) for name, each in parameter_names.items()}
        algorithm = _with_moments_by_name(state["algorithm"], names)
        state = state | {"algorithm": algorithm, "report": state["report"] | {"execution": None}}
    if version < 5:
        state = state | {"algorithm": _with_stacked_critics(state["algorithm"])}
    return state


def _unstacked(optimizer: str, names: Sequence[str]) -> Sequence[str]:
    """Returns the names that an optimiser's parameters had while each critic had its own tower."""
    if optimizer != "critic_optimizer":
        return names
    inside = [name.removeprefix("tower.") for name in names if name.startswith("tower.")]
    others = [name for name in names if not name.startswith("tower.")]
    return [*others, *(f"towers.{critic}.{name}" for critic in (0, 1) for name in inside)]


def _with_stacked_critics(algorithm: Record) -> Record:
    if not {"critics", "target", "critic_optimizer", "log_temperature"} <= algorithm.keys():
        return algorithm

    def stacked(first: Any, second: Any) -> Any:
        if isinstance(first, tuple):  # They are Adam's two moments, and its count of steps.
            return stacked(first[0], second[0]), stacked(first[1], second[1]), first[2]
        both = first.new_empty(2, *first.shape)
        both[0], both[1] = first, second
        return both

    def joined(tensors: Any) -> Any:
        if not isinstance(tensors, Mapping):
            return tensors
        inside = [name[len("towers.0.") :] for name in tensors if name.startswith("towers.0.")]
        return {name: each for name, each in tensors.items() if not name.startswith("towers.")} | {
            f"tower.{name}": stacked(tensors[f"towers.0.{name}"], tensors[f"towers.1.{name}"])
            for name in inside
        }

    optimizer = algorithm["critic_optimizer"]
    if "moments" not in optimizer:
        return algorithm  # It is a user's algorithm, with torch's optimiser.
    return algorithm | {
        "critics": joined(algorithm["critics"]),
        "target": joined(algorithm["target"]),
        "critic_optimizer": optimizer | {"moments": joined(optimizer["moments"])},
    }


def _with_moments_by_name(algorithm: Record, names: Mapping[str, Sequence[str]]) -> Record:
    optimizer = algorithm.get("_optimizer")
    if not (isinstance(optimizer, Mapping) and "moments" in optimizer):
        return algorithm  # It is a user's algorithm, whose state is its own affair.
    parts = {name.removeprefix("_"): part for name, part in algorithm.items()}
    for name in parts.keys() & names.keys():
        moments = dict(zip(names[name], parts[name]["moments"], strict=False))
        parts[name] = parts[name] | {"moments": moments}
    return parts


def _with_a_count_for_each_entry(state: Any) -> Any:
    """Widens the count of every normaliser, in a state dict or in nested ones."""
    if not isinstance(state, Mapping):
        return state
    widened = {name: _with_a_count_for_each_entry(part) for name, part in state.items()}
    for name in filter(_NORMALISER_COUNT.fullmatch, map(str, state)):
        mean = state.get(f"{name.removesuffix('count')}mean")
        if mean is not None:
            widened[name] = state[name].expand(mean.shape).clone()
    return widened


def _image_keys(observation: Record, section: Record, rules: int) -> Record:
    """Returns the keys that say how a policy under these rules read each of its images."""
    images = dict(section.get("images", {}))
    scales: Record = {}
    convolutions: Record = {}
    for name, box in _boxes(observation):
        if len(box["shape"]) < 2:
            continue
        guess = _layout_1 if rules == 1 else _layout_2
        is_flat = section["encoder"] == "mlp"
        layout = images.setdefault(name, "flat" if is_flat else guess(box, section["encoder"]))
        if layout == "flat":
            continue
        if rules == 1:
            scales[name] = 1 / 255 if box["dtype"] == "uint8" else 1.0
        else:
            scales[name] = _scale_2(box, layout, section["normalize_obs"])
        if section["encoder"] in ("auto", "mlp", "cnn"):
            sides = [box["shape"][layout.index(letter)] for letter in "hw"]
            convolutions[name] = _convolutions(sides, most_cells=math.inf if rules == 1 else 400)
    return {"images": images, "image_scales": scales, "convolutions": convolutions}


def _boxes(space: Record, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Record]]:
    """Yields each Box in a stored space, after its dotted name."""
    if space["type"] == "box":
        yield ".".join(path) or "obs", space
    inside = dict(space["branches"]) if "branches" in space else space.get("spaces", {})
    for name, part in inside.items() if isinstance(inside, Mapping) else enumerate(inside):
        if part:
            yield from _boxes(part, (*path, str(name)))


def _bounds(box: Record) -> Array:
    """Returns a stored Box's low and high bounds as float64, [2, *shape]."""
    both = [np.full(box["shape"], box[each], box["dtype"]) for each in ("low", "high")]
    return np.array(both, np.float64)


def _layout_1(box: Record, encoder: str) -> str:
    shape = box["shape"]
    if len(shape) == 2 and encoder == "cnn":
        return "hw"
    if len(shape) == 3 and (encoder == "cnn" or box["dtype"] == "uint8"):
        return "hwc" if shape[2] < shape[0] else "chw"
    return "flat"


def _layout_2(box: Record, encoder: str) -> str:
    shape = box["shape"]
    ratings = []
    for axis in range(len(shape) - 1):
        sides, others = shape[axis : axis + 2], shape[:axis] + shape[axis + 2 :]
        ratings.append((min(sides) > max(others, default=0), sides[0] == sides[1], min(sides)))
    axis = ratings.index(max(ratings))
    is_large, is_bytes = min(shape[axis : axis + 2]) >= 32, box["dtype"] == "uint8"
    if len(shape) == 2:
        low, high = _bounds(box)
        is_image = is_large and (is_bytes or bool((low == 0).all() and (high == 1).all()))
    else:
        is_image = is_large or is_bytes
    if 0 in shape or not (is_image or encoder == "cnn"):
        return "flat"
    return ("c" * axis + "hw").ljust(len(shape), "c")


def _scale_2(box: Record, layout: str, normalizes: bool) -> float | list[float] | str:
    low, high = _bounds(box)
    extreme = 1e6 * np.clip(np.abs(np.clip(0, low, high)), 1, 1e100)
    if np.dtype(box["dtype"]).kind == "f":
        extreme = np.minimum(extreme, float(np.finfo(box["dtype"]).max))
    reach = np.where((low <= -extreme) | (high >= extreme), np.inf, np.maximum(-low, high))
    if normalizes and np.isinf(reach).any():
        return "standardize"
    by_channel = reach.max(axis=(layout.index("h"), layout.index("w"))).ravel().tolist()
    scales = [1 / each if 0 < each < math.inf else 1.0 for each in by_channel]
    return scales[0] if len(set(scales)) == 1 else scales


def _convolutions(sides: list[int], most_cells: float) -> list[list[int]]:
    if min(sides) < 36:
        plan = [[16, 3, 1, 1], [32, 3, 2, 1]]
        sides = [(side + 1) // 2 for side in sides]
    else:
        plan = [[32, 8, 4, 0], [64, 4, 2, 0], [64, 3, 1, 0]]
        sides = [(side - 28) // 8 for side in sides]
    while math.prod(sides) > most_cells:
        plan.append([64, 3, 2, 1])
        sides = [(side + 1) // 2 for side in sides]
    return plan


# Snapshots
#
# Version 2 gave a window table its flags, versions and state, and its oldest step's number.
# Version 3 has the fingerprint that the run's config.toml has.

_FIRST, _STARTS_A_WINDOW = 1, 2
_WINDOW_KEYS_1 = {"stride": 1, "episode_ends": "pad", "history": 0}


def migrate_snapshot(frames: Iterable[Record], version: int) -> Iterable[Record]:
    """Returns a snapshot's frames in today's form, each only as it is asked for.

    A frame has the keys "kind", "table", "notes" and "arrays".
    """
    if version < 2:
        frames = _with_whole_window_tables(frames)
    if version < 3:
        frames = map(_without_fingerprint, frames)
    return frames


def _without_fingerprint(frame: Record) -> Record:
    """Leaves the run unnamed until its learner is back.

    The old fingerprint left out every key that had its default, so it cannot be worked out again
    once a default has changed.
    """
    if frame["table"] or frame["kind"] != "server":
        return frame
    run = pb.Run.FromString(frame["arrays"]["run",].tobytes())
    run.ClearField("fingerprint")
    stored = np.frombuffer(run.SerializeToString(), np.uint8)
    return frame | {"arrays": frame["arrays"] | {("run",): stored}}


def _with_whole_window_tables(frames: Iterable[Record]) -> Iterator[Record]:
    capacities: dict[str, int] = {}
    # For each table, the steps that continue a lane, counted from the first of its next frame.
    continuing: dict[str, Array] = {}
    for frame in frames:
        name, notes, arrays = frame["table"], dict(frame["notes"]), dict(frame["arrays"])
        if not name and frame["kind"] == "server":
            notes["tables"] = dict(notes["tables"])
            for each, table in notes["tables"].items():
                if table["settings"]["kind"] == "window":
                    capacities[each] = table["settings"]["capacity"]
                    notes["tables"][each] = table | {"settings": table["settings"] | _WINDOW_KEYS_1}
        elif name in capacities and frame["kind"] == "windows":
            notes["oldest"] = max(notes["inserted"] - capacities[name], 0)
            notes |= {"field_updates": 0, "stale_field_updates": 0, "written_off": 0, "dataset": {}}
            for writer in map(str, range(len(notes["writers"]))):
                arrays[writer, "linked"] = arrays[writer, "episode"]
            continuing[name] = np.zeros(0, np.int64)
        elif name in capacities and frame["kind"] == "steps":
            ahead = arrays["next",]
            places = np.arange(len(ahead))
            led_to = np.concatenate([continuing[name], (places + ahead)[ahead > 0]])
            continuing[name] = led_to[led_to >= len(ahead)] - len(ahead)
            first = np.where(np.isin(places, led_to), 0, _FIRST)
            arrays["flags",] = (first + _STARTS_A_WINDOW).astype(np.uint8)
            arrays["version",] = np.full(len(ahead), -1, np.int64)
        elif name in capacities and frame["kind"] == "archive":
            arrays["version",] = np.full(arrays["mask",].shape, -1, np.int64)
            arrays["first",] = np.zeros(arrays["mask",].shape, bool)
        yield frame | {"notes": notes, "arrays": arrays}

"""Writes a window table's episodes as a Minari dataset."""

import logging
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from millpond_core.data.arrays import Array, as_words
from millpond_core.data.batch import Batch
from millpond_core.data.spec import Field
from millpond_core.data.tree import Tree, map_tree
from millpond_core.errors import ConfigError, MillpondError, suggest
from millpond_core.policies.entries import ARRAY_SPACES, Space, parts
from millpond_core.policies.spaces import Spaces

if TYPE_CHECKING:
    from minari.data_collector import EpisodeBuffer

log = logging.getLogger("millpond")

_NEEDED_FIELDS = ("obs", "next_obs", "action", "reward", "terminated", "truncated")
_USED_FIELDS = (*_NEEDED_FIELDS, "raw_reward", "censored", "info", "next_info")


class Source(NamedTuple):
    """A table to export.

    Attributes:
        name: Its name.
        description: What its `describe` returns.
        episodes: Its `episodes`, which takes the keyword `fields`.
        run_spaces: The spaces of the run that filled it, as JSON, or nothing if there was none.
    """

    name: str
    description: dict[str, Any]
    episodes: Any
    run_spaces: bytes


class Written(NamedTuple):
    folder: Path
    episodes: int
    steps: int
    left_out: list[str]


def choose_table(name: str | None, kinds: Mapping[str, str]) -> str:
    """Returns the table that `--table` names, or the only window table. `kinds` are by name."""
    windows = [table for table, kind in kinds.items() if kind == "window"]
    if name in windows or (name is None and len(windows) == 1):
        return name or windows[0]
    if not windows:
        raise ConfigError('there is no table of kind = "window", and no other keeps episodes')
    if name is None:
        raise ConfigError(f"choose a table with --table: {', '.join(windows)}")
    raise ConfigError(f'there is no window table "{name}"{suggest(name, windows)}')


def export(source: Source, to: str, env: str | None = None) -> Written:
    """Writes a dataset, whole or not at all.

    Args:
        source: The table.
        to: A Minari id such as "robot/grasps-v0", for Minari's own folder of datasets. Anything
            else is a folder.
        env: A Gymnasium id, for the dataset's spaces and its `env_spec`.
    """
    try:
        import minari
        from minari.dataset.minari_storage import MinariStorage
    except ImportError:
        raise ConfigError("datasets need Minari: pip install 'millpond[minari]'") from None
    spec = source.description["spec"]
    if spec is None:
        raise ConfigError(f'table "{source.name}" has never had a step')
    if missing := [name for name in _NEEDED_FIELDS if name not in spec]:
        raise ConfigError(
            f'a dataset needs {", ".join(missing)}, which table "{source.name}" lacks'
        )
    folder, dataset_id = _place_of(to)
    if folder.exists():
        raise ConfigError(f"{folder} exists already: choose another --to, or delete it")
    observation_space, action_space, env_spec = _environment_of(source, env)
    fields = [name for name in _USED_FIELDS if name in spec]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            unfinished = Path(scratch, folder.name)
            unfinished.mkdir()
            # By default Minari stores images as JPEG, which changes them.
            storage = MinariStorage.new(
                unfinished / "data", observation_space, action_space, jpeg_encoding=False
            )
            notes = {"dataset_id": dataset_id, "minari_version": minari.__version__}
            storage.update_metadata(notes | ({"env_spec": env_spec} if env_spec else {}))
            episodes = source.episodes(fields=fields)
            storage.update_episodes(_buffers(episodes, observation_space, action_space))
            counts = int(storage.total_episodes), int(storage.total_steps)
            if not all(counts):
                raise ConfigError(f'table "{source.name}" is empty')
            unfinished.rename(folder)
    except OSError as error:
        raise ConfigError(f"cannot write {folder}: {error.strerror or error}") from None
    return Written(folder, *counts, left_out=[name for name in spec if name not in fields])


def _place_of(to: str) -> tuple[Path, str]:
    """Returns a dataset's folder and its id."""
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    def is_an_id(text: str) -> bool:
        try:
            return parse_dataset_id(text)[2] is not None
        except (TypeError, ValueError):
            return False

    if is_an_id(to) and not to.startswith((".", "/", "~")):
        return Path(get_dataset_path()) / to, to
    folder = Path(to).expanduser().absolute()
    return folder, folder.name if is_an_id(folder.name) else "exported-v0"


def _environment_of(source: Source, env: str | None) -> tuple[Space, Space, str | None]:
    """Returns the best that is known of the observation space, the action space and `env_spec`."""
    from minari.serialization import deserialize_space

    spec = source.description["spec"]
    known: tuple[Space | None, Space | None] = None, None
    env_spec = None
    if env:
        try:
            with gymnasium.make(env) as made:
                known = made.observation_space, made.action_space
                env_spec = made.spec.to_json() if made.spec else None
        except gymnasium.error.Error as error:
            raise ConfigError(f"--env: {error}") from None
        if not (_fits(known[0], spec["obs"]) and _fits(known[1], spec["action"])):
            raise ConfigError(
                f'table "{source.name}" has obs {map_tree(str, spec["obs"])} and action '
                f"{map_tree(str, spec['action'])}, but {env} has {known[0]} and {known[1]}"
            )
    elif notes := source.description["dataset"]:
        known = (
            deserialize_space(notes["observation_space"]),
            deserialize_space(notes["action_space"]),
        )
        env_spec = notes.get("env_spec")
    elif source.run_spaces:
        known = Spaces.from_json(source.run_spaces)
    observation, action = (
        space if space is not None and _fits(space, fields) else _widest_space(fields)
        for space, fields in zip(known, (spec["obs"], spec["action"]), strict=True)
    )
    return observation, action, env_spec


def _fits(space: Space | None, fields: Tree) -> bool:
    """Says whether Minari can store this space, and these fields are its entries."""
    if isinstance(fields, Field):
        return type(space) in ARRAY_SPACES and getattr(space, "shape", None) == fields.shape
    inside = (
        parts(space) if space is not None and type(space) in (spaces.Dict, spaces.Tuple) else {}
    )
    assert inside is not None
    return inside.keys() == fields.keys() and all(_fits(inside[key], fields[key]) for key in inside)


def _widest_space(fields: Tree) -> Space:
    """Returns a space that has every value of these fields."""
    if not isinstance(fields, Field):
        return spaces.Dict({name: _widest_space(each) for name, each in fields.items()})
    dtype: Any = np.dtype("float32" if fields.dtype == "bfloat16" else fields.dtype).type
    if fields.dtype == "bool":
        return spaces.Box(0, 1, fields.shape, dtype)
    if issubclass(dtype, np.integer):
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, fields.shape, dtype)
    return spaces.Box(-np.inf, np.inf, fields.shape, dtype)


def _buffers(
    episodes: Iterable[Batch], observation_space: Space, action_space: Space
) -> Iterable["EpisodeBuffer"]:
    from minari.data_collector import EpisodeBuffer

    for episode in episodes:
        # A censored step, which can only be the last, has no outcome that could be trusted.
        if not (length := int(episode.info.mask.sum())):
            continue
        steps = map_tree(lambda each, length=length: each[:length], dict(episode))
        steps["truncated"][-1] |= not steps["terminated"][-1]
        has_infos = isinstance(steps.get("info"), Mapping) and "next_info" in steps
        observations = map_tree(_with_the_last, steps["obs"], steps["next_obs"])
        yield EpisodeBuffer(
            observations=_as_minari_has_it(observations, observation_space),
            actions=_as_minari_has_it(steps["action"], action_space),
            rewards=steps.get("raw_reward", steps["reward"]),
            terminations=steps["terminated"],
            truncations=steps["truncated"],
            infos=map_tree(_with_the_last, steps["info"], steps["next_info"])
            if has_infos
            else None,
        )


def _with_the_last(before: Array, after: Array) -> Array:
    """Joins an episode's X and next_X into T + 1 values."""
    if before.dtype != after.dtype or not np.array_equal(
        as_words(before[1:]), as_words(after[:-1])
    ):
        raise MillpondError(
            "a step's next_obs is not the obs of the step after it, which a Minari dataset cannot "
            "express: mark the last step of each episode as terminated or truncated"
        )
    return np.concatenate([before, after[-1:]])


def _as_minari_has_it(values: Tree, space: Space) -> Any:
    """Turns the entries of a Tuple, which a table has by number, back into a tuple."""
    if (inside := parts(space)) is None:
        return values
    converted = {name: _as_minari_has_it(values[name], part) for name, part in inside.items()}
    return tuple(converted.values()) if isinstance(space, spaces.Tuple) else converted

"""Writes a window table's episodes as a Minari dataset."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium
import numpy as np

from millpond.datasets.storable import escaped_keys, fits, storable_space, storable_values
from millpond_actor.vectors.actions import action_checker
from millpond_core.data.arrays import Array, as_words, widened
from millpond_core.data.batch import Batch
from millpond_core.data.dataset_spaces import ORIGINAL_KEYS
from millpond_core.data.tree import Tree, flatten, map_tree
from millpond_core.errors import ConfigError, MillpondError, suggest
from millpond_core.policies.spaces.entries import Space
from millpond_core.policies.spaces.supported import Spaces

if TYPE_CHECKING:
    from minari.data_collector import EpisodeBuffer

_NEEDED_FIELDS = ("obs", "next_obs", "action", "reward", "terminated", "truncated")
_INFOS = ("info", "next_info")
_A_PATH = re.compile(r'"(/|~|file:|\\\\|[A-Za-z]:[/\\](?!/))')  # It starts a string of JSON.


class ExportedTable(NamedTuple):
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


class _Environment(NamedTuple):
    """The best that is known of where a table's steps came from."""

    observation: Space | None = None
    action: Space | None = None
    env_spec: str | None = None


def choose_table(name: str | None, kinds: Mapping[str, str]) -> str:
    """Returns the table that `--table` names, or the only window table. `kinds` are by name."""
    windows = [table for table, kind in kinds.items() if kind == "window"]
    if name in windows or (name is None and len(windows) == 1):
        return name or windows[0]
    if not windows:
        raise ConfigError(
            "there is no window table, and no other kind keeps episodes: a run keeps its steps in "
            "one if it is started with --set tables.kept.kind=window"
        )
    if name is None:
        raise ConfigError(f"choose a table with --table: {', '.join(windows)}")
    raise ConfigError(f'there is no window table "{name}"{suggest(name, windows)}')


def export(source: ExportedTable, to: str, env: str | None = None) -> Written:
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
    known = _environment_of(source, env)
    has_infos = all(isinstance(spec.get(name), Mapping) for name in _INFOS)
    has_infos = has_infos and flatten(spec["info"]) == flatten(spec["next_info"])
    used = (*_NEEDED_FIELDS, "raw_reward", "censored", *(_INFOS if has_infos else ()))
    fields = [name for name in used if name in spec]
    left_out = [name for name in spec if name not in fields]
    escaped = escaped_keys(flatten({name: spec[name] for name in fields}))
    spaces = Spaces(
        storable_space(known.observation, spec["obs"], escaped),
        storable_space(known.action, spec["action"], escaped),
    )
    notes: dict[str, Any] = {"dataset_id": dataset_id, "minari_version": minari.__version__}
    if escaped:
        notes[ORIGINAL_KEYS] = {name: key for key, name in escaped.items()}
    if known.env_spec and _A_PATH.search(known.env_spec):
        left_out.append("the env_spec, which holds a path of this machine")
    elif known.env_spec:
        notes["env_spec"] = known.env_spec
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            unfinished = Path(scratch, folder.name)
            unfinished.mkdir()
            # By default Minari stores images as JPEG, which changes them.
            storage = MinariStorage.new(unfinished / "data", *spaces, jpeg_encoding=False)
            storage.update_metadata(notes)
            episodes = _episodes_of(source, fields)
            storage.update_episodes(_buffer(each, spaces, escaped) for each in episodes)
            counts = int(storage.total_episodes), int(storage.total_steps)
            if not all(counts):
                raise ConfigError(f'table "{source.name}" is empty')
            unfinished.rename(folder)
    except OSError as error:
        raise ConfigError(f"cannot write {folder}: {error.strerror or error}") from None
    return Written(folder, *counts, left_out)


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


def _spaces_of_actors(source: ExportedTable) -> Spaces | None:
    """Returns the spaces of the run, if it was its actors that filled the table."""
    has_actors = source.run_spaces and "config_hash" in source.description["spec"]
    return Spaces.from_json(source.run_spaces, source.name) if has_actors else None


def _environment_of(source: ExportedTable, env: str | None) -> _Environment:
    from minari.serialization import deserialize_space

    if env:
        return _named_environment(source, env)
    if notes := source.description["dataset"]:
        observation, action = (notes[f"{name}_space"] for name in ("observation", "action"))
        return _Environment(
            deserialize_space(observation), deserialize_space(action), notes.get("env_spec")
        )
    if source.run_spaces:
        run, spec = Spaces.from_json(source.run_spaces, source.name), source.description["spec"]
        if fits(run.observation, spec["obs"]) and fits(run.action, spec["action"]):
            return _Environment(*run)
    return _Environment()


def _named_environment(source: ExportedTable, env: str) -> _Environment:
    try:
        with gymnasium.make(env) as made:
            known = _Environment(made.observation_space, made.action_space)
            # Gymnasium cannot write the spec of an environment that was registered as a function.
            with suppress(TypeError, ValueError):
                known = known._replace(env_spec=made.spec.to_json() if made.spec else None)
    except gymnasium.error.Error as error:
        raise ConfigError(f"--env: {error}") from None
    spec = source.description["spec"]
    if not (fits(known.observation, spec["obs"]) and fits(known.action, spec["action"])):
        raise ConfigError(
            f'table "{source.name}" has obs {map_tree(str, spec["obs"])} and action '
            f"{map_tree(str, spec['action'])}, but {env} has {known.observation} and {known.action}"
        )
    run = _spaces_of_actors(source)
    if run and not run.match(Spaces(run.observation, made.action_space)):
        raise ConfigError(
            f"the run acted in {run.action}, but {env} acts in {known.action}: leave --env out"
        )
    return known


def _episodes_of(source: ExportedTable, fields: list[str]) -> Iterator[Tree]:
    """Yields each episode's steps, with the actions that its environment got."""
    run = _spaces_of_actors(source)
    episodes: Iterable[Batch] = source.episodes(fields=fields)
    for episode in episodes:
        # A censored step, which can only be the last, has no outcome that could be trusted.
        if not (length := int(episode.info.mask.sum())):
            continue
        steps = map_tree(lambda each, length=length: widened(each[:length]), dict(episode))
        steps["truncated"][-1] |= not steps["terminated"][-1]
        if run:  # Actors record an action as it was drawn, before it is clipped or rounded.
            steps["action"] = action_checker(run.action, length)(steps["action"])
        yield steps


def _buffer(steps: Tree, spaces: Spaces, escaped: Mapping[str, str]) -> "EpisodeBuffer":
    from minari.data_collector import EpisodeBuffer

    def observed(name: str, space: Space | None) -> Any:
        values = map_tree(_with_the_last, steps[name], steps[f"next_{name}"])
        return storable_values(values, space, escaped)

    return EpisodeBuffer(
        observations=observed("obs", spaces.observation),
        actions=storable_values(steps["action"], spaces.action, escaped),
        rewards=steps.get("raw_reward", steps["reward"]),
        terminations=steps["terminated"],
        truncations=steps["truncated"],
        infos=observed("info", None) if "info" in steps else None,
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

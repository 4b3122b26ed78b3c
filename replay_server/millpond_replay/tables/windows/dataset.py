"""Reads a Minari dataset as chunks, one for each episode."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from millpond_core.data.arrays import DTYPE_NAMES, DTYPES, Array
from millpond_core.data.chunk import Chunk
from millpond_core.data.dataset_spaces import ORIGINAL_KEYS, declared_entries, renamed
from millpond_core.data.spec import Spec
from millpond_core.data.tree import KeyPath, dotted, nest
from millpond_core.errors import ChunkError, ConfigError
from millpond_core.system.shard import Shard

log = logging.getLogger("millpond")


class _Form(NamedTuple):
    """The dtype of a field, and the shape of one step of it."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def fit(self, values: Array, path: KeyPath) -> Array:
        """Returns an episode's values in this form. People record lists as often as arrays."""
        given, wanted = ([n for n in each if n != 1] for each in (values.shape[1:], self.shape))
        is_flattened = min(len(given), len(wanted)) == 1 and math.prod(given) == math.prod(wanted)
        if given != wanted and not is_flattened:
            raise ConfigError(
                f"the dataset's {dotted(path)} has the shape {list(values.shape[1:])}, but its "
                f"space has {list(self.shape)}: give the dataset a space that has its values"
            )
        values = values.reshape(len(values), *self.shape)
        if self.dtype.kind not in "biuf":
            return values
        with np.errstate(invalid="ignore"):
            converted = values.astype(self.dtype, copy=False)
        if self.dtype.kind != "f" and converted is not values and (converted != values).any():
            raise ConfigError(
                f"the dataset's {dotted(path)} should be {self.dtype}, which cannot hold its value "
                f"{values[converted != values][0]}: give the dataset a space that has its values"
            )
        return converted


_Forms: TypeAlias = dict[KeyPath, _Form]


class UnevenError(Exception):
    """The episodes of a dataset differ in the forms of their rewards or `infos`."""


class Dataset:
    """A dataset on this machine, given by its folder or by its Minari id. It downloads nothing.

    Attributes:
        steps: The steps of its episodes. Of N shards, each has every Nth episode.
        spaces: Its spaces and its environment as Minari writes them, for exporting it again.
    """

    def __init__(self, source: str, shard: Shard) -> None:
        try:
            import minari
            from minari.serialization import serialize_space
        except ImportError:
            raise ConfigError("datasets need Minari: pip install 'millpond[minari]'") from None
        self._source = source
        folder = Path(source).expanduser()
        with self._reading():
            try:
                if folder.is_dir():
                    data = folder / "data"
                    self._dataset = minari.MinariDataset(data if data.is_dir() else folder)
                else:
                    self._dataset = minari.load_dataset(source)
            except FileNotFoundError:
                raise ConfigError(
                    f'"{source}" is neither a folder nor the id of a dataset on this machine: '
                    "`minari list local` shows those, and `minari download ID` fetches one"
                ) from None
            self._own_episodes = self._dataset.episode_indices[shard.number :: shard.total]
            described = self._dataset.storage.get_episode_metadata(self._own_episodes)
            self.steps = sum(int(each["total_steps"]) for each in described)
        metadata = self._dataset.storage.metadata
        self._original_keys: dict[str, str] = metadata.get(ORIGINAL_KEYS, {})
        self.spaces = {
            name: json.dumps(renamed(serialize_space(metadata[name], False), self._original_keys))
            for name in ("observation_space", "action_space")
        }
        if env_spec := metadata.get("env_spec"):
            self.spaces["env_spec"] = env_spec
        self._surveyed: _Forms | None = None
        if shard.total > 1:  # The shards' tables must agree, whichever episodes each has.
            self.survey()

    def survey(self) -> None:
        """Reads all the episodes, to find forms that hold the rewards and `infos` of each.

        Minari stores each episode in the dtype that it came in, so one that earned only 0 may have
        integers where the others have fractions.
        """
        episodes = self._episodes(self._dataset.episode_indices)
        seen = [_undeclared_forms(self._arrays_of(each), len(each)) for each in episodes]
        self._surveyed = _common(seen)
        if irregular := sorted(map(dotted, set().union(*seen) - self._surveyed.keys())):
            log.warning(
                "the dataset's %s is left out: a field needs numbers of one shape on every step "
                "of every episode",
                ", ".join(irregular),
            )

    def chunks(self, spec: Spec | None) -> Iterator[Chunk]:
        """Yields each episode as one lane. If a spec is given, other fields are left out.

        Raises:
            UnevenError: An episode differs from the first. After `survey`, this cannot happen.
        """
        forms: dict[KeyPath, _Form] = {}
        first = None
        for episode in self._episodes(self._own_episodes):
            recorded = self._arrays_of(episode)
            own = _undeclared_forms(recorded, len(episode))
            if first is None:
                first = own
                forms = self._forms(
                    _common([own]) if self._surveyed is None else self._surveyed, spec
                )
            if self._surveyed is None and (own != first or None in own.values()):
                raise UnevenError
            try:
                chunk = _as_chunk(episode, recorded, forms, spec)
            except (ChunkError, ConfigError) as error:
                raise ConfigError(f"in episode {episode.id}, {error}") from None
            yield chunk

    def _declared_forms(self) -> dict[KeyPath, _Form]:
        """Returns the entries of observations and actions that are numbers, as their spaces say."""
        forms: dict[KeyPath, _Form] = {}
        for field, space in (("obs", "observation_space"), ("action", "action_space")):
            entries = declared_entries(self.spaces[space], (field,))
            numeric = {p: _Form(each.dtype, each.shape) for p, each in entries.items() if each}
            if not numeric:
                raise ConfigError(f"the dataset's {field} has no numbers, and a table has no text")
            if texts := sorted(map(dotted, entries.keys() - numeric.keys())):
                log.info("the dataset's text, %s, is left out", ", ".join(texts))
            forms |= numeric
        return forms

    def _forms(self, recorded: _Forms, spec: Spec | None) -> _Forms:
        """Adds the forms that the spaces declare, and gives all of them a spec's dtypes."""
        forms = self._declared_forms() | recorded
        for path, field in (spec.fields if spec else {}).items():
            if path in forms:
                forms[path] = forms[path]._replace(dtype=DTYPES[field.dtype])
        return forms

    def _arrays_of(self, episode: Any) -> dict[KeyPath, Array]:
        arrays = {
            **_leaves(episode.observations, ("obs",)),
            **_leaves(episode.actions, ("action",)),
            **_leaves(episode.infos or {}, ("info",)),
            # This keeps the bits that the float32 of "reward" lacks.
            ("raw_reward",): _without_unit_axis(episode.rewards),
        }
        original = self._original_keys
        return {tuple(original.get(k, k) for k in path): each for path, each in arrays.items()}

    def _episodes(self, indices: Any) -> Iterator[Any]:
        """Yields those of these episodes that have steps."""
        with self._reading():
            yield from filter(len, self._dataset.iterate_episodes(indices))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (AssertionError, ImportError, LookupError, OSError, RuntimeError, ValueError) as e:
            raise ConfigError(f'Minari cannot read "{self._source}": {str(e) or repr(e)}') from None


def _as_chunk(
    episode: Any, recorded: Mapping[KeyPath, Array], forms: _Forms, spec: Spec | None
) -> Chunk:
    columns: dict[KeyPath, Array] = {
        ("reward",): _without_unit_axis(episode.rewards),
        ("terminated",): _without_unit_axis(episode.terminations),
        ("truncated",): _without_unit_axis(episode.truncations),
    }
    for path, form in forms.items():
        if path not in recorded:
            raise ConfigError(f"the dataset lacks the entry {dotted(path)}")
        values = form.fit(recorded[path], path)
        if path[0] in ("obs", "info"):
            if len(values) != len(episode) + 1:
                raise ConfigError(
                    f"{dotted(path)} has {len(values)} values for {len(episode)} steps: record one "
                    "more than there are actions, starting with what reset() returned"
                )
            columns[f"next_{path[0]}", *path[1:]] = values[1:]
            values = values[:-1]
        columns[path] = values
    wanted = [path for path in columns if spec is None or path in spec.fields]
    return Chunk.of(nest({path: columns[path][:, None] for path in wanted}))


def _undeclared_forms(arrays: Mapping[KeyPath, Array], steps: int) -> dict[KeyPath, _Form | None]:
    """Returns the forms of an episode's rewards and `infos`, with None for what is no field."""
    forms: dict[KeyPath, _Form | None] = {}
    for path, values in arrays.items():
        if path[0] in ("raw_reward", "info"):
            rows = steps + 1 if path[0] == "info" else steps  # A reset gives an info too.
            is_a_field = values.dtype in DTYPE_NAMES and values.shape[:1] == (rows,)
            forms[path] = _Form(values.dtype, values.shape[1:]) if is_a_field else None
    return forms


def _common(episodes: Sequence[Mapping[KeyPath, _Form | None]]) -> _Forms:
    """Returns the entries that all these episodes have in one shape, in a dtype that holds all."""
    forms = {}
    for path in sorted(set().union(*episodes)):
        sound = [form for each in episodes if (form := each.get(path))]
        if len(sound) == len(episodes) and len({form.shape for form in sound}) == 1:
            forms[path] = _Form(np.result_type(*{form.dtype for form in sound}), sound[0].shape)
    return forms


def _leaves(value: Any, path: KeyPath) -> dict[KeyPath, Array]:
    """Flattens Dicts and Tuples. A Tuple's entries are named "0", "1", and so on, as an actor's."""
    if not isinstance(value, Mapping | tuple):
        return {path: np.asarray(value)}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {p: leaf for key, part in parts for p, leaf in _leaves(part, (*path, str(key))).items()}


def _without_unit_axis(values: Array) -> Array:
    """Returns [T, 1] values as [T], and any others as they are."""
    return values[:, 0] if values.shape[1:] == (1,) else values

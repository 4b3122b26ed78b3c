"""Reads a Minari dataset as chunks, one for each episode."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from millpond_core.data.arrays import DTYPE_NAMES, Array
from millpond_core.data.chunk import Chunk
from millpond_core.data.spec import Spec
from millpond_core.data.tree import KeyPath, dotted, nest
from millpond_core.errors import ConfigError
from millpond_core.system.shard import Shard

log = logging.getLogger("millpond")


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
        folder = Path(source).expanduser()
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
        except (ImportError, KeyError, OSError, ValueError) as error:
            raise ConfigError(f'Minari cannot read "{source}": {error}') from None
        self._own_episodes = self._dataset.episode_indices[shard.number :: shard.total]
        described = self._dataset.storage.get_episode_metadata(self._own_episodes)
        self.steps = sum(int(each["total_steps"]) for each in described)
        self.spaces = {
            "observation_space": serialize_space(self._dataset.observation_space),
            "action_space": serialize_space(self._dataset.action_space),
        }
        if env_spec := self._dataset.storage.metadata.get("env_spec"):
            self.spaces["env_spec"] = env_spec

    def chunks(self, spec: Spec | None) -> Iterator[Chunk]:
        """Yields each episode as one lane. If a spec is given, other fields are left out."""
        info_paths = self._regular_infos()
        for episode in self._dataset.iterate_episodes(self._own_episodes):
            columns = {
                **_leaves(episode.actions, ("action",)),
                ("reward",): episode.rewards,
                ("raw_reward",): episode.rewards,  # This keeps the bits that a float32 lacks.
                ("terminated",): episode.terminations,
                ("truncated",): episode.truncations,
            }
            infos = _leaves(episode.infos or {}, ("info",))
            observed = _leaves(episode.observations, ("obs",)) | {p: infos[p] for p in info_paths}
            for (name, *keys), each in observed.items():
                columns[name, *keys] = each[:-1]
                columns[f"next_{name}", *keys] = each[1:]
            wanted = [path for path in columns if spec is None or path in spec.fields]
            if len(episode):
                yield Chunk.of(nest({path: columns[path][:, None] for path in wanted}))

    def _regular_infos(self) -> list[KeyPath]:
        """Returns the entries of `infos` that are numbers of one shape beside every observation."""
        kinds: dict[KeyPath, set[object]] = {}
        for number, episode in enumerate(self._dataset.iterate_episodes()):
            infos = _leaves(episode.infos or {}, ("info",))
            if not (infos or kinds):
                return []
            for path in kinds.keys() | infos.keys():
                kind = _kind_of(infos.get(path), rows=len(episode) + 1)
                kinds.setdefault(path, {None} if number else set()).add(kind)
        regular = sorted(
            path for path, each in kinds.items() if len(each) == 1 and None not in each
        )
        if irregular := sorted(map(dotted, kinds.keys() - regular)):
            log.warning(
                "the dataset's %s cannot be loaded: a field has numbers of one shape on each step",
                ", ".join(irregular),
            )
        return regular


def _leaves(value: Any, path: KeyPath) -> dict[KeyPath, Array]:
    """Flattens Dicts and Tuples. A Tuple's entries are named "0", "1", and so on, as an actor's."""
    if not isinstance(value, Mapping | tuple):
        return {path: np.asarray(value)}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {p: leaf for key, part in parts for p, leaf in _leaves(part, (*path, str(key))).items()}


def _kind_of(array: Array | None, rows: int) -> object:
    """Returns the dtype and the shape of one row, or None if the array could not be a field."""
    if array is None or array.dtype not in DTYPE_NAMES or array.shape[:1] != (rows,):
        return None
    return array.dtype, array.shape[1:]

"""Makes sure that the datasets that a learner reads mean what the run's own steps would."""

from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from millpond_core.client.run import RunClient
from millpond_core.data.arrays import DTYPES
from millpond_core.data.batch import Batch
from millpond_core.data.dataset_spaces import Entry, declared_entries
from millpond_core.data.tree import KeyPath, at, dotted, flatten
from millpond_core.errors import ConfigError
from millpond_core.policies.base import Policy
from millpond_core.policies.spaces.entries import EXTREME_BOUND, Space, bounds, entries
from millpond_core.policies.spaces.supported import Spaces
from millpond_learner.settings import Job, TDSettings


def check_datasets(client: RunClient, job: Job, spaces: Spaces) -> None:
    """Refuses a dataset whose observations or actions are not those of the run's environment.

    It may have further entries, as it does where the run has `env.drop_obs`.
    """
    wanted = entries(spaces.observation, ("obs",)) | entries(spaces.action, ("action",))
    for table, description in _datasets_of(client, job).items():

        def refuse(path: KeyPath, found: str, table: str = table) -> NoReturn:
            raise ConfigError(
                f"the run's {dotted(path)} is {wanted[path]}, but the dataset of tables.{table} "
                f"has {found}: load one that was recorded with the run's environment and wrappers"
            )

        fields = flatten(description["spec"])
        declared = declared_entries(description["dataset"]["observation_space"], ("obs",))
        declared |= declared_entries(description["dataset"]["action_space"], ("action",))
        to_read = []
        for path, space in wanted.items():
            if (field := fields.get(path)) is None or (entry := declared.get(path)) is None:
                refuse(path, "only " + ", ".join(dotted(p) for p in fields if p[0] == path[0]))
            is_float = DTYPES[field.dtype].kind == "f"
            if field.shape != space.shape or is_float != (space.dtype.kind == "f"):
                refuse(path, str(field))
            if _has_bounds(entry):
                if not _has_the_bounds_of(entry, space):
                    refuse(path, f"values from {_brief(entry.low)} to {_brief(entry.high)}")
            elif path[0] == "action" or not isinstance(space, Box):
                to_read.append(path)  # Its space says nothing, so its values must.
        for episode in client.episodes(table, fields=[*map(dotted, to_read)]) if to_read else ():
            for path in to_read:
                values, (low, high) = at(episode, path), bounds(wanted[path])
                # The run's bounds may have been rounded to a float32.
                values = values.astype(wanted[path].dtype) if values.dtype.kind == "f" else values
                if (outside := (values < low) | (values > high)).any():
                    refuse(path, f"the value {values[outside][0]}")


class MixedDatasets:
    """Treats the datasets' windows in a batch as the run's environment treats its own steps."""

    def __init__(self, client: RunClient, job: Job, policy: Policy) -> None:
        self._job = job
        self._tables = list(_datasets_of(client, job))
        self._has_game_rewards = getattr(job.learner, "mix_rewards", None) == "game"
        self._action_bounds: list[Tensor] = []
        if self._tables and isinstance(space := policy.action_space, Box):
            device = next(policy.parameters()).device
            self._action_bounds = [torch.tensor(each, device=device) for each in bounds(space)]

    def as_in_the_run(self, batch: Batch, check: bool) -> Batch:
        """Clips their actions and their rewards.

        Raises:
            ConfigError: With `check`, the run's own steps show that its rewards are changed in a
                way that this cannot repeat.
        """
        if not self._tables:
            return batch
        columns = dict(batch)
        info = batch.info
        of_datasets = torch.ones_like(info.key, dtype=torch.bool)
        if info.table is not None:
            each_table = [info.table == info.tables.index(table) for table in self._tables]
            of_datasets = torch.stack(each_table).any(0)

        def replace(name: str, values: Tensor) -> None:
            rows = of_datasets.view(-1, *[1] * (values.ndim - 1))
            columns[name] = values.where(rows, batch[name])

        if self._action_bounds and "action" in batch:
            replace("action", batch["action"].clamp(*self._action_bounds).to(batch["action"].dtype))
        if self._has_game_rewards:
            replace("reward", batch["reward"].clamp(*self._job.reward_bounds))
            if check and "raw_reward" in batch:
                self._check_rewards(batch, ~of_datasets[:, None] & info.mask)
        return Batch(columns, info)

    def _check_rewards(self, batch: Batch, own_steps: Tensor) -> None:
        score, reward = batch["raw_reward"].float(), batch["reward"]
        is_as_expected = reward.isclose(score.clamp(*self._job.reward_bounds), 1e-4, 1e-6)
        # The reward of an action that lasts many ticks is discounted, and its score is not.
        odd = own_steps & ~is_as_expected & (batch.get("ticks", 1) == 1)
        if odd.any():
            name = self._job.name
            raise ConfigError(
                f"the run trains on a reward of {reward[odd][0]:g} where its game gives "
                f"{score[odd][0]:g}, and cannot do the same to the rewards of learners.{name}.mix: "
                + TDSettings.cure_for_mixed_rewards(name)
            )


def _datasets_of(client: RunClient, job: Job) -> dict[str, dict[str, Any]]:
    """Returns the description of each table that has loaded a dataset in place of actors."""
    tables = job.learner.table_names if job.run.is_offline else getattr(job.learner, "mix", ())
    described = {table: client.describe(table) for table in tables}
    return {table: each for table, each in described.items() if each["dataset"] and each["spec"]}


def _has_bounds(entry: Entry) -> bool:
    """Says whether an entry has any bound but those of its dtype."""
    least, most = -EXTREME_BOUND, EXTREME_BOUND
    if entry.dtype.kind in "iu":
        least, most = max(least, np.iinfo(entry.dtype).min), min(most, np.iinfo(entry.dtype).max)
    return bool((entry.low > least).any() or (entry.high < most).any())


def _has_the_bounds_of(entry: Entry, space: Space) -> bool:
    """Compares bounds where both sides have one, since versions of a task differ in the others."""
    for theirs, ours in zip((entry.low, entry.high), bounds(space), strict=True):
        pair = np.stack(np.broadcast_arrays(theirs, ours)).astype(np.float64)
        pair = pair[:, (abs(pair) < EXTREME_BOUND).all(axis=0)]
        if not np.allclose(pair[0], pair[1], atol=0):
            return False
    return True


def _brief(bound: Any) -> str:
    return str(bound.flat[0]) if np.unique(bound).size == 1 else str(bound)

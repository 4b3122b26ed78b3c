"""What an actor checks of a chunk before it sends any of it.

`Chunk` has the checks that hold for every writer, such as that ticks are from 1 up.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from millpond_actor.vectors.info import Array
from millpond_core.errors import ChunkError
from millpond_core.policies.inputs import Choice
from millpond_core.spaces import KIND
from millpond_core.tree import Path, Tree, at, dotted, flatten

Flags: TypeAlias = npt.NDArray[np.bool_]
TOLERANCE = 1e-6


class ChunkChecks:
    """For one vector's chunks, in order. `conditions` are entries of the observation."""

    def __init__(self, choices: Sequence[Choice], conditions: Sequence[Path]) -> None:
        self._choices, self._conditions = choices, conditions
        self._last: dict[Path, Array] = {}  # of each lane's last real step

    def check(self, columns: Tree, states: dict[Path, Array]) -> None:
        """`states` is the recurrent state after each step. A refusal changes nothing here."""
        self._real = ~columns.get("skip", np.zeros_like(columns["terminated"]))
        # First, since a state that is not finite makes nonsense of the rest.
        for path, state in states.items():
            name = dotted(("state", *path))
            self._refuse_any(~np.isfinite(state), f'the recurrent "{name}" is not finite')
        for choice in self._choices:
            self._check_mask(columns, choice)
        if "log_prob_parts" in columns and "log_prob" in columns:
            parts = np.stack([*flatten(columns["log_prob_parts"]).values()]).astype(np.float64)
            error = abs(parts.sum(0) - columns["log_prob"])
            fits = error <= TOLERANCE * np.maximum(abs(parts).sum(0), 1)
            self._refuse_any(~fits, '"log_prob_parts" do not add up to "log_prob"')
        self._check_episodes(columns)

    def _check_mask(self, columns: Tree, choice: Choice) -> None:
        name, allowed = dotted(choice.mask), at(columns["obs"], choice.mask) != 0
        chosen = at(columns["action"], choice.action).reshape(*allowed.shape[:2], -1)
        taken = needed = self._real
        if choice.kind is not None:
            taken = needed = columns["action"][KIND] == choice.kind
            kinds = [each.mask for each in self._choices if each.action == (KIND,)]
            # A kind that is forbidden need have no parameter that is allowed.
            needed = at(columns["obs"], kinds[0])[..., choice.kind] != 0 if kinds else self._real
        offsets = np.cumsum(choice.sizes) - choice.sizes
        empty = ~np.logical_or.reduceat(allowed, offsets, axis=2)
        self._refuse_any(empty & needed[..., None], f'the mask "{name}" allows nothing')
        index = np.clip(chosen.astype(np.int64) - choice.starts, 0, choice.sizes - 1) + offsets
        forbidden = ~np.take_along_axis(allowed, index, 2) & taken[..., None]
        self._refuse_any(forbidden, f'the action is one that the mask "{name}" forbids')

    def _check_episodes(self, columns: Tree) -> None:
        ids, ended = columns["episode_id"], columns["terminated"] | columns["truncated"]
        now: dict[Path, Array] = {("ended",): ended, ("id",): ids}
        now |= {("obs", *path): at(columns["obs"], path) for path in self._conditions}
        # Before its first chunk, a lane is as if at the end of an episode of another id.
        last = self._last or {path: column[0] for path, column in now.items()} | {
            ("ended",): np.ones_like(ended[0]),
            ("id",): ids[0] - 1,
        }
        rows = np.arange(1, len(ids) + 1)[:, None] * self._real
        latest = np.maximum.accumulate(np.vstack([0 * rows[:1], rows])), np.arange(ids.shape[1])
        held = {path: np.concatenate([last[path][None], now[path]])[latest] for path in now}
        follows_an_end, same_id = held["ended",][:-1], held["id",][:-1] == ids
        self._refuse_any(follows_an_end & same_id, '"episode_id" stays after an episode\'s end')
        self._refuse_any(~follows_an_end & ~same_id, '"episode_id" changes inside an episode')
        starts = columns["episode_start"] != 0
        self._refuse_any(starts != follows_an_end, '"episode_start" disagrees with the end flags')
        for path in self._conditions:
            value, fault = now["obs", *path], f'the condition "{dotted(path)}" changes'
            changed = _any(value != held["obs", *path][:-1]) & ~follows_an_end
            changed |= _any(value != at(columns["next_obs"], path))
            self._refuse_any(changed, f"{fault} inside an episode")
        self._last = {path: column[-1] for path, column in held.items()}

    def _refuse_any(self, wrong: Flags, fault: str) -> None:
        if wrong.any() and (found := _any(wrong) & self._real).any():
            step, lane = np.argwhere(found)[0]
            raise ChunkError(f"at step {step} of lane {lane}, {fault}; nothing was sent")


def _any(flags: Flags) -> Flags:
    return np.asarray(flags.reshape(*flags.shape[:2], -1).any(axis=2))

"""What an actor checks of a chunk before it sends any of it.

`Chunk` itself has the checks that hold for every writer, such as that a step has at least one tick.
"""

from collections.abc import Sequence

import numpy as np

from millpond_actor.vectors.base import Flags
from millpond_core.data.arrays import Array
from millpond_core.data.tree import KeyPath, Tree, at, dotted, flatten
from millpond_core.errors import ChunkError
from millpond_core.policies.spaces.inputs import MaskedChoice
from millpond_core.policies.spaces.supported import KIND

_LOG_PROB_TOLERANCE = 1e-6
_ENDED = ("ended",)
_EPISODE_ID = ("episode_id",)


class ChunkChecks:
    """Checks the chunks of one vector, in order. Steps that are marked `skip` do not count.

    Args:
        choices: The parts of the action that have a mask.
        conditions: The entries of the observation that must not change inside an episode.
    """

    def __init__(self, choices: Sequence[MaskedChoice], conditions: Sequence[KeyPath]) -> None:
        self._choices = choices
        self._conditions = conditions
        self._last_step: dict[KeyPath, Array] = {}  # It holds each lane's last real step.

    @property
    def reads(self) -> list[KeyPath]:
        """The parts of the observations and of the action that `check` looks at."""
        masks = [("obs", *each.mask) for each in self._choices]
        conditions = [(name, *path) for name in ("obs", "next_obs") for path in self._conditions]
        return [*masks, *conditions, *([("action",)] if masks else [])]

    def check(self, columns: Tree, states: dict[KeyPath, Array]) -> None:
        """Checks the next chunk. One that is refused is not remembered.

        Args:
            columns: The chunk's fields, [T, B, ...].
            states: The recurrent state after each step, [T, B, ...].

        Raises:
            ChunkError: The message names the fault, with its step and lane.
        """
        real = ~columns.get("skip", np.zeros_like(columns["terminated"]))
        # This comes first, since a state that is not finite makes nonsense of the rest.
        for path, state in states.items():
            name = dotted(("state", *path))
            _refuse_any(~np.isfinite(state), real, f'the recurrent "{name}" is not finite')
        for choice in self._choices:
            self._check_mask(columns, choice, real)
        if "log_prob_parts" in columns and "log_prob" in columns:
            parts = np.stack([*flatten(columns["log_prob_parts"]).values()]).astype(np.float64)
            error = abs(parts.sum(0) - columns["log_prob"])
            fits = error <= _LOG_PROB_TOLERANCE * np.maximum(abs(parts).sum(0), 1)
            _refuse_any(~fits, real, '"log_prob_parts" do not add up to "log_prob"')
        self._check_episodes(columns, real)

    def _check_mask(self, columns: Tree, choice: MaskedChoice, real: Flags) -> None:
        """Checks that a mask allows something, and allows the action that was taken."""
        name = dotted(choice.mask)
        allowed = at(columns["obs"], choice.mask) != 0
        taken = real  # On these steps the choice was acted on.
        possible = real  # On these steps it could have been.
        if choice.kind is not None:
            taken = columns["action"][KIND] == choice.kind
            kind_masks = [each.mask for each in self._choices if each.action == (KIND,)]
            if kind_masks:
                possible = at(columns["obs"], kind_masks[0])[..., choice.kind] != 0
        empty = ~np.logical_or.reduceat(allowed, choice.offsets, axis=2)
        _refuse_any(empty & possible[..., None], real, f'the mask "{name}" allows nothing')
        forbidden = choice.forbids(allowed, at(columns["action"], choice.action)) & taken[..., None]
        _refuse_any(forbidden, real, f'the action is one that the mask "{name}" forbids')

    def _check_episodes(self, columns: Tree, real: Flags) -> None:
        """Checks each step's episode id, start flag and conditions against the step before it."""
        ids = columns["episode_id"]
        steps: dict[KeyPath, Array] = {
            _ENDED: columns["terminated"] | columns["truncated"],
            _EPISODE_ID: ids,
        }
        for path in self._conditions:
            steps["obs", *path] = at(columns["obs"], path)
        latest = _latest_real(steps, real, self._last_step or _step_before_first(steps))

        follows_an_end = latest[_ENDED][:-1]
        same_id = latest[_EPISODE_ID][:-1] == ids
        starts = columns["episode_start"] != 0
        _refuse_any(follows_an_end & same_id, real, '"episode_id" stays after an episode\'s end')
        _refuse_any(~follows_an_end & ~same_id, real, '"episode_id" changes inside an episode')
        _refuse_any(starts != follows_an_end, real, '"episode_start" disagrees with the end flags')
        for path in self._conditions:
            value = steps["obs", *path]
            changed = _any_in_step(value != latest["obs", *path][:-1]) & ~follows_an_end
            following = at(columns["next_obs"], path)
            # A terminated episode's final observation is never used, and need not be finite.
            is_void = columns["terminated"] & _any_in_step(~np.isfinite(following))
            changed |= _any_in_step(value != following) & ~is_void
            _refuse_any(changed, real, f'the condition "{dotted(path)}" changes inside an episode')
        self._last_step = {path: column[-1] for path, column in latest.items()}


def _step_before_first(steps: dict[KeyPath, Array]) -> dict[KeyPath, Array]:
    """Makes up a step for before a lane's first: the end of an episode with another id."""
    step = {path: column[0] for path, column in steps.items()}
    step[_ENDED] = np.ones_like(step[_ENDED])
    step[_EPISODE_ID] = step[_EPISODE_ID] - 1
    return step


def _latest_real(
    steps: dict[KeyPath, Array], real: Flags, step_before: dict[KeyPath, Array]
) -> dict[KeyPath, Array]:
    """Returns [T + 1, B, ...] columns whose row t is each lane's last real step before step t."""
    length, lanes = real.shape
    rows = np.zeros((length + 1, lanes), int)
    rows[1:] = np.where(real, np.arange(1, length + 1)[:, None], 0)
    index = np.maximum.accumulate(rows), np.arange(lanes)
    return {path: np.concatenate([step_before[path][None], steps[path]])[index] for path in steps}


def _refuse_any(wrong: Flags, real: Flags, fault: str) -> None:
    """Raises `ChunkError` for the first real step on which any of `wrong`, [T, B, ...], is set."""
    if not wrong.any():
        return
    found = _any_in_step(wrong) & real
    if found.any():
        step, lane = np.argwhere(found)[0]
        raise ChunkError(f"at step {step} of lane {lane}, {fault}; nothing was sent")


def _any_in_step(flags: Flags) -> Flags:
    """Reduces [T, B, ...] flags to [T, B]."""
    return np.asarray(flags.reshape(*flags.shape[:2], -1).any(axis=2))

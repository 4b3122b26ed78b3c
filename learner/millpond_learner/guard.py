"""Keeps numbers that are not finite out of the weights that are published and saved."""

import copy
import logging

import torch
from torch.nn.utils import get_total_norm

from millpond_core.errors import MillpondError
from millpond_learner.algorithms.base import Algorithm
from millpond_learner.optimizer import optimizers_of

log = logging.getLogger("millpond")

MOST_LOST_IN_A_ROW = 20


class Guard:
    """Watches for updates that are not finite, and ends the run after many in a row.

    The built-in optimiser skips a bad step by itself, and this counts those. If any other spoils
    the weights, the policy and its normalisers go back to the last good update, and the algorithm's
    own state to the last checkpoint.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._optimizers = optimizers_of(algorithm)
        self._lost_in_a_row = 0
        self._good_weights = self._copy_weights()
        self.note_checkpoint()

    def note_checkpoint(self) -> None:
        """Remembers the algorithm's state, which has just been saved."""
        self._checkpoint_state = copy.deepcopy(self._algorithm.state_dict())

    def check(self, metrics: object) -> bool:
        """Checks the update that just ended. Returns whether any of it was skipped or undone.

        Raises:
            MillpondError: Too many updates in a row were lost. It shows the last one's `metrics`.
        """
        counts = [optimizer.take_step_counts() for optimizer in self._optimizers]
        partly_lost = any(skipped for skipped, _ in counts)
        wholly_lost = any(skipped == tried > 0 for skipped, tried in counts)
        if self._is_finite():
            self._good_weights = self._copy_weights()
        else:
            self._undo()
            partly_lost = wholly_lost = True

        self._lost_in_a_row = self._lost_in_a_row + 1 if wholly_lost else 0
        if self._lost_in_a_row >= MOST_LOST_IN_A_ROW:
            raise MillpondError(
                f"{self._lost_in_a_row} updates in a row were not finite; the last gave {metrics}"
            )
        if partly_lost:
            extent = "all of" if wholly_lost else "part of"
            log.warning("skipped %s an update that was not finite", extent)
        return partly_lost

    def abandon_update(self) -> None:
        """Undoes an update that was cut short, if it left the weights not finite."""
        if not self._is_finite():
            self._undo()

    def _undo(self) -> None:
        self._algorithm.policy.load_state_dict(self._good_weights)
        self._algorithm.load_state_dict(copy.deepcopy(self._checkpoint_state))

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        return {name: each.clone() for name, each in self._algorithm.policy.state_dict().items()}

    @torch.no_grad()
    def _is_finite(self) -> bool:
        """Tells whether the weights are finite. A buffer may hold infinite bounds, but no NaN."""
        policy = self._algorithm.policy
        buffers = [each for each in policy.buffers() if each.is_floating_point()]
        if not get_total_norm(policy.parameters()).isfinite():
            return False
        return not get_total_norm(buffers).isnan()

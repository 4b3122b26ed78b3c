"""Keeps numbers that are not finite out of the weights that are published and saved."""

import copy
import logging

import torch

from millpond_core.errors import MillpondError
from millpond_core.tensors.transfer import start_copy_to_host
from millpond_core.tensors.weights import copy_to_host
from millpond_learner.algorithms.base import Algorithm
from millpond_learner.algorithms.optimizer import optimizers_of

log = logging.getLogger("millpond")

MOST_LOST_IN_A_ROW = 20


class Guard:
    """Watches for updates that are not finite, and ends the run after many in a row.

    The built-in optimiser skips a bad step by itself, and this counts those. If any other spoils
    the weights, the policy and its normalisers go back to the last good update, and the algorithm's
    own state to the last checkpoint.

    Attributes:
        good_weights: A copy of the policy's weights after the last good update, on the host.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._optimizers = optimizers_of(algorithm).values()
        self._lost_in_a_row = 0
        self.good_weights = copy_to_host(algorithm.policy.state_dict())
        self.note_checkpoint()

    def note_checkpoint(self) -> None:
        """Remembers the algorithm's state, which has just been saved."""
        self._checkpoint_state = copy.deepcopy(self._algorithm.state_dict())

    def check(self, metrics: object) -> bool:
        """Checks the update that just ended. Returns whether any of it was skipped or undone.

        Raises:
            MillpondError: Too many updates in a row were lost. It shows the last one's `metrics`.
        """
        # These reach the host during the one wait for the weights.
        is_finite = start_copy_to_host(self._is_finite())
        copies = [start_copy_to_host(each.take_step_counts()) for each in self._optimizers]
        weights = copy_to_host(self._algorithm.policy.state_dict())
        counts = [each.tolist() for each in copies]
        partly_lost = any(skipped for skipped, _ in counts)
        wholly_lost = any(skipped == tried > 0 for skipped, tried in counts)
        if is_finite:
            self.good_weights = weights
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
        self._algorithm.policy.load_state_dict(self.good_weights)
        self._algorithm.load_state_dict(copy.deepcopy(self._checkpoint_state))

    @torch.no_grad()
    def _is_finite(self) -> torch.Tensor:
        """Tells whether the weights are finite. A buffer may hold infinite bounds, but no NaN."""
        policy = self._algorithm.policy
        buffers = [each for each in policy.buffers() if each.is_floating_point()]
        return _total_size([*policy.parameters()]).isfinite() & ~_total_size(buffers).isnan()


def _total_size(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Returns the sum of the tensors' norms."""
    return torch.stack(torch._foreach_norm(tensors)).sum() if tensors else torch.zeros(())

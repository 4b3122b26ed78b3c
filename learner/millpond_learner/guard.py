"""Keeps numbers that are not finite out of the weights that are published and saved."""

import copy
import logging

import torch

from millpond_core.errors import MillpondError
from millpond_learner.algorithm import Algorithm
from millpond_learner.optimizer import Optimizer

log = logging.getLogger("millpond")
MOST_IN_A_ROW = 20


class Guard:
    """The built-in optimiser skips a bad step by itself. An update by any other that spoils the
    weights is undone: they go back to the last update, and the algorithm to the last checkpoint.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, self._in_a_row = algorithm, 0
        self._optimizers = [o for o in vars(algorithm).values() if isinstance(o, Optimizer)]
        self._good = self._copy_weights()
        self.note_checkpoint()

    def note_checkpoint(self) -> None:
        self._state = copy.deepcopy(self._algorithm.state_dict())

    def check(self, figures: object) -> bool:
        """To be called after each update. Returns whether any of it was skipped or undone."""
        counts = [optimizer.count_steps() for optimizer in self._optimizers]
        skipped, lost = (
            any(bad for bad, _ in counts),
            any(bad == total > 0 for bad, total in counts),
        )
        if self._is_finite():
            self._good = self._copy_weights()
        else:
            skipped = lost = True
            self._algorithm.policy.load_state_dict(self._good)
            self._algorithm.load_state_dict(copy.deepcopy(self._state))
        self._in_a_row = self._in_a_row + 1 if lost else 0
        if self._in_a_row >= MOST_IN_A_ROW:
            raise MillpondError(
                f"{self._in_a_row} updates in a row were not finite; the last gave {figures}"
            )
        if skipped:
            log.warning("skipped %s an update that was not finite", "all of" if lost else "part of")
        return skipped

    def abandon_update(self) -> None:
        """For one that was cut short."""
        if not self._is_finite():
            self._algorithm.policy.load_state_dict(self._good)
            self._algorithm.load_state_dict(self._state)

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        return {name: each.clone() for name, each in self._algorithm.policy.state_dict().items()}

    @torch.no_grad()
    def _is_finite(self) -> bool:
        """A buffer may hold infinite bounds, but no NaN."""
        policy = self._algorithm.policy
        norm = torch.nn.utils.get_total_norm
        buffers = [each for each in policy.buffers() if each.is_floating_point()]
        return bool(norm(policy.parameters()).isfinite()) and not norm(buffers).isnan()

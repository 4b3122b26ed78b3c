"""Takes the metrics and the priorities of an update's steps to the host, with one wait in all."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from millpond_core.data.batch import Batch, WindowInfo
from millpond_core.errors import MillpondError
from millpond_core.tensors.transfer import progress_mark, start_copy_to_host, to_host
from millpond_learner.algorithms.base import Batches

Metrics: TypeAlias = dict[str, Tensor]

PRIORITY = "priority"
"""The entry of a step's metrics that is sent to the table, and not logged."""

LEAST_PRIORITY = 1e-6
"""This is added to each error, because a window of priority zero would never be drawn again."""


class Outcome(NamedTuple):
    """What one gradient step gives, in as few tensors as can be.

    Attributes:
        names: The names of its metrics.
        values: The metrics, [names].
        priorities: Its windows' keys and their new priorities, or nothing.
    """

    names: tuple[str, ...]
    values: Tensor
    priorities: tuple[Tensor, ...]


@torch.no_grad()
def outcome_of(metrics: Metrics, batch: Batch) -> Outcome:
    """Packs a step's metrics.

    Raises:
        MillpondError: A metric is not one number, or the priorities do not fit the batch.
    """
    device = batch.info.mask.device
    names = tuple(name for name in metrics if name != PRIORITY)
    scalars = [_as_scalar(name, metrics[name], device) for name in names]
    values = torch.stack(scalars).float() if names else torch.zeros(0, device=device)
    if PRIORITY not in metrics:
        return Outcome(names, values, ())
    errors = metrics[PRIORITY]
    if not isinstance(batch.info, WindowInfo) or errors.shape != batch.info.key.shape:
        raise MillpondError(
            f'the metric "{PRIORITY}" must have one number for each window of a batch from a '
            f"window table, but has the shape {list(errors.shape)}"
        )
    # A window whose error is not finite spoilt its step, so it gets the least priority.
    priorities = errors.float().abs().nan_to_num(0, 0, 0) + LEAST_PRIORITY
    return Outcome(names, values, (batch.info.key, priorities))


def _as_scalar(name: str, metric: Tensor | float, device: torch.device) -> Tensor:
    if not isinstance(metric, Tensor):
        return torch.full((), float(metric), device=device)
    if metric.numel() != 1:
        raise MillpondError(
            f'the metric "{name}" must be one number, but has the shape {list(metric.shape)}: '
            "give its mean"
        )
    return metric.reshape(()) if metric.ndim else metric


class OutcomeCollector:
    """Collects the outcomes of one update. Priorities are sent as soon as the device has them."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._names: list[tuple[str, ...]] = []
        self._values: list[Tensor] = []
        # For each batch: what tells whether its copies have arrived, and each step's copies.
        self._unsent: deque[tuple[Callable[[], bool], list[list[Tensor]]]] = deque()

    def add(self, outcomes: Iterable[Outcome]) -> None:
        """Takes the outcomes of the steps on one batch. Each may overwrite the one before it."""
        copies = []
        for names, values, priorities in outcomes:
            self._names.append(names)
            self._values.append(values.clone())
            if priorities:
                copies.append([start_copy_to_host(each) for each in priorities])
        if copies:
            self._unsent.append((progress_mark(values.device), copies))
        while self._unsent and self._unsent[0][0]():
            self._send_oldest()

    def finish(self, learning_rate: Tensor) -> tuple[list[dict[str, float]], float]:
        """Waits for the device. Returns each step's metrics, and the learning rate as a number."""
        values, rate = to_host([torch.cat(self._values), learning_rate])
        while self._unsent:
            self._send_oldest()
        numbers = iter(values.tolist())
        return [{name: next(numbers) for name in names} for names in self._names], rate.item()

    def _send_oldest(self) -> None:
        _, copies = self._unsent.popleft()
        columns = zip(*copies, strict=True)
        keys, priorities = (np.concatenate([each.numpy() for each in column]) for column in columns)
        self._batches.update_priorities(keys, priorities)

"""Adam, with gradient clipping and a learning rate that can fall to zero or follow the KL."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from millpond_learner import fused, in_step, ranks
from millpond_learner.fast_cpu.flat_adam import FlatAdam
from millpond_learner.fast_cpu.ppo_terms import KnownLoss
from millpond_learner.settings import OptimizerSettings

_ADAPTIVE_FACTOR = 1.5
_ADAPTIVE_RANGE = (1e-5, 1e-2)


class Optimizer:
    """The optimiser of the built-in algorithms. Every gradient of theirs passes through `apply`.

    A step whose loss or gradient is not finite is skipped, and changes nothing.
    """

    def __init__(self, module: torch.nn.Module, settings: OptimizerSettings) -> None:
        self._settings = settings
        self._learning_rate = settings.learning_rate
        self._parameters: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        self._flat: FlatAdam | None = None
        if self._parameters and all(
            p.is_cpu and p.dtype == torch.float32 and p.is_contiguous() for p in self._parameters
        ):
            self._flat = FlatAdam(self._parameters)
            self._moments = self._flat.moments
            self._gradients = self._flat.gradients
        else:
            self._moments = list(map(fused.Moments.before_any_step, self._parameters))
            # Autograd's gradients are copied into these, because Adam's kernel needs each in its
            # parameter's memory order, and overwrites it.
            self._gradients = [torch.empty_like(parameter) for parameter in self._parameters]
        self._skips: list[Tensor | bool] = []

    @property
    def learning_rate(self) -> float:
        """The learning rate of the next step."""
        return self._learning_rate

    def adapt(self, kl: float, desired_kl: float) -> None:
        """Lowers the learning rate if `kl` is over twice that desired, and raises it if under half.

        This is the schedule of Rudin et al. (2022). It stays in a range that includes the setting.
        """
        given = self._settings.learning_rate
        lowest, highest = min(_ADAPTIVE_RANGE[0], given), max(_ADAPTIVE_RANGE[1], given)
        if kl > 2 * desired_kl:
            self._learning_rate = max(self._learning_rate / _ADAPTIVE_FACTOR, lowest)
        elif kl < desired_kl / 2:
            self._learning_rate = min(self._learning_rate * _ADAPTIVE_FACTOR, highest)

    def schedule(self, progress: float) -> float:
        """Sets the learning rate for this point of the run, from 0 to 1, and returns it."""
        if self._settings.decay_learning_rate and not self._settings.adapts_learning_rate:
            self._learning_rate = self._settings.learning_rate * (1 - progress)
        return self._learning_rate

    def step(self, loss: Tensor, weight: Tensor | float = 1.0) -> None:
        """Takes a step down the gradient of `loss`. Parameters that it ignores stay as they are.

        `weight` is how many steps the loss is a mean over, where that differs between ranks.
        """
        found = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        self._step_from_gradients(found, loss.detach(), weight)

    def step_from_output_grads(self, loss: KnownLoss, weight: Tensor | float = 1.0) -> None:
        """Does what `step` does, for a loss whose gradient in the network's outputs is known."""
        found = fused.gradients(loss.outputs, loss.output_grads, self._parameters)
        self._step_from_gradients(found, loss.value, weight)

    def gradient_buffers(self) -> dict[Tensor, Tensor]:
        """Returns where to put each parameter's gradient before a call of `step_from_buffers`.

        The parameters must all be contiguous float32 on the CPU.
        """
        return dict(zip(self._parameters, self._gradients, strict=True))

    def step_from_buffers(self, loss: float, weight: float = 1.0) -> None:
        """Takes a step down the gradients that the caller has put into `gradient_buffers`."""
        self.apply(loss, range(len(self._gradients)), weight)

    def apply(self, loss: Tensor | float, used: Sequence[int], weight: Tensor | float) -> None:
        """Averages the ranks' gradients, clips them, and takes a step of Adam if all is finite.

        Args:
            loss: The loss that the gradients are of.
            used: The index of each parameter whose buffer holds a gradient.
            weight: As for `step`.
        """
        # Whatever must happen to every gradient goes here, before the two kernels part.
        if ranks.count() > 1:
            loss, used = in_step.average(self._gradients, used, loss, weight)
        if self._flat and len(used) == len(self._parameters):
            limit = self._settings.max_grad_norm
            self._skips.append(not self._flat.step(float(loss), self._learning_rate, limit))
        else:
            gradients = [self._gradients[index] for index in used]
            self._skips.append(self._step_on_any_device(loss, gradients, used))

    def take_step_counts(self) -> tuple[int, int]:
        """Returns how many steps were skipped, and how many were tried, since the last call."""
        skips, self._skips = self._skips, []
        return int(sum(skips)), len(skips)

    def _step_from_gradients(
        self, found: Sequence[Tensor | None], loss: Tensor | float, weight: Tensor | float
    ) -> None:
        """Takes a step, given each parameter's gradient, or None if the loss ignores it."""
        used = {index: each.to_dense() for index, each in enumerate(found) if each is not None}
        fused.copy_all([self._gradients[index] for index in used], [*used.values()])
        self.apply(loss, [*used], weight)

    def _step_on_any_device(
        self, loss: Tensor | float, gradients: list[Tensor], used: Sequence[int]
    ) -> Tensor:
        """Returns 1 if it skipped the step. It reads nothing back, so it never waits for a GPU."""
        limit = self._settings.max_grad_norm
        norm = fused.total_norm(gradients)
        skip = ((norm + loss) * 0).isnan().float()  # Infinity times 0 is NaN too.
        fused.adam_step_unless(
            skip,
            parameters=[self._parameters[index] for index in used],
            gradients=gradients,
            moments=[self._moments[index] for index in used],
            learning_rate=self._learning_rate,
            divisor=None if limit is None else (norm / limit).clamp(min=1),
        )
        return skip

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"moments": [tuple(moments) for moments in self._moments]}
        if self._settings.adapts_learning_rate:
            state["learning_rates"] = self._settings.learning_rate, self._learning_rate
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for ours, saved in zip(self._moments, state["moments"], strict=True):
            for tensor, values in zip(ours, saved, strict=True):
                tensor.copy_(values)
        # An adaptive rate goes on from where it was, unless the run was resumed with a new one.
        given, adapted = state.get("learning_rates", (None, None))
        if self._settings.adapts_learning_rate and given == self._settings.learning_rate:
            self._learning_rate = adapted


def optimizers_of(algorithm: object) -> list[Optimizer]:
    """Returns each attribute of an algorithm that is an `Optimizer`."""
    return [each for each in vars(algorithm).values() if isinstance(each, Optimizer)]

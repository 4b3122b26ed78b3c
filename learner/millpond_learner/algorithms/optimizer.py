"""Adam, with gradient clipping and a learning rate that follows a schedule or the KL."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from millpond_learner import ranks
from millpond_learner.schedules import Schedule, value_at
from millpond_learner.settings import OptimizerSettings

_BETA1 = 0.9
_BETA2 = 0.999
_EPSILON = 1e-5
_ADAPTIVE_FACTOR = 1.5
_ADAPTIVE_RANGE = (1e-5, 1e-2)


class Optimizer:
    """Adam (Kingma and Ba 2015), in tensor operations on one flat buffer.

    A step reads nothing back from the device, so it can be recorded. One whose loss or gradient is
    not finite is skipped, and changes nothing.

    Attributes:
        parameters: Those that it trains.
        parameter_names: Their names.
        has_stepped: Whether `step` has ever been called.
        learning_rate: The learning rate of the next step, as a tensor.
    """

    def __init__(self, module: torch.nn.Module, settings: OptimizerSettings) -> None:
        trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self.parameter_names = list(trained)
        self.parameters: list[Tensor] = list(trained.values())
        self.has_stepped = False
        self._settings = settings
        is_double = any(each.dtype == torch.float64 for each in self.parameters)
        device = self.parameters[0].device
        sizes = torch.tensor([each.numel() for each in self.parameters])
        # For each entry of the flat buffers, this is the number of the parameter that it is of.
        self._parameter_of = torch.repeat_interleave(sizes).to(device, torch.int32)
        self._mean = torch.zeros_like(
            self._parameter_of, dtype=torch.double if is_double else torch.float
        )
        self._mean_square = torch.zeros_like(self._mean)
        self._steps = self._mean.new_zeros(len(sizes))
        self._log_betas = self._mean.new_tensor([[math.log(_BETA1)], [math.log(_BETA2)]])
        self._always = torch.ones((), dtype=torch.bool, device=device)
        self._flags: dict[tuple[bool, ...], Tensor] = {}
        self._skipped_and_tried = torch.zeros(2, device=device)
        self._held_for: Tensor | None = None  # It has a number of steps for each parameter.
        rate = value_at(settings.learning_rate, 0)
        self.learning_rate = torch.full((), rate, dtype=torch.float64, device=device)

    def schedule(self, progress: float) -> None:
        """Sets the learning rate for this point of the run, from 0 to 1, unless it is adaptive."""
        rate = self._settings.learning_rate
        if self._settings.decay_learning_rate and not isinstance(rate, Schedule):
            rate *= 1 - progress
        if not self._settings.adapts_learning_rate:
            self.learning_rate.fill_(value_at(rate, progress))

    def hold(self, steps: int, but: Iterable[Tensor] = ()) -> None:
        """Keeps the parameters still for their first `steps` steps, except those in `but`.

        Over as many steps again, their learning rate then rises evenly to the full one.
        Call it before the first step.
        """
        free = set(but)
        self._held_for = self._steps.new_tensor(
            [0 if p in free else steps for p in self.parameters]
        )

    def adapt(self, kl: Tensor, desired_kl: float) -> None:
        """Lowers the learning rate if `kl` is over twice that desired, and raises it if under half.

        This is the schedule of Rudin et al. (2022). It stays in a range that includes the setting.
        """
        given = value_at(self._settings.learning_rate, 0)
        rate = self.learning_rate
        rate = (rate / _ADAPTIVE_FACTOR).where(kl > 2 * desired_kl, rate)
        rate = (rate * _ADAPTIVE_FACTOR).where(kl < desired_kl / 2, rate)
        lowest, highest = min(_ADAPTIVE_RANGE[0], given), max(_ADAPTIVE_RANGE[1], given)
        self.learning_rate.copy_(rate.clamp(lowest, highest))

    def step(self, loss: Tensor, weight: Tensor | float = 1, only_if: Tensor | None = None) -> None:
        """Takes a step down the gradient of `loss`. Parameters that it ignores stay as they are.

        Args:
            loss: A scalar.
            weight: How many steps the loss is a mean over, where that differs between ranks.
            only_if: A flag, the same on every rank. If it is false, nothing changes.
        """
        self.has_stepped = True
        thawed = [each for each in self.parameters if each.requires_grad]
        gradients = iter(torch.autograd.grad(loss, thawed, allow_unused=True))
        found = [next(gradients) if each.requires_grad else None for each in self.parameters]
        gradient = _flatten_dense_tensors(list(map(_as_dense, found, self.parameters)))
        used = self._as_flags(tuple(each is not None for each in found))
        if ranks.count() > 1:
            gradient, used, loss = ranks.weighted_means([gradient, used, loss.detach()], weight)
            used = used.sign()
        self.apply(gradient.to(self._mean.dtype), used, loss, only_if)

    @torch.no_grad()
    def apply(self, gradient: Tensor, used: Tensor, loss: Tensor, only_if: Tensor | None) -> None:
        """Clips a flat gradient, and moves each parameter for which `used` is 1 and not 0."""
        norm = gradient.dot(gradient).sqrt_()
        is_finite = (norm + loss.reshape(())).abs_() < math.inf
        tried = self._always if only_if is None else only_if
        taken = is_finite & tried
        self._skipped_and_tried.add_(torch.stack([taken ^ tried, tried]))
        if (limit := self._settings.max_grad_norm) is not None:
            gradient = gradient / norm.div_(limit).clamp_(min=1)
        gradient = gradient.where(is_finite, 0)

        # Each parameter counts its own steps, and so has its own corrections of the moments' bias.
        moves = used * taken
        steps = self._steps.add_(moves).clamp(min=1)
        first_bias, second_bias = (self._log_betas * steps).expm1_().neg_().unbind()
        rates = self.learning_rate * moves
        if self._held_for is not None:
            rates = rates * (steps / self._held_for - 1).clamp(0, 1)
        step_size = rates.div_(first_bias).index_select(0, self._parameter_of)
        correction = second_bias.rsqrt().index_select(0, self._parameter_of)
        moves = moves.index_select(0, self._parameter_of)
        self._mean.addcmul_(gradient - self._mean, moves, value=1 - _BETA1)
        self._mean_square.addcmul_(gradient * gradient - self._mean_square, moves, value=1 - _BETA2)
        deviation = self._mean_square.sqrt().mul_(correction).add_(_EPSILON)
        change = step_size.mul_(self._mean).div_(deviation)
        torch._foreach_sub_(self.parameters, self._by_parameter(change))

    def take_step_counts(self) -> Tensor:
        """Returns how many steps were skipped, and how many were tried, since the last call."""
        counts = self._skipped_and_tried.clone()
        self._skipped_and_tried.zero_()
        return counts

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"moments": self._moments()}
        if self._settings.adapts_learning_rate:
            state["learning_rates"] = self._settings.learning_rate, self.learning_rate.item()
        if self._held_for is not None:
            state["held_for"] = self._held_for
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, ours in self._moments().items():
            for tensor, saved in zip(ours, state["moments"][name], strict=True):
                tensor.copy_(saved)
        if self._held_for is None and "held_for" in state:
            self._held_for = state["held_for"].to(self._steps)
        # An adaptive rate goes on from where it was, unless the run was resumed with a new one.
        given, adapted = state.get("learning_rates", (None, None))
        if self._settings.adapts_learning_rate and given == self._settings.learning_rate:
            self.learning_rate.fill_(adapted)

    def _moments(self) -> dict[str, tuple[Tensor, ...]]:
        """Returns views of each parameter's mean gradient, mean square and count of steps."""
        means, mean_squares = map(self._by_parameter, (self._mean, self._mean_square))
        views = zip(means, mean_squares, self._steps, strict=True)
        return dict(zip(self.parameter_names, views, strict=True))

    def _by_parameter(self, flat: Tensor) -> list[Tensor]:
        return list(_unflatten_dense_tensors(flat, self.parameters))

    def _as_flags(self, used: tuple[bool, ...]) -> Tensor:
        """Keeps the flags on the device, since a recording cannot hold an upload."""
        if used not in self._flags:
            flags = torch.tensor(used, dtype=self._steps.dtype)
            self._flags[used] = flags.to(self._steps.device, non_blocking=True)
        return self._flags[used]


def optimizers_of(algorithm: Any) -> dict[str, Optimizer]:
    """Returns each attribute of an algorithm that is an `Optimizer`, by its name."""
    attributes = algorithm._attributes().items()
    return {name: each for name, each in attributes if isinstance(each, Optimizer)}


def _as_dense(gradient: Tensor | None, parameter: Tensor) -> Tensor:
    if gradient is None:
        return torch.zeros_like(parameter)
    return gradient.to_dense() if gradient.is_sparse else gradient

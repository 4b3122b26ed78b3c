"""Running statistics. They are buffers, so they travel and are saved with the weights."""

import torch
from torch import Tensor, nn

LIMIT = 10.0
"""Scaled values are clipped to this many standard deviations."""

_LARGEST_SAMPLE = 1e18  # The square of a larger one could overflow a float32.


class RunningMoments(nn.Module):
    """The mean and population variance of all samples so far (Chan et al. 1979).

    Each entry counts its own samples, because a number that is not finite is left out.
    """

    static = True
    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    @torch.no_grad()
    def update(self, samples: Tensor, counted: Tensor | None = None) -> None:
        """Adds [N, *shape] samples, or only those that the [N] flags `counted` mark."""
        samples = samples.double()
        usable = samples.abs() < _LARGEST_SAMPLE  # NaN fails this too.
        if counted is not None:
            usable &= counted.view(-1, *[1] * self.mean.ndim)
        count = usable.sum(0)
        mean = samples.where(usable, 0).sum(0) / count.clamp(min=1)
        variance = (samples - mean).where(usable, 0).square().sum(0) / count.clamp(min=1)
        self.count.add_(count)
        weight = count / self.count.clamp(min=1)
        shift = mean - self.mean
        between = weight * (1 - weight) * shift.square()
        self.variance.copy_((1 - weight) * self.variance.double() + weight * variance + between)
        self.mean.copy_(self.mean + weight * shift)

    def scale(self, values: Tensor) -> Tensor:
        """Divides by the standard deviation, and clips."""
        return (values * (self.variance + 1e-8).rsqrt()).clamp(-LIMIT, LIMIT)

    def standardize(self, values: Tensor) -> Tensor:
        """Subtracts the mean, divides by the standard deviation, and clips. NaN becomes 0."""
        return self.scale(values - self.mean).nan_to_num(0.0)

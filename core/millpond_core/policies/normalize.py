"""Running statistics. They are buffers, so they travel and are saved with the weights."""

import torch
from torch import Tensor, nn

LIMIT = 10.0


class RunningMoments(nn.Module):
    """The mean and population variance of all samples so far (Chan et al. 1979)."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    @torch.no_grad()
    def update(self, samples: Tensor) -> None:
        """Samples are [N, *shape]. If any would spoil the moments for good, all are left out."""
        variance, mean = torch.var_mean(samples.double(), dim=0, correction=0)
        if not (variance + mean.square()).float().isfinite().all():
            return
        self.count += len(samples)
        share = len(samples) / self.count
        shift = mean - self.mean
        spread = share * (1 - share) * shift.square()
        self.variance.copy_((1 - share) * self.variance.double() + share * variance + spread)
        self.mean.copy_(self.mean + share * shift)

    def scale(self, values: Tensor) -> Tensor:
        return (values * (self.variance + 1e-8).rsqrt()).clamp(-LIMIT, LIMIT)

    def standardize(self, values: Tensor) -> Tensor:
        return self.scale(values - self.mean)

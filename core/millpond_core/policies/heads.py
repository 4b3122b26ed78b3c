"""Action distributions over a network's [N, width] output.

torch.distributions checks and broadcasts on every call, which costs as much as a small network.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from millpond_core.spaces import KIND, Branching
from millpond_core.tree import Tree

FORBIDDEN = -1e9
"""The logit of a forbidden action. It is finite, so that a mask of all zeros makes no NaN."""
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_EDGE = 1e-6  # how near a Beta's draw may come to 0 or 1, where its log-density is not finite
_MOST_LOG_CONCENTRATION = 9.0


class Head(nn.Module):
    """`allowed` is the action mask, or None. A log-probability is [N], or a dict of such parts."""

    width: int

    def sample(self, output: Tensor, deterministic: bool, allowed: Any = None) -> tuple[Tree, Tree]:
        """Actions and their log-probabilities."""
        raise NotImplementedError

    def score(self, output: Tensor, action: Tree, allowed: Any = None) -> tuple[Tree, Tensor]:
        """The log-probabilities of actions, and the entropies."""
        raise NotImplementedError


class Categoricals(Head):
    """One choice, or several independent ones, each padded to the widest."""

    start: Tensor
    used: Tensor | None

    def __init__(self, sizes: Any, start: Any) -> None:
        super().__init__()
        self._shape, sizes = np.shape(sizes), np.ravel(sizes)
        self._grid = len(sizes), int(sizes.max())
        self.width = math.prod(self._grid)
        used = torch.tensor(np.arange(self._grid[1]) < sizes[:, None])
        self.register_buffer("used", None if used.all() else used, persistent=False)
        self.register_buffer("start", torch.tensor(np.ravel(start)).long(), persistent=False)

    def sample(self, output: Tensor, deterministic: bool, allowed: Any = None) -> tuple[Tree, Tree]:
        scores = log_p = self.log_p(output, allowed)
        if not deterministic:
            # The floor keeps a forbidden action's score from being 0 / 0.
            scores = log_p.exp() / torch.empty_like(log_p).exponential_().clamp_(min=1e-30)
        choice = scores.argmax(dim=2, keepdim=True)
        action = (choice[..., 0] + self.start).reshape(-1, *self._shape)
        return action, log_p.gather(2, choice).sum(dim=(1, 2))

    def score(self, output: Tensor, action: Tree, allowed: Any = None) -> tuple[Tree, Tensor]:
        log_p = self.log_p(output, allowed)
        choice = (action.reshape(len(output), -1) - self.start)[..., None]
        return log_p.gather(2, choice).sum(dim=(1, 2)), -(log_p.exp() * log_p).sum(dim=(1, 2))

    def log_p(self, output: Tensor, allowed: Tensor | None) -> Tensor:
        """[N, choices, widest]. `allowed` has the choices' masks end to end."""
        logits, used = output.reshape(-1, *self._grid), self.used
        if allowed is not None and used is not None:
            allowed = allowed.new_zeros(logits.shape).masked_scatter_(used, allowed)
        if allowed is not None:
            logits = logits.masked_fill(~allowed.reshape(logits.shape), FORBIDDEN)
        if used is not None:
            logits = logits.masked_fill(~used, 2 * FORBIDDEN)
        return logits.log_softmax(dim=2)


class Gaussian(Head):
    """Independent normals, with deviations that are learnt but do not depend on the observation."""

    def __init__(self, shape: tuple[int, ...], initial_log_std: float) -> None:
        super().__init__()
        self._shape, self.width = shape, math.prod(shape)
        self.log_std = nn.Parameter(torch.full((self.width,), initial_log_std))

    def sample(self, output: Tensor, deterministic: bool, allowed: Any = None) -> tuple[Tree, Tree]:
        noise = torch.zeros_like(output) if deterministic else torch.randn_like(output)
        action = output + noise * self.log_std.exp()
        return action.reshape(-1, *self._shape), self._log_prob(noise)

    def score(self, output: Tensor, action: Tree, allowed: Any = None) -> tuple[Tree, Tensor]:
        noise = (action.reshape(output.shape) - output) * (-self.log_std).exp()
        entropy = self.log_std.sum() + self.width * (0.5 + _LOG_SQRT_2PI)
        return self._log_prob(noise), entropy.expand(len(output))

    def _log_prob(self, noise: Tensor) -> Tensor:
        return -0.5 * noise.square().sum(dim=1) - (self.log_std.sum() + self.width * _LOG_SQRT_2PI)


class Betas(Head):
    """Independent coordinates in [0, 1]. The output is their modes' logits, then the logs of their
    concentrations, so that a sharp aim needs no large weights.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._shape, self.width = shape, 2 * math.prod(shape)

    def sample(self, output: Tensor, deterministic: bool, allowed: Any = None) -> tuple[Tree, Tree]:
        beta = self.distribution(output)
        drawn = beta.mode if deterministic else beta.sample()
        action = drawn.float().clamp(_EDGE, 1 - _EDGE)
        return action.reshape(-1, *self._shape), beta.log_prob(action.double()).sum(1).float()

    def score(self, output: Tensor, action: Tree, allowed: Any = None) -> tuple[Tree, Tensor]:
        beta = self.distribution(output)
        action = action.reshape(len(output), -1).float().clamp(_EDGE, 1 - _EDGE)
        return beta.log_prob(action.double()).sum(1).float(), beta.entropy().sum(1).float()

    def distribution(self, output: Tensor) -> torch.distributions.Beta:
        """In float64: a sharp Beta's log-density is a small difference of large terms."""
        logit, log_concentration = output.double().chunk(2, dim=1)
        concentration = log_concentration.clamp(-20, _MOST_LOG_CONCENTRATION).exp()
        alpha, beta = (1 + concentration * side.sigmoid() for side in (logit, -logit))
        return torch.distributions.Beta(alpha, beta, validate_args=False)


class Branches(Head):
    """A kind, and then that kind's parameters. Those of the other kinds are recorded at their
    lowest, and their parts of the log-probability are zero.
    """

    def __init__(self, space: Branching) -> None:
        super().__init__()
        self._names = [*space.keys()]
        self._kinds = [[*space.branches].index(name) for name in self._names[1:]]
        self._idle = [int(getattr(space[name], "start", 0)) for name in self._names[1:]]
        self._heads: list[Any] = [
            make_head(each, 0.0) if isinstance(each, spaces.Discrete) else Betas(each.shape or ())
            for each in space.values()
        ]
        self.heads = nn.ModuleList(self._heads)
        self.width = sum(head.width for head in self._heads)

    def sample(self, output: Tensor, deterministic: bool, allowed: Any = None) -> tuple[Tree, Tree]:
        (_, head, logits, mask), *branches = self._split(output, allowed)
        kind, log_prob = head.sample(logits, deterministic, mask)
        action, parts = {KIND: kind}, {KIND: log_prob}
        for (name, head, own, mask), number, idle in zip(
            branches, self._kinds, self._idle, strict=True
        ):
            drawn, log_prob = head.sample(own, deterministic, mask)
            chosen = kind == number
            action[name] = drawn.where(chosen.view(-1, *[1] * (drawn.ndim - 1)), idle)
            parts[name] = log_prob.where(chosen, 0)
        return action, parts

    def score(self, output: Tensor, action: Tree, allowed: Any = None) -> tuple[Tree, Tensor]:
        (_, head, logits, mask), *branches = self._split(output, allowed)
        log_prob, entropy = head.score(logits, action[KIND], mask)
        chances, parts = head.log_p(logits, mask)[:, 0].exp(), {KIND: log_prob}
        for (name, head, own, mask), number in zip(branches, self._kinds, strict=True):
            log_prob, within = head.score(own, action[name], mask)
            parts[name] = log_prob.where(action[KIND] == number, 0)
            entropy = entropy + chances[:, number] * within
        return parts, entropy

    def _split(self, output: Tensor, allowed: Any) -> list[tuple[str, Any, Tensor, Tensor | None]]:
        outputs = output.split([head.width for head in self._heads], dim=1)
        masks = map((allowed or {}).get, self._names)
        return list(zip(self._names, self._heads, outputs, masks, strict=True))


def make_head(space: spaces.Space[Any], initial_log_std: float) -> Head:
    if isinstance(space, Branching):
        return Branches(space)
    if isinstance(space, spaces.Discrete):
        return Categoricals(space.n, space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return Categoricals(space.nvec, space.start)
    return Gaussian(space.shape or (), initial_log_std)

"""Heads, which turn a network's [N, width] output into a distribution over actions.

The two distributions here are written by hand only for speed: `torch.distributions` checks and
broadcasts its arguments on every call, which costs as much as a small network. Tests hold them to
the results of `torch.distributions`.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from millpond_core.data.arrays import Array
from millpond_core.data.tree import Tree
from millpond_core.policies.spaces.entries import real_bounds

FORBIDDEN = -1e9
"""The logit of a forbidden action. It is finite, so that a mask of all zeros makes no NaN."""
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Head(nn.Module):
    """A distribution over actions, whose parameters are a network's output.

    In both methods `output` is [N, width], and `allowed` is the action mask or None. A
    log-probability is [N], or a dict of such parts that add up to it.
    """

    width: int

    def sample(self, output: Tensor, deterministic: bool, allowed: Any = None) -> tuple[Tree, Tree]:
        """Returns drawn actions, or else the likeliest, and their log-probabilities."""
        raise NotImplementedError

    def score(self, output: Tensor, action: Tree, allowed: Any = None) -> tuple[Tree, Tensor]:
        """Returns the log-probabilities of the given actions, and the entropies, [N]."""
        raise NotImplementedError


class Categoricals(Head):
    """One discrete choice, or several independent ones, each padded to the widest.

    Attributes:
        start: The lowest value of each choice, [choices].
        used: Which logits are not padding, [choices, widest], or None if there is no padding.
        places: Where each logit's flag is in an action mask, [width].
    """

    static = True
    start: Tensor
    used: Tensor | None
    places: Tensor

    def __init__(self, sizes: Any, start: Any) -> None:
        super().__init__()
        self._shape = np.shape(sizes)
        sizes = np.ravel(sizes).astype(np.int64)
        self._grid = len(sizes), int(sizes.max())
        self.width = math.prod(self._grid)
        used = torch.tensor(np.arange(self._grid[1]) < sizes[:, None])
        self.register_buffer("used", None if used.all() else used, persistent=False)
        self.register_buffer("places", used.flatten().cumsum(0) - 1, persistent=False)
        self.register_buffer(
            "start", torch.tensor(np.ravel(start).astype(np.int64)), persistent=False
        )

    def sample(self, output: Tensor, deterministic: bool, allowed: Any = None) -> tuple[Tree, Tree]:
        log_p = self.log_probs(output, allowed)
        if deterministic:
            scores = log_p
        else:
            # With Gumbel noise, the largest score is a draw from p. The floor keeps it finite.
            uniform = torch.rand(log_p.shape, device=log_p.device).clamp_(min=1e-30)
            scores = log_p - uniform.log_().neg_().log_()
        choice = scores.argmax(dim=2, keepdim=True)
        action = (choice[..., 0] + self.start).reshape(-1, *self._shape)
        return action, log_p.gather(2, choice).sum(dim=(1, 2))

    def score(self, output: Tensor, action: Tree, allowed: Any = None) -> tuple[Tree, Tensor]:
        log_p = self.log_probs(output, allowed)
        choice = (action.reshape(len(output), -1) - self.start)[..., None]
        return log_p.gather(2, choice).sum(dim=(1, 2)), -(log_p.exp() * log_p).sum(dim=(1, 2))

    def log_probs(self, output: Tensor, allowed: Tensor | None) -> Tensor:
        """Returns the log-probability of every option, [N, choices, widest].

        `allowed` has the masks of the choices end to end, without padding.
        """
        logits = output.reshape(-1, *self._grid)
        used = self.used
        if allowed is not None and used is not None:
            allowed = allowed.index_select(1, self.places)
        if allowed is not None:
            logits = logits.masked_fill(~allowed.reshape(logits.shape), FORBIDDEN)
        if used is not None:
            # Padding lies lower still, so it is not drawn even if every option is forbidden.
            logits = logits.masked_fill(~used, 2 * FORBIDDEN)
        return logits.log_softmax(dim=2)


class Gaussian(Head):
    """Independent normals, with deviations that are learnt but do not depend on the observation.

    With `scaled`, they are over units in which the Box runs from -1 to 1. Actions are in the Box's
    own units either way. Log-probabilities and entropies are those of the normals.

    Attributes:
        middle: The action that stands for 0, [width], or None if actions need no scaling.
        half_range: How far an action moves for each unit, [width].
    """

    static = True
    middle: Tensor | None
    half_range: Tensor

    def __init__(self, space: spaces.Box, initial_log_std: float, scaled: bool) -> None:
        super().__init__()
        self.width = math.prod(space.shape)
        self._shape = space.shape
        self.log_std = nn.Parameter(torch.full((self.width,), initial_log_std))
        middle, half_range = (torch.tensor(each).float() for each in middle_and_half_range(space))
        needs_scaling = scaled and bool(middle.any() or (half_range != 1).any())
        self.register_buffer("middle", middle if needs_scaling else None, persistent=False)
        self.register_buffer("half_range", half_range, persistent=False)

    def sample(self, output: Tensor, deterministic: bool, allowed: Any = None) -> tuple[Tree, Tree]:
        noise = torch.zeros_like(output) if deterministic else torch.randn_like(output)
        action = output + noise * self.log_std.exp()
        if self.middle is not None:
            action = self.middle + self.half_range * action
            noise = self._noise(output, action)  # The learner will see the action as it is rounded.
        return action.reshape(output.shape[0], *self._shape), self._log_prob(noise)

    def score(self, output: Tensor, action: Tree, allowed: Any = None) -> tuple[Tree, Tensor]:
        entropy = self.log_std.sum() + self.width * (0.5 + _LOG_SQRT_2PI)
        return self._log_prob(self._noise(output, action)), entropy.expand(len(output))

    def to_unit(self, action: Tensor) -> Tensor:
        """Returns [N, ...] actions in the units of the normals, [N, width]."""
        flat = action.reshape(action.shape[0], self.width)
        return flat if self.middle is None else (flat - self.middle) / self.half_range

    def _noise(self, output: Tensor, action: Tensor) -> Tensor:
        return (self.to_unit(action) - output) * (-self.log_std).exp()

    def _log_prob(self, noise: Tensor) -> Tensor:
        return -0.5 * noise.square().sum(dim=1) - (self.log_std.sum() + self.width * _LOG_SQRT_2PI)


def middle_and_half_range(box: spaces.Box) -> tuple[Array, Array]:
    """Returns where exploration starts in each dimension of a Box, and how far it reaches.

    A dimension that lacks a bound keeps its own units, and starts as near to 0 as it can while
    lying one unit inside the other bound.
    """
    low, high = (bound.ravel() for bound in real_bounds(box))
    middle = np.clip(0, low + 1, high - 1)
    half_range = np.ones_like(middle)
    bounded = np.isfinite(low) & np.isfinite(high)
    middle[bounded] = (low[bounded] + high[bounded]) / 2
    has_room = bounded & (low < high)
    half_range[has_room] = (high[has_room] - low[has_room]) / 2
    return middle, half_range

"""The distribution over `Branching` actions: a kind of action, and then that kind's parameters."""

import math
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from millpond_core.data.tree import Tree
from millpond_core.policies.networks.heads import Categoricals, Head
from millpond_core.policies.spaces.supported import KIND, Branching

_EDGE = 1e-6  # A draw stays this far from 0 and 1, where a Beta's log-density is not finite.
_LOG_CONCENTRATION_RANGE = (-20.0, 9.0)


class Betas(Head):
    """Independent coordinates in [0, 1].

    The network's output is the logits of their modes, and then the logarithms of their
    concentrations. That way a narrow distribution needs no large weights.
    """

    static = True

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.width = 2 * math.prod(shape)
        self._shape = shape

    def sample(self, output: Tensor, deterministic: bool, allowed: Any = None) -> tuple[Tree, Tree]:
        if torch.compiler.is_exporting():
            # ONNX has no log-gamma, and an exported policy gives no log-probability.
            mode = output.chunk(2, dim=1)[0].sigmoid().clamp(_EDGE, 1 - _EDGE)
            return mode.reshape(-1, *self._shape), torch.zeros_like(mode[:, 0])
        beta = self._distribution(output)
        drawn = beta.mode if deterministic else beta.sample()
        action = drawn.float().clamp(_EDGE, 1 - _EDGE)
        return action.reshape(-1, *self._shape), beta.log_prob(action.double()).sum(1).float()

    def score(self, output: Tensor, action: Tree, allowed: Any = None) -> tuple[Tree, Tensor]:
        beta = self._distribution(output)
        action = action.reshape(len(output), -1).float().clamp(_EDGE, 1 - _EDGE)
        return beta.log_prob(action.double()).sum(1).float(), beta.entropy().sum(1).float()

    def _distribution(self, output: Tensor) -> torch.distributions.Beta:
        # It needs float64, since a narrow Beta's log-density is a small difference of large terms.
        logit, log_concentration = output.double().chunk(2, dim=1)
        concentration = log_concentration.clamp(*_LOG_CONCENTRATION_RANGE).exp()
        alpha = 1 + concentration * logit.sigmoid()
        beta = 1 + concentration * (-logit).sigmoid()
        return torch.distributions.Beta(alpha, beta, validate_args=False)


class Branches(Head):
    """One head for the kind of action, and one for each branch that has parameters.

    The parameters of a branch that was not chosen are recorded at their lowest values, and their
    part of the log-probability is zero.
    """

    static = True

    def __init__(self, space: Branching) -> None:
        super().__init__()
        self._names = list(space.keys())  # The first is KIND.
        # A plain list is quicker to index than the ModuleList, which registers the heads.
        self._heads: list[Any] = [_head_for(part) for part in space.values()]
        self.heads = nn.ModuleList(self._heads)
        self._widths = [head.width for head in self._heads]
        self.width = sum(self._widths)
        # These two are by the name of a branch that has parameters.
        self._kinds = {name: list(space.branches).index(name) for name in self._names[1:]}
        self._lowest = {name: int(getattr(space[name], "start", 0)) for name in self._kinds}

    def sample(self, output: Tensor, deterministic: bool, allowed: Any = None) -> tuple[Tree, Tree]:
        (_, kind_head, logits, kind_mask), *branches = self._split(output, allowed)
        kind, log_prob = kind_head.sample(logits, deterministic, kind_mask)
        action = {KIND: kind}
        parts = {KIND: log_prob}
        for name, head, branch_output, mask in branches:
            drawn, log_prob = head.sample(branch_output, deterministic, mask)
            chosen = kind == self._kinds[name]
            action[name] = drawn.where(chosen.view(-1, *[1] * (drawn.ndim - 1)), self._lowest[name])
            parts[name] = log_prob.where(chosen, 0)
        return action, parts

    def score(self, output: Tensor, action: Tree, allowed: Any = None) -> tuple[Tree, Tensor]:
        (_, kind_head, logits, kind_mask), *branches = self._split(output, allowed)
        log_prob, entropy = kind_head.score(logits, action[KIND], kind_mask)
        kind_probs = kind_head.log_probs(logits, kind_mask)[:, 0].exp()
        parts = {KIND: log_prob}
        for name, head, branch_output, mask in branches:
            kind = self._kinds[name]
            log_prob, branch_entropy = head.score(branch_output, action[name], mask)
            parts[name] = log_prob.where(action[KIND] == kind, 0)
            entropy = entropy + kind_probs[:, kind] * branch_entropy
        return parts, entropy

    def _split(self, output: Tensor, allowed: Any) -> list[tuple[str, Any, Tensor, Tensor | None]]:
        """Returns the name, the head, the columns of `output` and the mask of each part."""
        outputs = output.split(self._widths, dim=1)
        masks = map((allowed or {}).get, self._names)
        return list(zip(self._names, self._heads, outputs, masks, strict=True))


def _head_for(space: spaces.Space[Any]) -> Head:
    if isinstance(space, spaces.Discrete):
        return Categoricals(space.n, space.start)
    return Betas(space.shape or ())

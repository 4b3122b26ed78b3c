"""The distributions over actions that are a Dict, a Tuple or a OneOf of other spaces."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from millpond_core.data.tree import Tree
from millpond_core.policies.networks.heads import Head
from millpond_core.policies.spaces.entries import INDEX


class Independent(Head):
    """A head for each part of an action. Their log-probabilities add up, as do their entropies."""

    static = True

    def __init__(self, heads: Mapping[str, Head]) -> None:
        super().__init__()
        # They are sorted, because a Dict's own order is lost when its space is sent or stored.
        self._heads: dict[str, Any] = dict(sorted(heads.items()))
        self.heads = nn.ModuleList(self._heads.values())
        self._widths = [head.width for head in self._heads.values()]
        self.width = sum(self._widths)

    def sample(self, output: Tensor, deterministic: bool, allowed: Any = None) -> tuple[Tree, Tree]:
        action = {}
        log_probs = {}
        for name, head, columns, mask in self._split(output, allowed):
            action[name], log_probs[name] = head.sample(columns, deterministic, mask)
        return action, self._joint_log_prob(log_probs, action)

    def score(self, output: Tensor, action: Tree, allowed: Any = None) -> tuple[Tree, Tensor]:
        log_probs = {}
        entropies = {}
        for name, head, columns, mask in self._split(output, allowed):
            log_probs[name], entropies[name] = head.score(columns, action[name], mask)
        joint_entropy = self._joint_entropy(entropies, output, allowed)
        return self._joint_log_prob(log_probs, action), joint_entropy

    def _joint_log_prob(self, log_probs: dict[str, Tensor], action: Tree) -> Tensor:
        return torch.stack([*log_probs.values()]).sum(0)

    def _joint_entropy(self, entropies: dict[str, Tensor], output: Tensor, allowed: Any) -> Tensor:
        return torch.stack([*entropies.values()]).sum(0)

    def _split(self, output: Tensor, allowed: Any) -> Iterator[tuple[str, Any, Tensor, Any]]:
        """Yields the name, the head, the columns of `output` and the mask of each part."""
        masks = map((allowed or {}).get, self._heads)
        columns = output.split(self._widths, dim=1)
        return zip(self._heads, self._heads.values(), columns, masks, strict=True)


class Alternatives(Independent):
    """The head of a OneOf. Every alternative is drawn, but only the one that is chosen counts."""

    static = True

    def _joint_log_prob(self, log_probs: dict[str, Tensor], action: Tree) -> Tensor:
        total = log_probs[INDEX]
        for name, log_prob in log_probs.items():
            if name != INDEX:
                total = total + log_prob.where(action[INDEX] == int(name), 0)
        return total

    def _joint_entropy(self, entropies: dict[str, Tensor], output: Tensor, allowed: Any) -> Tensor:
        # The parts are in the order of their names, so "index" comes after "0", "1" and so on.
        *_, index_part = self._split(output, allowed)
        _, index_head, logits, mask = index_part
        chances = index_head.log_probs(logits, mask)[:, 0].exp()
        total = entropies[INDEX]
        for name, entropy in entropies.items():
            if name != INDEX:
                total = total + chances[:, int(name)] * entropy
        return total

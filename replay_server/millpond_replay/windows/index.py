"""Which windows of a ring are ready, with their priorities and ranks. All are by slot."""

import numpy as np
import torch
from torch import Tensor

from millpond_core.arrays import Array
from millpond_replay.windows.sum_tree import SumTree

NOT_READY = -1.0
_FLOAT32 = np.finfo(np.float32)
CANDIDATES = 4


class Index:
    def __init__(self, capacity: int, alpha: float, ranked: bool, device: torch.device) -> None:
        self.ready, self.ranked = 0, ranked
        self.highest = 1.0
        self.priorities = torch.full((capacity + 1,), NOT_READY, dtype=torch.float32, device=device)
        self.masses = SumTree(capacity + 1, torch.float32, device)
        ranked_slots = capacity + 1 if ranked else 1
        self.ranks = torch.zeros(ranked_slots, dtype=torch.float32, device=device)
        self._uniform = SumTree(ranked_slots, torch.uint8, device) if ranked else None
        self._alpha, self._device = alpha, device

    @staticmethod
    def bytes_a_step(ranked: bool) -> int:
        return 14 if ranked else 9

    def replace(self, gone: Array, ready: Array) -> None:
        """The windows at `gone` are no more, and then those at `ready` can be drawn."""
        old, new = self._tensor(gone), self._tensor(ready)
        self.ready += len(ready) - int((self.priorities.index_select(0, old) >= 0).sum())
        self.priorities.index_fill_(0, old, NOT_READY).index_fill_(0, new, self.highest)
        mass = float(self._mass(np.array(self.highest)))
        for tree, value in ((self.masses, mass), (self._uniform, 1)):
            if tree:
                tree.leaves.index_fill_(0, old, 0).index_fill_(0, new, value)
                tree.refresh(np.concatenate([gone, ready]))

    def load(self, slots: Array, priorities: Array, ranks: Array | None) -> None:
        """Into empty slots. A negative priority is that of a window that is not ready."""
        ready = priorities >= 0
        self.replace(slots[:0], slots[ready])
        self.update(slots[ready], priorities[ready])
        if ranks is not None:
            self.ranks.index_copy_(0, self._tensor(slots), self._tensor(ranks))

    def is_ready(self, slots: Array) -> Array:
        return (self.priorities.index_select(0, self._tensor(slots)) >= 0).numpy(force=True)

    def update(self, slots: Array, priorities: Array) -> None:
        """Of a slot that is there twice, the last counts."""
        if len(slots) == 0:
            return
        self.highest = max(self.highest, float(priorities.max()))
        slots, last = np.unique(slots[::-1], return_index=True)
        priorities, index = priorities[::-1][last], self._tensor(slots)
        self.priorities.index_copy_(0, index, self._tensor(priorities))
        self.masses.leaves.index_copy_(0, index, self._tensor(self._mass(priorities)))
        self.masses.refresh(slots)

    def draw_events(self, count: int, generator: torch.Generator) -> Tensor:
        """Candidates come in random order, so a stable sort breaks their ties at random."""
        assert self._uniform
        candidates = self._uniform.draw(CANDIDATES * count, generator)
        return candidates[self.ranks[candidates].argsort(descending=True, stable=True)[:count]]

    def top(self, count: int) -> Tensor:
        return self.priorities.topk(min(count, self.ready)).indices

    def _mass(self, priorities: Array) -> Array:
        with np.errstate(over="ignore"):
            mass = np.clip(
                priorities.astype(np.float64) ** self._alpha, _FLOAT32.tiny, _FLOAT32.max
            )
        return np.where(priorities > 0, mass, 0).astype(np.float32)

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

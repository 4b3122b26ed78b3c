"""Draws in proportion to mass, in O(log size)."""

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.tensors.kernel import kernel

FAN = 16
"""Each node has this many children. As leaves they fill one cache line."""


class SumTree:
    """A sum is always made afresh from its children, in float64, so errors never add up."""

    def __init__(self, size: int) -> None:
        self.total = 0.0
        nodes = -(-size // FAN)
        self.leaves = np.zeros(nodes * FAN, np.float32)
        starts = [0]
        while nodes > 1:
            nodes = -(-nodes // FAN)
            starts.append(starts[-1] + nodes * FAN)
        # `_sums` has the levels above the leaves end to end, with the root last.
        self._starts = np.array(starts)
        self._sums = np.zeros(starts[-1] + 1)

    def refresh(self, changed: Array) -> None:
        """Brings the sums up to date, after these places of `leaves` were written to."""
        _refresh(self.leaves, self._sums, self._starts, changed.astype(np.int64))
        self.total = float(self._sums[-1])

    def replace(self, gone: Array, new: Array, mass: float) -> None:
        """The leaves at `gone` become zero, and then those at `new` get `mass`."""
        _replace(self.leaves, self._sums, self._starts, gone, new, mass)
        self.total = float(self._sums[-1])

    def draw(self, count: int, generator: np.random.Generator) -> Array:
        """Draws places of leaves, with replacement.

        Each level has a random number of its own, so that none runs out of bits.
        """
        chances = generator.random((len(self._starts), count))
        return _descend(self.leaves, self._sums, self._starts, chances)


def compile_now() -> None:
    """Compiles the loops, so that the first draw does not wait for that."""
    tree = SumTree(1)
    tree.refresh(np.zeros(1))
    tree.draw(0, np.random.default_rng())


@kernel
def _add_up(children: Array, parents: Array, nodes: Array) -> Array:
    """Sums the parents of `nodes` again, and returns those parents in the memory of `nodes`.

    Nodes mostly come in runs, so a parent that is the same as the last one is left out.
    """
    count = 0
    last = -1
    for node in nodes:
        parent = node // FAN
        if parent != last:
            total = 0.0
            for child in range(parent * FAN, (parent + 1) * FAN):
                total += children[child]
            parents[parent] = total
            nodes[count] = parent
            last = parent
            count += 1
    return nodes[:count]


@kernel
def _refresh(leaves: Array, sums: Array, starts: Array, nodes: Array) -> None:
    nodes = _add_up(leaves, sums, nodes)
    for level in range(1, len(starts)):
        nodes = _add_up(sums[starts[level - 1] :], sums[starts[level] :], nodes)


@kernel
def _replace(
    leaves: Array, sums: Array, starts: Array, gone: Array, new: Array, mass: float
) -> None:
    changed = np.empty(len(gone) + len(new), np.int64)
    for each in range(len(gone)):
        leaves[gone[each]] = 0
        changed[each] = gone[each]
    for each in range(len(new)):
        leaves[new[each]] = mass
        changed[len(gone) + each] = new[each]
    _refresh(leaves, sums, starts, changed)


@kernel
def _choose(children: Array, parents: Array, nodes: Array, chances: Array) -> None:
    """Moves each of `nodes` to one of its children, in proportion to their masses."""
    for draw in range(len(nodes)):
        first = nodes[draw] * FAN
        target = chances[draw] * parents[nodes[draw]]
        running = 0.0
        passed = 0
        for child in range(first, first + FAN - 1):
            running += children[child]
            passed += running <= target
        nodes[draw] = first + passed


@kernel
def _descend(leaves: Array, sums: Array, starts: Array, chances: Array) -> Array:
    """Takes all draws down one level at a time, so that their cache misses overlap."""
    nodes = np.zeros(chances.shape[1], np.int64)
    for level in range(len(starts) - 1, 0, -1):
        _choose(sums[starts[level - 1] :], sums[starts[level] :], nodes, chances[level])
    _choose(leaves, sums, nodes, chances[0])
    return nodes

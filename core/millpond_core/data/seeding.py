"""Seeding the global random generators, which users' environments and networks may draw from."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np


def mixed_seed(entropy: int | Sequence[int]) -> int:
    """Hashes one or more seeds into a uint32, so that neighbouring seeds end up far apart."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def seed_globals(seed: int) -> None:
    """Seeds Python's and NumPy's global generators, and torch's if torch has been imported."""
    random.seed(seed)
    np.random.seed(mixed_seed(seed))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Puts the generators that `seed_globals` seeds back as they were, after a `with` block."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield

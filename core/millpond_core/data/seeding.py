"""Seeding the global random generators, which users' environments and networks may draw from."""

import random
import sys
from collections.abc import Sequence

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

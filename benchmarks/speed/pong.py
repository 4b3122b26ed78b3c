"""Real Pong frames from random play, as four chunks of [LENGTH, LANES, 4, 84, 84]."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import work


@contextmanager
def frames_on_disk() -> Iterator[None]:
    """For this process and those that it starts."""
    import envpool

    pool = envpool.make_gymnasium("Pong-v5", num_envs=work.LANES, seed=0)
    random = np.random.default_rng(0)
    pool.reset()
    steps = [pool.step(random.integers(6, size=work.LANES))[0] for _ in range(6 * work.LENGTH)]
    pool.close()
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        played = np.stack(steps[2 * work.LENGTH :])  # the first have no ball yet
        np.save(file.name, played.reshape(4, work.LENGTH, *played.shape[1:]))
        del steps, played
        os.environ[work.FRAMES_VARIABLE] = file.name
        yield

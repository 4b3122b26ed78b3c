"""Resets single lanes of Gymnasium's NumPy CartPole vector, by writing to its state.

As it comes, that vector ignores `reset_mask`, and spends a step on each reset. Those steps leave
each chunk a little short of a batch. Making that up takes another step of every lane, and
synchronous training would have to drop the surplus. The public way, a vector of single CartPoles,
takes a Python call for each lane.
"""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, VectorWrapper


class MaskedResets(VectorWrapper):
    """A CartPole vector that resets the lanes in `options["reset_mask"]`, and only those."""

    def __init__(self, env: CartPoleVectorEnv) -> None:
        super().__init__(env)
        self.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.DISABLED}
        self._poles = env

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        poles = self._poles
        mask = (options or {}).get("reset_mask")
        if mask is None or poles.state is None:
            return poles.reset(seed=seed, options=options)
        poles.state[:, mask] = poles.np_random.uniform(poles.low, poles.high, (4, mask.sum()))
        poles.steps[mask] = 0
        poles.prev_done[mask] = False
        return poles.state.T.astype(np.float32), {}

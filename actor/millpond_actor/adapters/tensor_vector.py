"""A simulator that gives tensors, as a vector that takes and gives NumPy arrays.

Evaluation, check-env and `make_vector` step it as they do any vector. Training goes through
`DeviceDriver`, which steps its simulator directly and leaves the steps on the device.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from millpond_actor.adapters.tensor_simulator import TensorSimulator
from millpond_actor.vectors.base import Flags, Identity, Transition, Vector
from millpond_actor.vectors.info import RAW_REWARD, InfoPicker
from millpond_actor.vectors.seeds import Ids, Seeds, one_seed
from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.tree import KeyPath, Tree, map_tree
from millpond_core.tensors.convert import to_tensor


class TensorVector(Vector):
    """Takes ownership of `simulator`, which must pass on the extras that `picker` reads."""

    def __init__(self, simulator: TensorSimulator, identity: Identity, picker: InfoPicker) -> None:
        super().__init__(simulator.lanes, simulator.spaces, identity, picker.log)
        self.simulator = simulator
        self.traits = simulator.traits
        self._picker = picker
        self._all_lanes = np.ones(self.lanes, bool)
        self._obs_after_reset: Tree = None
        self._was_given_seeds = False

    def reset(self, seed: int | Sequence[int] | None = None) -> Tree:
        self._was_given_seeds = seed is not None
        return super().reset(seed)

    def pick(self, extras: dict[str, Any]) -> dict[KeyPath, Array]:
        """Returns the entries to record of one step's extras, and shows those to `info_log`."""
        self.lacks_final_obs = not self.simulator.has_given_final_obs
        self.lacks_time_outs = not self.simulator.has_told_of_time_outs
        return self._picker.pick((map_tree(_on_host, extras), self._all_lanes))

    def number_episodes(self, ended: Flags) -> tuple[Ids, Seeds]:
        """Returns the episode and the seed of [T, B] steps that the simulator took directly."""
        ids = np.empty(ended.shape, np.int64)
        for t, lanes in enumerate(ended):
            ids[t] = self._ids
            if count := int(np.count_nonzero(lanes)):
                self._ids[lanes] = self.numbering.take(count)[0]
        return ids, np.tile(self._seeds, (len(ended), 1))

    def _reset(self, seeds: Seeds) -> Tree:
        obs = self.simulator.reset(one_seed(seeds), keeps_first_state=not self._was_given_seeds)
        return map_tree(to_numpy, obs)

    def _step(self, actions: Tree) -> Transition:
        step = self.simulator.step(to_tensor(actions).to(self.simulator.device))
        self._obs_after_reset = map_tree(to_numpy, step.obs)
        info = self.pick(step.extras)
        if step.score is not None:
            info.setdefault((RAW_REWARD,), to_numpy(step.score).astype(np.float64))
        return Transition(
            next_obs=map_tree(to_numpy, step.next_obs),
            reward=to_numpy(step.reward),
            terminated=to_numpy(step.terminated),
            truncated=to_numpy(step.truncated),
            info=info,
        )

    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        return self._obs_after_reset

    def _render(self, lane: int) -> Any:
        return self.simulator.render()

    def _close(self) -> None:
        self.simulator.close()


def _on_host(extra: Any) -> Any:
    return to_numpy(extra) if isinstance(extra, Tensor) else extra

"""A simulator that gives tensors, as a vector that takes and gives NumPy arrays.

Evaluation, check-env and `make_vector` step it as they do any vector. Training goes through
`DeviceDriver`, which steps its simulator directly and leaves the steps on the device.
"""

from typing import Any

import numpy as np
from torch import Tensor

from millpond_actor.adapters.tensor_simulator import TensorSimulator
from millpond_actor.vectors.base import Flags, Identity, Transition, Vector
from millpond_actor.vectors.info import InfoPicker
from millpond_actor.vectors.seeds import Ids, Seeds, one_seed
from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.tree import KeyPath, Tree, map_tree
from millpond_core.tensors.convert import to_tensor


class TensorVector(Vector):
    """Takes ownership of `simulator`, which must pass on the extras that `picker` reads."""

    def __init__(self, simulator: TensorSimulator, identity: Identity, picker: InfoPicker) -> None:
        super().__init__(simulator.lanes, simulator.spaces, identity, picker.log)
        self.simulator = simulator
        self._picker = picker
        self._all_lanes = np.ones(self.lanes, bool)
        self._obs_after_reset: Tree = None

    def pick(self, extras: dict[str, Any]) -> dict[KeyPath, Array]:
        """Returns the entries to record of one step's extras, and shows those to `info_log`."""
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
        return map_tree(to_numpy, self.simulator.reset(one_seed(seeds)))

    def _step(self, actions: Tree) -> Transition:
        step = self.simulator.step(to_tensor(actions).to(self.simulator.device))
        self._obs_after_reset = map_tree(to_numpy, step.obs)
        truncated = to_numpy(step.truncated)
        self.lacks_final_obs |= bool(truncated.any()) and not step.has_final_obs
        self.lacks_time_outs = not self.simulator.has_told_of_time_outs
        return Transition(
            next_obs=map_tree(to_numpy, step.next_obs),
            reward=to_numpy(step.reward),
            terminated=to_numpy(step.terminated),
            truncated=truncated,
            info=self.pick(step.extras),
        )

    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        return self._obs_after_reset

    def _render(self, lane: int) -> Any:
        return self.simulator.render()

    def _close(self) -> None:
        self.simulator.close()


def _on_host(extra: Any) -> Any:
    return to_numpy(extra) if isinstance(extra, Tensor) else extra
